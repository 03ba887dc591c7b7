"""Unrolled reductions and convolutions, compared with NumPy and between platforms."""

import jax
import numpy as np
import pytest

from jaxrl.backend import reductions
from jaxrl.backend.convolution import convolve_images
from jaxrl.backend.dispatch import trace_for_platform


@pytest.mark.parametrize("length", [1, 5, 16, 17])
def test_reductions_match_numpy(length):
    values = np.random.default_rng(length).integers(-2, 3, (20, length)).astype(np.float32)

    @jax.jit
    def reduce_rows(x):
        gradient = jax.grad(lambda x: reductions.sum_last_axis(x).sum())(x)
        maxima = (reductions.compute_row_max(x), reductions.compute_vector_max(x[0]))
        return reductions.sum_last_axis(x), gradient, *maxima, reductions.compute_row_argmax(x)

    expected = (values.sum(1), 1, values.max(1), values[0].max(), values.argmax(1))
    for actual_result, expected_result in zip(reduce_rows(values), expected, strict=True):
        np.testing.assert_array_equal(actual_result, expected_result)


@pytest.mark.parametrize(("window_size", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_both_convolutions_agree_on_the_same_weights(window_size, stride):
    rng = np.random.default_rng(0)
    shapes = [(2, 17, 13, 3), (window_size**2 * 3, 5), (5,)]
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    results = {}
    for platform in ("cpu", "gpu"):
        with trace_for_platform(platform), jax.default_matmul_precision("highest"):
            traced = jax.jit(convolve_images, static_argnums=(3, 4)).trace(
                *arrays, window_size, stride
            )
            assert ("conv_general_dilated" in str(traced.jaxpr)) == (platform == "gpu")
            results[platform] = traced.lower().compile()(*arrays)
    np.testing.assert_allclose(results["cpu"], results["gpu"], atol=1e-4)
