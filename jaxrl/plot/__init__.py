"""Matplotlib figures, animations and HTML reports of results."""
