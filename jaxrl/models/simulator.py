"""A finite problem whose states and actions are indices, for tabular agents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.indexing import get_row
from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.keys import hash_key_to_bits
from jaxrl.core.states import States
from jaxrl.core.struct import Struct
from jaxrl.models.dense import Dense
from jaxrl.models.mdp import MDP
from jaxrl.models.saving import export_sparse_arrays
from jaxrl.models.storage import allocate_aligned
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_memory

_UINT32_MAX = 2**32 - 1
# Rows are padded to one length, which saves a lookup, if the table grows by at most this factor.
_MAX_PADDING_FACTOR = 2
_CACHE_LINE_ENTRIES = 5
# Prefetching helps only if a state has few entries and the table does not fit in the cache.
_MAX_PREFETCHED_ENTRIES = 40
_CACHE_ENTRIES = 2**16
# The columns of `OutcomeSampler.entries`.
_THRESHOLD_COLUMN = 0
_SUCCESSOR_COLUMN = 1
_REWARD_COLUMN = 2


class OutcomeSampler(Struct):
    """An inverse-CDF table that samples a row in time logarithmic in the row's length.

    Attributes:
        entries: For each outcome [E, 3]: the maximum 32-bit sample that selects it; twice its
            successor, plus 1 if it terminates; and the bits of its reward.
        offsets: The start of each row [R + 1], or None if all rows have `width` entries.
        width: The maximum length of a row.
    """

    entries: Array
    offsets: Array | None
    width: int

    @staticmethod
    def from_rows(
        lengths: np.ndarray,
        probabilities: np.ndarray,
        successors: np.ndarray,
        terminated: np.ndarray | bool,
        rewards: np.ndarray,
    ) -> "OutcomeSampler":
        """Build the table for rows of these `lengths` [R], from their concatenated outcomes [E]."""
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        width = int(lengths.max())
        if offsets[-1] >= 2**30:
            raise MemoryError(f"{offsets[-1]:,} transitions are over the limit of 2^30.")
        cumulative = np.concatenate([[0], np.cumsum(probabilities)])
        row_cdfs = cumulative[1:] - np.repeat(cumulative[offsets[:-1]], lengths)
        entries = allocate_aligned((len(probabilities), 3), np.uint32)
        entries[:, _THRESHOLD_COLUMN] = np.clip(np.round(row_cdfs * 2**32) - 1, 0, _UINT32_MAX)
        entries[offsets[1:][lengths > 0] - 1, _THRESHOLD_COLUMN] = _UINT32_MAX
        entries[:, _SUCCESSOR_COLUMN] = 2 * successors + terminated
        entries[:, _REWARD_COLUMN] = np.asarray(rewards, np.float32).view(np.uint32)
        if len(lengths) * width > _MAX_PADDING_FACTOR * len(entries):
            return OutcomeSampler(entries=entries, offsets=offsets.astype(np.int32), width=width)
        indices = np.minimum(offsets[:-1, None] + np.arange(width), offsets[1:, None] - 1)
        padded = allocate_aligned((indices.size, 3), np.uint32)
        entries.take(indices.ravel(), 0, padded, "clip")
        return OutcomeSampler(entries=padded, offsets=None, width=width)

    def sample_outcome(
        self, key: jax.Array, row: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the successor, the reward and the termination flag of one outcome of `row`."""
        if self.offsets is None:
            index = row * self.width
            last_index = (row + 1) * self.width - 1
        else:
            index = get_row(self.offsets, row)
            last_index = get_row(self.offsets, row + 1) - 1
        random_bits = prevent_fusion(hash_key_to_bits(key))
        # This is a 4-ary search: the memory latencies of a level's three probes overlap.
        for level in reversed(range(0, (self.width - 1).bit_length(), 2)):
            probes = [index + step - 1 for step in range(1 << level, self.width, 1 << level)[:3]]
            if self.offsets is not None or self.width > 4:
                probes = [jnp.minimum(probe, last_index) for probe in probes]
            exceeded = [
                (random_bits > get_row(self.entries, probe)[_THRESHOLD_COLUMN]).astype(jnp.int32)
                for probe in probes
            ]
            index += sum(exceeded) << level
        _, packed_successor, reward_bits = prevent_fusion(get_row(self.entries, index))
        reward = jax.lax.bitcast_convert_type(reward_bits, jnp.float32)
        return (packed_successor >> 1).astype(jnp.int32), reward, (packed_successor & 1) == 1


class IndexedEnv(Env):
    """An environment whose observations and actions are a model's state and action indices."""

    num_states: int
    num_actions: int

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.num_states)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.num_actions)


class Simulator(IndexedEnv):
    """An environment that samples a model's rows by table lookup. Actions must be legal."""

    moves: OutcomeSampler
    starts: OutcomeSampler

    def reset(self, key: jax.Array) -> jax.Array:
        state, _, _ = self.starts.sample_outcome(key, jnp.int32(0))
        return state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        row = state * self.num_actions + action
        successor, reward, terminated = self.moves.sample_outcome(key, row)
        reward = prevent_fusion(jnp.where(self._prefetch_rows(successor), 0, reward))
        return successor, reward, terminated

    def _prefetch_rows(self, state: jax.Array) -> jax.Array | bool:
        """Return False, computed from the state's rows to cache them for the next step."""
        entries = self.moves.entries
        entry_count = self.num_actions * self.moves.width
        is_padded = self.moves.offsets is None
        if not is_padded or entry_count > _MAX_PREFETCHED_ENTRIES or len(entries) < _CACHE_ENTRIES:
            return False
        words = [
            get_row(entries, state * entry_count + offset)[_SUCCESSOR_COLUMN]
            for offset in (*range(0, entry_count - 1, _CACHE_LINE_ENTRIES), entry_count - 1)
        ]
        return functools.reduce(jnp.bitwise_or, words) >= np.uint32(2**31)


class IndexedSampler(IndexedEnv):
    """A wrapper of a `FiniteEnv` with a custom `step`, such as one that adds noise to rewards."""

    inner: FiniteEnv
    states: States

    def reset(self, key: jax.Array) -> PyTree:
        return self.inner.reset(key)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        return self.inner.step(key, state, self.inner.action_space.element(action))

    def observe(self, state: PyTree) -> jax.Array:
        return jnp.maximum(self.states.find(self.inner.observe(state)), 0).astype(jnp.int32)


def has_custom_sampler(env: Env) -> bool:
    """Return whether `env` overrides the `step` that `FiniteEnv` derives from `outcomes`."""
    return isinstance(env, FiniteEnv) and type(env).step is not FiniteEnv.step


def create_indexed_env(env: Env, mdp: MDP, max_steps: int) -> IndexedEnv:
    """Return `env` with the indices of its model `mdp`, and episodes truncated at `max_steps`."""
    sizes: dict[str, Any] = {
        "num_states": mdp.num_states,
        "num_actions": mdp.num_actions,
        "max_steps": max_steps,
    }
    if isinstance(env, FiniteEnv) and has_custom_sampler(env):
        return IndexedSampler(inner=env, states=mdp.states, **sizes)
    start_states = np.flatnonzero(mdp.start)
    starts = OutcomeSampler.from_rows(
        lengths=np.array([len(start_states)]),
        probabilities=mdp.start[start_states],
        successors=start_states,
        terminated=False,
        rewards=np.zeros(len(start_states)),
    )
    return Simulator(moves=_build_transition_sampler(mdp), starts=starts, **sizes)


def pad_to_common_layout(envs: list[IndexedEnv]) -> list[IndexedEnv]:
    """Pad environments of one class, whose rows differ in length, so that one program runs all."""
    simulators = [env for env in envs if isinstance(env, Simulator)]
    if not simulators:
        return envs
    move_samplers = _pad_samplers([env.moves for env in simulators])
    start_samplers = _pad_samplers([env.starts for env in simulators])
    return [
        env.replace(moves=moves, starts=starts)
        for env, moves, starts in zip(envs, move_samplers, start_samplers, strict=True)
    ]


def _pad_samplers(samplers: list[OutcomeSampler]) -> list[OutcomeSampler]:
    """Give one layout to samplers that have the same number of rows."""
    layouts = {(len(each.entries), each.offsets is None, each.width) for each in samplers}
    if len(layouts) == 1:
        return samplers
    entry_count = max(len(sampler.entries) for sampler in samplers)
    width = max(sampler.width for sampler in samplers)

    def pad_sampler(sampler: OutcomeSampler) -> OutcomeSampler:
        entries = np.pad(sampler.entries, ((0, entry_count - len(sampler.entries)), (0, 0)))
        offsets = sampler.offsets
        if offsets is None:
            offsets = np.arange(0, len(sampler.entries) + 1, sampler.width, dtype=np.int32)
        return OutcomeSampler(entries=entries, offsets=offsets, width=width)

    return list(map(pad_sampler, samplers))


def _build_transition_sampler(mdp: MDP) -> OutcomeSampler:
    require_memory(6 * mdp.transitions.nbytes, f"Sampling a model of {mdp.num_states:,} states")
    if isinstance(mdp.transitions, Dense):
        is_possible = mdp.transitions.weights > 0
        lengths = is_possible.sum(-1).ravel()
        successors = np.flatnonzero(is_possible) % mdp.num_states
        probabilities = mdp.transitions.weights[is_possible]
        terminated = None
        rewards = mdp.outcome_rewards.weights[is_possible] if mdp.outcome_rewards else None
    else:
        csr = export_sparse_arrays(mdp)
        lengths = np.diff(csr["indptr"])
        successors = csr["indices"]
        probabilities = csr["data"]
        terminated = csr["terminated"]
        rewards = csr["outcome_rewards"]
    expected_rewards = mdp.rewards.ravel()
    rewards = np.repeat(expected_rewards, lengths) if rewards is None else rewards
    terminated = mdp.finished[successors] | (False if terminated is None else terminated)
    # Each empty row of a terminal state gets one outcome, which gives R(s) and terminates.
    terminal_rows = np.flatnonzero(np.repeat(mdp.terminal, mdp.num_actions))
    positions = np.cumsum(lengths)[terminal_rows]
    lengths[terminal_rows] = 1
    return OutcomeSampler.from_rows(
        lengths,
        np.insert(probabilities, positions, 1.0),
        np.insert(successors, positions, terminal_rows // mdp.num_actions),
        np.insert(terminated, positions, True),
        np.insert(rewards, positions, expected_rewards[terminal_rows]),
    )
