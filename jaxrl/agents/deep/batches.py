"""Batches of experience, split into minibatches or into blocks that fit a CPU's cache.

A batch is a pytree of arrays [B, ...].
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from jaxrl.agents.agent import Experience
from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.fusion import run_as_opaque_call
from jaxrl.backend.indexing import get_row, set_row, take_rows
from jaxrl.backend.sharding import select_for_one_cpu, shard_rows
from jaxrl.core.keys import draw_bounded_integers
from jaxrl.runtime.array_types import PyTree

_MAX_BLOCK_SIZE = 256

# Maps observations [B, ...] and masks [B, A] of legal actions to state values [B].
type ValueFunction = Callable[[PyTree, jax.Array | None], jax.Array]


def flatten_steps[Tree](steps: Tree) -> Tree:
    """Reshape each array [T, N, ...] of `steps` to [T * N, ...]."""
    flattened: Tree = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)
    return flattened


def count_rows(batch: PyTree) -> int:
    """Return the length B of the leading axis, which all arrays of `batch` must have."""
    row_count = len(jax.tree.leaves(batch)[0])
    chex.assert_tree_shape_prefix(batch, (row_count,))
    return row_count


def require_equal_minibatches(row_count: int, num_minibatches: int) -> None:
    """Raise `ValueError` unless `num_minibatches` divides `row_count`."""
    if row_count % num_minibatches:
        raise ValueError(
            f"num_minibatches ({num_minibatches:,}) must divide num_envs * num_steps "
            f"({row_count:,})."
        )


def scan_minibatches[State, Batch](
    update_state: Callable[[State, Batch], State],
    state: State,
    key: jax.Array,
    batch: Batch,
    num_epochs: int,
    num_minibatches: int,
) -> State:
    """Apply `state = update_state(state, minibatch)` to shuffled minibatches.

    The indices form a matrix with one row per minibatch, and each epoch rotates every column by an
    independent random offset. This stratified shuffle needs no sort.

    Args:
        update_state: The function that learns from one minibatch.
        state: The initial state.
        key: The random key of the shuffle.
        batch: Arrays [B, ...]. Each row occurs in exactly one minibatch of each epoch.
        num_epochs: The number of passes over `batch`.
        num_minibatches: The number of minibatches per pass, which must divide B.

    Returns:
        The final state.
    """
    size = count_rows(batch) // num_minibatches
    rotations = draw_bounded_integers(key, (num_epochs, size), num_minibatches)

    def process_minibatch(state: State, step: jax.Array) -> tuple[State, None]:
        def gather_minibatch() -> PyTree:
            offsets = rotations[step // num_minibatches] + step
            matrix_rows = jax.lax.rem(offsets, jnp.int32(num_minibatches))
            indices = matrix_rows * size + jnp.arange(size, dtype=jnp.int32)
            return jax.tree.map(lambda x: take_rows(x, indices), batch)

        return update_state(state, run_as_opaque_call(gather_minibatch)), None

    steps = jnp.arange(num_epochs * num_minibatches, dtype=jnp.int32)
    state, _ = jax.lax.scan(process_minibatch, state, steps)
    return state


def compute_next_values(
    experience: Experience, values: jax.Array, compute_values: ValueFunction
) -> jax.Array:
    """Compute V(next_obs) for each step.

    Args:
        experience: The steps [T, N].
        values: V(obs) [T, N], which a CPU reuses for the preceding step.
        compute_values: The value function.

    Returns:
        The values [T, N]. Those of steps that terminate are arbitrary.
    """
    chex.assert_rank(values, 2)

    def evaluate_all_steps() -> jax.Array:
        batch = flatten_steps((experience.moves.next_obs, experience.next_legal))
        return compute_values(*shard_rows(batch)).reshape(values.shape)

    # The data-dependent loop would make an accelerator wait for the host.
    return select_by_platform(
        cpu=lambda: _shift_values(experience, values, compute_values), default=evaluate_all_steps
    )


def _shift_values(
    experience: Experience, values: jax.Array, compute_values: ValueFunction
) -> jax.Array:
    """Reuse the next step's value, except at the last step and at those with a truncation."""
    step_count = len(values)
    steps = jnp.arange(step_count, dtype=jnp.int32)
    needs_evaluation = experience.moves.truncated.any(1) | (steps == step_count - 1)
    inputs = (experience.moves.next_obs, experience.next_legal)

    def find_next_step(previous_step: jax.Array) -> jax.Array:
        return jnp.where(needs_evaluation & (steps > previous_step), steps, step_count).min()

    def evaluate_step(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, next_values = carry
        batch = jax.tree.map(lambda x: get_row(x, step), inputs)
        step_values = map_blocks(lambda block: compute_values(*block), batch)
        return find_next_step(step), set_row(next_values, step, step_values)

    initial = (find_next_step(jnp.int32(-1)), jnp.roll(values, -1, axis=0))
    _, next_values = jax.lax.while_loop(lambda carry: carry[0] < step_count, evaluate_step, initial)
    return next_values


def map_blocks[Result](function: Callable[[PyTree], Result], batch: PyTree) -> Result:
    """Return `function(batch)`, for a function that processes each row independently."""
    return _apply_in_blocks(
        function, batch, lambda blocks: flatten_steps(jax.lax.map(function, blocks))
    )


def average_over_blocks[Result](function: Callable[[PyTree], Result], batch: PyTree) -> Result:
    """Return `function(batch)`, for a function whose results are means over the rows."""

    def average_results(blocks: PyTree) -> PyTree:
        jitted = jax.jit(function)  # traced once for both the shapes and the loop
        weight = 1 / count_rows(blocks)

        def add_block(mean: PyTree, block: PyTree) -> tuple[PyTree, None]:
            return jax.tree.map(lambda old, new: old + weight * new, mean, jitted(block)), None

        shapes = jax.eval_shape(jitted, jax.tree.map(lambda x: x[0], blocks))
        mean, _ = jax.lax.scan(add_block, jax.tree.map(jnp.zeros_like, shapes), blocks)
        return mean

    return _apply_in_blocks(function, batch, average_results)


def _apply_in_blocks[Result](
    function: Callable[[PyTree], Result],
    batch: PyTree,
    blocked_function: Callable[[PyTree], Result],
) -> Result:
    """Call `function` or, for many rows on a CPU, `blocked_function` on [blocks, size, ...]."""
    row_count = count_rows(batch)
    sizes = range(_MAX_BLOCK_SIZE, _MAX_BLOCK_SIZE // 8, -1)
    block_size = next((size for size in sizes if row_count % size == 0), None)
    if block_size is None or row_count < 2 * _MAX_BLOCK_SIZE:
        return function(shard_rows(batch))
    return select_for_one_cpu(
        cpu=lambda: blocked_function(
            jax.tree.map(lambda x: x.reshape(-1, block_size, *x.shape[1:]), batch)
        ),
        default=lambda: function(shard_rows(batch)),
    )
