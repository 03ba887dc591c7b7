"""Integer arithmetic and indexing in a definition give Python's answer, or an error."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrl
from jaxrl import Outcome
from jaxrl.core.introspection.faults import find_faults

TABLE = np.array([1.0, 2.0, 4.0])
INT32_TABLE = jnp.array([1, 0, 2], jnp.int32)


def make_env(outcomes, start=0, states=5, **attributes):
    attributes = {"discount": 0.5, "states": states, "actions": 1} | attributes
    attributes["outcomes"] = lambda self, state, action: outcomes(state, action)
    attributes.setdefault("start", lambda self: start() if callable(start) else start)
    return type("Problem", (jaxrl.FiniteEnv,), attributes)()


def advance_state(state):
    return jnp.minimum(state + 1, 4)


@pytest.mark.parametrize("matrix_free", [False, True])
def test_exact_methods_compute_in_64_bits(matrix_free):
    def outcomes(state, action):
        return Outcome(1.0, state, -0.001 * state**3 + 1e4 * jnp.log(state) + state / 7)

    solution = jaxrl.solve(make_env(outcomes, 1500, 2000), matrix_free=matrix_free)
    expected = 2 * (-0.001 * 1500**3 + 1e4 * math.log(1500) + 1500 / 7)
    assert solution.start_value == pytest.approx(expected, abs=1e-6)


def test_legal_policies_and_final_values_compute_in_64_bits():
    env = make_env(
        lambda state, action: Outcome(1.0, state, action),
        1500,
        2000,
        actions=2,
        legal=lambda self, state, action: (action == 0) | (state**3 > 0),
    )
    score = jaxrl.evaluate(env, lambda s: s**3 > 0, horizon=1, final_values=lambda s: s**3)
    assert score.mean == 1 + 0.5 * 1500**3


def test_a_branch_may_mix_the_state_with_int32():
    def outcomes(state, action):
        return Outcome(1.0, lax.cond(state > 0, lambda: state, lambda: INT32_TABLE[0]), state)

    assert jaxrl.solve(make_env(outcomes)).start_value == pytest.approx(1)


def test_a_next_state_does_not_wrap_into_the_space():
    with pytest.raises(ValueError, match="outside"):
        jaxrl.solve(make_env(lambda state, action: Outcome(1.0, state + 2**32)))


def sum_in_scan(table, index):
    return lax.scan(lambda total, i: (total + table[i], None), 0.0, index - jnp.arange(2))[0]


def sum_in_while(table, index):
    return lax.while_loop(lambda c: c[0] <= index, lambda c: (c[0] + 1, table[c[0]]), (0, 0.0))[1]


# Each function of a table [3] and an index from 0 to 4, and the indices at which it is faulty.
CASES = {
    "index": (lambda t, i: t[i], {3, 4}),
    "negative": (lambda t, i: t[-1 - i], {3, 4}),
    "vector": (lambda t, i: t[i + jnp.arange(2)].sum(), {2, 3, 4}),
    "unused_element": (lambda t, i: t[i + jnp.arange(2)][0], {3, 4}),
    "matrix": (lambda t, i: jnp.outer(t, t)[1, i], {3, 4}),
    "take": (lambda t, i: jnp.take(t, i) > 0, {3, 4}),
    "scatter": (lambda t, i: t.at[i].set(0).sum(), {3, 4}),
    "scatter_zero": (lambda t, i: t.at[i].add(1.0 * (i < 4)).sum(), {3}),
    "where": (lambda t, i: jnp.where(i < 4, t[i], 0), {3}),
    "product": (lambda t, i: (i < 4) * t[i], {3}),
    "and": (lambda t, i: (i < 4) & (t[i] > 0), {3}),
    "or": (lambda t, i: (i > 3) | (t[i] > 0), {3}),
    "dot": (lambda t, i: jnp.array([1.0, 0.0]) @ t[i + jnp.arange(2)], {3, 4}),
    "cumsum": (lambda t, i: t[i + jnp.arange(3)].cumsum()[1], {2, 3, 4}),
    "select": (lambda t, i: jnp.select([i > 3, t[i] > 1], [0, t[i]]), {3}),
    "convolve": (lambda t, i: jnp.convolve(t[i] * t, t[:2])[1], {3, 4}),
    "top_k": (lambda t, i: lax.top_k(t[i] * t, 2)[0][0], {3, 4}),
    "jit": (jax.jit(lambda t, i: jax.nn.relu(t[i])), {3, 4}),
    "cond": (lambda t, i: lax.cond(i < 4, lambda: t[i], lambda: t[0]), {3}),
    "scan": (sum_in_scan, {3, 4}),
    "while": (sum_in_while, {3, 4}),
    "clip": (lambda t, i: t.at[i].get(mode="clip"), set()),
    "fill": (lambda t, i: t.at[i].get(mode="fill", fill_value=0), set()),
    "drop": (lambda t, i: t.at[i].set(0, mode="drop").sum(), set()),
    "library": (lambda t, i: jnp.bincount(i[None], length=2).sum() + jnp.roll(t, i)[-1], set()),
    "quotient": (lambda t, i: 10 // i, {0}),
    "remainder": (lambda t, i: 10 % (i - 1), {1}),
    "guarded_quotient": (lambda t, i: jnp.where(i > 0, 10 // i, 0), set()),
    "overflow": (lambda t, i: (400 * i) ** 3, {4}),
    "power": (lambda t, i: 1000**i, {4}),
}


@pytest.mark.parametrize("is_vmap_inside", [False, True])
def test_faults_reach_exactly_the_results_that_depend_on_them(is_vmap_inside):
    def call_each(index):
        return {name: case(jnp.asarray(TABLE), index) for name, (case, _) in CASES.items()}

    function = jax.vmap(call_each) if is_vmap_inside else call_each

    def find_codes(index):
        return find_faults(lambda: function(index)).codes

    codes = jax.jit(find_codes if is_vmap_inside else jax.vmap(find_codes))(np.arange(5))
    actual = {name: set(np.flatnonzero(code).tolist()) for name, code in codes.items()}
    assert actual == {name: expected for name, (_, expected) in CASES.items()}


@pytest.mark.parametrize("matrix_free", [False, True])
def test_a_fault_error_names_its_state_action_and_line(matrix_free):
    def outcomes(state, action):
        return Outcome(1.0, advance_state(state), jnp.asarray(TABLE)[state + action])

    line = outcomes.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=f"state 2, action 1: .* out of range, .* line {line}"):
        jaxrl.solve(make_env(outcomes, actions=2), matrix_free=matrix_free)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_env(lambda s, a: Outcome(1.0, 0, 10 // s)), "state 0.* division by zero"),
        (make_env(lambda s, a: Outcome(1.0, s, 1, 0.01)), "terminated that is neither 0 nor 1"),
        (make_env(lambda s, a: Outcome(1.0, s, s**7), 1500, 2000), "overflow of int64"),
        (make_env(lambda s, a: Outcome(1.0, s), lambda: INT32_TABLE[3]), "The start depends"),
        (
            make_env(lambda s, a: Outcome(1.0, s), 3, legal=lambda _, s, a: INT32_TABLE[s] < 1),
            "state 3.* out of range",
        ),
    ],
)
def test_each_kind_of_fault_raises(env, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.solve(env)


def test_faults_of_illegal_impossible_and_unreachable_outcomes_are_ignored():
    def outcomes(state, action):
        rewards = jnp.asarray(TABLE)[state + action + jnp.array([0, 9])]
        return Outcome(jnp.array([1.0, 0.0]), state, rewards, jnp.where(action > 0, 1.0, 0.0))

    env = make_env(outcomes, 2, actions=2, legal=lambda self, state, action: action == 0)
    assert jaxrl.solve(env).start_value == pytest.approx(8)


def test_a_fault_in_a_policy_raises():
    env = make_env(lambda state, action: Outcome(1.0, advance_state(state)), actions=3)
    with pytest.raises(ValueError, match=r"state 3, the policy depends on an index"):
        jaxrl.evaluate(env, lambda state: INT32_TABLE[state])


def test_a_parameter_that_is_only_rounded_has_no_gradient():
    class Savings(jaxrl.FiniteEnv):
        growth: float = 1.25
        is_split: bool = False
        horizon = 2
        states = 9
        actions = 1

        def start(self):
            return 2

        def outcomes(self, state, action):
            wealth = jnp.minimum(self.growth * state, 7)
            lower = jnp.floor(wealth).astype(int)
            fraction = (wealth - lower) * self.is_split
            return [Outcome(1 - fraction, lower, state), Outcome(fraction, lower + 1, state)]

    assert jaxrl.solve(Savings(is_split=True)).gradient() == pytest.approx({"growth": 2})
    with pytest.raises(ValueError, match="growth acts only through integers"):
        jaxrl.solve(Savings()).gradient()
