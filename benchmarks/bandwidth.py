"""A full dense Bellman sweep, against the fastest plain read of the same memory."""

import functools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks import problems
from benchmarks.harness import describe_machine, time_call, use_native_blas
from jaxrl.planning.bellman import Model, backup

ROUNDS = 9


def measure_bandwidths(states, pool):
    """Median GB/s of each reader, taking turns so that all meet the same noise."""
    problem = problems.dense(np.random.default_rng(1), states)
    mdp = problem.model()
    values = np.random.default_rng(2).random(states)
    model = jax.device_put(Model(mdp.transitions.on_device, mdp.rewards, 0.99))
    flat = mdp.transitions.weights.reshape(-1, states)
    sweep = jax.jit(backup)
    total = jax.jit(lambda array: array.sum())
    np.testing.assert_allclose(sweep(model, values)[0], problem.backup(values, 0.99))
    readers = {
        "sweep": lambda: jax.block_until_ready(sweep(model, values)),
        "NumPy max on all cores": lambda: list(
            pool.map(np.max, np.array_split(flat, os.cpu_count()))
        ),
        "XLA sum": lambda: total(model.transitions.weights).block_until_ready(),
        "BLAS product": functools.partial(np.dot, flat, values),
    }
    speeds = {name: [] for name in readers}
    for _ in range(ROUNDS):
        for name, reader in readers.items():
            # Repeats outlast the spinning threads of the previous reader.
            speeds[name].append(
                flat.nbytes / 1e9 / min(time_call(reader)[0] for _ in range(40_000 // states))
            )
    return {name: statistics.median(samples) for name, samples in speeds.items()}


def main():
    use_native_blas()
    print(describe_machine(["jax", "numpy"]), "\n")
    print("| States x 10 actions | Sweep, GB/s | Fastest read, GB/s | Share |\n|---|---|---|---|")
    with jax.enable_x64(True), ThreadPoolExecutor(os.cpu_count()) as pool:
        for states in (2000, 4000):
            speeds = measure_bandwidths(states, pool)
            sweep = speeds.pop("sweep")
            name = max(speeds, key=speeds.get)
            best = speeds[name]
            print(f"| {states:,} | {sweep:.1f} | {best:.1f} ({name}) | {sweep / best:.0%} |")


if __name__ == "__main__":
    main()
