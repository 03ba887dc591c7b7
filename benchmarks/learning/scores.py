"""Every seed's final score on the standard problems, through the command line.

    python -m benchmarks.learning.scores [WORD ...]

Only the rows that contain one of the words are run.
"""

import json
import statistics
import subprocess
import sys
import tempfile

# The arguments of `jaxrl train`, and the target for the median.
ROWS = {
    "CartPole-v1 ppo": 475,
    "CartPole-v1 dqn": 475,
    "CartPole-v1 pqn": 475,
    "CartPole-v1 a2c --steps 1e6": 475,
    "CartPole-v1 reinforce --steps 1e6": 475,
    "Acrobot-v1 ppo": -85,
    "Acrobot-v1 dqn": -85,
    "MountainCar-v0 dqn --preset --steps 3e5": -110,
    "Pendulum-v1 sac --steps 3e4": -170,
    "Pendulum-v1 ppo --steps 299008": -170,
    "Pendulum-v1 ppo --preset --steps 299008": -170,
    "tic_tac_toe dqn": 9.7,
    "tic_tac_toe ppo": 9.7,
    "racetrack dqn --horizon 200": None,
    "racetrack ppo --horizon 200": None,
    "catch dqn --steps 5e4": 0.95,
    "catch ppo --steps 1e5": 0.95,
    "gymnax:Breakout-MinAtar pqn --preset --steps 3e6 --seeds 3": 28,
}


def run_jaxrl(arguments):
    command = [sys.executable, "-m", "jaxrl", *arguments.split(), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main():
    print("| `jaxrl train ...` | Target | Median | Each seed |\n|---|--:|--:|---|")
    for row, target in ROWS.items():
        if sys.argv[1:] and not any(word in row for word in sys.argv[1:]):
            continue
        problem = row.split()[0]
        scoring = "" if problem == "tic_tac_toe" else "--episodes 1000"
        if target is None:  # within a tenth of the optimum
            scoring = "--horizon 200"
            target = 1.1 * run_jaxrl(f"solve {problem} {scoring} --episodes 0")["start_value"]
        with tempfile.TemporaryDirectory() as directory:
            run_jaxrl(f"train --seeds 10 {row} --out {directory}")
            scores = run_jaxrl(f"evaluate {problem} {directory} {scoring}")["mean"]
        each = " ".join(f"{score:.4g}" for score in scores)
        median = statistics.median(scores)
        print(f"| `{row}` | {target:.4g} | {median:.4g} | {each} |", flush=True)


if __name__ == "__main__":
    main()
