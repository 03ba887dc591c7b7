"""From a `FiniteEnv` to an `MDP`: find the reachable states, then check and store their rows.

A state's *number* is its position in the whole space, and its *index* is its position among the
reachable states.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.compiler_options import host_jit
from jaxrl.core.env import FiniteEnv, Outcome, declares_average
from jaxrl.core.expansion import describe_fault, expand_element, expand_start
from jaxrl.core.introspection.tracing import explain_tracing_errors
from jaxrl.core.states import States
from jaxrl.models.build import AxisLabels, SparseRows, build_sparse
from jaxrl.models.graph import search_breadth_first
from jaxrl.models.mdp import MDP
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.build_monitor import report_build_progress
from jaxrl.runtime.resources import get_free_memory
from jaxrl.runtime.validation import require_memory

MAX_SPACE_SIZE = 2**62
# States are expanded in batches of about this many outcomes, so that one compilation serves all.
_BATCH_OUTCOMES = 2**15
# The peak memory of tabulation, for each outcome that the environment lists.
BYTES_PER_OUTCOME = 64
# Beyond this depth, one pass over a space of at most `_MAX_WHOLE_SPACE_OUTCOMES` is cheaper.
_MAX_SEARCH_DEPTH = 128
_MAX_WHOLE_SPACE_OUTCOMES = 2**27
# Within a level of the search, new states are deduplicated after this many batches.
_DEDUPLICATION_BATCHES = 256
# A frontier of this many batches triggers `_probe_capacity`.
_MIN_PROBED_FRONTIER_BATCHES = 16
# The probe expands at most one in this many of the known states, which bounds its overhead.
_MIN_PROBE_YIELD = 16
# Each of its steps expands a batch or, if more, one in this many, to amortise merging the result.
_PROBE_BEAM_DIVISOR = 512


class Expansion(NamedTuple):
    """The outcomes of B states.

    Attributes:
        outcomes: The outcomes [B, A, K].
        successors: The next states' numbers [B, A, K], which are -1 outside the space.
        legal: The mask [B, A] of the legal actions.
    """

    outcomes: Outcome
    successors: Array
    legal: Array

    @property
    def is_continuing(self) -> Array:
        """The mask [B, A, K] of the possible outcomes of legal actions that do not terminate."""
        return (self.outcomes.probability > 0) & ~self.outcomes.terminated & self.legal[..., None]


class MemoryBudgetError(MemoryError):
    """The table would exceed the `max_bytes` of `tabulate_env`."""


def count_outcomes_per_state(env: FiniteEnv) -> int:
    """Return the number of outcomes of a state, over all actions. Needs a float64 scope."""
    space_size = env.observation_space.size
    num_actions = env.action_space.size
    if space_size > MAX_SPACE_SIZE:
        raise ValueError(f"The state space has {space_size:.3g} elements; the limit is 2^62.")
    require_memory(num_actions * BYTES_PER_OUTCOME, f"One state's {num_actions:,} actions")
    with explain_tracing_errors():
        return math.prod(expand_state.eval_shape(env, np.int64(0)).successors.shape)


def read_start_states(env: FiniteEnv) -> tuple[np.ndarray, np.ndarray]:
    """Return the start states' numbers [N] and their probabilities [N]."""
    space = env.observation_space
    with explain_tracing_errors():
        start = jax.device_get(_expand_start(env))
    if np.isnan(start.probability).any() and (fault := describe_fault(env)):
        raise ValueError(f"The start depends on {fault}.")
    start = Outcome(*(column[start.probability != 0] for column in start))
    if not (is_inside := space.contains(start.state)).all():
        label = space.describe(start.state[is_inside.argmin()])
        raise ValueError(f"The start state {label} is outside {space!r}.")
    return space.number(start.state.astype(np.int64)), start.probability


def build_axis_labels(env: FiniteEnv, numbers: np.ndarray) -> AxisLabels:
    """Return the axes of the model of `env` over the states with these sorted `numbers`."""
    space = env.observation_space
    subset = None if len(numbers) == space.size else space.element(numbers).astype(np.int32)
    return AxisLabels(States(space=space, subset=subset), env.action_space)


def get_objective_settings(env: FiniteEnv) -> dict[str, Any]:
    """Return the `MDP` options that a model inherits from its environment."""
    settings = {"discount": env.discount, "horizon": env.horizon, "max_steps": env.max_steps}
    return settings | {"average": declares_average(env)}


def tabulate_env(env: FiniteEnv, max_bytes: float = math.inf) -> MDP:
    """Build the stored model over the states reachable from the start. Needs a float64 scope.

    Raises:
        MemoryBudgetError: If building it would take more than `max_bytes`.
        MemoryError: If building it would take more than the free memory.
        ValueError: If a reachable state has an invalid outcome.
    """
    expander = _StateExpander(env, max_bytes)
    start_numbers, start_probabilities = read_start_states(env)
    numbers = _find_reachable_states(expander, np.unique(start_numbers))
    labels = build_axis_labels(env, numbers)
    start = np.bincount(numbers.searchsorted(start_numbers), start_probabilities, len(numbers))
    rows, legal = _collect_rows(expander, numbers, labels)
    lengths = rows.lengths.reshape(labels.shape)
    offsets = np.concatenate([[0], lengths.sum(1).cumsum()])

    def read_rows(block: slice) -> SparseRows:
        report_build_progress(f"{block.start:,} of {len(numbers):,} states stored")
        entries = slice(offsets[block.start], offsets[block.stop])
        return rows.select_entries(lengths[block].ravel(), entries)

    options = get_objective_settings(env) | labels._asdict() | {"legal": legal, "start": start}
    return MDP.assemble(labels.shape, (build_sparse, lengths, read_rows), None, "sas", options)


def require_no_fault(env: FiniteEnv, labels: AxisLabels, row: int) -> None:
    """Raise a `ValueError` if an outcome of row `s * A + a` depends on a fault."""
    state, action = divmod(int(row), labels.actions.size)
    if fault := describe_fault(env, labels.states.elements(np.asarray(state)), action):
        labels.raise_row_error(row, f"the outcome depends on {fault}")


@jax.jit
def expand_state(env: FiniteEnv, number: jax.Array) -> Expansion:
    """Return the expansion, without a batch axis, of the state with this `number`."""
    space = env.observation_space
    outcomes, legal = expand_element(env, space.element(number))
    successors = space.number(outcomes.state.astype(number.dtype))
    return Expansion(outcomes, jnp.where(space.contains(outcomes.state), successors, -1), legal)


_expand_start = host_jit(expand_start)
_expand_states = host_jit(jax.vmap(expand_state, in_axes=(None, 0)))


class _StateExpander:
    """Evaluates an environment's outcomes in fixed-size batches, within a memory budget."""

    def __init__(self, env: FiniteEnv, max_bytes: float) -> None:
        self.space_size = env.observation_space.size
        self.max_bytes = max_bytes
        self.env = jax.device_put(env)
        self.outcomes_per_state = count_outcomes_per_state(env)
        self.batch_size = min(self.space_size, max(1, _BATCH_OUTCOMES // self.outcomes_per_state))
        self.require_capacity(self.batch_size)

    def require_capacity(self, num_states: int) -> None:
        """Raise a `MemoryError` if a table of `num_states` would not fit."""
        byte_count = num_states * self.outcomes_per_state * BYTES_PER_OUTCOME
        if byte_count > self.max_bytes:
            raise MemoryBudgetError
        require_memory(
            byte_count,
            f"Tabulating at least {num_states:,} states of {self.outcomes_per_state:,} outcomes",
            "Use smaller ranges or fewer fields.",
        )

    def expand_batches(self, numbers: np.ndarray) -> Iterator[Expansion]:
        """Yield the expansions of consecutive batches of `numbers`, as NumPy arrays."""
        for start in range(0, len(numbers), self.batch_size):
            batch = numbers[start : start + self.batch_size]
            expansion = _expand_states(self.env, np.resize(batch, self.batch_size))
            yield jax.tree.map(operator.itemgetter(slice(len(batch))), jax.device_get(expansion))


def _find_edges(expansion: Expansion) -> np.ndarray:
    """Return the mask [B, A, K] of the outcomes that continue in a state of the space."""
    return np.asarray(expansion.is_continuing & (expansion.successors >= 0))


def _find_reachable_states(expander: _StateExpander, start: np.ndarray) -> np.ndarray:
    """Return the sorted numbers of the states reachable from `start`, by breadth-first search."""
    is_small = expander.space_size * expander.outcomes_per_state <= _MAX_WHOLE_SPACE_OUTCOMES
    max_depth = min(_MAX_SEARCH_DEPTH, expander.space_size // expander.batch_size)
    visited = start
    frontier = start
    expander.require_capacity(len(visited))
    depth = 0
    is_probed = False
    while len(frontier) and len(visited) < expander.space_size:
        depth += 1
        if is_small and depth > max_depth:
            return _search_whole_space(expander, start)
        if not is_probed and len(frontier) >= _MIN_PROBED_FRONTIER_BATCHES * expander.batch_size:
            _probe_capacity(expander, visited, frontier)
            is_probed = True
        visited, frontier = _expand_frontier(expander, visited, frontier)
    return visited


def _probe_capacity(expander: _StateExpander, visited: np.ndarray, frontier: np.ndarray) -> None:
    """Raise a `MemoryError` early if a beam search reaches more states than would fit.

    Neighbouring states have mostly the same successors, so a narrow, deep search finds far more
    states per expansion than a breadth-first one. All are reachable, so the error is never false.
    """
    space_bytes = expander.space_size * expander.outcomes_per_state * BYTES_PER_OUTCOME
    if space_bytes <= min(expander.max_bytes, get_free_memory()):
        return
    generator = np.random.default_rng(0)
    expanded_count = 0
    while len(frontier) and expanded_count * _MIN_PROBE_YIELD <= len(visited):
        beam_size = max(expander.batch_size, len(visited) // _PROBE_BEAM_DIVISOR)
        beam = generator.choice(frontier, min(beam_size, len(frontier)), replace=False)
        expanded_count += beam_size
        visited, frontier = _expand_frontier(expander, visited, beam)


def _expand_frontier(
    expander: _StateExpander, visited: np.ndarray, frontier: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `visited` with the successors of `frontier` added, and the added ones, both sorted."""
    chunks = []
    for expansion in expander.expand_batches(frontier):
        successors = _sort_unique(expansion.successors[_find_edges(expansion)])
        indices = np.minimum(visited.searchsorted(successors), len(visited) - 1)
        chunks.append(successors[visited[indices] != successors])
        report_build_progress(f"{len(visited):,} states found")
        if len(chunks) == _DEDUPLICATION_BATCHES:
            chunks = [_sort_unique(np.concatenate(chunks))]
            expander.require_capacity(len(visited) + len(chunks[0]))
    frontier = _sort_unique(np.concatenate(chunks))
    visited = np.insert(visited, visited.searchsorted(frontier), frontier)
    expander.require_capacity(len(visited))
    return visited, frontier


def _sort_unique(numbers: Array) -> np.ndarray:
    """Return `np.unique` by sorting alone, which is several times faster than its hash table."""
    numbers = np.sort(numbers)
    return numbers[np.diff(numbers, prepend=-1) != 0]


def _search_whole_space(expander: _StateExpander, start: np.ndarray) -> np.ndarray:
    """Return the reachable states' numbers, from the edges of every state in the space."""
    edge_counts = [np.zeros(1, int)]
    targets: list[Array] = []
    for expansion in expander.expand_batches(np.arange(expander.space_size)):
        report_build_progress(f"{len(targets) * expander.batch_size:,} states searched")
        is_edge = _find_edges(expansion)
        edge_counts.append(is_edge.sum((1, 2)))
        targets.append(expansion.successors[is_edge].astype(np.int32))
    indptr = np.concatenate(edge_counts).cumsum()
    tree = search_breadth_first(indptr, np.concatenate(targets), start)
    expander.require_capacity(len(tree.order))
    return np.flatnonzero(tree.reached)


def _collect_rows(
    expander: _StateExpander, numbers: np.ndarray, labels: AxisLabels
) -> tuple[SparseRows, np.ndarray]:
    """Return all the model's rows, and the mask [S, A] of the legal actions."""
    num_actions = labels.actions.size
    chunks = []
    state_count = 0
    for outcomes, successors, legal in expander.expand_batches(numbers):
        is_stored = (outcomes.probability != 0) & legal[..., None]
        lengths = is_stored.sum(-1).ravel()
        rows = state_count * num_actions + np.repeat(np.arange(lengths.size), lengths)
        successors = successors[is_stored]
        rewards = outcomes.reward[is_stored]
        probabilities = outcomes.probability[is_stored]
        if (is_nan := np.isnan(probabilities)).any():
            require_no_fault(expander.env, labels, rows[is_nan.argmax()])
        if (is_outside := successors < 0).any():
            space = labels.states.space
            entry = is_outside.argmax()
            label = space.describe(outcomes.state[is_stored][entry])
            labels.raise_row_error(rows[entry], f"the next state {label} is outside {space!r}")
        if not (is_finite := np.isfinite(rewards)).all():
            entry = is_finite.argmin()
            labels.raise_row_error(rows[entry], f"the reward is {rewards[entry]}")
        indices = np.minimum(numbers.searchsorted(successors), len(numbers) - 1)
        # An outcome that terminates outside the reachable states is stored as a self-loop.
        indices = np.where(numbers[indices] == successors, indices, rows // num_actions)
        terminated = outcomes.terminated[is_stored]
        chunk = SparseRows(lengths, indices.astype(np.int32), probabilities, rewards, terminated)
        chunks.append((legal, *chunk))
        state_count += len(legal)
        report_build_progress(f"{state_count:,} of {len(numbers):,} states checked")
    legal_mask, *columns = map(np.concatenate, zip(*chunks, strict=True))
    all_rows = SparseRows(*columns)
    if not np.any(all_rows.terminated):
        all_rows = all_rows._replace(terminated=None)
    return all_rows, legal_mask
