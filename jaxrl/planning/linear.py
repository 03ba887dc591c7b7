"""Linear solvers for policy evaluation, (I - discount * P) x = b: banded, LU or BiCGSTAB."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.models.dense import Dense
from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import Storage, storage_jit
from jaxrl.runtime.array_types import ArrayLike

# Up to this bandwidth, and this many entries in the band, elimination is faster than iteration.
_MAX_BANDWIDTH = 32
_MAX_BAND_ENTRIES = 2**25
# Systems up to this size are factorised as dense matrices.
MAX_DENSE_STATES = 64
# Above this many states, the fill-in of a sparse factorisation could exhaust memory.
MAX_FACTORISED_STATES = 500_000
_KRYLOV_STEPS = 300
_KRYLOV_ATTEMPTS = 2

# A linear function from [S] to [S].
type LinearMap = Callable[[jax.Array], jax.Array]


def is_banded(transitions: Storage) -> bool:
    """Return whether the bandwidth is so small that a banded solve costs only a few sweeps."""
    if not isinstance(transitions, Sparse):
        return False
    max_bandwidth = min(_MAX_BANDWIDTH, _MAX_BAND_ENTRIES // (3 * transitions.num_states))
    middle = transitions.num_states // 2
    is_middle_banded = abs(transitions.successors[middle] - middle).max() <= max_bandwidth
    return bool(is_middle_banded and transitions.bandwidth <= max_bandwidth)


class ChainSolver:
    """Solves (I - discount * P) x = b for the Markov chains P of one model's policies.

    Attributes:
        groups: Labels [S] of closed sets of states, or one scalar label for all states. If given,
            a solution may be offset by a constant in each set, which keeps the iteration well
            conditioned at a discount near 1.
        transposed: Whether to solve x (I - discount * P) = b instead.
        is_banded: Whether the systems are solved by banded elimination.
        limit: The maximum number of states for which a system may be factorised.
        factorise: Whether to use an LU factorisation. It is set once BiCGSTAB has failed.
    """

    def __init__(
        self,
        transitions: Storage,
        discount: float,
        groups: ArrayLike | None = None,
        transposed: bool = False,
    ) -> None:
        self.transitions = transitions
        self.discount = float(discount)
        self.groups = groups
        self.transposed = transposed
        self.is_banded = transitions.num_states > MAX_DENSE_STATES and is_banded(transitions)
        self.limit = 0 if isinstance(transitions, MatrixFree) else MAX_FACTORISED_STATES
        self.factorise = transitions.num_states <= min(MAX_DENSE_STATES, self.limit)

    def solve(self, actions: np.ndarray, rhs: np.ndarray, tolerance: float) -> np.ndarray:
        """Solve the system of one deterministic policy.

        Args:
            actions: The policy's action indices [S].
            rhs: The right-hand side b, shape [S].
            tolerance: The target for the maximum absolute residual. It is not guaranteed.

        Returns:
            x, shape [S].

        Raises:
            np.linalg.LinAlgError: A factorisation found the matrix to be singular.
        """
        if self.is_banded:
            return self._solve_banded(actions, rhs)
        if not self.factorise:
            run_krylov = _run_krylov_transposed if self.transposed else _run_krylov
            solution = np.zeros_like(rhs)
            for _ in range(_KRYLOV_ATTEMPTS):
                system = (self.transitions.on_device, self.discount, actions, self.groups)
                solution, residual = run_krylov(
                    *system, self.transposed, rhs, solution, float(tolerance)
                )
                if float(residual) <= 2 * tolerance:
                    return np.asarray(solution)
            # Krylov methods fail on graphs of large diameter, which have little fill-in.
            self.factorise = self.transitions.num_states <= self.limit
            if not self.factorise:
                return np.asarray(solution)
        return self._solve_factorised(actions, rhs)

    def _solve_banded(self, actions: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        import scipy.linalg

        assert isinstance(self.transitions, Sparse)
        size = len(rhs)
        bandwidth = self.transitions.bandwidth
        states, successors, weights = self.transitions.entries(actions)
        rows = successors if self.transposed else states
        columns = states if self.transposed else successors
        indices = (rows - columns + bandwidth) * size + columns
        band = np.bincount(indices.ravel(), weights.ravel(), (2 * bandwidth + 1) * size)
        band = band.reshape(-1, size)
        band *= -self.discount
        band[bandwidth] += 1
        return scipy.linalg.solve_banded(
            (bandwidth, bandwidth), band, rhs, overwrite_ab=True, check_finite=False
        )

    def _build_dense_chain(self, actions: np.ndarray) -> np.ndarray:
        size = len(actions)
        if not isinstance(self.transitions, Sparse):
            return np.asarray(self.transitions.weights[np.arange(size), actions])
        states, successors, weights = self.transitions.entries(actions)
        return np.bincount(states * size + successors, weights, size**2).reshape(size, size)

    def _solve_factorised(self, actions: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        size = len(rhs)
        if isinstance(self.transitions, Dense) or size <= MAX_DENSE_STATES:
            chain = self._build_dense_chain(actions)
            chain = chain.T if self.transposed else chain
            return np.linalg.solve(np.eye(size) - self.discount * chain, rhs)
        import scipy.sparse.linalg

        system = scipy.sparse.eye_array(size) - self.discount * self.transitions.to_scipy(actions)
        try:
            # A diagonally dominant matrix needs no pivoting; small panels suit its sparse factors.
            options = {"diag_pivot_thresh": 0, "panel_size": 1, "relax": 1}
            factors = scipy.sparse.linalg.splu(system.tocsc(), **options)
            return factors.solve(rhs, "T" if self.transposed else "N")
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from None


def _solve_chain_by_krylov(
    transitions: Storage,
    discount: float,
    actions: jax.Array,
    groups: jax.Array | None,
    transposed: bool,
    rhs: jax.Array,
    initial_guess: jax.Array,
    tolerance: float,
) -> tuple[jax.Array, jax.Array]:
    compute_expectation = transitions.restrict_to_policy(actions, rhs.dtype)

    def apply_system(x: jax.Array) -> jax.Array:
        product = x - discount * compute_expectation(x)
        if groups is None:
            return product
        if not groups.ndim:
            return product + x.mean() / 2
        sums = jnp.bincount(groups, x, length=len(x))
        counts = jnp.bincount(groups, length=len(x))
        return product + (sums / counts)[groups] / 2

    linear_map = transpose_linear_map(apply_system, rhs) if transposed else apply_system
    return solve_by_bicgstab(linear_map, rhs, initial_guess, tolerance)


_run_krylov = storage_jit(_solve_chain_by_krylov, static_argnums=4)
# The XLA emitters that `storage_jit` selects are slow at scatters.
_run_krylov_transposed = jax.jit(_solve_chain_by_krylov, static_argnums=4)


def transpose_linear_map(linear_map: LinearMap, example: jax.Array) -> LinearMap:
    """Return the transpose of `linear_map`, for inputs with the shape and dtype of `example`."""
    _, pullback = jax.vjp(linear_map, example)
    return lambda x: pullback(x)[0]


def solve_by_bicgstab(
    apply_system: LinearMap, rhs: jax.Array, initial_guess: jax.Array, tolerance: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Run Richardson sweeps and then BiCGSTAB (van der Vorst, 1992).

    The result of BiCGSTAB is discarded unless it reduces the residual.

    Args:
        apply_system: Multiplies a vector by I - discount * P.
        rhs: The right-hand side [S].
        initial_guess: The first iterate [S].
        tolerance: The target for the maximum absolute residual.

    Returns:
        The solution [S] and its maximum absolute residual.
    """
    scale = 2 + 0 * tolerance  # a constant would turn the division below into a product

    def apply_scaled(x: jax.Array) -> jax.Array:
        # XLA does not duplicate a division, so ending on one keeps the product a single kernel.
        return jnp.asarray(apply_system(x) / scale)

    def run_sweep(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, residual = carry
        x = x + scale * residual
        return x, rhs / scale - apply_scaled(x)

    # Sweeps always reduce the error, and spread out a residual on which BiCGSTAB would break down.
    carry = (initial_guess, jnp.zeros_like(initial_guess))
    guess, residual = jax.lax.fori_loop(0, 9, run_sweep, carry)
    old_norm = abs(residual).max()
    unit_residual = jnp.where(old_norm > 0, residual / old_norm, 0)
    # BiCGSTAB measures the residual in the 2-norm, but `tolerance` is in the maximum norm.
    relative_tolerance = tolerance / scale / old_norm / 2
    step, _ = jax.scipy.sparse.linalg.bicgstab(
        apply_scaled, unit_residual, tol=relative_tolerance, maxiter=_KRYLOV_STEPS
    )
    solution = guess + old_norm * step
    new_norm = abs(rhs / scale - apply_scaled(solution)).max()
    is_improved = (new_norm < old_norm) & jnp.isfinite(solution).all()  # XLA's max can drop a NaN
    solution = jnp.where(is_improved, solution, guess)
    return solution, scale * jnp.where(is_improved, new_norm, old_norm)
