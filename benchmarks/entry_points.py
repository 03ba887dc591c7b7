"""Every entry point, from Python and the command line, first call and warm, ranked by its gap.

    python -m benchmarks.entry_points [ENTRY_POINT ...]

The gap is the warm time over that of a plain peer doing the same, or of the hardware's limit.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from benchmarks.harness import (
    describe_machine,
    measure_median_time,
    run_in_child,
    time_call,
    use_native_blas,
)

STATES = {"small": 37, "large": 150_000}
ROWS = {"small": 900, "large": 3_000_000}
DISCOUNT = 0.97
ACTIONS = 3


def build_ring_model(size):
    """A model that no other benchmark has: three near successors and one anywhere."""
    random = np.random.default_rng(7)
    rows = np.arange(size * ACTIONS)
    successors = (rows[:, None] // ACTIONS + random.integers(-9, 10, (len(rows), 4))) % size
    successors[:, 0] = random.integers(size, size=len(rows))
    entries = (
        random.dirichlet(np.ones(4), len(rows)).ravel(),
        (rows.repeat(4), successors.ravel()),
    )
    return scipy.sparse.csr_array(entries, shape=(len(rows), size)), random.normal(
        size=(size, ACTIONS)
    )


def write_inputs(size):
    import pandas as pd

    import jaxrl

    model = jaxrl.MDP.from_sparse(*build_ring_model(STATES[size]), discount=DISCOUNT)
    model.save("model.npz")
    jaxrl.solve(model).save("solution.npz")
    hidden = jaxrl.MDP.from_sparse(*build_ring_model(min(STATES[size], 5000)), discount=DISCOUNT)
    jaxrl.POMDP.from_mdp(hidden, np.eye(4)[np.arange(hidden.num_states) % 4]).save("model.pomdp")
    random = np.random.default_rng(7)
    count = ROWS[size]
    walk = np.char.add("bay ", (random.integers(-2, 3, count + 1).cumsum() % 300).astype(str))
    columns = {"state": walk[:-1], "action": random.choice(["hold", "lift"], count)}
    columns |= {"reward": random.integers(9, size=count), "next_state": walk[1:]}
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    Path("experiment.toml").write_text(
        f"steps = {get_step_count(size)}\n"
        'environments = ["Acrobot-v1"]\nagents = ["ppo"]\nseeds = 2'
    )


def get_step_count(size):
    return 10_240 if size == "small" else 409_600


def solve_with_quantecon(model, rewards):
    from quantecon.markov import DiscreteDP

    pairs = np.divmod(np.arange(rewards.size), ACTIONS)
    problem = DiscreteDP(rewards.ravel(), scipy.sparse.csr_matrix(model), DISCOUNT, *pairs)
    return problem.solve("mpi", epsilon=1e-6, max_iter=10_000)


def evaluate_with_scipy(model, rewards, probabilities):
    size = len(rewards)
    mix = scipy.sparse.csr_array(
        (probabilities.ravel(), np.arange(probabilities.size), np.arange(size + 1) * ACTIONS)
    )
    system = scipy.sparse.eye_array(size) - DISCOUNT * (mix @ model)
    return scipy.sparse.linalg.bicgstab(system, (probabilities * rewards).sum(1), rtol=1e-12)[0]


def run_python_td(episodes):
    values = {}
    for episode in episodes:
        for (state, reward), (next_state, _) in zip(
            episode, [*episode[1:], (None, 0)], strict=True
        ):
            value = values.get(state, 0.0)
            values[state] = value + 0.1 * (reward + 0.9 * values.get(next_state, 0.0) - value)
    return values


def build_cases(size):
    """For each entry point: a call, the peer's name and call (or seconds), and a command."""
    import jax
    import pandas as pd

    import jaxrl
    from benchmarks.envs import STEPS, step_with_gymnasium

    moves, rewards = build_ring_model(STATES[size])
    count = 16 if size == "small" else 1024
    steps = get_step_count(size)
    uniform = np.full(rewards.shape, 1 / ACTIONS)
    changed = rewards + np.eye(ACTIONS)[0]
    random = np.random.default_rng(7)
    episodes = [
        [(int(s), 1.0) for s in random.integers(50, size=30)] for _ in range(ROWS[size] // 300)
    ]

    def model():
        return jaxrl.MDP.from_sparse(moves, rewards, discount=DISCOUNT)

    def solve_with_peer(rewards=rewards):
        return solve_with_quantecon(moves, rewards).sigma

    def evaluate_with_peer(actions, rewards=rewards):
        return evaluate_with_scipy(moves, rewards, np.eye(ACTIONS)[actions])

    def estimate_matmul_seconds():
        from benchmarks.learning.cases import Case
        from benchmarks.learning.throughput import measure_matmul_rate

        return (
            2
            * steps
            * Case("ppo", "CartPole-v1", steps, 16, 64, 4).flops_per_step
            / measure_matmul_rate()
        )

    def rollout():
        env = jaxrl.make("CartPole-v1")
        key = jax.random.key(0)
        return jax.block_until_ready(
            jaxrl.rollout(env, None, key, num_envs=count, num_steps=STEPS[count])
        )

    def run():
        with tempfile.TemporaryDirectory() as out:
            return jaxrl.run("experiment.toml", out=out, progress=False)

    def train():
        return jaxrl.train(
            jaxrl.make("Acrobot-v1"), jaxrl.PPO(), steps=steps, seeds=2, progress=False
        )

    def write_with_pandas():
        saved = np.load("solution.npz")
        columns = {
            "state": np.arange(len(rewards)),
            "action": saved["policy"],
            "value": saved["values"],
        }
        pd.DataFrame(columns).to_csv("theirs.csv", index=False)

    def group_with_pandas():
        return (
            pd.read_csv("log.csv")
            .groupby(["state", "action", "next_state"])
            .reward.agg(["size", "mean"])
        )

    def gradient():
        chain = moves[np.arange(len(rewards)) * ACTIONS + solve_with_peer()]
        system = scipy.sparse.eye_array(len(rewards)) - DISCOUNT * chain.T
        return scipy.sparse.linalg.bicgstab(
            system, np.full(len(rewards), 1 / len(rewards)), rtol=1e-11
        )

    return {
        "solve": (lambda: jaxrl.solve(model()), "QuantEcon", solve_with_peer, "solve model.npz"),
        "evaluate": (
            lambda: jaxrl.evaluate(model(), uniform),
            *("SciPy", lambda: evaluate_with_scipy(moves, rewards, uniform)),
            "evaluate model.npz solution.npz",
        ),
        "compare": (
            lambda: jaxrl.compare(model(), {"random": None}),
            *(
                "QuantEcon, SciPy",
                lambda: (
                    evaluate_with_peer(solve_with_peer()),
                    evaluate_with_scipy(moves, rewards, uniform),
                ),
            ),
            "compare model.npz random",
        ),
        "what_if": (
            lambda: jaxrl.what_if(model(), {"rewards": changed}),
            *(
                "QuantEcon, SciPy",
                lambda: (solve_with_peer(changed), evaluate_with_peer(solve_with_peer(), changed)),
            ),
            "solve model.npz --what-if discount=0.9",
        ),
        "gradient": (
            lambda: jaxrl.solve(model()).gradient(),
            "QuantEcon, SciPy",
            gradient,
            "solve model.npz --gradient",
        ),
        "estimate": (
            lambda: jaxrl.estimate("log.csv"),
            "pandas",
            group_with_pandas,
            "estimate log.csv",
        ),
        "rollout": (rollout, "Gymnasium", lambda: step_with_gymnasium(count, True, None), None),
        "train": (
            train,
            "matrix limit",
            estimate_matmul_seconds,
            f"train Acrobot-v1 ppo --steps {steps} --seeds 2",
        ),
        "run": (run, "matrix limit", estimate_matmul_seconds, "run experiment.toml --out {}"),
        "predict": (
            lambda: jaxrl.predict(jaxrl.TD(learning_rate=0.1, discount=0.9), episodes),
            *("Python loop", lambda: run_python_td(episodes), None),
        ),
        "load .npz": (
            lambda: jaxrl.load("model.npz"),
            "numpy.load",
            lambda: dict(np.load("model.npz")),
            None,
        ),
        "load .pomdp": (
            lambda: jaxrl.load("model.pomdp"),
            *("str.split", lambda: Path("model.pomdp").read_text().split()),
            "solve model.pomdp --method qmdp --episodes 0",
        ),
        "save .csv": (
            lambda: jaxrl.load("solution.npz").save("ours.csv"),
            *("pandas", write_with_pandas, "solve model.npz --out ours.csv"),
        ),
    }


def measure_entry_point(entry_point, size):
    jaxrl_call, peer, peer_call, command = build_cases(size)[entry_point]
    first = time_call(jaxrl_call)[0]
    warm = measure_median_time(jaxrl_call)[0]
    limit = (
        peer_call()
        if peer == "matrix limit"
        else (peer_call(), measure_median_time(peer_call)[0])[1]
    )
    return first, warm, peer, limit, command


def time_command(command):
    """Seconds with an empty compilation cache, and then with a filled one."""
    with tempfile.TemporaryDirectory() as directory:
        options = {
            "env": os.environ | {"JAX_COMPILATION_CACHE_DIR": directory},
            "capture_output": True,
        }
        for launch in "ab":
            words = [
                sys.executable,
                "-m",
                "jaxrl",
                *command.format(Path(directory, launch)).split(),
            ]
            yield time_call(lambda words=words: subprocess.run(words, check=True, **options))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry_points", nargs="*")
    parser.add_argument("--no-commands", action="store_true")
    options = parser.parse_args()
    rows = []
    use_native_blas()
    print(describe_machine(["jax", "scipy", "pandas"]))
    sys.path.insert(0, os.getcwd())
    for size in STATES:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            run_in_child(lambda size=size: write_inputs(size))
            for entry_point in options.entry_points or run_in_child(
                lambda: list(build_cases("small"))
            ):
                first, warm, peer, limit, command = run_in_child(
                    lambda v=entry_point, s=size: measure_entry_point(v, s)
                )
                shell = (
                    time_command(command) if command and not options.no_commands else [math.nan] * 2
                )
                cells = [f"{x:.3g}".replace("nan", "") for x in (first, warm, *shell, limit)]
                rows.append(
                    (warm / limit, f"| {entry_point} | {size} | {' | '.join(cells)} | {peer} |")
                )
    print("| Entry point | Input | First call | Warm | Command | Again | Peer | Which | Gap |")
    print("|---|---|--:|--:|--:|--:|--:|---|--:|")
    for gap, row in sorted(rows, reverse=True):
        print(f"{row} {gap:.2g} |" if gap < 10 else f"{row} {gap:.0f} |")


if __name__ == "__main__":
    main()
