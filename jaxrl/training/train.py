"""The entry point `train`."""

import warnings
from collections.abc import Iterable, Mapping

from jaxrl.agents.agent import Agent
from jaxrl.core.env import Env
from jaxrl.formats.files import PathLike
from jaxrl.training.request import DEFAULT_EPISODES, DEFAULT_STEPS, TrainingRequest
from jaxrl.training.results import Run


class TrainingWarning(UserWarning):
    """Seeds diverged, Ctrl-C ended the run, or a policy takes actions that were never tried."""


def train(
    env: Env,
    agent: Agent,
    *,
    steps: int = DEFAULT_STEPS,
    seeds: int | Iterable[int] = 1,
    sweep: Mapping[str, Iterable[float]] | None = None,
    target: float | None = None,
    eval_every: int | None = None,
    eval_episodes: int = DEFAULT_EPISODES,
    vectorize: bool | None = None,
    wave: int | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Train an agent, for each seed and each combination of swept values.

    Ctrl-C returns the run so far. A seed that diverges is named in a `TrainingWarning`, and keeps
    its last finite policy.

    Args:
        env: An environment or an `MDP`.
        agent: The learning algorithm, such as `jaxrl.PPO()`.
        steps: The environment steps of each seed, rounded up to whole updates.
        seeds: A count, for the seeds 0, 1, ..., or a list of seeds.
        sweep: Lists of values for scalar parameters of the agent or the environment, by name.
        target: A seed stops once its score reaches this value and further episodes confirm it.
        eval_every: The steps between scores of the greedy policy. By default a run has up to 10
            scores, or 50 with a target.
        eval_episodes: The episodes in a score, or 0 for no scores.
        vectorize: Whether seeds and settings run under one `vmap`, as they do by default on an
            accelerator, or as separate calls, as on a CPU.
        wave: The number of seeds and settings that a host trains at a time. By default, as many
            as fit in memory.
        device: "cpu", "gpu" or "tpu". By default the accelerator, unless the run is so small or
            sequential that the CPU is faster.
        out: A directory for the run and its checkpoints. Repeating the call resumes the run, or
            returns it if it is finished. SIGTERM saves a checkpoint and exits.
        checkpoint_every: The steps between checkpoints. By default they are at least 30 seconds
            apart.
        progress: Whether to show progress on standard error.

    Returns:
        A `Run`, or a `TabularRun` for a tabular agent. Its arrays have an axis for each swept
        name, and then one for seeds.

    Raises:
        TypeError: `env` or `agent` has the wrong type, or the call is under a JAX transformation.
        ValueError: An argument is invalid, the agent does not support the environment, or `out`
            is in use or belongs to another job.
        MemoryError: One seed's state, or the results of all seeds, cannot fit in memory.
    """
    request = TrainingRequest(env, agent, steps, seeds, sweep, target, eval_every, eval_episodes)
    run = request.run(vectorize, wave, out, checkpoint_every, progress, device)
    for message in request.warning_messages:
        warnings.warn(message, TrainingWarning, stacklevel=2)
    return run
