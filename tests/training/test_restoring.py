"""A finished run in an output directory is restored, and scored on the current objective."""

import numpy as np
import pytest

import jaxrl
from jaxrl.checkpoints import store
from jaxrl.training.driver import Driver
from jaxrl.training.request import TrainingRequest
from tests.checkpoints.test_resuming import expect_crash
from tests.probes import Averager
from tests.training.test_custom_agents import GreedyPolicy, train_custom_agent
from tests.training.test_score_objectives import ConstantReward


def test_the_same_call_restores_a_custom_policy(tmp_path, monkeypatch):
    run = train_custom_agent(tmp_path)
    monkeypatch.setattr(Driver, "run", None)
    restored = train_custom_agent(tmp_path)
    assert type(restored.policy) is GreedyPolicy
    assert (restored.policy.params["estimates"] == run.policy.params["estimates"]).all()
    assert restored.best(episodes=16).setting == {"prize": 2}


@pytest.mark.parametrize("is_tabular", [False, True])
def test_a_finished_run_is_rescored_without_training(is_tabular, tmp_path, monkeypatch):
    model = jaxrl.MDP.from_dense(np.ones((1, 1, 1)), np.ones((1, 1)), axes="sas")
    env = model if is_tabular else ConstantReward()
    agent = (jaxrl.QLearning if is_tabular else Averager)(discount=0.5)
    request = TrainingRequest(env, agent, steps=40, seeds=2, eval_every=8)
    original = request.run(out=tmp_path)
    assert original.scores == pytest.approx([2, 2], abs=1e-4)
    monkeypatch.setattr(Driver, "run", None)
    request.setup.set_objective([0.5, 0.9])
    expected = [10, 10] if is_tabular else [20, 20]
    for run in (request.run(out=tmp_path), jaxrl.load(tmp_path)):
        assert run.scores == pytest.approx(expected)
        assert run.metrics.score.dropna().tolist() == pytest.approx(expected)
        assert run.metrics["score_at_discount_0.5"].equals(original.metrics.score)

    request.setup.set_objective([0.5])
    for run in (request.run(out=tmp_path), jaxrl.load(tmp_path)):
        assert run.metrics[original.metrics.columns].equals(original.metrics)


@pytest.mark.parametrize("records_discounts", [True, False])
def test_a_checkpoint_with_another_objective_is_rescored(records_discounts, tmp_path, monkeypatch):
    request = TrainingRequest(ConstantReward(), Averager(discount=0.5), 40, 2, eval_every=8)
    options = {"out": tmp_path, "wave": 1, "checkpoint_every": 16}
    save_checkpoint = store.save_checkpoint

    def save_without_discounts(directory, prefix, arrays, metadata):
        arrays.pop("rows/score/discount")
        return save_checkpoint(directory, prefix, arrays, metadata)

    if not records_discounts:  # as in release 0.1.0
        monkeypatch.setattr(store, "save_checkpoint", save_without_discounts)
    # Seed 0 finishes, and seed 1 stops after 16 steps.
    with expect_crash(Driver, "_save_checkpoint", 4):
        request.run(**options)
    monkeypatch.undo()
    request.setup.set_objective([0.5, 0.9])
    run = request.run(**options)
    assert run.scores.tolist() == [20, 20]
    assert run.metrics.score.dropna().tolist() == [20] * 4
    earlier_scores = run.metrics["score_at_discount_0.5"].dropna()
    assert earlier_scores.tolist() == pytest.approx([2] * 7, abs=1e-4)
