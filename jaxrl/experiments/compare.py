"""The entry point `compare`."""

import math
import warnings
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.policy_inputs import extract_policy
from jaxrl.core.statistics import compute_mean_interval
from jaxrl.evaluation.evaluate import evaluate
from jaxrl.exact.solve import solve
from jaxrl.models.cache import get_model
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import resolve_objective
from jaxrl.training.results import Run

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["policy", "value", "regret", "low", "high", "termination_probability", "seeds"]


class _Optimum(NamedTuple):
    """The optimal value, which is NaN if it is unknown, and a bound on its error."""

    value: float = math.nan
    error_bound: float = 0.0


def compare(
    problem: Env,
    policies: Mapping[Hashable, Any],
    *,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool | None = None,
    episodes: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "pd.DataFrame":
    """Score named policies on one objective, in a table with a row for each.

    Args:
        problem: An environment or a model.
        policies: By name, anything that `evaluate` accepts, a `Solution`, or a `Run`, whose best
            setting is used.
        discount: As for `evaluate`.
        horizon: As for `evaluate`.
        average: As for `evaluate`.
        episodes: As for `evaluate`, except that on a finite problem only a policy without a table,
            such as tree search, is sampled.
        seed: The seed of the sampled episodes.
        progress: Whether to show progress on standard error.

    Returns:
        A data frame with the `value`; its interval from `low` to `high`, which includes the
        variation across `seeds`; the `regret`, if the problem is finite; and the
        `termination_probability` of an episode.

    Raises:
        TypeError: `policies` is not a non-empty mapping.
        ValueError: The objective is invalid, or a policy does not fit the problem.
    """
    import pandas as pd

    if not isinstance(policies, Mapping) or not policies:
        raise TypeError("policies must map names to policies, as {'random': None, 'best': best}.")
    objective = resolve_objective(problem, discount, horizon, average)
    options = objective.arguments | {"progress": progress}
    is_finite = isinstance(problem, MDP | FiniteEnv)
    optimum = _compute_optimum(problem, options) if is_finite else _Optimum()
    rows = []
    for name, policy in policies.items():
        if isinstance(policy, Run):
            policy = policy.best_setting(problem if policy.env is None else None).policy
        policy = extract_policy(policy)
        episode_count = None if is_finite and not getattr(policy, "is_sampled", False) else episodes
        try:
            evaluation = evaluate(problem, policy, episodes=episode_count, seed=seed, **options)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The policy {name!r}: {error}") from error
        means = np.ravel(evaluation.mean)
        value, low, high = _combine_seeds(means, *np.reshape(evaluation.interval, (2, -1)))
        regret = _compute_regret(value, optimum)
        termination_probability = float(np.mean(evaluation.termination_probability))
        rows.append((name, value, regret, low, high, termination_probability, len(means)))
    table = pd.DataFrame(rows, columns=_COLUMNS).set_index("policy")
    table.attrs["objective"] = str(evaluation.objective)
    table.columns.name = table.attrs["objective"]
    return table


def _compute_optimum(problem: Env, options: dict[str, Any]) -> _Optimum:
    get_model(problem)  # errors in building the model must not become the warning below
    try:
        solution = solve(
            problem.remove_pessimism() if isinstance(problem, MDP) else problem, **options
        )
        # The value of the solution's policy is far more accurate than the solver's tolerance.
        value = evaluate(problem, solution.policy, **options).mean
    except ValueError as error:
        warnings.warn(f"There is no regret to show. {error}", RuntimeWarning, stacklevel=3)
        return _Optimum()
    return _Optimum(value, solution.error_bound + 1e-10)


def _combine_seeds(
    means: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[float, float, float]:
    """Return the mean over seeds and the ends of its interval, from each seed's own [seeds]."""
    mean, (low, high) = compute_mean_interval(means)
    if len(means) == 1:
        return mean, lows[0], highs[0]
    if not math.isfinite(mean):
        return mean, low, high
    # All seeds are scored on the same episodes, whose sampling error adds to that across seeds.
    half_width = math.hypot(high - mean, np.mean(highs - means))
    return mean, mean - half_width, mean + half_width


def _compute_regret(value: float, optimum: _Optimum) -> float:
    """Return `optimum.value - value`, or 0 if that is within the numerical error."""
    excess = value - optimum.value
    if value == optimum.value or -1e-12 * abs(value) <= excess <= 2 * optimum.error_bound:
        return 0.0
    return optimum.value - value
