"""Estimates the values of policies, with standard errors, from a log's transition statistics.

This runs on the host, because cross-validation solves many small chains that would each compile.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxrl.offline.transition_statistics import TransitionStatistics

if TYPE_CHECKING:
    import scipy.sparse

# In an array of actions, this selects the behaviour policy.
BEHAVIOR_ACTION = -1
# Up to this many states, a sparse factorisation is faster than iteration.
_MAX_DIRECT_SOLVE_STATES = 500


class GroupedTransitions:
    """Transitions [E] aggregated into G groups: by state and action, or by state.

    Attributes:
        groups: The group [E] of each transition.
        counts: The number of samples [G] in each group.
        probabilities: The relative frequency [E] of each transition in its group.
        rewards: The mean reward [G].
        matrix: The probabilities [G, S] of continuing in each successor.
    """

    def __init__(
        self, statistics: TransitionStatistics, groups: np.ndarray, group_count: int
    ) -> None:
        import scipy.sparse

        self.statistics = statistics
        self.groups = groups
        self.group_count = group_count
        self.counts = np.bincount(groups, statistics.counts, group_count)
        self.probabilities = statistics.counts / self.counts[groups]
        self.rewards = self.compute_means(statistics.mean_rewards)
        entries = (self.probabilities * ~statistics.is_done, (groups, statistics.successors))
        shape = (group_count, len(statistics.is_terminal))
        self.matrix = scipy.sparse.csr_array(entries, shape=shape)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return each group's mean [G] of `values` [E]."""
        means = np.bincount(self.groups, self.probabilities * values, self.group_count)
        return means.astype(np.float64)

    def compute_targets(self, discounted_values: np.ndarray) -> np.ndarray:
        """Return each reward [E] plus the entry of `discounted_values` [S] for its successor."""
        statistics = self.statistics
        next_values = np.where(statistics.is_done, 0, discounted_values[statistics.successors])
        return np.asarray(statistics.mean_rewards + next_values)

    def compute_squared_errors(self, targets: np.ndarray) -> np.ndarray:
        """Return the mean squared deviation [E] of each transition's target from its group's."""
        deviations = targets - self.compute_means(targets)[self.groups]
        reward_variances = self.statistics.squared_deviations / self.statistics.counts
        return np.asarray(deviations**2 + reward_variances)

    def estimate_variances(self, discounted_values: np.ndarray) -> np.ndarray:
        """Estimate the variance [G] of one target in each group.

        Two pseudo-samples account for unobserved outcomes: one has the variance pooled over all
        groups, and the other may lead to any state.
        """
        squared_errors = self.compute_squared_errors(self.compute_targets(discounted_values))
        sums = self.compute_means(squared_errors) * self.counts
        pooled_variance = sums.sum() / max(np.maximum(self.counts - 1, 0).sum(), 1)
        max_variance = np.ptp(discounted_values) ** 2 / 4
        return np.asarray((sums + pooled_variance + max_variance) / np.maximum(self.counts, 1))


class BehaviorPolicy(GroupedTransitions):
    """The Markov chain of the logged policy. Unexplored states lead to its most frequent state.

    Attributes:
        terminal_rewards: The reward [S] of each terminal state, and 0 for the others.
        is_unexplored: The states [S] that have no logged action and are not known to be terminal.
    """

    def __init__(
        self, statistics: TransitionStatistics, num_actions: int, terminal_rewards: np.ndarray
    ) -> None:
        import scipy.sparse

        self.num_states = len(statistics.is_terminal)
        self.num_actions = num_actions
        super().__init__(statistics, statistics.rows // num_actions, self.num_states)
        self.terminal_rewards = terminal_rewards
        self.is_unexplored = (self.counts == 0) & ~statistics.is_terminal
        unexplored = np.flatnonzero(self.is_unexplored)
        indices = (unexplored, np.full(len(unexplored), self.counts.argmax()))
        restarts = scipy.sparse.csr_array((np.ones(len(unexplored)), indices), self.matrix.shape)
        self.matrix += restarts
        self.rewards += terminal_rewards

    def compute_values(self, discount: float) -> np.ndarray:
        """Return V [S], for a discount below 1."""
        return _solve_linear_system(self.matrix, self.rewards, discount)

    def group_by_pair(self, statistics: TransitionStatistics) -> GroupedTransitions:
        """Group `statistics`, which must have the same states and actions, by state and action."""
        return GroupedTransitions(statistics, statistics.rows, self.num_states * self.num_actions)


class ValueEstimate(NamedTuple):
    """An estimate of a policy's value.

    Attributes:
        occupancy: The policy's discounted visits [S * A] to each pair of a state and an action.
    """

    mean: float
    standard_error: float
    occupancy: np.ndarray


def estimate_policy_value(
    actions: np.ndarray,
    pairs: GroupedTransitions,
    behavior: BehaviorPolicy,
    start: np.ndarray,
    discount: float,
    horizon: int | None,
    prior_count: float = 0.0,
) -> ValueEstimate:
    """Evaluate a policy on the empirical model of `pairs`.

    By the delta method, the variance is the sum over pairs of d(s, a)^2 * Var(target) / n(s, a),
    where d is the occupancy, plus the sampling variance of the start distribution.

    Args:
        actions: The action indices [S] or [T, S]. `BEHAVIOR_ACTION` follows `behavior`.
        pairs: The transitions, grouped by state and action.
        behavior: The logged policy.
        start: The start distribution [S].
        discount: The discount, which must be below 1 if there is no horizon.
        horizon: The number of steps, or None.
        prior_count: The number of pseudo-samples of each pair that follow `behavior`. They keep a
            pair that was observed once or never from being absorbing.

    Returns:
        The value over `start`, its standard error and the occupancy.
    """
    num_states = behavior.num_states
    states = np.arange(num_states)

    def select_pairs(stage_actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each state's pair [S], and its weight [S] relative to the behaviour policy."""
        rows = states * behavior.num_actions + np.maximum(stage_actions, 0)
        counts = np.where(stage_actions < 0, 0, pairs.counts[rows])
        return rows, counts / np.maximum(counts + prior_count, 1)

    occupancy = np.zeros(pairs.group_count)
    if horizon is None:
        rows, weights = select_pairs(actions)
        matrix = pairs.matrix[rows] * weights[:, None] + behavior.matrix * (1 - weights)[:, None]
        rewards = weights * pairs.rewards[rows] + (1 - weights) * behavior.rewards
        values = _solve_linear_system(matrix, rewards, discount)
        mean_next_values = values
        state_occupancy = _solve_linear_system(matrix.T, start, discount)
        occupancy[rows] = state_occupancy * weights
        behavior_occupancy = state_occupancy * (1 - weights)
    else:
        stages = np.broadcast_to(actions, (horizon, num_states))
        values = np.zeros(num_states)
        mean_next_values = np.zeros(num_states)
        for rows, weights in map(select_pairs, stages[::-1]):
            q_values = pairs.rewards + discount * (pairs.matrix @ values)
            behavior_values = behavior.rewards + discount * (behavior.matrix @ values)
            mean_next_values += values / horizon
            values = weights * q_values[rows] + (1 - weights) * behavior_values
        behavior_occupancy = np.zeros(num_states)
        distribution = start
        for rows, weights in map(select_pairs, stages):
            pair_mass = np.bincount(rows, distribution * weights, pairs.group_count)
            behavior_mass = distribution * (1 - weights)
            occupancy += pair_mass
            behavior_occupancy += behavior_mass
            distribution = discount * (pair_mass @ pairs.matrix + behavior_mass @ behavior.matrix)
    # Where the behaviour policy replaces a selected action, it has the variance of one sample.
    follows_behavior = np.atleast_2d(actions)[0] < 0
    sample_counts = np.where(follows_behavior, np.maximum(behavior.counts, 1), 1)
    pair_variances = pairs.estimate_variances(discount * mean_next_values)
    state_variances = behavior.estimate_variances(discount * mean_next_values)
    variance = occupancy**2 @ (pair_variances / np.maximum(pairs.counts, 1))
    variance += behavior_occupancy**2 @ (state_variances * (behavior.counts > 0) / sample_counts)
    mean = float(start @ values)
    if episode_count := pairs.statistics.start_counts.sum():
        start_variance = start @ (values - mean) ** 2 + np.ptp(values) ** 2 / 4 / episode_count
        variance += start_variance / max(episode_count - 2, 1)
    return ValueEstimate(mean, math.sqrt(variance), occupancy)


def _solve_linear_system(
    matrix: "scipy.sparse.sparray", right_side: np.ndarray, discount: float
) -> np.ndarray:
    """Solve x = right_side + discount * matrix @ x."""
    import scipy.sparse.linalg

    system = scipy.sparse.eye_array(len(right_side), format="csr") - discount * matrix
    if len(right_side) > _MAX_DIRECT_SOLVE_STATES and (scale := abs(right_side).max()):
        # Iteration fails on long chains with few branches, and those factorise cheaply.
        scaled = right_side / scale
        with np.errstate(all="ignore"):
            solution, _ = scipy.sparse.linalg.gcrotmk(system, scaled, rtol=1e-10, maxiter=25)
        if abs(system @ solution - scaled).max() <= 1e-7:
            return np.asarray(solution * scale)
    return np.asarray(scipy.sparse.linalg.spsolve(system.tocsc(), right_side))
