"""Bounds on the value of a POMDP. They run on the host, because shapes change at every step."""
