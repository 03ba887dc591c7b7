"""Reward penalties for actions that have few samples in a log."""

import numpy as np

from jaxrl.offline.policy_evaluation import BehaviorPolicy

# Tuned on the built-in problems with benchmarks/logs/trust.py.
_INVERSE_ROOT_WEIGHT = 0.25
_INVERSE_COUNT_WEIGHT = 0.5
# The sample count of an action that was never observed.
_MIN_SAMPLE_COUNT = 0.25
# Transitions end the episode or not, and their advantage is zero, negative or positive.
_CATEGORY_COUNT = 2 * 3


def compute_penalties(behavior: BehaviorPolicy, values: np.ndarray, discount: float) -> np.ndarray:
    """Compute the penalty sigma * (1 / sqrt(n) + 2 / n) / 4 for each state and action.

    n is the sample count, and sigma is the standard deviation of the target
    reward + `discount` * `values`[successor]. A few samples cannot estimate sigma, so it is pooled
    over the transitions of the same category: ending the episode or not, and with a positive,
    negative or zero advantage over the behaviour policy. It vanishes in a deterministic problem.

    Args:
        behavior: The logged policy.
        values: Its values [S].
        discount: The discount of those values.

    Returns:
        The penalties [S * A].
    """
    statistics = behavior.statistics
    pairs = behavior.group_by_pair(statistics)
    targets = pairs.compute_targets(discount * values)
    advantages = targets - values[behavior.groups]
    reward_variances = statistics.squared_deviations / statistics.counts
    overall_variance = np.average(advantages**2 + reward_variances, weights=pairs.probabilities)
    is_neutral = abs(advantages) <= 1e-6 * np.sqrt(overall_variance)
    categories = 3 * statistics.ends_episode + np.where(is_neutral, 0, 1 + (advantages > 0))

    # Each pair with at least two samples has weight 1, and so does the overall variance.
    counts = pairs.counts[statistics.rows]
    weights = pairs.probabilities * (counts > 1)
    squared_errors = pairs.compute_squared_errors(targets) * counts / np.maximum(counts - 1, 1)
    category_sums = np.bincount(categories, weights * squared_errors, _CATEGORY_COUNT)
    category_weights = np.bincount(categories, weights, _CATEGORY_COUNT)
    category_variances = (category_sums + overall_variance) / (category_weights + 1)
    variances = pairs.compute_means(category_variances[categories])
    variances = np.where(pairs.counts > 0, variances, overall_variance)

    # The reward variance, pooled over a state's actions, is a lower bound for each of them.
    reward_errors = pairs.compute_means(pairs.compute_squared_errors(statistics.mean_rewards))
    state_sums = (reward_errors * pairs.counts).reshape(behavior.num_states, -1).sum(1)
    degrees_of_freedom = (pairs.counts.clip(1) - 1).reshape(behavior.num_states, -1).sum(1)
    min_variances = (state_sums / degrees_of_freedom.clip(1)).repeat(behavior.num_actions)

    sigmas = np.sqrt(np.maximum(variances, min_variances))
    sample_counts = np.maximum(pairs.counts, _MIN_SAMPLE_COUNT)
    factors = _INVERSE_ROOT_WEIGHT / np.sqrt(sample_counts) + _INVERSE_COUNT_WEIGHT / sample_counts
    return np.asarray(sigmas * factors)
