"""The distribution of a run's trials over hosts and devices, in waves that fit in memory."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.backend.sharding import ROW_AXIS
from jaxrl.backend.tuning import get_wave_memory_budget, list_global_devices, list_local_devices
from jaxrl.core.memory import get_device_memory
from jaxrl.training.loop import Job

TRIAL_AXIS = "trials"
# One trial is split across devices only if each device gets this many environment instances.
_MIN_ENVS_PER_DEVICE = 32


class Layout(NamedTuple):
    """This process's part of a run.

    Attributes:
        batches: The indices [G] of the trials in each group that one call advances.
        width: Under `vmap`, the size to which each group is padded; otherwise None.
        mesh: The local devices over `TRIAL_AXIS`, or all hosts' devices over one trial's
            `ROW_AXIS`, or None for a single device.
        max_active_groups: The number of groups whose state is in memory at a time.
        writer_count: The number of processes that have trials to save.
    """

    batches: list[np.ndarray]
    width: int | None = None
    mesh: Mesh | None = None
    max_active_groups: int = 1
    writer_count: int = 1

    @property
    def is_data_parallel(self) -> bool:
        """Whether all devices work on the run's only trial."""
        return self.mesh is not None and ROW_AXIS in self.mesh.axis_names


def create_layout(
    job: Job, trial_count: int, trial_bytes: float, is_vectorized: bool, wave_size: int | None
) -> Layout:
    """Assign trials to this process. The same hardware always gives the same layout.

    Args:
        job: The job of any one trial.
        trial_count: The number of trials over all processes.
        trial_bytes: The memory that one trial needs.
        is_vectorized: Whether trials run under `vmap`.
        wave_size: The maximum number of concurrent trials; None for as many as fit in memory.
    """
    global_devices = list_global_devices()
    envs_per_device, remainder = divmod(job.agent.num_envs, len(global_devices))
    if (
        trial_count == 1
        and len(global_devices) > 1
        and job.agent.is_data_parallel
        and envs_per_device >= _MIN_ENVS_PER_DEVICE
        and not remainder
    ):
        return Layout([np.arange(1)], mesh=Mesh(np.array(global_devices), (ROW_AXIS,)))
    trials = np.array_split(np.arange(trial_count), jax.process_count())[jax.process_index()]
    devices = list_local_devices()[: max(len(trials), 1)]
    writer_count = min(trial_count, jax.process_count())
    budget_bytes = get_wave_memory_budget(get_device_memory(), len(devices))
    wave_size = wave_size or max(1, int(budget_bytes / trial_bytes))
    if not (is_vectorized and len(trials)):
        return Layout(list(trials[:, None]), max_active_groups=wave_size, writer_count=writer_count)
    batches = np.array_split(trials, -(-len(trials) // wave_size))
    devices = devices[: len(batches[0])]
    mesh = Mesh(np.array(devices), (TRIAL_AXIS,)) if len(devices) > 1 else None
    width = -(-len(batches[0]) // len(devices)) * len(devices)
    return Layout(batches, width, mesh, writer_count=writer_count)
