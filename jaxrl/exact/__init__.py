"""The entry points of exact solving: `solve` and `what_if`."""
