"""Tabulation of a `FiniteEnv`: reachability, validation and memory limits."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Fields, Outcome
from jaxrl.models import tabulation
from tests.oracles import Machine, machine_arrays, optimal_values


def test_a_custom_problem_matches_explicit_arrays(compilations):
    for cost in (20.0, 1.0):
        compilations.clear()
        solution = jaxrl.solve(Machine(breakdown_cost=cost), method="value_iteration")
        np.testing.assert_allclose(
            solution.values, optimal_values(*machine_arrays(cost), 0.95), atol=1e-6
        )
        assert solution.start_value == solution.values[solution.states.index(wear=0, spares=1)]
    assert not compilations


def make_faulty_machine(outcomes=None, **attributes):
    def list_outcomes(self, state, action):
        is_target = (state.wear == 2) & (state.spares == 1) & (action.order == 1)
        return outcomes(is_target, state)

    return type(
        "Faulty", (Machine,), attributes | ({"outcomes": list_outcomes} if outcomes else {})
    )()


def add_wear(state):
    return state.replace(wear=jnp.minimum(state.wear + 1, 3))


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        (lambda is_target, state: Outcome(1 - 0.1 * is_target, add_wear(state)), "sum to 0.9"),
        (
            lambda is_target, state: Outcome(
                jnp.array([1 + is_target, -1.0 * is_target]), add_wear(state)
            ),
            "negative",
        ),
        (
            lambda is_target, state: Outcome(jnp.where(is_target, jnp.nan, 1), add_wear(state)),
            "NaN",
        ),
        (
            lambda is_target, state: Outcome(1, add_wear(state), jnp.where(is_target, jnp.nan, 1)),
            "reward is nan",
        ),
        (
            lambda is_target, state: Outcome(1, add_wear(state).replace(spares=1 + 5 * is_target)),
            r"\(wear=3, spares=6\) is outside",
        ),
    ],
)
def test_errors_name_the_state_and_action(outcomes, message):
    location = r"state \(wear=2, spares=1\), action \(repair=0, order=1\)"
    with pytest.raises(ValueError, match=f"{location}.*{message}"):
        jaxrl.tabulate(make_faulty_machine(outcomes))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            make_faulty_machine(
                lambda is_target, state: Outcome(1, state if is_target else add_wear(state))
            ),
            "jnp.where",
        ),
        (
            make_faulty_machine(
                lambda is_target, state: Outcome(1, state.replace(wear=state.wear / 2))
            ),
            "'wear' must be an integer",
        ),
        (
            make_faulty_machine(lambda is_target, state: Outcome(1, {"wear": 0})),
            "Expected the fields wear, spares",
        ),
        (make_faulty_machine(lambda is_target, state: None), "must return an Outcome"),
        (
            make_faulty_machine(start=lambda self: (9, 0)),
            r"start state \(wear=9, spares=0\) is outside",
        ),
        (
            make_faulty_machine(start=lambda self: Outcome(0.5, (0, 0))),
            "start probabilities sum to 0.5",
        ),
        (
            make_faulty_machine(
                legal=lambda self, state, action: (
                    (state.wear < 2) & (action.order + action.repair == 0)
                )
            ),
            "wear=2.*no legal",
        ),
        (make_faulty_machine(actions=["run", "repair"]), "IntEnum"),
    ],
)
def test_invalid_definitions_raise(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.tabulate(env)


class Pace(enum.IntEnum):
    walk = 1
    run = 2


class Corridor(jaxrl.FiniteEnv):
    length: int = 10
    unused_size: int = 1
    fees: np.ndarray | None = None
    discount = 1.0
    actions = Pace

    @property
    def states(self):
        return Fields(x=range(-self.length, 2), unused=self.unused_size, spare=self.unused_size)

    def start(self):
        return [Outcome(0.5, (-self.length, 0, 0)), Outcome(0.5, (-2, 0, 0))]

    def outcomes(self, state, action):
        fee = 1 if self.fees is None else self.fees[0]
        return Outcome(1, state.replace(x=state.x + action), -fee, state.x + action >= 0)


@pytest.mark.parametrize(("length", "unused_size"), [(10, 1), (30_000, 1), (300, 10**7)])
def test_only_reachable_states_are_stored(length, unused_size):
    env = Corridor(length=length, unused_size=unused_size)
    solution = jaxrl.solve(env)
    assert len(solution.values) == length
    assert solution.start_value == pytest.approx(-(length / 2 + 1) / 2)
    assert solution.policy(x=-2, unused=0, spare=0) == "run"
    assert jaxrl.evaluate(env, solution.policy, episodes=8).returns.min() == -length / 2
    with pytest.raises(ValueError, match="not reachable"):
        solution.policy(x=1, unused=0, spare=0)


def test_a_parameter_changed_in_place_invalidates_the_cache():
    env = Corridor(fees=np.ones(1))
    assert jaxrl.tabulate(env) is jaxrl.tabulate(env)
    env.fees[0] = 2
    assert jaxrl.solve(env).start_value == pytest.approx(-6)


def test_an_oversized_problem_raises():
    class Wide(jaxrl.FiniteEnv):
        states = 10**9
        actions = 1

        def start(self):
            return 0

        def outcomes(self, state, action):
            return Outcome(1e-6, state + jnp.arange(10**6))

    with pytest.raises(MemoryError, match="1,000,000 states"):
        jaxrl.tabulate(Wide())
    with pytest.raises(ValueError, match="limit"):
        jaxrl.tabulate(Corridor(unused_size=2 * 10**9))


class Queue(jaxrl.FiniteEnv):
    """Pushes a digit and pops some, so that neighbouring states have the same successors."""

    digit_count: int = 9
    states = 10**9
    actions = 10

    def start(self):
        return 0

    def outcomes(self, state, action):
        remainders = state % 10 ** jnp.minimum(jnp.arange(10), self.digit_count - 1)
        return Outcome(0.1, 10 * remainders + action)


def test_too_many_reachable_states_raise_after_few_expansions(monkeypatch):
    expanded_counts = []
    expand_states = tabulation._expand_states

    def count_and_expand(env, numbers):
        expanded_counts.append(len(numbers))
        return expand_states(env, numbers)

    monkeypatch.setattr(tabulation, "_expand_states", count_and_expand)
    max_states = 200_000
    max_bytes = max_states * 100 * tabulation.BYTES_PER_OUTCOME
    with jax.enable_x64(True), pytest.raises(MemoryError):
        tabulation.tabulate_env(Queue(), max_bytes)
    # A breadth-first search alone expands at least a tenth of the states that it finds.
    assert sum(expanded_counts) < max_states / 10


def test_a_wide_search_of_a_huge_space_stores_all_reachable_states():
    assert jaxrl.tabulate(Queue(digit_count=4)).num_states == 10**4


@pytest.mark.parametrize("sample_first", [False, True])
def test_numpy_constants_work_in_both_precisions(sample_first):
    probabilities = np.array([0.8, 0.1, 0.1])
    steps = np.array([0, 1, 2])

    class Ring(jaxrl.FiniteEnv):
        states = 3
        actions = 1

        def start(self):
            return jnp.asarray(steps)[0]

        def legal(self, state, action):
            return (state * probabilities).sum() >= 0

        def outcomes(self, state, action):
            return Outcome(probabilities, (state + steps) % 3, (action + 1) * probabilities)

    def sample_rewards():
        return jaxrl.rollout(Ring(), None, jax.random.key(0), num_envs=2, num_steps=2).reward

    if sample_first:
        sample_rewards()
    np.testing.assert_allclose(jaxrl.tabulate(Ring()).rewards, 0.66, rtol=1e-15)
    assert sample_rewards().dtype == np.float32
