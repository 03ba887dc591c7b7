import os
import types

import psutil
import pytest

from jaxrl.runtime import resources

MIB = 2**20


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """A machine of 8,000 MiB with 6,000 available, and a process with 300 MiB of private memory."""
    memory = types.SimpleNamespace(total=8000 * MIB, available=6000 * MIB)
    process = types.SimpleNamespace(rss=350 * MIB, shared=50 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: process)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def write_files(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")

    return write_files


def get_mebibytes():
    return resources.get_total_memory() / MIB, resources.get_free_memory() / MIB


def test_every_ancestor_of_a_version_2_cgroup_limits_memory(write_cgroups):
    assert get_mebibytes() == (8000, 6000)
    files = {"membership": "0::/job/step/task", "job/step/task/memory.max": "max"}
    for name, limit, usage, cache in (("job", 2000, 1900, 200), ("job/step", 1000, 900, 400)):
        files[f"{name}/memory.max"] = limit * MIB
        files[f"{name}/memory.current"] = usage * MIB
        files[f"{name}/memory.stat"] = f"active_file {cache * MIB}\ninactive_file {cache * MIB}"
    write_cgroups(files)
    assert get_mebibytes() == (1000, 500)


@pytest.mark.parametrize("directory", ["memory/docker/a1", "memory"])
def test_a_version_1_cgroup_limits_memory(write_cgroups, directory):
    write_cgroups(
        {
            "membership": "5:cpu,cpuacct:/\n4:memory:/docker/a1\n0::/",
            f"{directory}/memory.limit_in_bytes": 1000 * MIB,
            f"{directory}/memory.usage_in_bytes": 950 * MIB,
            f"{directory}/memory.stat": f"inactive_file 0\ntotal_inactive_file {700 * MIB}",
        }
    )
    assert get_mebibytes() == (1000, 750)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": 500}, (500, 200)),
        ({"MEM_PER_NODE": 100}, (100, 0)),
        ({"MEM_PER_NODE": 0}, (8000, 6000)),
        ({"MEM_PER_CPU": 400, "CPUS_ON_NODE": 3}, (1200, 900)),
        ({"MEM_PER_GPU": 1000, "GPUS_ON_NODE": 2}, (2000, 1700)),
    ],
)
def test_slurm_limits_memory(write_cgroups, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert get_mebibytes() == expected
