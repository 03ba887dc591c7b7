"""From problem to policy on the perishable inventory, compilation included, beside mdpax.

    python -m benchmarks.inventory [--mdpax PYTHON] [--lives 4 5 6]

Each solve is a new process. Imports are not timed.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys

import numpy as np

from benchmarks.harness import describe_machine, time_call

TOLERANCE = 1e-4
# mdpax takes hours beyond this life, as jaxrl takes minutes without post-decision states.
LONGEST_SHARED = 5


def run_jaxrl(life, declared):
    import jaxrl
    from jaxrl.envs.finite.inventory import Inventory

    class Undeclared(Inventory):
        post_decision = jaxrl.FiniteEnv.post_decision

    solve = jaxrl.solve
    env_class = Inventory if declared else Undeclared
    seconds, best = time_call(lambda: solve(env_class(useful_life=life), tolerance=TOLERANCE))
    return seconds, best.policy.table


def run_mdpax(life):
    import jax
    from mdpax.problems.perishable_inventory.de_moor_single_product import (
        DeMoorSingleProductPerishable,
    )
    from mdpax.solvers import ValueIteration

    jax.config.update("jax_enable_x64", True)

    def solve():
        problem = DeMoorSingleProductPerishable(max_useful_life=life, issue_policy="lifo")
        solver = ValueIteration(problem, gamma=0.99, epsilon=2 * TOLERANCE, verbose=0)
        return np.asarray(solver.solve(max_iterations=10_000).policy).ravel()

    return time_call(solve)


SOLVERS = {
    "declared": lambda life: run_jaxrl(life, True),
    "undeclared": lambda life: run_jaxrl(life, False),
    "mdpax": run_mdpax,
}


def measure_in_process(python, solver, life):
    command = [python, "-m", "benchmarks.inventory", "--one", solver, "--lives", str(life)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mdpax")
    parser.add_argument("--lives", nargs="+", type=int, default=[4, 5, 6])
    parser.add_argument("--one", choices=SOLVERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        seconds, orders = SOLVERS[options.one](options.lives[0])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        return print(json.dumps([seconds, peak, orders.tolist()]))
    print(describe_machine(["jax"]), "\n")
    print("| Life | States | jaxrl, s | Peak, GB | Undeclared, s | mdpax, s | Ratio | Undeclared |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for life in options.lives:
        (jaxrl_seconds, peak, orders) = measure_in_process(sys.executable, "declared", life)
        others = []
        for python, solver in ((sys.executable, "undeclared"), (options.mdpax, "mdpax")):
            is_run = python and life <= LONGEST_SHARED
            seconds, _, peer_orders = (
                measure_in_process(python, solver, life) if is_run else (math.nan, 0, orders)
            )
            assert np.mean(np.equal(orders, peer_orders)) > 0.999
            others.append(seconds)
        figures = (jaxrl_seconds, peak, *others, others[1] / jaxrl_seconds, others[1] / others[0])
        cells = ("-" if math.isnan(figure) else f"{figure:.1f}" for figure in figures)
        print(f"| {life} | {11**life:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
