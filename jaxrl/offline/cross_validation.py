"""Two-fold cross-validation of a policy that was computed from a log."""

import math
from collections.abc import Callable

import numpy as np

from jaxrl.models.objective import Objective
from jaxrl.offline.policy_evaluation import (
    BEHAVIOR_ACTION,
    BehaviorPolicy,
    ValueEstimate,
    estimate_policy_value,
)
from jaxrl.offline.transition_statistics import TransitionStatistics
from jaxrl.results.held_out import MIN_SUPPORT_COUNT, HeldOut

_Z_SCORE_95 = 1.96
_RELATIVE_TOLERANCE = 1e-6
# In a held-out half, each action has this many pseudo-samples of the behaviour policy.
_PRIOR_COUNT = 0.1
# In evaluation, these discounts approximate discount 1 and the average reward.
_TOTAL_REWARD_DISCOUNT = 1 - 1e-9
_AVERAGE_REWARD_DISCOUNT = 1 - 1e-6
# A supported policy retains this fraction of its in-sample gain on held-out data.
_MIN_RETAINED_GAIN = 1 / 3
# The fraction of steps whose state and action occur once estimates the probability of a new pair.
_MAX_SINGLETON_FRACTION = 0.2
# A policy that does not beat the behaviour policy may take this fraction of low-count actions.
_MAX_LOW_COUNT_FRACTION = 0.05


def cross_validate(
    behavior: BehaviorPolicy,
    start: np.ndarray,
    objective: Objective,
    actions: np.ndarray,
    fit_policy: Callable[[TransitionStatistics], np.ndarray],
) -> HeldOut:
    """Fit a policy to each half of a log, and evaluate it on the other half.

    Args:
        behavior: The logged policy, with the statistics of the whole log.
        start: The start distribution [S].
        objective: The objective of the evaluation.
        actions: The action indices [S] or [T, S] that `fit_policy` gives for the whole log.
        fit_policy: Computes action indices from transition statistics.

    Returns:
        The held-out and in-sample values, and whether the log supports the policy.
    """
    discount = _AVERAGE_REWARD_DISCOUNT if objective.average else objective.discount
    scale = 1 - discount if objective.average else 1
    if not objective.horizon:
        discount = min(discount, _TOTAL_REWARD_DISCOUNT)
    statistics = behavior.statistics

    def evaluate_policy(
        actions: np.ndarray, statistics: TransitionStatistics, prior_count: float = 0
    ) -> ValueEstimate:
        pairs = behavior.group_by_pair(statistics)
        value = estimate_policy_value(
            actions, pairs, behavior, start, discount, objective.horizon, prior_count
        )
        return value._replace(mean=scale * value.mean, standard_error=scale * value.standard_error)

    baseline = evaluate_policy(np.full(behavior.num_states, BEHAVIOR_ACTION), statistics)
    in_sample = evaluate_policy(actions, statistics)
    pair_counts = behavior.group_by_pair(statistics).counts
    singleton_fraction = (pair_counts == 1).sum() / pair_counts.sum()
    low_count_visits = in_sample.occupancy @ (pair_counts < MIN_SUPPORT_COUNT)
    total_visits = max(in_sample.occupancy.sum(), 1e-300)
    low_count_fraction = float(np.clip(low_count_visits / total_visits, 0, 1))

    mean = math.nan
    standard_error = math.inf
    interval = (-math.inf, math.inf)
    halves = [statistics.select_half(0), statistics.select_half(1)]
    has_rewards = (
        statistics.half_mean_rewards.any()
        or statistics.squared_deviations.any()
        or behavior.terminal_rewards.any()
    )
    if has_rewards and all(len(half.rows) for half in halves):
        first, second = (
            evaluate_policy(fit_policy(training_half), test_half, _PRIOR_COUNT)
            for training_half, test_half in (halves, halves[::-1])
        )
        mean = (first.mean + second.mean) / 2
        standard_error = math.hypot(first.standard_error, second.standard_error) / 2
        # The difference between the halves also reflects correlations within episodes.
        standard_error = max(standard_error, abs(first.mean - second.mean) / 2)
        interval = _compute_interval(mean, standard_error, in_sample)

    is_supported, verdict = _assess_support(
        mean, standard_error, in_sample, baseline, low_count_fraction
    )
    if not has_rewards:
        verdict = "every reward in it is 0"
    if min(singleton_fraction, low_count_fraction) > _MAX_SINGLETON_FRACTION:
        is_supported = False
        verdict = (
            f"{singleton_fraction:.0%} of its steps are the only sample of their state and action"
        )
    return HeldOut(
        mean=mean,
        interval=interval,
        claimed=in_sample.mean,
        behaviour=baseline.mean,
        thin_share=low_count_fraction,
        supported=is_supported,
        verdict=verdict,
        objective=objective,
    )


def _compute_interval(
    mean: float, standard_error: float, in_sample: ValueEstimate
) -> tuple[float, float]:
    """Span the 95% intervals of the held-out estimate and the in-sample estimate."""
    rounding_error = _RELATIVE_TOLERANCE * max(abs(mean), abs(in_sample.mean))
    bounds = [
        centre + sign * (_Z_SCORE_95 * error + rounding_error)
        for centre, error in ((mean, standard_error), (in_sample.mean, in_sample.standard_error))
        for sign in (-1, 1)
    ]
    return min(bounds), max(bounds)


def _assess_support(
    mean: float,
    standard_error: float,
    in_sample: ValueEstimate,
    baseline: ValueEstimate,
    low_count_fraction: float,
) -> tuple[bool, str]:
    """Return whether the held-out `mean` supports the policy, and the reason."""
    if math.isnan(mean):
        return False, "it is too short to split in two"
    held_out_gain = mean - baseline.mean
    in_sample_gain = in_sample.mean - baseline.mean
    tolerance = _RELATIVE_TOLERANCE * abs(mean)
    if held_out_gain > _Z_SCORE_95 * standard_error + tolerance:
        if held_out_gain >= _MIN_RETAINED_GAIN * in_sample_gain:
            return True, "on held-out data, the policy beats the logged behaviour"
        retained_gain = held_out_gain / in_sample_gain
        return False, f"only {retained_gain:.0%} of the claimed gain holds up on held-out data"
    is_gain_negligible = in_sample_gain <= _Z_SCORE_95 * baseline.standard_error + tolerance
    if low_count_fraction < _MAX_LOW_COUNT_FRACTION and is_gain_negligible:
        return True, "the log shows nothing better than the logged behaviour"
    return False, "on held-out data, the policy is not clearly better than the logged behaviour"
