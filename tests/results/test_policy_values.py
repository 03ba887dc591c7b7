"""Occupancy, episode lengths and gradients, against linear algebra and finite differences."""

import numpy as np
import pytest
import scipy.special

import jaxrl
from tests.oracles import FOREST, Arrays, both_storages, limit_of, random_model, tangled_model


def test_occupancy_and_episode_length_match_matrix_powers():
    rng = np.random.default_rng(0)
    transitions, rewards = random_model(rng, 6, 2)
    transitions *= rng.uniform(0.7, 0.95, (6, 2, 1))
    policy = rng.dirichlet([1, 1], 6)
    env = Arrays(transitions=transitions, rewards=rewards)
    chain = np.einsum("sa,saj->sj", policy, transitions)
    start = np.full(6, 1 / 6)
    for discount, horizon in ((0.9, None), (1, None), (0.9, 4)):
        evaluation = jaxrl.evaluate(env, policy, discount=discount, horizon=horizon)
        powers = np.array([np.linalg.matrix_power(chain, t) for t in range(horizon or 500)])
        weights = discount ** np.arange(len(powers))
        np.testing.assert_allclose(evaluation.occupancy, weights @ (start @ powers))
        np.testing.assert_allclose(evaluation.episode_lengths, powers.sum((0, 2)))
        assert evaluation.episode_length == pytest.approx(powers.sum() / 6)
    assert not evaluation.stationary.any()


def test_stationary_distributions_of_periodic_and_multichain_models():
    rng = np.random.default_rng(1)
    for _ in range(30):
        transitions, rewards = tangled_model(rng)
        start = rng.dirichlet(np.ones(6))
        for mdp in both_storages(transitions, rewards, start=start):
            evaluation = jaxrl.evaluate(mdp, [0] * 6, average=True)
            expected = start @ limit_of(transitions[:, 0])
            np.testing.assert_allclose(evaluation.stationary, expected, atol=1e-8)
            assert evaluation.gain == pytest.approx(expected @ rewards[:, 0], abs=1e-8)
            assert evaluation.episode_length == np.inf


@pytest.mark.parametrize("size", [60, 100, 2000])
def test_stationary_distribution_of_a_metastable_chain_is_accurate(size):
    up_probabilities = np.where(np.arange(size - 1) < 0.4 * size, 0.2, 0.6)
    chain = (np.diag(up_probabilities, 1) + np.diag(0.8 - up_probabilities, -1)) / 2
    chain += np.diag(1 - chain.sum(1))
    log_weights = np.append(0, np.log(up_probabilities / (0.8 - up_probabilities)).cumsum())
    mdp = jaxrl.MDP.from_dense(chain[:, None], np.zeros(size), start=0, discount=0.9)
    actual = jaxrl.evaluate(mdp, None).stationary
    np.testing.assert_allclose(actual, scipy.special.softmax(log_weights), atol=1e-10)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classroom", {}),
        ("classroom", {"discount": 0.9, "horizon": 6}),
        ("classroom", {"discount": 0.9, "temperature": 0.1}),
        ("inventory", {"average": True}),
        ("inventory", {"matrix_free": True}),
    ],
)
@pytest.mark.slow
def test_parameter_gradients_match_finite_differences(name, options):
    env = jaxrl.make(name)
    gradients = jaxrl.solve(env, tolerance=1e-8, **options).gradient()
    assert len(gradients) >= 4
    for parameter, gradient in gradients.items():
        low, high = (
            jaxrl.solve(
                env.replace(**{parameter: getattr(env, parameter) + step}),
                tolerance=1e-8,
                **options,
            )
            for step in (-1e-4, 1e-4)
        )
        assert gradient == pytest.approx(
            (high.start_value - low.start_value) / 2e-4, rel=1e-4, abs=1e-5
        )


def test_model_array_gradients_match_finite_differences():
    rng = np.random.default_rng(2)
    transitions, rewards = random_model(rng, 5, 3)
    other_transitions, reward_direction = random_model(rng, 5, 3)

    def solve_perturbed(step):
        arrays = (
            transitions + step * (other_transitions - transitions),
            rewards + step * reward_direction,
        )
        mdp = jaxrl.MDP.from_dense(*arrays, discount=0.9 + step / 10, start=2)
        return jaxrl.solve(mdp, tolerance=1e-11)

    gradients = solve_perturbed(0).gradient("rewards", "transitions", "discount")
    total = (gradients["rewards"] * reward_direction).sum() + (
        gradients["transitions"] * (other_transitions - transitions)
    ).sum()
    expected = (solve_perturbed(1e-5).start_value - solve_perturbed(-1e-5).start_value) / 2e-5
    assert total + gradients["discount"] / 10 == pytest.approx(expected, rel=1e-5)
    gradient_from_state_4 = solve_perturbed(0).gradient(start=4)["rewards"]
    assert (gradient_from_state_4 * rewards).sum() == pytest.approx(solve_perturbed(0).values[4])


def test_soft_values_satisfy_the_soft_bellman_equation(tmp_path):
    transitions = FOREST[0].transpose(1, 0, 2)
    rewards = FOREST[1]
    soft = jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), discount=0.9, temperature=2)
    weights = np.exp((rewards + 0.9 * transitions @ soft.values) / 2)
    np.testing.assert_allclose(soft.values, 2 * np.log(weights.sum(1)), atol=1e-6)
    np.testing.assert_allclose(soft.policy.table, weights / weights.sum(1, keepdims=True))
    soft.save(tmp_path / "soft.npz")
    assert repr(jaxrl.load(tmp_path / "soft.npz")) == repr(soft)
    assert soft.table().action.tolist() == [0, 0, 0]


def test_unavailable_properties_raise_specific_errors(tmp_path):
    solution = jaxrl.solve(jaxrl.make("classroom"))
    with pytest.raises(ValueError, match="Did you mean 'obedience'"):
        solution.gradient("obediance")
    with pytest.raises(AttributeError, match="needs average=True"):
        _ = solution.bias
    solution.save(tmp_path / "best.npz")
    with pytest.raises(ValueError, match="has no model"):
        _ = jaxrl.load(tmp_path / "best.npz").occupancy
