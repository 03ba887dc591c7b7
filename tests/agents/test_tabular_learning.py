"""Tabular agents through `train`, against exact solutions."""

import copy

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from PIL import Image

import jaxrl
from jaxrl.agents.registry import AGENTS, get_agent_class
from jaxrl.core.keys import (
    advance_seed,
    derive_instance_keys,
    derive_seed,
    hash_key_to_uniform,
    wrap_fused_key,
)
from jaxrl.models.simulator import create_indexed_env
from tests.oracles import FOREST

CLASSROOM = jaxrl.make("classroom")
CONTROL_AGENTS = [*AGENTS][:7]
PREDICTION_AGENTS = [
    jaxrl.TD(),
    jaxrl.TD(td_lambda=0.8),
    jaxrl.MonteCarloPrediction(),
    jaxrl.MonteCarloPrediction(first_visit=False),
]


@pytest.mark.parametrize("name", CONTROL_AGENTS)
def test_every_control_agent_solves_the_classroom(name):
    run = jaxrl.train(CLASSROOM, get_agent_class(name)(), steps=3_000_000, seeds=3)
    assert np.median(run.regret) < 1e-6
    assert run.scores == pytest.approx(jaxrl.evaluate(CLASSROOM, run.policy).mean)
    assert np.median(run.scores) == pytest.approx(0.364109, abs=1e-6)


@pytest.mark.parametrize("agent", PREDICTION_AGENTS, ids=["td0", "td", "first", "every"])
def test_prediction_converges(agent):
    policy = jaxrl.solve(CLASSROOM).policy
    run = jaxrl.train(CLASSROOM, agent.replace(target_policy=policy), steps=1_000_000)
    assert run.values[0] == pytest.approx(jaxrl.evaluate(CLASSROOM, policy).values, abs=0.04)
    errors = run.metrics.value_error
    assert errors.iloc[-1] < 0.02
    assert errors.iloc[-1] < errors.iloc[0]


@pytest.mark.parametrize("name", [*CONTROL_AGENTS, "td", "monte_carlo_prediction"])
def test_a_time_limit_does_not_stop_the_bootstrap(name):
    mdp = jaxrl.MDP.from_dense([[[1.0]]], [1.0], axes="sas", discount=0.75, max_steps=3)
    run = jaxrl.train(mdp, get_agent_class(name)(learning_rate=0.1), steps=3000)
    assert run.values.item() == pytest.approx(4, abs=1e-3)


def test_sarsa_learns_a_safer_cliff_path_than_q_learning():
    env = jaxrl.make("CliffWalking-v1")
    results = {}
    for agent_class in (jaxrl.QLearning, jaxrl.SARSA):
        run = jaxrl.train(
            env, agent_class(learning_rate=0.1), steps=100_000, seeds=8, progress=False
        )
        training_return = run.episodes.query("episode >= 500")["return"].mean()
        results[agent_class] = np.median(run.scores), training_return
    assert results[jaxrl.QLearning] == pytest.approx((-13, -50), abs=4)
    assert results[jaxrl.QLearning][0] == -13
    assert -17 <= results[jaxrl.SARSA][0] <= -15
    assert results[jaxrl.SARSA][1] > -28


def test_q_learning_approaches_the_optimum_on_a_racetrack(tracks):
    env = jaxrl.make("racetrack", track=tracks / "L-track.txt", horizon=200)
    run = jaxrl.train(env, jaxrl.QLearning(), steps=20_000_000, eval_episodes=0, progress=False)
    assert run.scores[0] > 1.02 * -12.506966


def test_run_metrics_match_exact_values_and_survive_saving(tmp_path):
    sweep = {"learning_rate": [0.002, 0.9], "discount": [0.8, 1.0]}
    run = jaxrl.train(CLASSROOM, jaxrl.QLearning(), steps=20_000, seeds=2, sweep=sweep)
    last = run.metrics.groupby([*sweep, "seed"]).last()
    assert (run.visits.sum((-1, -2)) == 20_000).all()
    assert last.regret.to_numpy() == pytest.approx(0.364109 - run.scores.ravel(), abs=1e-6)
    assert last.value_sum.to_numpy() == pytest.approx(run.values.sum(-1).ravel())
    # Each setting's values are compared with the optimal values at its discount.
    errors = run.values[1, 0, 0] - jaxrl.solve(CLASSROOM, discount=0.8).values
    assert last.value_error[0.9, 0.8, 0] == pytest.approx(np.sqrt(np.mean(errors**2)))
    exact = jaxrl.evaluate(CLASSROOM, run.policy[1, 1, 0], horizon=1000)
    assert last.termination_probability[0.9, 1.0, 0] == pytest.approx(exact.termination_probability)
    fluctuations = run.metrics.groupby("learning_rate").value_sum.apply(
        lambda x: x.diff().abs().median()
    )
    assert fluctuations[0.9] > 5 * fluctuations[0.002]

    run.save(tmp_path / "run")
    loaded = jaxrl.load(tmp_path / "run")
    assert loaded.metrics.equals(run.metrics)
    assert loaded.episodes.equals(run.episodes)
    assert (loaded.q == run.q).all()
    assert repr(loaded) == repr(run)
    assert loaded.policy[0, 1, 1]("T") == run.policy[0, 1, 1]("T")
    assert [axes.get_ylabel() for axes in loaded.plot().axes][1] == "RMS error of V"


def test_a_run_stops_at_an_exact_target_and_animates_each_score(tmp_path):
    run = jaxrl.train(CLASSROOM, jaxrl.QLearning(), steps=10**7, target=0.364, eval_every=50_000)
    assert run.status == "target"
    run.animate(tmp_path / "values.gif")
    with Image.open(tmp_path / "values.gif") as animation:
        assert animation.n_frames == run.metrics.score.count() < 50


def test_a_policy_that_uses_untried_actions_causes_a_warning():
    with pytest.warns(jaxrl.TrainingWarning, match="never tried.*seed=. takes .* in state"):
        run = jaxrl.train(jaxrl.make("CliffWalking-v1"), jaxrl.QLearning(), steps=20, seeds=8)
    assert run.metrics.termination_probability.iloc[-1] == 0
    assert run.regret.min() >= 1000 - 13


def test_optimistic_values_explore_without_noise():
    agent = jaxrl.QLearning(epsilon=0, learning_rate=0.5)
    bandit = jaxrl.make("bernoulli_bandit")
    run = jaxrl.train(bandit, agent, steps=300, sweep={"initial_values": [-5, 5]})
    assert (run.visits[0] > 0).sum() == 1
    assert (run.visits[1] > 0).all()


def test_bandit_regret_grows_at_the_theoretical_rates():
    env = jaxrl.make("bernoulli_bandit")
    curves = {}
    for agent_class in (jaxrl.EpsilonGreedy, jaxrl.UCB1, jaxrl.ThompsonSampling):
        run = jaxrl.train(env, agent_class(), steps=2000, seeds=200)
        curves[agent_class] = run.metrics.groupby("step").cumulative_regret.mean()
        assert curves[agent_class][2000] == pytest.approx(
            (run.visits[:, 0] @ (0.9 - env.means)).mean()
        )
    regret_growth = {
        agent_class: curve[2000] - curve[1000] for agent_class, curve in curves.items()
    }
    assert regret_growth[jaxrl.EpsilonGreedy] == pytest.approx(1000 * 0.1 * 0.4, rel=0.08)
    # The Lai-Robbins lower bound is 3.1 for each doubling, and UCB1's bound is 58.
    assert regret_growth[jaxrl.ThompsonSampling] < 4 < regret_growth[jaxrl.UCB1] < 58


def test_thompson_sampling_learns_a_bandit_with_a_custom_sampler():
    run = jaxrl.train(
        jaxrl.make("gaussian_bandit"), jaxrl.ThompsonSampling(), steps=1000, seeds=200
    )
    assert run.regret.mean() < 0.01
    assert run.q[:, 0, -1].std() == pytest.approx(1 / np.sqrt(run.visits[:, 0, -1].mean()), rel=0.3)


def create_ragged_mdp():
    rng = np.random.default_rng(0)
    rows = np.eye(30)[rng.integers(30, size=60)]
    rows[7] = rng.dirichlet(np.ones(30))
    return jaxrl.MDP.from_sparse(scipy.sparse.csr_array(rows), rng.normal(size=30), terminal=[3])


@pytest.mark.parametrize(
    "create_mdp",
    [create_ragged_mdp, lambda: jaxrl.MDP.from_dense(*FOREST), lambda: jaxrl.tabulate(CLASSROOM)],
    ids=["ragged", "dense", "outcome rewards"],
)
def test_the_simulator_samples_the_transition_probabilities(create_mdp):
    mdp = create_mdp()
    mdp = mdp if create_mdp is not create_ragged_mdp else mdp.replace(start=np.arange(30) / 435)
    simulator = create_indexed_env(mdp, mdp, 10)
    keys = jax.random.split(jax.random.key(0), 4000)
    pairs = np.indices(mdp.rewards.shape).reshape(2, -1)
    step = jax.vmap(jax.vmap(type(simulator).step, (None, 0, None, None)), (None, None, 0, 0))
    successors, rewards, ended = jax.device_get(jax.jit(step)(simulator, keys, *pairs))
    frequencies = ((successors[..., None] == np.arange(mdp.num_states)) & ~ended[..., None]).mean(1)
    np.testing.assert_allclose(
        frequencies, mdp.transitions.to_scipy().toarray() * ~mdp.finished, atol=0.03
    )
    np.testing.assert_allclose(rewards.mean(1), mdp.rewards.ravel(), atol=0.03)
    starts = jax.jit(jax.vmap(type(simulator).reset, (None, 0)))(simulator, keys)
    assert np.bincount(starts, minlength=mdp.num_states) / 4000 == pytest.approx(
        mdp.start, abs=0.03
    )


INVALID_CALLS = {
    "keeps a table.*Use DQN, PQN or PPO": lambda: jaxrl.train(
        jaxrl.make("CartPole-v1"), jaxrl.SARSA()
    ),
    "Use SAC or PPO": lambda: jaxrl.train(jaxrl.make("Pendulum-v1"), jaxrl.QLearning()),
    "declares no objective": lambda: jaxrl.train(jaxrl.MDP.from_dense(*FOREST), jaxrl.QLearning()),
    "is for bandits": lambda: jaxrl.train(CLASSROOM, jaxrl.UCB1()),
    r"have shape \[9\] or \[9, 4\]": lambda: jaxrl.train(
        CLASSROOM, jaxrl.DynaQ(initial_values=[1, 2])
    ),
    "learning_rate must be a number from 0 to 1": lambda: jaxrl.QLearning(learning_rate=2),
    "epsilon has no effect": lambda: jaxrl.UCB1(epsilon=0.3),
    "give more seeds": lambda: jaxrl.QLearning(num_envs=8),
    "Did you mean 'softmax'": lambda: jaxrl.SARSA(exploration="softmx"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_settings_raise_value_error(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_the_noise_of_acting_and_stepping_is_uniform_and_independent():
    def step(seed, _):
        keys = (wrap_fused_key(derive_instance_keys(seed, purpose, 1)[0]) for purpose in range(3))
        return advance_seed(seed), [hash_key_to_uniform(key) for key in keys]

    draws = np.array(jax.lax.scan(step, derive_seed(jax.random.key(0)), length=400_000)[1])
    for streams in (draws, [draws[1, :-2], draws[1, 1:-1], draws[1, 2:]]):
        counts = np.histogramdd(np.transpose(streams), 16, [(0, 1)] * 3)[0]
        assert scipy.stats.chisquare(counts.ravel()).pvalue > 0.001


def test_a_sweep_may_set_outcome_probabilities_to_zero():
    run = jaxrl.train(CLASSROOM, jaxrl.QLearning(), steps=300_000, sweep={"obedience": [1, 0.7]})
    assert run.scores.ravel() == pytest.approx([0.88, 0.364109], abs=0.02)
    assert (copy.deepcopy(run).scores == run.scores).all()


@pytest.mark.parametrize(("agent", "value"), [(jaxrl.QLearning(), 5), (jaxrl.TD(), 2.5)])
def test_the_horizon_of_a_continuing_task_sets_the_discount(agent, value):
    mdp = jaxrl.MDP.from_dense(np.ones((1, 2, 1)), [[1, 0.0]], horizon=5)
    assert jaxrl.train(mdp, agent, steps=100_000).values.item() == pytest.approx(value, abs=0.05)
    with pytest.raises(ValueError, match="not finite"):
        jaxrl.train(mdp, agent.replace(discount=1))
