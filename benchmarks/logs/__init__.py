"""Models from logs: their speed, their memory, and how far they can be trusted."""
