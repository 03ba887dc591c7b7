"""The interface between the solvers and a transition model, however it is stored."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl.backend.compiler_options import host_jit
from jaxrl.backend.devices import get_memory_limit, put_on_device
from jaxrl.backend.dispatch import trace_for_array
from jaxrl.backend.tuning import select_sweep_device
from jaxrl.core.struct import Struct
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Host passes process about this many entries at a time, to keep temporaries in cache.
BLOCK_ENTRIES = 2**18

# Maps (states, actions, successors), which broadcast against each other, to a value per entry.
type EntryFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
# Maps values [S] to their expectations [S] after one step of a policy.
type PolicyOperator = Callable[[jax.Array], jax.Array]


class Storage(Struct):
    """A weight for each (state, action, successor). The pair (s, a) is row `s * A + a`.

    As transitions, a weight is the probability of moving to the successor *without terminating*,
    so a row that can terminate sums to less than 1.
    """

    weights: Array

    @property
    def num_states(self) -> int:
        return int(self.weights.shape[0])

    @property
    def num_actions(self) -> int:
        return int(self.weights.shape[1])

    @property
    def num_terms(self) -> int:
        """The maximum number of terms in one expectation, which bounds its rounding error."""
        raise NotImplementedError

    @property
    def sum_error(self) -> float:
        """A bound on the difference between 1 and the exact sum of a normalised row."""
        raise NotImplementedError

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @property
    def sweep_bytes(self) -> int:
        """The cost of `compute_expectation`, as the bytes that could be read in the same time."""
        return self.nbytes

    @property
    def benefits_from_tuning(self) -> bool:
        """Whether XLA's slower compilation saves more time in sweeps than it costs."""
        return False

    @property
    def device(self) -> jax.Device:
        """The device on which sweeps run."""
        return select_sweep_device(self.sweep_bytes, self.nbytes)

    @functools.cached_property
    def device_copies(self) -> dict[jax.Device, Any]:
        """The cache of `on_device`, by device."""
        return {}

    @property
    def on_device(self) -> Self:
        """A copy as JAX arrays, which on a CPU shares this memory. Needs a float64 scope."""
        device = self.device
        if device not in self.device_copies:
            if memory_limit := get_memory_limit(device):
                purpose = f"Holding the model on {device.device_kind}"
                require_memory(self.nbytes, purpose, "Use device='cpu'.", memory_limit)
            self.device_copies[device] = put_on_device(self, device)
        return self.device_copies[device]

    def put_on_same_device(self, array: np.ndarray) -> Array:
        """Copy `array` to the device of this storage, which must be a result of `on_device`."""
        return put_on_device(array, self.weights.device)

    # Pure functions, for traced code.

    def compute_expectation(self, values: jax.Array) -> jax.Array:
        """Return sum_s' weights(s, a, s') * values(s'), shape [S, A], for `values` [S]."""
        raise NotImplementedError

    def restrict_to_policy(self, actions: Array, dtype: DTypeLike) -> PolicyOperator:
        """Return `compute_expectation` for fixed `actions` [S], from [S] to [S] in `dtype`."""
        raise NotImplementedError

    def restrict_in_float32(self, actions: Array) -> PolicyOperator:
        """Return `restrict_to_policy` in float32, for sweeps that need no derivative."""
        return self.restrict_to_policy(actions, jnp.float32)

    def propagate_mass(self, mass: jax.Array) -> jax.Array:
        """Return the mass [S] one step after `mass` [S, A]: `compute_expectation` transposed."""
        _, transpose = jax.vjp(self.compute_expectation, mass[:, 0])
        return jnp.asarray(transpose(mass)[0])

    def build_chain_matrix(self, probabilities: jax.Array) -> jax.Array:
        """Return the Markov chain [S, S] of a policy with action `probabilities` [S, A]."""
        raise NotImplementedError

    def compute_state_expectation(
        self, values: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return one state's expectations [A] and self-loop weights [A], excluding overflow."""
        raise NotImplementedError

    def compute_overflow_expectation(self, values: jax.Array) -> jax.Array | None:
        """Return the terms [S, A] that `compute_state_expectation` excludes, or None."""
        return None

    def get_row(self, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the successors [K] and weights [K] of one row, padded with zero weights."""
        raise NotImplementedError

    # Host functions, on NumPy and SciPy arrays.

    def to_scipy(self, actions: np.ndarray | None = None) -> "csr_array":
        """Convert the weights to a SciPy CSR matrix without explicit zeros.

        Args:
            actions: One action index for each state [S], to select only those rows.

        Returns:
            A matrix [S*A, S] with row `s * A + a` or, with `actions`, [S, S].

        Raises:
            NotImplementedError: If the storage is matrix-free.
        """
        raise NotImplementedError

    def build_predecessor_matrix(self) -> "csr_array":
        """Return a boolean CSR matrix [S, S*A]: for each state, the rows that can lead to it."""
        return (self.to_scipy() > 0).T.tocsr()

    def mix_actions(self, probabilities: np.ndarray) -> "Storage":
        """Return the one-action storage that weights the actions by `probabilities` [S, A]."""
        raise NotImplementedError

    def map_entries(self, function: EntryFunction) -> Self:
        """Return a storage of the same layout whose weights are `function` of each entry."""
        raise NotImplementedError

    def compute_weighted_sums(self, other: Self) -> np.ndarray:
        """Return the row sums [S, A] of the products with `other`, which has the same layout."""
        raise NotImplementedError

    def compute_row_sums(self) -> np.ndarray:
        """Return the sums [S, A] of the weights."""
        raise NotImplementedError

    def clear_rows(self, states: np.ndarray) -> Self:
        """Return a copy in which the rows of the states in the mask `states` [S] are empty."""
        raise NotImplementedError


def storage_jit[R](function: Callable[..., R], **options: Any) -> Callable[..., R]:
    """Compile a function whose first argument is a storage or a model.

    It uses `jax.jit` if the storage `benefits_from_tuning`, and otherwise `host_jit`.
    """
    untuned = host_jit(function, **options)
    tuned = jax.jit(function, **options)

    @functools.wraps(function)
    def call_compiled(model: PyTree, *arguments: PyTree) -> R:
        storage: PyTree = getattr(model, "transitions", model)
        with trace_for_array(storage.weights):
            return (tuned if storage.benefits_from_tuning else untuned)(model, *arguments)

    return call_compiled


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros on a 64-byte boundary, which JAX on a CPU can use without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def copy_aligned(array: Array, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a copy of `array` on a 64-byte boundary."""
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def iterate_state_blocks(num_states: int, entries_per_state: float) -> Iterator[slice]:
    """Yield consecutive slices of states, each with about `BLOCK_ENTRIES` entries."""
    step = max(1, int(BLOCK_ENTRIES / max(entries_per_state, 1)))
    return (slice(start, min(start + step, num_states)) for start in range(0, num_states, step))
