"""A validated training request, which `train` and `run` then train, resume or load."""

import dataclasses
import functools
import math
import numbers
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

from jaxrl.agents.agent import Agent
from jaxrl.agents.tabular.base import TabularAgent
from jaxrl.backend.devices import get_default_device, select_device, use_device
from jaxrl.backend.precision import is_traced
from jaxrl.backend.tuning import is_accelerator_faster, should_vectorize
from jaxrl.checkpoints.fingerprints import compute_fingerprint
from jaxrl.checkpoints.output_directory import lock_output_directory
from jaxrl.checkpoints.store import CHECKPOINT_DIRECTORY, CheckpointWarning, remove_all
from jaxrl.core.env import Env, require_env
from jaxrl.core.sweep import Sweep, describe_setting
from jaxrl.formats.files import DamagedFileError, PathLike, require_writable
from jaxrl.formats.output_directories import (
    METRICS_FILE,
    REPORT_FILE,
    RUN_FILE,
    require_job_outputs,
)
from jaxrl.models.mdp import MDP
from jaxrl.results.readers import read_saved_file
from jaxrl.runtime import distributed
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.progress import show_training_progress
from jaxrl.runtime.signals import SignalHandler
from jaxrl.runtime.validation import convert_to_count
from jaxrl.training.checkpointer import TrainingCheckpointer
from jaxrl.training.driver import Driver, TrainingOutput
from jaxrl.training.jobs import create_job, find_swept_env_parameters
from jaxrl.training.loop import Job, begin, iterate, spaces_of
from jaxrl.training.programs import (
    ProgramSpec,
    estimate_trial_bytes,
    put_jobs_on_device,
    trace_programs,
)
from jaxrl.training.results import Run
from jaxrl.training.sampled_setup import SampledSetup
from jaxrl.training.schedule import Schedule
from jaxrl.training.setup import TrainingSetup
from jaxrl.training.tabular_results import TabularRun
from jaxrl.training.tabular_setup import TabularSetup

DEFAULT_STEPS = 500_000
DEFAULT_EPISODES = 16
CURVES_FILE = "curves.png"
# With either of the last two, `load` would mistake the directory for an experiment's.
RUN_OUTPUT_NAMES = (RUN_FILE, METRICS_FILE, CURVES_FILE, CHECKPOINT_DIRECTORY, REPORT_FILE, "runs")
_SCORE_COUNT_WITH_TARGET = 50
_MAX_LISTED_TRIALS = 10
_RUN_READERS = {"run": Run.from_saved, "tabular_run": TabularRun.from_saved}


class TrainingRequest:
    """The validated arguments of `train` that determine its results.

    Attributes:
        plan: The swept values and the seeds.
        setup: The jobs to train, and how they are scored.
        schedule: When to report, score and stop.
        warning_messages: After `run` has trained, the warnings for the user.
    """

    def __init__(
        self,
        env: Env,
        agent: Agent,
        steps: int = DEFAULT_STEPS,
        seeds: int | Iterable[int] = 1,
        sweep: Mapping[str, Iterable[float]] | None = None,
        target: float | None = None,
        eval_every: int | None = None,
        eval_episodes: int = DEFAULT_EPISODES,
    ) -> None:
        self._start_time = time.perf_counter()
        eval_episodes = convert_to_count(eval_episodes, "eval_episodes", minimum=0)
        _validate_arguments(env, agent, target, eval_episodes)
        steps = convert_to_count(steps, "steps")
        self.env = env
        self.agent = agent
        self.plan = Sweep.from_arguments(sweep, seeds)
        self.warning_messages: list[str] = []
        jobs = [create_job(agent, env, setting) for setting in self.plan.list_settings()]
        setup_class = TabularSetup if isinstance(agent, TabularAgent) else SampledSetup
        self.setup: TrainingSetup[Any] = setup_class(jobs, self.plan, steps, eval_episodes)
        stride = agent.num_envs * agent.num_steps
        update_count = -(-steps // stride)
        if eval_every is None:
            score_count = self.setup.score_count if target is None else _SCORE_COUNT_WITH_TARGET
            interval = -(-update_count // score_count)
        else:
            interval = min(update_count, -(-convert_to_count(eval_every, "eval_every") // stride))
        self.schedule = Schedule(update_count, stride, interval if eval_episodes else 0, target)
        # These keys are saved in settings.json.
        self._arguments = {
            "env": env,
            "agent": agent,
            "steps": steps,
            "seeds": self.plan.seeds,
            "sweep": list(self.plan.values.items()),
            "target": target,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
        }

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The fingerprint of the arguments, as JSON values."""
        return dict(compute_fingerprint(self._arguments))

    def validate_by_tracing(self) -> None:
        """Trace the programs and check their memory, without compiling, to raise errors early."""
        job = put_jobs_on_device(self.setup.get_jobs(False))[0]
        spec = ProgramSpec(spaces_of(job.env), self.setup.episode_count)
        estimate_trial_bytes(job, spec, self.setup.trial_count)
        list(trace_programs(job, spec, None))

    def lock_directory(self, out: PathLike | None) -> AbstractContextManager[Path | None]:
        """Lock an output directory that is new or has this request's settings."""
        probes = {"agent": self._probe_agent}
        return lock_output_directory(out, lambda: self._arguments, RUN_OUTPUT_NAMES, probes)

    def run(
        self,
        vectorize: bool | None = None,
        wave: int | None = None,
        out: PathLike | None = None,
        checkpoint_every: int | None = None,
        progress: bool = True,
        device: str | None = None,
    ) -> Run:
        """Train, resume, or load the finished run. The arguments are those of `train`."""
        wave_size = None if wave is None else convert_to_count(wave, "wave")
        checkpoint_interval = self._get_checkpoint_interval(checkpoint_every, out)
        self._require_same_settings_on_all_hosts()
        with use_device(device):
            selected_device = select_device(lambda _: self._is_accelerator_faster())
        if vectorize is None:
            vectorize = should_vectorize(selected_device, self.setup.prefers_vmap)
        with (
            use_device(selected_device),
            SignalHandler() as signals,
            self.lock_directory(out) as directory,
        ):
            checkpointer = None
            if directory:
                if finished_run := self._load_finished_run(directory):
                    return finished_run
                distributed.run_on_primary(lambda: _require_writable_outputs(directory))
                checkpointer = TrainingCheckpointer(directory, checkpoint_interval)
            driver = self._create_driver(vectorize, wave_size, checkpointer)
            shows_progress = progress and distributed.is_primary_process()
            with show_training_progress(shows_progress, driver.groups) as report_progress:
                output = driver.run(signals, report_progress)
            if output is None:
                raise KeyboardInterrupt  # after SIGTERM, `signals` converts this to `SystemExit`
            run = self._create_run(output)
            if directory:
                distributed.run_on_primary(lambda: _save_run(run, directory))
        return run

    def _probe_agent(self, agent: Agent) -> PyTree:
        job = Job(agent, self.env)
        state = iterate(job, begin(job, jax.random.key(0), spaces_of(self.env)), 0.0)
        return state, agent.get_snapshot(state.agent)

    def _get_checkpoint_interval(self, step_count: int | None, out: PathLike | None) -> int | None:
        if step_count is None:
            return None
        if out is None:
            raise ValueError(
                f"checkpoint_every={step_count!r} requires an output directory. Pass it as out."
            )
        return -(-convert_to_count(step_count, "checkpoint_every") // self.schedule.stride)

    def _require_same_settings_on_all_hosts(self) -> None:
        if jax.process_count() == 1:
            return
        if len(set(map(str, distributed.gather_values(self.settings)))) > 1:
            raise ValueError("The processes of one job must all train with the same settings.")

    def _is_accelerator_faster(self) -> bool:
        step_count = self.schedule.total * self.agent.num_steps
        step_seconds = self.setup.estimate_step_seconds()
        return is_accelerator_faster(self.setup.trial_count, step_count, step_seconds)

    def _create_driver(
        self, is_vectorized: bool, wave_size: int | None, checkpointer: TrainingCheckpointer | None
    ) -> Driver:
        was_vectorized = checkpointer.was_vectorized if checkpointer else None
        if was_vectorized is not None and isinstance(self.agent, TabularAgent):
            is_vectorized = was_vectorized  # a tabular agent's state differs under `vmap`
        jobs = self.setup.get_jobs(is_vectorized)
        if checkpointer:
            version = checkpointer.state_version
            jobs = [job._replace(agent=job.agent.select_state_version(version)) for job in jobs]
        return Driver(
            jobs=jobs,
            seeds=self.plan.seeds,
            schedule=self.schedule,
            scorer=self.setup.create_scorer(),
            is_vectorized=is_vectorized,
            wave_size=wave_size,
            checkpointer=checkpointer,
        )

    def _load_finished_run(self, directory: Path) -> Run | None:
        path = directory / RUN_FILE
        if not path.exists():
            return None
        network = getattr(self.agent, "network", None)
        try:
            run = read_saved_file(
                path, _RUN_READERS, {} if network is None else {"network": network}
            )
        except DamagedFileError as error:
            warnings.warn(f"{error} Training for it again.", CheckpointWarning, stacklevel=4)
            return None
        if not self._matches_run(run):
            raise ValueError(
                f"{path} was not written by this job: its agent, seeds, sweep or steps differ. "
                "Move it, or choose another output directory."
            )
        if (run.status == "interrupted").any():
            return None
        restored_run: Run = self.setup.restore_run(dataclasses.replace(run, env=self.env))
        if restored_run.objectives != run.objectives:
            distributed.run_on_primary(lambda: restored_run.save(directory))
        return restored_run

    def _matches_run(self, run: object) -> bool:
        """Return False for a file that was copied into the output directory from another job."""
        if not isinstance(run, Run):
            return False
        agent_name = run.about["agent"].partition("(")[0].partition(" at 0x")[0]
        expected_steps = self.schedule.total * self.schedule.stride
        return (
            agent_name in repr(self.agent)
            and run.seeds == self.plan.seeds
            and run.sweep == self.plan.values
            and bool((run.steps[run.status == "finished"] == expected_steps).all())
        )

    def _create_run(self, output: TrainingOutput) -> Run:
        env = self.env
        run: Run = self.setup.create_run(
            output,
            status=output.status.reshape(self.plan.shape),
            steps=output.steps.reshape(self.plan.shape),
            seconds=time.perf_counter() - self._start_time,
            about={
                "env": MDP.__repr__(env) if isinstance(env, MDP) else repr(env),
                "agent": repr(self.agent),
                "device": get_default_device().device_kind,
            },
            env=env,
            _plan=self.plan,
            _env_fields=find_swept_env_parameters(self.agent, env, self.plan.values),
        )
        self.warning_messages = [
            *_list_status_warnings(self.plan, output),
            *self.setup.list_warnings(run),
        ]
        return run


def _require_writable_outputs(directory: Path) -> None:
    require_job_outputs(directory, {METRICS_FILE: "metrics table"})
    for name in (RUN_FILE, METRICS_FILE):
        require_writable(directory / name)


def _save_run(run: Run, directory: Path) -> None:
    run.save(directory)
    if not (run.status == "interrupted").any():
        remove_all(directory)


def _validate_arguments(env: Env, agent: object, target: object, eval_episodes: int) -> None:
    require_env(env)
    if not isinstance(agent, Agent):
        raise TypeError(f"agent must be an Agent instance, such as jaxrl.PPO(); got {agent!r}.")
    if is_traced(env, agent):
        raise TypeError("train cannot run under jit, vmap or grad. Use jaxrl.training.loop.")
    if target is None:
        return
    if not (isinstance(target, numbers.Real) and math.isfinite(target)):
        raise ValueError(f"target must be a finite score; got {target!r}.")
    if not eval_episodes:
        raise ValueError(f"target={target} requires eval_episodes >= 1; got {eval_episodes}.")


def _list_status_warnings(plan: Sweep, output: TrainingOutput) -> Iterator[str]:
    trials = zip(plan.list_trials(), output.status, output.steps, strict=True)
    diverged_trials = [
        f"{describe_setting(trial)} (after step {steps:,})"
        for trial, status, steps in trials
        if status == "diverged"
    ]
    if diverged_trials:
        listing = "; ".join(diverged_trials[:_MAX_LISTED_TRIALS])
        if len(diverged_trials) > _MAX_LISTED_TRIALS:
            listing += f"; and {len(diverged_trials) - _MAX_LISTED_TRIALS:,} more"
        yield (
            f"Diverged, with numbers that are not finite: {listing}. Each keeps its last finite "
            "policy. Check the rewards and observations, or lower the learning rate."
        )
    if (output.status == "interrupted").any():
        yield "Training was interrupted. The run holds what was learned."
