"""Each tabular update rule, compared with a reference NumPy loop on the same transitions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import jaxrl
from jaxrl.agents.tabular import action_selection, bandits
from jaxrl.agents.tabular.base import TabularTransition

STATE_COUNT = 4
STEP_COUNT = 150
DISCOUNT = 0.9
RATE = 0.25
RNG = np.random.default_rng(0)
LEGAL = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 1], [1, 1, 1]], bool)
MODEL = jaxrl.MDP.from_dense(
    RNG.dirichlet(np.ones(STATE_COUNT), LEGAL.shape), RNG.normal(size=LEGAL.shape), legal=LEGAL
)
INITIAL_Q = np.where(LEGAL, RNG.normal(size=LEGAL.shape), -np.inf)


def run_agent(agent_class, **settings):
    """Run an agent on random outcomes. Return its transitions, and its state after each."""
    initial_values = INITIAL_Q if agent_class.is_control else INITIAL_Q.max(1)
    agent = agent_class(
        **{"learning_rate": RATE, "discount": DISCOUNT, "initial_values": initial_values} | settings
    )
    agent = agent.fit_to_model(MODEL, MODEL)
    rng = np.random.default_rng(1)
    ends = rng.choice(3, STEP_COUNT, p=[0.85, 0.075, 0.075])
    outcomes = (
        *rng.integers(STATE_COUNT, size=(2, STEP_COUNT)),
        rng.normal(size=STEP_COUNT),
        ends == 1,
        ends == 2,
    )

    def step(carry, inputs):
        table, state = carry
        keys, next_state, start, reward, *flags = inputs
        transition = TabularTransition(
            state, agent.select_action(table, keys[0], state), reward, next_state, *flags
        )
        table = agent.observe(table, keys[1], transition, 0.0)
        return (table, jnp.where(transition.ended, start, next_state)), (transition, table)

    keys = jax.random.split(jax.random.key(0), (STEP_COUNT, 2))
    start = (agent.init(keys[0, 0], None), jnp.int32(0))
    transitions, tables = jax.device_get(jax.lax.scan(step, start, (keys, *outcomes))[1])
    assert LEGAL[transitions.state, transitions.action].all()
    return list(map(TabularTransition, *transitions)), tables


def compute_greedy_probabilities(q, epsilon=0.1):
    legal = np.isfinite(q)
    best = q == q.max()
    return epsilon * legal / legal.sum() + (1 - epsilon) * best / best.sum()


def compute_expectation(q, probabilities):
    return probabilities[probabilities > 0] @ q[probabilities > 0]


@pytest.mark.parametrize(
    ("rate", "expected_rate"),
    [
        (RATE, lambda step, visits: RATE),
        (jaxrl.ByVisits(0.6, 2), lambda step, visits: min(1, 2 / visits**0.6)),
        (optax.linear_schedule(0.5, 0.1, 100), lambda step, _: max(0.1, 0.5 - 0.004 * step)),
    ],
    ids=["constant", "visits", "schedule"],
)
def test_q_learning_matches_the_reference_update(rate, expected_rate):
    transitions, tables = run_agent(jaxrl.QLearning, learning_rate=rate)
    q = INITIAL_Q.copy()
    visits = np.zeros(INITIAL_Q.shape)
    sums = []
    for step, (s, a, r, next_state, terminated, truncated) in enumerate(transitions):
        visits[s, a] += 1
        target = r if terminated else r + DISCOUNT * q[next_state].max()
        q[s, a] += expected_rate(step, visits[s, a]) * (target - q[s, a])
        sums += [q.max(1).sum()] if terminated or truncated else []
    np.testing.assert_allclose(tables.q[-1], q, atol=1e-5)
    assert (tables.visits[-1] == visits).all()
    assert tables.log.rows[-1, : tables.log.count[-1], 2] == pytest.approx(sums, abs=1e-5)


@pytest.mark.parametrize("exploration", ["epsilon_greedy", "softmax"])
def test_expected_sarsa_matches_the_reference_update(exploration):
    settings = {"temperature": 0.5} if exploration == "softmax" else {}
    transitions, tables = run_agent(jaxrl.ExpectedSARSA, exploration=exploration, **settings)
    q = INITIAL_Q.copy()
    for s, a, r, next_state, terminated, _ in transitions:
        softmax = np.exp(2 * q[next_state]) / np.exp(2 * q[next_state]).sum()
        next_value = compute_expectation(
            q[next_state],
            softmax if exploration == "softmax" else compute_greedy_probabilities(q[next_state]),
        )
        q[s, a] += RATE * (r + (not terminated) * DISCOUNT * next_value - q[s, a])
    np.testing.assert_allclose(tables.q[-1], q, atol=1e-5)


@pytest.mark.parametrize("traces", [None, "replacing", "accumulating"])
def test_sarsa_matches_the_reference_update(traces):
    settings = {"traces": traces, "td_lambda": 0.7, "max_trace": 37} if traces else {}
    transitions, tables = run_agent(jaxrl.SARSALambda if traces else jaxrl.SARSA, **settings)
    q = INITIAL_Q.copy()
    trace = np.zeros(INITIAL_Q.shape)
    for t, (s, a, r, next_state, terminated, truncated) in enumerate(transitions[:-1]):
        trace[s, a] = 1 + (traces == "accumulating") * trace[s, a]
        # At a time limit the next action is drawn but never taken, so any legal one may fit.
        options = np.flatnonzero(LEGAL[next_state]) if truncated else [transitions[t + 1].action]
        next_values = [0] if terminated else q[next_state, options]
        results = [
            q + RATE * (r + DISCOUNT * next_value - q[s, a]) * trace for next_value in next_values
        ]
        q = next(result for result in results if np.allclose(result, tables.q[t], atol=1e-5))
        trace *= 0 if terminated or truncated or not traces else DISCOUNT * 0.7
    assert not np.allclose(q, INITIAL_Q)


def test_double_q_learning_matches_the_reference_update():
    transitions, tables = run_agent(jaxrl.DoubleQLearning)
    pair = np.array([INITIAL_Q, INITIAL_Q])
    updated_tables = []
    for t, (s, a, r, next_state, terminated, _) in enumerate(transitions):
        table_index = int(
            abs(tables.auxiliary[t, s, a] - pair[1, s, a]) > abs(tables.q[t, s, a] - pair[0, s, a])
        )
        next_value = (
            0
            if terminated
            else pair[1 - table_index, next_state, pair[table_index, next_state].argmax()]
        )
        pair[table_index, s, a] += RATE * (r + DISCOUNT * next_value - pair[table_index, s, a])
        updated_tables.append(table_index)
    np.testing.assert_allclose([tables.q[-1], tables.auxiliary[-1]], pair, atol=1e-5)
    assert 0.35 < np.mean(updated_tables) < 0.65


def test_dyna_q_replays_stored_transitions():
    transitions, tables = run_agent(jaxrl.DynaQ, planning_steps=1, model_size=2)
    q = INITIAL_Q.copy()
    stored = {}
    older_count = 0

    def apply_update(q, s, a, r, next_state, terminated, _):
        q = q.copy()
        q[s, a] += RATE * (r + (0 if terminated else DISCOUNT * q[next_state].max()) - q[s, a])
        return q

    for t, transition in enumerate(transitions):
        stored[transition[:2]] = [*stored.get(transition[:2], []), transition][-2:]
        results = [
            (apply_update(apply_update(q, *transition), *old), old)
            for outcomes in stored.values()
            for old in outcomes
        ]
        q, old = next(pair for pair in results if np.allclose(pair[0], tables.q[t], atol=1e-5))
        older_count += old is not transition
    assert older_count > 0.8 * STEP_COUNT


@pytest.mark.parametrize("first_visit", [True, False])
@pytest.mark.parametrize("agent_class", [jaxrl.MonteCarloControl, jaxrl.MonteCarloPrediction])
def test_monte_carlo_matches_the_reference_update(agent_class, first_visit):
    settings = {"first_visit": first_visit, "learning_rate": jaxrl.ByVisits(), "max_episode": 11}
    settings |= {"epsilon": 0.1} if agent_class.is_control else {}
    transitions, tables = run_agent(agent_class, **settings)
    q = INITIAL_Q.copy() if agent_class.is_control else INITIAL_Q.max(1)[:, None]
    episode = []
    returns = {}
    for s, a, r, next_state, terminated, truncated in transitions:
        episode.append(((s, a * agent_class.is_control), r))
        if terminated or truncated or len(episode) == 11:
            step_return = (
                0
                if terminated
                else compute_expectation(q[next_state], compute_greedy_probabilities(q[next_state]))
            )
            while episode:
                entry, reward = episode.pop()
                step_return = reward + DISCOUNT * step_return
                if not (first_visit and entry in dict(episode)):
                    returns.setdefault(entry, []).append(step_return)
                    q[entry] = np.mean(returns[entry])
    np.testing.assert_allclose(tables.q[-1], q, atol=1e-5)


@pytest.mark.parametrize("lambda_", [0, 0.8])
def test_td_matches_the_reference_update(lambda_):
    transitions, tables = run_agent(jaxrl.TD, td_lambda=lambda_)
    values = INITIAL_Q.max(1)
    trace = np.zeros(STATE_COUNT)
    for s, _, r, next_state, terminated, truncated in transitions:
        trace[s] += 1
        values += RATE * (r + (not terminated) * DISCOUNT * values[next_state] - values[s]) * trace
        trace *= 0 if terminated or truncated else DISCOUNT * lambda_
    np.testing.assert_allclose(tables.q[-1, :, 0], values, atol=1e-5)


@pytest.mark.parametrize("size", [1, 5, 16, 40])
def test_ties_and_exploration_are_sampled_uniformly(size):
    uniform_samples = (np.arange(20_000, dtype=np.float32) + 0.5) / 20_000
    rng = np.random.default_rng(size)
    sample_actions = jax.jit(jax.vmap(action_selection.sample_epsilon_greedy, (None, None, 0)))
    for epsilon in (0.0, 0.3, 1.0):
        q = rng.choice([-np.inf, -1, 2], size).astype(np.float32)
        q[rng.integers(size)] = 2
        frequencies = np.bincount(
            sample_actions(q, epsilon, uniform_samples), minlength=size
        ) / len(uniform_samples)
        assert frequencies == pytest.approx(compute_greedy_probabilities(q, epsilon), abs=2e-4)
        extreme_samples = np.float32([0, epsilon, 1 - 2**-24]).clip(0, 1 - 2**-24)
        assert np.isfinite(q[np.asarray(sample_actions(q, epsilon, extreme_samples))]).all()


# With 100 visits, the bonuses at scale 1 are 0.23, 1.07 and 0.88.
@pytest.mark.parametrize(
    ("visits", "scale", "expected_action"),
    [([5, 5, 0, 0], 1.0, 3), ([90, 4, 0, 6], 1.0, 1), ([90, 4, 0, 6], 1 / 3, 0)],
)
def test_ucb_selects_the_highest_upper_bound(visits, scale, expected_action):
    q = np.float32([1.0, 0.5, -np.inf, 0.0])
    weights = action_selection.compute_ucb_weights(q, np.array(visits), scale)
    assert weights.tolist() == np.eye(4)[expected_action].tolist()


@pytest.mark.parametrize("agent_class", [jaxrl.QLearning, jaxrl.DoubleQLearning, jaxrl.TD])
def test_tabular_agents_return_a_policy(agent_class):
    initial_values = INITIAL_Q if agent_class.is_control else 0.0
    agent = agent_class(discount=DISCOUNT, initial_values=initial_values).fit_to_model(MODEL, MODEL)
    state = agent.init(jax.random.key(0), None)
    policy = jax.device_get(jax.jit(agent.policy)(state))
    assert isinstance(policy, jaxrl.Policy)
    expected = INITIAL_Q.argmax(1) if agent.is_control else LEGAL / LEGAL.sum(1, keepdims=True)
    np.testing.assert_allclose(policy.table, expected, rtol=1e-6)
    assert policy(2) == (expected[2] if agent.is_control else 1)
    np.testing.assert_array_equal(agent.get_snapshot(state).q, state.q)


def test_gamma_samples_match_scipy():
    shapes = np.float32([1, 2.5, 400])
    samples = np.asarray(
        jax.jit(bandits.sample_gamma)(jax.random.key(0), np.tile(shapes, (20_000, 1)))
    )
    for shape, column in zip(shapes, samples.T, strict=True):
        assert scipy.stats.kstest(column, scipy.stats.gamma(shape).cdf).pvalue > 0.001
