"""Adapters from any environment to Gymnasium's `Env` and `VectorEnv` interfaces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from jaxrl.core.batch import Batch, BatchState, Transition, refresh_env
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete, Fields
from jaxrl.core.keys import (
    advance_seed,
    create_key,
    derive_instance_keys,
    derive_seed,
    wrap_threefry_key,
)
from jaxrl.core.spaces import Box, Tree
from jaxrl.core.trees import select_by_mask
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_known

type _Info = dict[str, Any]


class _Observation(NamedTuple):
    obs: PyTree
    legal: jax.Array | None


class _StepOutput(NamedTuple):
    """What one step reports. `final` is the observation before a same-step reset."""

    current: _Observation
    final: _Observation
    flags: tuple[jax.Array, ...]  # reward, terminated, truncated, illegal


def to_gymnasium(
    env: Env,
    num_envs: int | None = None,
    *,
    render_mode: str | None = None,
    autoreset_mode: AutoresetMode | str = "NextStep",
    vary: dict[str, Any] | None = None,
) -> Any:
    """Wrap an environment as a `gymnasium.Env` or, given `num_envs`, as a `VectorEnv`.

    Where actions can be illegal, `info["action_mask"]` shows the legal ones. An illegal action is
    replaced by a random legal one, and flagged in `info["illegal_action"]`.

    Args:
        env: Any environment or `MDP`.
        num_envs: The number of instances to step in one compiled call.
        render_mode: For one instance, None or "rgb_array".
        autoreset_mode: With `num_envs`, "NextStep", "SameStep" or "Disabled".
        vary: With `num_envs`, parameter values [num_envs] by name, as in `Batch`.

    Returns:
        A `gymnasium.Env` if `num_envs` is None, and otherwise a `gymnasium.vector.VectorEnv`.

    Raises:
        TypeError: Gymnasium has no equivalent of one of the spaces.
        ValueError: A mode is unknown, or an option does not apply with this `num_envs`.
    """
    if num_envs is None and vary is not None:
        raise ValueError("vary needs num_envs; got num_envs=None.")
    if num_envs is not None and render_mode is not None:
        raise ValueError(f"render_mode is for one instance only. Omit it, or num_envs={num_envs}.")
    if num_envs is None:
        return GymnasiumEnv(env, render_mode)
    return GymnasiumVectorEnv(env, num_envs, autoreset_mode, vary)


class GymnasiumEnv(gymnasium.Env[Any, Any]):
    """One instance of an environment."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}  # type: ignore[misc]

    def __init__(self, env: Env, render_mode: str | None = None) -> None:
        require_known(render_mode, (None, "rgb_array"), "render mode")
        # Without auto-reset, `render` can show the final state of an episode.
        self._vector = GymnasiumVectorEnv(env, 1, restart=False)
        self.render_mode = render_mode
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space
        self.spec = EnvSpec(f"jaxrl/{type(env).__name__}", functools.partial(GymnasiumEnv, env))

    def reset(
        self, *, seed: int | None = None, options: _Info | None = None
    ) -> tuple[PyTree, _Info]:
        super().reset(seed=seed)
        self._vector.np_random = self.np_random
        obs, info = self._vector.reset(options=options)
        return _unbatch(obs), _unbatch_info(info)

    def step(self, action: npt.ArrayLike) -> tuple[PyTree, float, bool, bool, _Info]:
        if np.shape(action) != self.action_space.shape:
            raise ValueError(f"The action {action} does not have the shape of {self.action_space}.")
        obs, reward, terminated, truncated, info = self._vector.step(np.asarray(action)[None])
        return (
            _unbatch(obs),
            reward.item(),
            terminated.item(),
            truncated.item(),
            _unbatch_info(info),
        )

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        from jaxrl.plot.episode import render_frame

        return render_frame(
            self._vector.batch.env, _unbatch(jax.device_get(self._vector.state.states))
        )


class GymnasiumVectorEnv(VectorEnv[Any, Any, Any]):
    """Several instances, stepped in one compiled call."""

    def __init__(
        self,
        env: Env,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        vary: dict[str, Any] | None = None,
        restart: bool = True,
    ) -> None:
        self.batch = jax.device_put(Batch(env=env, num_envs=num_envs, vary=vary))
        self.num_envs = num_envs
        modes = [mode.value for mode in AutoresetMode]
        require_known(getattr(autoreset_mode, "value", autoreset_mode), modes, "autoreset mode")
        self._requires_reset = AutoresetMode(autoreset_mode) == AutoresetMode.DISABLED
        self._mode = AutoresetMode(autoreset_mode) if restart else AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": self._mode}
        self.single_observation_space = _convert_space(env.observation_space)
        self.single_action_space = _convert_space(env.action_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._state: BatchState | None = None
        self._obs: PyTree = None
        self._ended = np.zeros(num_envs, bool)

    @property
    def state(self) -> BatchState:
        """The current state of the batch."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset first.")
        return self._state

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: _Info | None = None
    ) -> tuple[PyTree, _Info]:
        """Reset all instances, or those in `options["reset_mask"]` [N].

        With a list of seeds, each instance's episode is that of a single environment with its seed.
        """
        if unknown := [name for name in options or {} if name != "reset_mask"]:
            raise ValueError(f"reset takes no option but reset_mask, and got {unknown}.")
        mask = np.array(options["reset_mask"]) if options else np.ones(self.num_envs, bool)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise ValueError(
                f"reset_mask must be bool[{self.num_envs}], not {mask.dtype}{list(mask.shape)}."
            )
        if options or np.ndim(seed):
            keys = self._create_instance_keys(seed)
            state = _reset_instances(self.batch, self.batch.reset(keys[0]), keys)
        else:
            super().reset(seed=seed)  # type: ignore[arg-type]
            state = self.batch.reset(create_key(int(self.np_random.integers(2**32))))
        obs = self.batch.observe(state)
        if not mask.all():
            state, obs = _merge_instances(mask, (state, obs), (self.state, self._obs))
        self._state = state
        self._obs = obs
        self._ended = self._ended & ~mask
        return self._copy_to_host(obs), _build_info(mask, self.batch.legal_actions(state))

    def _create_instance_keys(self, seed: Any) -> jax.Array:
        """Create keys [N] from N optional seeds. As in Gymnasium, n means n, n + 1, and so on."""
        if np.ndim(seed) == 0:
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise ValueError(f"seed must have num_envs={self.num_envs} entries, not {len(seed)}.")
        seed_words = {
            index: seeding.np_random(np.asarray(entry).item())[0].integers(2**32)
            for index, entry in enumerate(seed)
            if entry is not None
        }
        if len(seed_words) == self.num_envs:  # so that later resets are reproducible too
            self.np_random = np.random.default_rng(list(seed_words.values()))
        words = self.np_random.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)
        for index, word in seed_words.items():
            words[index] = (0, word)
        return wrap_threefry_key(words)

    def step(
        self, actions: npt.ArrayLike
    ) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, _Info]:
        actions = np.asarray(actions)
        space = self.batch.env.action_space
        if not isinstance(space, Box):
            is_valid = space.contains(actions) & (actions.dtype.kind in "biu")
            if not np.all(is_valid):
                raise ValueError(f"The action {actions[is_valid.argmin()]} is outside {space!r}.")
        if self._requires_reset and self._ended.any():
            raise gymnasium.error.ResetNeeded(
                f"Instance {self._ended.argmax()} has ended: reset it with options['reset_mask']."
            )
        refresh_env(self.batch.env, is_step=True)
        self._state, output = _step_batch(
            self.batch, self.state, actions.astype(space.dtype), self._ended, self._mode
        )
        self._obs, legal = output.current
        reward, terminated, truncated, illegal = map(np.array, output.flags)
        ended = terminated | truncated
        info = _build_info(np.ones_like(ended), legal, illegal_action=illegal)
        if info and self._mode != AutoresetMode.DISABLED:  # a reset's info has no illegal_action
            was_reset = self._ended if self._mode == AutoresetMode.NEXT_STEP else ended
            info["_illegal_action"] = ~was_reset
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            info["final_obs"] = np.fromiter(
                iterate(self.observation_space, self._copy_to_host(output.final.obs)), object
            )
            info["final_obs"][~ended] = None
            info |= {
                "final_info": _build_info(ended, output.final.legal, illegal_action=illegal),
                "_final_obs": ended.copy(),
                "_final_info": ended.copy(),
            }
        self._ended = ended
        return self._copy_to_host(self._obs), reward, terminated, truncated, info

    def _copy_to_host(self, obs: PyTree) -> PyTree:
        def convert(space: gymnasium.Space[Any], part: PyTree) -> PyTree:
            if isinstance(space, gymnasium.spaces.Dict):
                return {name: convert(inner, part[name]) for name, inner in space.items()}
            if isinstance(space, gymnasium.spaces.Tuple):
                return tuple(map(convert, space, part))
            return np.array(part, space.dtype)

        return convert(self.observation_space, obs)


def _build_info(mask: np.ndarray, legal: jax.Array | None, **entries: np.ndarray) -> _Info:
    """Build a vector info for the instances in `mask` [N], with zeros for the others."""
    if legal is None:
        return {}
    info = {}
    for name, values in {"action_mask": np.asarray(legal, np.int8), **entries}.items():
        info[name] = values.copy()
        info[name][~mask] = 0
        info[f"_{name}"] = mask.copy()
    return info


@jax.jit
def _reset_instances(batch: Batch, state: BatchState, keys: jax.Array) -> BatchState:
    """Reset each instance from its entry of `keys` [N], which gives the state seeds [2, N]."""
    seeds = jax.vmap(derive_seed, out_axes=1)(keys)
    ended = jnp.ones(batch.num_envs, bool)
    state = state._replace(is_spare_used=ended, seed=advance_seed(seeds))
    return batch.restart(state, Transition(None, ended, ended, None, ended, ended), seeds)


@jax.jit
def _merge_instances(
    mask: Array, new: tuple[BatchState, PyTree], old: tuple[BatchState, PyTree]
) -> tuple[BatchState, PyTree]:
    """Select the `new` state and observation where `mask` [N] is true, and otherwise `old`."""
    pairs = [
        (state._replace(seed=derive_instance_keys(state.seed, 0, len(mask))), obs)
        for state, obs in (new, old)
    ]
    state, obs = select_by_mask(mask, *pairs)
    return state._replace(seed=state.seed.T), obs


@jax.jit(static_argnums=4)
def _step_batch(
    batch: Batch, state: BatchState, actions: Array, ended: Array, mode: AutoresetMode
) -> tuple[BatchState, _StepOutput]:
    """Take one step. `ended` [N] marks the instances whose episodes ended in the previous step."""
    is_legal = batch.allows(state, actions)
    if (legal := batch.legal_actions(state)) is not None:
        random_actions = batch.act(state, None)
        actions = select_by_mask(is_legal, actions, random_actions)
    next_state, transition = batch.advance(state, actions)
    final = _Observation(transition.next_obs, batch.legal_actions(next_state))
    absent = _Observation(None, None)
    flags = (transition.reward, transition.terminated, transition.truncated, ~is_legal)
    if mode == AutoresetMode.DISABLED:
        return next_state, _StepOutput(final, absent, flags)
    next_state = batch.restart(next_state, transition, state.seed)
    if mode == AutoresetMode.SAME_STEP:
        current = _Observation(batch.observe(next_state), batch.legal_actions(next_state))
        return next_state, _StepOutput(current, final, flags)
    # An instance in `ended` has been reset already, so this step only reports its start.
    states, times = select_by_mask(
        ended, (state.states, state.times), (next_state.states, next_state.times)
    )
    current = select_by_mask(ended, _Observation(transition.obs, legal), final)
    flags = select_by_mask(ended, jax.tree.map(jnp.zeros_like, flags), flags)
    return next_state._replace(states=states, times=times), _StepOutput(current, absent, flags)


def _convert_space(space: PyTree) -> gymnasium.Space[Any]:
    if isinstance(space, Tree):
        return _convert_space(space.spaces)
    if isinstance(space, Mapping):
        return gymnasium.spaces.Dict({name: _convert_space(part) for name, part in space.items()})
    if isinstance(space, tuple | list):
        return gymnasium.spaces.Tuple(map(_convert_space, space))
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.size, start=space.start)
    if isinstance(space, Fields):
        fields = space.fields.values()
        return gymnasium.spaces.MultiDiscrete(
            [field.size for field in fields], start=[field.start for field in fields]
        )
    if isinstance(space, Box):
        dtype: Any = np.uint8 if space.dtype == bool else space.dtype
        return gymnasium.spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)
    raise TypeError(f"Gymnasium has no space for {space!r}; use dicts and tuples.")


def _unbatch(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _unbatch_info(info: _Info) -> _Info:
    """Convert flags to `bool`, as Gymnasium would batch `np.bool_` values in an object array."""
    return {
        name: value[0] if value.ndim > 1 else value.item()
        for name, value in info.items()
        if not name.startswith("_")
    }
