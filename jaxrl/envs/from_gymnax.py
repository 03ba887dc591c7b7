"""An adapter from gymnax environments to `Env`."""

import importlib.metadata
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box, Space, Tree
from jaxrl.core.struct import static
from jaxrl.envs.gymnax_wrappers import get_entry_point, remove_auto_reset
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_known


class State(NamedTuple):
    """The gymnax state `inner` and its observation, which only `reset` and `step` return."""

    inner: PyTree
    obs: PyTree


class GymnaxEnv(Env):
    """The gymnax environment `inner` under `params`. Build one with `from_gymnax`."""

    inner: Any = static()
    params: Any
    spaces: tuple[Space, Space] = static()
    discount = 1.0

    @property
    def observation_space(self) -> Space:
        observation_space, _ = self.spaces
        return observation_space

    @property
    def action_space(self) -> Space:
        _, action_space = self.spaces
        return action_space

    def reset(self, key: jax.Array) -> State:
        obs, inner = get_entry_point(self.inner).reset(key, self.params)
        return State(inner, self.observation_space.pack(obs))

    def step(
        self, key: jax.Array, state: State, action: PyTree
    ) -> tuple[State, jax.Array, jax.Array]:
        obs, inner, reward, terminated, *_ = get_entry_point(self.inner).step(
            key, state.inner, action, self.params
        )
        # gymnax promotes a step's dtypes when it merges them with a reset's.
        inner = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), inner, state.inner
        )
        next_state = State(inner, self.observation_space.pack(obs))
        return next_state, jnp.reshape(reward, ()), jnp.reshape(terminated, ())

    def observe(self, state: State) -> PyTree:
        return state.obs


def from_gymnax(env: Any, params: Any = None, **changes: Any) -> GymnaxEnv:
    """Convert a gymnax environment to an `Env`.

    Its time limit becomes `max_steps`, so reaching it is a truncation and not a termination.

    Args:
        env: A gymnax environment, with or without wrappers, or its registered name.
        params: Its `EnvParams`. The default is `env.default_params`.
        **changes: New values for fields of `params`.

    Returns:
        An environment that applies the wrappers and does not reset automatically.

    Raises:
        ValueError: gymnax 1.1 or later is not installed, a name is unknown, or a wrapper or an
            overridden method cannot be applied. The message names it.
    """
    _require_gymnax(env)
    import gymnax

    if isinstance(env, str):
        require_known(env, gymnax.registered_envs, "gymnax environment")
        env, _ = gymnax.make(env)
    params = env.default_params if params is None else params
    for name in changes:
        require_known(name, vars(params), "parameter")
    params = params.replace(**changes)
    inner = remove_auto_reset(env, params)
    spaces = (
        _convert_space(env.observation_space(params)),
        _convert_space(env.action_space(params)),
    )
    return GymnaxEnv(
        inner=inner, params=params, spaces=spaces, max_steps=int(params.max_steps_in_episode)
    )


def _require_gymnax(env: Any) -> None:
    remedy = 'pip install "gymnax>=1.1"'
    try:
        version = importlib.metadata.version("gymnax")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError(f"{env} needs gymnax: {remedy}.") from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (1, 1):
        raise ValueError(
            f"gymnax {version} reports time limits as terminations, which biases learned values. "
            f"Version 1.1 or later is required: {remedy}."
        )


def _convert_space(space: Any) -> Space:
    if hasattr(space, "spaces"):
        subspaces = space.spaces
        if hasattr(subspaces, "items"):
            return Tree({name: _convert_space(subspace) for name, subspace in subspaces.items()})
        return Tree(tuple(map(_convert_space, subspaces)))
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    return Box(np.asarray(space.low), np.asarray(space.high), shape)
