"""The occupancy measures and stationary distribution of a policy. They require a float64 scope.

The discounted visits d solve d = start + discount * d P, and a stationary distribution d = d P.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.models.dense import Dense
from jaxrl.models.matrix_free import MatrixFree, compute_flow
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.storage import Storage
from jaxrl.planning.bellman import compute_relative_error
from jaxrl.planning.elimination import compute_log_stationary
from jaxrl.planning.linear import ChainSolver, transpose_linear_map
from jaxrl.planning.tasks import Task

# The balance equations must hold to this fraction of the total visits.
_BALANCE_TOLERANCE = 1e-11
_MAX_SOLVES = 30
# Power iteration stops after this many steps, or if a window of steps makes little progress.
_MAX_POWER_STEPS = 80
_PROGRESS_WINDOW = 8
# Building a policy's chain is faster than using the full model for at least this many steps.
_MIN_CHAIN_STEPS = 8
# Inverse iteration for the stationary distribution uses a discount of 1 minus this.
_DISCOUNT_GAP = 1e-10
# The maximum L1 distance between the stationary distributions from two initial guesses.
_AGREEMENT_TOLERANCE = 1e-9
_SLOW_MIXING_MESSAGE = "The chain mixes too slowly for its stationary distribution to be computed"
# A smaller probability mass is rounding error.
_MIN_MASS = 1e-15

# A function from a vector [S] to a vector [S].
type _VectorMap = Callable[[np.ndarray], np.ndarray]


class Stage(NamedTuple):
    """The occupancy at one time step, or summed over all steps of an infinite horizon.

    Attributes:
        visits: The discounted visits to each state [S].
        policy_table: Action indices [S] or probabilities [S, A].
        next_time: The row of the value array that holds the successors' values.
    """

    visits: np.ndarray
    policy_table: np.ndarray
    next_time: int = 0

    def list_visited_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the states [N], actions [N] and occupancies [N] of the pairs that occur."""
        states = np.flatnonzero(self.visits)
        table = self.policy_table[states]
        if table.ndim == 1:
            return states, table, self.visits[states]
        rows, actions = np.nonzero(table)
        return states[rows], actions, self.visits[states[rows]] * table[rows, actions]


def iterate_stages(
    task: Task, policy: TablePolicy, start: np.ndarray, discount: float, horizon: int
) -> Iterator[Stage]:
    """Yield the occupancy at each of `horizon` steps, from the distribution `start` [S]."""
    tables = np.asarray(policy.table) if policy.timed else [np.asarray(policy.table)] * horizon
    visits = start
    first_time = 0
    for time in range(1, horizon + 1):
        table = tables[first_time]
        if time < horizon and np.array_equal(tables[time], table):
            continue
        propagate_mass: _VectorMap = functools.partial(
            _propagate_mass, task.transitions.on_device, table
        )
        if time - first_time >= _MIN_CHAIN_STEPS:
            propagate_mass = _build_propagator(task.restrict_to_table(table).transitions)
        for step in range(first_time, time):
            yield Stage(visits, table, step + 1)
            visits = discount * np.asarray(propagate_mass(visits))
        first_time = time


@jax.jit
def _propagate_mass(transitions: Storage, table: jax.Array, mass: jax.Array) -> jax.Array:
    if table.ndim == 1 and not isinstance(transitions, Dense):
        return transpose_linear_map(transitions.restrict_to_policy(table, mass.dtype), mass)(mass)
    probabilities = table if table.ndim == 2 else jax.nn.one_hot(table, transitions.num_actions)
    return transitions.propagate_mass(mass[:, None] * probabilities)


def compute_discounted_visits(chain: Task, start: np.ndarray, discount: float) -> np.ndarray:
    """Compute the expected discounted number of visits to each state.

    Args:
        chain: A task with one action.
        start: The start distribution [S].
        discount: From 0 to 1.

    Returns:
        The visits [S]. At discount 1 they are infinite in reachable recurrent states.

    Raises:
        ValueError: Episodes are too long for the balance equations to be solved in float64.
    """
    if discount < 1:
        return _solve_balance_equations(chain, start, discount)
    visits, is_recurrent, labels = _compute_transient_visits(chain, start)
    is_reached = np.bincount(labels, visits * is_recurrent)[labels] > _MIN_MASS
    return np.where(is_recurrent & is_reached, np.inf, visits)


def compute_stationary_distribution(chain: Task, start: np.ndarray) -> np.ndarray:
    """Compute the long-run fraction of steps in each state.

    It tries power iteration, then inverse iteration, and then state elimination.

    Args:
        chain: A task with one action.
        start: The start distribution [S].

    Returns:
        The fractions [S]. They sum to 1 minus the probability of termination.

    Raises:
        ValueError: The chain mixes too slowly for all three methods.
    """
    # A nearly decomposable chain appears to have converged from any guess, so two must agree.
    guesses = (np.ones(len(start)), np.random.default_rng(0).exponential(size=len(start)))
    if chain.exits is None:
        distribution = _run_power_iteration(chain.transitions, guesses)
        if distribution is not None:
            return distribution
    visits, is_recurrent, labels = _compute_transient_visits(chain, start)
    class_masses = np.bincount(labels, visits * is_recurrent)[labels] * is_recurrent

    def normalise_classes(weights: np.ndarray) -> np.ndarray:
        totals = np.maximum(np.bincount(labels, weights)[labels], 1e-300)
        return np.asarray(weights * class_masses / totals)

    first, second = _run_inverse_iteration(chain.transitions, guesses, normalise_classes)
    if abs(first - second).sum() <= _AGREEMENT_TOLERANCE:
        return first
    if isinstance(chain.transitions, MatrixFree):
        raise ValueError(f"{_SLOW_MIXING_MESSAGE} matrix-free. Try matrix_free=False.")
    recurrent_states = np.flatnonzero(is_recurrent)
    recurrent_labels = labels[is_recurrent]
    matrix = chain.transitions.to_scipy()[recurrent_states][:, recurrent_states]
    log_weights = compute_log_stationary(matrix, len(np.unique(recurrent_labels)))
    if log_weights is None:
        raise ValueError(f"{_SLOW_MIXING_MESSAGE}.")
    class_maxima = np.full(recurrent_labels.max() + 1, -np.inf)
    np.maximum.at(class_maxima, recurrent_labels, log_weights)
    weights = np.zeros(len(start))
    weights[recurrent_states] = np.exp(log_weights - class_maxima[recurrent_labels])
    return normalise_classes(weights)


def _run_power_iteration(chain: Storage, guesses: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the stationary distribution [S] if the chain mixes in a few steps, or else None."""
    propagate_mass = _build_propagator(chain)
    errors: list[float] = []
    first, second = (guess / guess.sum() for guess in guesses)
    while not _is_converging_slowly(errors):
        previous = first
        first = propagate_mass(first)
        second = propagate_mass(second)
        errors.append(abs(first - second).sum() + abs(first - previous).sum())
        if errors[-1] <= _BALANCE_TOLERANCE / 10:
            return first
    return None


def _is_converging_slowly(errors: list[float]) -> bool:
    """Return whether `errors`, one per step, decrease too slowly to justify more steps."""
    has_stalled = (
        len(errors) > _PROGRESS_WINDOW and not errors[-1] < errors[-1 - _PROGRESS_WINDOW] / 20
    )
    return has_stalled or len(errors) >= _MAX_POWER_STEPS


def _run_inverse_iteration(
    chain: Storage, guesses: Sequence[np.ndarray], normalise_classes: _VectorMap
) -> Iterator[np.ndarray]:
    """Yield a stationary distribution [S] for each guess, or NaN if it does not converge."""
    solver = ChainSolver(chain, 1 - _DISCOUNT_GAP, transposed=True)
    propagate_mass = _build_propagator(chain)
    actions = np.zeros(chain.num_states, np.int32)
    tolerance = _BALANCE_TOLERANCE / 1000 + compute_relative_error(chain, np.float64)
    for distribution in map(normalise_classes, guesses):
        for _ in range(_MAX_SOLVES):
            residual = propagate_mass(distribution) - distribution
            if abs(residual).sum() <= tolerance:
                break
            correction = solver.solve(actions, residual, 1e-8 * abs(residual).max())
            distribution = normalise_classes(np.maximum(distribution + correction, 0))
        else:
            distribution = np.full(len(distribution), np.nan)
        yield distribution


def _compute_transient_visits(
    chain: Task, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return visits [S] up to the first recurrent state, the recurrent mask, and class labels."""
    is_nonterminal = np.ones((len(start), 1), bool) if chain.exits is None else ~chain.exits
    is_internal, labels = build_graph(chain.transitions).find_end_components(is_nonterminal)
    is_recurrent = is_internal[:, 0]
    labels = np.where(is_recurrent, labels + 1, 0)
    visits = start
    if start[~is_recurrent].any():
        visits = _solve_balance_equations(chain.with_terminal_states(is_recurrent, 0.0), start, 1.0)
    return visits, is_recurrent, labels


def _build_propagator(chain: Storage) -> _VectorMap:
    """Return the map from x [S] to x P. On the host it is several times faster than a scatter."""
    if isinstance(chain, MatrixFree):
        return lambda mass: np.asarray(compute_flow(chain.on_device, mass[:, None]))
    matrix = (chain.weights[:, 0] if isinstance(chain, Dense) else chain.to_scipy()).T
    return lambda mass: matrix @ mass


def _sum_neumann_series(
    propagate_mass: _VectorMap, start: np.ndarray, discount: float
) -> np.ndarray:
    """Sum each step's mass until its direction converges, and the rest as a geometric series."""
    visits = np.zeros(len(start))
    mass = start
    errors: list[float] = []
    while not _is_converging_slowly(errors):
        next_mass = discount * propagate_mass(mass)
        if (ratio := next_mass.sum() / mass.sum()) < 1 - 1e-9:
            errors.append(abs(next_mass - ratio * mass).sum() / (1 - ratio))
            if errors[-1] <= _BALANCE_TOLERANCE * (visits.sum() + mass.sum() / (1 - ratio)) / 2:
                return visits + mass / (1 - ratio)
        else:
            errors.append(np.inf)
        visits = visits + mass
        mass = next_mass
    return visits


def _solve_balance_equations(chain: Task, start: np.ndarray, discount: float) -> np.ndarray:
    """Solve x = start + discount * x P by iterative refinement."""
    propagate_mass = _build_propagator(chain.transitions)
    visits = _sum_neumann_series(propagate_mass, start, discount)
    actions = np.zeros(len(start), np.int32)
    solver = None
    for _ in range(_MAX_SOLVES):
        residual = start + discount * propagate_mass(visits) - visits
        if abs(residual).sum() <= min(_BALANCE_TOLERANCE * visits.sum(), 1e-6):
            return np.asarray(np.maximum(visits, 0))
        if solver is None:
            solver = ChainSolver(chain.transitions, discount, transposed=True)
            if not solver.is_banded and len(start) <= solver.limit and len(chain.sinks):
                solver.factorise |= chain.state_ordering.is_deep
        try:
            visits = visits + solver.solve(actions, residual, 1e-7 * abs(residual).max())
        except np.linalg.LinAlgError:
            break
    raise ValueError(
        f"At discount={discount} the episodes are too long for their visits to be counted in "
        "float64. Use a smaller discount or a horizon."
    )
