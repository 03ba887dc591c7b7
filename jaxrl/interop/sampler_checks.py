"""Statistical tests that a finite problem's custom sampler matches its declared distribution."""

import collections
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.runtime.array_types import Array

_NUM_PAIRS = 64
_NUM_SAMPLES = 10_000
# With these thresholds, each comparison rejects a correct sampler with probability about 1e-9.
_P_VALUE = 1e-9
_STANDARD_ERRORS = 6.5


def check_samplers(env: FiniteEnv, states: np.ndarray, actions: np.ndarray, key: jax.Array) -> None:
    """Test an overridden `reset` against `start`, and an overridden `step` against `outcomes`.

    Args:
        env: The problem to test.
        states: Packed states [T, N, ...]. `step` is tested at a subset of them.
        actions: The action [T, N, ...] taken in each of `states`.
        key: The source of the samples.

    Raises:
        ValueError: A sampler disagrees with the declared distribution.
    """
    space = env.observation_space
    env_name = type(env).__name__
    keys = jax.random.split(key, _NUM_SAMPLES)
    if type(env).reset is not FiniteEnv.reset:
        starts = jax.vmap(lambda key: space.pack(env.reset(key)))(keys)
        _compare_states(space, env.start_table(), starts, f"{env_name}.reset disagrees with start")
    if type(env).step is FiniteEnv.step:
        return

    @jax.jit
    def sample_steps(state: jax.Array, action: jax.Array) -> tuple[Outcome, tuple[jax.Array, ...]]:
        def sample_step(key: jax.Array) -> tuple[jax.Array, ...]:
            next_state, reward, terminated = env.step(key, space.unpack(state), action)
            return space.pack(next_state), jnp.float32(reward), jnp.asarray(terminated)

        return env.outcome_table(state, action), jax.vmap(sample_step)(keys)

    states = states.reshape(-1, *states.shape[2:])
    actions = actions.reshape(-1, *actions.shape[2:])
    _, pair_indices = np.unique(np.column_stack([states, actions]), axis=0, return_index=True)
    for index in np.random.default_rng(0).permutation(pair_indices)[:_NUM_PAIRS]:
        table, samples = jax.device_get(sample_steps(states[index], actions[index]))
        next_states, rewards, terminated = samples
        context = (
            f"{env_name}.step disagrees with outcomes in state {space.describe(states[index])}, "
            f"action {env.action_space.describe(actions[index])}"
        )
        _compare_states(space, table, next_states, context)
        _compare_frequencies(
            table.probability, table.terminated.tolist(), terminated.tolist(), "terminated", context
        )
        _compare_rewards(table, rewards.astype(np.float64), context)


def _compare_states(space: FiniteSpace, table: Outcome, samples: Array, context: str) -> None:
    """Compare each field's marginal distribution, for a more specific error, and then the joint."""
    declared = np.asarray(table.state)
    samples = np.asarray(samples)

    def list_states(states: np.ndarray) -> list[Hashable]:
        return [tuple(state) if space.shape else state for state in states.tolist()]

    for axis, field in enumerate(getattr(space, "fields", ())):
        _compare_frequencies(
            table.probability, declared[:, axis].tolist(), samples[:, axis].tolist(), field, context
        )
    _compare_frequencies(
        table.probability, list_states(declared), list_states(samples), "the state", context
    )


def _compare_frequencies(
    probabilities: Array,
    declared: Sequence[Hashable],
    samples: Sequence[Hashable],
    name: str,
    context: str,
) -> None:
    """Apply an exact binomial test to the count of each value in `samples`."""
    from scipy.special import bdtr, bdtrc

    expected: dict[Hashable, float] = collections.defaultdict(float)
    for value, probability in zip(declared, np.asarray(probabilities).tolist(), strict=True):
        expected[value] += probability
    counts = collections.Counter(samples)
    total = len(samples)
    for value in {**counts, **expected}:
        # The float32 rounding error of a probability near 1 can exceed what the test allows.
        probability = min(expected[value], 1 - 1e-6)
        count = counts[value]
        if min(bdtr(count, total, probability), bdtrc(count - 1, total, probability)) < _P_VALUE:
            raise ValueError(
                f"{context}: {name} is {value} in {count / total:.2%} of {total:,} draws, "
                f"where {expected[value]:.2%} is declared."
            )


def _compare_rewards(table: Outcome, samples: np.ndarray, context: str) -> None:
    """Compare only the mean, so that a sampler may add zero-mean noise."""
    is_possible = table.probability > 0
    probabilities = table.probability[is_possible].astype(np.float64)
    rewards = table.reward[is_possible].astype(np.float64)
    mean = probabilities @ rewards
    variance = max(samples.var(), probabilities @ (rewards - mean) ** 2)
    margin = _STANDARD_ERRORS * np.sqrt(variance / len(samples))
    # The normal approximation fails for a rare large reward, so allow 10 more of those.
    margin += 10 * np.ptp(rewards) / len(samples)
    if not abs(samples.mean() - mean) <= margin + 1e-5 * abs(rewards).max():
        raise ValueError(
            f"{context}: the mean reward is {samples.mean():.6g}, where {mean:.6g} is declared."
        )
