"""Bounds against time on `.pomdp` files, beside a plain NumPy Perseus (Spaan and Vlassis, 2005)."""

import argparse
import resource
import time
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks.harness import describe_machine, run_in_child, time_call, use_native_blas


def run_perseus(path, seconds, count):
    """Seconds and the lower bound after each stage [N, 2], on `count` beliefs from random walks."""
    from jaxrl.formats.pomdp_reader import read_pomdp

    _, discount, start, matrix, emissions, outcome_rewards = read_pomdp(path)
    start_time = time.perf_counter()
    random = np.random.default_rng(0)
    num_actions, size, num_observations = emissions.shape
    rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
    outcome_rewards = (emissions[rows % num_actions, matrix.indices] * outcome_rewards).sum(1)
    rewards = np.bincount(rows, matrix.data * outcome_rewards).reshape(size, num_actions).T
    moves = [matrix[a::num_actions] for a in range(num_actions)]
    moves = [scipy.sparse.csr_array(m) if size > 200 else m.toarray() for m in moves]
    beliefs = [start]
    while len(beliefs) < count:
        action = random.integers(num_actions)
        joint = ((beliefs[-1] if len(beliefs) % 50 else start) @ moves[action])[
            :, None
        ] * emissions[action]
        observation = random.choice(num_observations, p=joint.sum(0) / joint.sum())
        beliefs.append(joint[:, observation] / joint[:, observation].sum())
    beliefs = np.array(beliefs)
    vectors = np.full((1, size), rewards.min() / (1 - discount))

    def backup(belief):
        joint = np.array([belief @ move for move in moves])[:, :, None] * emissions
        chosen = (vectors @ joint).argmax(1)
        next_value = np.einsum("aos,aso->as", vectors[chosen], emissions)
        options = rewards + discount * np.array(
            [m @ v for m, v in zip(moves, next_value, strict=True)]
        )
        return options[(options @ belief).argmax()]

    history = []
    change = np.inf
    while time.perf_counter() - start_time < seconds and change > 1e-3 * (1 - discount):
        scores = beliefs @ vectors.T
        before = scores.max(1)
        after = np.full(count, -np.inf)
        retained = []
        while len(waiting := np.flatnonzero(after < before - 1e-12)):
            point = random.choice(waiting)
            vector = backup(beliefs[point])
            retained.append(
                vector
                if vector @ beliefs[point] > before[point]
                else vectors[scores[point].argmax()]
            )
            after = np.maximum(after, beliefs @ retained[-1])
        vectors = np.array(retained)
        change = (after - before).max() if len(history) > 20 else np.inf
        history.append((time.perf_counter() - start_time, after[0]))
    return np.array(history)


def run_jaxrl(path, seconds):
    import jaxrl

    warnings.simplefilter("ignore", jaxrl.ConvergenceWarning)
    load = jaxrl.load
    solve = jaxrl.solve
    loading, model = time_call(lambda: load(path))
    solution = solve(model, time_limit=seconds, progress=False)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    score = jaxrl.evaluate(model, solution.policy, episodes=1000)
    return loading, solution.history, memory, score.interval


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--beliefs", type=int, default=1000, help="for Perseus")
    parser.add_argument("--plot", default="pomdps.png")
    options = parser.parse_args()
    use_native_blas()
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(options.files), 3.6), layout="constrained")
    print(describe_machine(["jax", "numpy"]))
    print(
        "| File | Load | Time | Lower | Upper | Simulated | Memory | Perseus | Reached in | Ratio |"
    )
    for axes, path in zip(
        figure.subplots(1, len(options.files), squeeze=False)[0], options.files, strict=True
    ):
        loading, history, memory, (low, high) = run_in_child(
            lambda p=path: run_jaxrl(p, options.seconds)
        )
        peer = run_in_child(lambda p=path: run_perseus(p, options.seconds, options.beliefs))
        # Each is timed to within the tolerance of Perseus's last bound.
        threshold = peer[-1, 1] - 1e-3
        jaxrl_seconds, peer_seconds = (
            np.append(h[h[:, 1] >= threshold, 0], np.inf)[0] for h in (history, peer)
        )
        seconds, lower, upper = history[-1]
        print(
            f"| {path.stem} | {loading:.2f} s | {seconds:.1f} s | {lower:.4f} | {upper:.4f} "
            f"| {low:.3f} to {high:.3f} | {memory:.1f} GB "
            f"| {peer[-1, 1]:.4f} in {peer_seconds:.2f} s "
            f"| {jaxrl_seconds:.2f} s | {peer_seconds / jaxrl_seconds:.1f} |",
            flush=True,
        )
        axes.step(*history[:, [0, 2]].T, where="post", color="#e6550d", label="jaxrl, upper")
        axes.step(*history[:, :2].T, where="post", color="#3182bd", label="jaxrl, lower")
        axes.step(*peer.T, where="post", color="#636363", label="Perseus, lower")
        span = history[0, 2] - min(lower, threshold) + abs(lower) / 10
        axes.set(xscale="log", xlabel="seconds", ylabel="value at the start", title=path.stem)
        axes.set_ylim(lower - span, history[0, 2] + span / 10)
        axes.legend(loc="lower right")
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
