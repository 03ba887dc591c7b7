import json

import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.cli.main import main
from jaxrl.core.statistics import compute_iqm_interval
from jaxrl.experiments.config import read_experiment

EXPERIMENT = """
steps = 3000
seeds = 4
tensorboard = true

[[environments]]
name = "tests.oracles:Machine"
label = "<script>$^$"
breakdown_cost = [10, 20]

[[agents]]
name = "q_learning"
learning_rate = [0.1, 0.5]
"""


@pytest.mark.filterwarnings("ignore::jaxrl.TrainingWarning")
def test_an_experiment_is_run_reported_and_not_run_again(tmp_path, capsys, compilations):
    (tmp_path / "a.toml").write_text(EXPERIMENT, encoding="utf-8-sig")
    experiment = jaxrl.run(tmp_path / "a.toml")
    ((_, run),) = experiment.runs.items()
    assert run.scores.shape == (2, 2, 4)
    expected_iqms = scipy.stats.trim_mean(run.scores, 0.25, axis=-1).ravel()
    assert experiment.table().iqm.to_numpy() == pytest.approx(expected_iqms)
    page = (tmp_path / "a/report.html").read_text()
    assert "<script" not in page and "&lt;script" in page and "http" not in page
    assert len(list((tmp_path / "a/tensorboard").rglob("events*"))) == 4
    assert json.loads((tmp_path / "a/settings.json").read_text())["versions"]["jax"]
    assert jaxrl.load(tmp_path / "a").table().equals(experiment.table())
    compilations.clear()
    assert main(["run", str(tmp_path / "a.toml"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["table"]) == 4
    assert not compilations


def test_static_lists_make_separate_runs_and_numeric_lists_are_swept(tmp_path):
    text = 'environments = ["CartPole-v1"]\n[[agents]]\nname = "pqn"\nhidden = [[8], [8, 8]]\n'
    (tmp_path / "a.toml").write_text(f"{text}td_lambda = [0.5, 0.9]")
    cells = read_experiment(tmp_path / "a.toml").cells
    assert [(cell.request.agent.hidden, cell.request.plan.shape) for cell in cells] == [
        ((8,), (2, 1)),
        ((8, 8), (2, 1)),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "Unknown key 'seed'. Did you mean 'seeds'"),
        ("3000", "3 000", "line 2"),
        ("3000", '"many"', "q_learning on .*: steps must be a whole number"),
        ("Machine", "Engine", "entry 1 of environments: tests.oracles:Engine cannot be imported"),
        ("0.5]", "-1]", "learning_rate must be"),
        ("learning_rate", "lerning_rate", "entry 1 of agents: Unknown parameter 'lerning_rate'"),
        ("0.5]", '0.5]\n[[agents]]\nname = "q_learning"', "entry 2 .* listed twice"),
        (
            "[[agents]]",
            '[[environments]]\nname = "Pendulum-v1"\n[[agents]]',
            "on Pendulum.*a table",
        ),
    ],
)
def test_the_file_is_validated_before_any_training(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(EXPERIMENT.replace(old, new))
    with pytest.raises(ValueError, match=f"a.toml: .*{message}"):
        jaxrl.run(tmp_path / "a.toml")
    assert not (tmp_path / "a").exists()


def test_the_file_can_name_a_device(tmp_path):
    text = 'environments = ["forest"]\nagents = ["q_learning"]\ndevice = "cpu"'
    (tmp_path / "a.toml").write_text(text)
    assert read_experiment(tmp_path / "a.toml").options == {"device": "cpu"}


def test_the_bootstrap_interval_matches_scipy():
    scores = np.random.default_rng(0).exponential(size=40)

    def compute_iqm(x, axis):
        return scipy.stats.trim_mean(x, 0.25, axis=axis)

    expected = scipy.stats.bootstrap([scores], compute_iqm, method="percentile", rng=0)
    assert compute_iqm_interval([scores])[1] == pytest.approx(
        expected.confidence_interval, abs=0.04
    )
