"""Adapters that give a user's Flax module, linen or NNX, a pure `init` and `apply`."""

import dataclasses
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from jaxrl.core.struct import Struct, static
from jaxrl.runtime.array_types import PyTree

_STATELESS_REQUIREMENT = "network may hold parameters only, so no batch statistics or dropout"


@dataclasses.dataclass(frozen=True)
class Torso:
    """The architecture of a user's module.

    Attributes:
        module: A linen module, or an NNX graph definition.
        structure: For NNX, the pytree structure of the weights.
    """

    module: Any
    structure: Any = None

    @property
    def weight_names(self) -> list[str] | None:
        """The attribute path of each NNX weight, or None for linen, whose weights have keys."""
        if self.structure is None:
            return None
        from flax import nnx

        state = self.structure.unflatten(range(self.structure.num_leaves))
        paths = [path for path, _ in jax.tree.leaves_with_path(nnx.to_pure_dict(state))]
        return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]

    def apply(self, weights: PyTree, features: PyTree) -> jax.Array:
        """Return the module's outputs for `features` [B, ...], flattened to [B, F]."""
        if self.structure is None:
            try:
                outputs = self.module.apply({"params": weights}, features)
            except flax.errors.InvalidRngError:
                raise ValueError(
                    f"{_STATELESS_REQUIREMENT}, but this module draws random numbers."
                ) from None
        else:
            from flax import nnx

            outputs = nnx.merge(self.module, self.structure.unflatten(weights))(features)
        row_count = len(jax.tree.leaves(features)[0])
        if not isinstance(outputs, jax.Array) or outputs.shape[:1] != (row_count,):
            received = list(outputs.shape) if isinstance(outputs, jax.Array) else type(outputs)
            raise TypeError(
                "network must map a batch of observations to one array [B, F], but for "
                f"B={row_count} it returned {received}."
            )
        return outputs.reshape(row_count, -1)


class UserNetwork(Struct):
    """The normalised form of an agent's `network` hyperparameter.

    Attributes:
        torso: The architecture.
        weights: The initial weights, if the user gave an NNX module.
        build: The function from `nnx.Rngs` to an NNX module, if the user gave one.
    """

    torso: Torso = static()
    weights: list[jax.Array] | None = None
    build: Any = static(None)

    @staticmethod
    def from_module(network: Any) -> "UserNetwork":
        """Wrap a linen module, an NNX module, or a function from `nnx.Rngs` to an NNX module."""
        if isinstance(network, UserNetwork):
            return network
        if isinstance(network, nn.Module):
            # The compilation cache hashes the module, and a list of widths is not hashable.
            tuples: Any = {n: tuple(v) for n, v in vars(network).items() if isinstance(v, list)}
            return UserNetwork(torso=Torso(network.clone(**tuples)))
        from flax import nnx

        if isinstance(network, nnx.Module):
            torso, weights = _split_module(network)
            return UserNetwork(torso=torso, weights=weights)
        is_linen_class = isinstance(network, type) and issubclass(network, nn.Module)
        module = network(nnx.Rngs(0)) if callable(network) and not is_linen_class else None
        if not isinstance(module, nnx.Module):
            raise TypeError(
                "network must be a linen module, an NNX module, or a function from nnx.Rngs to "
                f"an NNX module, not {network!r}."
            )
        torso, _ = _split_module(module)
        return UserNetwork(torso=torso, build=network)

    def init(self, key: jax.Array, features: PyTree) -> PyTree:
        """Return the initial weights for inputs with the shapes of `features`."""
        if self.weights is not None:
            return self.weights
        if self.build is not None:
            from flax import nnx

            _, weights = _split_module(self.build(nnx.Rngs(key)))
            return weights
        variables = dict(self.torso.module.init(key, features))
        params = variables.pop("params", {})
        if variables:
            collections = ", ".join(variables)
            raise ValueError(f"{_STATELESS_REQUIREMENT}, but this module has {collections}.")
        return params

    def __repr__(self) -> str:
        return "<Flax module>"


def _split_module(module: Any) -> tuple[Torso, list[jax.Array]]:
    """Split an NNX module into its architecture and its weights."""
    from flax import nnx

    graph, params, *other_states = nnx.split(module, nnx.Param, ...)
    if paths := [path for path, _ in nnx.to_flat_state(other_states[0])]:
        name = ".".join(map(str, paths[0]))
        raise ValueError(f"{_STATELESS_REQUIREMENT}, but this module has {name}.")
    weights, structure = jax.tree.flatten(params)
    return Torso(graph, structure), weights
