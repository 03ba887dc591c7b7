"""The cores and the memory that this process may use, which may be fewer than the machine has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    """One cgroup version's mount directory, file names, and reclaimable `memory.stat` entries."""

    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]


# Keyed by the controller in /proc/self/cgroup, which is empty for version 2.
_CGROUP_LAYOUTS = {
    "": _CgroupLayout(
        "", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
    "memory": _CgroupLayout(
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def get_core_count() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_total_memory() -> int:
    """Return the smallest memory limit in bytes: the machine's, a cgroup's or the Slurm job's."""
    return min(limit for limit, _ in _read_memory_limits())


def get_free_memory() -> int:
    """Return the bytes that can be allocated under every limit. Page cache counts as free."""
    return max(0, min(limit - used for limit, used in _read_memory_limits()))


def read_environment_count(variable: str) -> int:
    """Return the environment `variable`, or 0 if it is unset or not a non-negative integer."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process, with the bytes already charged to it."""
    import psutil

    machine = psutil.virtual_memory()
    yield machine.total, machine.total - machine.available
    for directory, layout in _list_cgroups():
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            if (limit := int((directory / layout.limit).read_text())) < machine.total:
                yield limit, _read_cgroup_usage(directory, layout)
    # Slurm can enforce its limit by polling, without a cgroup. A value of 0 means the whole node.
    if mebibytes := (
        read_environment_count("SLURM_MEM_PER_NODE")
        or read_environment_count("SLURM_MEM_PER_CPU")
        * (read_environment_count("SLURM_CPUS_ON_NODE") or get_core_count())
        or read_environment_count("SLURM_MEM_PER_GPU")
        * read_environment_count("SLURM_GPUS_ON_NODE")
    ):
        process = psutil.Process().memory_info()
        yield 2**20 * mebibytes, process.rss - getattr(process, "shared", 0)


def _list_cgroups() -> Iterator[tuple[Path, _CgroupLayout]]:
    """The directories of this process's memory cgroup and of all its ancestors."""
    paths: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    for controller, layout in _CGROUP_LAYOUTS.items():
        # A container may mount its own cgroup as the root, where the full path does not exist.
        leaf = Path(paths.get(controller, "").lstrip("/"))
        for cgroup in (leaf, *leaf.parents):
            yield _CGROUP_ROOT / layout.mount / cgroup, layout


def _read_cgroup_usage(directory: Path, layout: _CgroupLayout) -> int:
    """The cgroup's bytes that the kernel cannot reclaim, or 0 if they cannot be read."""
    try:
        usage = int((directory / layout.usage).read_text())
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return 0
    return max(0, usage - sum(int(statistics.get(name, 0)) for name in layout.reclaimable))
