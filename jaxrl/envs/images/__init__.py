"""Environments with image observations."""
