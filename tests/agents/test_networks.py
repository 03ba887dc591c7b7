"""Network inputs and outputs at unusual scales and sizes, and weights in saved files."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrl
from jaxrl.agents.agent import STATE_VERSION, Spaces
from jaxrl.agents.deep import features
from jaxrl.core.keys import create_key
from jaxrl.training import loop
from tests.probes import Aim

VERSION_1 = Path(__file__).parents[1] / "version_1"


def build_policy(observation_space, state_version=STATE_VERSION, **settings):
    """Create a policy with positive weights, so that no ReLU blocks an input."""
    agent = jaxrl.DQN(hidden=(), buffer_size=128, **settings)
    agent = agent.select_state_version(state_version)
    spaces = Spaces(observation_space, jaxrl.Discrete(2), False)
    shapes = jax.eval_shape(lambda: agent.policy(agent.init(create_key(0), spaces)))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)


@pytest.mark.parametrize("shape", [(64, 64, 1), (39, 42, 2)])
def test_the_default_convolutions_read_every_pixel(shape):
    policy = build_policy(jaxrl.Box(0, 1, shape))
    gradient = jax.jit(jax.grad(lambda x: policy.compute_outputs(x).sum()))(np.ones((1, *shape)))
    assert (np.asarray(gradient) > 0).all()


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (990, 1010), (0, 1e6)])
def test_rank_three_boxes_without_pixel_bounds_are_standardised(bounds):
    space = jaxrl.Box(*bounds, (3, 3, 3))
    values = np.random.default_rng(0).normal(1000, 1, (50, 3, 3, 3)).astype(np.float32)
    (moments,) = features.create_observation_moments(space, True)
    encoded = features.encode_observations(space, [moments.add_values(values)], values)
    np.testing.assert_allclose(encoded, (values - values.mean(0)) / values.std(0), atol=0.01)


def test_pixels_are_divided_by_their_bound():
    space = jaxrl.Box(0, 255, (3, 3, 1), np.uint8)
    encoded = features.encode_observations(
        space, features.create_observation_moments(space, True), np.full((1, 3, 3, 1), 51)
    )
    np.testing.assert_allclose(encoded, 0.2, rtol=1e-6)


class Setpoint(jaxrl.Env):
    """One step, which costs the squared distance from `targets[obs]`."""

    targets: np.ndarray
    max_steps = 1
    observation_space = jaxrl.Box(0, 1, (1,))
    action_space = jaxrl.Box([-100, -1], [100, 1])

    def reset(self, key):
        return jax.random.bernoulli(key, shape=(1,)).astype(jnp.float32)

    def step(self, key, state, action):
        return state, -jnp.square(action - self.targets[state[0].astype(int)]).sum(), True


@pytest.mark.parametrize(("first", "second"), [(0.2, 0.8), (-70.8, -70.2), (20, 80)])
def test_wide_action_bounds_beat_the_best_constant_action(first, second, tmp_path):
    targets = np.float32([[first, 0.2], [second, 0.2]])
    agent = jaxrl.A2C(hidden=(32,))
    run = jaxrl.train(Setpoint(targets=targets), agent, steps=60_000, eval_episodes=0)
    run.policy[0].save(tmp_path / "policy.npz")
    policy = jaxrl.load(tmp_path / "policy.npz")
    errors = np.array([policy([0.0]), policy([1.0])]) - targets
    assert np.square(errors).sum(1).mean() < 0.1 * targets[:, 0].var()


def build_chain(rngs):
    return nnx.Sequential(*[nnx.Linear(2, 2, rngs=rngs) for _ in range(11)])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("image", {}, [0.04774410, 0.06398667]),
        ("nnx", {"network": build_chain}, [-0.005348125, -0.003247725]),
    ],
)
def test_networks_of_format_version_1_select_the_same_actions(name, options, expected, tmp_path):
    """The files have wide action bounds; the image is unbounded, and its border is not read."""
    policy = jaxrl.load(VERSION_1 / f"{name}_policy.npz", **options)
    shape = policy.observation_space.shape
    obs = np.linspace(-1, 3, np.prod(shape), dtype=np.float32).reshape(shape)
    policy.save(tmp_path / "policy.npz")
    for loaded in (policy, jaxrl.load(tmp_path / "policy.npz", **options)):
        assert loaded(obs) == pytest.approx(expected, rel=1e-3)


class TwoLayers(nnx.Module):
    def __init__(self, names, rngs):
        self.names = names
        for name in names:
            setattr(self, name, nnx.Linear(2, 2, rngs=rngs))

    def __call__(self, x):
        return getattr(self, self.names[1])(getattr(self, self.names[0])(x))


def test_nnx_weights_are_matched_by_name(tmp_path):
    policy = build_policy(jaxrl.Box(0, 1, (2,)), network=TwoLayers(("a", "b"), nnx.Rngs(0)))
    policy.save(path := tmp_path / "policy.npz")
    loaded = jaxrl.load(path, network=TwoLayers(("a", "b"), nnx.Rngs(1)))
    assert loaded.q([1, 0]) == pytest.approx(policy.q([1, 0]))
    with pytest.raises(ValueError, match=r"file has \['a.bias', 'a.kernel'\].* has \['c.bias'"):
        jaxrl.load(path, network=TwoLayers(("c", "b"), nnx.Rngs(0)))


@pytest.mark.parametrize("network", [nn.Dense(2), lambda rngs: nnx.Linear(1, 2, rngs=rngs)])
def test_user_networks_work_under_the_rbg_generator(network, tmp_path):
    with jax.default_prng_impl("rbg"):
        job = loop.Job(jaxrl.PPO(network=network), Aim())
        jax.eval_shape(lambda: loop.begin(job, jax.random.key(0), loop.spaces_of(job.env)))
        policy = build_policy(Aim.observation_space, network=network)
        policy.save(tmp_path / "policy.npz")
        loaded = jaxrl.load(tmp_path / "policy.npz", network=network)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, policy.params))


def test_saved_keys_are_those_of_the_file_format():
    agent = jaxrl.PQN(hidden=(4,))
    spaces = Spaces(jaxrl.Box(0, 9999, (3, 3, 1)), jaxrl.Discrete(2), False)
    header, arrays = jax.eval_shape(
        lambda: agent.policy(agent.init(create_key(0), spaces))
    ).to_saved()
    assert header["network"]["outputs"] == 2
    assert set(arrays) == {
        *(f"params/layers/_Dense_{i}/{name}" for i in range(3) for name in ("kernel", "bias")),
        *(f"params/layers/LayerNorm_0/{name}" for name in ("scale", "bias")),
        *(f"moments/0/{name}" for name in ("count", "mean", "variance")),
        "value_scale",
    }


def test_state_version_1_has_the_networks_of_the_first_release(tmp_path):
    space = jaxrl.Tree((jaxrl.Box(-9, 9, (64, 64, 1)), jaxrl.Box(-9, 9, (1,))))
    policy = build_policy(space, state_version=1)
    policy.save(tmp_path / "policy.npz")
    for restored in (policy, jaxrl.load(tmp_path / "policy.npz")):
        assert restored.params["layers"]["_Dense_3"]["kernel"].shape == (4 * 4 * 64 + 1, 2)
        assert [moments is not None for moments in restored.moments] == [False, True]
