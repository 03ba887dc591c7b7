"""Device placement, and operations whose implementation depends on the platform."""
