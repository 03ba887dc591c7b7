"""Confidence intervals for means over episodes or seeds."""

import math

import numpy as np


def compute_mean_interval(samples: np.ndarray) -> tuple[float, tuple[float, float]]:
    """Return the mean and Student's 95% interval, which is NaN for a single sample."""
    from scipy.special import stdtrit

    mean = float(samples.mean())
    count = samples.size
    if count < 2:
        return mean, (math.nan, math.nan)
    deviation = samples.std(ddof=1) if math.isfinite(mean) else 0.0
    margin = float(stdtrit(count - 1, 0.975) * deviation / math.sqrt(count))
    return mean, (mean - margin, mean + margin)


def compute_iqm_interval(strata: list[np.ndarray]) -> tuple[float, tuple[float, float]]:
    """Return the interquartile mean (IQM) of all scores, and its 95% stratified bootstrap interval.

    Each stratum holds one problem's scores, one per seed. The interval is NaN if any has only one.
    """

    def compute_iqm(scores: np.ndarray) -> np.ndarray:
        count = scores.shape[-1]
        return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(-1))

    generator = np.random.default_rng(0)
    pooled = np.concatenate(strata)
    if np.isnan(pooled).any() or min(map(len, strata)) < 2:
        return (math.nan if np.isnan(pooled).any() else float(compute_iqm(pooled))), (
            math.nan,
            math.nan,
        )
    resample_count = max(200, min(2000, 10**6 // len(pooled)))
    resampled = compute_iqm(
        np.hstack([generator.choice(stratum, (resample_count, len(stratum))) for stratum in strata])
    )
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    return float(compute_iqm(pooled)), (float(low), float(high))
