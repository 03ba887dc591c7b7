"""The main job from process start to exit, with an empty and with a filled compilation cache."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import describe_machine, time_call

RACE = ["-m", "jaxrl", "solve", "racetrack", "--crash", "restart"]
SOLVE = "import jaxrl; jaxrl.solve(jaxrl.make('{}'))"
COMMANDS = {
    "Importing JAX alone": ["-c", "import jax"],
    "From Python, solving the 4 x 3 grid": ["-c", SOLVE.format("russell_norvig")],
    "... or Jack's car rental": ["-c", SOLVE.format("car_rental")],
    "`jaxrl --help`": ["-m", "jaxrl", "--help"],
    "Solving the L track": [*RACE, "--episodes", "0"],
    "... and driving 4,096 cars": RACE,
    "... and plotting": [*RACE, "--plot"],
}


def time_cold_and_cached(arguments):
    with tempfile.TemporaryDirectory() as directory:
        options = {"env": os.environ | {"JAX_COMPILATION_CACHE_DIR": directory}, "cwd": directory}

        def run():
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, **options)

        return time_call(run)[0], time_call(run)[0]


def main():
    print(
        describe_machine(["jax"]), "\n\n| Command | First run, s | Later runs, s |\n|---|---|---|"
    )
    for name, arguments in COMMANDS.items():
        first, second = zip(*(time_cold_and_cached(arguments) for _ in range(3)), strict=True)
        print(f"| {name} | {statistics.median(first):.2f} | {statistics.median(second):.2f} |")


if __name__ == "__main__":
    main()
