"""Agents with different discounts are compared on one objective."""

import dataclasses

import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.experiments.config import read_experiment
from jaxrl.experiments.results import Experiment
from tests.probes import Arms, Averager


class ConstantReward(Arms):
    """Every policy earns 1 a step."""

    discount = None
    max_steps = 20

    def step(self, key, time, action):
        return time, jnp.float32(1), False


EXPERIMENT = """
steps = 40
environments = ["tests.training.test_score_objectives:ConstantReward"]
agents = [{name = "tests.probes:Averager", discount = 0.5, label = "a"}]
"""
SECOND_AGENT = '}, {name = "tests.probes:Averager", discount = 0.9}]'


def test_a_sweep_of_discounts_has_one_objective():
    env = ConstantReward()
    run = jaxrl.train(env, Averager(), steps=40, sweep={"discount": [0.5, 0.9]})
    assert run.scores.ravel().tolist() == [20, 20]
    assert run.best(episodes=16).mean == 20
    assert run.best(env.replace(discount=0.5), episodes=16).mean == pytest.approx(2, abs=1e-4)
    assert jaxrl.train(env, Averager(discount=0.5), steps=40).scores == pytest.approx(2, abs=1e-4)


def test_an_experiment_has_one_objective_for_each_environment(tmp_path):
    (tmp_path / "a.toml").write_text(EXPERIMENT.replace("}]", SECOND_AGENT))
    cells = read_experiment(tmp_path / "a.toml").cells
    runs = {(cell.environment, cell.agent): cell.request.run() for cell in cells}
    assert Experiment(runs=runs, folder=tmp_path).table().iqm.tolist() == [20, 20]

    label, run = next(iter(runs.items()))
    runs[label] = dataclasses.replace(run, objectives=[run.objectives[0]._replace(discount=0.5)])
    mixed = Experiment(runs=runs, folder=tmp_path)
    assert mixed.table().environment.nunique() == 2
    with pytest.raises(ValueError, match="scored at different discounts"):
        mixed.overall()


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000, "a = " + "{a = " * 5000, "a." * 10**5 + "a = 1", "[" + "'a'." * 10**5],
    ids=["arrays", "tables", "key", "header"],
)
def test_deeply_nested_toml_is_rejected(text, tmp_path):
    (tmp_path / "a.toml").write_text(f"steps = 1\n{text}")
    with pytest.raises(ValueError, match=r"a\.toml: Line 2 nests .* limit of 32"):
        jaxrl.run(tmp_path / "a.toml")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_strings_and_comments_do_not_count_as_nesting(quote, tmp_path):
    label = "[{." * 40
    text = EXPERIMENT.replace('"a"', quote + label + quote) + f"# {label}"
    (tmp_path / "a.toml").write_text(text)
    assert read_experiment(tmp_path / "a.toml").cells[0].agent == label
