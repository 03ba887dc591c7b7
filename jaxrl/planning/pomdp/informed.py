"""Bounds that need no search: blind policies, and relaxations that reveal the state."""

import time
from collections.abc import Callable

import numpy as np

from jaxrl.planning.pomdp.dynamics import Dynamics, choose_matrix_format
from jaxrl.planning.pomdp.tables import find_distinct_beliefs, group_by_support
from jaxrl.runtime.validation import require_memory

# The delayed bound is never swept if one sweep would compute more entries than this.
_MAX_SWEEP_ENTRIES = 2**25


class BoundInterrupt(KeyboardInterrupt):
    """An interrupt of `compute_q_bound`, with the `bound` that it had reached."""

    def __init__(self, bound: np.ndarray) -> None:
        super().__init__()
        self.bound = bound


def compute_q_bound(
    apply_backup: Callable[[np.ndarray], np.ndarray],
    dynamics: Dynamics,
    horizon: int | None,
    is_upper: bool,
    accuracy: float,
    deadline: float,
    report_progress: Callable[[], None],
) -> np.ndarray:
    """Iterate a backup operator, with a result that is a valid bound whenever it stops.

    Args:
        apply_backup: Maps Q [S, A] to its backup.
        dynamics: The POMDP.
        horizon: The number of steps T, or None for the fixed point.
        is_upper: Whether any error must be upwards. Otherwise it is downwards.
        accuracy: The distance from the fixed point at which to stop.
        deadline: The value of `time.monotonic` at which to stop applying backups.
        report_progress: Called after each iteration towards the fixed point.

    Returns:
        The bound on Q, shape [1, S, A], or [T + 1, S, A] with a horizon.

    Raises:
        BoundInterrupt: If the iteration towards the fixed point is interrupted.
    """
    q = np.zeros(dynamics.rewards.shape)
    discount = dynamics.discount
    if horizon is not None:
        require_memory(horizon * (64 * q.size + 8000), f"Bounds for {horizon:,} steps")
        extreme_rewards = _broadcast_extremes(dynamics.rewards, is_upper)
        stages = [q]
        for _ in range(horizon):
            if time.monotonic() > deadline:
                q = extreme_rewards + discount * _broadcast_extremes(q, is_upper)
            else:
                q = apply_backup(q)
            stages.append(q)
        return np.array(stages[::-1])
    amplification = discount / (1 - discount)
    bound = None
    try:
        while True:
            backed_up = apply_backup(q)
            change = backed_up - q
            q = backed_up
            bound = q + amplification * _broadcast_extremes(change, is_upper)
            span = np.ptp(change) if is_upper else np.ptp(change, axis=0).max()
            is_converged = span <= max(accuracy / max(amplification, 1e-9), 1e-14 * abs(q).max())
            if is_converged or time.monotonic() > deadline:
                return np.asarray(bound)[None]
            report_progress()
    except KeyboardInterrupt as interrupt:
        raise (interrupt if bound is None else BoundInterrupt(bound[None])) from None


def _broadcast_extremes(q: np.ndarray, is_upper: bool) -> np.ndarray:
    """Return the maximum or, as a blind policy never changes its action, each action's minimum."""
    return np.broadcast_to(q.max() if is_upper else q.min(0), q.shape)


class DelayedBound:
    """The upper bound that results if each state is observed two steps late.

    It stores Q for each belief that is one step from a known state. Every sweep lowers Q, which is
    an upper bound throughout.

    Attributes:
        max_change: The largest decrease of Q in the last sweep.
    """

    def __init__(self, dynamics: Dynamics, q: np.ndarray) -> None:
        import scipy.sparse

        self.dynamics = dynamics
        probabilities = dynamics.joint.sum(1)
        self._rows = np.flatnonzero(probabilities > 1e-200)
        self._probabilities = probabilities[self._rows, None]
        normaliser = scipy.sparse.diags_array(1 / self._probabilities[:, 0])
        beliefs = normaliser @ dynamics.joint[self._rows]
        distinct_rows, self._belief_indices = find_distinct_beliefs(beliefs, digits=15)
        self._beliefs = choose_matrix_format(beliefs[distinct_rows])
        self._q = self._beliefs @ q
        self._weighted_q = self._compute_weighted_q()
        is_affordable = len(distinct_rows) * self._weighted_q.shape[1] <= _MAX_SWEEP_ENTRIES
        self.max_change = np.inf if is_affordable else 0

    def run_sweep(self) -> None:
        """Back up Q at all stored beliefs."""
        backed_up = self._apply_backup(
            self._beliefs @ self.dynamics.rewards, self._beliefs @ self._weighted_q
        )
        self.max_change = (self._q - backed_up).max()
        self._q = np.minimum(self._q, backed_up)
        self._weighted_q = self._compute_weighted_q()

    def compute_values(self, beliefs: np.ndarray) -> np.ndarray:
        """Return the upper bounds [N] at `beliefs` [N, S]."""
        values = np.empty(len(beliefs))
        for rows, states, entries in group_by_support(beliefs):
            rewards = entries @ self.dynamics.rewards[states]
            values[rows] = self._apply_backup(rewards, entries @ self._weighted_q[states]).max(1)
        return values

    def _compute_weighted_q(self) -> np.ndarray:
        """Return P(o | s, a) Q(b, a') for the belief b that follows, shape [S, A' * A * O]."""
        table = np.zeros((self.dynamics.joint.shape[0], self.dynamics.num_actions))
        table[self._rows] = self._probabilities * self._q[self._belief_indices]
        table = table.reshape(self.dynamics.num_states, -1, table.shape[1]).swapaxes(1, 2)
        return table.reshape(len(table), -1)

    def _apply_backup(self, rewards: np.ndarray, weighted_q: np.ndarray) -> np.ndarray:
        maxima = weighted_q.reshape(*rewards.shape, -1).max(1)
        maxima = maxima.reshape(-1, self.dynamics.num_observations)
        expected = (maxima @ np.ones(maxima.shape[1])).reshape(rewards.shape)
        return np.asarray(rewards + self.dynamics.discount * expected)
