import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxrl
from jaxrl.envs.registry import REGISTRY
from tests.oracles import FOREST, Camera, Machine

CUSTOM_ENVS = {"machine": Machine(), "camera": Camera(), "model": jaxrl.MDP.from_dense(*FOREST)}


# Gymnasium gives the same advice about its own CartPole and Pendulum.
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("name", [*REGISTRY, *CUSTOM_ENVS])
@pytest.mark.slow(except_for=["classroom", "CartPole-v1", "Pendulum-v1", "catch"])
def test_environments_pass_gymnasiums_checker(name):
    check_env(jaxrl.to_gymnasium(CUSTOM_ENVS.get(name) or jaxrl.make(name)))


def test_a_single_env_steps_truncates_and_validates_actions():
    env = jaxrl.to_gymnasium(jaxrl.make("CliffWalking-v1", max_steps=2))
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    assert env.reset(seed=0) == (36, {})
    assert env.step(1) == (36, -100, False, False, {})
    assert env.step(0) == (24, -1, False, True, {})
    with pytest.raises(ValueError, match="outside"):
        env.step(4)


def test_an_illegal_action_is_replaced_and_flagged():
    env = jaxrl.to_gymnasium(jaxrl.make("tic_tac_toe"))
    env.reset(seed=0)
    board, _, _, _, info = env.step(4)
    assert not info["illegal_action"] and (info["action_mask"] == (board == 0)).all()
    board, _, _, _, info = env.step(4)
    assert info["illegal_action"] and np.bincount(board).tolist() == [5, 2, 2]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_matches_sync_vector_env(mode):
    vector = jaxrl.to_gymnasium(jaxrl.make("CliffWalking-v1", max_steps=15), 3, autoreset_mode=mode)
    factories = [lambda: gymnasium.make("CliffWalking-v1", max_episode_steps=15)] * 3
    reference = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    np.testing.assert_array_equal(vector.reset(seed=0)[0], reference.reset(seed=0)[0])
    rng = np.random.default_rng(0)
    terminated_count = 0
    for time in range(40):
        actions = np.array([([0] + [1] * 11 + [2, 0])[time % 14], *rng.integers(4, size=2)])
        *results, info = vector.step(actions)
        *expected, expected_info = reference.step(actions)
        np.testing.assert_array_equal(results, expected)
        np.testing.assert_array_equal(info.get("final_obs"), expected_info.get("final_obs"))
        terminated_count += results[2].sum()
    assert terminated_count


@pytest.mark.parametrize("env", [jaxrl.make("CartPole-v1"), Camera()], ids=["box", "tree"])
def test_a_vector_env_works_under_gymnasiums_wrappers(env):
    vector = gymnasium.wrappers.vector.RecordEpisodeStatistics(jaxrl.to_gymnasium(env, 8))
    assert vector.reset(seed=0)[0] in vector.observation_space
    for _ in range(60):
        assert vector.step(vector.action_space.sample())[0] in vector.observation_space
    assert len(vector.return_queue) > 4 and list(vector.return_queue) == list(vector.length_queue)
