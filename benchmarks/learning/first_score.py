"""Seconds from the start of a process to a policy that meets the target.

    python -m benchmarks.learning.first_score --rejax PYTHON [PYTHON ...] --sb3 PYTHON

Each library uses its own tuned settings. The JAX ones run twice, first with an empty compilation
cache and then with the cache that the first run left.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import describe_machine, time_call, use_native_blas
from benchmarks.learning.cases import TARGETS

JAXRL_AGENTS = {
    "CartPole-v1": "ppo",
    "Acrobot-v1": "ppo",
    "Pendulum-v1": "ppo --preset",
}


def time_command(command, cache=""):
    """How long the command takes; infinite if it misses the target."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    elapsed, done = time_call(
        lambda: subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    )
    if not done.stdout:
        raise RuntimeError(done.stderr)
    answer = json.loads(done.stdout)
    return elapsed if answer.get("met") or answer.get("status") == ["target"] else math.inf


def time_cold_and_cached(command):
    with tempfile.TemporaryDirectory() as cache:
        return time_command(command, cache), time_command(command, cache)


def measure_libraries(env, seed, options):
    """jaxrl's two times, the best rejax's two, and that of Stable-Baselines3."""

    def peer(python, script):
        return [python, "-m", f"benchmarks.learning.{script}", "first_score", env, str(seed)]

    jaxrl_arguments = (
        f"-m jaxrl train {env} {JAXRL_AGENTS[env]} "
        f"--target {TARGETS[env]} --seed-list {seed} --json"
    )
    jaxrl_seconds = time_cold_and_cached([sys.executable, *jaxrl_arguments.split()])
    rejax = [time_cold_and_cached(peer(python, "run_rejax")) for python in options.rejax] or [
        (math.nan,) * 2
    ]
    sb3 = time_command(peer(options.sb3, "run_sb3")) if options.sb3 else math.nan
    return (*jaxrl_seconds, *map(min, zip(*rejax, strict=True)), sb3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rejax", nargs="*", default=[])
    parser.add_argument("--sb3")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(["jax", "flax"]), end="\n\n")
    print("| Problem | jaxrl | Again | rejax | Again | SB3 | To rejax | Again | To SB3 |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for env in TARGETS:
        rows = [measure_libraries(env, seed, options) for seed in range(options.seeds)]
        print(*(" ".join(f"{time:.1f}" for time in row) for row in rows), sep="; ", file=sys.stderr)
        times = list(map(statistics.median, zip(*rows, strict=True)))
        ratios = times[2] / times[0], times[3] / times[1], times[4] / times[0]
        print(f"| {env} | {' | '.join(f'{x:.1f}' for x in (*times, *ratios))} |", flush=True)


if __name__ == "__main__":
    use_native_blas()
    main()
