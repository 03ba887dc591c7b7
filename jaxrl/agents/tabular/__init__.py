"""Agents that store a table of values for a finite problem, with one algorithm per module."""
