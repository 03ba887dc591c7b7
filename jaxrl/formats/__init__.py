"""Reading and writing files as plain arrays, and the rules for replacing existing files."""
