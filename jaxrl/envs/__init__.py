"""The built-in environments, their registry, and the gymnax adapter."""
