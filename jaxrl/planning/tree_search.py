"""Monte Carlo tree search over an environment's simulator.

Every simulation resamples every step, and a node is a state that a simulation reached, so random
outcomes are averaged and never maximised over. Nodes are stored in a hash table, keyed by state and
depth.

UCT (Kocsis and Szepesvári, 2006) can stop selecting an action permanently, because its mean remains
that of an early, poor subtree. So the exploration bonus here is polynomial, and a step backs up the
current value of the next node.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.batch import refresh_env, validate_step_result
from jaxrl.core.env import Env, FiniteEnv, require_env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.keys import (
    call_with_key,
    derive_instance_keys,
    derive_seed,
    hash_uint32,
    is_key,
    wrap_fused_key,
)
from jaxrl.core.policy import Policy
from jaxrl.core.spaces import Space
from jaxrl.core.trees import remove_weak_types
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import UNDISCOUNTED, resolve_discount
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree
from jaxrl.runtime.validation import require_count, require_positive, require_probability

_PROBE_COUNT = 4
_SLOTS_PER_NODE = 2
_MAX_SIMULATIONS = 2**20
_MAX_DEPTH = 2**10


class _NodeTable(NamedTuple):
    """The search tree, as an open-addressing hash table with C slots.

    Attributes:
        tags: A second hash [C] of each slot's node, or 0 if the slot is empty.
        statistics: The visit count and the estimated value [C, A, 2] of each action.
        return_range: The minimum and the maximum return so far [2].
    """

    tags: jax.Array
    statistics: jax.Array
    return_range: jax.Array


class _Lookup(NamedTuple):
    """A node's slot and tag, whether it is stored, and whether a probed slot is empty."""

    slot: jax.Array
    tag: jax.Array
    is_stored: jax.Array
    has_empty_slot: jax.Array


class _Simulation(NamedTuple):
    """One simulation of at most D steps.

    Attributes:
        depth: The number of steps taken.
        state: The environment's current state.
        is_done: Whether the episode has terminated or the depth limit is reached.
        is_in_tree: Whether every node so far was already stored.
        recorded_count: The number of leading steps whose statistics are updated.
        last_tag: The tag of the last of those steps' nodes.
        edges: slot * A + action, for each step [D].
        rewards: The reward of each step [D].
    """

    depth: jax.Array
    state: PyTree
    is_done: jax.Array | bool
    is_in_tree: ArrayLike
    recorded_count: jax.Array
    last_tag: jax.Array
    edges: jax.Array
    rewards: jax.Array


class TreeSearch(Policy):
    """A policy that runs a new search at every step. See `jaxrl.MCTS` for its fields."""

    env: Env
    simulations: int
    depth: int
    discount: float
    exploration: float

    is_sampled: ClassVar = True

    @property
    def reads_state(self) -> bool:
        """Whether `act` takes the simulator's state in place of an observation."""
        return not isinstance(self.env, MDP | FiniteEnv)

    def __call__(
        self, state: PyTree = None, /, *, key: jax.Array | None = None, time: int = 0, **fields: Any
    ) -> Any:
        """Search from one state and return the selected action.

        Args:
            state: For an `MDP` or `FiniteEnv`, a state's label or value. For any other
                environment, a state as `reset` returns it.
            key: The PRNG key of the search. The default is a fixed key.
            time: The number of steps already taken, which matters only with a horizon.
            **fields: The fields of the state by name, in place of `state`.

        Returns:
            The action's label, or its value if it has none.

        Raises:
            ValueError: `state` is not a state of the environment.
        """
        state = fields or state
        refresh_env(self.env)
        if isinstance(self.env, MDP):
            self.env.states.index(state)
        if self.reads_state:
            expected: object = jax.tree.structure(jax.eval_shape(self.env.reset, jax.random.key(0)))
            if expected != (actual := jax.tree.structure(state)):
                raise ValueError(
                    f"state has the structure {actual}, but tree search needs {expected}. "
                    "Pass a state as `reset` returns it, not an observation."
                )
        else:
            state = self.env.observation_space.parse(state, "state")  # type: ignore[attr-defined]
        key = jax.random.key(0) if key is None else key
        return self.action_space.label(np.asarray(_select_action(self, key, state, time)))

    def require_observations(self, space: Space) -> None:
        """Raise ValueError unless `space` is the observation space of the simulated environment."""
        if space != self.env.observation_space:
            raise ValueError(
                f"The search simulates observations in {self.env.observation_space!r}, but the "
                f"problem's are in {space!r}. Build the policy with jaxrl.MCTS(problem)."
            )

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        """Return the most visited action of one search, breaking ties by value. It is pure."""
        counts, values = self.search(key, self._convert_to_state(obs), time)
        action_index = jnp.argmax(jnp.where(counts == counts.max(), values, -jnp.inf))
        return jnp.asarray(self.action_space.element(action_index.astype(jnp.int32)))

    def search(
        self, key: jax.Array, state: PyTree, time: ArrayLike = 0
    ) -> tuple[jax.Array, jax.Array]:
        """Run one search. It is pure, so it works under `jit` and `vmap`.

        Args:
            key: The PRNG key of the search.
            state: The root state, as the environment's `reset` or `step` returns it.
            time: The number of steps already taken, which matters only with a horizon.

        Returns:
            The visit count [A] and the estimated value [A] of each action at the root, in float32.
            The value of an action that was never visited is -inf.
        """
        state = remove_weak_types(state, "state")
        seed = derive_seed(key)
        slot_count = max(1 << (_SLOTS_PER_NODE * self.simulations - 1).bit_length(), _PROBE_COUNT)
        statistics = jnp.zeros((slot_count, self.action_space.size, 2), jnp.float32)
        tags = jnp.zeros(slot_count, jnp.uint32)
        table = _NodeTable(tags, statistics, jnp.float32([np.inf, -np.inf]))
        max_depth: ArrayLike = self.depth
        if self.env.horizon is not None:
            max_depth = jnp.clip(self.env.horizon - time, 1, self.depth)

        def run_iteration(index: jax.Array, table: _NodeTable) -> _NodeTable:
            simulation_seed = seed + jnp.uint32(2 * index) * np.array([1, 0], np.uint32)
            simulation = self._run_simulation(table, simulation_seed, state, max_depth)
            return self._back_up_returns(table, simulation)

        table = jax.lax.fori_loop(0, self.simulations, run_iteration, table)
        counts, values = table.statistics[_find_node(table.tags, state, jnp.int32(0)).slot].T
        return counts, jnp.where(counts > 0, values, -jnp.inf)

    def _convert_to_state(self, obs: PyTree) -> PyTree:
        if isinstance(self.env, MDP):
            return self.env.states.find(jnp.asarray(obs, jnp.int32)).astype(jnp.int32)
        return obs if self.reads_state else self.env.observation_space.unpack(jnp.int32(obs))

    def _run_simulation(
        self, table: _NodeTable, seed: jax.Array, state: PyTree, max_depth: ArrayLike
    ) -> _Simulation:
        """Descend by upper confidence bounds, expand one node, and continue with random actions."""
        action_keys = derive_instance_keys(seed, 0, self.depth)
        step_keys = derive_instance_keys(seed, 1, self.depth)
        # Until two returns differ by more than rounding error, only the counts guide the search.
        span = table.return_range[1] - table.return_range[0]
        scale = jnp.where(span > 1e-5 * abs(table.return_range).max(), 1 / span, 0)

        def run_step(simulation: _Simulation) -> _Simulation:
            state = simulation.state
            depth = simulation.depth
            node = _find_node(table.tags, state, depth)
            counts, values = jnp.where(
                simulation.is_in_tree & node.is_stored, table.statistics[node.slot], 0
            ).T
            random_scores = jax.random.uniform(
                wrap_fused_key(action_keys[depth]), counts.shape, jnp.float32
            )
            mask = self.env.legal_actions(state)
            legal = True if mask is None else mask
            is_unvisited = legal & (counts == 0)
            bonus = self.exploration * jnp.sqrt(jnp.sqrt(counts.sum()) / counts)
            upper_bounds = scale * values + bonus
            scores = jnp.where(
                is_unvisited.any(),
                jnp.where(is_unvisited, random_scores, -1),
                jnp.where(legal, upper_bounds, -jnp.inf),
            )
            action_index = jnp.argmax(scores).astype(jnp.int32)
            action = self.action_space.element(action_index)
            result = call_with_key(lambda key: self.env.step(key, state, action), step_keys[depth])
            next_state, reward, terminated = validate_step_result(self.env, state, result)
            is_recorded = simulation.is_in_tree & (node.is_stored | node.has_empty_slot)
            is_current = jnp.arange(self.depth) == depth
            return _Simulation(
                depth=depth + 1,
                state=next_state,
                is_done=terminated | (depth + 1 >= max_depth),
                is_in_tree=simulation.is_in_tree & node.is_stored,
                recorded_count=simulation.recorded_count + is_recorded,
                last_tag=jnp.where(is_recorded, node.tag, simulation.last_tag),
                edges=jnp.where(
                    is_current, node.slot * len(counts) + action_index, simulation.edges
                ),
                rewards=jnp.where(is_current, reward, simulation.rewards),
            )

        zero = jnp.int32(0)
        zeros = jnp.zeros(self.depth, jnp.int32)
        simulation = _Simulation(
            depth=zero,
            state=state,
            is_done=False,
            is_in_tree=True,
            recorded_count=zero,
            last_tag=jnp.uint32(0),
            edges=zeros,
            rewards=jnp.float32(zeros),
        )
        return jax.lax.while_loop(lambda simulation: ~simulation.is_done, run_step, simulation)

    def _back_up_returns(self, table: _NodeTable, simulation: _Simulation) -> _NodeTable:
        discount = jnp.float32(self.discount)

        def back_up_step(
            carry: tuple[jax.Array, jax.Array], step: tuple[jax.Array, ...]
        ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            next_return, next_value = carry
            statistics, action, reward, is_recorded = step
            counts, values = statistics.T
            sampled_return = reward + discount * next_return
            target = reward + discount * next_value
            is_updated = (jnp.arange(len(counts)) == action) & is_recorded
            # The n-th sample has weight n, since later samples come from a more accurate tree.
            changes = jnp.where(is_updated, (target - values) * 2 / (counts + 2), 0)
            # A maximum would be biased towards high-variance actions, and a mean by exploration.
            weights = jnp.square(counts + is_updated)
            value = (weights * (values + changes)).sum() / weights.sum()
            increments = jnp.stack([is_recorded, changes.sum()])
            return (sampled_return, jnp.where(is_recorded, value, target)), increments

        slots, actions = jnp.divmod(simulation.edges, table.statistics.shape[1])
        statistics = table.statistics[slots]
        is_recorded = jnp.arange(self.depth) < simulation.recorded_count
        steps = (statistics, actions, simulation.rewards, is_recorded)
        zero = jnp.float32(0)
        (root_return, _), increments = jax.lax.scan(back_up_step, (zero, zero), steps, reverse=True)
        tags = table.tags.at[slots[simulation.recorded_count - 1]].set(simulation.last_tag)
        statistics = table.statistics.at[slots, actions].add(increments)
        min_return = jnp.minimum(table.return_range[0], root_return)
        max_return = jnp.maximum(table.return_range[1], root_return)
        return _NodeTable(tags, statistics, jnp.stack([min_return, max_return]))

    def __repr__(self) -> str:
        return f"Policy(tree search, {self.simulations:,} simulations, depth {self.depth:,})"


def MCTS(
    env: Env,
    *,
    simulations: int = 256,
    depth: int = 32,
    discount: float | None = None,
    exploration: float = 0.5,
) -> TreeSearch:
    """Build a policy that selects each action by Monte Carlo tree search in `env`.

    At a node with N visits, a simulation takes an unvisited legal action if there is one. Otherwise
    it maximises Q(a) + exploration * range * N^(1/4) / sqrt(n(a)), where n(a) is the action's visit
    count and range is the span of the returns so far. It is UCT (Kocsis and Szepesvári, 2006) with
    a polynomial bonus.

    Args:
        env: Any environment or `MDP` with finite actions.
        simulations: The number of simulations for each action taken, at most 2^20. Each adds one
            node to the tree, and continues from it with random actions.
        depth: The maximum number of steps in a simulation, at most 2^10. A horizon also limits it.
        discount: From 0 to 1. The default is `env.discount`, or 1 if that is None.
        exploration: The non-negative weight of the exploration bonus.

    Returns:
        A policy for `evaluate`, `rollout` and `animate`. `policy(state)` returns one action, and
        `policy.search(key, state)` the visit counts [A] and values [A] at the root.

    Raises:
        TypeError: `env` is not an environment.
        ValueError: The action space is not finite, or an argument is out of range.
    """
    require_env(env)
    if not isinstance(env.action_space, FiniteSpace):
        raise ValueError(f"Tree search needs finite actions, not {env.action_space!r}.")
    for name, value, maximum in (
        ("simulations", simulations, _MAX_SIMULATIONS),
        ("depth", depth, _MAX_DEPTH),
    ):
        require_count(value, name)
        if value > maximum:
            raise ValueError(f"{name} must be at most {maximum:,}, not {value:,}.")
    discount = resolve_discount(discount, env, UNDISCOUNTED)
    require_probability(discount, "discount")
    require_positive(exploration, "exploration", allow_zero=True)
    return TreeSearch(
        env=env,
        action_space=env.action_space,
        simulations=simulations,
        depth=min(depth, env.horizon or depth),
        discount=discount,
        exploration=exploration,
    )


@jax.jit
def _select_action(policy: TreeSearch, key: jax.Array, state: PyTree, time: ArrayLike) -> jax.Array:
    return policy.act(key, state, None, time)


def _find_node(tags: jax.Array, state: PyTree, depth: jax.Array) -> _Lookup:
    """Probe for the node of `state` at `depth`, or else for an empty slot."""
    words = jnp.concatenate([_convert_to_words(leaf) for leaf in jax.tree.leaves((state, depth))])
    salts = np.random.default_rng(0).integers(2**32, size=(2, len(words)), dtype=np.uint32)
    first_slot, tag = hash_uint32(hash_uint32(words ^ salts).sum(1, dtype=jnp.uint32))
    tag = jnp.maximum(tag, 1)
    slots = ((first_slot + np.arange(_PROBE_COUNT, dtype=np.uint32)) % len(tags)).astype(jnp.int32)
    is_match = tags[slots] == tag
    is_empty = tags[slots] == 0
    return _Lookup(slots[jnp.argmax(2 * is_match + is_empty)], tag, is_match.any(), is_empty.any())


def _convert_to_words(leaf: jax.Array) -> jax.Array:
    """Flatten an array or a PRNG key into uint32 words."""
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        leaf = jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32)
    return leaf.astype(jnp.uint32).ravel()
