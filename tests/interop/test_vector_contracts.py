import gymnasium
import numpy as np
import pytest

import jaxrl


def make_cycle():
    """Action a moves a + 1 states around a cycle of 4. Each state has its own action mask."""
    transitions = np.stack([np.roll(np.eye(4), a + 1, axis=1) for a in range(3)], axis=1)
    legal = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1], [1, 1, 1]], bool)
    options = {"legal": legal, "start": 0, "terminal": [3], "max_steps": 3}
    return jaxrl.MDP.from_dense(transitions, np.ones((4, 3)), axes="sas", **options)


def assert_same_info(actual, expected):
    for name in (name for name in actual if not name.startswith("_")):
        mask = expected.get(f"_{name}", np.zeros(3, bool))
        np.testing.assert_array_equal(actual[f"_{name}"], mask)
        if name == "final_info":
            assert_same_info(actual[name], expected[name])
        elif mask.any():
            np.testing.assert_array_equal(actual[name], expected[name])
    assert expected.keys() <= actual.keys()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_infos_and_partial_resets_match_sync_vector_env(mode):
    model = make_cycle()
    rng = np.random.default_rng(0)
    reference = gymnasium.vector.SyncVectorEnv(
        [lambda: jaxrl.to_gymnasium(model)] * 3, autoreset_mode=mode
    )
    envs = (jaxrl.to_gymnasium(model, 3, autoreset_mode=mode), reference)

    def compare_results(results):
        (*actual, info), (*expected, expected_info) = results
        np.testing.assert_array_equal(actual, expected)
        assert_same_info(info, expected_info)
        return expected, (info["action_mask"], info["_action_mask"])

    _, (legal, _) = compare_results([env.reset(seed=0) for env in envs])
    for time in range(30):
        actions = (legal * rng.random((3, 3))).argmax(axis=1)
        (_, _, terminated, truncated), (legal, _) = compare_results(
            [env.step(actions) for env in envs]
        )
        mask = terminated | truncated if mode == "Disabled" else np.arange(3) == time % 7
        if mask.any():
            _, (reset_legal, _) = compare_results(
                [env.reset(options={"reset_mask": mask}) for env in envs]
            )
            legal = np.where(mask[:, None], reset_legal, legal)


def test_each_seed_of_a_list_gives_the_single_environments_episode():
    env = jaxrl.make("FrozenLake-v1")
    seeds = [5, 8, 5]
    vector = jaxrl.to_gymnasium(env, 3, autoreset_mode="Disabled")
    single = jaxrl.to_gymnasium(env)
    for index, seed in enumerate(seeds):
        vector.reset(seed=seeds)
        single.reset(seed=seed)
        ended = np.zeros(3, bool)
        while not ended[index]:
            if ended.any():
                vector.reset(options={"reset_mask": ended})
            obs, _, terminated, truncated, _ = vector.step(np.full(3, 3 - index % 2))
            assert obs[index] == single.step(3 - index % 2)[0]
            ended = terminated | truncated
    with pytest.raises(gymnasium.error.ResetNeeded, match="has ended"):
        vector.step(np.zeros(3, int))
    with pytest.raises(ValueError, match="num_envs=3"):
        vector.reset(seed=[1, 2])
    with pytest.raises(ValueError, match=r"bool\[3\]"):
        vector.reset(options={"reset_mask": np.array([0, 1])})
