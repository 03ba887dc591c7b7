"""The average reward, finite horizons, batches and gradients, with every answer checked.

python -m benchmarks.objectives [average] [horizon] [batches] [gradients]
"""

import functools
import math
import statistics
import sys
import warnings

import jax
import numpy as np

import jaxrl
from benchmarks.harness import (
    describe_machine,
    measure_median_time,
    run_in_child,
    set_timeout,
    time_call,
    use_native_blas,
)
from benchmarks.peers import build_quantecon_model, list_mdpsolver_runs
from benchmarks.problems import dense, generate_problem, queue, sparse, tandem
from jaxrl.planning import pure

TOLERANCE = 1e-6
HORIZON = 200
MODELS = 10_000


def print_row(name, seconds, peer, note=""):
    print(
        f"| {name} | {seconds * 1e3:,.1f} | {peer * 1e3:,.1f}{note} | {peer / seconds:.1f} |",
        flush=True,
    )
    return peer / seconds


def print_summary(ratios):
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}, least {min(ratios):.1f}\n")


def time_average(run, problem, limit):
    """The seconds of one of MDPSolver's methods, if its values bracket the gain tightly."""
    run.prepare()
    set_timeout(limit)
    seconds, result = time_call(run.solve)
    set_timeout(0)
    values = run.values(result)
    if np.ptp(problem.backup(values, 1) - values) > 2.1 * TOLERANCE:
        return None
    return seconds if seconds > 1 else measure_median_time(run.solve, run.prepare, budget=0.4)[0]


def benchmark_average():
    print("| Problem | jaxrl | MDPSolver | Ratio |\n|---|--:|--:|--:|")
    rng = np.random.default_rng(1)
    ratios = []
    cases = [(dense, 500), (sparse, 10_000), (sparse, 200_000), (queue, 500), (tandem, 40)]
    for generator, size in cases:
        problem = generator(rng, size)
        best = (math.inf, "")
        solve = functools.partial(jaxrl.solve, problem.model(), average=True, progress=False)
        seconds, solution = measure_median_time(solve, solve)
        assert (
            abs(problem.backup(solution.values, 1) - solution.values - solution.gain).max()
            <= TOLERANCE
        )
        for name, run in list_mdpsolver_runs(problem, 1, TOLERANCE).items():
            if "gs" not in name:  # it has no Gauss-Seidel for this objective
                limit = min(3 * best[0] + 0.3, 30)
                peer_seconds = run_in_child(functools.partial(time_average, run, problem, limit))
                best = min(best, (peer_seconds or math.inf, name))
        ratios.append(print_row(f"{generator.__name__} {size:,}", seconds, best[0], f" {best[1]}"))
    print_summary(ratios)


def benchmark_horizon():
    from quantecon.markov import backward_induction

    print(f"| Problem, {HORIZON} steps | jaxrl | QuantEcon | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name in ("dense 500", "sparse 100,000", "maze 300", "queue 20,000", "racetrack R restart"):
        problem = generate_problem(name, 1)
        solve = functools.partial(jaxrl.solve, problem.model(), discount=0.999, horizon=HORIZON)
        model = build_quantecon_model(problem, 0.999)
        backward_induction(model, 1)
        seconds, solution = measure_median_time(solve, solve)
        peer, (values, _) = measure_median_time(
            functools.partial(backward_induction, model, HORIZON)
        )
        assert abs(solution.values - values).max() <= 1e-8
        ratios.append(print_row(name, seconds, peer))
    print_summary(ratios)


def benchmark_batches():
    print(f"| {MODELS:,} models of 50 states | jaxrl | QuantEcon | Ratio |\n|---|--:|--:|--:|")
    solve = jax.jit(jax.vmap(lambda p, r: pure.solve(pure.from_dense(p, r, 0.95))))
    for name, generator in (("dense", dense), ("5 successors", sparse)):
        rng = np.random.default_rng(1)
        problems = [generator(rng, 50, 4) for _ in range(MODELS)]
        arrays = [p.transitions if p.is_dense else p.transitions.toarray() for p in problems]
        transitions = np.array(arrays).reshape(MODELS, 50, 4, 50)
        rewards = np.array([problem.rewards for problem in problems])
        with jax.enable_x64(True):
            inputs = jax.device_put((transitions, rewards))
            call = functools.partial(lambda *x: jax.block_until_ready(solve(*x)), *inputs)
            seconds, solution = measure_median_time(call, call)
        peer, values = time_quantecon_loop(transitions, rewards, 0.95)
        assert abs(np.asarray(solution.values) - values).max() <= 2 * TOLERANCE
        print_row(f"`vmap`, {name}", seconds, peer)

    env = jaxrl.make("forest", size=50, discount=0.95)
    sweep = {"fire": np.linspace(0.01, 0.3, 100), "cut_reward": np.linspace(1, 20, MODELS // 100)}
    call = functools.partial(jaxrl.solve, env, sweep=sweep)
    call()
    seconds, solution = measure_median_time(call)
    transitions = np.zeros((100, MODELS // 100, 50, 2, 50))
    rewards = np.zeros((100, MODELS // 100, 50, 2))
    fire = sweep["fire"][:, None, None]
    transitions[..., 0, 0] = fire
    transitions[..., 1, 0] = 1
    transitions[..., range(50), 0, [*range(1, 50), 49]] = 1 - fire
    rewards[..., 1:, 1] = 1
    rewards[..., -1, 0] = 4
    rewards[..., -1, 1] = sweep["cut_reward"]
    peer, values = time_quantecon_loop(
        transitions.reshape(MODELS, 50, 2, 50), rewards.reshape(MODELS, 50, 2), 0.95
    )
    assert abs(solution.values.reshape(MODELS, 50) - values).max() <= 2 * TOLERANCE
    print_row("`sweep=`, forest", seconds, peer)
    print()


def time_quantecon_loop(transitions, rewards, discount):
    """The seconds and values of QuantEcon's faster method, over the models in turn."""
    from quantecon.markov import DiscreteDP

    def loop(method, count=MODELS):
        models = (
            DiscreteDP(r, p, discount) for p, r in zip(transitions[:count], rewards, strict=False)
        )
        return np.array([model.solve(method, epsilon=2 * TOLERANCE).v for model in models])

    fastest = min(
        ("pi", "mpi"), key=lambda m: measure_median_time(lambda: loop(m, 50), budget=0.2)[0]
    )
    return time_call(lambda: loop(fastest))


def benchmark_gradients():
    print("| Problem | By | Discount 0.99 | Horizon 50 | Average |\n|---|---|--:|--:|--:|")
    problems = {
        n: generate_problem(n, 1).model()
        for n in ("dense 2,000", "sparse 100,000", "maze 300", "queue 20,000")
    }
    problems |= {
        "racetrack": jaxrl.make("racetrack"),
        "inventory 4": jaxrl.make("inventory", useful_life=4),
    }
    objectives = ({"discount": 0.99}, {"discount": 0.99, "horizon": 50}, {"average": True})
    for name, problem in problems.items():
        is_episodic = name in ("maze 300", "racetrack")
        cells = [time_gradient(problem, objective) for objective in objectives[: 3 - is_episodic]]
        by = "rewards" if isinstance(problem, jaxrl.MDP) else "parameters"
        print(f"| {name} | {by} | {' | '.join(cells + ['-'] * is_episodic)} |", flush=True)


def time_gradient(problem, objective):
    """The milliseconds of a gradient, and their ratio to the solve's."""
    solve = functools.partial(jaxrl.solve, problem, progress=False, **objective)
    seconds, solution = measure_median_time(solve, solve)
    solution.gradient()
    extra, gradients = measure_median_time(solution.gradient)
    if "rewards" in gradients:
        assert abs((gradients["rewards"] * problem.rewards).sum() - solution.start_value) <= 1e-4
    return f"{extra * 1e3:,.1f} ({extra / seconds:.1f})"


if __name__ == "__main__":
    use_native_blas()
    warnings.filterwarnings("ignore", "os.fork")  # the children do not use JAX
    print(describe_machine(["jax", "quantecon", "mdpsolver"]), "\n")
    parts = {
        "average": benchmark_average,
        "horizon": benchmark_horizon,
        "batches": benchmark_batches,
        "gradients": benchmark_gradients,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
