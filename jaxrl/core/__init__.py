"""Spaces, environments, policies and the rollout."""
