"""The pure solver's results and derivatives are accurate or NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxrl.planning import pure
from tests.oracles import optimal_values, random_model

SIZE = 30
WEAR_TRANSITIONS = 0.5 * (np.eye(SIZE) + np.eye(SIZE)[np.minimum(np.arange(SIZE) + 1, SIZE - 1)])
TRANSITIONS = np.stack([WEAR_TRANSITIONS, WEAR_TRANSITIONS[[0] * SIZE]], 1)
WEAR_REWARDS = -0.02 * np.arange(SIZE)[:, None] * [1, 0]
REPLACEMENT_REWARDS = np.array([0.0, -1.0])


def compute_log_policy(cost, discount):
    """Run soft policy iteration in NumPy."""
    rewards = WEAR_REWARDS + cost * REPLACEMENT_REWARDS
    values = np.zeros(SIZE)
    for _ in range(30):
        log_policy = scipy.special.log_softmax(rewards + discount * TRANSITIONS @ values, 1)
        policy = np.exp(log_policy)
        system = np.eye(SIZE) - discount * np.einsum("sa,saj->sj", policy, TRANSITIONS)
        values = np.linalg.solve(system, (policy * (rewards - log_policy)).sum(1))
    return log_policy


@pytest.mark.parametrize("x64", [False, True])
def test_the_likelihood_hessian_matches_finite_differences_or_is_nan(x64):
    @jax.jit
    @jax.jacfwd
    @jax.jacfwd
    def compute_hessian(cost, discount, counts):
        model = pure.from_dense(
            TRANSITIONS.copy(), WEAR_REWARDS + cost * jnp.array([0, -1]), discount
        )
        return -(counts * jax.nn.log_softmax(pure.solve(model, temperature=1).q)).sum()

    for discount in (0.99, 0.9999):
        counts = np.exp(compute_log_policy(5, discount))
        losses = [-(counts * compute_log_policy(c, discount)).sum() for c in (4.99, 5, 5.01)]
        expected = np.diff(losses, 2)[0] / 0.01**2 if x64 or discount == 0.99 else np.nan
        with jax.enable_x64(x64):
            np.testing.assert_allclose(compute_hessian(5.0, discount, counts), expected, rtol=2e-3)


@jax.jit
def solve_with_gradient(transitions, rewards, discount, max_iterations=500):
    def compute_value(rewards):
        model = pure.from_dense(transitions, rewards, discount)
        optimum = pure.solve(model, max_iterations=max_iterations)
        return optimum.values[0], optimum

    return jax.grad(compute_value, has_aux=True)(rewards)


def test_failure_makes_every_result_nan():
    rewards = WEAR_REWARDS + 5 * REPLACEMENT_REWARDS
    cycle = np.roll(np.eye(SIZE), 1, 1)[:, None].repeat(2, 1)
    for transitions, discount, max_iterations in [
        (TRANSITIONS, 0.99999, 500),
        (cycle, 0.999, 0),
        (2 * cycle, 0.9, 500),
    ]:
        results = solve_with_gradient(transitions, rewards, discount, max_iterations)
        assert all(np.isnan(result).all() for result in jax.tree.leaves(results))


def test_short_episodes_need_no_float64():
    transitions, rewards = random_model(np.random.default_rng(0), SIZE, 2)
    transitions[::2] *= 0.5
    _, optimum = solve_with_gradient(transitions, rewards, 0.9999, 500)
    expected = optimal_values(transitions, rewards, 0.9999)
    np.testing.assert_allclose(optimum.values, expected, rtol=1e-4)
