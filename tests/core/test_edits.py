"""An edit to user code, or to a value that it reads, takes effect in the next call."""

import os
import sys
import types
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import jaxrl
from jaxrl.checkpoints.fingerprints import compute_fingerprint
from jaxrl.core.introspection.definitions import refresh_definition
from tests.probes import Arms, Averager

KEY = jax.random.key(0)
PRICE = 1.0


def create_env_class(get_reward):
    """One state, whose best action earns `get_reward()` at discount 1/2."""

    class Shop(jaxrl.FiniteEnv):
        scale: float = 1.0
        discount = 0.5
        states = 1
        actions = 2

        def start(self):
            return 0

        def outcomes(self, state, action):
            return jaxrl.Outcome(1.0, state, self.scale * get_reward() * action)

    return Shop


def create_sampled_env(get_reward):
    class Source(jaxrl.Env):
        discount = 1.0
        observation_space = action_space = jaxrl.Discrete(2)

        def reset(self, key):
            return jnp.int32(0)

        def step(self, key, state, action):
            return state, get_reward(), True

    return Source()


def read_rollout_reward(env, policy=None):
    return jaxrl.rollout(env, policy, KEY, num_envs=1, num_steps=1).reward.item()


def create_sources(directory, monkeypatch):
    """For each kind of mutable state, a function that reads it and one that writes it."""
    table = np.ones(2)
    config = {"a": [1.0]}
    price = 1.0
    path = directory / "price.txt"
    namespace = types.SimpleNamespace(price=1.0)
    module = types.ModuleType("settings")
    frame = pd.DataFrame({"price": [1.0]})

    class Prices:
        price = 1.0

        def get_price(self):
            return self.price

    def set_closure(value):
        nonlocal price
        price = value

    def set_frame(value):
        frame.loc[0, "price"] = value

    prices = Prices()
    return {
        "global": (
            lambda: PRICE,
            lambda x: monkeypatch.setattr(sys.modules[__name__], "PRICE", x),
        ),
        "closure": (lambda: price, set_closure),
        "array": (lambda: jnp.asarray(table)[1], table.fill),
        "dict": (lambda: config["a"][0], lambda x: config["a"].__setitem__(0, x)),
        "attribute": (lambda: namespace.price, lambda x: setattr(namespace, "price", x)),
        "module": (lambda: module.price, lambda x: setattr(module, "price", x)),
        "constant": (prices.get_price, lambda x: setattr(Prices, "price", x)),
        "method": (
            lambda: prices.get_price(),
            lambda x: setattr(Prices, "get_price", lambda self: x),
        ),
        "frame": (lambda: frame.price[0], set_frame),
        "environ": (
            lambda: float(os.environ["JAXRL_PRICE"]),
            lambda x: monkeypatch.setenv("JAXRL_PRICE", str(x)),
        ),
        "file": (lambda: float(path.read_text()), lambda x: path.write_text(str(x))),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "global",
        "closure",
        "array",
        "dict",
        "attribute",
        "module",
        "constant",
        "method",
        "frame",
        "environ",
        "file",
    ],
)
def test_each_kind_of_state_changes_the_digest(kind, tmp_path, monkeypatch):
    get_price, set_price = create_sources(tmp_path, monkeypatch)[kind]
    env = create_sampled_env(get_price)
    digests = []

    def probe(env):
        return env.step(KEY, 0, 0)

    for price in (1.0, 1.0, 3.0, 1.0):
        set_price(price)
        digests.append(refresh_definition(env, probe))
    assert digests[0] == digests[1] == digests[3] != digests[2]


def test_exact_and_sampled_entry_points_follow_an_edit():
    table = np.ones(2)
    env = create_env_class(lambda: jnp.asarray(table)[1])()
    batch = jaxrl.Batch(env=env, num_envs=1)
    state = batch.reset(KEY)
    for price in (1.0, 3.0):
        table[1] = price
        assert batch.step(state, np.ones(1, int))[1].reward.item() == price
        assert jaxrl.solve(env).start_value == pytest.approx(2 * price)
        assert jaxrl.evaluate(env, [1], episodes=2).mean == pytest.approx(2 * price)
    table[1] += 1e-12
    assert jaxrl.tabulate(env).rewards[0, 1] == 3 + 1e-12


def test_an_array_edited_in_place_is_converted_again():
    table = np.ones(2)
    env = create_sampled_env(lambda: jnp.asarray(table)[1])
    for price in (1.0, 3.0):
        table[1] = price
        assert read_rollout_reward(env) == price


def test_a_helper_that_jax_caches_is_traced_again(monkeypatch):
    clear_calls = []
    prices = [1.0]
    helper = jax.jit(lambda: prices[0])
    # Clearing every cache would slow down the other tests.
    monkeypatch.setattr(jax, "clear_caches", lambda: clear_calls.append(helper.clear_cache()))
    env = create_sampled_env(helper)
    for prices[0] in (1.0, 1.0, 3.0):
        assert read_rollout_reward(env) == prices[0]
    assert len(clear_calls) == 1


def test_edited_spaces_and_defaults_take_effect():
    env_class = create_env_class(lambda: 1.0)
    assert jaxrl.tabulate(env_class()).rewards.tolist() == [[0, 1]]
    env_class.actions = 3
    env_class.scale = 2.0
    env_class.discount = 0.75
    model = jaxrl.tabulate(env_class())
    assert model.rewards.tolist() == [[0, 2, 4]] and model.discount == 0.75


def test_only_a_changed_trace_recompiles(compilations):
    config = {"price": 1.0, "unused": 0, "calls": 0}

    def get_price():
        config["calls"] += 1
        return config["price"]

    env_class = create_env_class(get_price)
    env = env_class()
    model = jaxrl.tabulate(env)
    read_rollout_reward(env, [1])
    compilations.clear()
    config["unused"] = 1
    assert jaxrl.tabulate(env) is model
    assert jaxrl.tabulate(env_class(scale=2.0)).rewards[0, 1] == 2
    assert read_rollout_reward(env_class(scale=2.0), [1]) == 2
    assert not compilations


def test_function_policies_and_policy_classes_follow_an_edit():
    env = create_env_class(lambda: 1.0)()
    actions = np.zeros(1, int)

    class Constant(jaxrl.Policy):
        def act(self, key, obs, legal=None, time=0):
            return jnp.int32(actions[0])

    def choose_action(state):
        return jnp.asarray(actions)[state]

    for actions[0] in (0, 1):
        assert jaxrl.evaluate(env, choose_action).mean == pytest.approx(2 * actions[0])
        for policy in (choose_action, Constant(action_space=env.action_space)):
            assert read_rollout_reward(env, policy) == actions[0]


def test_tree_search_follows_an_edit():
    prices = [1.0]
    policy = jaxrl.MCTS(create_env_class(lambda: prices[0])(), simulations=8, depth=1)
    for prices[0] in (1.0, -1.0):
        assert policy(0) == (prices[0] > 0)


def test_training_follows_an_edit_to_the_policy_of_an_agent(compilations):
    actions = [0]

    class Constant(jaxrl.Policy):
        weights: Any

        def act(self, key, obs, legal=None, time=0):
            return jnp.int32(actions[0])

    class Learner(Averager):
        def policy(self, state):
            return Constant(weights=state, action_space=Arms.action_space)

    for actions[0] in (0, 1, 1):
        compilations.clear()
        run = jaxrl.train(Arms(noise=0.0), Learner(), steps=4, eval_episodes=2)
        assert run.scores.item() == actions[0]
    assert not compilations


def test_networks_and_schedules_are_part_of_an_agent():
    config = {"gain": 1.0}

    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, features):
            return config["gain"] * nn.Dense(2)(features)

    def get_rate(step):
        return config["gain"] * 1e-3

    def read_structures():
        agents = [jaxrl.PPO(network=Scaled()), jaxrl.QLearning(epsilon=get_rate)]
        Scaled().init(KEY, jnp.ones(1))
        for agent in agents:
            refresh_definition(agent)
        return list(map(jax.tree.structure, agents))

    before = read_structures()
    assert read_structures() == before
    config["gain"] = 2.0
    assert all(old != new for old, new in zip(before, read_structures(), strict=True))


def test_a_matrix_free_result_rejects_an_edited_definition():
    config = {"price": 1.0, "unused": 0}
    env = create_env_class(lambda: config["price"])()
    solution = jaxrl.solve(env, matrix_free=True)
    config["price"] = 3.0
    for compute in (lambda: solution.q, lambda: jaxrl.solve(solution.model)):
        with pytest.raises(ValueError, match="Shop was edited after this matrix-free model"):
            compute()
    config.update(price=1.0, unused=1)
    np.testing.assert_allclose(solution.q, [[1, 2]], atol=1e-5)


@pytest.mark.parametrize(
    "create",
    [
        scipy.stats.poisson,
        lambda x: scipy.sparse.csr_array([[x]]),
        lambda x: types.SimpleNamespace(table=np.pad([x], 1000)),
    ],
)
def test_saved_settings_include_values_that_repr_omits(create):
    assert (
        compute_fingerprint(create(1.0))
        == compute_fingerprint(create(1.0))
        != compute_fingerprint(create(2.0))
    )


def test_gradients_and_sweeps_reject_an_edited_definition():
    prices = [1.0]
    env = create_env_class(lambda: prices[0])()
    solution = jaxrl.solve(env)
    sweep = jaxrl.solve(env, sweep={"scale": [1.0, 2.0]})
    prices[0] = 3.0
    np.testing.assert_allclose(solution.q, [[1, 2]], atol=1e-5)
    for compute in (solution.gradient, lambda: sweep[1]):
        with pytest.raises(ValueError, match="Shop was edited after"):
            compute()
    prices[0] = 1.0
    assert solution.gradient()["scale"] == pytest.approx(2)


def test_a_gymnasium_step_follows_an_edit():
    prices = [1.0]
    env = jaxrl.to_gymnasium(create_env_class(lambda: prices[0])())
    env.reset(seed=0)
    for prices[0] in (1.0, 3.0):
        assert env.step(1)[1] == prices[0]


def test_a_library_module_in_a_closure_is_followed(monkeypatch):
    local_os = os
    env = create_sampled_env(lambda: float(local_os.environ["JAXRL_PRICE"]))
    for price in (1.0, 3.0):
        monkeypatch.setenv("JAXRL_PRICE", str(price))
        assert read_rollout_reward(env) == price
