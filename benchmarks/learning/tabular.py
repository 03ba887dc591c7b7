"""Q-learning through `train`, beside hand-written loops; and the tabular learners' scores.

python -m benchmarks.learning.tabular [speed] [sizes] [scores] [search]
"""

import os
import statistics
import sys
import warnings
from pathlib import Path

import gymnasium
import numba
import numpy as np
import scipy.sparse

import jaxrl
from benchmarks.harness import describe_machine, time_call, use_native_blas
from jaxrl.agents.registry import AGENTS, get_agent_class

RATE = 0.1
EPSILON = 0.1
DISCOUNT = 0.99
LIMIT = 200
STEPS = 20_000_000
SEEDS = 8
AGENT = jaxrl.QLearning(learning_rate=RATE, epsilon=EPSILON)


def build_random_problem(states, actions=6, branches=3):
    """A model, and its successors, cumulative probabilities and rewards."""
    rng = np.random.default_rng(states)
    successors = rng.integers(states, size=(states, actions, branches), dtype=np.int32)
    probabilities = rng.dirichlet(np.ones(branches), (states, actions))
    rewards = rng.random((states, actions))
    rows = np.arange(0, probabilities.size + 1, branches)
    matrix = scipy.sparse.csr_array(
        (probabilities.ravel(), successors.ravel(), rows), (rewards.size, states)
    )
    mdp = jaxrl.MDP.from_sparse(matrix, rewards, discount=DISCOUNT, max_steps=LIMIT)
    return mdp, (successors, np.float32(probabilities.cumsum(-1)), np.float32(rewards))


@numba.njit
def run_numba_loop(successors, totals, rewards, steps):
    """The plain loop. It counts no visits and no returns, and a tie goes to the first action."""
    states, actions, branches = successors.shape
    q = np.zeros((states, actions), np.float32)
    state = 0
    for step in range(steps):
        if step % LIMIT == 0:
            state = np.random.randint(states)  # noqa: NPY002
        explores = np.random.random() < EPSILON  # noqa: NPY002
        action = np.random.randint(actions) if explores else q[state].argmax()  # noqa: NPY002
        uniform_sample = np.random.random()  # noqa: NPY002
        branch = 0
        while branch < branches - 1 and uniform_sample > totals[state, action, branch]:
            branch += 1
        after = successors[state, action, branch]
        best = q[after, 0]
        for other in range(1, actions):
            best = max(best, q[after, other])
        q[state, action] += RATE * (rewards[state, action] + DISCOUNT * best - q[state, action])
        state = after
    return q


def run_gymnasium_loop(steps):
    env = gymnasium.make("Taxi-v4")
    rng = np.random.default_rng(0)
    q = np.zeros((500, 6))
    (state, _) = env.reset(seed=0)
    for _ in range(steps):
        action = rng.integers(6) if rng.random() < EPSILON else q[state].argmax()
        after, reward, terminated, truncated, _ = env.step(action)
        q[state, action] += RATE * (
            reward + DISCOUNT * q[after].max() * (not terminated) - q[state, action]
        )
        state = env.reset()[0] if terminated or truncated else after


def build_taxi():
    return jaxrl.MDP.from_gymnasium(gymnasium.make("Taxi-v4"), discount=DISCOUNT)


def measure_step_rate(problem, agent=AGENT, steps=STEPS, seeds=1):
    """Millions of steps a second in a warm `train`, and the run."""
    jaxrl.train(problem, agent, steps=1)
    seconds, run = time_call(
        lambda: jaxrl.train(problem, agent, steps=steps, seeds=seeds, progress=False)
    )
    return steps * seeds / seconds / 1e6, run


def benchmark_speed():
    print(f"| States | Numba | jaxrl | Ratio | {SEEDS} seeds | Ratio |\n|--:|--:|--:|--:|--:|--:|")
    for states in (500, 5000, 100_000):
        (mdp, arrays) = build_random_problem(states)
        rounds = []
        run_numba_loop(*arrays, 1)
        for _ in range(3):
            seconds, q = time_call(lambda arrays=arrays: run_numba_loop(*arrays, STEPS))
            one, run = measure_step_rate(mdp)
            rounds.append((STEPS / seconds / 1e6, one, measure_step_rate(mdp, seeds=SEEDS)[0]))
            assert np.isclose(run.values.mean(), q.max(1).mean(), rtol=0.1)
        peer, one, many = map(statistics.median, zip(*rounds, strict=True))
        cells = (f"{jaxrl_rate:.1f} | {jaxrl_rate / peer:.2f}" for jaxrl_rate in (one, many))
        print(f"| {states:,} | {peer:.1f} | {' | '.join(cells)} |", flush=True)
    peer = 0.2 / time_call(lambda: run_gymnasium_loop(200_000))[0]
    jaxrl_rate = measure_step_rate(build_taxi())[0]
    print(
        f"\nTaxi: Gymnasium and NumPy {peer:.3f}, "
        f"jaxrl {jaxrl_rate:.1f}, ratio {jaxrl_rate / peer:.0f}\n"
    )


def benchmark_sizes():
    print("| Agent | 500 | 5,000 | 100,000 |\n|---|--:|--:|--:|")
    problems = [build_random_problem(states)[0] for states in (500, 5000, 100_000)]
    for agent_class in map(get_agent_class, [*AGENTS][:9]):
        rates = (
            f"{measure_step_rate(mdp, agent_class(), steps=4_000_000)[0]:.1f}" for mdp in problems
        )
        print(f"| {agent_class.__name__} | {' | '.join(rates)} |", flush=True)


def benchmark_scores():
    track = Path(os.environ.get("JAXRL_TEST_DATA", ""), "tracks", "L-track.txt")
    track = track if track.exists() else "L"
    cases = {
        f"{Path(track).name}, {crash}": jaxrl.make(
            "racetrack", track=track, crash=crash, horizon=200
        )
        for crash in ("stop", "restart")
    }
    print(
        "| Problem | Steps | Optimum | Median regret, % | Each seed's, % |\n|---|--:|--:|--:|---|"
    )
    for name, problem in (cases | {"Taxi": build_taxi()}).items():
        steps = STEPS // 10 if name == "Taxi" else STEPS
        run = jaxrl.train(problem, jaxrl.QLearning(), steps=steps, seeds=16, progress=False)
        optimum = jaxrl.solve(problem).start_value
        gaps = 100 * run.regret / abs(optimum)
        each = " ".join(f"{gap:.2f}" for gap in gaps)
        print(
            f"| {name} | {steps:,} | {optimum:.3f} | {np.median(gaps):.2f} | {each} |", flush=True
        )


def benchmark_search():
    for first in ("agent", "opponent"):
        env = jaxrl.make("tic_tac_toe", opponent="perfect", first=first)
        for simulations in (100, 1000):
            policy = jaxrl.MCTS(env, simulations=simulations, depth=5)
            seconds, games = time_call(lambda: jaxrl.evaluate(env, policy, episodes=1000))  # noqa: B023
            lost = (games.returns < 0).sum()
            print(
                f"{first} first, {simulations} simulations: {lost} of 1,000 lost, {seconds:.0f} s"
            )


if __name__ == "__main__":
    use_native_blas()
    warnings.simplefilter("ignore", jaxrl.TrainingWarning)
    print(describe_machine(["jax", "numba", "gymnasium"]), end="\n\n")
    for part in sys.argv[1:] or ("speed", "sizes", "scores", "search"):
        {
            "speed": benchmark_speed,
            "sizes": benchmark_sizes,
            "scores": benchmark_scores,
            "search": benchmark_search,
        }[part]()
