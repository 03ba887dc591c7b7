"""Kills real processes at random moments, and checks that the resumed result is the same."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COMMANDS = {
    "dqn": "train CartPole-v1 dqn --steps 1e6 --seeds 3 --wave 2 --checkpoint-every 50000",
    "q_learning": "train maze q_learning --steps 2e8 --seeds 2 --checkpoint-every 1e7",
    "solve": "solve forest --size 200000 --discount 0.9995 --horizon 300 --episodes 0 "
    "--checkpoint-every 20",
}


def launch_command(command, out):
    arguments = [sys.executable, "-m", "jaxrl", *command.split(), "--out", str(out)]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_checkpoint(process, out):
    """Return once the process begins to write a new one, or ends."""

    def list_checkpoints():
        return {*Path(out).parent.glob(f"{Path(out).name}*/**/checkpoints/*")}

    before = None
    while process.poll() is None:
        try:
            if (now := list_checkpoints()) - (before := now if before is None else before):
                return
        except FileNotFoundError:  # one was being deleted
            pass
        time.sleep(0.005)


def kill_repeatedly(command, out, kills, random, longest=0.5):
    """The exit statuses. Every fifth signal is SIGTERM, and the last launch runs to its end."""
    statuses = []
    for number in range(kills + 1):
        process = launch_command(command, out)
        if number < kills:
            wait_for_checkpoint(process, out)
            time.sleep(longest * random.random() ** 2)
            process.send_signal(signal.SIGTERM if number % 5 == 1 else signal.SIGKILL)
        errors = process.communicate()[1]
        assert "Traceback" not in errors and process.returncode in (0, -9, -15, 143), errors
        statuses.append(process.returncode)
    return statuses


def read_saved_arrays(out):
    """Everything that was saved but the header, which holds the seconds."""
    with np.load(Path(out, "run.npz") if Path(out).is_dir() else out) as saved:
        return {name: saved[name].tobytes() for name in saved if name != "jaxrl"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("names", nargs="*", default=list(COMMANDS))
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(directory, "cache"))
            uninterrupted, interrupted = (
                Path(directory, n + ".npz" * (name == "solve")) for n in ("a", "b")
            )
            random = np.random.default_rng(0)
            kill_repeatedly(COMMANDS[name], uninterrupted, 0, random)
            statuses = kill_repeatedly(COMMANDS[name], interrupted, options.kills, random)
            is_same = read_saved_arrays(uninterrupted) == read_saved_arrays(interrupted)
            print(f"{name}: {np.count_nonzero(statuses)} kills, identical: {is_same}", flush=True)
            assert is_same


if __name__ == "__main__":
    main()
