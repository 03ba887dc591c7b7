"""gymnax's wrappers, applied to an environment that does not reset itself.

A wrapper overrides `step`, whose innermost implementation resets ended episodes. `Batch` needs
the true last observation, so the wrappers are copied onto a `step` that only calls `step_env`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.runtime.array_types import PyTree

# These change only `info`, or the form of `step`'s result.
_REMOVABLE_WRAPPERS = ("LogWrapper", "LegacyStepAPIWrapper")


class _Wrapper(NamedTuple):
    """A gymnax wrapper, and the name of its attribute that holds the wrapped environment."""

    instance: Any
    inner_name: str


@dataclasses.dataclass(frozen=True, eq=False)
class NoAutoReset:
    """gymnax's `reset` and six-value `step` for an unwrapped environment, which never resets."""

    _env: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def reset(self, key: jax.Array, params: Any = None) -> Any:
        params = self._env.default_params if params is None else params
        return self._env.reset_env(key, params)

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: Any = None) -> Any:
        params = self._env.default_params if params is None else params
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, params)
        truncated = jnp.asarray(getattr(state, "time", 0) >= params.max_steps_in_episode)
        episode_info = {"terminated": terminated, "truncated": truncated, "final_observation": obs}
        return obs, state, reward, terminated, truncated, {**info, **episode_info}


def get_entry_point(env: Any) -> Any:
    """Return the object whose `reset` and `step` to call, for a result of `remove_auto_reset`."""
    return env if _is_wrapper(env) else NoAutoReset(env)


def remove_auto_reset(env: Any, params: Any) -> Any:
    """Return `env` if it has no wrappers, or else a copy of its wrappers around `NoAutoReset`."""
    wrappers: list[_Wrapper] = []
    while _is_wrapper(env):
        names = _list_inner_names(env)
        if len(names) != 1:
            raise ValueError(
                f"{type(env).__name__} is neither a gymnax environment nor a wrapper of one."
            )
        if wrappers or not _is_removable(env):
            wrappers.insert(0, _Wrapper(env, names[0]))
        env = getattr(env, names[0])
    _require_no_bypassed_overrides(env)
    for count, (wrapper, _) in enumerate(wrappers, 1):
        if reason := _find_incompatibility(wrappers[:count], env, params):
            raise ValueError(
                f"The gymnax wrapper {type(wrapper).__name__} cannot be applied: {reason}. Pass "
                "the environment without it, or make the change in step_env and reset_env."
            )
    return _copy_wrappers(wrappers, NoAutoReset(env)) if wrappers else env


def _is_wrapper(env: Any) -> bool:
    """Wrappers forward these methods by `__getattr__`, so their classes lack them."""
    return not (hasattr(type(env), "step_env") or hasattr(type(env), "reset_env"))


def _list_inner_names(env: Any) -> list[str]:
    """Return the names of the attributes of `env` that hold a gymnax environment or wrapper."""
    return [name for name, value in vars(env).items() if hasattr(value, "step_env")]


def _is_removable(env: Any) -> bool:
    return _is_built_in(type(env)) and type(env).__name__ in _REMOVABLE_WRAPPERS


def _is_built_in(cls: type) -> bool:
    return bool(cls.__module__.partition(".")[0] == "gymnax")


def _copy_wrappers(wrappers: list[_Wrapper], env: Any) -> Any:
    """Wrap `env` in shallow copies of `wrappers`, which are ordered innermost first."""
    for wrapper, name in wrappers:
        copy = object.__new__(type(wrapper))  # `copy.copy` recurses in a wrapper's `__getattr__`
        vars(copy).update(vars(wrapper) | {name: env})
        env = copy
    return env


def _require_no_bypassed_overrides(env: Any) -> None:
    """Raise ValueError if calling `env.step_env` and `env.reset_env` would bypass an override."""
    from gymnax.environments.environment import Environment

    bases = type(env).__mro__
    has_built_in_base = any(map(_is_built_in, bases))
    for name, hook in (("step", "step_env"), ("reset", "reset_env"), ("is_truncated", None)):
        owner = next((base for base in bases if name in vars(base)), None)
        if owner is None or _is_removable(env):
            continue
        if _is_built_in(owner) and issubclass(owner, Environment):
            continue
        if hook in vars(owner) and not has_built_in_base:
            continue  # a duck-typed environment has to implement the automatic reset itself
        remedy = f"Override {hook}" if hook else "Set max_steps_in_episode"
        raise ValueError(
            f"{owner.__name__} overrides {name}, which from_gymnax does not call. {remedy} instead."
        )
    if isinstance(env, Environment):
        return
    # A wrapper's hooks call the hooks below it, which bypasses `step` and `reset` at every level.
    for inner_name in _list_inner_names(env):
        try:
            _require_no_bypassed_overrides(getattr(env, inner_name))
        except ValueError as error:
            raise ValueError(f"Inside {type(env).__name__}: {error}") from None


def _find_incompatibility(wrappers: list[_Wrapper], env: Any, params: Any) -> str | None:
    """Return why the outermost wrapper would behave differently under `Batch`, or None."""
    truncations = []

    class Recorder(NoAutoReset):
        def step(self, key: jax.Array, state: PyTree, action: PyTree, params: Any = None) -> Any:
            with jax.disable_jit(False):
                result = super().step(key, state, action, params)
            *_, truncated, _ = result
            truncations.append(truncated)
            return result

    outer = _copy_wrappers(wrappers, Recorder(env))
    inner = _copy_wrappers(wrappers[:-1], NoAutoReset(env))
    reasons = []

    def trace_step(key: jax.Array) -> None:
        _, state = outer.reset(key, params)
        action = outer.action_space(params).sample(key)
        _, _, _, _, truncated, _ = outer.step(key, state, action, params)
        _, inner_state = inner.reset(key, params)
        structure: object = jax.tree.structure(state)
        has_state = structure != jax.tree.structure(inner_state)
        if len(truncations) != 1 or truncated is not truncations[0]:
            reasons.append("it changes the time limit, or the number of steps that count to it")
        elif has_state and not _is_built_in(type(wrappers[-1].instance)):
            reasons.append("it has its own state, which would not persist between episodes")

    try:
        with jax.disable_jit():  # so that `truncated` keeps its identity and loops are unrolled
            jax.eval_shape(trace_step, jax.random.key(0))
    except (TypeError, ValueError, AttributeError) as error:
        return f"it does not follow the reset and six-value step of gymnax 1.1 ({error})"
    return next(iter(reasons), None)
