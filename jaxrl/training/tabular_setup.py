"""The training setup of tabular agents, which train on indexed models and are scored exactly.

M is the number of trials, S the number of states and A the number of actions.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, cast

import jax
import numpy as np

from jaxrl.agents.tabular.bandits import is_bandit
from jaxrl.agents.tabular.base import TableSnapshot, TabularAgent
from jaxrl.backend.tuning import CPU_SECONDS_PER_TABULAR_STEP
from jaxrl.core.env import FiniteEnv
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.policy import TablePolicy
from jaxrl.core.sweep import Sweep, describe_setting
from jaxrl.models.cache import tabulate, use_float64
from jaxrl.models.mdp import MDP
from jaxrl.models.simulator import create_indexed_env, pad_to_common_layout
from jaxrl.training.driver import TrainingOutput
from jaxrl.training.exact_evaluator import UNTRIED_FRACTION, ExactEvaluator
from jaxrl.training.groups import Group
from jaxrl.training.loop import Job
from jaxrl.training.records import TRIAL_COLUMN, Columns, select_rows
from jaxrl.training.rescoring import switch_score_columns
from jaxrl.training.schedule import REPORT_COUNT
from jaxrl.training.setup import (
    TrainingSetup,
    get_training_time_limit,
    require_metric_names,
    reshape_policy_batch,
)
from jaxrl.training.tabular_results import ExactMetrics, FinalScores, TabularRun

# By default, a run's exact scores evaluate about this many states in total.
_SCORED_STATE_BUDGET = 2**19
# An undiscounted problem without a time limit is truncated at the larger of these two lengths.
_MIN_TIME_LIMIT = 1000
_TIME_LIMIT_PER_STATE = 10
_EXACT_COLUMNS = ("score", "regret", "termination_probability", "value_error", "value_sum")


class TabularSetup(TrainingSetup[TabularRun]):
    """Trains on each environment's model. Exact scores are deferred until they are read."""

    episode_count = 0

    def __init__(self, jobs: list[Job], plan: Sweep, steps: int, episode_count: int) -> None:
        _require_finite_env(jobs[0])
        require_metric_names(jobs[0].agent, (*_EXACT_COLUMNS, "cumulative_regret"))
        self._models = [tabulate(job.env) for job in jobs]
        first_model = self._models[0]
        self._agents: list[TabularAgent] = []
        for job, model in zip(jobs, self._models, strict=True):
            with use_float64():
                self._agents.append(cast(TabularAgent, job.agent).fit_to_model(job.env, model))
            if not np.array_equal(model.states.elements(), first_model.states.elements()):
                raise ValueError(
                    "The values in sweep change which states occur. Train once for each value."
                )
        jobs = [Job(agent, job.env) for agent, job in zip(self._agents, jobs, strict=True)]
        super().__init__(jobs, plan)
        state_count = first_model.num_states
        default_limit = min(max(_MIN_TIME_LIMIT, _TIME_LIMIT_PER_STATE * state_count), 2**30)
        self._time_limit = get_training_time_limit(jobs) or default_limit
        score_count = _SCORED_STATE_BUDGET // (self.trial_count * state_count)
        self.score_count = min(max(score_count, 2), REPORT_COUNT)
        first_agent = self._agents[0]
        self.prefers_vmap = first_agent.prefers_vmap and not first_agent.record_episodes
        self._is_control = first_agent.is_control
        decision_states = np.flatnonzero(~first_model.finished)
        self._bandit_state = None
        if len(decision_states) == 1 and self._is_control and is_bandit(first_model):
            self._bandit_state = decision_states[0]

    def set_objective(self, discounts: Collection[float]) -> None:
        super().set_objective(discounts)
        # Settings that have the same model use one evaluator, and so one cache.
        get_evaluator = functools.cache(lambda model: ExactEvaluator(model, self.objective))
        self._evaluators = list(map(get_evaluator, self._models))

    def estimate_step_seconds(self) -> float:
        return CPU_SECONDS_PER_TABULAR_STEP

    def get_jobs(self, is_vectorized: bool) -> list[Job]:
        models = dict(zip(self.envs, self._models, strict=True))
        indexed_envs = pad_to_common_layout(
            [create_indexed_env(env, model, self._time_limit) for env, model in models.items()]
        )
        simulators = dict(zip(models, indexed_envs, strict=True))
        agents = self._agents
        if is_vectorized:  # `vmap` would compute each recorded episode's value sum at every step
            agents = [agent.replace(record_episodes=0) for agent in agents]
        return [Job(agent, simulators[env]) for agent, env in zip(agents, self.envs, strict=True)]

    def compute_scores(self, group: Group) -> np.ndarray:
        """Record the inputs of the exact metrics, and score now only if the run has a target."""
        snapshots: TableSnapshot = group.snapshots
        q = np.asarray(snapshots.q)
        actions = _get_greedy_actions(q)
        inputs = {
            TRIAL_COLUMN: group.trials,
            "step": np.full(len(q), group.done * group.schedule.stride),
            "actions": actions,
            "values": q.max(-1),
        }
        if self._bandit_state is not None:
            inputs["visits"] = np.asarray(snapshots.visits)[:, self._bandit_state]
        group.score_inputs.append(select_rows(inputs, group.is_running))
        if group.schedule.target is None:
            return np.full(len(q), np.nan)
        scores, _ = self._evaluate_trials(group.trials, actions)
        return scores

    def create_run(self, output: TrainingOutput, **fields: Any) -> TabularRun:
        q = output.snapshots.q
        shape = self.plan.shape
        actions = _get_greedy_actions(q)
        return TabularRun(
            policy=cast(TablePolicy, reshape_policy_batch(self._create_policies(actions), shape)),
            objectives=self.objectives,
            _rows=output.rows,
            _value_table=q.reshape(shape + q.shape[1:]),
            _visit_counts=output.snapshots.visits.reshape(shape + q.shape[1:]),
            _episode_log=_extract_episode_log(output.snapshots),
            _is_control=self._is_control,
            _get_final_scores=functools.cache(lambda: self._score_final_policies(actions)),
            _get_exact_metrics=functools.cache(lambda: self._compute_exact_metrics(output)),
            **fields,
        )

    def restore_run(self, run: TabularRun) -> TabularRun:
        if run.objectives == self.objectives:
            return run
        actions = _get_greedy_actions(run._value_table).reshape(self.trial_count, -1)
        final_scores = self._score_final_policies(actions)
        final_columns = self._compute_score_columns(np.arange(self.trial_count), actions)
        discount = self.objective.discount
        rows = switch_score_columns(run._columns, final_columns, run._row_discounts, discount)
        for name, values in final_columns.items():
            rows[name] = np.where(run._is_final_row, values[rows[TRIAL_COLUMN]], rows[name])
        exact_metrics = run._get_exact_metrics()._replace(columns=rows)
        return dataclasses.replace(
            run,
            objectives=self.objectives,
            _rows=rows,
            _get_final_scores=lambda: final_scores,
            _get_exact_metrics=lambda: exact_metrics,
        )

    def list_warnings(self, run: TabularRun) -> list[str]:
        """Warn if policies often reach states or actions that training never tried."""
        if not self._is_control:
            return []
        model = self._models[0]
        actions = np.asarray(run.policy.table).reshape(self.trial_count, -1)
        visits = run.visits.reshape(*actions.shape, -1)
        action_visits = np.take_along_axis(visits, actions[..., None], -1)[..., 0]
        is_untried = (action_visits == 0) & ~model.terminal
        untried_states = {}
        for trial in np.flatnonzero(is_untried.any(1)).tolist():
            evaluator = self._evaluators[self.get_setting_index(trial)]
            state = evaluator.find_untried_state(actions[trial], is_untried[trial])
            if state is not None:
                untried_states[trial] = state
        if not untried_states:
            return []
        trial, state = next(iter(untried_states.items()))
        action = model.actions.describe(model.actions.element(actions[trial, state]))
        return [
            f"{len(untried_states):,} of {self.trial_count:,} policies rest on states or actions "
            f"that were never tried, in at least {UNTRIED_FRACTION:.0%} of their episodes. That of "
            f"{describe_setting(self.plan.list_trials()[trial])} takes {action} in state "
            f"{model.states.describe(state)}. Train for longer or explore more; see run.visits."
        ]

    def _create_policies(self, greedy_actions: np.ndarray) -> TablePolicy:
        """Create the policies [M]: the greedy ones, or for prediction the evaluated ones."""
        model = self._models[0]
        tables = greedy_actions
        if not self._is_control:
            target_policies = list(map(_get_target_policy, self._agents))
            tables = np.repeat(target_policies, len(self.plan.seeds), axis=0)
        states = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (len(tables), *leaf.shape)), model.states
        )
        return TablePolicy(table=tables, states=states, action_space=model.actions)

    def _evaluate_trials(
        self, trials: Iterable[int], actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and termination probabilities [R] of greedy `actions` [R, S]."""
        results = []
        for trial, greedy_actions in zip(trials, actions, strict=True):
            index = self.get_setting_index(trial)
            table = greedy_actions if self._is_control else _get_target_policy(self._agents[index])
            results.append(self._evaluators[index].evaluate_policy(table))
        scores, termination_probabilities = np.transpose(results)
        return scores, termination_probabilities

    def _get_optima(self, trials: np.ndarray) -> np.ndarray:
        optima = np.array([evaluator.optimum for evaluator in self._evaluators])
        return optima[trials // len(self.plan.seeds)]

    def _score_final_policies(self, actions: np.ndarray) -> FinalScores:
        scores, _ = self._evaluate_trials(range(self.trial_count), actions)
        optima = self._get_optima(np.arange(self.trial_count))
        return FinalScores(scores.reshape(self.plan.shape), optima.reshape(self.plan.shape))

    def _compute_score_columns(self, trials: np.ndarray, actions: np.ndarray) -> Columns:
        """Compute the metrics [R] that depend on the objective."""
        scores, termination_probabilities = self._evaluate_trials(trials.tolist(), actions)
        return {
            "score": scores,
            "regret": np.maximum(self._get_optima(trials) - scores, 0),
            "termination_probability": termination_probabilities,
        }

    def _compute_value_columns(self, inputs: Columns, true_values: np.ndarray) -> Columns:
        """Compute the metrics [R] of the learned values, and a bandit's cumulative regret."""
        settings = inputs[TRIAL_COLUMN] // len(self.plan.seeds)
        values = inputs["values"]
        expected = true_values[settings]
        is_counted = np.isfinite(expected) & ~self._models[0].finished
        errors = np.subtract(values, expected, out=np.zeros(values.shape), where=is_counted)
        columns = {
            "value_error": np.sqrt(np.square(errors).sum(1) / np.maximum(is_counted.sum(1), 1)),
            "value_sum": values.sum(1),
        }
        if self._bandit_state is not None:
            visits = inputs["visits"]
            rewards = np.array([model.rewards[self._bandit_state] for model in self._models])
            gaps = (rewards.max(1, keepdims=True) - rewards)[settings]
            columns["cumulative_regret"] = (visits * np.where(visits > 0, gaps, 0)).sum(1)
        return columns

    def _compute_true_values(self) -> np.ndarray:
        """Compute the values [settings, S] that each setting should learn at its discount."""
        solve_cached = functools.cache(ExactEvaluator.compute_true_values)
        true_values = []
        for agent, evaluator, discount in zip(
            self._agents, self._evaluators, map(float, self.discounts), strict=True
        ):
            if self._is_control:
                true_values.append(solve_cached(evaluator, discount, None))
            else:
                policy = _get_target_policy(agent)
                true_values.append(evaluator.compute_true_values(discount, policy))
        return np.array(true_values)

    def _compute_exact_metrics(self, output: TrainingOutput) -> ExactMetrics:
        """Evaluate the inputs that `compute_scores` recorded, one step at a time."""
        rows = output.rows
        true_values = self._compute_true_values()
        names = _EXACT_COLUMNS + (() if self._bandit_state is None else ("cumulative_regret",))
        columns = {name: np.full(len(rows["step"]), np.nan) for name in names}
        row_keys = zip(rows[TRIAL_COLUMN].tolist(), rows["step"].tolist(), strict=True)
        row_index_by_key = {key: index for index, key in enumerate(row_keys)}
        estimates_by_row: dict[int, np.ndarray] = {}
        for step in np.unique(output.score_inputs.get("step", [])).tolist():
            inputs = select_rows(output.score_inputs, output.score_inputs["step"] == step)
            trials = inputs[TRIAL_COLUMN]
            row_indices = [row_index_by_key[trial, step] for trial in trials.tolist()]
            metrics = self._compute_score_columns(trials, inputs["actions"])
            metrics |= self._compute_value_columns(inputs, true_values)
            for name, values in metrics.items():
                columns[name][row_indices] = values
            for index in np.flatnonzero(trials % len(self.plan.seeds) == 0):
                estimates_by_row[row_indices[index]] = inputs["values"][index]
        estimate_rows = np.array(sorted(estimates_by_row), int)
        estimates = np.array([estimates_by_row[row] for row in estimate_rows])
        estimates = estimates.reshape(len(estimate_rows), true_values.shape[1])
        return ExactMetrics(rows | columns, true_values, estimate_rows, estimates)


def _get_greedy_actions(q: np.ndarray) -> np.ndarray:
    return np.asarray(q.argmax(-1), np.int32)


def _get_target_policy(agent: TabularAgent) -> np.ndarray:
    """Return the table of the policy that a fitted prediction agent evaluates."""
    return cast(Any, agent).target_policy


def _extract_episode_log(snapshots: TableSnapshot) -> np.ndarray:
    """Return the recorded episodes [M, E, 3], padded with NaN."""
    log = snapshots.log
    if log is None:
        return np.zeros((len(snapshots.q), 0, 3), np.float32)
    is_recorded = np.arange(log.rows.shape[1]) < log.count[:, None]
    return np.where(is_recorded[..., None], log.rows, np.nan)[:, : log.count.max()]


def _require_finite_env(job: Job) -> None:
    if not isinstance(job.env, MDP | FiniteEnv):
        has_finite_actions = isinstance(job.env.action_space, FiniteSpace)
        alternatives = "DQN, PQN or PPO" if has_finite_actions else "SAC or PPO"
        raise ValueError(
            f"{type(job.agent).__name__} keeps a table, so it needs a FiniteEnv or an MDP, and "
            f"{type(job.env).__name__} is neither. Use {alternatives}."
        )
