"""`jaxrl.solve` beside its peers, with every answer checked. Prints a Markdown table."""

import argparse
import functools
import math
import statistics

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
from benchmarks.peers import PEERS, list_quantecon_runs
from benchmarks.problems import SUITE, dense, generate_problem, queue

# A peer's method is dropped once it has taken this many times the fastest peer's time, plus 0.3 s.
TIMEOUT_FACTOR = 3
FIRST_TIMEOUT = 60


def time_jaxrl(problem, discount, tolerance):
    """Seconds to build, for the first solve, a new model's and a warm one; and the true values."""
    solve = functools.partial(jaxrl.solve, discount=discount, tolerance=tolerance, progress=False)
    jaxrl.MDP.from_dense([[[1.0]]], [0.0])  # imports are not timed
    build, model = time_call(problem.model)
    first, _ = time_call(lambda: solve(model))
    warm, solution = measure_median_time(lambda: solve(model))
    fresh = min(time_call(functools.partial(solve, problem.model()))[0] for _ in range(2))
    # The reference is vouched for by plain NumPy: |V - V*| <= |TV - V| / (1 - discount).
    reference = solve(model, tolerance=tolerance / 20).values
    residual = abs(problem.backup(reference, discount) - reference).max()
    assert residual / (1 - discount) <= tolerance / 5, residual
    assert solution.converged and abs(solution.values - reference).max() <= 1.05 * tolerance
    return (build, first, fresh, warm), solution.method, reference


def time_method(run, reference, tolerance, limit):
    run.prepare()
    set_timeout(limit)
    seconds, result = time_call(run.solve)
    set_timeout(0)
    if abs(run.values(result) - reference).max() > 1.05 * tolerance:
        return None
    if seconds > 0.3 + 0.6 * (limit - 0.3):
        return seconds  # too far behind for repeats to matter
    return measure_median_time(run.solve, run.prepare, budget=0.4)[0]


def time_peer(peer, problem, discount, tolerance, reference, fastest):
    """The seconds and name of the peer's fastest method that is right."""
    best = (math.inf, "")
    for name, run in peer(problem, discount, tolerance).items():
        limit = min(TIMEOUT_FACTOR * min(fastest, best[0]) + 0.3, FIRST_TIMEOUT)
        seconds = run_in_child(functools.partial(time_method, run, reference, tolerance, limit))
        best = min(best, (seconds or math.inf, name))
    return best


def format_milliseconds(seconds):
    return "-" if math.isinf(seconds) else f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the problems whose names contain these words")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tolerance", type=float, default=1e-6)
    options = parser.parse_args()
    use_native_blas()
    print(describe_machine(["jax", "quantecon", "mdpsolver", "pymdptoolbox"]), "\n")
    for generator in (dense, queue):  # compile QuantEcon's kernels once, before any fork
        for run in list_quantecon_runs(generator(np.random.default_rng(0), 20), 0.9, 1e-3).values():
            run.solve()
    columns = [
        "Problem",
        "States",
        "Discount",
        "Build",
        "First",
        "New",
        "Warm",
        "Method",
        *PEERS,
        "Ratio",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    ratios = []
    fresh_ratios = []
    slow_ratios = []
    for name, (_, _, discounts) in SUITE.items():
        if options.only and not any(word in name for word in options.only):
            continue
        # This process forks, so it must not start JAX's threads itself.
        make = functools.partial(generate_problem, name, options.seed)
        problem = run_in_child(make) if "racetrack" in name else make()
        for discount in discounts:
            case = (problem, discount, options.tolerance)
            times, method, reference = run_in_child(functools.partial(time_jaxrl, *case))
            fastest = math.inf
            cells = []
            for peer in PEERS.values():
                result = run_in_child(functools.partial(time_peer, peer, *case, reference, fastest))
                seconds, label = result or (math.inf, "")
                fastest = min(fastest, seconds)
                cells.append(f"{format_milliseconds(seconds)} {label}".strip())
            ratios.append(fastest / times[-1])
            fresh_ratios.append(fastest / times[-2])
            slow_ratios += ratios[-1:] if fastest > 0.02 else []
            initials = "".join(word[0] for word in method.split("_"))
            row = [
                name,
                f"{len(reference):,}",
                str(discount),
                *map(format_milliseconds, times),
                initials,
            ]
            print(f"| {' | '.join([*row, *cells])} | {ratios[-1]:.1f} |", flush=True)
    print(f"\nTimes in ms. Geometric mean of the ratios: {statistics.geometric_mean(ratios):.1f}.")
    print(f"On a new model: {statistics.geometric_mean(fresh_ratios):.1f}.")
    print(f"Least ratio where the peer takes over 20 ms: {min(slow_ratios, default=math.nan):.1f}.")


if __name__ == "__main__":
    main()
