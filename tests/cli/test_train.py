import json
import subprocess
import sys

import pandas as pd
import pytest
from PIL import Image

import jaxrl
from jaxrl.cli.main import main


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_train_then_evaluate_in_another_process(capsys):
    command = "train CartPole-v1 ppo --steps 2e5 --seeds 2 --target 475 --out runs/a --json"
    arguments = [*command.split(), "--sweep", "learning-rate=0.001,0", "--gravity", "9"]
    process = subprocess.run([sys.executable, "-m", "jaxrl", *arguments], capture_output=True)
    assert process.returncode == 1, process.stderr
    assert json.loads(process.stdout)["status"] == [["target"] * 2, ["finished"] * 2]
    assert "gravity=9.0" in jaxrl.load("runs/a").about["env"]
    assert pd.read_csv("runs/a/metrics.csv").shape == jaxrl.load("runs/a").metrics.shape
    with Image.open("runs/a/curves.png") as curves:
        assert curves.width > 1000

    assert main(arguments) == 1
    assert json.loads(capsys.readouterr().out) == json.loads(process.stdout)
    assert main([*arguments, "--num-epochs", "3"]) == 2
    assert "agent.num_epochs is 4 there and 3 here" in capsys.readouterr().err

    command = "evaluate CartPole-v1 runs/a --gravity 9 --episodes 64 --json"
    assert main(command.split()) == 0
    score = json.loads(capsys.readouterr().out)
    assert score["setting"] == {"learning_rate": 0.001}
    assert min(score["mean"]) > 450


def test_evaluate_scores_a_solution_and_saves_an_episode(capsys):
    jaxrl.solve(jaxrl.make("CliffWalking-v1")).save("best.npz")
    assert main(["evaluate", "CliffWalking-v1", "best.npz", "--gif", "walk.gif"]) == 0
    assert "-13.000000" in capsys.readouterr().out
    with Image.open("walk.gif") as episode:
        assert episode.n_frames == 14


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train CartPole-v1", "then an agent: q_learning"),
        ("train CartPole-v1 ppoo", "Did you mean 'ppo'"),
        ("train CartPole-v1 ppo --learning-rte 1", "Did you mean '--learning-rate'"),
        ("train CartPole-v1 ppo --sweep gravity", "NAME=NUMBER"),
        ("train CartPole-v1 dqn --hidden 8 0 --no-double", "Each width in hidden"),
        ("train Pendulum-v1 DQN", "needs finite actions"),
        ("train CartPole-v1 ppo --out /dev/null/a", "Not a directory"),
        ("evaluate CartPole-v1 missing.npz", "missing.npz"),
    ],
)
def test_invalid_commands_exit_with_status_2(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_conflicting_parameter_names_and_user_policies_are_resolved(tmp_path, monkeypatch, capsys):
    (tmp_path / "oven.py").write_text(
        "import jaxrl\n"
        "class Oven(jaxrl.FiniteEnv):\n"
        "    target: float = 1.0\n"
        "    seed: float = 0.0\n"
        "    temperature: float = 0.0\n"
        "    discount = 0.5\n"
        "    states = 1\n"
        "    actions = 2\n"
        "    def start(self): return 0\n"
        "    def outcomes(self, state, action):\n"
        "        return jaxrl.Outcome(1, 0, action * self.target + self.temperature + self.seed)\n"
        "def rule(state): return 1\n"
    )
    monkeypatch.chdir(tmp_path)
    command = "train oven:Oven q_learning --steps 2000 --env.target 3 --env.temperature 1 --json"
    assert main(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["scores"] == pytest.approx([8])
    for policy, value in (("oven:rule", 4), ("optimal", 4), ("random", 3)):
        assert main(["evaluate", "oven.py:Oven", policy, "--env.seed", "1", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(value)
