"""Exact policy evaluation: values, gains, termination probabilities and episode lengths.

Each is the solution of V = r_policy + discount * P_policy V for a suitable reward. Every function
requires a float64 scope.
"""

import dataclasses
import math

import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.mdp import MDP
from jaxrl.planning.average import solve_average
from jaxrl.planning.horizon import run_backward_induction
from jaxrl.planning.host_loop import SolverOutput
from jaxrl.planning.iterative_solver import POLICY_ITERATION
from jaxrl.planning.solver import solve_task
from jaxrl.planning.stopping_rule import SolverOptions
from jaxrl.planning.tasks import Task, get_task

EVALUATION_OPTIONS = SolverOptions(tolerance=1e-10, max_iterations=10_000)


def compute_policy_values(
    mdp: MDP,
    policy: TablePolicy,
    discount: float,
    horizon: int | None,
    final_values: np.ndarray,
    options: SolverOptions,
) -> SolverOutput:
    """Compute the expected discounted return of `policy` from each state.

    Args:
        mdp: The model.
        policy: A policy over the model's states. It may depend on time only with a horizon.
        discount: From 0 to 1.
        horizon: The number of steps T, or None for an infinite horizon.
        final_values: The values [S] after the last step. Used only with a horizon.
        options: The stopping criteria and callbacks.

    Returns:
        An output whose `values` have shape [S], or [T + 1, S] with a horizon.
    """
    task = get_task(mdp)
    if horizon is not None:
        return _evaluate_finite_horizon(task, policy, discount, horizon, final_values, options)
    chain = task.restrict_to_table(policy.table)
    return solve_task(chain, discount, mdp.states, POLICY_ITERATION, options)


def compute_termination_probabilities(
    mdp: MDP, policy: TablePolicy, horizon: int | None
) -> SolverOutput:
    """Return an output whose `values` [S] are the probabilities of termination within `horizon`."""
    task = get_task(mdp)
    if task.exits is None:
        return _build_exact_output(np.zeros(mdp.num_states))
    if horizon is not None:
        task = dataclasses.replace(task, rewards=mdp.ending_probabilities())
        final_values = mdp.finished.astype(float)
        output = _evaluate_finite_horizon(
            task, policy, 1.0, horizon, final_values, EVALUATION_OPTIONS
        )
        return output._replace(values=output.values[0])
    # Solve for the probability of reaching a state that cannot terminate. If all states or none
    # are such states, the graph determines the result.
    chain = task.restrict_to_table(policy.table)
    exits = np.asarray(chain.exits)
    graph = build_graph(chain.transitions)
    cannot_terminate = ~graph.find_reaching_states(np.flatnonzero(exits), np.ones_like(exits))
    del graph
    if cannot_terminate.all() or not cannot_terminate.any():
        return _build_exact_output(1.0 - cannot_terminate)
    chain = Task(chain.transitions, np.zeros(exits.shape), exits)
    chain = chain.with_terminal_states(cannot_terminate, 1.0)
    output = solve_task(chain, 1.0, mdp.states, POLICY_ITERATION, EVALUATION_OPTIONS)
    return output._replace(values=1 - output.values)


def compute_episode_lengths(mdp: MDP, policy: TablePolicy, horizon: int | None) -> SolverOutput:
    """Return an output whose `values` [S] are the expected steps to termination or `horizon`."""
    step_rewards = np.where(mdp.legal, mdp.finished[:, None] - 1.0, -np.inf)
    task = dataclasses.replace(get_task(mdp), rewards=step_rewards)
    if horizon is None:
        chain = task.restrict_to_table(policy.table)
        output = solve_task(chain, 1.0, mdp.states, POLICY_ITERATION, EVALUATION_OPTIONS)
        return output._replace(values=abs(output.values))
    final_values = np.zeros(mdp.num_states)
    output = _evaluate_finite_horizon(task, policy, 1.0, horizon, final_values, EVALUATION_OPTIONS)
    return output._replace(values=abs(output.values[0]))


def compute_policy_gains(
    mdp: MDP, policy: TablePolicy, options: SolverOptions, rewards: np.ndarray | None = None
) -> SolverOutput:
    """Compute the average reward per step of `policy`.

    Args:
        mdp: The model.
        policy: A stationary policy over the model's states.
        options: The stopping criteria and callbacks.
        rewards: A reward for each state [S], in place of the model's rewards.

    Returns:
        An output with the gains [S] and the relative values [S].
    """
    chain = get_task(mdp).restrict_to_table(policy.table)
    if rewards is not None:
        chain = dataclasses.replace(chain, rewards=rewards[:, None], reward_error=0.0)
    return solve_average(chain, mdp.states, "auto", options)


def _build_exact_output(values: np.ndarray) -> SolverOutput:
    return SolverOutput(
        values=values,
        actions=np.zeros(len(values), np.int32),
        error_bound=0.0,
        residuals=np.zeros(0),
        method="graph",
        stopped_by=None,
    )


def _evaluate_finite_horizon(
    task: Task,
    policy: TablePolicy,
    discount: float,
    horizon: int,
    final_values: np.ndarray,
    options: SolverOptions,
) -> SolverOutput:
    options = options._replace(max_iterations=math.inf)
    if not (policy.timed or policy.stochastic):  # each step then reads only one action's rows
        chain = task.restrict_to_table(policy.table)
        return run_backward_induction(chain.build_model(discount), horizon, final_values, options)
    table = np.broadcast_to(policy.table, (horizon, *policy.table.shape[policy.timed :]))
    return run_backward_induction(task.build_model(discount), horizon, final_values, options, table)
