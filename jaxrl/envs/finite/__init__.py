"""Finite environments, which can be solved exactly as well as sampled."""
