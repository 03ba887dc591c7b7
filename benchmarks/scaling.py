"""A seed sweep in one and in two single-core processes; and what checkpoints cost. Linux only."""

import os
import socket
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import describe_machine, time_call

SWEEP = "train CartPole-v1 ppo --seeds {} --steps 1e6"


def launch_hosts(arguments, count, cores=None, **environment):
    """`count` processes of one job, on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = os.environ | environment | {"JAX_COORDINATOR_ADDRESS": address}
    shared |= {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": str(count)}
    return [
        subprocess.Popen(
            [*(["taskset", "-c", str(cores[number])] if cores else []), sys.executable, *arguments],
            env=shared | {"JAX_PROCESS_ID": str(number)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(count)
    ]


def time_sweep(count, seeds):
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as cache:
        start_time = time.perf_counter()
        arguments = ["-m", "jaxrl", *SWEEP.format(seeds).split()]
        hosts = launch_hosts(arguments, count, cores, JAX_COMPILATION_CACHE_DIR=cache)
        printed, *_ = [host.communicate()[0] for host in hosts]
        assert not any(host.returncode for host in hosts)
        return time.perf_counter() - start_time, next(
            x for x in printed.split("\n") if "score" in x
        )


def measure_checkpoint_time():
    """The seconds spent on checkpoints, and in all, with replay buffers of 400 MB."""
    import jaxrl
    from jaxrl.training.driver import Driver

    durations = []
    save = Driver._save_checkpoint
    Driver._save_checkpoint = lambda *args: durations.append(time_call(lambda: save(*args))[0])
    agent = jaxrl.DQN(buffer_size=10**6)
    with tempfile.TemporaryDirectory() as out:
        options = {"steps": 1_500_000, "seeds": 8, "out": out, "progress": False}
        seconds, _ = time_call(lambda: jaxrl.train(jaxrl.make("CartPole-v1"), agent, **options))
    return len(durations), sum(durations), seconds


def main():
    print(describe_machine(["jax"]))
    for seeds in (16, 32):
        (one, first) = time_sweep(1, seeds)
        (two, second) = time_sweep(2, seeds)
        assert first == second
        print(f"{seeds} seeds: {one:.1f} s in one process, {two:.1f} s in two: {one / two:.2f}")
    count, durations, seconds = measure_checkpoint_time()
    print(
        f"{count} checkpoints took {durations:.2f} s of {seconds:.1f} s: {durations / seconds:.1%}"
    )


if __name__ == "__main__":
    main()
