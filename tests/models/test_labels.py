"""pandas inputs give the same model as NumPy arrays in the model's order."""

import enum

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxrl
from jaxrl.core.labels import align_labels
from jaxrl.core.states import States

STATES = ["low", "mid", "high"]
ACTIONS = ["wait", "cut"]
LABELS = {"states": STATES, "actions": ACTIONS}
RNG = np.random.default_rng(0)
TRANSITIONS = RNG.dirichlet(np.ones(3), (2, 3))
REWARDS = RNG.random((3, 2))
REWARD_FRAME = pd.DataFrame(REWARDS, STATES, ACTIONS)


def shuffle_frame(values, index, columns):
    frame = pd.DataFrame(values, index, columns)
    return frame.iloc[np.roll(np.arange(len(index)), 1), ::-1]


def get_transitions(model):
    return model.transitions.to_scipy().toarray().reshape(3, 2, 3).swapaxes(0, 1)


@pytest.mark.parametrize("states", [STATES, [30, 10, 20], [(0, 1), (0, 0), (1, 0)], range(3)])
def test_every_argument_is_aligned(states):
    index = pd.Index(list(states))
    legal = np.array([[True, False], [True, True], [True, True]])
    model = jaxrl.MDP.from_dense(
        [shuffle_frame(matrix, index, index) for matrix in TRANSITIONS],
        shuffle_frame(REWARDS, index, ACTIONS),
        states=states,
        actions=ACTIONS,
        legal=shuffle_frame(legal, index, ACTIONS),
        start=pd.Series([0.25, 0.75], index[[1, 0]]),
        terminal=pd.Series([True, False, False], index[::-1]),
    )
    np.testing.assert_allclose(get_transitions(model)[:, 1], TRANSITIONS[:, 1])
    np.testing.assert_array_equal(model.rewards, [[REWARDS[0, 0], -np.inf], REWARDS[1], [0, 0]])
    np.testing.assert_array_equal(model.start, [0.75, 0.25, 0])
    np.testing.assert_array_equal(model.terminal, [False, False, True])


@pytest.mark.parametrize("axes", ["ass", "sas"])
def test_each_form_of_rewards_is_aligned(axes):
    transitions = TRANSITIONS if axes == "ass" else TRANSITIONS.swapaxes(0, 1)
    model = jaxrl.MDP.from_dense(transitions, REWARDS, **LABELS)
    pairs = REWARD_FRAME.rename_axis(index="state", columns="action").stack()
    by_successor = np.arange(18.0).reshape(transitions.shape)
    by_pair = by_successor.swapaxes(0, 1) if axes == "ass" else by_successor
    rows = STATES if axes == "ass" else ACTIONS
    for rewards, expected in [
        (REWARD_FRAME.wait[::-1], REWARDS[:, 0]),
        (pairs.sort_values(), REWARDS),
        (pairs.swaplevel().sort_index(), REWARDS),
        ([row[::-1] for _, row in REWARD_FRAME.iterrows()], REWARDS),
        (pd.DataFrame(REWARDS), REWARDS),
        ([shuffle_frame(matrix, rows, STATES) for matrix in by_successor], by_successor),
        (shuffle_frame(by_pair.reshape(6, 3), pairs.index, STATES), by_successor),
    ]:
        expected = model.replace(rewards=expected).rewards
        np.testing.assert_array_equal(model.replace(rewards=rewards).rewards, expected)
        built = jaxrl.MDP.from_dense(transitions, rewards, **LABELS)
        np.testing.assert_array_equal(built.rewards, expected)


def test_omitted_labels_come_from_the_first_labelled_argument():
    frames = [pd.DataFrame(TRANSITIONS[0], STATES, STATES).iloc[:, ::-1]]
    frames.append(shuffle_frame(TRANSITIONS[1], STATES, STATES))
    model = jaxrl.MDP.from_dense(frames, REWARD_FRAME[::-1])
    assert list(model.states) == STATES
    np.testing.assert_allclose(get_transitions(model), TRANSITIONS)
    np.testing.assert_array_equal(model.rewards, REWARDS)
    matrices = list(map(scipy.sparse.csr_array, TRANSITIONS))
    numbered = jaxrl.MDP.from_sparse(matrices, shuffle_frame(REWARDS, range(3), range(2)))
    assert numbered.states.space == jaxrl.Discrete(3)
    np.testing.assert_array_equal(numbered.rewards, REWARDS)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (REWARD_FRAME.drop("mid"), "index of the rewards.*state 'mid' is missing"),
        (REWARD_FRAME.iloc[[0, 1, 1]], "state 'mid' is repeated"),
        (REWARD_FRAME.rename(columns={"cut": "fell"}), "columns of the.*Unknown action 'fell'"),
        (REWARD_FRAME.stack()[1:], "state 'low', action 'wait' is missing"),
        (REWARD_FRAME.set_axis([2, 0, 1]), "state 2 is not a label"),
    ],
)
def test_errors_name_the_invalid_label(rewards, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.MDP.from_dense(TRANSITIONS, rewards, **LABELS)


def test_observation_probabilities_are_aligned():
    emissions = RNG.dirichlet(np.ones(2), (2, 3))
    observations = ["quiet", "loud"]
    frames = [shuffle_frame(matrix, STATES, observations) for matrix in emissions]
    options = LABELS | {"observations": observations}
    model = jaxrl.POMDP.from_dense(TRANSITIONS, frames, REWARDS, **options)
    np.testing.assert_allclose(model.emissions, emissions)
    frames[0] = pd.DataFrame(emissions[0], STATES, observations)
    inferred = jaxrl.POMDP.from_dense(TRANSITIONS, frames, REWARDS)
    assert inferred.observations == model.observations
    np.testing.assert_allclose(inferred.emissions, emissions)


def test_levels_match_fields_by_name_and_omitted_states_are_dropped():
    space = jaxrl.Fields(wear=range(1, 3), gear=enum.IntEnum("Gear", ["LOW", "HIGH"]))
    states = States(space=space, subset=np.array([[1, 1], [1, 2], [2, 2]]))
    index = pd.MultiIndex.from_product([["HIGH", "LOW"], [1, 2]], names=["gear", "wear"])
    aligned = align_labels(pd.Series([10, 20, 30, 40], index), "values", {"state": states})
    np.testing.assert_array_equal(aligned, [30, 10, 20])
