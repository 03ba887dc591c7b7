"""`check_env`: tests that an environment conforms to the `Env` interface."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.batch import Batch, BatchState, Transition, validate_step_result
from jaxrl.core.env import Env, FiniteEnv, require_env
from jaxrl.core.finite_spaces import Fields, FiniteSpace
from jaxrl.core.introspection.tracing import explain_tracing_errors
from jaxrl.core.keys import create_key
from jaxrl.core.spaces import Space, Tree
from jaxrl.core.trees import list_named_leaves, remove_weak_types, require_matching_tree
from jaxrl.interop.sampler_checks import check_samplers
from jaxrl.models.cache import get_model
from jaxrl.runtime.array_types import PyTree

# The states, any action masks, and the transitions.
type _Rollout = tuple[PyTree, jax.Array | None, Transition]

_NUM_ENVS = 32
_NUM_STEPS = 256
# A finite problem with up to this many state-action pairs has every reachable one checked.
_MAX_TABULATED_PAIRS = 2**24


def check_env(env: Env, *, seed: int = 0) -> None:
    """Raise an error that names the field if an environment violates the `Env` interface.

    It checks that the methods are pure and can be compiled, that shapes and dtypes are constant,
    that random episodes stay finite and within the spaces, that a finite problem's `outcomes` are
    valid, and that any custom `reset` or `step` agrees with `start` and `outcomes`.

    Args:
        env: The environment to check.
        seed: The seed of the random episodes.

    Raises:
        TypeError: A space, parameter or result has the wrong type, or a method cannot be traced.
        ValueError: A method is impure, or produces an invalid value.
    """
    require_env(env)
    key = create_key(seed)
    for name in ("observation_space", "action_space"):
        space = getattr(env, name)
        if not isinstance(space, Space) or (isinstance(space, Tree) and name == "action_space"):
            kinds = "Box, Discrete, Fields" + ", or Tree of those" * (name == "observation_space")
            raise TypeError(f"{name} must be a jaxrl {kinds}, not {space!r}.")
    _check_methods(env, key)
    if (
        isinstance(env, FiniteEnv)
        and env.observation_space.size * env.action_space.size <= _MAX_TABULATED_PAIRS
    ):
        # Only a matrix-free model reads, and so checks, post-decision states.
        has_post_decision = type(env).post_decision is not FiniteEnv.post_decision
        get_model(env, has_post_decision or None)
    states, legal, transitions = _run_random_policy(Batch(env=env, num_envs=_NUM_ENVS), key)
    for path, leaf in [*list_named_leaves(states, "state"), ("reward", transitions.reward)]:
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not (is_finite := np.isfinite(leaf)).all():
            index = tuple(np.argwhere(~is_finite)[0])
            raise ValueError(f"{path} is {leaf[index]} at step {index[0]} of a random rollout.")
    if legal is not None and not legal.any(-1).all():
        step, instance = np.argwhere(~np.asarray(legal).any(-1))[0]
        obs = jax.tree.map(lambda leaf: leaf[step, instance].tolist(), transitions.obs)
        raise ValueError(f"legal_actions allows nothing where the observation is {obs}.")
    for obs in (transitions.obs, transitions.next_obs):
        _check_observation_range(env.observation_space, obs)
    if isinstance(env, FiniteEnv):
        check_samplers(env, np.asarray(transitions.obs), np.asarray(transitions.action), key)


def _check_methods(env: Env, key: jax.Array) -> None:
    """Check each method's purity, and the shapes and dtypes of its result, by tracing it."""
    for path, leaf in list_named_leaves(env, ""):
        if not isinstance(leaf, numbers.Number | np.ndarray | np.bool_ | jax.Array):
            raise TypeError(
                f"The parameter {path[1:]} is not numeric: declare it with jaxrl.static."
            )
    env_name = type(env).__name__
    action_space = env.action_space
    state = _call_pure_method(env, "reset", "state", key)
    _, _, terminated = _call_pure_method(env, "step", "", key, state, action_space.sample(key))
    if (dtype := jnp.result_type(terminated)) != np.dtype(bool):
        raise TypeError(f"{env_name}.step: terminated must be a bool, not {dtype}.")
    obs = _call_pure_method(env, "observe", "obs", state)
    expected_obs = jax.eval_shape(env.observation_space.sample, key)
    require_matching_tree(expected_obs, obs, "obs", "observation_space", "observe")
    if (legal := _call_pure_method(env, "legal_actions", "legal", state)) is not None:
        if not isinstance(action_space, FiniteSpace):
            raise TypeError(f"{env_name}.legal_actions needs a finite action space.")
        expected_mask = np.ones(action_space.size, bool)
        require_matching_tree(expected_mask, legal, "legal", "action_space", "legal_actions")


def _call_pure_method(env: Env, method: str, label: str, *arguments: PyTree) -> PyTree:
    """Call a method, and check that it traces, mutates no argument and is deterministic."""
    method_name = f"{type(env).__name__}.{method}"

    def lower_method() -> jax.stages.Lowered:
        # A new function object each time, so that `jit` cannot reuse its trace.
        def call(env: Env, *arguments: PyTree) -> PyTree:
            original_leaves = dict(list_named_leaves(arguments, ""))
            result = getattr(env, method)(*arguments)
            for path, leaf in list_named_leaves(arguments, ""):
                if original_leaves.get(path) is not leaf:
                    raise ValueError(
                        f"{method_name} changes state{path[3:]} in place. Return a new state."
                    )
            if method != "step":
                return remove_weak_types(result, label)
            _, state, _ = arguments
            next_state, reward, _ = validate_step_result(env, state, result)
            _, _, terminated = result  # not cast, so that the caller can check its dtype
            return next_state, reward, terminated

        return jax.jit(call).lower(env, *arguments)

    def list_outputs(result: PyTree) -> list[tuple[str, jax.Array]]:
        if method != "step":
            return list(list_named_leaves(result, label))
        outputs = zip(result, ("state", "reward", "terminated"), strict=True)
        return [entry for output, name in outputs for entry in list_named_leaves(output, name)]

    with explain_tracing_errors():
        first = lower_method()
        second = lower_method()
    result = first.compile()(env, *arguments)
    if first.as_text() == second.as_text():
        return result
    second_outputs = list_outputs(second.compile()(env, *arguments))
    for (path, leaf), (_, second_leaf) in zip(list_outputs(result), second_outputs, strict=True):
        if not (leaf == second_leaf).all():
            raise ValueError(
                f"{method_name} is not pure: {path} differs between two calls with the same "
                "arguments. Draw randomness from the key, and keep memory in the state."
            )
    raise ValueError(f"{method_name} is not pure: it depends on a global generator or other state.")


@jax.jit
def _run_random_policy(batch: Batch, key: jax.Array) -> _Rollout:
    def take_step(state: BatchState, _: None) -> tuple[BatchState, _Rollout]:
        next_state, transition = batch.step(state, batch.act(state, None))
        return next_state, (state.states, batch.legal_actions(state), transition)

    _, rollout = jax.lax.scan(take_step, batch.reset(key), length=_NUM_STEPS)
    return rollout


def _check_observation_range(space: Space, obs: PyTree) -> None:
    subspaces = list_named_leaves(space.parts, "obs")
    for (path, subspace), leaf in zip(subspaces, jax.tree.leaves(obs), strict=True):
        if (is_inside := np.asarray(subspace.contains(leaf))).all():
            continue
        step, instance = np.argwhere(~is_inside)[0]
        value = np.asarray(leaf[step, instance])
        bounds = subspace
        if isinstance(subspace, Fields):
            index, name = next(
                (index, name)
                for index, (name, field) in enumerate(subspace.fields.items())
                if not field.contains(value[index])
            )
            path = f"{path}.{name}"
            value = value[index]
            bounds = subspace.fields[name]
        elif value.ndim:
            is_outside = ~((value >= subspace.low) & (value <= subspace.high))
            entry = tuple(np.argwhere(is_outside)[0].tolist())
            path = f"{path}{list(entry)}"
            value = value[entry]
            bounds = f"{subspace.low[entry]:g} to {subspace.high[entry]:g}"
        raise ValueError(
            f"{path} is {value:g} at step {step} of a random rollout, outside {bounds}."
        )
