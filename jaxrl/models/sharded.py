"""A dense or matrix-free model on many devices, each of which backs up a block of the states."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxrl.backend.indexing import take_rows
from jaxrl.backend.tuning import list_global_devices
from jaxrl.core.struct import static
from jaxrl.models.matrix_free import MatrixFree, compute_weighted_sum
from jaxrl.models.storage import PolicyOperator, Storage
from jaxrl.runtime.array_types import Array, PyTree

_STATE_AXIS = "states"


class StorageMetadata(NamedTuple):
    """The properties of a `Storage` that its padded shards do not determine."""

    num_states: int
    num_terms: int
    sum_error: float
    sweep_bytes: int


class Sharded(Storage):
    """The multi-device form of a storage. Values are replicated, and only they are communicated.

    Attributes:
        weights: The original's weights, split by state and padded to equal blocks.
        links: A matrix-free original's links, split in the same way; otherwise None.
        sources: A matrix-free original's sources, split evenly; otherwise None.
        replicated: A matrix-free original without those three arrays; otherwise None.
        mesh: The devices.
        metadata: The original's sizes and error bound.
    """

    links: jax.Array | None
    sources: jax.Array | None
    replicated: MatrixFree | None
    mesh: Mesh = static()
    metadata: StorageMetadata = static()

    @staticmethod
    def from_storage(storage: Storage) -> "Sharded":
        """Split `storage` over the devices of all hosts, each of which must hold all of it."""
        mesh = Mesh(np.array(list_global_devices(storage.device)), (_STATE_AXIS,))
        arrays: PyTree = {"weights": storage.weights, "links": None, "sources": None}
        replicated = None
        if isinstance(storage, MatrixFree):
            arrays |= {"links": storage.links, "sources": storage.sources}
            replicated = jax.device_put(storage.replace(**dict.fromkeys(arrays)))
        metadata = StorageMetadata(
            storage.num_states, storage.num_terms, storage.sum_error, storage.sweep_bytes
        )
        arrays = jax.tree.map(functools.partial(_shard_array, mesh), arrays)
        return Sharded(**arrays, replicated=replicated, mesh=mesh, metadata=metadata)

    @property
    def num_states(self) -> int:
        return self.metadata.num_states

    @property
    def num_terms(self) -> int:
        return self.metadata.num_terms

    @property
    def sum_error(self) -> float:
        return self.metadata.sum_error

    @property
    def sweep_bytes(self) -> int:
        return self.metadata.sweep_bytes

    def put_on_same_device(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array, may_alias=True)  # It is uncommitted, so XLA may replicate it.

    def _map_shards(
        self, function: Callable[..., jax.Array], values: jax.Array, *sharded: Array | None
    ) -> jax.Array:
        """Run `function(replicated, sources, values, *shards)` on each device, and all-gather."""

        def run_and_gather(*inputs: PyTree) -> jax.Array:
            return _gather_shards(function(*inputs))

        specs = (jax.P(), jax.P(_STATE_AXIS), jax.P(), *[jax.P(_STATE_AXIS)] * len(sharded))
        mapped = jax.shard_map(
            run_and_gather, mesh=self.mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
        )
        result = mapped(self.replicated, self.sources, values, *sharded)
        return self._replicate_array(result[: self.num_states])

    def _replicate_array(self, array: jax.Array) -> jax.Array:
        """Prevent XLA from sharding `array`, which no host could then read."""
        sharding = NamedSharding(self.mesh, jax.P())
        return jnp.asarray(jax.lax.with_sharding_constraint(array, sharding))

    def compute_expectation(self, values: jax.Array) -> jax.Array:
        return self._map_shards(_sum_shard_rows, values, self.weights, self.links)

    def restrict_to_policy(self, actions: Array, dtype: DTypeLike) -> PolicyOperator:
        def sum_policy_rows(
            replicated: MatrixFree | None,
            sources: jax.Array,
            values: jax.Array,
            actions: jax.Array,
            *shards: jax.Array | None,
        ) -> jax.Array:
            rows = jax.tree.map(lambda shard: shard[jnp.arange(len(shard)), actions], shards)
            return _sum_shard_rows(replicated, sources, values, *rows).astype(dtype)

        padded = self._replicate_array(jnp.pad(actions, (0, len(self.weights) - len(actions))))
        return lambda values: self._map_shards(
            sum_policy_rows, values, padded, self.weights, self.links
        )

    def compute_max_successor_label(self, labels: jax.Array) -> jax.Array:
        """Return `MatrixFree.compute_max_successor_label` of the original."""

        def compute_shard_labels(
            replicated: MatrixFree,
            sources: jax.Array,
            labels: jax.Array,
            weights: jax.Array,
            links: jax.Array,
        ) -> jax.Array:
            shard = replicated.replace(
                weights=weights, links=links, sources=_gather_shards(sources)
            )
            return shard.compute_max_successor_label(labels)

        return self._map_shards(compute_shard_labels, labels, self.weights, self.links)


def _gather_shards(shard: jax.Array) -> jax.Array:
    return jnp.asarray(jax.lax.all_gather(shard, _STATE_AXIS, tiled=True))


def _sum_shard_rows(
    replicated: MatrixFree | None,
    sources: jax.Array,
    values: jax.Array,
    weights: jax.Array,
    links: jax.Array,
) -> jax.Array:
    """Return the expectations for one device's rows. Dense rows ignore `sources` and `links`."""
    if replicated is None:
        matrix = weights.reshape(-1, len(values))
        return jnp.matmul(matrix, values, precision="highest").reshape(weights.shape[:-1])
    if links.size < len(sources):
        return replicated.replace(sources=_gather_shards(sources)).sum_rows(weights, links, values)
    expectations = _gather_shards(replicated.reduce_outcomes(sources, values, compute_weighted_sum))
    terms = take_rows(expectations, links)
    return jnp.where(weights > 0, weights * terms, 0).sum(-1)


def _shard_array(mesh: Mesh, array: np.ndarray) -> jax.Array:
    """Send one block to each device, so that no device ever holds the whole array."""
    block_size = -(-len(array) // mesh.size)

    def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        shard = array[index]
        if len(shard) != block_size:
            shard = np.pad(shard, [(0, block_size - len(shard))] + [(0, 0)] * (shard.ndim - 1))
        return shard.astype(jax.dtypes.canonicalize_dtype(shard.dtype), copy=False)

    shape = (block_size * mesh.size, *array.shape[1:])
    return jax.make_array_from_callback(shape, NamedSharding(mesh, jax.P(_STATE_AXIS)), read_shard)
