"""The training setup of deep agents and users' agents, which are scored on sampled episodes."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.backend.tuning import CPU_SECONDS_PER_WEIGHT, has_multiple_cpu_devices
from jaxrl.core.keys import create_key
from jaxrl.core.policy import Policy
from jaxrl.core.policy_arrays import PolicyArrays
from jaxrl.core.sweep import Sweep
from jaxrl.evaluation.episodes import MAX_EPISODE_STEPS
from jaxrl.evaluation.evaluate import evaluate
from jaxrl.training.driver import TrainingOutput
from jaxrl.training.groups import Group
from jaxrl.training.legal_actions import attach_legal_actions
from jaxrl.training.loop import Job, begin, spaces_of
from jaxrl.training.programs import ProgramSpec, count_weights, put_jobs_on_device
from jaxrl.training.records import TRIAL_COLUMN
from jaxrl.training.rescoring import switch_score_columns
from jaxrl.training.results import Run
from jaxrl.training.sampled_scores import sample_scores
from jaxrl.training.setup import (
    TrainingSetup,
    get_training_time_limit,
    require_metric_names,
    reshape_policy_batch,
)

_MAX_SCORE_COUNT = 10
# By default a run takes at least this many training steps for each step that scoring could take.
_TRAINING_STEPS_PER_SCORE_STEP = 8


class SampledSetup(TrainingSetup[Run]):
    """Trains on the user's environments, and scores the greedy policies by sampling episodes."""

    def __init__(self, jobs: list[Job], plan: Sweep, steps: int, episode_count: int) -> None:
        jobs = [job._replace(agent=job.agent.fit_to_env(job.env, steps)) for job in jobs]
        require_metric_names(jobs[0].agent)
        super().__init__(jobs, plan)
        self.episode_count = episode_count
        self.prefers_vmap = has_multiple_cpu_devices()
        time_limit = get_training_time_limit(jobs)
        if time_limit != jobs[0].env.time_limit:
            jobs = [job._replace(env=job.env.replace(max_steps=time_limit)) for job in jobs]
        self._jobs = jobs
        steps_per_score = max(episode_count, 1) * self._max_score_steps
        score_count = steps // (_TRAINING_STEPS_PER_SCORE_STEP * steps_per_score)
        self.score_count = min(max(score_count, 1), _MAX_SCORE_COUNT)

    @property
    def _max_score_steps(self) -> int:
        return int(min(self.objective.effective_horizon, MAX_EPISODE_STEPS))

    def estimate_step_seconds(self) -> float:
        [job] = put_jobs_on_device(self._jobs[:1])
        weight_count = count_weights(job, ProgramSpec(spaces_of(job.env), self.episode_count))
        return job.agent.rows_per_step * weight_count * CPU_SECONDS_PER_WEIGHT

    def get_jobs(self, is_vectorized: bool) -> list[Job]:
        return self._jobs

    def compute_scores(self, group: Group) -> np.ndarray:
        return sample_scores(group, self.objective.discount, self._max_score_steps)

    def create_run(self, output: TrainingOutput, **fields: Any) -> Run:
        policy = self._create_policy_batch(output.snapshots)
        run = Run(policy=policy, objectives=self.objectives, _rows=output.rows, **fields)
        return self._rescore_run(run, output.score_discounts)

    def restore_run(self, run: Run) -> Run:
        if isinstance(run.policy, PolicyArrays):
            run = dataclasses.replace(run, policy=run.policy.restore(self._create_template()))
        return self._rescore_run(run, run._row_discounts)

    def _rescore_run(self, run: Run, row_discounts: np.ndarray) -> Run:
        """Set aside scores at other discounts, and score the final policies that then have none."""
        trials = run._rows[TRIAL_COLUMN]
        stale_trials = trials[row_discounts != self.objective.discount]
        if not len(stale_trials):
            return dataclasses.replace(run, objectives=self.objectives)
        rows = switch_score_columns(run._rows, ["score"], row_discounts, self.objective.discount)
        if self.episode_count:
            is_missing = run._is_final_row & np.isin(trials, stale_trials) & np.isnan(rows["score"])
            for row in np.flatnonzero(is_missing):
                rows["score"][row] = self._evaluate_trial(run, int(trials[row]))
        return dataclasses.replace(run, objectives=self.objectives, _rows=rows)

    def _evaluate_trial(self, run: Run, trial: int) -> float:
        return evaluate(
            self.envs[self.get_setting_index(trial)],
            run.policy[np.unravel_index(trial, self.plan.shape)],
            episodes=max(self.episode_count, 2),
            seed=self.plan.seeds[trial % len(self.plan.seeds)],
            **self.objective.arguments,
        ).mean

    def _create_policy_batch(self, policies: Policy) -> Policy:
        return attach_legal_actions(reshape_policy_batch(policies, self.plan.shape), self.envs)

    def _create_template(self) -> Policy:
        """Create a batch of zeroed policies with the class and structure that training gives."""
        job = put_jobs_on_device(self._jobs)[0]
        spaces = spaces_of(job.env)
        shapes = jax.eval_shape(
            lambda job: job.agent.get_snapshot(begin(job, create_key(0), spaces).agent), job
        )
        return self._create_policy_batch(
            jax.tree.map(lambda leaf: np.zeros((self.trial_count, *leaf.shape), leaf.dtype), shapes)
        )
