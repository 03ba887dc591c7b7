"""XLA options for the CPU, where compilation and thread overhead dominate a small job."""

import functools
from typing import Any

import jax

from jaxrl.backend.devices import get_default_device
from jaxrl.runtime.resources import get_core_count

type CompilerOptions = dict[str, str | int | bool]

FAST_COMPILE_OPTIONS: CompilerOptions = {
    "xla_cpu_parallel_codegen_split_count": max(2, get_core_count())
}
_UNOPTIMIZED: CompilerOptions = {"xla_backend_optimization_level": 0}
_WIDE_VECTORS: CompilerOptions = {"xla_cpu_prefer_vector_width": 512}
# Passing a small network's work between threads costs more than it saves, and so does
# compiling each of its short reductions as several kernels.
_SINGLE_THREAD: CompilerOptions = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
}
# A loop that is compiled as one kernel cannot call a library for its long reductions.
_NO_LIBRARY_CALLS: CompilerOptions = {"xla_cpu_experimental_ynn_fusion_type": ""}
_MAX_SINGLE_THREAD_POLICY_BYTES = 2**21
_MAX_FAST_COMPILE_EPISODES = 64

# `jax.jit` for a function that only the host calls, as a nested `jit` accepts no options.
host_jit: Any = functools.partial(jax.jit, compiler_options=FAST_COMPILE_OPTIONS)


def get_initialization_options() -> CompilerOptions:
    """Return the default device's options for a program that runs only once."""
    return _restrict_to_cpu(FAST_COMPILE_OPTIONS | _UNOPTIMIZED)


def get_training_options(policy_bytes: int, runs_as_one_kernel: bool) -> CompilerOptions:
    """Return the default device's options for the training loop.

    Args:
        policy_bytes: The size of the policies that one call trains.
        runs_as_one_kernel: Whether the whole loop is compiled as one kernel.
    """
    options = dict(_WIDE_VECTORS)
    if runs_as_one_kernel or policy_bytes <= _MAX_SINGLE_THREAD_POLICY_BYTES:
        options |= _SINGLE_THREAD
    if runs_as_one_kernel:
        options |= _NO_LIBRARY_CALLS
    return _restrict_to_cpu(options)


def get_scoring_options(training_options: CompilerOptions, episode_count: int) -> CompilerOptions:
    """Return the default device's options for scoring a policy on `episode_count` episodes."""
    if episode_count > _MAX_FAST_COMPILE_EPISODES:
        return training_options
    return _restrict_to_cpu(training_options | FAST_COMPILE_OPTIONS)


def _restrict_to_cpu(options: CompilerOptions) -> CompilerOptions:
    return options if get_default_device().platform == "cpu" else {}
