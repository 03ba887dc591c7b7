"""The training loop of one trial, as pure functions that compose with `jit` and `vmap`.

N is the agent's `num_envs`, T its `num_steps`, and M the number of its `metrics`.
"""

from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp

from jaxrl.agents.agent import Agent, Experience, Spaces
from jaxrl.backend.fusion import run_as_one_kernel, run_as_opaque_call
from jaxrl.core.batch import Batch, BatchState
from jaxrl.core.env import Env
from jaxrl.core.keys import derive_seed, wrap_fused_key
from jaxrl.core.returns import EpisodeStatistics, episode_statistics
from jaxrl.core.trees import list_named_leaves
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree


class Job(NamedTuple):
    """An agent and the environment in which it learns."""

    agent: Agent
    env: Env

    @property
    def batch(self) -> Batch:
        """The agent's `num_envs` instances of the environment."""
        return Batch(env=self.env, num_envs=self.agent.num_envs)


class MetricSums(NamedTuple):
    """Sums over a range of updates.

    Attributes:
        episodes: The count, total return and total length of each instance's episodes [3, N].
        metrics: The count and the sum of the values of each of the agent's metrics [2, M].
    """

    episodes: jax.Array
    metrics: jax.Array


class LoopState(NamedTuple):
    """The state that `iterate` carries from one update to the next.

    Attributes:
        agent: The agent's state, from which `job.agent.policy` makes a policy.
        envs: The state of the environment's instances.
        unfinished: The returns [N] and lengths [N] of the episodes in progress.
        sums: The episode statistics and the agent's metrics so far.
    """

    agent: PyTree
    envs: BatchState
    unfinished: tuple[Array, Array]
    sums: MetricSums


class UpdateRange(NamedTuple):
    """The updates from `origin + first` up to `origin + stop`, in a run of `total` updates.

    `origin` and `total` are float32, so that a run can exceed 2^31 updates. If `reset_sums` is
    true, the metric sums restart from zero.
    """

    origin: ArrayLike
    first: ArrayLike
    stop: ArrayLike
    total: ArrayLike
    reset_sums: ArrayLike


class UpdateReport(NamedTuple):
    """What the host reads after a range of updates.

    Attributes:
        snapshot: The result of `Agent.get_snapshot`, which by default is the policy.
        sums: The metric sums.
        is_finite: Whether the snapshot and the returns are free of NaN and +inf. -inf is allowed,
            as it marks illegal actions. The agent's metrics are not checked.
    """

    snapshot: PyTree
    sums: MetricSums
    is_finite: jax.Array


def spaces_of(env: Env) -> Spaces:
    """Describe an environment to an agent.

    Args:
        env: The environment.

    Returns:
        The observation space, the action space, and whether the environment masks actions.
    """
    batch = Batch(env=env, num_envs=1)
    is_masked = type(env).legal_actions is not Env.legal_actions and (
        jax.eval_shape(lambda: batch.legal_actions(batch.reset(jax.random.key(0)))) is not None
    )
    return Spaces(env.observation_space, env.action_space, is_masked)


def begin(job: Job, key: jax.Array, spaces: Spaces) -> LoopState:
    """Initialise the agent and reset the environment's instances.

    Args:
        job: The agent and the environment.
        key: The random key that determines the whole trial.
        spaces: The result of `spaces_of(job.env)`. It is static under `jit`.

    Returns:
        The state before the first update.

    Raises:
        ValueError: The agent does not support the environment, or the observations do not match
            the environment's `observation_space`.
    """
    job.agent.require_supported(job.env)
    agent = job.agent.resolve_discount(job.env)
    seed = derive_seed(key)
    envs = job.batch.reset(key)
    _require_declared_shapes(job.env, job.batch.observe(envs))
    zeros = jnp.zeros(agent.num_envs, jnp.float32)
    return LoopState(
        agent=agent.init(wrap_fused_key(seed[::-1]), spaces),
        envs=envs,
        unfinished=(zeros, zeros.astype(jnp.int32)),
        sums=MetricSums(jnp.stack([zeros] * 3), jnp.zeros((2, len(agent.metrics)), jnp.float32)),
    )


def collect_experience(
    job: Job, state: LoopState, progress: Array
) -> tuple[BatchState, Experience]:
    """Act for T steps, resetting each instance whose episode ends.

    Args:
        job: The agent and the environment.
        state: The current state.
        progress: The completed fraction of the run, a scalar in [0, 1].

    Returns:
        The instances' next state, and the experience, with leaves [T, N, ...].
    """
    agent = job.agent
    batch = job.batch

    def take_step(envs: BatchState, _: None) -> tuple[BatchState, Experience]:
        obs = batch.observe(envs)
        legal = batch.legal_actions(envs)
        action_key, _update_key = envs.derive_agent_keys()
        actions, notes = agent.act(state.agent, action_key, obs, legal, progress)
        next_envs, transitions = batch.advance(envs, actions)
        experience = Experience(transitions, legal, batch.legal_actions(next_envs), notes)
        return batch.restart(next_envs, transitions, envs.seed), experience

    return jax.lax.scan(take_step, state.envs, length=agent.num_steps)


def iterate(job: Job, state: LoopState, progress: ArrayLike) -> LoopState:
    """Collect T steps from N instances, update the agent once, and accumulate the metrics.

    Args:
        job: The agent and the environment.
        state: The result of `begin` or of the previous call.
        progress: The completed fraction of the run, a scalar in [0, 1] that drives the schedules.

    Returns:
        The next state, which has the same structure, shapes and dtypes.
    """
    chex.assert_rank(progress, 0)
    chex.assert_shape(state.unfinished, (job.agent.num_envs,))
    progress = cast(Array, progress)  # a Python float behaves as a weakly typed scalar
    job = job._replace(agent=job.agent.resolve_discount(job.env))
    envs, experience = run_as_opaque_call(lambda: collect_experience(job, state, progress))
    _, update_key = envs.derive_agent_keys()
    agent_state, metrics = job.agent.update(state.agent, update_key, experience, progress)
    unfinished, sums = run_as_opaque_call(
        lambda: _accumulate_metrics(job, state, experience, metrics)
    )
    return LoopState(agent_state, envs, unfinished, sums)


def run_updates(
    job: Job, state: LoopState, update_range: UpdateRange, is_vectorized: bool = True
) -> tuple[LoopState, UpdateReport]:
    """Call `iterate` for a range of updates. Results do not depend on how a run is split.

    Args:
        job: The agent and the environment.
        state: The state before the first update of the range.
        update_range: The updates to run.
        is_vectorized: Whether the call may be under `vmap`, which rules out a single kernel.

    Returns:
        The state after the last update, and the report for the host.
    """

    def run_update(offset: jax.Array, state: LoopState) -> LoopState:
        progress = (update_range.origin + offset.astype(jnp.float32)) / update_range.total
        return iterate(job, state, progress)

    def run_loop() -> LoopState:
        return jax.lax.fori_loop(update_range.first, update_range.stop, run_update, initial_state)

    sums = jax.tree.map(lambda leaf: jnp.where(update_range.reset_sums, 0, leaf), state.sums)
    initial_state = state._replace(sums=sums)
    is_one_kernel = not is_vectorized and job.agent.runs_as_one_kernel(job.env)
    state = run_as_one_kernel(run_loop) if is_one_kernel else run_loop()
    snapshot = job.agent.get_snapshot(state.agent)
    leaves = jax.tree.leaves((snapshot, state.sums.episodes, state.unfinished))
    is_finite = jnp.concatenate([leaf.ravel().astype(jnp.float32) for leaf in leaves]) < jnp.inf
    return state, UpdateReport(snapshot, state.sums, is_finite.all())


def _require_declared_shapes(env: Env, obs: PyTree) -> None:
    """Check that observations [N, ...] have the structure and shapes of the observation space."""
    parts = list_named_leaves(env.observation_space.parts, "obs")
    declared = [f"{name} {list(part.shape)}" for name, part in parts]
    actual = [f"{name} {list(leaf.shape[1:])}" for name, leaf in list_named_leaves(obs, "obs")]
    if actual != declared:
        raise ValueError(
            f"{type(env).__name__}.observation_space declares {', '.join(declared)}, but observe "
            f"gives {', '.join(actual)}. See jaxrl.check_env."
        )


def _accumulate_metrics(
    job: Job, state: LoopState, experience: Experience, metrics: dict[str, Array]
) -> tuple[tuple[Array, Array], MetricSums]:
    """Return the `unfinished` and `sums` of the state after one more update."""
    previous = EpisodeStatistics(*state.unfinished, unfinished=state.unfinished)
    statistics = episode_statistics(experience.moves, previous)
    has_ended = statistics.lengths > 0
    episode_terms = (has_ended, jnp.where(has_ended, statistics.returns, 0), statistics.lengths)
    values = jnp.array([metrics[name] for name in job.agent.metrics], jnp.float32)
    is_present = ~jnp.isnan(values)
    return statistics.unfinished, MetricSums(
        state.sums.episodes + jnp.stack([term.sum(0, dtype=jnp.float32) for term in episode_terms]),
        state.sums.metrics + jnp.stack([is_present, jnp.where(is_present, values, 0)]),
    )
