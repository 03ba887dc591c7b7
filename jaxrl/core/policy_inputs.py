"""Conversion of users' functions, dicts and arrays to policies."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env, require_env
from jaxrl.core.env_validation import validate_policy
from jaxrl.core.finite_spaces import Discrete, FiniteSpace, get_fields
from jaxrl.core.introspection.definitions import refresh_definition
from jaxrl.core.labels import align_labels, is_pandas
from jaxrl.core.policy import (
    SUM_TOLERANCE,
    FunctionPolicy,
    Policy,
    RandomPolicy,
    TablePolicy,
    get_action_numerals,
    is_distribution,
)
from jaxrl.core.policy_matching import is_from_log, match_policy_labels
from jaxrl.core.spaces import Space
from jaxrl.core.states import States


def extract_policy(source: Any) -> Any:
    """Return the `policy` of a result, such as a solution or a run, or else `source` itself."""
    if isinstance(source, str | os.PathLike) or "value" in getattr(source, "columns", ()):
        raise TypeError(
            f"A {type(source).__name__} is not a policy. Give a solution, a function or a dict "
            "from state to action, or read a saved policy with jaxrl.load."
        )
    return inner if isinstance(inner := getattr(source, "policy", None), Policy) else source


def get_policy_env(env: Env, policy: object) -> Env:
    """Return the view of `env` in which `policy` acts, such as a POMDP's belief process."""
    require_env(env, unused=("discount", "horizon", "max_steps", "final_values"))
    return inner.environment(env) if isinstance(inner := extract_policy(policy), Policy) else env


def resolve_policy(env: Env, policy: Any) -> Policy:
    """Convert any accepted form of `policy` to a `Policy` for the spaces and horizon of `env`."""
    policy = extract_policy(policy)
    spaces = (env.observation_space, env.action_space)
    if is_from_log(policy, getattr(env, "states", None)):
        has_same_spaces = (policy.states.space, policy.action_space) == spaces
        policy = policy if has_same_spaces else match_policy_labels(policy.single(), *spaces)
    return convert_to_policy(policy, *spaces, env.horizon is not None)


def convert_to_policy(
    policy: Any, observations: Space, actions: Space, timed: bool = False
) -> Policy:
    """Convert `policy` to a single `Policy` for the given spaces.

    Args:
        policy: A `Policy`, None for uniform random, a function, a dict or an array.
        observations: The problem's observation space.
        actions: The problem's action space.
        timed: Whether the horizon is finite, in which case integers [S, A] are read as [T, S].
    """
    if policy is None:
        return RandomPolicy(action_space=actions)
    if isinstance(policy, Policy):
        if policy.action_space != actions:
            raise ValueError(
                f"The policy acts in {policy.action_space!r}, the problem in {actions!r}."
            )
        policy.require_observations(observations)
        return refresh_policy(policy.single(), observations)
    needs_python = any(getattr(space, "needs_python", False) for space in (observations, actions))
    if callable(policy) and not needs_python:
        policy = FunctionPolicy(
            function=policy, observation_space=observations, action_space=actions
        )
        validate_policy(refresh_policy(policy, observations))
        return policy
    if not (isinstance(observations, FiniteSpace) and isinstance(actions, FiniteSpace)):
        raise TypeError("Give a Policy or a function: a table needs finite states and actions.")
    return build_table_policy(policy, States(space=observations), actions, timed)


def refresh_policy[P: Policy](policy: P, observations: Space) -> P:
    """Return `policy`, after invalidating its compiled programs if its definition was edited."""
    refresh_definition(policy, _probe_policy, observations)
    return policy


def _probe_policy(policy: Policy, observations: Space) -> list[jax.Array]:
    key = jax.random.key(0)
    actions = policy.action_space
    if policy.reads_state:
        raise NotImplementedError("The observation space does not describe the policy's input.")
    masks = [None, jnp.ones(actions.size, bool)] if isinstance(actions, FiniteSpace) else [None]
    return [policy.act(key, observations.sample(key), mask, jnp.int32(0)) for mask in masks]


def build_table_policy(
    policy: Any, states: States, actions: FiniteSpace, timed: bool
) -> TablePolicy:
    """Tabulate `policy` over `states`.

    Args:
        policy: Actions [S] or probabilities [S, A], with an optional leading time axis; a pandas
            object; a dict by state; or a Python function of the state.
        states: The S states.
        actions: The space of the A actions.
        timed: Whether the horizon is finite, in which case integers [S, A] are read as [T, S].

    Raises:
        ValueError: If a state is missing, or a shape, an action or a probability is invalid.
    """
    state_count = len(states)
    policy = _align_policy(policy, states, actions, timed)
    if isinstance(policy, Mapping):
        by_index = {states.index(state): choice for state, choice in policy.items()}
        if missing := set(range(state_count)) - by_index.keys():
            raise ValueError(f"The policy has no action for state {states.describe(min(missing))}.")
        policy = [by_index[index] for index in range(state_count)]
        return _build_from_choices(policy, states, actions)
    if callable(policy):
        return _build_from_choices(states.apply_function(policy), states, actions)
    if not hasattr(policy, "__len__"):
        raise TypeError(f"A {type(policy).__name__} is not a policy.")
    table: Any = policy if isinstance(policy, jax.core.Tracer) else np.asarray(policy)
    if table.dtype.kind not in "biuf" or (
        isinstance(policy, list) and isinstance(policy[0], tuple) and actions.shape
    ):
        if len(policy) == state_count:
            return _build_from_choices(list(policy), states, actions)
        raise ValueError(f"The policy lists {len(policy):,} actions for {state_count:,} states.")
    is_float = table.dtype.kind == "f"
    stochastic = table.shape[-2:] == (state_count, actions.size) and (
        is_float or table.ndim == 3 or not timed
    )
    num_time_axes = table.ndim - 1 - stochastic
    if num_time_axes not in (0, 1) or table.shape[num_time_axes] != state_count or not table.size:
        raise ValueError(
            f"A policy array must be actions [{state_count}] or probabilities "
            f"[{state_count}, {actions.size}], with an optional time axis first, "
            f"not {list(table.shape)}."
        )
    original = table
    if stochastic:
        table = table if is_float else table.astype(np.float32)
        is_valid = (table >= 0).all(-1) & (abs(table.sum(-1) - 1) <= SUM_TOLERANCE)
        requirement = "Probabilities must be at least 0 and sum to 1"
    else:
        xp = table.__array_namespace__()
        numerals = get_action_numerals(actions)
        order = xp.asarray(np.argsort(numerals), np.int32)
        table = order[xp.minimum(xp.searchsorted(np.sort(numerals), table), len(numerals) - 1)]
        is_valid = xp.asarray(numerals)[table] == original
        requirement = f"The actions run from {numerals.min()} to {numerals.max()}"
    if isinstance(is_valid, np.ndarray) and not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        raise ValueError(
            f"The policy gives {original[index]} in state {states.describe(index[-1])}. "
            f"{requirement}."
        )
    return TablePolicy(table=table, states=states, action_space=actions, timed=bool(num_time_axes))


def _align_policy(policy: Any, states: States, actions: FiniteSpace, timed: bool) -> Any:
    """A Series, a DataFrame or a list of them, as arrays in the problem's order."""
    state_axis = {"state": states}
    action_axis = {"action": actions}
    if isinstance(policy, list | tuple) and len(policy) and is_pandas(policy[0]):
        is_choice = _has_action_fields(policy[0].index, actions) or (
            policy[0].ndim == 1 and is_distribution(policy[0].to_numpy(), actions)
        )
        if len(policy) == len(states) and is_choice:
            return [_align_choice(choice, actions) for choice in policy]
        return [_align_policy(stage, states, actions, timed=False) for stage in policy]
    if not is_pandas(policy):
        return policy
    if policy.ndim == 2 and list(policy.columns) == ["action"]:
        policy = policy["action"]
    if policy.ndim == 1:
        choices = align_labels(policy, "policy", state_axis)
        is_missing = align_labels(policy.isna(), "policy", state_axis)
        if len(choices) == len(states) and is_missing.any():
            state = states.describe(is_missing.argmax())
            raise ValueError(f"The policy has no action for state {state}.")
        return choices
    if _has_action_fields(policy.columns, actions):
        rows = align_labels(policy[list(get_fields(actions))], "policy", state_axis)
        return list(map(tuple, rows.tolist()))
    has_state_rows = {"state", *get_fields(states.space)} & set(policy.index.names)
    is_stochastic = policy.shape[1] == actions.size and policy.to_numpy().dtype.kind == "f"
    if timed and policy.shape[1] == len(states) and not (has_state_rows or is_stochastic):
        return align_labels(policy, "policy", {"time": Discrete(len(policy))}, state_axis)
    probabilities = align_labels(policy, "policy", state_axis, action_axis)
    return probabilities.astype(np.float64) if probabilities.dtype.kind in "biu" else probabilities


def _has_action_fields(index: Any, actions: FiniteSpace) -> bool:
    return bool(actions.shape) and sorted(index, key=str) == sorted(get_fields(actions))


def _align_choice(choice: Any, actions: FiniteSpace) -> Any:
    """One state's Series, of probabilities or of an action's fields, without its labels."""
    if not is_pandas(choice):
        return choice
    if _has_action_fields(choice.index, actions):
        return tuple(choice[list(get_fields(actions))].tolist())
    return align_labels(choice, "policy's probabilities", {"action": actions}).astype(np.float64)


def _build_from_choices(choices: list[Any], states: States, actions: FiniteSpace) -> TablePolicy:
    """A table from each state's action, probabilities [A] or dict from action to probability."""

    def parse_action(action: Any) -> int:
        return int(actions.number(actions.parse(action, "action")))

    def parse_probabilities(choice: Any) -> dict[int, Any]:
        if is_distribution(choice, actions):
            return dict(enumerate(choice))
        if isinstance(choice, Mapping) and choice.keys() != getattr(actions, "fields", {}).keys():
            return {parse_action(action): probability for action, probability in choice.items()}
        return {parse_action(choice): 1}

    rows = [parse_probabilities(_align_choice(choice, actions)) for choice in choices]
    if all(list(row.values()) == [1] for row in rows):
        action_numbers = np.array([next(iter(row)) for row in rows], np.int32)
        return TablePolicy(table=action_numbers, states=states, action_space=actions)
    table = np.zeros((len(rows), actions.size))
    for index, row in enumerate(rows):
        table[index, list(row)] = list(row.values())
    return build_table_policy(table, states, actions, timed=False)
