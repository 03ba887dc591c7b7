"""Benchmarks of the deep agents."""
