"""The objective on which all the settings and agents of a comparison are scored."""

from collections.abc import Collection

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective, resolve_objective, resolve_score_discount

# The horizon of an undiscounted score if the environment has no time limit.
_DEFAULT_SCORE_STEPS = 1000


def get_score_objective(env: Env, discounts: Collection[float]) -> Objective:
    """Return the objective on which agents with these `discounts` are compared in `env`.

    The discount is that of `resolve_score_discount`. Except on a discounted finite problem, the
    environment's time limit becomes the horizon.
    """
    objective = resolve_objective(env, resolve_score_discount(env, discounts), None)
    is_finite = isinstance(env, MDP | FiniteEnv)
    if objective.horizon is not None or (objective.discount < 1 and is_finite):
        return objective
    default_horizon = _DEFAULT_SCORE_STEPS if objective.discount == 1 else None
    return objective._replace(horizon=env.max_steps or default_horizon)
