"""Policies and final values given as pandas objects are aligned by label."""

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.core.policy_inputs import build_table_policy
from jaxrl.core.states import States

STATES = ["low", "mid", "high"]
ACTIONS = ["wait", "cut"]
TRANSITIONS = np.array([[[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], [[1, 0, 0]] * 3])
REWARDS = np.array([[0, 0], [0, 1], [4.0, 2]])
MODEL = jaxrl.MDP.from_dense(TRANSITIONS, REWARDS, states=STATES, actions=ACTIONS, discount=0.9)
PROBABILITIES = np.array([[0.9, 0.1], [0.3, 0.7], [0.0, 1.0]])
FRAME = pd.DataFrame(PROBABILITIES, STATES, ACTIONS).iloc[::-1, ::-1]
SERIES = pd.Series({"high": "wait", "low": "wait", "mid": "cut"})


def read_table(policy, timed=False):
    return build_table_policy(policy, MODEL.states, MODEL.actions, timed).table.tolist()


def test_a_frame_of_probabilities_has_the_values_of_its_chain():
    chain = np.einsum("sa,ast->st", PROBABILITIES, TRANSITIONS)
    expected = np.linalg.solve(np.eye(3) - 0.9 * chain, (PROBABILITIES * REWARDS).sum(1))
    np.testing.assert_allclose(jaxrl.evaluate(MODEL, FRAME).values, expected)


def test_every_layout_is_aligned():
    rows = {state: FRAME.loc[state] for state in STATES}
    assert read_table(SERIES) == read_table(SERIES.to_frame("action")) == [0, 1, 0]
    assert read_table(rows) == read_table(list(rows.values())) == PROBABILITIES.tolist()
    assert read_table([FRAME] * 2, timed=True) == [PROBABILITIES.tolist()] * 2
    stages = pd.DataFrame({"mid": [0, 1], "high": [1, 0], "low": [0, 0]}, index=[1, 0])
    assert read_table(stages, timed=True) == [[0, 1, 0], [0, 0, 1]]
    assert read_table([stages.loc[0], stages.loc[1]], timed=True) == [[0, 1, 0], [0, 0, 1]]
    assert read_table(pd.Series([1, 0, 0])) == [1, 0, 0]


def test_fields_are_matched_by_name():
    states = States(space=jaxrl.Fields(x=2, y=2))
    actions = jaxrl.Fields(buy=2, sell=2)
    frame = pd.DataFrame({"y": [0, 0, 1, 1], "x": [0, 1, 0, 1]})
    frame = frame.assign(sell=frame.y, buy=frame.x).set_index(["y", "x"])
    assert build_table_policy(frame, states, actions, False).table.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (SERIES.drop("mid"), "mid.* is missing"),
        (SERIES.rename({"mid": "low"}), "low.* is repeated"),
        (SERIES.rename({"mid": "top"}), "top"),
        (SERIES.mask(SERIES == "cut"), "no action for state .*mid"),
        (FRAME.rename(columns={"cut": "fell"}), "fell"),
    ],
)
def test_a_wrong_label_is_named(policy, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.evaluate(MODEL, policy)


def test_final_values_are_aligned():
    values = pd.Series({"high": 3.0, "low": 1.0, "mid": 2.0})
    assert jaxrl.solve(MODEL, horizon=1, final_values=values).values[-1].tolist() == [1, 2, 3]


def test_initial_values_are_aligned():
    agent = jaxrl.QLearning(initial_values=FRAME).fit_to_model(MODEL, MODEL)
    np.testing.assert_allclose(agent.initial_values, PROBABILITIES, rtol=1e-6)


def test_a_policy_whose_labels_cannot_be_saved_keeps_its_arrays(tmp_path):
    states = States(space=jaxrl.Discrete([frozenset("a"), frozenset("b")]))
    policy = build_table_policy([1, 0], states, MODEL.actions, timed=False)
    with pytest.warns(UserWarning, match="Only the arrays of this TablePolicy are saved"):
        policy.save(tmp_path / "policy.npz")
    assert jaxrl.load(tmp_path / "policy.npz").restore(policy)(frozenset("a")) == "cut"
