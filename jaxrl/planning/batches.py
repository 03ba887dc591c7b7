"""A vectorised solver for many parameter settings of one small discounted environment."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.compiler_options import host_jit
from jaxrl.backend.indexing import take_rows
from jaxrl.core.env import FiniteEnv
from jaxrl.core.expansion import expand_start
from jaxrl.core.policy import SUM_TOLERANCE
from jaxrl.core.states import States
from jaxrl.core.struct import replace_unchecked
from jaxrl.models.sparse import Sparse
from jaxrl.planning import pure
from jaxrl.planning.bellman import Model, backup, compute_residual
from jaxrl.planning.pure_iteration import iterate_to_tolerance
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.thread_pool import JaxThreadPool

# One compiled call solves about this many outcomes, which fit in the CPU's cache.
_OUTCOMES_PER_CALL = 2**16
_MAX_SETTINGS_PER_CALL = 256
# A setting that has not converged after this many sweeps is solved by policy iteration.
_MAX_SWEEPS = 1000
_SWEEPS_PER_CHECK = 8
_MAX_NEWTON_STEPS = 50
_MAX_UNROLLED = 8


class BatchOutput(NamedTuple):
    """The solutions of N settings.

    Attributes:
        values: V [N, S].
        actions: The greedy action indices [N, S].
        start_value: The mean of V under the start distribution [N].
        error_bound: The bound [N] on the error of V; NaN for an invalid setting.
    """

    values: Array
    actions: Array
    start_value: Array
    error_bound: Array


class _SweepState(NamedTuple):
    values: jax.Array
    sweep_count: Array | int
    is_unconverged: Array | bool


def solve_vectorized(
    env: FiniteEnv,
    columns: dict[str, np.ndarray],
    states: States,
    outcome_count: int,
    tolerance: float,
) -> BatchOutput:
    """Tabulate and solve N settings of `env` under `vmap`. Requires a float64 scope.

    Args:
        env: The environment whose parameters the settings replace.
        columns: The values [N] of "discount" and of each other parameter that varies.
        states: The states of every setting's model.
        outcome_count: The total number of outcomes in one setting's model.
        tolerance: The target error bound.

    Returns:
        The solutions. A setting is solved only if its `error_bound` is at most `tolerance`.
    """
    chunk_size = int(np.clip(_OUTCOMES_PER_CALL // outcome_count, 1, _MAX_SETTINGS_PER_CALL))
    env, states = jax.device_put((env, states))

    def solve_settings(
        indices: np.ndarray, use_newton: bool, map_chunks: Callable[..., Iterable[BatchOutput]]
    ) -> BatchOutput:
        def run_chunk(offset: int) -> BatchOutput:
            chunk_indices = indices.take(range(offset, offset + chunk_size), mode="clip")
            chunk = {name: column[chunk_indices] for name, column in columns.items()}
            return jax.device_get(_solve_chunk(env, states, chunk, tolerance, use_newton))

        # The first chunk compiles the program before any other thread calls it.
        chunks = [run_chunk(0), *map_chunks(run_chunk, range(chunk_size, len(indices), chunk_size))]
        fields = zip(*chunks, strict=True)
        return BatchOutput(*(np.concatenate(field)[: len(indices)] for field in fields))

    with JaxThreadPool() as pool:
        output = solve_settings(np.arange(len(columns["discount"])), False, pool.map)
    if len(unconverged := np.flatnonzero(output.error_bound > tolerance)):
        # Batched factorisations that are called from several threads can deadlock.
        newton_output = solve_settings(unconverged, True, map)
        for field, newton_field in zip(output, newton_output, strict=True):
            field[unconverged] = newton_field
    return output


@host_jit(static_argnums=4)
def _solve_chunk(
    env: FiniteEnv,
    states: States,
    columns: dict[str, jax.Array],
    tolerance: float,
    use_newton: bool,
) -> BatchOutput:
    def build_model(setting: dict[str, jax.Array]) -> Model:
        return pure.from_env(replace_unchecked(env, setting), states)

    def solve_setting(
        setting: dict[str, jax.Array], model: Model, initial_values: jax.Array
    ) -> BatchOutput:
        max_newton_steps = _MAX_NEWTON_STEPS if use_newton else None
        estimate = iterate_to_tolerance(model, None, initial_values, tolerance, max_newton_steps)
        probabilities, start_elements, _, _ = expand_start(replace_unchecked(env, setting))
        start_indices = states.find(start_elements)
        total = probabilities.sum()
        is_valid = ((probabilities == 0) | (probabilities > 0) & (start_indices >= 0)).all()
        is_valid &= abs(total - 1) <= SUM_TOLERANCE
        error_bound = jnp.where(is_valid, estimate.error_bound, jnp.nan)
        start_value = probabilities @ estimate.values[start_indices] / total
        _, actions = backup(model, estimate.values)
        return BatchOutput(estimate.values, actions, start_value, error_bound)

    models = jax.vmap(build_model)(columns)
    initial_values = jnp.zeros_like(models.rewards[..., 0])
    if not use_newton:
        try:
            successors = jax.vmap(lambda x: _get_successors(build_model(x)), out_axes=None)(columns)
        except ValueError:  # the successors depend on the setting
            successors = jnp.moveaxis(_get_successors(models), 0, -1)
        initial_values = _run_batched_value_iteration(models, successors, tolerance)
    return jax.vmap(solve_setting)(columns, models, initial_values)


def _get_successors(model: Model) -> Array:
    assert isinstance(model.transitions, Sparse)
    return model.transitions.successors


def _run_batched_value_iteration(
    models: Model, successors: jax.Array, tolerance: float
) -> jax.Array:
    """Return V [N, S], for `successors` [S, A, K] or [S, A, K, N]."""
    # With the settings on the last axis, XLA vectorises across them.
    weights = jnp.moveaxis(models.transitions.weights, 0, -1)
    rewards = jnp.moveaxis(models.rewards, 0, -1)
    can_end = ((weights.sum(2) < 1 - 1e-9) & (rewards > -jnp.inf)).any((0, 1))
    weights = weights * models.discount
    _, action_count, successor_count, setting_count = weights.shape
    target_residual = tolerance * (1 - models.discount) / 2

    def run_sweep(values: jax.Array) -> jax.Array:
        def compute_terms(*index: int | slice) -> jax.Array:
            indices = successors[:, *index]
            if successors.ndim == 3:
                next_values = take_rows(values, indices)
            else:
                next_values = values[indices, jnp.arange(setting_count)]
            return weights[:, *index] * next_values

        def compute_q(action: int) -> jax.Array:
            terms = (compute_terms(action, index) for index in range(successor_count))
            return functools.reduce(operator.add, terms, rewards[:, action])

        if max(action_count, successor_count) > _MAX_UNROLLED:
            return (rewards + compute_terms(slice(None)).sum(2)).max(1)
        return functools.reduce(jnp.maximum, map(compute_q, range(action_count)))

    def run_checked_sweeps(state: _SweepState) -> _SweepState:
        values = jax.lax.fori_loop(
            0, _SWEEPS_PER_CHECK // 2, lambda _, values: run_sweep(run_sweep(values)), state.values
        )
        backed_up = run_sweep(values)
        change = backed_up - values
        residuals = compute_residual(change.min(0), change.max(0), can_end)
        is_unconverged = (residuals > target_residual).any()
        return _SweepState(backed_up, state.sweep_count + _SWEEPS_PER_CHECK, is_unconverged)

    state = jax.lax.while_loop(
        lambda state: state.is_unconverged & (state.sweep_count < _MAX_SWEEPS),
        run_checked_sweeps,
        _SweepState(jnp.zeros_like(rewards[:, 0]), sweep_count=0, is_unconverged=True),
    )
    return state.values.T
