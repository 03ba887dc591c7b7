"""Scoring and displaying policies: `evaluate` and `animate`."""
