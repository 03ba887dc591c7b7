"""Vectorised stepping of an environment, with time limits and auto-reset (`apply_auto_reset`)."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.fusion import prevent_recomputation
from jaxrl.core.env import Env, require_env
from jaxrl.core.env_validation import validate_sampler
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.introspection.definitions import refresh_definition
from jaxrl.core.introspection.tracing import explain_tracing_errors
from jaxrl.core.keys import (
    advance_seed,
    call_with_key,
    derive_instance_keys,
    derive_seed,
    wrap_fused_key,
)
from jaxrl.core.policy import Policy
from jaxrl.core.policy_inputs import resolve_policy
from jaxrl.core.struct import Struct, replace_unchecked
from jaxrl.core.trees import remove_weak_types, require_matching_tree, select_by_mask
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_count

# The independent random streams of one step.
_RESET_STREAM, _ACT_STREAM, _STEP_STREAM, _LEARN_STREAM = range(4)


class Transition(NamedTuple):
    """Steps of experience, with leading axes [N] from `Batch.step` and [T, N] from `rollout`.

    Attributes:
        obs: The observation on which the action was chosen.
        action: An element of the action space.
        reward: The reward, in float32.
        next_obs: The observation that followed the action, before any auto-reset.
        terminated: Whether the episode ended in a terminal state. Do not bootstrap.
        truncated: Whether the time limit ended the episode. Bootstrap, but end the trace.
    """

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array


class BatchState(NamedTuple):
    """The state of N instances of an environment.

    Attributes:
        states: The environment states [N, ...].
        times: The number of steps [N] taken in the current episodes.
        spare_states: The start state [N, ...] that each instance's next auto-reset uses.
        is_spare_used: Whether each instance [N] has already used its spare state.
        seed: The key data [2] of the next step.
    """

    states: PyTree
    times: jax.Array
    spare_states: PyTree
    is_spare_used: jax.Array
    seed: jax.Array

    def derive_agent_keys(self) -> tuple[jax.Array, jax.Array]:
        """Return this step's keys for acting and for learning, which no instance uses."""
        act_key = derive_instance_keys(self.seed, _ACT_STREAM, 1)[0]
        learn_key = derive_instance_keys(self.seed, _LEARN_STREAM, 1)[0]
        return wrap_fused_key(act_key), wrap_fused_key(learn_key)


def refresh_env(env: Env, is_step: bool = False) -> None:
    """Invalidate the programs that step `env` if it was edited. See `refresh_definition`."""
    refresh_definition(env, _probe_env, is_step=is_step)


def _probe_env(env: Env) -> PyTree:
    key = jax.random.key(0)
    state = remove_weak_types(env.reset(key), "state")
    step = env.step(key, state, env.action_space.sample(key))
    spaces = env.observation_space, env.action_space
    return state, step, env.observe(state), env.legal_actions(state), spaces, env.time_limit


def _jit_method(method: Callable[..., Any]) -> Any:
    """Apply `jax.jit` to a method of `Batch`, and detect edits to the environment in each call."""
    jitted = jax.jit(method)
    is_step = method.__name__ != "reset"

    @functools.wraps(method)
    def call_jitted(self: "Batch", *args: Any, **kwargs: Any) -> Any:
        refresh_env(self.env, is_step)
        return jitted(self, *args, **kwargs)

    return call_jitted


class Batch(Struct):
    """`num_envs` instances of `env`, stepped by pure functions for use in a custom loop.

    Attributes:
        env: The environment.
        num_envs: The number of instances, N.
        vary: Parameters of `env` that differ by instance, each with a leading axis [N].
    """

    env: Env
    num_envs: int
    vary: dict[str, PyTree] | None = None

    def __post_init__(self) -> None:
        require_env(self.env, unused=("discount", "final_values"))
        require_count(self.num_envs, "num_envs")
        if self.env.max_steps is not None:
            require_count(self.env.max_steps, "max_steps")
        self.env.validate_parameter_names(self.vary or {})
        vars(self)["vary"] = {
            name: self._validate_varied_parameter(name, values)
            for name, values in (self.vary or {}).items()
        }
        refresh_env(self.env)
        validate_sampler(self.env)

    def _validate_varied_parameter(self, name: str, values: PyTree) -> jax.Array:
        default: Any = getattr(self.env, name)
        shape = (self.num_envs, *getattr(default, "shape", ()))
        is_numeric = isinstance(default, numbers.Real | np.ndarray | jax.Array)
        if not is_numeric or name in ("discount", *self.env.get_static_names()):
            raise ValueError(f"{name} is not a number or array that can differ by instance.")
        if np.shape(values) != shape:
            actual_shape = list(np.shape(values))
            raise ValueError(f"vary[{name!r}] must have shape {list(shape)}, not {actual_shape}.")
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((values, self.env))):
            # The environment validates ranges, so checking the extreme values suffices.
            rows = np.asarray(values)
            for flat_index in (rows.argmin(), rows.argmax()):
                self.env.replace(**{name: rows[np.unravel_index(flat_index, shape)[0]]})
        values = jnp.asarray(values)
        return jnp.asarray(values, jnp.float32 if values.dtype.kind == "f" else None)

    def _map_instances(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Vectorise `function(env, *arguments)` over the instances."""

        def call_on_instance(vary: dict[str, PyTree] | None, *arguments: PyTree) -> PyTree:
            return function(replace_unchecked(self.env, vary or {}), *arguments)

        with explain_tracing_errors():
            return jax.vmap(call_on_instance, axis_size=self.num_envs)(self.vary, *arguments)

    def _sample_start_states(self, seed: jax.Array) -> PyTree:
        keys = derive_instance_keys(seed, _RESET_STREAM, self.num_envs)
        return self._map_instances(
            lambda env, key: remove_weak_types(call_with_key(env.reset, key), "state"), keys
        )

    @_jit_method
    def reset(self, key: jax.Array) -> BatchState:
        """Start an episode in every instance.

        Args:
            key: One random key, from which all later steps' keys derive.

        Returns:
            The state to pass to the other methods.
        """
        seed = derive_seed(key)
        states = self._sample_start_states(seed)
        times = jnp.zeros(self.num_envs, jnp.int32)
        return BatchState(states, times, states, times == 0, advance_seed(seed))

    @_jit_method
    def observe(self, state: BatchState) -> PyTree:
        """Return the observations [N, ...] of the instances in `state`."""
        return self._map_instances(lambda env, env_state: env.observe(env_state), state.states)

    @_jit_method
    def legal_actions(self, state: BatchState) -> jax.Array | None:
        """Return the mask [N, A] of legal actions in `state`, or None if the env has no mask."""
        return self._map_instances(
            lambda env, env_state: env.legal_actions(env_state), state.states
        )

    @_jit_method
    def allows(self, state: BatchState, actions: Array) -> jax.Array:
        """Check whether actions are legal and inside the action space.

        Args:
            state: The current state.
            actions: One action for each instance, [N, *action_space.shape].

        Returns:
            Booleans [N], all true if the action space is continuous.
        """
        space = self.env.action_space
        legal = self.legal_actions(state)
        if not isinstance(space, FiniteSpace):
            return jnp.ones(self.num_envs, bool)
        is_legal = (
            True if legal is None else legal[jnp.arange(self.num_envs), space.number(actions)]
        )
        return jnp.asarray(space.contains(actions) & is_legal)

    def act(self, state: BatchState, policy: object) -> jax.Array:
        """Choose an action for each instance.

        Args:
            state: The current state, which also provides the random keys.
            policy: A policy in any form that `rollout` accepts.

        Returns:
            The actions [N, *action_space.shape].

        Raises:
            ValueError: If the policy's spaces do not match the environment's.
        """
        return jnp.asarray(self._act(state, resolve_policy(self.env, policy)))

    @_jit_method
    def _act(self, state: BatchState, policy: Policy) -> jax.Array:
        def act_in_instance(
            env: Env, key: jax.Array, env_state: PyTree, time: jax.Array
        ) -> jax.Array:
            obs = env_state if policy.reads_state else env.observe(env_state)
            legal = env.legal_actions(env_state)
            return call_with_key(lambda key: policy.act(key, obs, legal, time), key)

        keys = derive_instance_keys(state.seed, _ACT_STREAM, self.num_envs)
        return prevent_recomputation(
            self._map_instances(act_in_instance, keys, state.states, state.times)
        )

    @_jit_method
    def advance(self, state: BatchState, actions: Array) -> tuple[BatchState, Transition]:
        """Step every instance without auto-reset. The caller must ignore finished instances.

        Args:
            state: The current state.
            actions: One action for each instance, [N, *action_space.shape].

        Returns:
            The next state, and the transitions [N, ...].

        Raises:
            ValueError: If `actions` has another shape.
            TypeError: If the result of `env.step` is malformed.
        """
        expected_shape = (self.num_envs, *self.env.action_space.shape)
        if jnp.shape(actions) != expected_shape:
            raise ValueError(
                f"Actions must have shape {list(expected_shape)}, not {list(jnp.shape(actions))}."
            )

        def step_instance(env: Env, key: jax.Array, env_state: PyTree, action: jax.Array) -> PyTree:
            result = call_with_key(lambda key: env.step(key, env_state, action), key)
            next_state, reward, terminated = validate_step_result(env, env_state, result)
            return next_state, env.observe(env_state), reward, env.observe(next_state), terminated

        keys = derive_instance_keys(state.seed, _STEP_STREAM, self.num_envs)
        states, obs, reward, next_obs, terminated = self._map_instances(
            step_instance, keys, state.states, actions
        )
        times = state.times + 1
        time_limit = self.env.time_limit
        truncated = ~terminated & (False if time_limit is None else times >= time_limit)
        state = state._replace(states=states, times=times, seed=advance_seed(state.seed))
        return state, Transition(obs, actions, reward, next_obs, terminated, truncated)

    @_jit_method
    def step(self, state: BatchState, actions: Array) -> tuple[BatchState, Transition]:
        """Step every instance, and auto-reset those whose episodes end: `advance`, then `restart`.

        Args:
            state: The current state.
            actions: One action for each instance, [N, *action_space.shape].

        Returns:
            The next state, and the transitions [N, ...], whose `next_obs` precedes the auto-reset.

        Raises:
            ValueError: If `actions` has another shape.
            TypeError: If the result of `env.step` is malformed.
        """
        next_state, transition = self.advance(state, actions)
        return self.restart(next_state, transition, state.seed), transition

    def restart(self, state: BatchState, transition: Transition, seed: jax.Array) -> BatchState:
        """Auto-reset the instances whose episodes ended in `transition`.

        Args:
            state: The state that `advance` returned.
            transition: The transitions [N, ...] that `advance` returned.
            seed: The `seed` [2] of the state that was passed to `advance`.

        Returns:
            `state`, with a new episode in each finished instance.
        """
        has_ended = transition.terminated | transition.truncated
        return apply_auto_reset(state, has_ended, lambda: self._sample_start_states(seed))


def apply_auto_reset(
    state: BatchState, has_ended: jax.Array, sample_start_states: Callable[[], PyTree]
) -> BatchState:
    """Replace the states where `has_ended` [N] by start states [N, ...], and zero their times."""

    def sample_if_needed() -> tuple[PyTree, PyTree, jax.Array]:
        # Resample only when an instance needs its second start state since the last sampling.
        spare_states, is_spare_used = jax.lax.cond(
            (has_ended & state.is_spare_used).any(),
            lambda: (sample_start_states(), jnp.zeros_like(has_ended)),
            lambda: (state.spare_states, state.is_spare_used),
        )
        return spare_states, spare_states, is_spare_used | has_ended

    # An accelerator would wait for the host to read the predicate, so it samples at every step.
    start_states, spare_states, is_spare_used = select_by_platform(
        cpu=sample_if_needed,
        default=lambda: (sample_start_states(), state.spare_states, state.is_spare_used),
    )
    states = select_by_mask(has_ended, start_states, state.states)
    times = jnp.where(has_ended, 0, state.times)
    return BatchState(states, times, spare_states, is_spare_used, state.seed)


def validate_step_result(
    env: Env, state: PyTree, result: object
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Return the `result` of `env.step` in fixed dtypes.

    Raises:
        TypeError: Unless it is a next state with the structure, shapes and dtypes of `state`, a
            scalar reward and a scalar `terminated`.
    """
    name = type(env).__name__
    if not isinstance(result, tuple) or len(result) != 3:
        raise TypeError(f"{name}.step must return (state, reward, terminated).")
    next_state, reward, terminated = result
    for part, value in (("reward", reward), ("terminated", terminated)):
        if jnp.shape(value):
            raise TypeError(f"{name}.step: {part} must be a scalar, not {list(jnp.shape(value))}.")
    next_state = require_matching_tree(state, next_state, "state", f"{name}.reset", "step")
    return next_state, jnp.asarray(reward, jnp.float32), jnp.asarray(terminated, bool)
