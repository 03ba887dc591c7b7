"""Partially observable Markov decision processes."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env, draw_index
from jaxrl.core.finite_spaces import Discrete, FiniteSpace
from jaxrl.core.policy import SUM_TOLERANCE
from jaxrl.core.states import States
from jaxrl.core.struct import static
from jaxrl.formats.archive import Arrays, Header, write_archive
from jaxrl.formats.files import PathLike
from jaxrl.formats.pomdp_reader import SUFFIXES, CassandraModel
from jaxrl.formats.pomdp_writer import write_pomdp
from jaxrl.models import inputs, labelled_inputs
from jaxrl.models.beliefs import Beliefs, compute_joint_probabilities
from jaxrl.models.build import AxisLabels
from jaxrl.models.cassandra import (
    build_mdp_from_cassandra,
    convert_to_cassandra,
    format_element_names,
)
from jaxrl.models.inputs import LabelsLike, TableLike
from jaxrl.models.mdp import MDP, format_settings
from jaxrl.models.storage import Storage
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_known, require_memory

_START_LABEL = "(start)"
_SETTINGS = ("discount", "horizon", "max_steps")


class Hidden(NamedTuple):
    """The index of the true `state`, and the index of the last observation, `seen`."""

    state: jax.Array
    seen: jax.Array


class POMDP(Env):
    """An MDP whose state is hidden. Before the first step it emits an extra observation, index O.

    Attributes:
        mdp: The hidden model, with rewards averaged over the observations.
        emissions: The probabilities [A, S, O] of each observation, by action and next state.
        observations: The observations' numbering and labels.
        bonuses: If rewards depend on the observation, their offsets [K, O] from that average.
        bonus_rows: For each transition of `mdp`, its row index in `bonuses`.
    """

    mdp: MDP
    emissions: Array
    observations: Discrete = static()
    bonuses: Array | None = None
    bonus_rows: Storage | None = None

    def __post_init__(self) -> None:
        vars(self)["mdp"] = self.mdp.replace(**_get_settings(self), average=False)

    @classmethod
    def from_mdp(
        cls, mdp: MDP, emissions: TableLike, *, observations: LabelsLike = None
    ) -> "POMDP":
        """Build a POMDP from a hidden model and observation probabilities.

        Args:
            mdp: A stored model with no termination and no illegal actions.
            emissions: Probabilities [A, S, O] by action and next state, or [S, O] for all actions.
            observations: The O labels. By default they come from pandas inputs, or are indices.

        Returns:
            The validated model, with the objective of `mdp`.

        Raises:
            TypeError: If `mdp` is not a stored `MDP`.
            ValueError: If `mdp` terminates or has illegal actions, or if an argument is invalid.
        """
        if not isinstance(mdp, MDP) or mdp.is_matrix_free:
            raise TypeError("from_mdp needs an MDP. For a FiniteEnv, see jaxrl.tabulate.")
        if mdp.endings or mdp.terminal.any() or not mdp.legal.all():
            raise ValueError(
                "A POMDP has no endings and no illegal actions, as both would reveal the state. "
                "Use an absorbing state with reward 0, or a cost."
            )
        if labelled_inputs.has_labels(emissions):
            emissions, states, observations = labelled_inputs.align_emissions(
                emissions, AxisLabels(mdp.states, mdp.actions), observations
            )
            mdp = dataclasses.replace(mdp, states=states)
        table = _read_emissions(emissions, AxisLabels(mdp.states, mdp.actions))
        space = Discrete(table.shape[-1] if observations is None else observations)
        if space.size != table.shape[-1] or space.start:
            raise ValueError(
                f"There are {table.shape[-1]} observations, but the labels are {space!r}."
            )
        return POMDP(mdp=mdp, emissions=table, observations=space, **_get_settings(mdp))

    @classmethod
    def from_dense(
        cls,
        transitions: TableLike,
        emissions: TableLike,
        rewards: TableLike,
        *,
        observations: LabelsLike = None,
        **options: Any,
    ) -> "POMDP":
        """Build a POMDP from arrays, by `MDP.from_dense` and then `from_mdp`.

        Args:
            transitions: Probabilities [S, A, S] or [A, S, S].
            emissions: Probabilities [A, S, O] by action and next state, or [S, O] for all actions.
            rewards: [S], [S, A], or shaped as the transitions.
            observations: The O labels.
            **options: As for `MDP.from_dense`.

        Returns:
            The validated model.

        Raises:
            ValueError: If a shape, label, probability, reward or option is invalid.
        """
        mdp = MDP.from_dense(transitions, rewards, **options)
        return cls.from_mdp(mdp, emissions, observations=observations)

    @staticmethod
    def from_contents(contents: CassandraModel) -> "POMDP":
        """Build the model of a parsed `.pomdp` file."""
        matrix = contents.transitions
        emissions = contents.emissions
        rewards = contents.rewards
        assert emissions is not None
        mean_rewards = rewards[:, 0]
        depends_on_observation = np.ptp(rewards, axis=1) > 0
        if depends_on_observation.any():
            rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
            probabilities = emissions[rows % len(emissions), matrix.indices]
            expected_rewards = (probabilities * rewards).sum(1)
            mean_rewards = np.where(depends_on_observation, expected_rewards, mean_rewards)
        mdp = build_mdp_from_cassandra(MDP, contents, mean_rewards)
        model = POMDP.from_mdp(mdp, emissions, observations=contents.names["observations"])
        if not depends_on_observation.any():
            return model
        bonuses, indices = np.unique(rewards - mean_rewards[:, None], axis=0, return_inverse=True)
        index_matrix = type(matrix)((indices.ravel(), matrix.indices, matrix.indptr), matrix.shape)
        lookup = inputs.SparseInput(index_matrix, "rewards").get_entries
        bonus_rows = mdp.transitions.map_entries(lookup)
        return dataclasses.replace(model, bonuses=bonuses, bonus_rows=bonus_rows)

    def to_contents(self) -> CassandraModel:
        """Return the contents of the model's `.pomdp` file: the inverse of `from_contents`."""
        contents = convert_to_cassandra(self.mdp)
        names = format_element_names(self.observations, np.arange(self.num_observations))
        rewards = contents.rewards
        if self.bonuses is not None:
            require_memory(16 * len(rewards) * self.num_observations, "Listing the rewards")
            index_model = dataclasses.replace(self.mdp, outcome_rewards=self.bonus_rows)
            indices = convert_to_cassandra(index_model).rewards[:, 0].astype(int)
            rewards = rewards + self.bonuses[indices]
        return contents._replace(
            names=contents.names | {"observations": names},
            discount=self.discount,
            settings={"horizon": self.horizon, "max_steps": self.max_steps},
            emissions=self.emissions,
            rewards=rewards,
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy that shares the transitions and the observation probabilities.

        Args:
            **changes: New `rewards`, `start`, `discount`, `horizon` or `max_steps`.

        Returns:
            The validated copy.

        Raises:
            ValueError: If a name is not one of those, or if a value is invalid.
        """
        for name in changes:
            require_known(name, ("rewards", "start", *_SETTINGS), "replaceable part")
        mdp_changes = {name: changes.pop(name) for name in ("rewards", "start") if name in changes}
        if mdp_changes:
            changes["mdp"] = self.mdp.replace(**mdp_changes)
        if "rewards" in mdp_changes:
            changes |= {"bonuses": None, "bonus_rows": None}
        return dataclasses.replace(self, **changes)

    def save(self, path: PathLike) -> None:
        """Write the model to a file that `jaxrl.load` reads.

        Args:
            path: A name that ends in `.pomdp` selects Cassandra's format. The default is `.npz`.
        """
        contents = self.to_contents()
        if Path(path).suffix.lower() in SUFFIXES:
            write_pomdp(contents, path)
            return
        header = {name: np.array(value).item() for name, value in _get_settings(self).items()}
        arrays = {
            "data": contents.transitions.data,
            "indices": contents.transitions.indices,
            "indptr": contents.transitions.indptr,
            "start": contents.start,
            "emissions": contents.emissions,
            "rewards": contents.rewards,
        }
        write_archive(path, "pomdp", header | {"names": contents.names}, arrays)

    @staticmethod
    def from_saved(header: Header, arrays: Arrays) -> "POMDP":
        """Rebuild the model that `save` wrote as `.npz`."""
        import scipy.sparse

        matrix = scipy.sparse.csr_array(
            (arrays["data"], arrays["indices"], arrays["indptr"]),
            shape=(len(arrays["indptr"]) - 1, len(arrays["start"])),
        )
        matrix.check_format()
        contents = CassandraModel(
            names=header["names"],
            discount=None,
            start=arrays["start"],
            transitions=matrix,
            emissions=arrays["emissions"],
            rewards=arrays["rewards"],
            settings={},
        )
        return POMDP.from_contents(contents).replace(**{name: header[name] for name in _SETTINGS})

    @property
    def states(self) -> States:
        return self.mdp.states

    @property
    def start(self) -> Array:
        """The belief [S] at the start."""
        return self.mdp.start

    @property
    def rewards(self) -> Array:
        """The expected rewards [S, A]."""
        return self.mdp.rewards

    @property
    def num_states(self) -> int:
        return self.mdp.num_states

    @property
    def num_actions(self) -> int:
        return self.mdp.num_actions

    @property
    def num_observations(self) -> int:
        return self.observations.size

    @property
    def observation_space(self) -> Discrete:
        labels = self.observations.labels
        if not labels:
            return Discrete(self.num_observations + 1)
        return Discrete([*labels, _START_LABEL + "'" * (_START_LABEL in labels)])

    @property
    def action_space(self) -> FiniteSpace:
        return self.mdp.actions

    def reset(self, key: jax.Array) -> Hidden:
        return Hidden(self.mdp.reset(key), jnp.int32(self.num_observations))

    def step(
        self, key: jax.Array, state: Hidden, action: PyTree
    ) -> tuple[Hidden, jax.Array, jax.Array]:
        transition_key, observation_key = jax.random.split(key)
        action_index = self.action_space.number(self.action_space.pack(action))
        successor, reward, _ = self.mdp.step(transition_key, state.state, action)
        probabilities = jnp.asarray(self.emissions, jnp.float32)[action_index, successor]
        observation = draw_index(observation_key, probabilities)
        if self.bonus_rows is not None:
            successors, rows = self.bonus_rows.get_row(state.state, action_index)
            row = jnp.where(successors == successor, rows, 0).max().astype(jnp.int32)
            reward += jnp.asarray(self.bonuses, jnp.float32)[row, observation]
        return Hidden(successor, observation), reward, jnp.asarray(False)

    def observe(self, state: Hidden) -> jax.Array:
        return jnp.asarray(state.seen)

    def update_belief(self, belief: Array, action: PyTree, observation: PyTree) -> jax.Array:
        """Apply Bayes' rule: b'(s') is proportional to O(o | a, s') * sum_s b(s) * T(s' | s, a).

        The function is pure, so it runs under `jit` and `vmap`.

        Args:
            belief: Probabilities [..., S].
            action: Actions [...], or their labels.
            observation: Observations [...], or their labels.

        Returns:
            The next beliefs [..., S]. Under `jit` and `vmap`, an impossible observation gives NaN.

        Raises:
            ValueError: If a concrete argument is invalid, or if an observation is impossible.
        """
        belief = jnp.asarray(belief) * 1.0
        if belief.shape[-1:] != (self.num_states,):
            raise ValueError(
                f"A belief must have {self.num_states} entries, not {list(belief.shape)}."
            )
        if not isinstance(belief, jax.core.Tracer) and not (belief >= 0).all():
            raise ValueError(f"A belief must be probabilities, but its minimum is {belief.min()}.")
        action_indices = _convert_to_indices(self.action_space, action)
        observation_indices = _convert_to_indices(self.observations, observation)
        joint = compute_joint_probabilities(self, belief, action_indices, observation_indices)
        likelihoods = joint.sum(-1, keepdims=True)
        if not isinstance(likelihoods, jax.core.Tracer) and not (likelihoods > 0).all():
            index = tuple(np.argwhere(~(likelihoods[..., 0] > 0))[0].tolist())
            impossible = np.broadcast_to(observation_indices, likelihoods.shape[:-1])[index]
            raise ValueError(
                f"The observation {self.observations.describe(impossible)} is impossible after "
                f"that action and belief{f', at index {list(index)}' if index else ''}."
            )
        return joint / likelihoods

    def beliefs(self) -> Beliefs:
        """Return the same problem as an environment whose observation is the belief [S]."""
        return Beliefs(pomdp=self, **_get_settings(self))

    def __repr__(self) -> str:
        return (
            f"POMDP({self.num_states:,} states, {self.num_actions:,} actions, "
            f"{self.num_observations:,} observations{format_settings(self, _SETTINGS)})"
        )


def _get_settings(model: Env) -> dict[str, Any]:
    return {name: getattr(model, name) for name in _SETTINGS}


def _read_emissions(emissions: TableLike, labels: AxisLabels) -> np.ndarray:
    """Return the validated, normalised observation probabilities [A, S, O]."""
    table = inputs.convert_to_real_array(emissions, "observation probabilities").astype(np.float64)
    num_states, num_actions = labels.shape
    if table.shape[:-1] not in ((num_actions, num_states), (num_states,)):
        raise ValueError(
            f"The observation probabilities must have shape [{num_actions}, {num_states}, O] "
            f"(action, next state, observation) or [{num_states}, O], not {list(table.shape)}."
        )
    table = np.broadcast_to(table, (num_actions, num_states, table.shape[-1]))
    sums = table.sum(-1)
    errors = abs(sums - 1)
    if (is_invalid := ~(table >= 0).all(-1) | (errors > SUM_TOLERANCE)).any():
        action, state = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"After action {labels.describe_action(action)}, in state "
            f"{labels.states.describe(state)}: the observation probabilities must be at least 0 "
            f"and sum to 1, but sum to {sums[action, state]:.8g}."
        )
    return table / np.where(errors > 1e-15, sums, 1)[..., None]


def _convert_to_indices(space: FiniteSpace, value: PyTree) -> Array:
    """Return the indices in `space` of elements or of their labels."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = np.array(list(map(space.parse, value)))
    is_array = isinstance(value, jax.Array) or np.ndim(value)
    element = space.pack(value if is_array else space.parse(value))
    if not (isinstance(element, jax.core.Tracer) or space.contains(element).all()):
        raise ValueError(f"{value} is outside {space!r}.")
    return space.number(element)
