"""Warm steps a second through `train`, beside rejax on equal work.

    python -m benchmarks.learning.throughput --rejax PYTHON [PYTHON ...] [--cases ppo-4 ...]

Each PYTHON has a release of rejax. They take turns with jaxrl, and the fastest counts.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess

import jax
import jax.numpy as jnp

import jaxrl
from benchmarks.harness import describe_machine, measure_median_time, time_call, use_native_blas
from benchmarks.learning.cases import BUFFER_SIZE, CASES, LEARNING_RATE, LEARNING_STARTS, TAU
from jaxrl.agents.registry import get_agent_class


def create_equal_work_agent(case):
    """The agent without what rejax lacks by default: normalisers, n-step returns and annealing."""
    settings = {"num_envs": case.num_envs, "learning_rate": LEARNING_RATE, "anneal": False}
    settings |= {"normalize_observations": False, "max_grad_norm": None}
    settings |= {"normalize_values" if case.agent == "ppo" else "normalize_rewards": False}
    if case.batch_size:
        settings |= {"batch_size": case.batch_size, "buffer_size": BUFFER_SIZE, "n_step": 1}
        settings |= {"learning_starts": LEARNING_STARTS, "tau": TAU, "gradient_steps": 1}
    else:
        settings |= {"num_epochs": case.num_epochs, "num_minibatches": case.num_minibatches}
    if case.agent == "dqn":
        settings |= {"target_update_interval": case.num_envs, "double": True}
    return get_agent_class(case.agent)(num_steps=case.num_steps, hidden=(64, 64), **settings)


def measure_matmul_rate():
    """Float32 operations a second, with every core multiplying matrices in its own cache."""

    @jax.jit
    def multiply(rows, matrix):
        return jax.lax.fori_loop(0, 5000, lambda _, rows: rows @ matrix, rows)

    def on_every_core(size):
        inputs = jnp.ones((128, size)), jnp.eye(size)
        list(pool.map(lambda _: multiply(*inputs).block_until_ready(), range(os.cpu_count())))

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        seconds = {n: measure_median_time(lambda n=n: on_every_core(n))[0] for n in (64, 128, 256)}
    return max(os.cpu_count() * 5000 * 2 * 128 * n**2 / time for n, time in seconds.items())


def measure_training_rates(case, seeds, pythons, repeats):
    """The median rates of jaxrl and of the fastest rejax."""
    env = jaxrl.make(case.env)
    agent = create_equal_work_agent(case)

    def measure_jaxrl():
        options = {"steps": case.steps, "seeds": seeds, "eval_episodes": 0, "progress": False}
        seconds, run = time_call(lambda: jaxrl.train(env, agent, **options))
        assert (run.status == "finished").all()
        return run.steps.sum() / seconds

    def measure_rejax(peer):
        print(file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())["rate"]

    command = ["-m", "benchmarks.learning.run_rejax", "throughput", case.name, str(seeds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(subprocess.Popen([p, "-W", "ignore", *command], **pipes))
            for p in pythons
        ]
        jaxrl.train(env, agent, steps=LEARNING_STARTS, eval_episodes=0, progress=False)
        for peer in peers:
            peer.stdout.readline()
        rounds = [[measure_jaxrl(), *map(measure_rejax, peers)] for _ in range(repeats)]
    jaxrl_rate, *others = map(statistics.median, zip(*rounds, strict=True))
    return jaxrl_rate, max(others, default=float("nan"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rejax", nargs="*", default=[])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    peak = measure_matmul_rate()
    ratios = []
    print(f"{describe_machine(['jax', 'flax'])}; matrix products at {peak / 1e9:.0f} GFLOP/s\n")
    print("| Agent | Instances | Seeds | jaxrl | rejax | Ratio | Share of matrix rate |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in map(CASES.get, options.cases):
        for seeds in options.seeds:
            jaxrl_rate, peer = measure_training_rates(case, seeds, options.rejax, options.repeats)
            ratios.append(jaxrl_rate / peer)
            print(
                f"| {case.agent.upper()} | {case.num_envs:,} | {seeds} | "
                f"{jaxrl_rate / 1e3:,.0f}k | {peer / 1e3:,.0f}k | {jaxrl_rate / peer:.2f} | "
                f"{jaxrl_rate * case.flops_per_step / peak:.0%} |",
                flush=True,
            )
    if options.rejax:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    use_native_blas()
    main()
