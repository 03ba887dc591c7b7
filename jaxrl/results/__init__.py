"""The results of exact methods, and their formatting and saving."""
