"""`Task`: the arrays that the host-side solvers read, with cached analyses of them."""

import dataclasses
import functools
import weakref

import jax
import numpy as np

from jaxrl.models.matrix_free import compute_expectations
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.mdp import MDP
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import Storage, copy_aligned, storage_jit
from jaxrl.planning.bellman import Model, action_values, compute_relative_error, get_underflow_bound
from jaxrl.planning.gauss_seidel import StateOrdering, order_by_distance
from jaxrl.runtime.array_types import ArrayLike

# Gains that differ by less than this are treated as equal.
GAIN_RESOLUTION = 1e-9

_compute_action_values = storage_jit(action_values)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """The NumPy arrays of a problem, without a discount. Its methods require a float64 scope.

    Attributes:
        transitions: The probability of reaching each successor without terminating.
        rewards: The expected rewards [S, A]; -inf where the action is illegal.
        exits: The mask [S, A] of actions that can terminate, or None if episodes never do.
        mixing_error: The relative error of weights that were averaged over a policy.
        reward_error: The absolute error of rewards that were averaged over a policy.
    """

    transitions: Storage
    rewards: np.ndarray
    exits: np.ndarray | None
    mixing_error: float = 0.0
    reward_error: float = 0.0

    def compute_rounding_error(self, max_abs_value: float) -> float:
        """Bound the absolute rounding error of one backup of values up to `max_abs_value`."""
        relative_error = compute_relative_error(self.transitions, np.float64) + self.mixing_error
        return relative_error * max_abs_value + self.reward_error + get_underflow_bound()

    @functools.cached_property
    def _rewards_by_device(self) -> dict[object, jax.Array]:
        return {}

    def build_model(self, discount: float) -> Model:
        """Return the task as JAX arrays, which on a CPU share its memory."""
        can_end = self.exits is not None
        transitions = self.transitions.on_device
        device = self.transitions.device
        if device not in self._rewards_by_device:
            self._rewards_by_device[device] = transitions.put_on_same_device(self.rewards)
        return Model(transitions, self._rewards_by_device[device], float(discount), can_end)

    @functools.cached_property
    def sinks(self) -> np.ndarray:
        """The indices of the states that are absorbing or can terminate."""
        storage = self.transitions
        absorbing = storage.absorbing_states if isinstance(storage, Sparse) else np.zeros(0, int)
        if self.exits is None:
            return absorbing
        return np.union1d(absorbing, np.flatnonzero(self.exits) // self.exits.shape[1])

    @functools.cached_property
    def state_ordering(self) -> StateOrdering:
        """The states by distance to the high-reward sinks or, without sinks, to the best reward."""
        predecessors = self.transitions.build_predecessor_matrix()
        sinks = self.sinks
        if not len(sinks):
            best_state = self.rewards.argmax() // self.rewards.shape[1]
            return order_by_distance(predecessors, np.array([best_state]))
        # Optimal values propagate from the sinks with high rewards. A sink's reward is received
        # either in it or on entering it.
        sink_rewards = self.rewards[sinks].max(1)
        entries = predecessors[sinks].tocoo()
        if (is_zero := sink_rewards[entries.row] == 0).any():
            rows = entries.row[is_zero]
            sink_rewards[rows] = -np.inf
            np.maximum.at(sink_rewards, rows, self.rewards.ravel()[entries.col[is_zero]])
        midrange = sink_rewards.min() / 2 + sink_rewards.max() / 2
        return order_by_distance(predecessors, sinks[sink_rewards >= midrange])

    @functools.cached_property
    def proper_policy(self) -> np.ndarray:
        """Actions [S] with a high probability, per unit of cost, of approaching termination."""
        assert self.exits is not None
        legal = self.rewards > -np.inf
        exit_states = np.flatnonzero((legal & self.exits).any(1))
        progress = build_graph(self.transitions).compute_approach_probabilities(exit_states, legal)
        progress += self.exits * (1 - self.transitions.compute_row_sums())
        # An exit whose probability rounds to 0 must still rank above an action without progress.
        progress = np.where(self.exits, np.maximum(progress, 1e-17), progress)
        costs = abs(self.rewards)
        progress /= np.where(self.rewards < 0, costs, 0) + (np.median(costs[legal]) or 1)
        return np.where(legal, progress, -1).argmax(1).astype(np.int32)

    @functools.cached_property
    def min_best_reward(self) -> float:
        """min(0, min_s max_a r(s, a))."""
        return float(self.rewards.max(1).min(initial=0))

    def with_terminal_states(self, mask: np.ndarray, values: ArrayLike) -> "Task":
        """Return a task in which the states in `mask` [S] terminate with reward `values` [S]."""
        rewards = np.where(mask[:, None], np.reshape(values, (-1, 1)), self.rewards)
        exits = np.broadcast_to(mask[:, None], rewards.shape)
        return dataclasses.replace(
            self,
            transitions=self.transitions.clear_rows(mask) if mask.any() else self.transitions,
            rewards=copy_aligned(rewards),
            exits=exits if self.exits is None else exits | self.exits,
        )

    def restrict_to_table(self, table: np.ndarray) -> "Task":
        """Return the one-action task of a policy's action indices [S] or probabilities [S, A]."""
        if table.ndim == 1:
            table = table[:, None] == np.arange(self.rewards.shape[1])
        terms = np.where(table > 0, self.rewards, 0) * table
        rewards = copy_aligned(terms.sum(1, keepdims=True))
        exits = None if self.exits is None else (self.exits & (table > 0)).any(1, keepdims=True)
        mixing_error = 0.0 if table.dtype == bool else 2.0**-52 * (table.shape[1] + 1)
        chain = self.transitions.mix_actions(table.astype(np.float64))
        return Task(chain, rewards, exits, mixing_error, mixing_error * abs(terms).sum(1).max())

    def compute_q_values(self, discount: float, values: np.ndarray) -> np.ndarray:
        """Compute Q [S, A] from `values` [S], which may contain -inf."""
        model = self.build_model(discount)
        has_infinite_cost = np.isinf(values)
        q = np.asarray(_compute_action_values(model, np.where(has_infinite_cost, 0, values)))
        if not has_infinite_cost.any():
            return q
        model = model._replace(rewards=np.zeros(q.shape))
        infinite_cost_mass = _compute_action_values(model, has_infinite_cost.astype(float))
        return np.where(np.asarray(infinite_cost_mass) > 0, -np.inf, q)

    def compute_relative_q_values(self, gains: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Compute the average-reward Q [S, A]; -inf for an action that lowers the expected gain."""
        q = self.compute_q_values(1.0, values) - gains[:, None]
        if not np.ptp(gains):
            return q
        excess_gains = gains - gains.min()
        next_gains = np.asarray(compute_expectations(self.transitions.on_device, excess_gains))
        tolerance = GAIN_RESOLUTION + 4 * self.compute_rounding_error(np.ptp(gains))
        return np.where(next_gains < (excess_gains - tolerance)[:, None], -np.inf, q)


_TASK_CACHE: weakref.WeakKeyDictionary[MDP, Task] = weakref.WeakKeyDictionary()


def get_task(mdp: MDP) -> Task:
    """Return the task of `mdp`, which is cached for the lifetime of `mdp`."""
    if mdp not in _TASK_CACHE:
        can_end = mdp.endings is not None or mdp.terminal.any()
        exits = mdp.ending_probabilities() > 0 if can_end else None
        _TASK_CACHE[mdp] = Task(mdp.transitions, mdp.rewards, exits)
    return _TASK_CACHE[mdp]
