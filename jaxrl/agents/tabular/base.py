"""The base class of tabular agents, with its value table, visit counts and learning rate."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.agent import Agent, Experience, Metrics, Spaces
from jaxrl.agents.tabular.rates import (
    ByVisits,
    Decay,
    Rate,
    StepCounter,
    evaluate_rate,
    validate_rate,
)
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry, write_entry, write_row
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete, FiniteSpace
from jaxrl.core.labels import align_labels
from jaxrl.core.policy import TablePolicy
from jaxrl.core.states import States
from jaxrl.models.inputs import convert_to_real_array
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import UNDISCOUNTED, convert_horizon_to_discount, resolve_discount
from jaxrl.models.simulator import Simulator
from jaxrl.planning.tasks import Task, get_task
from jaxrl.planning.undiscounted import reduce_undiscounted_task
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree
from jaxrl.runtime.validation import require_count

_MAX_COUNT = 2**31 - 1
# Each recorded episode sums the table. By default all sums read at most this many values.
_MAX_SUMMED_VALUES = 2**23
_MAX_RECORDED_EPISODES = 1000


class TabularTransition(NamedTuple):
    """One step between state indices. `action` is a table column, which is 0 for prediction."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array
    terminated: jax.Array
    truncated: jax.Array

    @property
    def ended(self) -> jax.Array:
        """Whether the episode terminated or was truncated."""
        return self.terminated | self.truncated


class EpisodeLog(NamedTuple):
    """Statistics of the first K episodes.

    Attributes:
        rows: The return, the length and the final sum of V [K + 1, 3]. Row `count` is scratch.
        count: The number of recorded episodes.
        partial_sums: The return and the length [2] of the current episode so far.
    """

    rows: jax.Array
    count: jax.Array  # type: ignore[assignment]  # shadows tuple.count
    partial_sums: jax.Array


class TabularState(NamedTuple):
    """The state of a tabular agent.

    Attributes:
        q: The values [S, A], which are -inf for illegal actions. For prediction, [S, 1].
        visits: The visit count of each entry of `q`.
        step_counter: The input of rate schedules.
        log: The episode statistics, or None if `record_episodes` is 0.
        auxiliary: The state that is specific to the algorithm.
    """

    q: jax.Array
    visits: jax.Array
    step_counter: StepCounter
    log: EpisodeLog | None
    auxiliary: PyTree


class TableSnapshot(NamedTuple):
    """The values [S, A], visit counts [S, A] and episode log that the training loop reports."""

    q: Array
    visits: Array
    log: EpisodeLog | None


def increment_count(count: jax.Array, increment: ArrayLike = 1) -> jax.Array:
    """Add an `increment` of 0 or 1 to an int32 `count`, saturating at the maximum."""
    return jnp.minimum(count, _MAX_COUNT - 1) + increment


def create_index_policy(table: Array, action_count: int) -> TablePolicy:
    """Wrap action indices [S] or probabilities [S, A] as a policy over state indices."""
    states = States(space=Discrete(len(table)))
    return TablePolicy(table=table, states=states, action_space=Discrete(action_count))


class TabularAgent(Agent):
    """The base class of tabular agents, which learn from one step of one instance per update.

    Attributes:
        learning_rate: A number, a `Decay`, a `ByVisits`, or an Optax schedule over steps.
        initial_values: A number, values [S] or [S, A], or a dict from state to value.
        record_episodes: The number of initial episodes in `run.episodes`. The default is 1,000,
            or fewer for a large table.
    """

    learning_rate: Rate = ByVisits(scale=10, least=Decay(0.3, 0, 0.1))
    initial_values: float | Array = 0.0
    record_episodes: int | None = None

    # Whether the table has one column per action, as opposed to one column of state values.
    is_control: ClassVar[bool] = True
    # Whether the tables are so small that many seeds run fastest under `vmap`.
    prefers_vmap: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.num_envs, self.num_steps) != (1, 1):
            raise ValueError(
                f"{type(self).__name__} learns from one step at a time, so num_envs and num_steps "
                f"must be 1, not {self.num_envs} and {self.num_steps}. For parallelism, give more "
                "seeds."
            )
        vars(self)["learning_rate"] = validate_rate(self.learning_rate, "learning_rate")
        if self.record_episodes is not None:
            require_count(self.record_episodes, "record_episodes", 0)

    def fit_to_model(self, env: Env, mdp: MDP) -> Self:
        """Return the agent with its discount and initial table for `env`, whose model is `mdp`."""
        if self.discount is None and mdp.discount is None and mdp.horizon is None:
            raise ValueError(
                "The problem declares no objective: give it or the agent a discount, as in "
                f"`{type(self).__name__}(discount=0.99)`."
            )
        legal = mdp.legal if self.is_control else np.ones((mdp.num_states, 1), bool)
        actions = mdp.actions if self.is_control else None
        values = self.create_initial_values(mdp.states, legal, actions)
        values[mdp.finished] = 0
        values[~legal] = -np.inf
        episode_count = min(_MAX_RECORDED_EPISODES, _MAX_SUMMED_VALUES // values.size)
        return self.replace(
            discount=self._resolve_model_discount(mdp),
            initial_values=values.astype(np.float32),
            record_episodes=episode_count if self.record_episodes is None else self.record_episodes,
        )

    def require_supported(self, env: Env) -> None:
        if np.ndim(self.initial_values) != 2 or self.discount is None:
            raise ValueError(
                f"{type(self).__name__} learns on the problem's tabulated model, which "
                "jaxrl.training.loop cannot build under jit. Use jaxrl.train."
            )

    def create_task(self, mdp: MDP) -> Task:
        """Return the task on `mdp` whose optimal values the agent estimates."""
        return get_task(mdp)

    def _resolve_model_discount(self, mdp: MDP) -> float:
        """Return a discount with finite values. A table ignores time, so a horizon is no help."""
        discount = resolve_discount(self.discount, mdp, UNDISCOUNTED)
        if discount < 1:
            return discount
        if self._has_finite_undiscounted_values(mdp):
            return UNDISCOUNTED
        if self.discount is None and mdp.horizon:
            return convert_horizon_to_discount(mdp.horizon)
        raise ValueError(
            "At discount=1 some values are not finite, because an episode may never end. "
            f"Give a discount below 1, as in `{type(self).__name__}(discount=0.99)`."
        )

    def _has_finite_undiscounted_values(self, mdp: MDP) -> bool:
        try:
            reduction = reduce_undiscounted_task(self.create_task(mdp), mdp.states)
        except ValueError:
            return False
        return not reduction.has_infinite_cost[mdp.start > 0].any()

    def create_initial_values(
        self, states: States, legal: np.ndarray, actions: FiniteSpace | None = None
    ) -> np.ndarray:
        """Expand `initial_values` to a table.

        Args:
            states: The states, by which a dict or a labelled array is aligned.
            legal: The mask [S, A] of legal actions. Only other entries may be -inf.
            actions: The actions, or None for a table of state values.

        Returns:
            The float64 table [S, A].

        Raises:
            ValueError: If `initial_values` has the wrong shape or is not finite.
        """
        table = np.zeros(legal.shape)
        action_axis = None if actions is None else {"action": actions}
        initial = align_labels(
            self.initial_values, "initial values", {"state": states}, action_axis
        )
        if isinstance(initial, Mapping):
            for state, value in initial.items():
                table[states.index(state)] = value
        else:
            initial = convert_to_real_array(initial, "initial values")
            if initial.shape not in ((), table.shape[:1], table.shape):
                raise ValueError(
                    f"initial_values must be a number, or have shape [{len(states)}]"
                    f"{f' or {list(table.shape)}' * self.is_control}, not {list(initial.shape)}."
                )
            table[...] = initial[:, None] if initial.ndim == 1 else initial
        is_valid = (abs(table) < 3e38) | (table == -np.inf) & ~legal
        if not is_valid.all():
            raise ValueError(
                f"initial_values must be finite in float32, not {table[~is_valid][0]:g}."
            )
        return table

    def runs_as_one_kernel(self, env: Env) -> bool:
        return isinstance(env, Simulator)

    def init(self, key: jax.Array, spaces: Spaces) -> TabularState:
        q = jnp.asarray(self.initial_values)
        zero = jnp.int32(0)
        rows = jnp.zeros(((self.record_episodes or 0) + 1, 3), q.dtype)
        log = EpisodeLog(rows, zero, jnp.zeros(2, q.dtype)) if self.record_episodes else None
        return TabularState(
            q=q,
            visits=jnp.zeros(q.shape, jnp.int32),
            step_counter=StepCounter(zero, jnp.float32(0)),
            log=log,
            auxiliary=self.create_auxiliary_state(q),
        )

    def create_auxiliary_state(self, q: jax.Array) -> PyTree:
        """Return the initial `TabularState.auxiliary` for the initial values `q` [S, A]."""
        return None

    def act(
        self,
        state: TabularState,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        return prevent_fusion(self.select_action(state, key, obs[0]))[None], None

    def select_action(self, table: TabularState, key: jax.Array, state: jax.Array) -> jax.Array:
        """Sample an action index from the behaviour policy in the state with index `state`."""
        raise NotImplementedError

    def compute_expected_value(self, table: TabularState, state: jax.Array) -> jax.Array:
        """Return the estimated value of `state` under the current behaviour policy."""
        raise NotImplementedError

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        """Apply the algorithm's update rule for a step that `table.visits` already counts."""
        raise NotImplementedError

    def update(
        self, state: TabularState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[TabularState, Metrics]:
        transition = TabularTransition(*(x[0, 0] for x in experience.moves))
        return self.observe(state, key, transition, progress), {}

    def observe(
        self,
        table: TabularState,
        key: jax.Array,
        transition: TabularTransition,
        progress: jax.Array,
    ) -> TabularState:
        """Count one transition, learn from it, and add it to the episode log."""
        if not self.is_control:
            transition = transition._replace(action=jnp.int32(0))
        entry = (transition.state, transition.action)
        count = increment_count(read_entry(table.visits, *entry))
        counter = table.step_counter._replace(progress=jnp.float32(progress))
        table = table._replace(
            visits=write_entry(table.visits, *entry, count), step_counter=counter
        )
        table = self.update_values(table, key, transition)
        counter = counter._replace(step=increment_count(counter.step))
        log = None if table.log is None else self._update_log(table, table.log, transition)
        return table._replace(step_counter=counter, log=log)

    def _update_log(
        self, table: TabularState, log: EpisodeLog, transition: TabularTransition
    ) -> EpisodeLog:
        sums = log.partial_sums + jnp.array([transition.reward, 1], log.partial_sums.dtype)
        is_recorded = transition.ended & (log.count < len(log.rows) - 1)
        value_sum = jax.lax.cond(
            is_recorded,
            lambda: self.get_value_table(table).max(1).sum(),
            lambda: jnp.zeros_like(sums[0]),
        )
        rows = write_row(log.rows, log.count, jnp.append(sums, value_sum))
        return EpisodeLog(rows, log.count + is_recorded, jnp.where(transition.ended, 0, sums))

    def apply_td_update(
        self,
        table: TabularState,
        state: jax.Array,
        action: jax.Array,
        error: jax.Array,
        visit_count: jax.Array | None = None,
    ) -> TabularState:
        """Add `learning_rate` * `error` to Q(`state`, `action`).

        A `ByVisits` rate is evaluated at `visit_count`, which defaults to the table's count.
        """
        if visit_count is None:
            visit_count = read_entry(table.visits, state, action)
        change = evaluate_rate(self.learning_rate, table.step_counter, visit_count) * error
        value = prevent_fusion(read_entry(table.q, state, action) + change.astype(table.q.dtype))
        return table._replace(q=write_entry(table.q, state, action, value))

    def compute_td_error(
        self, q: jax.Array, transition: TabularTransition, next_value: jax.Array
    ) -> jax.Array:
        """Return r + discount * `next_value` - Q(s, a). A termination makes `next_value` 0."""
        discount = jnp.asarray(self.discount)
        target = transition.reward + discount * jnp.where(transition.terminated, 0, next_value)
        return target - read_entry(q, transition.state, transition.action)

    def get_value_table(self, table: TabularState) -> jax.Array:
        """Return the agent's value estimates [S, A]."""
        return jnp.asarray(table.q)

    def get_snapshot(self, state: TabularState) -> TableSnapshot:
        """Return the tables from which `jaxrl.train` builds a policy over the labelled states."""
        return TableSnapshot(self.get_value_table(state), state.visits, state.log)

    def policy(self, state: TabularState) -> TablePolicy:
        """Return the greedy policy, over the state and action indices of the tabulated model."""
        q = self.get_value_table(state)
        return create_index_policy(q.argmax(1).astype(jnp.int32), action_count=q.shape[1])
