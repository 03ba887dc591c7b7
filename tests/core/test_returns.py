import jax
import numpy as np
import pytest

import jaxrl


def sample_transitions(rng, steps=12, instances=30):
    terminated, truncated = rng.random((2, steps, instances)) < 0.2
    return jaxrl.Transition(
        None, None, np.float32(rng.normal(size=terminated.shape)), None, terminated, truncated
    )


def compute_forward_view(rewards, values, terminated, truncated, discount, lambda_):
    """The λ-return of the first step, as a weighted sum of its n-step returns."""
    total = 0
    reward_sum = 0
    for n, reward in enumerate(rewards):
        reward_sum += discount**n * reward
        n_step = reward_sum + (0 if terminated[n] else discount ** (n + 1) * values[n])
        if terminated[n] or truncated[n] or n == len(rewards) - 1:
            return total + lambda_**n * n_step
        total += (1 - lambda_) * lambda_**n * n_step


@pytest.mark.parametrize("lambda_", [0.0, 0.7, 1.0])
def test_lambda_returns_equal_the_forward_view(lambda_):
    rng = np.random.default_rng(0)
    transitions = sample_transitions(rng)
    values = np.where(transitions.terminated, np.nan, rng.normal(size=transitions.reward.shape))
    parts = (transitions.reward, values, transitions.terminated, transitions.truncated)
    expected = np.zeros(values.shape)
    for time, instance in np.ndindex(values.shape):
        expected[time, instance] = compute_forward_view(
            *(p[time:, instance] for p in parts), 0.9, lambda_
        )
    by_stream = jax.vmap(jaxrl.lambda_returns, (1, 1, None, None), 1)
    for function in (jax.jit(jaxrl.lambda_returns), by_stream):
        np.testing.assert_allclose(function(transitions, values, 0.9, lambda_), expected, atol=1e-5)


def test_discounted_returns_match_a_worked_example():
    transitions = jaxrl.Transition(None, None, [1, 2, 4, 8], None, [0, 1, 0, 0], [0, 0, 1, 0])
    assert jaxrl.discounted_returns(transitions, 0.5).tolist() == [2, 2, 4, 8]
    assert jaxrl.discounted_returns(transitions, 0.5, np.full(4, 10.0)).tolist() == [2, 2, 9, 13]
    with pytest.raises(ValueError, match="shape"):
        jaxrl.discounted_returns(transitions, 0.5, np.ones(5))


def test_episode_statistics_carry_over_between_segments():
    transitions = sample_transitions(np.random.default_rng(1))
    first = jaxrl.episode_statistics(jax.tree.map(lambda x: x[:5], transitions))
    second = jax.jit(jaxrl.episode_statistics)(jax.tree.map(lambda x: x[5:], transitions), first)
    episodes = []
    for rewards, ends in zip(
        transitions.reward.T, (transitions.terminated | transitions.truncated).T, strict=True
    ):
        episodes += np.split(rewards, np.flatnonzero(ends) + 1)[:-1]
    returns = np.vstack([first.returns, second.returns]).T
    np.testing.assert_allclose(returns[~np.isnan(returns)], [e.sum() for e in episodes], atol=1e-5)
    combined = jaxrl.episode_statistics(transitions)
    assert combined.num_episodes == len(episodes)
    assert combined.mean_length == pytest.approx(np.mean([len(e) for e in episodes]))
    assert combined.mean_return == pytest.approx(np.mean([e.sum() for e in episodes]), abs=1e-5)


def test_the_means_are_nan_until_an_episode_ends():
    transitions = jaxrl.Transition(
        None, None, np.ones(3), None, np.zeros(3, bool), np.zeros(3, bool)
    )
    statistics = jaxrl.episode_statistics(transitions)
    assert np.isnan(statistics.mean_return) and np.isnan(statistics.mean_length)
