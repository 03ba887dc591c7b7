"""Estimation of models and policies from logs."""
