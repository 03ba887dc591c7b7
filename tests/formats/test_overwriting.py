"""No write destroys an input, a file of another kind, or another job's results."""

import itertools
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoints import store
from jaxrl.cli.main import main
from jaxrl.formats.files import detect_existing_kind, write_atomically
from jaxrl.formats.tables import write_csv

VERSION_1 = Path(__file__).parents[1] / "version_1"
LOG_TEXT = "where,did,then,pay\n" + "a,go,b,1\nb,go,a,0\n" * 4
EXPERIMENT_TEXT = 'steps = 200\nenvironments = ["classroom"]\nagents = ["q_learning"]\n'


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files():
    paths = (path for path in Path().rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def assert_rejected(match, function, *args, **kwargs):
    expected_files = read_files()
    with pytest.raises(ValueError, match=match):
        function(*args, **kwargs)
    assert read_files() == expected_files


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def train_classroom(steps=200, **options):
    return jaxrl.train(jaxrl.make("classroom"), jaxrl.QLearning(), steps=steps, **options)


def test_an_archive_is_replaced_only_by_the_same_kind():
    kinds = {"dense": "model", "estimate": "model", "tabular_run": "run", "run": "run"}
    kinds |= {name: name for name in ("pomdp", "solution", "belief_solution", "policy")}
    results = {name: jaxrl.load(VERSION_1 / f"{name}.npz") for name in kinds}
    for existing, new in itertools.product(kinds, repeat=2):
        shutil.copy(VERSION_1 / f"{existing}.npz", "saved.npz")
        if kinds[existing] == kinds[new]:
            results[new].save("saved.npz")
            assert type(jaxrl.load("saved.npz")) is type(results[new])
        else:
            assert_rejected("another kind", results[new].save, "saved.npz")
    np.savez("own.npz", rewards=np.ones(2))
    assert_rejected("jaxrl did not write", results["dense"].save, "own.npz")


def test_a_policy_replaces_a_policy_of_another_class():
    policies = [
        jaxrl.load(VERSION_1 / "policy.npz"),
        jaxrl.load(VERSION_1 / "run.npz").policy[0],
        jaxrl.load(VERSION_1 / "belief_solution.npz").policy,
    ]
    for policy in policies * 2:
        policy.save("policy.npz")
        assert type(jaxrl.load("policy.npz")) is type(policy)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.csv", "time,state,action,value\n" + "1,bob,buy,3\n" * 9),
        ("annotated.csv", "state,action,ties,value,notes\n0,1,,2.5,checked\n"),
        ("notes.npz", "my notes" * 100),
    ],
)
def test_a_users_file_that_resembles_an_output_is_not_replaced(name, text):
    Path(name).write_text(text)
    assert_rejected("jaxrl did not write", jaxrl.solve, jaxrl.make("forest"), out=name)
    assert_rejected("jaxrl did not write", jaxrl.load(VERSION_1 / "solution.npz").save, name)


def test_an_unrecognised_table_does_not_replace_a_users_table():
    import pandas as pd

    Path("log.csv").write_text(LOG_TEXT)
    assert_rejected("jaxrl did not write", write_csv, pd.DataFrame(np.eye(3)), "log.csv")


@pytest.mark.parametrize("data", [b"", b"PK", b"PK\x03\x04" + b"x" * 99, bytes(4096)], ids=len)
def test_a_damaged_archive_is_replaced(data):
    Path("saved.npz").write_bytes(data)
    jaxrl.load(VERSION_1 / "policy.npz").save("saved.npz")
    assert detect_existing_kind("saved.npz") == "policy"


def test_the_table_of_a_solution_saved_without_q_is_recognised(monkeypatch):
    monkeypatch.setattr("jaxrl.results.solution._MAX_SAVED_Q_SIZE", 0)
    jaxrl.solve(jaxrl.make("forest"), horizon=2).save("solution.npz")
    jaxrl.load("solution.npz").save("solution.csv")
    assert detect_existing_kind("solution.csv") == "solution table"


def test_a_table_is_replaced_only_by_the_same_kind():
    forest = jaxrl.make("forest")
    Path("log.csv").write_text(LOG_TEXT)
    columns = {"state": "where", "action": "did", "next_state": "then", "reward": "pay"}
    results = {
        "solution": jaxrl.solve(forest),
        "evaluation": jaxrl.evaluate(forest, None),
        "sweep": jaxrl.solve(forest, sweep={"fire": [0.1, 0.2]}),
        "what_if": jaxrl.what_if(forest, {"fire": 0.9}),
        "estimate": jaxrl.estimate("log.csv", **columns),
        "belief_solution": jaxrl.load(VERSION_1 / "belief_solution.npz"),
        "run": jaxrl.load(VERSION_1 / "run.npz"),
    }
    for name, result in results.items():
        result.save(f"{name}.csv")
        result.save(f"{name}.csv")
        assert detect_existing_kind(f"{name}.csv") == f"{name} table"
        assert_rejected("jaxrl did not write", result.save, "log.csv")
    assert_rejected("estimate table", results["solution"].save, "estimate.csv")
    for objective in ({"horizon": 2}, {"average": True}, {}):
        jaxrl.solve(forest, out="solution.csv", **objective)


@pytest.mark.parametrize("name", ["model.npz", "model.mdp", "tiger.pomdp", "maze.txt", "maze.csv"])
def test_solve_rejects_its_input_as_output_before_solving(name, monkeypatch):
    if name.startswith("maze"):
        Path(name).write_text("0,0,0\n1,1,0\n")
    elif name.startswith("tiger"):
        jaxrl.make("tiger").save(name)
    else:
        jaxrl.make("tiger").mdp.save(name)
    link = Path("link").with_suffix(".csv" if name.endswith(".csv") else ".npz")
    link.symlink_to(name)
    problem = jaxrl.load(name)
    monkeypatch.setattr("jaxrl.exact.solve.resolve_objective", None)
    for out in (name, link, f"../{Path.cwd().name}/{name}"):
        assert_rejected("another kind", jaxrl.solve, problem, out=out)


def test_cassandra_files_are_replaced_only_by_the_same_kind():
    tiger = jaxrl.make("tiger")
    for _ in range(2):
        tiger.save("tiger.pomdp")
        jaxrl.load(VERSION_1 / "belief_solution.npz").save("tiger.alpha")
    assert_rejected("another kind", tiger.mdp.save, "tiger.pomdp")
    assert_rejected("another kind", tiger.save, "tiger.alpha")


@pytest.mark.parametrize(
    "command",
    [
        "solve maze --maze maze.csv --out ./maze.csv",
        "solve forest --out log.csv",
        "solve forest --sweep fire=0.1,0.2 --out log.csv",
        "solve forest --plot link.png",
        "evaluate maze.csv random --out maze.csv",
        "compare forest random --out log.csv",
        "envs forest --plot link.png",
    ],
)
def test_commands_check_outputs_before_computing(command, capsys):
    Path("maze.csv").write_text("0,0\n")
    Path("log.csv").write_text(LOG_TEXT)
    Path("link.png").symlink_to("log.csv")
    expected_files = read_files()
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert not output.out and "Choose another" in output.err
    assert read_files() == expected_files


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_write_keeps_the_mode_and_follows_links(mode):
    target = Path("target.txt")
    target.write_text("old")
    target.chmod(mode)
    Path("link.txt").symlink_to(target)
    with write_atomically("link.txt") as file:
        assert get_mode(file.fileno()) & ~mode == 0
        file.write(b"new")
    assert Path("link.txt").is_symlink()
    assert (target.read_text(), get_mode(target)) == ("new", mode)


def test_a_special_file_is_not_replaced():
    os.mkfifo("pipe.npz")
    assert_rejected("not a regular file", jaxrl.make("tiger").save, "pipe.npz")


def test_a_formula_in_a_column_name_is_escaped():
    import pandas as pd

    write_csv(pd.DataFrame({"=1+1": [1], "value": [2]}), "table.csv")
    assert Path("table.csv").read_text().splitlines() == ["'=1+1,value", "1,2"]


def test_the_run_file_of_a_job_is_reserved():
    job_run = train_classroom(out="job")
    other_run = train_classroom(400)
    job_run.save("job")
    jaxrl.load("job").save("job")
    assert_rejected("another job", other_run.save, "job/run.npz")
    assert train_classroom(out="job").steps == 200
    other_run.save("other.npz")
    shutil.move("other.npz", "job/run.npz")
    assert_rejected("not written by this job", train_classroom, out="job")
    os.remove("job/run.npz")
    assert_rejected("another job", other_run.save, "job/run.npz")
    Path("job/metrics.csv").write_text("user data\n")
    assert_rejected("metrics.csv was not written", train_classroom, out="job")


def test_saving_a_run_to_a_directory_replaces_only_a_saved_run():
    train_classroom(out="job").save("saved")
    other_run = train_classroom(400)
    other_run.save("saved")
    assert jaxrl.load("saved").steps == 400
    for directory in ("exported", "user_metrics", "user_model"):
        Path(directory).mkdir()
    other_run.metrics.to_csv("exported/metrics.csv")
    other_run.save("exported")
    Path("user_metrics/metrics.csv").write_text("user data\n")
    shutil.copy(VERSION_1 / "dense.npz", "user_model/run.npz")
    for directory in ("job", "user_metrics", "user_model"):
        assert_rejected("(?i)choose another", other_run.save, directory)


def test_checkpoint_cleanup_keeps_other_files():
    Path("best.npz.checkpoint").mkdir()
    Path("best.npz.checkpoint/notes.txt").write_text("user data")
    jaxrl.solve(jaxrl.make("forest"), out="best.npz")
    assert os.listdir("best.npz.checkpoint") == ["notes.txt"]
    for name in ("3-0123abcd", "my-weights"):
        Path("job/checkpoints", name).mkdir(parents=True)
    store.remove_all(Path("job"))
    assert os.listdir("job/checkpoints") == ["my-weights"]


def test_an_experiment_replaces_only_its_own_files():
    Path("project.toml").write_text(EXPERIMENT_TEXT)
    Path("project").mkdir()
    Path("project/notes.txt").write_text("user data\n")
    for _ in range(2):  # before and after the first launch
        for name in ("summary.csv", "scores.csv", "metrics.csv", "report.html"):
            path = Path("project", name)
            path.write_text("user data\n")
            assert_rejected(name, jaxrl.run, "project.toml")
            path.unlink()
        jaxrl.run("project.toml", progress=False)
    assert_rejected("another job", train_classroom(400).save, "project")
    Path("project/report.html").chmod(0o600)
    Path("project.toml").rename("renamed.toml")
    jaxrl.run("renamed.toml", out="project", progress=False)
    assert get_mode("project/report.html") == 0o600
    Path("other.toml").write_text(EXPERIMENT_TEXT.replace("q_learning", "sarsa"))
    assert_rejected("results of .*renamed.toml", jaxrl.run, "other.toml", out="project")
