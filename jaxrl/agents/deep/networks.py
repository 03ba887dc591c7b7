"""The built-in network: convolutions for images, dense layers, and a linear head."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.agents.deep.torsos import Torso, UserNetwork
from jaxrl.backend.convolution import convolve_images
from jaxrl.backend.reductions import sum_last_axis
from jaxrl.core.keys import offset_key, wrap_threefry_key
from jaxrl.runtime.array_types import PyTree


class _Convolution(NamedTuple):
    channels: int
    window_size: int
    stride: int


ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "swish": nn.swish, "gelu": nn.gelu, "elu": nn.elu}
_MINATAR_CONVOLUTIONS = (_Convolution(16, 3, 1),)
_ATARI_CONVOLUTIONS = (_Convolution(32, 8, 4), _Convolution(64, 4, 2), _Convolution(64, 3, 1))
_MIN_ATARI_IMAGE_SIDE = 36
_HIDDEN_GAIN = math.sqrt(2)
# The initial standard deviation is a quarter of the action range, so that few actions are clipped.
_INITIAL_LOG_STD = math.log(0.5)

# These names are keys in saved policies and order the arrays of checkpoints. Never change them.
# Convolutions and dense layers are numbered in one sequence.
_AFFINE_LAYER_NAME = "_Dense_{}"
_LAYER_NORM_NAME = "LayerNorm_{}"


@dataclasses.dataclass(frozen=True)
class Network:
    """The architecture of a network from features [B, ...] to outputs [B, K].

    Attributes:
        output_size: The width of the head.
        hidden: The widths of the dense layers.
        activation: Their nonlinearity, as a key of `ACTIVATIONS`.
        gain: The scale of the head's initial weights.
        layer_norm: Whether layer normalisation precedes each dense layer's activation.
        dueling: Whether the outputs are a shared value plus advantages with mean 0.
        log_std: Whether `output_size` learned constants are appended to the outputs.
        pads_images: Whether images are zero-padded to a multiple of the stride, so that no pixel
            is dropped.
        torso: A user's module, which replaces the convolutions.
    """

    output_size: int
    hidden: tuple[int, ...]
    activation: str
    gain: float = 1.0
    layer_norm: bool = False
    dueling: bool = False
    log_std: bool = False
    pads_images: bool = False
    torso: Torso | None = None

    def init(
        self,
        key: jax.Array,
        user_network: UserNetwork | None,
        features: PyTree,
        *extra_inputs: jax.Array,
    ) -> PyTree:
        """Create the initial parameters.

        Args:
            key: A random key.
            user_network: The source of the parameters of `torso`, if there is one.
            features: Example inputs, as for `apply`.
            *extra_inputs: Example inputs, as for `apply`.
        """
        params = {}
        if user_network is not None:
            key_data = jax.random.bits(offset_key(key, 2**16), (2,), "uint32")
            params["torso"] = user_network.init(wrap_threefry_key(key_data), features)
            features = user_network.torso.apply(params["torso"], features)
        layers = _NetworkModule(self).init(key, features, *extra_inputs)["params"]
        # Each kernel holds its bound so far. One draw for each would double the compilation time.
        affine_layers = [x for x in layers.values() if isinstance(x, dict) and "kernel" in x]
        weight_count = sum(layer["kernel"].size for layer in affine_layers)
        noise = jax.random.uniform(key, (weight_count,), "float32", -1, 1)
        for layer in affine_layers:
            layer_noise, noise = jnp.split(noise, [layer["kernel"].size])
            layer["kernel"] *= layer_noise.reshape(layer["kernel"].shape)
        return params | {"layers": layers}

    def apply(self, params: PyTree, features: PyTree, *extra_inputs: jax.Array) -> jax.Array:
        """Compute the outputs [B, K].

        Args:
            params: The parameters, from `init`.
            features: A pytree of vectors [B, D] and images [B, H, W, C].
            *extra_inputs: Vectors [B, D] that are appended to the input of the dense layers.
        """
        if self.torso is not None:
            features = self.torso.apply(params["torso"], features)
        variables = {"params": params["layers"]}
        return jnp.asarray(_NetworkModule(self).apply(variables, features, *extra_inputs))


class _NetworkModule(nn.Module):
    network: Network

    @nn.compact
    def __call__(self, features: PyTree, *extra_inputs: jax.Array) -> jax.Array:
        network = self.network
        names = map(_AFFINE_LAYER_NAME.format, itertools.count())
        vectors = [
            self._encode_images(x, names) if x.ndim == 4 else x for x in jax.tree.leaves(features)
        ]
        x = jnp.concatenate([*vectors, *extra_inputs], axis=1)
        for index, width in enumerate(network.hidden):
            x = _AffineLayer(width, _HIDDEN_GAIN, name=next(names))(x)
            if network.layer_norm:
                x = nn.LayerNorm(name=_LAYER_NORM_NAME.format(index))(x)
            x = ACTIVATIONS[network.activation](x)
        x = _AffineLayer(network.output_size + network.dueling, network.gain, name=next(names))(x)
        if network.dueling:
            x = x[:, 1:] + x[:, :1] - sum_last_axis(x[:, 1:])[:, None] / network.output_size
        if network.log_std:
            initializer = nn.initializers.constant(_INITIAL_LOG_STD)
            log_std = self.param("log_std", initializer, (network.output_size,), "float32")
            x = jnp.concatenate([x, jnp.broadcast_to(log_std, x.shape)], axis=1)
        return x

    def _encode_images(self, x: jax.Array, names: Iterator[str]) -> jax.Array:
        is_large = min(x.shape[1:3]) >= _MIN_ATARI_IMAGE_SIDE
        for convolution in _ATARI_CONVOLUTIONS if is_large else _MINATAR_CONVOLUTIONS:
            channels, window_size, stride = convolution
            padding = [(0, (window_size - side) % stride) for side in x.shape[1:3]]
            if self.network.pads_images and any(after for _, after in padding):
                x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
            layer = _AffineLayer(channels, _HIDDEN_GAIN, window_size, stride, name=next(names))
            x = nn.relu(layer(x))
        return x.reshape(len(x), -1)


class _AffineLayer(nn.Module):
    """A dense layer for vectors [B, D], or a convolution for images [B, H, W, C]."""

    width: int
    gain: float
    window_size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        fan_in = self.window_size**2 * x.shape[-1]
        # `Network.init` multiplies this by uniform noise, for a variance of gain^2 / fan_in.
        bound = nn.initializers.constant(self.gain * math.sqrt(3 / fan_in))
        kernel: jax.Array = self.param("kernel", bound, (fan_in, self.width), jnp.float32)
        bias: jax.Array = self.param("bias", nn.zeros, (self.width,), jnp.float32)
        if x.ndim == 4:
            return convolve_images(x, kernel, bias, self.window_size, self.stride)
        return x @ kernel + bias
