"""A run's periodic scores, from sampled episodes of its greedy policies."""

import numpy as np

from jaxrl.training.groups import TRAINING_STREAM, Group, create_training_keys

# A score that reaches the target is replaced by the mean of this many new batches of episodes.
_CONFIRMATION_BATCHES = 8


def sample_scores(group: Group, discount: float, max_steps: int) -> np.ndarray:
    """Return the mean discounted returns [G] of the group's policies over at most `max_steps`."""
    scores = _compute_mean_returns(group, range(1), discount, max_steps)
    target = group.schedule.target
    if target is None or not (scores >= target)[group.is_running].any():
        return scores
    batch_indices = range(1, 1 + _CONFIRMATION_BATCHES)
    confirmed_scores = _compute_mean_returns(group, batch_indices, discount, max_steps)
    return np.where(scores >= target, confirmed_scores, scores)


def _compute_mean_returns(
    group: Group, batch_indices: range, discount: float, max_steps: int
) -> np.ndarray:
    assert group.programs.score_policy is not None
    discounts = group.convert_for_device(np.full(len(group.trials), discount, np.float32))
    returns = []
    for batch_index in batch_indices:
        # The episodes depend only on the seed and the update, and not on the other trials.
        stream_offset = group.done * (1 + _CONFIRMATION_BATCHES) + batch_index
        keys = create_training_keys(group.seeds)
        keys[:, 0] = TRAINING_STREAM + 1 + stream_offset % 2**31
        batch_returns = group.programs.score_policy(
            group.job,
            group.device_snapshots,
            group.convert_for_device(keys),
            discounts,
            np.int32(max_steps),
        )
        returns.append(group.convert_for_host(batch_returns))
    return np.asarray(np.mean(returns, axis=0, dtype=np.float64))
