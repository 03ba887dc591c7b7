"""Initialising a multi-process job, such as one that Slurm's `srun` starts."""

import os
import re
import sys

from jaxrl.runtime.resources import read_environment_count


def initialize_distributed_job() -> None:
    """Connect to any other processes of the job. Only the primary process then prints."""
    process_count = (
        os.environ.get("JAX_NUM_PROCESSES") or os.environ.get("SLURM_STEP_NUM_TASKS") or "1"
    )
    if int(process_count) > 1:
        import jax

        # That service installs a SIGTERM handler which records the signal and lets the process run.
        jax.config.update("jax_enable_preemption_service", False)
        process_id = os.environ.get("JAX_PROCESS_ID")
        # JAX itself reads JAX_COORDINATOR_ADDRESS, or else asks Slurm.
        jax.distributed.initialize(
            num_processes=int(process_count),
            process_id=int(process_id) if process_id else None,
            local_device_ids=select_local_devices(),
        )
        if not is_primary_host():
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def select_local_devices() -> list[int] | None:
    """Return this Slurm task's visible GPU indices. Empty means all, and None JAX's default.

    JAX's default is the single GPU at index SLURM_LOCALID, however many the task was given.
    """
    task_count = _count_tasks_per_node()
    if not task_count or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    node_gpu_count = read_environment_count("SLURM_GPUS_ON_NODE")
    gpu_count = len(visible.split(",")) if visible else node_gpu_count
    # With --gpus-per-task or --gpu-bind, each task sees only its own GPUs, indexed from 0.
    gpus_per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    is_bound = 0 < gpu_count < max(task_count, node_gpu_count) or gpus_per_task == str(gpu_count)
    if task_count == 1 or is_bound:
        return list(range(gpu_count))
    task_gpu_count = gpu_count // task_count
    first_index = task_gpu_count * read_environment_count("SLURM_LOCALID")
    return list(range(first_index, first_index + task_gpu_count)) or None


def _count_tasks_per_node() -> int:
    """Return the maximum over nodes, as all processes need equally many devices; 0 if unknown."""
    if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        return max(map(int, counts))  # the format is "4(x2),3"
    node_count = read_environment_count("SLURM_STEP_NUM_NODES")
    return node_count and -(-read_environment_count("SLURM_STEP_NUM_TASKS") // node_count)


def is_primary_host() -> bool:
    """Return whether this process writes the results. JAX is imported only by this call."""
    from jaxrl.runtime.distributed import is_primary_process

    return is_primary_process()
