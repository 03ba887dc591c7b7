"""Peak memory to build and solve large models, as a multiple of their arrays. Linux only."""

import functools
import pathlib
import re
import tempfile

import numpy as np
import scipy.sparse

import jaxrl
from benchmarks import problems
from benchmarks.harness import describe_machine, run_in_child, time_call

CASES = {
    "dense 1,700 x 10": (lambda rng: problems.dense(rng, 1700), 0.99),
    "dense 4,000 x 10": (lambda rng: problems.dense(rng, 4000), 0.99),
    "sparse 800,000 x 4 x 5": (lambda rng: problems.sparse(rng, 800_000), 0.99),
    "sparse 5,000,000 x 4 x 3": (lambda rng: problems.sparse(rng, 5_000_000, 4, 3), 0.99),
    "maze 1,500": (lambda rng: problems.maze(rng, 1500), 0.999),
    "maze 1,500, undiscounted": (lambda rng: problems.maze(rng, 1500), 1.0),
    "queue 1,000,000": (lambda rng: problems.queue(rng, 1_000_000), 0.999),
}


def read_memory_status(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])


def write_problem(generator, path):
    matrix, rewards = generator(np.random.default_rng(1))
    dense = isinstance(matrix, np.ndarray)
    np.savez(path, rewards, *([matrix] if dense else [matrix.data, matrix.indices, matrix.indptr]))


def measure_peak_memory(path, discount):
    """Counts everything after start-up: the caller's own arrays, the model and the solve."""
    jaxrl.solve(problems.sparse(np.random.default_rng(0), 5000).model(), discount=0.9)
    before = read_memory_status("VmRSS")
    rewards, *parts = np.load(path).values()
    shape = (rewards.size, len(rewards))
    matrix = parts[0] if len(parts) == 1 else scipy.sparse.csr_array(tuple(parts), shape)
    problem = problems.Problem(matrix, rewards)
    seconds, solution = time_call(
        lambda: jaxrl.solve(problem.model(), discount=discount, progress=False)
    )
    peak = read_memory_status("VmHWM") - before
    residual = abs(problem.backup(solution.values, discount) - solution.values).max()
    assert solution.converged and residual <= 2 * solution.error_bound
    cells = [f"{problem.nbytes / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{peak / problem.nbytes:.2f}"]
    return [*cells, f"{before / 1e6:.0f}", f"{seconds:.1f}"]


def main():
    print(describe_machine(["jax"]), "\n")
    print("| Problem | Arrays, MB | Peak, MB | Ratio | Start-up, MB | Build and solve, s |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "arrays.npz")
        for name, (generator, discount) in CASES.items():
            run_in_child(functools.partial(write_problem, generator, path))
            cells = run_in_child(functools.partial(measure_peak_memory, path, discount))
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
