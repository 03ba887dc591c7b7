"""The entry point `predict`: TD or Monte Carlo values from episodes that the user supplies."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.agent import Spaces
from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.prediction import PredictionAgent
from jaxrl.backend.fusion import run_as_one_kernel
from jaxrl.core.batch import Transition
from jaxrl.core.finite_spaces import Discrete, normalize_label
from jaxrl.core.introspection.definitions import refresh_definition
from jaxrl.core.states import States
from jaxrl.models.cache import use_float64
from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    import pandas as pd


class _Steps(NamedTuple):
    """The steps [T] of all episodes, in order, with the states as the user's labels."""

    episode_indices: np.ndarray
    states: list[Hashable]
    rewards: np.ndarray
    next_states: list[Hashable]
    terminated: np.ndarray
    truncated: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The result of `predict`. States are in order of first appearance.

    Attributes:
        values: The learned value of each state.
        visits: The number of visits to each state.
        history: If requested, the values after each step: a column for each state, and a row for
            each episode and step, with that step's state and reward.
    """

    values: "pd.Series"
    visits: "pd.Series"
    history: "pd.DataFrame | None"

    def __repr__(self) -> str:
        return repr(self.values.to_frame().assign(visits=self.visits))


def predict(
    agent: PredictionAgent, episodes: Iterable[Any], *, history: bool = False
) -> Prediction:
    """Run `TD` or `MonteCarloPrediction` over your own episodes, in order and in float64.

    Args:
        agent: The agent, which must have a `discount`. Its `initial_values` is a number or a dict.
        episodes: Lists of steps `(state, reward)` or `(state, action, reward)`, each with the
            reward that followed; or a `Transition` [T, N] from `rollout`. An episode terminates
            after its last step, unless that step's reward is None, which marks a truncation there.
        history: Whether to record the values after every step.

    Returns:
        The learned values, the visit counts and, if requested, the history.

    Raises:
        TypeError: `agent` is not a prediction agent.
        ValueError: The agent has no discount, a step is malformed, or there are no steps.
        MemoryError: The history does not fit in memory.
    """
    import pandas as pd

    if not isinstance(agent, PredictionAgent):
        raise TypeError(f"agent must be jaxrl.TD or jaxrl.MonteCarloPrediction; got {agent!r}.")
    if agent.discount is None:
        raise ValueError(f"Give the agent a discount, as in `{type(agent).__name__}(discount=1)`.")
    if isinstance(episodes, Transition):
        steps = _read_rollout(episodes)
    else:
        steps = _read_episode_lists(episodes)
    step_count = len(steps.states)
    if not step_count:
        raise ValueError("episodes has no steps. Pass at least one step with a reward.")
    state_indices = _index_states(agent, steps, isinstance(episodes, Transition))
    if history:
        require_memory(16 * step_count * len(state_indices), f"The history of {step_count:,} steps")
    agent = _fit_agent(agent, steps, state_indices)
    transitions = _encode_transitions(steps, state_indices)
    with use_float64():
        refresh_definition(agent)
        values, visits, value_history = jax.device_get(_replay_steps(agent, transitions, history))
    index = pd.Index(list(state_indices), name="state", tupleize_cols=False)
    return Prediction(
        values=pd.Series(values, index, name="value"),
        visits=pd.Series(visits, index, name="visits"),
        history=_build_history_table(steps, value_history, index) if history else None,
    )


def _index_states(agent: PredictionAgent, steps: _Steps, is_rollout: bool) -> dict[Hashable, int]:
    """Number the states in order of appearance, followed by the others in `initial_values`."""
    initialized_states = agent.initial_values if isinstance(agent.initial_values, Mapping) else ()
    if not initialized_states and np.ndim(agent.initial_values):
        raise ValueError("initial_values must be a number or a dict, as the states have no order.")
    if is_rollout and (names := [state for state in initialized_states if isinstance(state, str)]):
        raise ValueError(
            f"initial_values has the key {names[0]!r}, but a Transition's states are numbers. "
            "Use the numbers as keys."
        )
    visited_states = [*steps.states, *steps.next_states]
    visited_states[::2] = steps.states
    visited_states[1::2] = steps.next_states
    distinct_states = dict.fromkeys([*visited_states, *initialized_states])
    return {state: index for index, state in enumerate(distinct_states)}


def _fit_agent(
    agent: PredictionAgent, steps: _Steps, state_indices: dict[Hashable, int]
) -> PredictionAgent:
    """Give the agent a table of initial values, and a buffer that holds the longest episode."""
    if isinstance(agent.initial_values, Mapping) and agent.initial_values:
        values = {state_indices[state]: value for state, value in agent.initial_values.items()}
        agent = agent.replace(initial_values=values)
    size_field = "max_trace" if hasattr(agent, "max_trace") else "max_episode"
    if getattr(agent, size_field) == getattr(type(agent), size_field):  # not set by the user
        max_length = int(np.bincount(steps.episode_indices).max())
        agent = agent.replace(**{size_field: 1 << max_length.bit_length()})
    state_count = len(state_indices)
    initial_values = agent.create_initial_values(
        States(space=Discrete(state_count)), np.ones((state_count, 1), bool)
    )
    return agent.replace(initial_values=initial_values, record_episodes=0, target_policy=None)


def _encode_transitions(steps: _Steps, state_indices: dict[Hashable, int]) -> TabularTransition:
    def encode_states(states: list[Hashable]) -> np.ndarray:
        return np.fromiter(map(state_indices.__getitem__, states), np.int32, len(states))

    return TabularTransition(
        encode_states(steps.states),
        np.zeros(len(steps.states), np.int32),
        np.array(steps.rewards, np.float64),
        encode_states(steps.next_states),
        np.array(steps.terminated),
        np.array(steps.truncated),
    )


@jax.jit(static_argnums=2)
def _replay_steps(
    agent: PredictionAgent, transitions: TabularTransition, records_history: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Return the final values [S] and visit counts [S], and optionally all values [T, S]."""
    key = jax.random.key(0)
    step_count = len(transitions.reward)

    def replay_step(
        state: TabularState, inputs: tuple[TabularTransition, jax.Array]
    ) -> tuple[TabularState, jax.Array | None]:
        state = agent.observe(state, key, *inputs)
        return state, state.q[:, 0] if records_history else None

    initial_state = agent.init(key, Spaces(None, None, False))
    progress = jnp.arange(step_count) / step_count
    state, history = run_as_one_kernel(
        lambda: jax.lax.scan(replay_step, initial_state, (transitions, progress))
    )
    return state.q[:, 0], state.visits[:, 0], history


def _build_history_table(steps: _Steps, values: np.ndarray, states: "pd.Index") -> "pd.DataFrame":
    import pandas as pd

    episode_starts = np.searchsorted(steps.episode_indices, steps.episode_indices)
    levels = {
        "episode": steps.episode_indices,
        "step": np.arange(len(values)) - episode_starts,
        "state": pd.Index(steps.states, tupleize_cols=False),
        "reward": steps.rewards,
    }
    return pd.DataFrame(values, pd.MultiIndex.from_frame(pd.DataFrame(levels)), states.rename(None))


def _read_episode_lists(episodes: Iterable[Any]) -> _Steps:
    episodes = [list(entry) if isinstance(entry, Iterable) else [entry] for entry in episodes]
    lengths = np.array(list(map(len, episodes)), int)
    steps = list(chain.from_iterable(episodes))
    rewards = _read_plain_rewards(steps)
    if rewards is None:
        for episode_index, episode in enumerate(episodes):
            _validate_episode(episode_index, episode)
        rewards = np.array(list(map(itemgetter(-1), steps)), float)
    states = list(map(itemgetter(0), steps))
    if not set(map(type, states)) <= {int, str}:
        states = list(map(normalize_label, states))
    # An episode's last step is its own successor. A reward of None has become NaN.
    successors = np.arange(1, len(steps) + 1)
    last_indices = (lengths.cumsum() - 1)[lengths > 0]
    successors[last_indices] = last_indices
    is_truncation = np.isnan(rewards)
    indices = np.flatnonzero(~is_truncation)
    successors = successors[indices]
    return _Steps(
        episode_indices=np.arange(len(lengths)).repeat(lengths)[indices],
        states=list(map(states.__getitem__, indices.tolist())),
        rewards=rewards[indices],
        next_states=list(map(states.__getitem__, successors.tolist())),
        terminated=successors == indices,
        truncated=is_truncation[successors],
    )


def _read_plain_rewards(steps: list[Any]) -> np.ndarray | None:
    """The fast path: return the rewards if all steps are well formed and of built-in types."""
    if not (set(map(type, steps)) <= {tuple, list} and set(map(len, steps)) <= {2, 3}):
        return None
    values = list(map(itemgetter(-1), steps))
    if not set(map(type, values)) <= {int, float}:
        return None
    rewards = np.array(values, float)
    return rewards if np.isfinite(rewards).all() else None


def _validate_episode(episode_index: int, episode: list[Any]) -> None:
    for time, step in enumerate(episode):
        is_step = isinstance(step, tuple | list) and len(step) in (2, 3)
        is_truncation = is_step and step[-1] is None and time == len(episode) - 1
        if not (is_truncation or (is_step and _is_finite_scalar(step[-1]))):
            raise ValueError(
                f"Episode {episode_index}, step {time}: expected (state, reward) or (state, "
                f"action, reward) with a finite reward; got {step!r}. Give a list of episodes."
            )


def _is_finite_scalar(value: Any) -> bool:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return is_scalar and math.isfinite(value)


def _read_rollout(transitions: Transition) -> _Steps:
    transitions = jax.device_get(transitions)
    if np.ndim(transitions.reward) != 2 or np.asarray(transitions.obs).dtype.kind not in "iu":
        raise ValueError(
            "episodes is a Transition, so it must come from `rollout` on a finite problem: with "
            "integer observations and rewards of shape [T, N]."
        )

    def concatenate_instances(array: Any) -> np.ndarray:
        return np.concatenate(array.swapaxes(0, 1))

    def read_labels(observations: Any) -> list[Hashable]:
        array = concatenate_instances(observations)
        return list(map(tuple, array.tolist())) if array.ndim > 1 else array.tolist()

    step_count = len(transitions.reward)
    is_last_step = (np.arange(step_count) == step_count - 1)[:, None]
    terminated = concatenate_instances(transitions.terminated)
    truncated = concatenate_instances(transitions.truncated | is_last_step) & ~terminated
    has_ended = terminated | truncated
    return _Steps(
        episode_indices=np.cumsum(has_ended) - has_ended,
        states=read_labels(transitions.obs),
        rewards=concatenate_instances(transitions.reward).astype(float),
        next_states=read_labels(transitions.next_obs),
        terminated=terminated,
        truncated=truncated,
    )
