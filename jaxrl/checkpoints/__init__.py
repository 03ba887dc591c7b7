"""Resumable state: checkpoint files, output directories and job fingerprints."""
