"""The peers. Each turns a problem into its own model, and offers a run for each of its methods."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

MAX_ITERATIONS = 10**7


class Run(NamedTuple):
    """Only `solve` is timed. `prepare` resets the model; `values` reads the answer."""

    solve: Callable
    values: Callable
    prepare: Callable = lambda: None


def build_quantecon_model(problem, discount):
    from quantecon.markov import DiscreteDP

    # The state-action form is the faster one for dense models too: one flat product a sweep.
    states, actions = np.indices(problem.rewards.shape).reshape(2, -1)
    matrix = problem.transitions.reshape(len(states), -1)
    return DiscreteDP(problem.rewards.ravel(), matrix, discount, states, actions)


def list_quantecon_runs(problem, discount, tolerance):
    model = build_quantecon_model(problem, discount)

    def run(method, **options):
        options |= {
            "epsilon": 2 * tolerance,
            "max_iter": MAX_ITERATIONS,
        }  # its values are within epsilon / 2
        return Run(lambda: model.solve(method, **options), lambda result: result.v)

    runs = {f"mpi k={k}": run("mpi", k=k) for k in (20, 10, 5, 2, 50, 200)}
    return runs | {"pi": run("pi"), "vi": run("vi")}


def list_mdpsolver_runs(problem, discount, tolerance):
    """At discount 1, for the average reward."""

    num_states, num_actions = problem.rewards.shape
    if problem.nbytes > 2**30:
        return {}  # its input is nested Python lists, which would not fit in memory
    if problem.is_dense:
        arrays = {"tranMatWithZeros": problem.transitions.tolist()}
    else:
        matrix = problem.transitions
        bounds = problem.transitions.indptr.tolist()

        def nest(entries):
            rows = [entries[a:b] for a, b in itertools.pairwise(bounds)]
            return [rows[s * num_actions : (s + 1) * num_actions] for s in range(num_states)]

        arrays = {
            "tranMatProbs": nest(matrix.data.tolist()),
            "tranMatColumns": nest(matrix.indices.tolist()),
        }
    rewards = problem.rewards.tolist()
    latest = {}

    def prepare():
        # A second solve of one model would start from the first one's answer.
        latest["model"] = list_mdpsolver_runs.model()
        latest["model"].mdp(discount=min(discount, 0.999999), rewards=rewards, **arrays)

    def run(**options):
        options["criterion"] = "average" if discount == 1 else "discounted"
        return Run(
            lambda: latest["model"].solve(tolerance=tolerance, makeFinalCheck=False, **options),
            lambda _: np.array(latest["model"].getValueVector()),
            prepare,
        )

    return {
        "mpi k=10": run(algorithm="mpi", parIterLim=10),
        "mpi k=100": run(algorithm="mpi"),
        "mpi k=10 serial": run(algorithm="mpi", parIterLim=10, parallel=False),
        "mpi gs": run(algorithm="mpi", update="gs"),
        "pi": run(algorithm="pi"),
        "vi": run(algorithm="vi"),
        "vi gs": run(algorithm="vi", update="gs"),
    }


def list_pymdptoolbox_runs(problem, discount, tolerance):
    from mdptoolbox import mdp

    num_states, num_actions = problem.rewards.shape
    if num_states > 12_000:
        return {}  # it makes a dense S x S matrix of each policy
    if problem.is_dense:
        matrices = np.ascontiguousarray(problem.transitions.transpose(1, 0, 2))
    else:
        matrices = [
            scipy.sparse.csr_matrix(problem.transitions[a::num_actions]) for a in range(num_actions)
        ]
    mdp._util.check = lambda *_: None  # the check is dense too, and is not timed anyway
    latest = {}

    def corrected(_):
        # It stops on the span without shifting its values; do that for it, untimed.
        values = np.array(latest["solver"].V)
        change = problem.backup(values, discount) - values
        return values + change + discount / (1 - discount) * (change.min() + change.max()) / 2

    def run(solver, **options):
        def prepare():
            latest["solver"] = solver(matrices, problem.rewards, discount, **options)

        return Run(lambda: latest["solver"].run(), corrected, prepare)

    modified = mdp.PolicyIterationModified
    runs = {f"mpi k={k}": run(modified, epsilon=tolerance, max_iter=k) for k in (10, 100)}
    runs["pi"] = run(mdp.PolicyIteration, max_iter=MAX_ITERATIONS)
    mdp.ValueIteration._boundIter = lambda *_: None  # a slow estimate of max_iter
    return runs | {"vi": run(mdp.ValueIteration, epsilon=tolerance, max_iter=MAX_ITERATIONS)}


PEERS = {
    "QuantEcon": list_quantecon_runs,
    "MDPSolver": list_mdpsolver_runs,
    "pymdptoolbox": list_pymdptoolbox_runs,
}
