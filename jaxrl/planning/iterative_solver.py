"""Runs the iterative methods in compiled chunks, and switches method if convergence is slow."""

import array
import functools
import math
import time

import jax
import numpy as np

from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.backend.tuning import runs_scalar_loops_quickly
from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import storage_jit
from jaxrl.planning import iteration
from jaxrl.planning.bellman import require_finite
from jaxrl.planning.checkpointer import SolverCheckpoint, export_attributes, restore_attributes
from jaxrl.planning.gauss_seidel import StateOrdering, run_gauss_seidel_pass
from jaxrl.planning.iteration import MAX_CHUNK_ITERATIONS, BackupSummary, IterationState
from jaxrl.planning.linear import MAX_FACTORISED_STATES, ChainSolver, is_banded
from jaxrl.planning.tasks import Task

VALUE_ITERATION = "value_iteration"
POLICY_ITERATION = "policy_iteration"
MODIFIED_POLICY_ITERATION = "modified_policy_iteration"
GAUSS_SEIDEL = "gauss_seidel"
METHODS = ("auto", VALUE_ITERATION, POLICY_ITERATION, MODIFIED_POLICY_ITERATION, GAUSS_SEIDEL)

_UPDATE_RULES: dict[str, iteration.UpdateRule] = {
    VALUE_ITERATION: iteration.get_backed_up_values,
    POLICY_ITERATION: iteration.get_backed_up_values,
    MODIFIED_POLICY_ITERATION: iteration.evaluate_policy_partially,
    GAUSS_SEIDEL: run_gauss_seidel_pass,
}
# "auto" reviews a sweep method after this many iterations, and switches to policy iteration if the
# observed contraction predicts that over twice as many remain.
_REVIEW_INTERVALS = {VALUE_ITERATION: 100, MODIFIED_POLICY_ITERATION: 16, GAUSS_SEIDEL: 8}
# It can switch back to sweeps after this many steps of policy iteration.
_POLICY_ITERATION_REVIEW_INTERVAL = 24
# The solver stops after this many policies whose equations are singular in float64.
_MAX_SINGULAR_POLICIES = 50
# A chunk lasts about this long, so that progress is reported and Ctrl-C is handled promptly.
_CHUNK_SECONDS = 0.7
# The throughput that is assumed until a chunk has been timed.
_ASSUMED_BYTES_PER_SECOND = 3e9

# The attribute for each checkpoint key.
_SAVED_ATTRIBUTES = {
    "method": "method",
    "residuals": "residuals",
    "summary": "_packed_summary",
    "_switched_at": "_switch_iteration",
    "_singular": "_singular_count",
}

_run_iterations = storage_jit(iteration.run_iterations, static_argnums=1)


class IterativeSolver:
    """Reduces the Bellman residual of one task, one compiled chunk of iterations at a time.

    Attributes:
        method: The current method.
        is_adaptive: Whether the method may change.
        state: The latest iterate, on the device.
        state_ordering: The order of the Gauss-Seidel updates, once it has been computed.
        residuals: The residual after each iteration.
    """

    def __init__(
        self,
        task: Task,
        discount: float,
        method: str,
        is_adaptive: bool,
        initial_values: np.ndarray | None = None,
        state_ordering: StateOrdering | None = None,
    ) -> None:
        self.task = task
        self.discount = discount
        self.method = method
        self.is_adaptive = is_adaptive
        self.model = task.build_model(discount)
        self.state_ordering = state_ordering
        if initial_values is None:
            initial_values = self._choose_initial_values()
        self.state = iteration.create_iteration_state(self.model, initial_values)
        self.residuals = array.array("d")
        self._switch_iteration = 0
        self._singular_count = 0
        self._packed_summary = np.zeros(iteration.SUMMARY_SIZE)
        self._seconds_per_iteration = task.transitions.sweep_bytes / _ASSUMED_BYTES_PER_SECOND
        self._seconds_per_iteration *= 8 if method == GAUSS_SEIDEL else 1

    @property
    def summary(self) -> BackupSummary:
        """`state.summary` as Python floats, from the copy on the host."""
        return BackupSummary(self._packed_summary.tolist())

    @property
    def is_singular(self) -> bool:
        """Whether episodes are too long for float64 to distinguish them from infinite ones."""
        return self._singular_count > _MAX_SINGULAR_POLICIES

    def run_chunk(
        self, target: float, max_iterations: float = math.inf, method: str | None = None
    ) -> None:
        """Run at least one iteration, and stop early if the residual reaches `target`.

        Args:
            target: The residual to reach.
            max_iterations: The maximum number of iterations in this chunk.
            method: Overrides the solver's method for this chunk.
        """
        start_time = time.perf_counter()
        state = self.state
        method = method or self.method
        if method == POLICY_ITERATION and self.residuals:
            if (values := self._evaluate_greedy_policy(target)) is not None:
                state = state._replace(backed_up=values)
            else:
                self._singular_count += 1
                method = self._choose_sweep_method()
                max_iterations = min(max_iterations, _REVIEW_INTERVALS[method])
        if method == POLICY_ITERATION:
            max_iterations = 1
        elif self.is_adaptive:
            # A chunk ends at each review, so that timing cannot change the result.
            interval = self._get_review_interval(method)
            until_review = -self._iterations_since_switch % interval or interval
            max_iterations = min(max_iterations, until_review)
        if method == GAUSS_SEIDEL and self.state_ordering is None:
            self.state_ordering = self.task.state_ordering
        timed_count = _CHUNK_SECONDS / self._seconds_per_iteration
        chunk_size = max(1, int(min(max_iterations, MAX_CHUNK_ITERATIONS, timed_count)))
        ordering = self.state_ordering if method == GAUSS_SEIDEL else None
        state, padded_residuals = _run_iterations(
            self.model, _UPDATE_RULES[method], state, float(target), chunk_size, ordering
        )
        require_finite(packed_summary := np.asarray(state.packed_summary, float))
        count = int(BackupSummary(packed_summary).backup_count - self.summary.backup_count)
        residuals = np.asarray(padded_residuals)[:count].tolist()
        self.state = state
        self._packed_summary = packed_summary
        self.residuals.extend(residuals)
        if jax.process_count() == 1:  # Processes that share a solve must make the same calls.
            self._seconds_per_iteration = (time.perf_counter() - start_time) / len(residuals)
        if self.is_adaptive and self._should_switch_method(target):
            is_sweeping = self.method != POLICY_ITERATION
            self.method = POLICY_ITERATION if is_sweeping else self._choose_sweep_method()
            self._switch_iteration = len(self.residuals)

    def export_state(self) -> SolverCheckpoint:
        """Return all that `restore_state` needs."""
        flags = np.array([self.state_ordering is not None, self._chain_solver.factorise])
        attributes = export_attributes(self, _SAVED_ATTRIBUTES)
        return self.state.to_checkpoint() | attributes | {"flags": flags}

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        """Continue from the state that `export_state` returned."""
        restore_attributes(self, _SAVED_ATTRIBUTES, checkpoint)
        self.state = IterationState.from_checkpoint(checkpoint)
        has_ordering, self._chain_solver.factorise = checkpoint["flags"].tolist()
        self.state_ordering = self.task.state_ordering if has_ordering else None

    @property
    def _iterations_since_switch(self) -> int:
        return len(self.residuals) - self._switch_iteration

    @functools.cached_property
    def _chain_solver(self) -> ChainSolver:
        return ChainSolver(self.task.transitions, self.discount)

    def _choose_initial_values(self) -> np.ndarray:
        state_count = len(self.task.rewards)
        if self.method != GAUSS_SEIDEL:
            return np.broadcast_to(0.0, state_count)
        # From a lower bound, an increase propagates in one sweep. A decrease would take many.
        lower_bound = self.task.min_best_reward / max(1 - self.discount, 0.01 / state_count)
        return np.broadcast_to(lower_bound, state_count)

    def _choose_sweep_method(self) -> str:
        is_suitable = _is_gauss_seidel_efficient(self.task) and (
            self.state_ordering is None or self.state_ordering.is_local
        )
        return GAUSS_SEIDEL if is_suitable else MODIFIED_POLICY_ITERATION

    def _get_review_interval(self, method: str) -> int:
        if method == POLICY_ITERATION:
            return _POLICY_ITERATION_REVIEW_INTERVAL
        if is_banded(self.task.transitions):
            return 2
        if method == MODIFIED_POLICY_ITERATION and self.state_ordering is not None:
            # The residual need not fall until the goal's value has reached every state.
            return max(_REVIEW_INTERVALS[method], self.state_ordering.depth)
        return _REVIEW_INTERVALS[method]

    def _should_switch_method(self, target: float) -> bool:
        target = max(target, 45 * get_machine_epsilon() * self.summary.max_abs_value)
        if self.residuals[-1] <= target:
            return False
        interval = self._get_review_interval(self.method)
        if self._iterations_since_switch < interval or (
            self.method != POLICY_ITERATION and self._iterations_since_switch % interval
        ):
            return False
        if self.method == GAUSS_SEIDEL and len(self.task.rewards) > MAX_FACTORISED_STATES:
            return False
        latest = self.residuals[-1]
        earlier = self.residuals[-1 - interval // 2]
        return latest >= earlier or latest * (latest / earlier) ** 4 > target

    def _evaluate_greedy_policy(self, target: float) -> np.ndarray | None:
        """Return the greedy policy's values [S], or None if its equations are singular."""
        task = self.task
        values = np.asarray(self.state.values)
        actions = np.asarray(self.state.actions)
        changes = np.asarray(self.state.backed_up) - values
        if self.discount == 1 and (is_improper := self._find_improper_states(actions)).any():
            actions = np.where(is_improper, task.proper_policy, actions)
            changes = task.compute_q_values(1.0, values)[np.arange(len(actions)), actions] - values
        # While the policy is still changing, "auto" evaluates it only approximately.
        is_approximate = self.is_adaptive and len(self.residuals) < 50
        relative_accuracy = min(self.summary.changed_fraction, 0.01) if is_approximate else 0
        accuracy = max(target / 2, max(relative_accuracy, 1e-8) * abs(changes).max())
        try:
            # Solving for a correction keeps rounding errors from accumulating.
            correction = self._chain_solver.solve(actions, changes, accuracy)
        except np.linalg.LinAlgError:
            return None
        return values + correction if abs(correction).max() <= 1e13 * abs(changes).max() else None

    def _find_improper_states(self, actions: np.ndarray) -> np.ndarray:
        """Return the mask [S] of states from which no episode ends under `actions` [S]."""
        assert self.task.exits is not None
        exit_states = np.flatnonzero(self.task.exits[np.arange(len(actions)), actions])
        return ~build_graph(self.task.transitions).find_reaching_states_under(exit_states, actions)


def create_solver(task: Task, discount: float, method: str) -> IterativeSolver:
    """Return a solver that uses `method` or, for "auto", the best one for the task's structure."""
    if method == GAUSS_SEIDEL and isinstance(task.transitions, MatrixFree):
        raise ValueError(
            "method='gauss_seidel' needs a tabulated model, and this one is matrix-free. "
            "Use method='auto' or matrix_free=False."
        )
    if method != "auto":
        return IterativeSolver(task, discount, method, is_adaptive=False)
    ordering = task.state_ordering if _is_gauss_seidel_efficient(task) and len(task.sinks) else None
    if ordering is not None and ordering.is_deep:
        method = GAUSS_SEIDEL
    else:
        method = POLICY_ITERATION if is_banded(task.transitions) else MODIFIED_POLICY_ITERATION
    return IterativeSolver(task, discount, method, is_adaptive=True, state_ordering=ordering)


def _is_gauss_seidel_efficient(task: Task) -> bool:
    """Only a CPU runs a sequential loop over the states quickly."""
    return isinstance(task.transitions, Sparse) and runs_scalar_loops_quickly(
        task.transitions.device
    )
