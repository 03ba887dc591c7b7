"""Policy iteration in decimal arithmetic, for models too ill-conditioned for float64.

A few rare transitions in series make hitting times exceed 1 / roundoff, where neither a float64
linear solve nor a float64 residual means anything. Here every objective is a discounted problem
whose discount is multiplied by 1 - `discount_gap`, with a gap far below the reciprocal of any
hitting time. Bounds come from solving again with each reward raised, and then lowered, by its
uncertainty.
"""

import dataclasses
import decimal
import heapq
import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.models.dense import Dense
from jaxrl.models.matrix_free import MatrixFree, compute_expectations
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.planning.tasks import Task
from jaxrl.runtime import distributed

# The discount gap is 10 ** -digits, with this many more digits than a bound on the hitting times.
_GUARD_DIGITS = 50
_MAX_DIGITS = 120
# A solve is not started unless its budget covers this many passes over the stored entries.
_MIN_PASSES = 40
# A bound above this fraction of the values is due to conditioning, which more digits can overcome.
_MIN_REFINED_ERROR = 1e-10
# The multiplications to spend on a bound that has already converged.
_OPTIONAL_OPERATIONS = 50_000

_to_decimal = np.frompyfunc(Decimal, 1, 1)


class Budget(NamedTuple):
    """The maximum number of multiplications, and a `deadline` on the `time.monotonic` clock."""

    operations: int = 10_000_000
    deadline: float = math.inf


class Bracket(NamedTuple):
    """Optimal `values` [S] and `actions` [S], with bounds `low` and `high` [S] on the objective."""

    values: np.ndarray
    actions: np.ndarray
    low: np.ndarray
    high: np.ndarray


class _EliminatedState(NamedTuple):
    """One step of an LU factorisation. `column` and `row` map states to weights."""

    state: int
    pivot: Decimal
    column: dict[int, Decimal]
    row: dict[int, Decimal]


class _BudgetExceededError(Exception):
    pass


class _DecimalModel:
    """A task as object arrays of `Decimal`. Sets the precision of the current decimal context.

    Attributes:
        rewards: [S, A].
        sum_errors: The distance [S, A] from 1 of each stored row's sum, which is divided out.
        threshold: The minimum improvement that changes an action. All rounding is far below it.
    """

    def __init__(self, task: Task, discount: float, budget: Budget) -> None:
        self.task = task
        self.budget = budget
        self.shape = task.rewards.shape
        self.legal = task.rewards > -np.inf
        self.operation_count = 0
        matrix = task.transitions.to_scipy()
        matrix.sum_duplicates()
        self.indptr = matrix.indptr
        self.successors = matrix.indices
        self.rows = np.repeat(np.arange(task.rewards.size), np.diff(matrix.indptr))
        min_probabilities = np.ones(self.shape[0])
        np.minimum.at(min_probabilities, self.rows // self.shape[1], matrix.data)
        digits = min(_GUARD_DIGITS - int(np.log10(min_probabilities).sum()), _MAX_DIGITS)
        # Values and condition numbers reach 1 / gap, and the error must stay below the gap.
        decimal.getcontext().prec = 3 * digits + 30
        self.discount_gap = Decimal(10) ** -digits
        self.discount = Decimal(discount) * (1 - self.discount_gap)
        self.rewards = _to_decimal(np.where(self.legal, task.rewards, 0))
        self.threshold = self.discount_gap * abs(self.rewards).max()
        self.weights = _to_decimal(matrix.data)
        sums = self.compute_expectation(np.ones(self.shape[0], object))
        exits = False if task.exits is None else task.exits
        self.weights /= np.where(exits, np.maximum(sums, 1), sums).ravel()[self.rows]
        self.sum_errors = np.where(exits, sums * Decimal(task.transitions.sum_error), abs(sums - 1))
        self._factorised_actions = b""
        self._factors: list[_EliminatedState] = []

    def _count_operations(self, operation_count: int) -> None:
        self.operation_count += operation_count
        if self.operation_count > self.budget.operations:
            raise _BudgetExceededError

    def bound_reward_errors(self) -> np.ndarray:
        """Return reward perturbations [S, A] that dominate the weights' rounding errors.

        A visit count or stationary probability is a ratio of sums of products of at most S
        weights (the Markov chain tree theorem), so its relative error is independent of its size.
        """
        error = 5 * (self.shape[0] + 1) * (self.task.mixing_error + 2.0**-53)
        return np.asarray(Decimal(error) * abs(self.rewards))

    def compute_expectation(self, values: np.ndarray) -> np.ndarray:
        """Return the undiscounted expectations [S, A] of `values` [S]."""
        self._count_operations(len(self.rows))
        sums = np.full(self.legal.size, Decimal(0))
        np.add.at(sums, self.rows, self.weights * values[self.successors])
        return sums.reshape(self.shape)

    def optimise_policy(
        self, rewards: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the optimal values [S] and actions [S] for `rewards`, starting from `actions`."""
        while True:
            if distributed.is_past_deadline(self.budget.deadline):
                raise _BudgetExceededError
            values = self.evaluate_policy(actions, _select_actions(rewards, actions))
            q = np.where(
                self.legal,
                rewards + self.discount * self.compute_expectation(values),
                Decimal("-inf"),
            )
            is_improved = q.max(1) > _select_actions(q, actions) + self.threshold
            if not is_improved.any():
                return values, actions
            actions = np.where(is_improved, q.argmax(1), actions).astype(np.int32)

    def evaluate_policy(self, actions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Solve x = `rewards` + discount * P x for x [S], under `actions` [S]."""
        if self._factorised_actions != actions.tobytes():
            self._factors = self._factorise_chain(actions)
            self._factorised_actions = actions.tobytes()
        x = rewards.tolist()
        for state, pivot, column, _ in self._factors:
            x[state] /= pivot
            for source, weight in column.items():
                x[source] += weight * x[state]
        for state, _, _, row in reversed(self._factors):
            x[state] += sum(weight * x[successor] for successor, weight in row.items())
        return np.array(x, object)

    def _factorise_chain(self, actions: np.ndarray) -> list[_EliminatedState]:
        """Return the sparse LU factorisation of I - discount * P, in Markowitz order."""
        rows = []
        sources: list[set[int]] = [set() for _ in actions]
        for state, index in enumerate(np.arange(len(actions)) * self.shape[1] + actions):
            entries = slice(*self.indptr[index : index + 2])
            weights = self.discount * self.weights[entries]
            rows.append(dict(zip(self.successors[entries].tolist(), weights, strict=True)))
            for successor in rows[state]:
                sources[successor].add(state)
        queue = [(0, state) for state in range(len(actions))]
        factors = []
        while queue:
            queued_cost, state = heapq.heappop(queue)
            row = rows[state]
            if (cost := len(row) * len(sources[state])) > queued_cost:
                heapq.heappush(queue, (cost, state))
                continue
            self._count_operations(cost + len(row) + 1)
            pivot = Decimal(1) - row.pop(state, 0)
            column = {source: rows[source].pop(state) for source in sources[state] - {state}}
            for successor in row:
                row[successor] /= pivot
                sources[successor].discard(state)
                sources[successor].update(column)
                for source, weight in column.items():
                    fill = weight * row[successor]
                    rows[source][successor] = rows[source].get(successor, 0) + fill
            factors.append(_EliminatedState(state, pivot, column, row))
        return factors


def choose_budget(
    options: SolverOptions, error_bound: float, scale: float, stopped_by: StopReason | None
) -> Budget | None:
    """Return the budget for solving again in decimal arithmetic, or None if that would not help.

    Args:
        options: The options of the float64 solve.
        error_bound: The bound that it reached.
        scale: The magnitude of its values.
        stopped_by: Its stop reason, or None if it converged.
    """
    is_tight = error_bound <= max(options.tolerance, _MIN_REFINED_ERROR * scale)
    if is_tight or stopped_by not in (None, StopReason.ROUNDING) or get_machine_epsilon() > 1e-10:
        return None
    return Budget(deadline=options.deadline) if stopped_by else Budget(_OPTIONAL_OPERATIONS)


def bracket_values(
    task: Task, discount: float, actions: np.ndarray, budget: Budget, is_normalised: bool = False
) -> Bracket | None:
    """Bound V* from both sides.

    Args:
        task: The task, which at discount 1 must have been reduced.
        discount: From 0 to 1.
        actions: The initial policy, shape [S].
        budget: The maximum work.
        is_normalised: Whether the bounds need hold only for the stored rows divided by their sums,
            which avoids the error that a row's sum causes at every step. Otherwise they also hold
            for the rows as stored.

    Returns:
        The bracket, or None if `budget` is too small or the values overflow.
    """

    def compute_bracket(model: _DecimalModel) -> Bracket:
        values, best_actions = model.optimise_policy(model.rewards, actions)
        value_bound = abs(values).max() * Decimal("1.25")
        value_bound += model.discount_gap.sqrt() * abs(model.rewards).max()
        slack = model.discount_gap * value_bound + 2 * model.threshold + Decimal(task.reward_error)
        if is_normalised:
            slack = slack + model.bound_reward_errors()
        else:
            slack = slack + (model.sum_errors + 2 * Decimal(model.task.mixing_error)) * value_bound
        low = model.evaluate_policy(
            best_actions, _select_actions(model.rewards - slack, best_actions)
        )
        high, _ = model.optimise_policy(model.rewards + slack, best_actions)
        if max(abs(low).max(), abs(high).max()) > value_bound:  # This invalidates `slack`.
            return Bracket(values, best_actions, values - Decimal("inf"), values + Decimal("inf"))
        return Bracket(values, best_actions, low, high)

    return _compute_in_decimal(compute_bracket, task, discount, budget)


def bracket_gains(task: Task, actions: np.ndarray, budget: Budget) -> Bracket | None:
    """Bound the optimal gains, starting from the policy `actions` [S].

    Returns:
        The bias as `values` and bounds on Th - h as `low` and `high`, or None if `budget` is too
        small. A closed set's optimal gain, and the gain of the returned actions, lie between its
        minimum of `low` and its maximum of `high`.
    """

    def compute_bracket(model: _DecimalModel) -> Bracket:
        values, best_actions = model.optimise_policy(model.rewards, actions)
        bias = values - model.evaluate_policy(best_actions, model.discount_gap * values)
        slack = model.bound_reward_errors() + Decimal(task.reward_error)
        lower = model.evaluate_policy(
            best_actions, _select_actions(model.rewards - slack, best_actions)
        )
        low = (
            _select_actions(model.rewards - slack + model.compute_expectation(lower), best_actions)
            - lower
        )
        upper, _ = model.optimise_policy(model.rewards + slack, best_actions)
        q = np.where(
            model.legal, model.rewards + slack + model.compute_expectation(upper), Decimal("-inf")
        )
        return Bracket(
            bias, best_actions, low - model.threshold, q.max(1) - upper + model.threshold
        )

    return _compute_in_decimal(compute_bracket, task, 1.0, budget)


def _select_actions(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return table[np.arange(len(actions)), actions]


def _compute_in_decimal(
    compute_bracket: Callable[[_DecimalModel], Bracket], task: Task, discount: float, budget: Budget
) -> Bracket | None:
    """Compute the bracket in a separate decimal context, and round it outwards to float64."""
    storage = task.transitions
    is_matrix_free = isinstance(storage, MatrixFree)
    entry_count = task.rewards.size * storage.num_states if is_matrix_free else storage.nbytes // 8
    if _MIN_PASSES * entry_count > budget.operations:
        return None
    if is_matrix_free:
        columns = [
            compute_expectations(storage.on_device, indicator)
            for indicator in np.eye(storage.num_states)
        ]
        dense = Dense(weights=np.stack(columns, -1))
        error = task.mixing_error + storage.sum_error
        task = dataclasses.replace(task, transitions=dense, mixing_error=error)
    try:
        with decimal.localcontext(decimal.Context(traps=[decimal.InvalidOperation])):
            values, actions, low, high = compute_bracket(_DecimalModel(task, discount, budget))
    except _BudgetExceededError:
        return None
    if not np.isfinite(values := values.astype(float)).all():
        return None
    low = np.nextafter(low.astype(float), -np.inf)
    return Bracket(values, actions, low, np.nextafter(high.astype(float), np.inf))
