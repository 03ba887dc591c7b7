"""File to model, against pandas' `read_csv` and `groupby`; and memory as the rows grow."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import describe_machine, measure_median_time, run_in_child, time_call

# Labels, states, and whether the rows are steps of episodes.
CASES = {
    "numbers, 1,000 states": (False, 1_000, False),
    "numbers, 20,000 states": (False, 20_000, False),
    "text, 1,000 states": (True, 1_000, False),
    "steps, text, 1,000 states": (True, 1_000, True),
}
EPISODE = 50
PART = 1_000_000


def write_log(path, rows, is_text, num_states, is_steps):
    """Walks of 50 steps, with 5 actions, 7 successors and noisy rewards."""
    random = np.random.default_rng(0)
    names = pa.array([f"shelf-{n}" if is_text else str(n) for n in range(num_states)])
    with open(path, "wb") as file:
        for first in range(0, rows, PART):
            moves = random.integers(-3, 4, (PART // EPISODE, EPISODE + 1))
            walks = (
                moves.cumsum(1) + random.integers(num_states, size=(len(moves), 1))
            ) % num_states
            columns = {
                "state": names.take(walks[:, :-1].ravel()),
                "action": random.integers(5, size=PART),
                "reward": random.normal(size=PART).round(2),
            }
            if is_steps:
                episode, step = np.divmod(np.arange(first, first + PART), EPISODE)
                columns = {"episode": episode, "step": step} | columns
            else:
                columns["next_state"] = names.take(walks[:, 1:].ravel())
            options = pyarrow.csv.WriteOptions(include_header=not first, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def count_with_pandas(path, engine):
    log = pd.read_csv(path, engine=engine)
    if "next_state" not in log:
        log["next_state"] = log.groupby("episode", sort=False).state.shift(-1)
    table = log.groupby(["state", "action", "next_state"], sort=False).reward.agg(["size", "mean"])
    table["probability"] = table["size"] / table.groupby(level=[0, 1])["size"].transform("sum")
    return table


def time_readers(path):
    import jaxrl

    first, _ = time_call(lambda: jaxrl.estimate(path))
    jaxrl_seconds, model = measure_median_time(lambda: jaxrl.estimate(path), budget=3)
    pandas_results = {
        e: measure_median_time(lambda e=e: count_with_pandas(path, e), budget=0)
        for e in ("c", "pyarrow")
    }
    table = pandas_results["c"][1]
    jaxrl_table = model.table()
    assert len(jaxrl_table) == len(table) and jaxrl_table["count"].sum() == table["size"].sum()
    assert np.isclose(
        jaxrl_table["count"] @ jaxrl_table.reward**2, table["size"] @ table["mean"] ** 2
    )
    return (
        len(jaxrl_table),
        first,
        jaxrl_seconds,
        pandas_results["c"][0],
        pandas_results["pyarrow"][0],
    )


def measure_memory_growth(path):
    """Seconds, and megabytes above those of the imports."""
    import jaxrl

    estimate = jaxrl.estimate
    before = psutil.Process().memory_info().rss
    seconds, _ = time_call(lambda: estimate(path))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10 * PART)
    parser.add_argument("--growth", type=int, nargs="*", default=[5 * PART, 50 * PART])
    options = parser.parse_args()
    print(describe_machine(["pandas", "pyarrow"]))
    print("| Log | Distinct | First call | jaxrl | pandas | with pyarrow | Ratio | Command |")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        for name, case in CASES.items():
            run_in_child(lambda case=case: write_log(path, options.rows, *case))
            distinct, *seconds = run_in_child(lambda: time_readers(path))
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "jaxrl", "estimate", path], check=True, capture_output=True
            )
            cells = " | ".join(f"{s:.2f} s" for s in seconds)
            ratio = min(seconds[2:]) / seconds[1]
            command = time.perf_counter() - start_time
            print(
                f"| {name} | {distinct:,} | {cells} | {ratio:.1f} | {command:.1f} s |", flush=True
            )
        for rows in options.growth:
            run_in_child(lambda rows=rows: write_log(path, rows, *CASES["numbers, 1,000 states"]))
            seconds, memory = run_in_child(lambda: measure_memory_growth(path))
            print(f"{rows:,} rows: {seconds:.2f} s, {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
