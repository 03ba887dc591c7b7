"""Mistakes that a trace hides are rejected, and the valid programs that resemble them are not."""

import enum
import functools
import operator
import random
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Outcome
from jaxrl.core import env_validation
from jaxrl.core.env import require_env
from jaxrl.core.env_validation import validate_model, validate_sampler
from jaxrl.core.states import States
from jaxrl.runtime.build_monitor import monitor_build

Action = enum.IntEnum("Action", "WAIT SELL", start=0)
Gear = enum.IntEnum("Gear", "LOW HIGH", start=0)
SELL_NAME = "SELL"
GENERATOR = np.random.default_rng(0)
LARGE_PRICES = np.array([1, 5_000_000_000])


class Shop(jaxrl.FiniteEnv):
    discount = 0.5
    states = jaxrl.Fields(stock=2, gear=Gear)
    actions = Action

    def start(self):
        return (0, Gear.HIGH)

    def outcomes(self, state, action):
        return Outcome(1.0, state, action == Action.SELL)


def create_shop(reward):
    def outcomes(self, state, action):
        return Outcome(1.0, state, reward(state, action))

    return type("Variant", (Shop,), {"outcomes": outcomes})()


@pytest.mark.parametrize(
    "reward",
    [
        lambda s, a: "SELL" == a,  # noqa: SIM300
        lambda s, a: a != "sell",
        lambda s, a: a == SELL_NAME,
        lambda s, a: a in ("SELL", "BUY"),
        lambda s, a: a in {"SELL"},
        lambda s, a: operator.eq(jnp.minimum(a, 1), Action.SELL.name),
        lambda s, a: (s.gear, a) == ("LOW", "SELL"),
        lambda s, a: a is Action.SELL,
        lambda s, a: jnp.add(a, s.gear is not Gear["LOW"]),
        lambda s, a: any([s[1] is gear for gear in Gear]),  # noqa: C419
        jax.jit(lambda s, a: a is Action.SELL),
    ],
)
def test_a_comparison_that_is_always_false_is_rejected_with_its_line(reward):
    line = getattr(reward, "__wrapped__", reward).__code__.co_firstlineno
    with pytest.raises(TypeError, match=f"line {line}: .* integer array"):
        jaxrl.solve(create_shop(reward))


@pytest.mark.parametrize("reward", [lambda s, a: {Action.SELL: 1}[a], lambda s, a: a.name])
def test_using_a_traced_value_as_a_member_names_the_line(reward):
    with pytest.raises(TypeError, match=f"line {reward.__code__.co_firstlineno}, cannot be"):
        jaxrl.solve(create_shop(reward))


def test_comparisons_of_static_values_are_valid():
    mode = Gear.LOW
    name = "sell"

    def reward(state, action):
        is_enabled = mode is Gear.LOW and name == "sell" and action is not None
        return is_enabled * ~(action == Action.WAIT) * (str(action.dtype) != "bool")

    assert jaxrl.solve(create_shop(reward)).start_value == pytest.approx(2)


def test_comparisons_in_policies_and_python_functions_are_checked():
    with pytest.raises(TypeError, match="`is` never"):
        jaxrl.evaluate(Shop(), lambda state: state.gear is Gear.HIGH)
    states = States(space=Shop.states)
    for function in (lambda s: s.gear is Gear.LOW, lambda s: s.stock > 0 and s.gear in ["LOW"]):
        with pytest.raises(TypeError, match="integer array"):
            states.apply_function(function)
    assert states.apply_function(lambda s: Gear(s.gear) is Gear.LOW) == [True, False] * 2


@pytest.mark.parametrize(
    "reward",
    [
        lambda s, a: np.random.rand() < 1e-9,  # noqa: NPY002
        lambda s, a: random.randrange(1, 3),
        lambda s, a: GENERATOR.integers(2),
        lambda s, a: np.random.default_rng().random() < 1e-9,
        jax.jit(lambda s, a: GENERATOR.random()),
    ],
)
def test_a_random_draw_is_rejected_with_its_line(reward):
    line = getattr(reward, "__wrapped__", reward).__code__.co_firstlineno
    for entry_point in (jaxrl.solve, validate_sampler):
        with pytest.raises(ValueError, match=f"line {line} is not pure"):
            entry_point(create_shop(reward))


def test_seeded_and_cached_draws_are_valid():
    get_price = functools.cache(lambda: GENERATOR.random())

    def draw_from(generator):
        return generator.random()

    validate_model(create_shop(lambda s, a: get_price() + draw_from(np.random.default_rng(1))))


@pytest.mark.parametrize(
    "name",
    [
        "is_legal",
        "legal_action",
        "valid_actions",
        "terminal",
        "is_done",
        "final_values",
        "max_step",
        "gamma",
    ],
)
def test_a_similar_member_that_is_never_read_is_rejected(name):
    env = type("Variant", (Shop,), {name: 0.9})()
    with pytest.raises(TypeError, match=f"Variant.{name} is never read"):
        jaxrl.solve(env)


def has_ended(env, state):
    return env.is_done(state)


def test_a_similar_member_that_is_read_is_valid():
    class Valid(Shop):
        gamma = 0.9
        discount = gamma
        max_stock = 1

        def is_done(self, state):
            return state.stock == 0

        def final_values(self, state):
            return 10.0

        def outcomes(self, state, action):
            return Outcome(1.0, state, 1.0, ~has_ended(self, state))

    env = Valid()
    solution = jaxrl.solve(env, horizon=1, final_values=env.final_values)
    assert solution.start_value == pytest.approx(10)


def test_a_member_computed_from_a_default_is_rejected_once_outdated():
    class DerivedDiscount(Shop):
        beta: float = 0.9
        slip: float = 0.9
        discount = beta

    for env in (
        DerivedDiscount(),
        DerivedDiscount(slip=0.5),
        DerivedDiscount(beta=0.5, discount=0.5),
    ):
        require_env(env)
    with pytest.raises(ValueError, match=r"discount was computed once.* ignores beta=0\.5"):
        jaxrl.solve(DerivedDiscount(beta=0.5))


def create_counter(reward, last_state, states=2000):
    def outcomes(self, state, action):
        return Outcome(1.0, jnp.minimum(state + 100, last_state), reward(state))

    members = {"discount": 0.5, "states": states, "actions": 1, "start": lambda self: 0}
    return type("Counter", (jaxrl.FiniteEnv,), members | {"outcomes": outcomes})()


def test_a_sampler_that_overflows_in_a_reachable_state_is_rejected():
    with pytest.raises(ValueError, match=r"state 1300, action 0: .* overflow of int32, in .* line"):
        jaxrl.check_env(create_counter(lambda state: -0.001 * state**3, 1500))
    with pytest.raises(ValueError, match="overflow of int32"):
        validate_sampler(create_counter(lambda s: jnp.asarray(LARGE_PRICES)[s % 2], 1, 2**30))
    validate_sampler(create_counter(lambda state: -0.001 * state**3, 1200))


@pytest.mark.parametrize("matrix_free", [False, True])
def test_the_time_limit_covers_building_the_model(matrix_free):
    env = create_counter(lambda state: 1.0, 10**7 - 1, 10**7)
    start_time = time.process_time()
    with pytest.raises(TimeoutError, match="while building the model"):
        jaxrl.solve(env, time_limit=0.01, matrix_free=matrix_free, progress=False)
    assert time.process_time() - start_time < 10


def test_building_the_model_reports_progress():
    reports = []
    with monitor_build(reports.append):
        jaxrl.tabulate(Shop())
    assert "1 of 1 states checked" in reports


def test_each_sampling_entry_point_rejects_an_overflow():
    env = create_counter(lambda state: -0.001 * state**3, 1500)
    for sample in (
        jax.jit(lambda: jaxrl.rollout(env, None, jax.random.key(0), num_envs=2, num_steps=2)),
        lambda: jaxrl.evaluate(env, None, episodes=2),
        lambda: jaxrl.train(env, jaxrl.PPO(), steps=10_000),
    ):
        with pytest.raises(ValueError, match="overflow of int32"):
            sample()


def test_final_values_and_random_policies_are_checked():
    with pytest.raises(TypeError, match="never equals 'HIGH'"):
        jaxrl.solve(Shop(), horizon=1, final_values=lambda state: state.gear == "HIGH")
    with pytest.raises(ValueError, match="is not pure"):
        jaxrl.evaluate(Shop(), lambda state: GENERATOR.integers(2))


def test_a_table_that_jitted_code_has_read_keeps_its_precision():
    table = np.array([0.1, 0.7])
    read_table = jax.jit(lambda index: jnp.asarray(table)[index])
    read_table(0)
    solution = jaxrl.solve(create_shop(lambda state, action: read_table(action)))
    assert solution.start_value == pytest.approx(1.4, abs=1e-12)


class DerivedLimit(Shop):
    size: int = 4
    max_steps = 10 * size


def test_passing_a_derived_member_is_valid_even_at_its_default_value():
    env = DerivedLimit(size=5, max_steps=40)
    for valid in (env, env.replace(discount=0.9), jax.tree.map(lambda leaf: leaf, env)):
        require_env(valid)
    for outdated in (DerivedLimit(size=5), DerivedLimit().replace(size=5)):
        require_env(outdated, unused=["max_steps"])
        with pytest.raises(ValueError, match="max_steps was computed once"):
            jaxrl.Batch(env=outdated, num_envs=1)


def test_reading_an_attribute_of_another_object_does_not_count():
    options = types.SimpleNamespace(gamma=0.9)
    env = type("Variant", (Shop,), {"gamma": options.gamma})()
    with pytest.raises(TypeError, match=r"Variant\.gamma is never read"):
        require_env(env)
    env = type("Variant", (Shop,), {"terminal": lambda self, state: True})()
    with pytest.raises(TypeError, match=r"Variant\.terminal is never read"):
        assert jaxrl.tabulate(env).terminal is not None


def test_a_member_that_the_caller_reads_is_valid():
    env = type("Variant", (Shop,), {"gamma": 0.9, "reward": lambda self: 1})()
    require_env(env)
    assert env.gamma == 0.9 and (lambda other: other.reward())(env) == 1


def test_sampling_ignores_unread_final_values():
    env = type("Variant", (Shop,), {"terminal_value": lambda self, state: 1.0})()
    jaxrl.rollout(env, None, jax.random.key(0), num_envs=1, num_steps=1)


def create_scaled_class(get_outcomes):
    class Scaled(jaxrl.FiniteEnv):
        scale: float = 0.0
        states = 4
        actions = 1

        def start(self):
            return 3

        def outcomes(self, state, action):
            return get_outcomes(self.scale, state)

    return Scaled


@pytest.mark.parametrize(
    "get_outcomes",
    [
        lambda x, s: Outcome(1.0, s, jnp.arange(4.0)[(4 * s * x).astype(int)]),
        lambda x, s: Outcome(1.0, s, jnp.arange(4.0)[jnp.where(x > 0.2, s + 1, s)]),
        lambda x, s: Outcome(1.0, s, 0.0, jnp.maximum(x - 0.2, 0.0)),
    ],
    ids=["conversion", "comparison", "terminated"],
)
def test_a_fault_that_depends_on_a_real_parameter_is_detected_after_a_pass(get_outcomes):
    env_class = create_scaled_class(get_outcomes)
    validate_sampler(env_class(scale=0.1))
    with pytest.raises(ValueError, match="In state 3"):
        validate_sampler(env_class(scale=0.5))


def test_a_fault_masked_by_a_zero_probability_is_detected_after_a_pass():
    env_class = create_scaled_class(
        lambda x, s: [Outcome(1 - x, s), Outcome(x, s, jnp.arange(3.0)[s])]
    )
    validate_sampler(env_class(scale=0.0))
    with pytest.raises(ValueError, match="In state 3"):
        validate_sampler(env_class(scale=0.5))


def test_changing_a_reward_parameter_does_not_repeat_the_screening(monkeypatch):
    env_class = create_scaled_class(lambda x, s: Outcome(1.0, s, jnp.where(s > 1, x, 0)))
    validate_sampler(env_class(scale=2.0))
    monkeypatch.setattr(env_validation, "_screen_states", lambda *_: pytest.fail("Screened again."))
    validate_sampler(env_class(scale=3.0))


@pytest.mark.parametrize(
    ("reduce", "absorbing"), [(jnp.any, True), (jnp.all, False), (jnp.prod, False)]
)
def test_an_absorbing_element_masks_a_fault_in_a_reduction(reduce, absorbing):
    def get_outcomes(scale, state, guard):
        return Outcome(1.0, state, reduce(jnp.array([guard, jnp.arange(3.0)[state] < 0])))

    validate_sampler(create_scaled_class(functools.partial(get_outcomes, guard=absorbing))())
    with pytest.raises(ValueError, match="out of range"):
        validate_sampler(
            create_scaled_class(functools.partial(get_outcomes, guard=not absorbing))()
        )


def test_solve_ignores_outdated_members_that_it_does_not_use():
    class DerivedDiscount(DerivedLimit):
        beta: float = 0.9
        discount = beta

    env = DerivedDiscount(size=5, beta=0.1)
    assert jaxrl.solve(env, discount=0.5).start_value == pytest.approx(2)
    with pytest.raises(ValueError, match="discount was computed once"):
        jaxrl.tabulate(env)
