"""Agents with neural networks, with one algorithm per module, and their shared components."""
