"""The interface between `train` and a family of agents: what to train, and how to score it."""

import abc
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxrl.agents.agent import Agent
from jaxrl.core.policy import Policy
from jaxrl.core.sweep import Sweep
from jaxrl.training.driver import TrainingOutput
from jaxrl.training.groups import Group, Scorer
from jaxrl.training.loop import Job
from jaxrl.training.records import METRIC_COLUMNS, TRIAL_COLUMN
from jaxrl.training.results import Run
from jaxrl.training.score_objectives import get_score_objective

# Without a time limit, discounted training episodes last this multiple of 1 / (1 - discount).
_EFFECTIVE_HORIZONS_PER_EPISODE = 10


class TrainingSetup[RunType: Run](abc.ABC):
    """The jobs of a run, their scoring, and the construction of the result.

    Attributes:
        plan: The swept values and the seeds.
        envs: The user's environment in each setting.
        discounts: The agent's discount in each setting.
        objective: What the scores measure.
        episode_count: The sampled episodes in a score, or 0 if none are sampled.
        score_count: The default number of scores in a run.
        prefers_vmap: Whether trials run faster under `vmap` on a CPU.
    """

    episode_count: int
    score_count: int
    prefers_vmap: bool

    def __init__(self, jobs: list[Job], plan: Sweep) -> None:
        self.plan = plan
        self.trial_count = math.prod(plan.shape)
        self.envs = [job.env for job in jobs]
        self.discounts = list(map(get_agent_discount, jobs))
        self.set_objective(self.discounts)

    def set_objective(self, discounts: Collection[float]) -> None:
        """Score every setting on the common objective of agents with these `discounts`."""
        self.objective = get_score_objective(self.envs[0], discounts)
        self.objectives = [self.objective] * len(self.envs)

    def create_scorer(self) -> Scorer:
        """Describe the scoring on the current objective to the driver."""
        # Release 0.1.0 scored each setting on its own objective.
        discounts = [
            get_score_objective(self.envs[0], [value]).discount for value in self.discounts
        ]
        legacy_discounts = np.repeat(discounts, len(self.plan.seeds))
        return Scorer(
            self.compute_scores, self.episode_count, self.objective.discount, legacy_discounts
        )

    def get_setting_index(self, trial: int) -> int:
        """Return the index of the setting to which `trial` belongs."""
        return trial // len(self.plan.seeds)

    @abc.abstractmethod
    def estimate_step_seconds(self) -> float:
        """Estimate the time that a CPU core takes for one step of one trial's instances."""

    @abc.abstractmethod
    def get_jobs(self, is_vectorized: bool) -> list[Job]:
        """Return the job to train for each setting."""

    @abc.abstractmethod
    def compute_scores(self, group: Group) -> np.ndarray:
        """Return the scores [G] of the group's latest snapshots, or NaN if they are deferred."""

    @abc.abstractmethod
    def create_run(self, output: TrainingOutput, **fields: Any) -> RunType:
        """Build the result from the driver's `output` and the remaining `fields` of `Run`."""

    @abc.abstractmethod
    def restore_run(self, run: RunType) -> RunType:
        """Complete a loaded run of these jobs, and rescore it if it has another objective."""

    def list_warnings(self, run: RunType) -> list[str]:
        """Return warnings about the learned policies."""
        return []


def get_agent_discount(job: Job) -> float:
    """Return the discount of an agent that has been fitted to its environment."""
    assert job.agent.discount is not None
    return job.agent.discount


def require_metric_names(agent: Agent, reserved_names: tuple[str, ...] = ()) -> None:
    """Raise `ValueError` if an agent's metric would replace a built-in column of `Run.metrics`."""
    column_names = {TRIAL_COLUMN, "seed", *METRIC_COLUMNS, *reserved_names}
    if conflicts := sorted(column_names.intersection(agent.metrics)):
        raise ValueError(
            f"{type(agent).__name__}.metrics has {conflicts[0]!r}, which is a built-in column of "
            f"run.metrics. Rename it, for example to 'agent_{conflicts[0]}'."
        )


def get_training_time_limit(jobs: list[Job]) -> int | None:
    """Return the length at which training episodes are truncated, so none stays absorbed."""
    discount = max(get_score_objective(job.env, [get_agent_discount(job)]).discount for job in jobs)
    time_limit = jobs[0].env.time_limit
    if time_limit is not None or discount == 1:
        return time_limit
    return min(math.ceil(round(_EFFECTIVE_HORIZONS_PER_EPISODE / (1 - discount), 6)), 2**30)


def reshape_policy_batch(policies: Policy, batch_shape: tuple[int, ...]) -> Policy:
    """Reshape policies whose leaves are [M, ...] to a batch of `batch_shape`."""
    batch: Policy = jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), policies)
    return batch.replace(batch_shape=batch_shape)
