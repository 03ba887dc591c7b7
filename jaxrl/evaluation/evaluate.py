"""`evaluate`: the value of a policy, computed exactly or from sampled episodes."""

import math
import warnings
from typing import Any

import numpy as np

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.keys import create_key
from jaxrl.core.policy import Policy, TablePolicy
from jaxrl.core.policy_inputs import extract_policy, get_policy_env, resolve_policy
from jaxrl.core.statistics import compute_mean_interval
from jaxrl.evaluation.episodes import MAX_EPISODE_STEPS, sample_episodes
from jaxrl.evaluation.results import BatchEvaluation, ExactEvaluation, SampledEvaluation
from jaxrl.models.beliefs import Beliefs
from jaxrl.models.cache import get_model, use_float64
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective, read_final_values, resolve_objective
from jaxrl.models.policies import tabulate_policy_with_fallback
from jaxrl.models.pomdp import POMDP
from jaxrl.planning.policy_evaluation import (
    EVALUATION_OPTIONS,
    compute_policy_gains,
    compute_policy_values,
)
from jaxrl.results.base import compute_start_value
from jaxrl.results.convergence import ConvergenceWarning, warn_if_stopped
from jaxrl.runtime.progress import show_progress
from jaxrl.runtime.validation import convert_to_count, require_memory

DEFAULT_EPISODES = 4096
# Before sampling a finite problem with at most this many state-action pairs, validate the policy.
_MAX_CHECKED_PAIRS = 2**22


class UnknownStatesWarning(RuntimeWarning):
    """A policy was scored on a problem with states in which it has no usable action."""


def evaluate(
    problem: Env,
    policy: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool | None = None,
    final_values: Any = None,
    matrix_free: bool | None = None,
    episodes: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """Score a policy: exactly on a finite problem, and by sampling if `episodes` is given.

    At discount 1, a state from which the policy can cycle for ever at a cost has value -inf.

    Args:
        problem: An environment or `MDP`. One that is not finite is always sampled.
        policy: A `Policy`, a function of the state, a dict, actions [S], probabilities
            [S, A], or None for uniform over the legal actions. A batch of policies, such as
            a run's, gives arrays of scores. For a solution or a run, its `policy` is used.
        discount: As for `solve`.
        horizon: As for `solve`.
        average: As for `solve`; exact scores only, as are the next two.
        final_values: As for `solve`.
        matrix_free: As for `solve`.
        episodes: The number of complete episodes to sample.
        seed: The seed of those episodes.
        progress: As for `solve`.

    Returns:
        An `ExactEvaluation`, with `values` [S], or a `SampledEvaluation`, with `returns`
        [episodes]. For a batch of policies, an `Evaluation` whose arrays begin with its axes.

    Raises:
        TypeError: `problem` is not an environment, or `policy` is not a policy.
        ValueError: The objective is invalid, or the policy takes an illegal action.
    """
    objective = resolve_objective(problem, discount, horizon, average)
    policy = extract_policy(policy)
    if isinstance(policy, Policy) and policy.batch_shape:
        options: dict[str, Any] = {"final_values": final_values, "episodes": episodes, "seed": seed}
        options |= {"matrix_free": matrix_free, "progress": progress}
        evaluations = np.empty(policy.batch_shape, object)
        for index in np.ndindex(policy.batch_shape):
            evaluations[index] = evaluate(problem, policy[index], **objective.arguments, **options)
        return BatchEvaluation.stack(evaluations)
    is_exact = isinstance(problem, MDP | FiniteEnv) and not getattr(policy, "is_sampled", False)
    if episodes is not None or not is_exact:
        if final_values is not None:
            raise ValueError(
                "final_values applies to exact scores only, and this score is sampled. Omit it."
            )
        if objective.average:
            raise ValueError("The average reward is scored exactly. To sample, give a horizon.")
        episode_count = DEFAULT_EPISODES if episodes is None else episodes
        return _evaluate_by_sampling(problem, policy, objective, episode_count, seed)
    with use_float64(problem, policy), show_progress(progress) as report:
        mdp = get_model(problem, matrix_free)
        solver_options = EVALUATION_OPTIONS._replace(report=report)
        table, unknown = _tabulate_policy(mdp, policy, objective.horizon)
        final = read_final_values(final_values, mdp, objective)
        if objective.average:
            output = compute_policy_gains(mdp, table, solver_options)
        else:
            output = compute_policy_values(
                mdp, table, objective.discount, objective.horizon, final, solver_options
            )
    if output.stopped_by == "interrupt":
        raise KeyboardInterrupt
    warn_if_stopped(output, EVALUATION_OPTIONS)
    mean = compute_start_value(mdp.start, output.values if output.gains is None else output.gains)
    error = float(output.error_bound) if math.isfinite(mean) else 0.0
    return ExactEvaluation(
        mean=mean,
        interval=(mean - error, mean + error),
        values=output.values,
        states=mdp.states,
        policy=table,
        objective=objective,
        model=mdp,
        gains=output.gains,
        problem=problem,
        unknown_states=unknown,
    )


def _tabulate_policy(mdp: MDP, policy: Any, horizon: int | None) -> tuple[TablePolicy, list[Any]]:
    """Return the policy as a table, and the states in which it has no usable action."""
    table, is_unknown = tabulate_policy_with_fallback(mdp, policy, horizon)
    unknown = list(map(mdp.states.space.label, mdp.states.elements(np.flatnonzero(is_unknown))))
    if unknown:
        fallback = "acts at random" if mdp.states.acting is None else "follows the logged behaviour"
        message = (
            f"In {len(unknown):,} of {(~mdp.terminal).sum():,} states, such as {unknown[0]!r}, the "
            f"policy is unknown or takes an action that the problem lacks. There it {fallback}."
        )
        warnings.warn(message, UnknownStatesWarning, stacklevel=3)
    return table, unknown


def _evaluate_by_sampling(
    env: Env, policy: Any, objective: Objective, count: int, seed: int
) -> SampledEvaluation:
    count = convert_to_count(count, "episodes", minimum=2)
    require_memory(256 * count, f"Sampling {count:,} episodes")
    env = get_policy_env(env, policy)
    is_finite = isinstance(env, MDP | FiniteEnv | POMDP | Beliefs)
    discount = objective.discount
    horizon = objective.horizon
    if _should_tabulate(env, policy):
        with use_float64(env, policy):
            policy, _ = _tabulate_policy(get_model(env), policy, horizon)
    policy = resolve_policy(env, policy)
    step_limit = horizon or (None if is_finite else env.max_steps)
    objective = Objective(discount, step_limit)
    required_steps = objective.effective_horizon
    steps = int(required_steps if step_limit else min(required_steps, MAX_EPISODE_STEPS))
    returns, terminated = sample_episodes(env, policy, create_key(seed), count, discount, steps)
    if steps + 1 <= required_steps and not terminated.all():
        message = (
            f"{(~terminated).sum():,} of {count:,} episodes had not ended after {steps:,} steps, "
            "so the mean leaves out their later rewards. Give a horizon."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    mean, interval = compute_mean_interval(returns)
    return SampledEvaluation(
        mean=mean,
        interval=interval,
        objective=objective,
        returns=returns,
        termination_probability=float(terminated.mean()),
    )


def _should_tabulate(env: Env, policy: Any) -> bool:
    """Return whether to tabulate, which finds illegal actions and allows untraceable code."""
    if policy is None or not isinstance(env, MDP | FiniteEnv):
        return False
    if isinstance(policy, Policy) and not isinstance(policy, TablePolicy):
        return False
    is_small = env.observation_space.size * env.action_space.size <= _MAX_CHECKED_PAIRS
    return is_small or isinstance(env, MDP) or not callable(policy)
