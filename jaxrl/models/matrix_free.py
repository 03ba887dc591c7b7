"""Matrix-free storage: each expectation calls the environment's `outcomes`, a block at a time."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl.backend.compiler_options import host_jit
from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.indexing import get_row, set_row, take_rows
from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.core.env import FiniteEnv
from jaxrl.models.storage import PolicyOperator, Storage, copy_aligned
from jaxrl.runtime.array_types import Array

# A block of this many outcomes stays in the CPU's cache.
BLOCK_OUTCOMES = 2**16
# An accelerator needs larger blocks to occupy all its cores.
_ACCELERATOR_BLOCK_OUTCOMES = 2**25
# Computing an outcome takes about as long as reading this many bytes of a table.
SWEEP_BYTES_PER_OUTCOME = 32
# A policy's chain retains only the sources that it uses, padded to at least this many.
_MIN_CHAIN_SOURCES = 256


class MatrixFree(Storage):
    """A storage in which each row is the sum, with `weights` [S, A, J], of some `sources`.

    A source is one state-action pair whose outcomes are computed on demand. Rows with the same
    post-decision state use the same source. J exceeds 1 only for a stochastic policy.

    Attributes:
        links: The indices [S, A, J] in `sources` of each row's terms.
        sources: Codes [P]. The outcomes of a state and an action have the code `n * A + a`, where n
            is the state's number in the space. A deterministic move to state s has `-1 - s`.
        lookup: The state index for each element of the space, or None for the identity.
        env: The environment that supplies the outcomes.
        num_outcomes: The number of outcomes of each source.
    """

    links: Array
    sources: Array
    lookup: Array | None
    env: FiniteEnv
    num_outcomes: int

    @property
    def num_terms(self) -> int:
        return self.num_outcomes + self.weights.shape[2] + 1

    @property
    def sum_error(self) -> float:
        return (self.num_terms + 1) * get_machine_epsilon()

    @property
    def sweep_bytes(self) -> int:
        return self.nbytes + len(self.sources) * self.num_outcomes * SWEEP_BYTES_PER_OUTCOME

    def reduce_outcomes(
        self,
        sources: Array,
        values: jax.Array,
        reducer: Callable[[jax.Array, jax.Array], jax.Array],
        count: jax.Array | None = None,
    ) -> jax.Array:
        """Reduce the outcomes of each source to a scalar.

        Args:
            sources: Source codes [P].
            values: One value for each state [S].
            reducer: Maps a source's probabilities of continuing [K] and its successors' values [K]
                to a scalar.
            count: If given, only the first `count` sources are computed.

        Returns:
            The results [P].
        """
        space = self.env.observation_space
        actions = self.env.action_space
        space_values = values if self.lookup is None else take_rows(values, self.lookup)

        def reduce_source(source: jax.Array) -> jax.Array:
            pair = divmod(jnp.maximum(source, 0).astype(jnp.uint32), actions.size)
            state, action = (number.astype(jnp.int32) for number in pair)
            outcomes = self.env.outcome_table(space.element(state), actions.element(action))
            # An impossible outcome may lie outside the space.
            successors = jnp.clip(space.number(outcomes.state), 0, space.size - 1)
            probabilities = jnp.where(outcomes.terminated, 0, outcomes.probability)
            probabilities = jnp.where(probabilities > 0, probabilities, 0)
            result = reducer(probabilities, take_rows(space_values, successors))
            return jnp.where(source < 0, take_rows(values, jnp.maximum(-1 - source, 0)), result)

        def map_blocks(block_outcomes: int) -> jax.Array:
            block_size = min(len(sources), max(1, block_outcomes // self.num_outcomes))
            padding = (0, -len(sources) % block_size)
            blocks = jnp.pad(sources, padding, "edge").reshape(-1, block_size)
            if count is None:
                # A derivative would otherwise store every block's outcomes.
                results = jax.lax.map(jax.checkpoint(jax.vmap(reduce_source)), blocks)
                return results.ravel()[: len(sources)]

            def reduce_block(index: jax.Array, results: jax.Array) -> jax.Array:
                return set_row(results, index, jax.vmap(reduce_source)(get_row(blocks, index)))

            zeros = jnp.zeros(blocks.shape, values.dtype)
            results = jax.lax.fori_loop(0, -(-count // block_size), reduce_block, zeros)
            return results.ravel()[: len(sources)]

        return select_by_platform(
            cpu=lambda: map_blocks(BLOCK_OUTCOMES),
            default=lambda: map_blocks(_ACCELERATOR_BLOCK_OUTCOMES),
        )

    def sum_rows(self, weights: Array, links: Array, values: jax.Array) -> jax.Array:
        """Return the expectations [...] of `values` for rows of `weights` and `links` [..., J]."""
        if links.size < len(self.sources):
            sources = take_rows(self.sources, links.ravel())
            terms = self.reduce_outcomes(sources, values, compute_weighted_sum).reshape(links.shape)
        else:
            expectations = self.reduce_outcomes(self.sources, values, compute_weighted_sum)
            terms = take_rows(expectations, links)
        return jnp.where(weights > 0, weights * terms, 0).sum(-1)

    def compute_expectation(self, values: jax.Array) -> jax.Array:
        return self.sum_rows(self.weights, self.links, values)

    def restrict_to_policy(self, actions: Array, dtype: DTypeLike) -> PolicyOperator:
        states = jnp.arange(self.num_states)
        weights = self.weights[states, actions].astype(dtype)
        return functools.partial(self.sum_rows, weights, self.links[states, actions])

    def restrict_in_float32(self, actions: Array) -> PolicyOperator:
        source_count = len(self.sources)
        if source_count > self.links.size // 2:
            return super().restrict_in_float32(actions)
        # One policy uses a small fraction of the post-decision states.
        states = jnp.arange(self.num_states)
        weights = self.weights[states, actions].astype(jnp.float32)
        links = self.links[states, actions]
        is_used = jnp.zeros(source_count, bool).at[links].set(True)
        cumulative_counts = jnp.cumsum(is_used, dtype=jnp.int32)
        used_count = cumulative_counts[-1]
        indices = jnp.where(is_used, cumulative_counts - 1, source_count)
        sources = jnp.zeros(source_count, jnp.int32).at[indices].set(self.sources, mode="drop")
        links = take_rows(indices, links)

        def apply_chain(values: jax.Array) -> jax.Array:
            expectations = self.reduce_outcomes(sources, values, compute_weighted_sum, used_count)
            return (weights * take_rows(expectations, links)).sum(-1)

        return apply_chain

    def compute_max_successor_label(self, labels: jax.Array) -> jax.Array:
        """Return each row's maximum [S, A] of non-negative `labels` [S] over successors, or -1."""

        def compute_max_label(probabilities: jax.Array, successor_labels: jax.Array) -> jax.Array:
            return jnp.where(probabilities > 0, successor_labels, -1).max()

        source_labels = self.reduce_outcomes(self.sources, labels, compute_max_label)
        link_labels = take_rows(source_labels, self.links)
        return jnp.where(self.weights > 0, link_labels, -1).max(-1)

    def get_row(self, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        raise ValueError("A matrix-free model cannot be stepped. Step its environment.")

    def mix_actions(self, probabilities: np.ndarray) -> Self:
        is_taken = probabilities > 0
        actions = np.argsort(~is_taken, axis=1, kind="stable")[:, : is_taken.sum(1).max()]
        rows = (np.arange(self.num_states)[:, None], actions)
        weights = probabilities[rows][..., None] * self.weights[rows]
        chain = self.replace(weights=copy_aligned(weights.reshape(self.num_states, 1, -1)))
        links = self.links[rows].reshape(self.num_states, 1, -1)
        used_links, compact_links = np.unique(links, return_inverse=True)
        # The count is a power of two, so that other policies reuse the compiled code.
        source_count = max(_MIN_CHAIN_SOURCES, 1 << len(used_links).bit_length())
        if source_count >= min(len(self.sources), links.size):
            return chain.replace(links=links)
        sources = np.resize(self.sources[used_links], source_count)
        return chain.replace(sources=sources, links=compact_links.astype(np.int32))

    def clear_rows(self, states: np.ndarray) -> Self:
        return self.replace(weights=copy_aligned(self.weights * ~states[:, None, None]))

    def compute_row_sums(self) -> np.ndarray:
        return np.asarray(compute_expectations(self.on_device, np.ones(self.num_states)))

    def redirect_transitions(self, alias: np.ndarray, jumps: np.ndarray) -> Self:
        """Return a copy with redirected successors and N more deterministic actions.

        Args:
            alias: The state [S] that replaces each state as a successor.
            jumps: The successors [S, N] of the new actions. A negative one gives an empty row.
        """
        links = (len(self.sources) + np.cumsum(jumps >= 0) - 1).reshape(*jumps.shape, 1)
        return self.replace(
            weights=copy_aligned(np.concatenate([self.weights, jumps[..., None] >= 0], axis=1)),
            links=np.concatenate([self.links, links], axis=1, dtype=np.int32),
            sources=np.concatenate([self.sources, -1 - jumps[jumps >= 0]], dtype=np.int32),
            lookup=(alias if self.lookup is None else alias[self.lookup]).astype(np.int32),
        )


def compute_weighted_sum(probabilities: jax.Array, values: jax.Array) -> jax.Array:
    """Return one source's expectation, in the dtype of `values`."""
    return (probabilities * values).sum().astype(values.dtype)


@host_jit
def compute_expectations(transitions: Storage, values: jax.Array) -> jax.Array:
    """Run `transitions.compute_expectation` as a compiled program."""
    return transitions.compute_expectation(values)


@jax.jit  # The emitters that `host_jit` selects scatter slowly.
def compute_flow(transitions: Storage, mass: jax.Array) -> jax.Array:
    """Run `transitions.propagate_mass` as a compiled program."""
    return transitions.propagate_mass(mass)
