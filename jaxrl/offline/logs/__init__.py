"""Log parsing: from files and tables to counts of distinct transitions."""
