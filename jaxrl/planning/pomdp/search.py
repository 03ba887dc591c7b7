"""Point-based search: a batch of trajectories descends from the start, and backs up in reverse.

There are two kinds of round. An upper round follows the upper bound to where the gap is widest and
tightens both bounds, as in HSVI (Smith and Simmons, 2004). A lower round skips the costly upper
bound, and improves the lower bound at the beliefs that a good policy visits.
"""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.formats.archive import select_by_prefix
from jaxrl.planning.checkpointer import SolverCheckpoint, export_attributes, restore_attributes
from jaxrl.planning.pomdp.bounds import LowerBound, UpperBound
from jaxrl.planning.pomdp.dynamics import Dynamics, SuccessorBeliefs
from jaxrl.planning.pomdp.informed import DelayedBound
from jaxrl.planning.pomdp.tables import GrowableTable, find_distinct_beliefs

# Each bound's tables are pruned to this size.
MAX_BYTES = 2**28
# The number and depth of the trajectories grow with each round, up to these limits.
_MAX_TRAJECTORIES = 64
_MAX_DEPTH = 300
_MAX_SUCCESSOR_ENTRIES = 2**25
# A trajectory aims to close at least this fraction of the gap.
_MIN_GAP_REDUCTION = 0.5
# In a lower round, each trajectory acts greedily on a mixture of the bounds with one of these
# weights on the upper bound, and takes a random action with this probability.
_UPPER_BOUND_WEIGHTS = (0, 0.25, 0.5, 1)
_EXPLORATION_RATE = 0.1
# The ratio of work in lower rounds to upper rounds, while the lower bound rises and once it stalls.
_RISING_WORK_RATIO = 2.0
_STALLED_WORK_RATIO = 0.15
_MAX_DELAYED_SWEEPS = 10
# Costs in products of a belief with a vector. Work is counted, not timed, for reproducibility.
_BACKUP_WORK = 200_000
_SUCCESSOR_WORK = 500
_POINT_WORK = 6

# The attribute for each checkpoint key. The search and each bound save those that they have.
_SAVED_ATTRIBUTES = {
    "rounds": "round_count",
    "upper": "upper",
    "_counts": "_round_counts_by_kind",
    "_owed": "_upper_work_deficit",
    "round": "round_number",
    "pruned_size": "pruned_size",
    "corners": "corner_values",
    "_q": "_q",
    "_table": "_weighted_q",
    "change": "max_change",
}
# The checkpoint key for each of the tables' arrays, where it differs from the name.
_SAVED_TABLE_KEYS = {"last_used": "used", "successors": "sequels", "support_sizes": "sizes"}


class AlphaVectors(NamedTuple):
    """One stage's `vectors` [K, S], and the index [K] of each one's first action."""

    vectors: np.ndarray
    actions: np.ndarray


class _Backup(NamedTuple):
    """The `successors` of B beliefs, their bounds' `gaps` [N], and bounds on Q [B, A]."""

    successors: SuccessorBeliefs
    gaps: np.ndarray
    lower_q: np.ndarray
    upper_q: np.ndarray


class PointBasedSolver:
    """Tightens each stage's bounds, starting from `blind_q` and `informed_q` [stages, S, A].

    Attributes:
        lower: The lower bound at the start belief, as of `update_start_bounds`.
        upper: The upper bound there.
        alpha_vectors: Each stage's vectors at the same time.
    """

    def __init__(
        self, dynamics: Dynamics, blind_q: np.ndarray, informed_q: np.ndarray, tolerance: float
    ) -> None:
        self.dynamics = dynamics
        self.tolerance = tolerance
        self.horizon = len(blind_q) - 1 or None
        effective_horizon = self.horizon or 1 / (1 - dynamics.discount)
        is_coarse = tolerance > 1e-6 * effective_horizon * abs(informed_q).max()
        dtype = np.float32 if is_coarse else np.float64
        self.delayed = None if self.horizon else DelayedBound(dynamics, informed_q[0])
        self.lower_bounds = [
            LowerBound(q, dynamics.start, dynamics.num_observations, dtype) for q in blind_q
        ]
        self.upper_bounds = [UpperBound(q, self.delayed, dtype) for q in informed_q]
        self.upper = math.inf
        self.round_count = 0
        self._min_improvement = tolerance / effective_horizon / 20
        self._is_upper_round = False
        self._round_counts_by_kind = [0, 0]
        self._upper_work_deficit = 0.0
        self.update_start_bounds()

    def update_start_bounds(self) -> None:
        """Recompute `lower`, `upper` and `alpha_vectors`."""
        start = self.dynamics.start
        self.alpha_vectors = [
            AlphaVectors(bound.table["vectors"], bound.table["actions"])
            for bound in self.lower_bounds
        ]
        self.lower = float((self.alpha_vectors[0].vectors @ start).max())
        self.upper = min(self.upper, float(self.upper_bounds[0].compute_values(start[None])[0]))

    def export_state(self) -> SolverCheckpoint:
        """Return all that `restore_state` needs. It is valid only between rounds."""
        checkpoint: SolverCheckpoint = {}
        for prefix, component in self._list_components():
            arrays = export_attributes(component, _SAVED_ATTRIBUTES)
            if isinstance(component, LowerBound | UpperBound):
                for name, rows in component.table.get_rows().items():
                    arrays[_SAVED_TABLE_KEYS.get(name, name)] = rows
            checkpoint |= {prefix + key: array for key, array in arrays.items()}
        return checkpoint

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        """Continue from the state that `export_state` returned."""
        for prefix, component in self._list_components():
            arrays = select_by_prefix(prefix, checkpoint)
            restore_attributes(component, _SAVED_ATTRIBUTES, arrays)
            if isinstance(component, LowerBound | UpperBound):
                names = component.table.get_rows()
                rows = {name: arrays[_SAVED_TABLE_KEYS.get(name, name)] for name in names}
                component.table = GrowableTable(**rows)
        self.update_start_bounds()

    def run_round(self, deadline: float) -> Iterator[None]:
        """Run one round, yielding at each point at which it can safely be abandoned."""
        previous_lower = self.lower
        self._work = 0
        self._is_upper_round = bool(self._upper_work_deficit > 0)
        self._round_counts_by_kind[int(self._is_upper_round)] += 1
        self.round_count += 1
        self._rng = np.random.default_rng(self.round_count)
        if self._is_upper_round:
            yield from self._sweep_delayed_bound()
        beliefs_by_depth = yield from self._sample_trajectories(deadline)
        if self._is_upper_round and not self.horizon:
            self._apply_backup(self._sample_corners(beliefs_by_depth), 0)
        for depth, beliefs in reversed(list(enumerate(beliefs_by_depth))):
            self._apply_backup(beliefs, depth)
            yield
        yield from self._prune_bounds(deadline)
        self.update_start_bounds()
        improvement = self.lower - previous_lower
        gap = self.upper - self.lower
        if self._is_upper_round:
            self._upper_work_deficit -= self._work
        elif not improvement > gap / 50:  # A round with a large improvement is not counted.
            work_ratio = _RISING_WORK_RATIO if improvement > gap / 1000 else _STALLED_WORK_RATIO
            self._upper_work_deficit += 1 / work_ratio * self._work

    @property
    def _same_kind_round_count(self) -> int:
        return self._round_counts_by_kind[int(self._is_upper_round)]

    @property
    def _trajectory_count(self) -> int:
        memory_limit = max(1, _MAX_SUCCESSOR_ENTRIES // self.dynamics.emissions.size)
        return min(6 + 2 * self._same_kind_round_count, _MAX_TRAJECTORIES, memory_limit)

    def _list_components(self) -> list[tuple[str, object]]:
        """Return each object that a checkpoint holds, with the prefix of its keys."""
        kinds: list[Sequence[object]] = [
            [self],
            [self.delayed],
            self.lower_bounds,
            self.upper_bounds,
        ]
        return [
            (f"{kind}.{stage}.", component)
            for kind, components in enumerate(kinds)
            for stage, component in enumerate(components)
            if component is not None
        ]

    def _prune_bounds(self, deadline: float) -> Iterator[None]:
        max_bytes = MAX_BYTES / len(self.lower_bounds)
        bounds: list[LowerBound | UpperBound] = [*self.lower_bounds, *self.upper_bounds]
        for bound in bounds:
            bound.round_number = self.round_count
            # With a horizon, successors are in another table, so only memory justifies pruning.
            if self.horizon and isinstance(bound, LowerBound) and bound.table.nbytes < max_bytes:
                continue
            if bound.table.size > 1.3 * bound.pruned_size and time.monotonic() < deadline:
                bound.prune_table(self.dynamics.start, max_bytes)
                bound.pruned_size = bound.table.size
                yield

    def _sweep_delayed_bound(self) -> Iterator[None]:
        min_change = (self.upper - self.lower) * (1 - self.dynamics.discount) / 100
        for _ in range(_MAX_DELAYED_SWEEPS):
            if self.delayed and self.delayed.max_change > max(self._min_improvement, min_change):
                self.delayed.run_sweep()
                yield

    def _sample_corners(self, beliefs_by_depth: list[np.ndarray]) -> np.ndarray:
        """Sample one-hot beliefs by visited mass. Lowering one lowers the whole sawtooth."""
        mass = np.concatenate(beliefs_by_depth).sum(0)
        order = (mass / self._rng.exponential(size=len(mass))).argsort()
        return (order[-self._trajectory_count :, None] == np.arange(len(mass))).astype(float)

    def _sample_trajectories(self, deadline: float) -> Generator[None, None, list[np.ndarray]]:
        """Return the distinct beliefs [B, S] that the trajectories visit at each depth."""
        dynamics = self.dynamics
        rng = self._rng
        count = self._trajectory_count
        beliefs = dynamics.start[None]
        # For each active trajectory: its row of `beliefs`, its weight on the upper bound, and the
        # gap below which it ends.
        rows = np.zeros(count, int)
        if self._is_upper_round:
            upper_weights = np.ones(count)
        else:
            upper_weights = rng.choice(_UPPER_BOUND_WEIGHTS, count)
        target_gaps = (self.upper - self.lower) * (1 - _MIN_GAP_REDUCTION) * rng.random(count)
        target_gaps = target_gaps.clip(0.9 * self.tolerance)
        # Half of the remaining time is reserved for the backups in reverse.
        descent_deadline = (time.monotonic() + deadline) / 2
        round_count = self._same_kind_round_count
        max_depth = min(_MAX_DEPTH, max(20 + 2 * round_count, 10 * (round_count - 5)))
        beliefs_by_depth = []
        for depth in range(self.horizon or max_depth):
            beliefs_by_depth.append(beliefs)
            successors, gaps, lower_q, upper_q = self._apply_backup(beliefs, depth)
            yield
            actions = (lower_q[rows] + upper_weights[:, None] * (upper_q - lower_q)[rows]).argmax(1)
            is_exploring = rng.random(len(rows)) < _EXPLORATION_RATE * (not self._is_upper_round)
            actions[is_exploring] = rng.integers(dynamics.num_actions, size=is_exploring.sum())
            successor_rows = np.full((*lower_q.shape, dynamics.num_observations), -1)
            successor_rows.flat[successors.indices] = np.arange(len(gaps))
            candidates = successor_rows[rows, actions]
            target_gaps = target_gaps / max(dynamics.discount, 1e-3)
            excess_gaps = (gaps[candidates] - target_gaps[:, None]).clip(0) * (candidates >= 0)
            weights = successors.probabilities[candidates] * excess_gaps
            observations = (weights / rng.exponential(size=weights.shape)).argmax(1)
            is_active = weights.any(1)
            if not is_active.any() or time.monotonic() > descent_deadline:
                break
            next_beliefs = successors.beliefs[candidates[is_active, observations[is_active]]]
            distinct_rows, rows = find_distinct_beliefs(next_beliefs)
            beliefs = next_beliefs[distinct_rows]
            upper_weights = upper_weights[is_active]
            target_gaps = target_gaps[is_active]
        return beliefs_by_depth

    def _apply_backup(self, beliefs: np.ndarray, depth: int) -> _Backup:
        """Tighten the bounds at `beliefs` [B, S]: the upper one only in an upper round."""
        dynamics = self.dynamics
        stage = depth if self.horizon else 0
        next_stage = depth + 1 if self.horizon else 0
        next_lower = self.lower_bounds[next_stage]
        next_upper = self.upper_bounds[next_stage]
        successors = dynamics.compute_successors(beliefs)
        bound_count = 1 + self._is_upper_round
        point_work = self._is_upper_round * _POINT_WORK * next_upper.table.size
        successor_work = next_lower.table.size + point_work + _SUCCESSOR_WORK * bound_count
        self._work += _BACKUP_WORK * bound_count + len(successors.indices) * successor_work

        lower_values, successor_vectors = next_lower.compute_values(successors.beliefs)
        if self._is_upper_round:
            upper_values = next_upper.compute_values(successors.beliefs)
        else:
            upper_values = next_upper.compute_informed_values(successors.beliefs)
        lower_q = dynamics.compute_q_values(beliefs, successors, lower_values)
        upper_q = dynamics.compute_q_values(beliefs, successors, upper_values)

        current_values, current_vectors = self.lower_bounds[stage].compute_values(beliefs)
        is_improved = lower_q.max(1) > current_values + self._min_improvement
        if is_improved.any():
            is_stationary = not self.horizon
            # After an observation that cannot follow a belief, any vector is valid.
            outcome_count = dynamics.num_actions * dynamics.num_observations
            plans = np.repeat(current_vectors * is_stationary, outcome_count)
            plans[successors.indices] = successor_vectors
            plans = plans.reshape(*lower_q.shape, -1)
            actions = lower_q.argmax(1)
            next_vectors = next_lower.table["vectors"]
            for action in np.unique(actions[is_improved]):
                rows = is_improved & (actions == action)
                vectors = dynamics.compute_alpha_vectors(action, plans[rows, action], next_vectors)
                self.lower_bounds[stage].add_vectors(
                    vectors, action, beliefs[rows], plans[rows, action] * is_stationary
                )
        if self._is_upper_round:
            upper_bound = self.upper_bounds[stage]
            backed_up = upper_q.max(1)
            is_improved = backed_up < upper_bound.compute_values(beliefs) - self._min_improvement
            upper_bound.add_points(beliefs[is_improved], backed_up[is_improved])
        return _Backup(successors, upper_values - lower_values, lower_q, upper_q)
