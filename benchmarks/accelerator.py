"""The accelerator benchmark: backups, solves, stepping and training, beside peers and the CPU.

    python -m benchmarks.accelerator [WORD ...] [--rejax PYTHON] [--out accelerator.json]

It needs no network, and ends within 8 minutes. The cases compile side by side, in a process each,
and are then timed one at a time. A peer that is not installed is reported as missing.
"""

import argparse
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_TOTAL_SECONDS = 450
_CASE_SECONDS = 75


class Worker:
    """A process that prints a line when it has compiled, and then answers a line with JSON."""

    def __init__(self, command, environment=None):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (environment or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)
        self.failure = None

    def read_json(self, deadline):
        """The next line that it prints. On a timeout or a crash, None, with `failure` set."""
        if self.failure:
            return None
        if not select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            self.failure = "timed out"
        elif line := self.process.stdout.readline():
            return json.loads(line)
        else:
            self.errors.seek(0)
            self.failure = self.errors.read().strip().split("\n")[-1][:300] or "crashed"
        self.process.kill()
        return None

    def measure(self, deadline):
        """Time its work, and end it."""
        if not self.failure:
            print(file=self.process.stdin, flush=True)
        result = self.read_json(min(deadline, time.monotonic() + _CASE_SECONDS))
        self.process.kill()
        self.process.wait()
        return result


def get_command(*arguments):
    return [sys.executable, "-m", "benchmarks.accelerator", "--worker", *map(str, arguments)]


def list_cases(is_cpu, rejax_python):
    """The command of each case by name. One named "... rejax" follows the case that it joins."""
    cases = {f"model {name}": get_command("model", name) for name in ("dense", "sparse", "maze")}
    for name in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"):
        cases[f"stepping {name}"] = get_command("stepping", name)
    for name in ("ppo-4", "dqn-10"):
        for seeds in ("1", "4" if is_cpu else "1024"):
            label = f"training {name} {seeds}"
            cases[label] = get_command("training", name, seeds)
            peer = ["-m", "benchmarks.learning.run_rejax", "throughput", name, seeds]
            cases[f"{label} rejax"] = [rejax_python, *peer]
    for life in (4,) if is_cpu else (6, 7):
        for side in ("jaxrl", "peer") + ("cpu",) * (life < 7):
            cases[f"inventory {life} {side}"] = get_command("inventory", life, side)
    return cases


def run_worker(kind, *arguments):
    if kind == "system":
        from jaxrl.checkpoints.fingerprints import get_system_info

        return print(json.dumps(get_system_info()))
    from benchmarks import accelerator_cases

    measure = getattr(accelerator_cases, f"prepare_{kind}")(*arguments)
    print("{}", flush=True)
    sys.stdin.readline()
    return print(json.dumps(measure()), flush=True)


def format_row(row):
    """A Markdown row, whose ratio is above 1 where jaxrl is faster."""
    figures = [row.get(side) for side in ("jaxrl", "peer", "cpu")]
    ratio = None
    if figures[0] and figures[1]:
        ratio = (figures[0] / figures[1]) ** (-1 if row["unit"] == "s" else 1)
    cells = ["-" if figure is None else f"{figure:.3g}" for figure in (*figures, ratio)]
    return f"| {' | '.join([row['work'], row['unit'], *cells])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names contain these words")
    parser.add_argument("--rejax", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(*options.worker)
    deadline = time.monotonic() + _TOTAL_SECONDS
    system = json.loads(subprocess.check_output(get_command("system")))
    print(system, flush=True)
    workers = {
        name: Worker(command)
        for name, command in list_cases(
            system["hardware"]["device"] == "cpu", options.rejax
        ).items()
        if not options.only or any(word in name for word in options.only)
    }
    for worker in workers.values():
        worker.read_json(deadline - _TOTAL_SECONDS / 2)
    rows = {}
    missing = {}
    previous = {}
    for name, worker in workers.items():
        result = worker.measure(deadline)
        if result is None:
            missing[name] = worker.failure
            previous = {}
        elif name.endswith("rejax"):
            previous["peer"] = result["rate"]
        else:
            for row in result:
                previous = rows.setdefault(row["work"], {})
                previous.update(row)
        print(name, result or worker.failure, flush=True)
        report = {"format_version": 1, **system, "rows": list(rows.values()), "missing": missing}
        options.out.write_text(json.dumps(report, indent=1))
    print("\n| Work | Unit | jaxrl | Peer | Host CPU | Ratio |\n|---|---|--:|--:|--:|--:|")
    return print("\n".join(map(format_row, rows.values())))


if __name__ == "__main__":
    main()
