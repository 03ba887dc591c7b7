import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.scaling import launch_hosts
from jaxrl.cli.hosts import select_local_devices

EARLY_SIGTERM = """
import os, signal, time
import jax
from jaxrl.runtime.signals import SignalHandler

jax.distributed.initialize(num_processes=1, process_id=0, cluster_detection_method="deactivate")
os.kill(os.getpid(), signal.SIGTERM)
with SignalHandler() as signals:
    signals.install(terminate=True)
    while not signals.stop:
        time.sleep(0.05)
"""


def collect_errors(hosts):
    try:
        return [host.communicate(timeout=200)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def test_sigterm_to_an_active_or_an_idle_host_stops_both(tmp_path):
    hosts = launch_hosts(["-m", "tests.training.signalled_host", str(tmp_path)], 2)
    for host, errors in zip(hosts, collect_errors(hosts), strict=True):
        assert (host.returncode, errors.count("exit status 143")) == (0, 2), errors


def test_a_sigterm_that_jax_recorded_is_not_lost():
    hosts = launch_hosts(["-c", EARLY_SIGTERM], 1)
    errors = collect_errors(hosts)
    assert hosts[0].returncode == 143, errors


@pytest.mark.parametrize(
    ("tasks_per_node", "local_index", "visible", "variables", "expected"),
    [
        ("1(x2)", 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("1(x2)", 0, "", {}, []),
        ("4(x2)", 2, "0,1,2,3", {}, [2]),
        ("2(x3),1", 1, "4,5,6,7", {}, [2, 3]),
        ("4(x2)", 3, "3", {}, [0]),
        ("2", 1, "2,3", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2", 1, "", {}, None),
        ("1(x2)", 0, "0,1", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ("", 0, "0,1", {}, None),
    ],
)
def test_tasks_divide_a_nodes_gpus(
    monkeypatch, tasks_per_node, local_index, visible, variables, expected
):
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURM_LOCALID": str(local_index)}
    monkeypatch.setattr(os, "environ", step | variables | {"CUDA_VISIBLE_DEVICES": visible})
    assert select_local_devices() == expected


@pytest.mark.parametrize(("status", "expected"), [(143, "requeue 7\n"), (0, ""), (2, "")])
def test_the_example_job_requeues_only_after_sigterm(status, expected):
    script = Path(__file__).parents[2] / "examples" / "job.sbatch"
    mocks = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7'
    result = subprocess.run(
        ["bash", "-c", f'{mocks}; source "$0"', script], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (status, expected)
