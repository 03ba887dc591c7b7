import json

import pytest

import jaxrl
from jaxrl.cli.main import main

CLASSROOM = jaxrl.make("classroom")


def test_solutions_runs_functions_and_none_are_compared():
    run = jaxrl.train(CLASSROOM, jaxrl.QLearning(), steps=3000, seeds=4)
    policies = {"solved": jaxrl.solve(CLASSROOM), "learned": run, "up": lambda seat: 0, "any": None}
    table = jaxrl.compare(CLASSROOM, policies, horizon=200)
    assert table.regret.solved == 0
    assert (table.value + table.regret).tolist() == pytest.approx([0.364109] * 4, abs=1e-6)
    assert table.value.learned == pytest.approx(run.scores.mean(), abs=1e-3)
    assert table.low.learned < table.value.learned < table.high.learned
    assert table.seeds.tolist() == [1, 4, 1, 1]
    with pytest.raises(ValueError, match="The policy 'short'"):
        jaxrl.compare(CLASSROOM, {"short": [0, 1]})


def test_the_compare_command_reports_regret(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "classroom", "Q-Learning", "--epsilon", "0.3", "--out", "run"]) == 0
    assert "regret" in capsys.readouterr().out
    assert main(["compare", "classroom", "optimal", "run", "random", "--json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert (
        table["optimal"]["regret"] == 0 <= table["run"]["regret"] < 0.05 < table["random"]["regret"]
    )
