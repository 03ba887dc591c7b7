"""Numerical algorithms for known models: Bellman operators, solvers, error bounds, tree search."""
