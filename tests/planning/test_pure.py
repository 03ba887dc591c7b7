"""The solver for `jit`, `vmap` and `grad`."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxrl
from jaxrl.planning import pure
from jaxrl.planning.bellman import Model
from tests.oracles import both_storages, optimal_values, random_model


def solve_arrays(transitions, rewards, discount, **options):
    return pure.solve(pure.from_dense(transitions, rewards, discount), **options)


@pytest.mark.parametrize("x64", [False, True])
def test_vmapped_values_are_within_their_error_bounds(x64):
    rng = np.random.default_rng(0)
    models = [random_model(rng, 12, 3, successors=rng.integers(1, 12)) for _ in range(60)]
    arrays = map(np.array, zip(*models, strict=True))
    discounts = rng.uniform(0.5, 0.999, 60)
    with jax.enable_x64(x64):
        result = jax.device_get(jax.vmap(solve_arrays)(*arrays, discounts))
    expected = [optimal_values(*model, d) for model, d in zip(models, discounts, strict=True)]
    assert (abs(result.values - expected).max(1) <= result.error_bound + 1e-10).all()
    assert np.median(result.error_bound) < (1e-6 if x64 else 1e-3)


@pytest.mark.parametrize("temperature", [None, 0.5])
@pytest.mark.slow(except_for=["None"])
def test_derivatives_match_finite_differences(temperature):
    transitions, rewards = random_model(np.random.default_rng(1), 6, 3)

    def compute_values(transitions, rewards, discount, traced_temperature):
        options = {"tolerance": 1e-12, "temperature": temperature and traced_temperature}
        optimum = solve_arrays(transitions, rewards, discount, **options)
        return optimum.values, optimum.q

    with jax.enable_x64(True):
        arguments = jax.device_put((0.95 * transitions, rewards, 0.9, 0.5))
        check_grads(jax.jit(compute_values), arguments, order=1 + bool(temperature), eps=1e-6)


def test_gradients_work_under_sequential_vmap():
    rng = np.random.default_rng(4)
    transitions, rewards = map(
        np.array, zip(*(random_model(rng, 40, 2) for _ in range(3)), strict=True)
    )
    result = jax.vmap(jax.grad(lambda r, p: solve_arrays(p, r, 0.9).values[0]))(
        rewards, transitions
    )
    values = [optimal_values(*model, 0.9)[0] for model in zip(transitions, rewards, strict=True)]
    np.testing.assert_allclose((result * rewards).sum((1, 2)), values, rtol=1e-4)


@pytest.mark.slow
def test_a_large_sparse_model_is_differentiated_by_iteration():
    mdp = both_storages(*random_model(np.random.default_rng(2), 300, 3, 4), discount=0.99)[1]

    def compute_value(rewards):
        return pure.solve(Model(mdp.transitions, rewards, 0.99)).values @ mdp.start

    with jax.enable_x64(True):
        gradients = np.asarray(jax.grad(compute_value)(mdp.rewards))
    np.testing.assert_allclose(gradients, jaxrl.solve(mdp).gradient()["rewards"], atol=1e-6)


@pytest.mark.slow
def test_from_env_is_differentiable_in_a_parameter():
    env = jaxrl.make("classroom", discount=0.9)
    states = jaxrl.tabulate(env).states

    def compute_value(obedience):
        return pure.solve(pure.from_env(env.replace(obedience=obedience), states)).values[0]

    expected = jaxrl.solve(env).gradient("obedience")["obedience"]
    assert jax.grad(compute_value)(0.7) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("row_scale", [1.2, np.nan, -1.0])
def test_an_invalid_model_gives_nan(row_scale):
    transitions, rewards = random_model(np.random.default_rng(3), 12, 3)
    transitions[4, 1] *= row_scale
    result = solve_arrays(transitions, rewards, 0.9)
    assert np.isnan(result.error_bound)
    assert np.isnan(result.values).all()


def test_a_negative_probability_gives_nan_unless_its_action_is_illegal():
    transitions, rewards = random_model(np.random.default_rng(3), 12, 3)
    transitions[4, 1] = np.pad([1.5, -0.5], (0, 10))
    assert all(np.isnan(field).all() for field in solve_arrays(transitions, rewards, 0.9))
    gradient = jax.grad(lambda r: solve_arrays(transitions, r, 0.9).values[0])(rewards)
    assert np.isnan(gradient).all()
    rewards[4, 1] = -np.inf
    assert np.isfinite(solve_arrays(transitions, rewards, 0.9).values).all()
