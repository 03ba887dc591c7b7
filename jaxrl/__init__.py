"""Describe a decision problem once; solve or learn it; know how far the answer is from optimal."""

import lazy_loader

# `__init__.pyi` lists the names. They load on first use, so `jaxrl --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
