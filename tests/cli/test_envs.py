import json

import PIL.Image
import pytest

from jaxrl.cli.main import main
from jaxrl.envs.registry import REGISTRY


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_all_registered_environments_are_listed(capsys):
    assert main(["envs"]) == 0
    stdout = capsys.readouterr().out
    assert all(name in stdout for name in REGISTRY)
    assert main(["envs", "--json"]) == 0
    entries = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert entries["gambler"]["finite"] and entries["CartPole-v1"]["max_steps"] == 500


def test_one_environment_is_described_and_its_optimal_episode_saved(capsys):
    assert main(["envs", "CliffWalking-v1", "--fall-reward", "-7", "--plot", "a.gif"]) == 0
    assert "fall_reward=-7.0" in capsys.readouterr().out
    with PIL.Image.open("a.gif") as image:
        assert image.n_frames == 14


def test_a_tuple_parameter_takes_several_values(capsys):
    assert main(["solve", "gaussian_bandit", "--means", "-1", "2.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["start_value"] == 2.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("envs cartpole", "Did you mean 'CartPole-v1'"),
        ("envs CartPole-v1 --gravty 1", "Did you mean '--gravity'"),
        ("envs --plot a.gif", "needs the name"),
        ("envs random_maze --size 4", "at least 5"),
        ("solve CartPole-v1", "not a finite problem"),
    ],
)
def test_invalid_input_exits_with_status_2(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
