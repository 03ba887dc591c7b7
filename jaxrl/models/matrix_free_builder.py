"""From a `FiniteEnv` to a matrix-free `MDP`: check every outcome once, and store none."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.compiler_options import host_jit
from jaxrl.backend.devices import put_on_device
from jaxrl.backend.tuning import scale_block_size, select_sweep_device
from jaxrl.core.env import FiniteEnv
from jaxrl.core.env_validation import validate_model
from jaxrl.core.introspection.tracing import explain_tracing_errors
from jaxrl.core.keys import hash_uint32
from jaxrl.models import inputs, tabulation
from jaxrl.models.build import AxisLabels, TransitionTables, compute_row_divisors
from jaxrl.models.inputs import MAX_ROWS
from jaxrl.models.matrix_free import SWEEP_BYTES_PER_OUTCOME, MatrixFree
from jaxrl.models.mdp import MDP
from jaxrl.models.rewards import compute_expected_rewards
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import allocate_aligned, iterate_state_blocks
from jaxrl.models.tabulation import BYTES_PER_OUTCOME, MemoryBudgetError, expand_state
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.build_monitor import report_build_progress
from jaxrl.runtime.resources import get_free_memory
from jaxrl.runtime.thread_pool import JaxThreadPool
from jaxrl.runtime.validation import require_memory

# The peak memory of a solve, for each state-action pair of the whole space.
_BYTES_PER_PAIR = 80
# A table is preferred up to this many bytes, or this multiple of the matrix-free memory.
_MAX_TABLE_BYTES = 2**31
_MAX_TABLE_MEMORY_RATIO = 4
# With post-decision states, a table is preferred only up to this many bytes.
_MAX_POST_DECISION_TABLE_BYTES = 2**27
# The outcomes per call. Each level of the search costs a whole call, however few states it has.
_SUMMARY_BLOCK_OUTCOMES = 2**19
_SEARCH_BLOCK_OUTCOMES = 2**16


class OutcomeSummary(NamedTuple):
    """Sums over the outcomes of each action of B states. All shapes are [B, A].

    Attributes:
        legal: Whether the action is legal.
        total: The sum of the probabilities, or NaN if an outcome is invalid.
        reward: The sum of probability times reward.
        ending: The sum of the probabilities that terminate.
        post_decision: The post-decision state's number, -1 outside the space; or None.
        signature: With `post_decision`, the expectation of a hash of the next state.
    """

    legal: Array
    total: Array
    reward: Array
    ending: Array
    post_decision: Array | None
    signature: Array | None


def build_model(env: FiniteEnv, matrix_free: bool | None) -> MDP:
    """Build the stored or the matrix-free model. Needs a float64 scope.

    With `matrix_free=None`, the size of the problem selects the storage.
    """
    validate_model(env)
    if matrix_free is not None:
        return build_matrix_free_model(env) if matrix_free else tabulation.tabulate_env(env)
    space_size = env.observation_space.size
    outcomes_per_state = tabulation.count_outcomes_per_state(env)
    if space_size * outcomes_per_state * BYTES_PER_OUTCOME <= _MAX_POST_DECISION_TABLE_BYTES:
        return tabulation.tabulate_env(env)
    pair_count = space_size * env.action_space.size
    matrix_free_bytes = pair_count * _BYTES_PER_PAIR
    free_bytes = get_free_memory()
    is_feasible = pair_count <= MAX_ROWS and matrix_free_bytes <= free_bytes
    if is_feasible and outcomes_per_state > env.action_space.size and _has_post_decision(env):
        return build_matrix_free_model(env)
    max_bytes = min(max(_MAX_TABLE_BYTES, _MAX_TABLE_MEMORY_RATIO * matrix_free_bytes), free_bytes)
    # Few of the states may be reachable, so a table is tried however large the space is.
    with contextlib.suppress(MemoryBudgetError):
        return tabulation.tabulate_env(env, max_bytes)
    return build_matrix_free_model(env)


def build_matrix_free_model(env: FiniteEnv) -> MDP:
    """Build the matrix-free model over the states reachable from the start.

    Needs a float64 scope.

    Raises:
        MemoryError: If the whole space has too many state-action pairs.
        ValueError: If a reachable state has an invalid outcome or post-decision state.
    """
    space_size = env.observation_space.size
    num_actions = env.action_space.size
    outcomes_per_state = tabulation.count_outcomes_per_state(env)
    pair_count = space_size * num_actions
    sizes = f"{space_size:,} states of {num_actions:,} actions"
    advice = "Use smaller ranges or fewer fields, or learn a policy with jaxrl.train."
    if pair_count > MAX_ROWS:
        raise MemoryError(f"{sizes} are over the limit of 2^31 pairs for exact solving. {advice}")
    require_memory(pair_count * _BYTES_PER_PAIR, f"Solving {sizes}", advice)
    sweep_bytes = space_size * outcomes_per_state * SWEEP_BYTES_PER_OUTCOME
    device = select_sweep_device(sweep_bytes, 12 * pair_count)
    host_env = jax.device_put(env)
    device_env = put_on_device(env, device)

    def create_block(outcome_count: int) -> np.ndarray:
        state_count = max(1, scale_block_size(outcome_count, device) // outcomes_per_state)
        return np.zeros(min(space_size, state_count), np.int32)

    summary_block = create_block(_SUMMARY_BLOCK_OUTCOMES)
    search_block = create_block(_SEARCH_BLOCK_OUTCOMES)
    with jax.default_device(device), JaxThreadPool() as pool:
        with explain_tracing_errors():
            summary_future = pool.submit(_summarise_states.lower(device_env, summary_block).compile)
            lowered = _mark_successors.lower(device_env, np.zeros(space_size, bool), search_block)
            search_future = pool.submit(lowered.compile)
        start_numbers, start_probabilities = tabulation.read_start_states(host_env)
        mark_successors = functools.partial(search_future.result(), device_env)
        numbers = _find_reachable_states(
            mark_successors, len(search_block), space_size, start_numbers
        )
        summarise_block = functools.partial(summary_future.result(), device_env)
        summary = _summarise_all_states(summarise_block, len(summary_block), numbers, pool)
    start = np.bincount(numbers.searchsorted(start_numbers), start_probabilities, len(numbers))
    return _assemble_model(host_env, numbers, summary, start, outcomes_per_state // num_actions)


def _assemble_model(
    env: FiniteEnv,
    numbers: np.ndarray,
    summary: OutcomeSummary,
    start: np.ndarray,
    num_outcomes: int,
) -> MDP:
    """Validate `summary`, normalise it in place, and build the model over the states `numbers`."""
    labels = tabulation.build_axis_labels(env, numbers)
    num_states, num_actions = labels.shape
    legal = summary.legal
    lookup = None
    if num_states < env.observation_space.size:
        lookup = np.zeros(env.observation_space.size, np.int32)
        lookup[numbers] = np.arange(num_states)
    for block in iterate_state_blocks(num_states, num_actions):
        report_build_progress(f"{block.start:,} of {num_states:,} states normalised")
        first_row = block.start * num_actions
        is_invalid = legal[block] & ~np.isfinite(summary.total[block] + summary.reward[block])
        if is_invalid.any():
            _raise_outcome_error(env, numbers, labels, first_row + int(is_invalid.argmax()))
        totals = summary.total[block].ravel()
        compute_row_divisors(totals, legal[block].ravel(), first_row, labels, sum_error=0)
    weights = allocate_aligned((*labels.shape, 1))
    scales = np.divide(1, summary.total, out=weights[..., 0], where=legal)
    for sums in (summary.reward, summary.ending, summary.signature):
        if sums is not None:
            sums[~legal] = 0
            sums *= scales
    rows, links = _deduplicate_sources(summary, labels, num_outcomes)
    transitions = MatrixFree(
        weights=weights,
        links=links[..., None],
        sources=(numbers[rows // num_actions] * num_actions + rows % num_actions).astype(np.int32),
        lookup=lookup,
        env=env,
        num_outcomes=num_outcomes,
    )
    endings = None
    if summary.ending.any():
        states = np.arange(num_states, dtype=np.int32)[:, None, None]
        self_loops = np.broadcast_to(states, weights.shape)
        endings = Sparse.from_padded(summary.ending[..., None], self_loops)
    terminal = np.zeros(num_states, bool)
    rewards, _ = compute_expected_rewards(
        TransitionTables(transitions), summary.reward, legal, terminal, labels
    )
    return MDP(
        transitions=transitions,
        endings=endings,
        outcome_rewards=None,
        rewards=rewards,
        start=inputs.read_start(start, terminal, labels.states),
        terminal=terminal,
        states=labels.states,
        actions=labels.actions,
        **tabulation.get_objective_settings(env),
    )


def _has_post_decision(env: FiniteEnv) -> bool:
    state = env.observation_space.element(np.int32(0))
    action = env.action_space.element(np.int32(0))
    with explain_tracing_errors():
        return jax.eval_shape(type(env).post_decision_element, env, state, action) is not None


@functools.partial(host_jit, donate_argnums=1)
def _mark_successors(env: FiniteEnv, is_reached: jax.Array, numbers: jax.Array) -> jax.Array:
    """Add the successors of the states `numbers` [B] to the mask `is_reached` [space size]."""
    expansion = jax.vmap(expand_state, (None, 0))(env, numbers)
    successors = jnp.where(expansion.is_continuing, expansion.successors, -1)
    return is_reached.at[successors].set(True, mode="drop", wrap_negative_indices=False)


@host_jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _summarise_states(env: FiniteEnv, number: jax.Array) -> OutcomeSummary:
    space = env.observation_space
    actions = env.action_space
    (probability, _, reward, terminated), successors, legal = expand_state(env, number)
    is_valid = (probability == 0) | (probability > 0) & (successors >= 0)
    total = jnp.where(is_valid, probability, jnp.nan).sum(1)
    reward = jnp.where(probability == 0, 0, probability * reward).sum(1)
    ending = jnp.where(terminated, probability, 0).sum(1)
    all_actions = actions.element(jnp.arange(actions.size, dtype=jnp.int32))
    get_post_decision = functools.partial(env.post_decision_element, space.element(number))
    elements = jax.vmap(get_post_decision)(all_actions)
    if elements is None:
        return OutcomeSummary(legal, total, reward, ending, None, None)
    hashes = (hash_uint32(successors.astype(np.uint32) + 1) >> 1).astype(np.int32) * 2.0**-31
    signature = jnp.where(terminated, 0, probability * hashes).sum(1)
    post_decision = jnp.where(space.contains(elements), space.number(elements), -1)
    return OutcomeSummary(legal, total, reward, ending, post_decision, signature)


def _find_reachable_states(
    mark_successors: Callable[[jax.Array, np.ndarray], jax.Array],
    block_size: int,
    space_size: int,
    start: np.ndarray,
) -> np.ndarray:
    """Return the sorted numbers of the states reachable from `start`."""
    is_reached = np.zeros(space_size, bool)
    is_expanded = is_reached.copy()
    is_reached[start] = True
    expanded_count = 0
    while not is_reached.all() and len(frontier := np.flatnonzero(is_reached != is_expanded)):
        is_expanded[frontier] = True
        device_mask = jnp.array(is_reached)
        for offset in range(0, len(frontier), block_size):
            numbers = _get_padded_block(frontier, offset, block_size)
            device_mask = mark_successors(device_mask, numbers).block_until_ready()
            expanded_count += min(block_size, len(frontier) - offset)
            report_build_progress(f"{expanded_count:,} states found")
        is_reached = np.asarray(device_mask)
    return np.flatnonzero(is_reached)


def _get_padded_block(numbers: np.ndarray, offset: int, block_size: int) -> np.ndarray:
    return np.resize(numbers[offset : offset + block_size].astype(np.int32), block_size)


def _summarise_all_states(
    summarise_block: Callable[[np.ndarray], OutcomeSummary],
    block_size: int,
    numbers: np.ndarray,
    pool: JaxThreadPool,
) -> OutcomeSummary:
    """Return the summary of the states `numbers` as NumPy arrays, computed in parallel blocks."""
    summary = jax.tree.map(
        lambda column: np.empty((len(numbers), column.shape[1]), column.dtype),
        summarise_block(_get_padded_block(numbers, 0, block_size)),
    )

    def fill_block(offset: int) -> None:
        block_summary = summarise_block(_get_padded_block(numbers, offset, block_size))
        columns = zip(jax.tree.leaves(summary), jax.tree.leaves(block_summary), strict=True)
        for column, values in columns:
            column[offset : offset + block_size] = np.asarray(values)[: len(numbers) - offset]

    offsets = range(0, len(numbers), block_size)
    # Closing the iterator after an error cancels the remaining blocks.
    results = cast(Generator[None], pool.map(fill_block, offsets))
    with contextlib.closing(results):
        for offset, _ in zip(offsets, results, strict=True):
            report_build_progress(f"{offset:,} of {len(numbers):,} states checked")
    return summary


def _raise_outcome_error(
    env: FiniteEnv, numbers: np.ndarray, labels: AxisLabels, row: int
) -> NoReturn:
    """Raise a `ValueError` that describes the first invalid outcome of `row`."""
    tabulation.require_no_fault(env, labels, row)
    space = labels.states.space
    state, action = divmod(row, labels.actions.size)
    outcomes = jax.device_get(expand_state(env, numbers[state]).outcomes)
    columns = (column[action] for column in outcomes)
    for probability, successor, reward, _ in zip(*columns, strict=True):
        if probability != 0 and not space.contains(successor):
            reason = f"the next state {space.describe(successor)} is outside {space!r}"
            labels.raise_row_error(row, reason)
        if not probability >= 0:
            labels.raise_probability_error(row, space.describe(successor), probability)
        if probability != 0 and not np.isfinite(reward):
            labels.raise_row_error(row, f"the reward is {reward}")
    labels.raise_row_error(row, "the probabilities or rewards overflow")


def _deduplicate_sources(
    summary: OutcomeSummary, labels: AxisLabels, num_outcomes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one row [P] for each post-decision state, and each row's index [S, A] among those."""
    space = labels.states.space
    rows = np.flatnonzero(summary.legal).astype(np.int32)
    links = allocate_aligned(labels.shape, np.int32)
    if summary.post_decision is None or summary.signature is None:
        links.ravel()[rows] = np.arange(len(rows), dtype=np.int32)
        return rows, links
    post_decision = summary.post_decision.ravel()[rows]
    if post_decision.min() < 0:
        reason = f"the post-decision state is outside {space!r}"
        labels.raise_row_error(rows[post_decision.argmin()], reason)
    first_rows = np.full(space.size, -1, np.int32)
    first_rows[post_decision[::-1]] = rows[::-1]
    signature = summary.signature.ravel()
    differences = abs(signature[rows] - signature[first_rows][post_decision])
    if differences.max() > (num_outcomes + 16) * 2.0**-50:
        index = differences.argmax()
        state, action = divmod(first_rows[post_decision[index]], labels.actions.size)
        labels.raise_row_error(
            rows[index],
            f"the post-decision state is that of action {labels.describe_action(action)} in state "
            f"{labels.states.describe(state)}, but the probabilities of the next states differ",
        )
    links.ravel()[rows] = (np.cumsum(first_rows >= 0, dtype=np.int32) - 1)[post_decision]
    return first_rows[first_rows >= 0], links
