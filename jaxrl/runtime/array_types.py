"""Type aliases for arrays and pytrees."""

from typing import Any

import jax
import numpy as np

# On a device or on the host. Indexing and arithmetic work on both.
type Array = jax.Array | np.ndarray
# An array or a scalar.
type ArrayLike = jax.typing.ArrayLike
# Arrays nested in user-defined containers, such as a state or an observation.
type PyTree = Any
