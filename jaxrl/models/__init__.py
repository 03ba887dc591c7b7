"""Finite models: construction, validation, storage and objectives."""
