import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Box, Discrete, Fields
from jaxrl.core.states import States

SPACE = Fields(a=3, b=range(-2, 2), c=5)


def test_fields_number_their_elements_like_a_product():
    elements = np.array(list(itertools.product(range(3), range(-2, 2), range(5))))
    np.testing.assert_array_equal(SPACE.element(np.arange(60)), elements)
    np.testing.assert_array_equal(SPACE.number(elements), np.arange(60))


@pytest.mark.parametrize(
    "space", [SPACE, Discrete(range(3, 6)), Box([0, -np.inf, 1], [1, 2, np.inf])]
)
def test_samples_lie_in_the_space(space):
    samples = jax.vmap(space.sample)(jax.random.split(jax.random.key(0), 200))
    assert samples.shape == (200, *space.shape) and space.contains(samples).all()
    assert not space.contains(samples - 100).any()


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 60])
def test_find_returns_indices_in_a_subset(size):
    numbers = np.sort(np.random.default_rng(size).permutation(60)[:size])
    states = States(space=SPACE, subset=SPACE.element(numbers))
    expected = np.full(60, -1)
    expected[numbers] = np.arange(size)
    for array in (np.asarray, jnp.asarray):
        np.testing.assert_array_equal(states.find(array(SPACE.element(np.arange(60)))), expected)


def test_numeric_labels_are_never_parsed_as_indices():
    assert Discrete([10, 0, 5]).parse(0) == 1
    assert Discrete(["x", "y"]).parse(1) == 1
    with pytest.raises(ValueError, match="Unknown"):
        Discrete([10, 0, 5]).parse(1)
