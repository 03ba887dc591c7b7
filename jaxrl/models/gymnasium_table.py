"""The `P` tables of Gymnasium's toy-text environments, and the wrappers around them."""

import copy
from typing import Any

import numpy as np

from jaxrl.models.build import RowReader, SparseRows

# Gymnasium's classes whose `step` and `reset` change no transition, reward or observation.
_NEUTRAL_CLASSES = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}
_LIBRARIES = ("gymnasium", "gym")

# A row of `P`: its outcomes as (probability, successor, reward, done).
type TableRow = list[tuple[float, int, float, bool]]


def read_gymnasium(env: Any) -> tuple[np.ndarray, RowReader, dict[str, Any]]:
    """Return the row lengths [S, A], a row reader, and the `MDP` options that `env` implies."""
    base_env = getattr(env, "unwrapped", env)
    table = getattr(base_env, "P", None)
    if table is None:
        raise ValueError(
            f"{type(base_env).__name__} has no transition table `P`. Toy-text environments such as "
            "FrozenLake, CliffWalking and Taxi have one."
        )
    if getattr(base_env, "fickle_passenger", False):
        raise ValueError("A fickle passenger is not in Taxi's table `P`, so it cannot be modelled.")
    _require_original_dynamics(base_env)
    num_states = len(table)
    num_actions = len(table[0])
    try:
        rows = [
            table[state][action] for state in range(num_states) for action in range(num_actions)
        ]
    except LookupError as error:
        raise ValueError(f"`P` must list every action of every state; it lacks {error}.") from None
    lengths = np.array([len(row) for row in rows]).reshape(num_states, num_actions)
    time_limits = [getattr(getattr(env, "spec", None), "max_episode_steps", None)]
    for wrapper in _list_wrappers(env, base_env):
        time_limits.append(vars(wrapper).get("_max_episode_steps"))
        rows = _apply_wrapper(wrapper, base_env, rows)

    def read_rows(block: slice) -> SparseRows:
        block_rows = rows[block.start * num_actions : block.stop * num_actions]
        entries = np.array([entry for row in block_rows for entry in row], np.float64).reshape(
            -1, 4
        )
        probabilities, successors, rewards, done = entries.T
        return SparseRows(
            lengths[block].ravel(), successors.astype(int), probabilities, rewards, done != 0
        )

    options = {
        "start": getattr(base_env, "initial_state_distrib", None),
        "max_steps": min(filter(None, time_limits), default=None),
    }
    return lengths, read_rows, options


def _list_wrappers(env: Any, base_env: Any) -> list[Any]:
    """Return the wrappers between `env` and `base_env`, innermost first."""
    return [] if env is base_env else [*_list_wrappers(env.env, base_env), env]


def _get_defining_class(instance: Any, method_name: str) -> str | None:
    """Return the name of the Gymnasium class that defines the method, or None for other code."""
    method: Any = getattr(instance, method_name, None)
    if (getattr(method, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
        return None
    return str(method.__qualname__.partition(".")[0])


def _require_original_dynamics(base_env: Any) -> None:
    """Raise an error if a subclass overrides the toy-text methods that the table describes."""
    if any(".envs.toy_text." in base.__module__ for base in type(base_env).__mro__):
        for name in ("step", "reset"):
            if _get_defining_class(base_env, name) is None:
                raise ValueError(
                    f"{type(base_env).__name__} overrides {name}, so its table `P` and its "
                    "`initial_state_distrib` may not describe it. Make the change in those "
                    "attributes instead, or write the problem as a FiniteEnv."
                )


def _apply_wrapper(wrapper: Any, base_env: Any, rows: list[TableRow]) -> list[TableRow]:
    """Return `rows` as transformed by `wrapper`."""
    classes = {_get_defining_class(wrapper, name) for name in ("step", "reset")} - _NEUTRAL_CLASSES
    # Flattening a state number is a one-hot encoding, which loses no information.
    is_one_hot = type(wrapper).__name__ == "FlattenObservation"
    if not classes or (is_one_hot and classes == {"ObservationWrapper"}):
        return rows
    if classes == {"RewardWrapper"}:
        rewards = _tabulate_rewards(wrapper, base_env, rows)
        return [
            [
                (probability, successor, rewards[float(reward)], done)
                for probability, successor, reward, done in row
            ]
            for row in rows
        ]
    raise ValueError(
        f"The wrapper {type(wrapper).__name__} may change the problem in a way that the table `P` "
        "does not show. Only time limits and functions of the reward alone are applied. Pass the "
        "environment without that wrapper, or write the wrapped problem as a FiniteEnv."
    )


class _OpaqueEnv:
    """A substitute for a wrapped environment, whose state raises a `ValueError` when read."""

    def __init__(self, env: Any) -> None:
        for name in ("action_space", "observation_space", "spec"):
            setattr(self, name, getattr(env, name, None))

    def __getattr__(self, name: str) -> Any:
        raise ValueError(f"it reads the environment's `{name}`")


def _isolate_wrapper(wrapper: Any, base_env: Any) -> Any:
    """Return a copy of `wrapper` whose attributes cannot reach the environments that it wraps."""
    isolated = object.__new__(type(wrapper))
    inner_envs = [base_env, *_list_wrappers(wrapper.env, base_env)]
    substitutes = {id(env): _OpaqueEnv(env) for env in inner_envs} | {id(wrapper): isolated}
    for name, value in vars(wrapper).items():
        try:
            vars(isolated)[name] = copy.deepcopy(value, dict(substitutes))
        except (TypeError, copy.Error):  # Locks and open files cannot be copied.
            vars(isolated)[name] = value
    return isolated


def _format_attributes(instance: Any) -> dict[str, str]:
    return {name: repr(value) for name, value in vars(instance).items()}


def _tabulate_rewards(wrapper: Any, base_env: Any, rows: list[TableRow]) -> dict[float, float]:
    """Return the wrapper's result for each distinct reward, which must depend on nothing else."""
    entries = [
        (index % len(base_env.P[0]), successor, reward)
        for index, row in enumerate(rows)
        for _, successor, reward, _ in row
    ]
    rewards: dict[float, float] = {}
    attributes = dict(vars(base_env))
    try:
        isolated = _isolate_wrapper(wrapper, base_env)
        initial_state = _format_attributes(isolated)
        # Repeated calls, in the state that `step` leaves, expose randomness and closures.
        for action, successor, reward in 2 * entries:
            vars(base_env).update(s=successor, lastaction=action)
            result = float(isolated.reward(reward))
            if result != (first := rewards.setdefault(float(reward), result)):
                raise ValueError(f"it maps {reward} to both {first} and {result}")
        if changes := _format_attributes(isolated).items() - initial_state.items():
            raise ValueError(f"it modifies its attribute `{min(changes)[0]}`")
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The wrapper {type(wrapper).__name__} is not a function of the reward alone: {error}. "
            "Put the rewards in the table `P`, or write the problem as a FiniteEnv."
        ) from error
    finally:
        vars(base_env).clear()
        vars(base_env).update(attributes)
    return rewards
