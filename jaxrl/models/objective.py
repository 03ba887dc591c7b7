"""The objective of a problem: discounted, finite-horizon or average reward.

`resolve_discount` is the one precedence rule: the argument, then the problem's discount, then a
fallback. The fallback depends on the caller:

- Solvers, evaluation and tree search use `UNDISCOUNTED` (solvers only with a horizon).
- Agents that bootstrap use `BOOTSTRAP_DISCOUNT`: see `resolve_bootstrap_discount`.
- Tabular agents use `UNDISCOUNTED` if all values are finite, else `convert_horizon_to_discount`.
- Training scores use the agents' discounts: see `resolve_score_discount`.
- Estimates from logs use `compute_surrogate_discount`, and summaries use `SUMMARY_DISCOUNT`.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxrl.core.env import Env, FiniteEnv, declares_average, require_env
from jaxrl.core.labels import align_labels
from jaxrl.models.inputs import convert_to_real_array
from jaxrl.models.mdp import MDP
from jaxrl.runtime.validation import convert_to_count, require_probability

UNDISCOUNTED = 1.0
# Bootstrapping needs a discount below 1, which an episodic problem does not supply.
BOOTSTRAP_DISCOUNT = 0.99
# The summary of an estimated model that declares no objective uses this discount.
SUMMARY_DISCOUNT = 0.99
# These replace discount 1 and the average reward where part of a log may never terminate.
TOTAL_REWARD_SURROGATE_DISCOUNT = 0.9999
AVERAGE_REWARD_SURROGATE_DISCOUNT = 0.999
# A sampled episode is truncated once the weight of later rewards is below this.
_NEGLIGIBLE_WEIGHT = 1e-7


class Objective(NamedTuple):
    """The sum of discounted rewards, over `horizon` steps if given, or the `average` reward."""

    discount: float
    horizon: int | None
    average: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that select this objective in `solve` or `evaluate`."""
        if self.average:
            return {"average": True}
        return {"discount": self.discount, "horizon": self.horizon}

    def __str__(self) -> str:
        if self.average:
            return "average reward"
        suffix = "" if self.horizon is None else f", horizon {self.horizon:,}"
        return f"discount {self.discount:.12g}{suffix}"

    @property
    def effective_horizon(self) -> float:
        """The number of steps of an episode that affect its return, which may be infinite."""
        decay_steps = math.inf
        if self.discount < 1:
            decay_steps = math.log(_NEGLIGIBLE_WEIGHT) / math.log(max(self.discount, 1e-300))
        return min(self.horizon or math.inf, decay_steps + 1)


@overload
def resolve_discount[D](discount: D | None, problem: Env, fallback: float) -> D | float: ...
@overload
def resolve_discount[D](discount: D | None, problem: Env) -> D | float | None: ...
def resolve_discount[D](
    discount: D | None, problem: Env, fallback: float | None = None
) -> D | float | None:
    """Return the first of `discount`, `problem.discount` and `fallback` that is not None.

    The result is not validated, so any of them may be traced.
    """
    if discount is not None:
        return discount
    return fallback if problem.discount is None else problem.discount


def resolve_bootstrap_discount(discount: float | None, problem: Env) -> float | jax.Array:
    """Return `discount`, else the problem's discount if below 1, else `BOOTSTRAP_DISCOUNT`."""
    resolved: float | jax.Array = resolve_discount(discount, problem, BOOTSTRAP_DISCOUNT)
    if discount is not None:
        return resolved
    if isinstance(resolved, jax.core.Tracer):
        return jnp.where(resolved < 1, resolved, BOOTSTRAP_DISCOUNT).astype(jnp.float32)
    return BOOTSTRAP_DISCOUNT if resolved >= 1 else resolved


def resolve_score_discount(problem: Env, agent_discounts: Collection[float]) -> float | None:
    """Return the discount at which to score agents, or None if `problem` declares an objective.

    It is the agents' discount. If their discounts differ, it is `UNDISCOUNTED` where `max_steps`
    bounds the return, and otherwise the largest of them.
    """
    if problem.discount is not None or problem.horizon is not None:
        return None
    distinct = set(map(float, agent_discounts))
    return UNDISCOUNTED if len(distinct) > 1 and problem.max_steps else max(distinct)


def convert_horizon_to_discount(horizon: int) -> float:
    """Return 1 - 1 / `horizon`, the discount whose weights sum to `horizon`."""
    return 1 - 1 / horizon


def compute_surrogate_discount(objective: Objective) -> float:
    """Return a discount below 1 that approximates `objective` over an infinite horizon."""
    if objective.average:
        return AVERAGE_REWARD_SURROGATE_DISCOUNT
    if objective.horizon:
        return min(objective.discount, convert_horizon_to_discount(objective.horizon))
    return objective.discount if objective.discount < 1 else TOTAL_REWARD_SURROGATE_DISCOUNT


def resolve_objective(
    problem: Env, discount: float | None, horizon: int | None, average: bool | None = None
) -> Objective:
    """Combine the arguments with the problem's declared objective, which they override.

    Args:
        problem: An environment or a model.
        discount: In [0, 1]. Defaults to the problem's discount or, with a horizon, to 1.
        horizon: The number of steps. Defaults to the problem's horizon or, for a problem that is
            not finite and has no discount, to its `max_steps`.
        average: Whether to use the average reward. None follows the problem.

    Returns:
        The validated objective.

    Raises:
        ValueError: If an argument is invalid, or if no objective is given or declared.
    """
    is_unused = {
        "discount": discount is not None or average is True,
        "horizon": horizon is not None or average is True,
        "max_steps": isinstance(problem, FiniteEnv),
    }
    require_env(problem, unused=[member for member in is_unused if is_unused[member]])
    if not isinstance(average, bool | np.bool_ | None):
        raise ValueError(f"average must be True or False, not {average!r}.")
    has_arguments = discount is not None or horizon is not None
    if average and has_arguments:
        raise ValueError(
            "The average reward has no discount and no horizon, but got average=True with "
            f"discount={discount} and horizon={horizon}. Give one or the other."
        )
    if average or (average is None and not has_arguments and declares_average(problem)):
        return Objective(UNDISCOUNTED, None, True)
    horizon = problem.horizon if horizon is None else horizon
    has_discount = resolve_discount(discount, problem) is not None
    if horizon is None and not has_discount and not isinstance(problem, MDP | FiniteEnv):
        horizon = problem.max_steps
    if horizon is not None:
        horizon = convert_to_count(horizon, "horizon")
    elif not has_discount:
        raise ValueError(
            "The problem declares no objective: give a discount, a horizon, both, or average=True."
        )
    resolved = resolve_discount(discount, problem, UNDISCOUNTED)
    scalar = np.asarray(resolved).item() if np.size(resolved) == 1 else str(resolved)
    require_probability(scalar, "discount")
    return Objective(float(scalar), horizon)


def read_final_values(
    final_values: npt.ArrayLike | Callable[..., Any] | None, mdp: MDP, objective: Objective
) -> np.ndarray:
    """Return the validated values [S] at the end of the horizon, which default to 0.

    Args:
        final_values: Values [S], a pandas Series, or a function of a state.
        mdp: The model whose states they describe.
        objective: Must have a horizon if `final_values` is given.
    """
    if final_values is None:
        return np.zeros(mdp.num_states)
    if objective.horizon is None:
        raise ValueError(f"final_values needs a horizon, but the objective is {objective}.")
    table = mdp.states.apply_function(final_values) if callable(final_values) else final_values
    table = align_labels(table, "final values", {"state": mdp.states})
    values = convert_to_real_array(table, "final values").astype(np.float64)
    if values.shape != (mdp.num_states,):
        raise ValueError(
            f"final_values must have shape [{mdp.num_states}], not {list(values.shape)}."
        )
    if not (is_finite := np.isfinite(values)).all():
        state = int(is_finite.argmin())
        raise ValueError(f"The final value of {mdp.states.describe(state)} is {values[state]}.")
    # An episode that has reached a terminal state is over, however many steps remain.
    return np.where(mdp.finished, 0, values)
