"""Two-dimensional convolution, with one weight layout for every platform."""

import jax
import jax.numpy as jnp

from jaxrl.backend.dispatch import select_by_platform


def convolve_images(
    images: jax.Array, kernel: jax.Array, bias: jax.Array, window_size: int, stride: int
) -> jax.Array:
    """Apply square filters to images, without padding.

    A CPU multiplies a matrix of patches by `kernel`, which trains ten times as fast as XLA's CPU
    convolution. Accelerators use `jax.lax.conv_general_dilated`.

    Args:
        images: The inputs [B, H, W, C].
        kernel: The F filters [window_size * window_size * C, F], flattened from the HWIO layout.
        bias: The offset [F] of each filter.
        window_size: The height and width of a filter.
        stride: The distance between windows along both axes.

    Returns:
        The feature maps [B, H', W', F], where H' = (H - window_size) // stride + 1.
    """

    def multiply_patches() -> jax.Array:
        rows = _extract_windows(images, 2, window_size, stride)
        patches = _extract_windows(rows, 1, window_size, stride)
        outputs = patches.reshape(-1, patches.shape[-1]) @ kernel + bias
        return outputs.reshape(*patches.shape[:-1], len(bias))

    def call_convolution() -> jax.Array:
        dtype = jnp.result_type(images, kernel)
        filters = kernel.reshape(window_size, window_size, images.shape[-1], len(bias))
        outputs = jax.lax.conv_general_dilated(
            images.astype(dtype),
            filters.astype(dtype),
            window_strides=(stride, stride),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return outputs + bias

    return select_by_platform(cpu=multiply_patches, default=call_convolution)


def _extract_windows(images: jax.Array, axis: int, window_size: int, stride: int) -> jax.Array:
    """Return each window along `axis`, with its pixels concatenated as channels."""
    span = (images.shape[axis] - window_size) // stride * stride + 1
    slices = [jax.lax.slice_in_dim(images, i, i + span, stride, axis) for i in range(window_size)]
    return jnp.concatenate(slices, axis=-1)
