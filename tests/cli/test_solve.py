import json
import signal
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest

import jaxrl
from benchmarks import problems
from jaxrl.cli.main import main
from tests.oracles import FOREST


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("forest.npz", transitions=FOREST[0], rewards=FOREST[1])


@pytest.mark.slow
def test_a_racetrack_file_is_solved_and_plotted_in_a_subprocess(tracks):
    track = tracks / "L-track.txt"
    command = [
        sys.executable,
        "-m",
        "jaxrl",
        "solve",
        "racetrack",
        "--track",
        track,
        "--crash",
        "restart",
    ]
    result = subprocess.run([*command, "--plot"], capture_output=True, text=True, check=True)
    assert "-15.188618" in result.stdout and "4,096 episodes" in result.stdout
    assert matplotlib.image.imread("racetrack.png").std() > 0.1


@pytest.mark.parametrize("problem", ["racetrack", "russell_norvig", "classroom", "maze"])
@pytest.mark.slow(except_for=["classroom"])
def test_built_in_problems_are_simulated_and_plotted(problem, capsys):
    assert main(["solve", problem, "--json", "--plot", "a.png", "--out", "a.npz"]) == 0
    result = json.loads(capsys.readouterr().out)
    low, high = result["simulation"]["interval"]
    assert abs(result["simulation"]["mean"] - result["start_value"]) <= high - low + 1e-6
    assert jaxrl.load("a.npz").error_bound == result["error_bound"] <= 1e-6
    assert matplotlib.image.imread("a.png").std() > 0.1


def test_labels_are_escaped_in_every_output(capsys):
    jaxrl.MDP.from_dense(*FOREST, states=["=1+1", "\x1b[2J", "$x^$"]).save("odd.npz")
    assert main(["solve", "odd.npz", "--discount", "0.9", "--out", "a.csv", "--plot"]) == 0
    stdout = capsys.readouterr().out
    assert "\x1b" not in stdout and "26.244" in stdout
    with open("a.csv") as file:
        assert file.read().startswith("state,action,ties,value\n'=1+1,0,,26.24")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("racetrak", "Did you mean 'racetrack'"),
        ("missing.npz", "missing.npz: No such file"),
        ("racetrack --track missing.txt", "missing.txt: No such file"),
        ("racetrack --crash bounce", "Unknown crash rule"),
        ("forest.npz", "no objective"),
        ("forest.npz --discount 1", "unbounded"),
        ("forest.npz --discount 0.9 --axes sas", "forest.npz: Transitions must have shape"),
        ("forest.npz --discount 0.9 --out forest.npz", "an input of this command"),
        ("forest.npz --horizon 10000000000000", "GB"),
        ("maze --out forest.npz/a.npz", "not a writable directory"),
        ("maze --episodes 1", "at least 2"),
        ("maze --slp 1", "Did you mean '--slip'"),
        ("maze --slip -1e3", "from 0 to 1"),
        ("maze --seed 99999999999999999999999", "below 2^32"),
        ("racetrack --track Q", "Choose from"),
        ("maze --plot a.doc", "must end in"),
    ],
)
def test_invalid_input_prints_a_one_line_error(arguments, message, capsys):
    assert main(["solve", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrl", "solve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--discount" in result.stdout and "jaxlib" not in result.stderr


def test_a_long_solve_shows_progress_and_stops_on_ctrl_c():
    problems.queue(np.random.default_rng(0), 100_000).model().save("slow.npz")
    flags = "--discount 0.999999 --method value_iteration --out part.npz --time-limit 100"
    # A shell's background jobs inherit an ignored SIGINT.
    program = "import signal; signal.signal(2, signal.default_int_handler); import jaxrl.__main__"
    with subprocess.Popen(
        [sys.executable, "-c", program, "solve", "slow.npz", *flags.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("Solving: iteration" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        stdout, error = process.communicate(timeout=60)
    assert process.returncode == 130 and "interrupted" in stdout and "Traceback" not in error
    assert not jaxrl.load("part.npz").converged


def test_a_horizons_table_covers_every_step():
    assert main(["solve", "forest.npz", "--horizon", "2", "--out", "a.csv"]) == 0
    with open("a.csv") as file:
        lines = file.read().splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("time,state,action,ties,value", "1,2,0,,4.0", 7)
