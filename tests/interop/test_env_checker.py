import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.oracles import Camera, Machine

COUNTER = itertools.count()


def make_camera(transition=None, **attributes):
    def step(self, key, state, action):
        return transition(state, action)

    return type("Faulty", (Camera,), attributes | ({"step": step} if transition else {}))()


def mutate_state(state, action):
    state["time"] += 1
    return state, 0.0, False


@pytest.mark.slow
def test_valid_environments_pass():
    assert jaxrl.check_env(Camera()) is None
    assert jaxrl.check_env(make_machine(0.3)) is None


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            make_camera(lambda s, a: (s | {"time": s["time"] + 0.5}, 0, False)),
            r"state\['time'\] as int32.*float32",
        ),
        (
            make_camera(lambda s, a: (s | {"position": s["position"][:1]}, 0, False)),
            r"state\['position'\] as float32\[2\]",
        ),
        (make_camera(lambda s, a: ({"time": 0}, 0, False)), r"state\['position'\].*but step gives"),
        (make_camera(lambda s, a: (s, s["position"], False)), "reward must be a scalar"),
        (make_camera(lambda s, a: (s, 0, 0.0)), "terminated must be a bool"),
        (
            make_camera(lambda s, a: (s, 0, False, False, {})),
            r"must return \(state, reward, terminated\)",
        ),
        (
            make_camera(lambda s, a: (s, 1 if a else 0, False)),
            "<lambda>, line .* cannot be compiled",
        ),
        (make_camera(lambda s, a: (s, next(COUNTER), False)), "not pure: reward differs"),
        (make_camera(reset=lambda self, key: object()), "state is a object.*NamedTuple"),
        (make_camera(lambda s, a: (s, 0 * random.random(), False)), "global generator"),
        (make_camera(mutate_state), r"changes state\['time'\] in place"),
        (make_camera(lambda s, a: (s, jnp.log(a - 1.0), False)), "reward is (nan|-inf)"),
        (
            make_camera(
                lambda s, a: (s | {"position": s["position"] * jnp.array([1, 9])}, 0, False)
            ),
            r"obs\['parts'\]\[1\]\[1\] is .* 0 to 1",
        ),
        (make_camera(max_steps=7), r"obs\['parts'\]\[0\] is 6"),
        (
            make_camera(
                reset=lambda self, key: {"time": 0, "position": np.random.default_rng().random(2)}
            ),
            r"state\['position'\] differs",
        ),
        (
            make_camera(observation_space=jaxrl.Box(0, 1, (2,))),
            "observation_space gives obs, but observe",
        ),
        (make_camera(observation_space={"a": jaxrl.Discrete(2)}), "Tree"),
        (make_camera(legal_actions=lambda self, state: jnp.ones(3, bool)), r"bool\[2\].*bool\[3\]"),
        (
            make_camera(legal_actions=lambda self, state: jnp.full(2, state["time"] < 2)),
            "allows nothing",
        ),
    ],
)
def test_each_violation_names_its_field(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.check_env(env)


def test_a_rollout_names_a_changed_dtype_too():
    env = make_camera(lambda s, a: (s | {"time": s["time"] + 0.5}, 0, False))
    with pytest.raises(TypeError, match=r"state\['time'\]"):
        jaxrl.rollout(env, None, jax.random.key(0), num_envs=2, num_steps=2)


def make_machine(wear_rate, bonus=0.0, termination_rate=0.0, **attributes):
    def step(self, key, state, action):
        table = self.outcome_table(state, action)
        worn, terminated = jax.random.uniform(key, (2,)) < jnp.array([wear_rate, termination_rate])
        return (
            self.states.unpack(table.state[worn.astype(int)]),
            table.reward[0] + bonus,
            terminated,
        )

    return type("CustomSampler", (Machine,), {"step": step, **attributes})()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_machine(0.34), r"step disagrees with outcomes in state \(wear=.*: wear is \d in"),
        (make_machine(0.3, bonus=0.01), "the mean reward"),
        (make_machine(0.3, termination_rate=0.01), "terminated is"),
        (
            make_machine(0.3, reset=lambda self, key: self.states.unpack(jnp.array([0, 2]))),
            "start: spares is 2",
        ),
    ],
)
@pytest.mark.slow
def test_a_sampler_must_agree_with_outcomes(env, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.check_env(env)
