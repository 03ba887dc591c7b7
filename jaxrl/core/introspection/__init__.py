"""Inspection of user code, for edits and mistakes that tracing would hide."""
