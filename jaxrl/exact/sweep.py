"""Solving every setting of a sweep: vectorised if they share a program, otherwise sequentially."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.states import States
from jaxrl.core.struct import replace_unchecked
from jaxrl.core.sweep import Sweep, apply_env_changes, describe_setting
from jaxrl.exact.dispatch import SolveRequest, solve_objective
from jaxrl.models.cache import read_definition, require_definition, use_float64
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective, resolve_objective
from jaxrl.models.tabulation import count_outcomes_per_state
from jaxrl.planning.batches import solve_vectorized
from jaxrl.results.batch_solution import BatchSolution
from jaxrl.results.solution import Solution
from jaxrl.runtime.array_types import ArrayLike
from jaxrl.runtime.validation import require_known, require_memory

_OBJECTIVE_PARAMETERS = ("discount", "horizon")
# A vectorised program amortises its compilation over this many settings, if each model is small.
_MIN_VECTORIZED_SETTINGS = 32
_MAX_VECTORIZED_OUTCOMES = 2**16
# Settings can reach different states, so the program is tried with this many settings' states.
_MAX_VECTORIZED_ATTEMPTS = 3


class _Setting(NamedTuple):
    env: Env
    objective: Objective


class _PartialResult(NamedTuple):
    """The results [N, ...] of the settings at the flat `indices` [N], which share their states."""

    indices: np.ndarray
    states: States
    action_space: FiniteSpace
    values: np.ndarray
    actions: np.ndarray
    start_value: ArrayLike
    error_bound: ArrayLike
    stopped_by: str | None = None


def solve_sweep(
    problem: Env,
    swept_values: Mapping[str, Any],
    objective_arguments: dict[str, Any],
    request: SolveRequest,
) -> BatchSolution:
    """Solve every combination of the swept values. Requires a float64 scope.

    Args:
        problem: An `MDP` or `FiniteEnv`.
        swept_values: The `sweep` argument of `solve`: a sequence of values for each name.
        objective_arguments: The `discount`, `horizon` and `average` arguments of `solve`.
        request: The method and the solver options.

    Returns:
        The results. Settings that were not started before the time limit have NaN values.

    Raises:
        ValueError: A swept name or value is invalid. The message names the setting.
    """
    sweep = _parse_sweep(problem, swept_values, objective_arguments)
    definition = read_definition(problem)

    def build_setting(index: int) -> _Setting:
        changes = sweep.get_setting(index)
        overrides: dict[str, Any] = {
            name: changes.pop(name) for name in _OBJECTIVE_PARAMETERS if name in changes
        }
        with _add_setting_to_errors(sweep, index):
            env = apply_env_changes(problem, changes)
            return _Setting(env, resolve_objective(env, **objective_arguments | overrides))

    def solve_setting(index: int, request: SolveRequest) -> Solution:
        setting = build_setting(index)
        with _add_setting_to_errors(sweep, index), use_float64():
            return solve_objective(setting.env, setting.objective, request)

    def solve_on_demand(index: int) -> Solution:
        with use_float64():
            require_definition(problem, definition, "this sweep")
        options = request.options._replace(deadline=math.inf, report=lambda *_: None)
        return solve_setting(index, request._replace(options=options))

    # A problem validates the ranges of its parameters, so validating the corners is sufficient.
    corners = {index: build_setting(index) for index in _list_corner_indices(sweep)}
    columns = _build_parameter_columns(sweep, corners) if request.allows_batching else None
    remaining_attempts = _MAX_VECTORIZED_ATTEMPTS
    pending = np.arange(math.prod(sweep.shape))
    results: list[_PartialResult] = []
    while len(pending) and (not results or time.monotonic() < request.options.deadline):
        index = pending[0]
        pending = pending[1:]
        try:
            solution = solve_setting(index, request)
        except TimeoutError:
            if not results:
                raise
            break
        if solution.stopped_by == "interrupt":
            raise KeyboardInterrupt
        require_memory(24 * len(pending) * len(solution.states), f"{len(pending):,} more solutions")
        results.append(_convert_solution(index, solution))
        if columns and remaining_attempts and len(pending) >= _MIN_VECTORIZED_SETTINGS:
            remaining_attempts -= 1
            if result := _try_vectorized(solution, pending, columns, request.options.tolerance):
                results.append(result)
                pending = np.setdiff1d(pending, result.indices, assume_unique=True)
    objectives = {str(setting.objective) for setting in corners.values()}
    objective = objectives.pop() if len(objectives) == 1 else "each with its own objective"
    return _merge_results(results, sweep, objective, solve_on_demand)


@contextlib.contextmanager
def _add_setting_to_errors(sweep: Sweep, index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"With {describe_setting(sweep.get_setting(index))}: {error}") from error


def _parse_sweep(
    problem: Env, swept_values: Mapping[str, Any], objective_arguments: dict[str, Any]
) -> Sweep:
    sweep = Sweep.from_arguments(swept_values, 1, allow_text=True)
    fields = [field.name for field in dataclasses.fields(problem) if field.name != "max_steps"]
    known_names = _OBJECTIVE_PARAMETERS if isinstance(problem, MDP) else fields
    if not sweep.values:
        raise ValueError(
            f"sweep must name a parameter, the discount or the horizon; got {swept_values!r}."
        )
    for name in sweep.values:
        require_known(name, known_names, "name to sweep")
        if (value := objective_arguments.get(name)) is not None:
            raise ValueError(f"{name} is both given and swept. Remove {name}={value!r}.")
    return sweep


def _convert_solution(index: int, solution: Solution) -> _PartialResult:
    values = solution._select_time_step(solution.values, 0)
    actions = np.where(solution.terminal, -1, solution._select_time_step(solution.best_actions, 0))
    return _PartialResult(
        indices=np.array([index]),
        states=solution.states,
        action_space=solution.policy.action_space,
        values=values[None].copy(),
        actions=actions[None],
        start_value=solution.start_value,
        error_bound=solution.error_bound,
        stopped_by=solution.stopped_by,
    )


def _list_corner_indices(sweep: Sweep) -> list[int]:
    """Return the flat indices of the settings in which each value is a minimum or a maximum."""
    extremes = ({int(np.argmin(x)), int(np.argmax(x))} for x in sweep.values.values())
    return [int(np.ravel_multi_index(i, sweep.shape[:-1])) for i in itertools.product(*extremes)]


def _build_parameter_columns(
    sweep: Sweep, corners: dict[int, _Setting]
) -> dict[str, np.ndarray] | None:
    """Return the swept values and discounts [N], or None if the settings cannot be vectorised."""
    first_env, objective = next(iter(corners.values()))
    if not isinstance(first_env, FiniteEnv) or objective.horizon or objective.average:
        return None
    for index, (env, _) in corners.items():
        changes = {name: x for name, x in sweep.get_setting(index).items() if name != "discount"}
        # The two differ if `__post_init__` derives another field from a swept one.
        leaves, structure = jax.tree.flatten(env)
        traced_leaves, traced_structure = jax.tree.flatten(replace_unchecked(first_env, changes))
        if structure != traced_structure:  # type: ignore[operator]
            return None
        if not all(map(np.array_equal, leaves, traced_leaves)):
            return None
        if any(name in env.get_static_names() or isinstance(x, str) for name, x in changes.items()):
            return None
    grids = np.meshgrid(*sweep.values.values(), indexing="ij")
    columns = {"discount": np.full(grids[0].size, objective.discount)}
    for name, grid in zip(sweep.values, grids, strict=True):
        is_real = name == "discount" or isinstance(getattr(first_env, name), float)
        columns[name] = grid.ravel().astype(np.float64 if is_real else grid.dtype)
    return columns


def _try_vectorized(
    solution: Solution, indices: np.ndarray, columns: dict[str, np.ndarray], tolerance: float
) -> _PartialResult | None:
    """Solve the settings at `indices` over the states of `solution`; return those that converge."""
    env = solution.problem
    assert isinstance(env, FiniteEnv)
    indices = indices[columns["discount"][indices] < 1]
    outcome_count = len(solution.states) * count_outcomes_per_state(env)
    if len(indices) < _MIN_VECTORIZED_SETTINGS or outcome_count > _MAX_VECTORIZED_OUTCOMES:
        return None
    selected_columns = {name: column[indices] for name, column in columns.items()}
    output = solve_vectorized(env, selected_columns, solution.states, outcome_count, tolerance)
    is_converged = output.error_bound <= tolerance
    return _PartialResult(
        indices=indices[is_converged],
        states=solution.states,
        action_space=env.action_space,
        values=output.values[is_converged],
        actions=output.actions[is_converged],
        start_value=output.start_value[is_converged],
        error_bound=output.error_bound[is_converged],
    )


def _merge_results(
    results: list[_PartialResult],
    sweep: Sweep,
    objective: str,
    solve_one: Callable[[int], Solution],
) -> BatchSolution:
    """Merge partial results, over the union of their states if they share their spaces."""
    shape = sweep.shape[:-1]
    setting_count = math.prod(shape)
    start_value = np.full(setting_count, np.nan)
    error_bound = np.full(setting_count, np.inf)
    stopped_by = np.full(setting_count, "time_limit", object)
    for result in results:
        start_value[result.indices] = result.start_value
        error_bound[result.indices] = result.error_bound
        stopped_by[result.indices] = result.stopped_by
    space = results[0].states.space
    action_space = results[0].action_space
    batch = BatchSolution(
        sweep=sweep,
        objective=objective,
        solve_one=solve_one,
        start_value=start_value.reshape(shape),
        error_bound=error_bound.reshape(shape),
        stopped_by=stopped_by.reshape(shape),
        action_space=action_space,
        states=None,
        values=None,
        actions=None,
    )
    if any((x.states.space, x.action_space) != (space, action_space) for x in results):
        return batch
    state_numbers = [space.number(x.states.elements().astype(np.int64)) for x in results]
    union = functools.reduce(np.union1d, state_numbers)
    subset = None if len(union) == space.size else space.element(union).astype(np.int32)
    values = np.full((setting_count, len(union)), np.nan)
    actions = np.full((setting_count, len(union)), -1, np.int32)
    for result, numbers in zip(results, state_numbers, strict=True):
        has_all_states = len(numbers) == len(union)
        index = (
            result.indices
            if has_all_states
            else np.ix_(result.indices, union.searchsorted(numbers))
        )
        values[index] = result.values
        actions[index] = result.actions
    return dataclasses.replace(
        batch,
        states=States(space=space, subset=subset),
        values=values.reshape(*shape, len(union)),
        actions=actions.reshape(*shape, len(union)),
    )
