"""Policies: pytrees that map observations to actions."""

import contextlib
import json
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env, draw_index
from jaxrl.core.finite_spaces import FiniteSpace, deserialize_space, get_fields
from jaxrl.core.introspection.user_code import is_builtin_class
from jaxrl.core.spaces import Box, Space
from jaxrl.core.states import States
from jaxrl.core.struct import Struct, static
from jaxrl.formats.archive import Arrays, Header, write_archive
from jaxrl.formats.files import PathLike
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

SUM_TOLERANCE = 1e-5


class Policy(Struct):
    """The base class of all policies, whether solved, learned or user-defined.

    Attributes:
        action_space: The space of `act`'s results.
        batch_shape: The leading axes of every array, if this is a batch of policies: one for each
            swept name, and then the seeds. Index the policy to select from them.
    """

    action_space: Any = static()
    batch_shape: tuple[int, ...] = static(())

    saved_kind: ClassVar[str] = "policy_arrays"
    # Whether it has no equivalent table, so that `evaluate` must sample.
    is_sampled: ClassVar[bool] = False

    @property
    def reads_state(self) -> bool:
        """Whether `act` takes the environment's state instead of the observation."""
        return False

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        """Choose one action for one observation. It must be pure and traceable.

        Args:
            key: A random key.
            obs: An element of the observation space.
            legal: The mask [A] of legal actions, or None if all are legal.
            time: The number of steps taken in the episode.

        Returns:
            An element of `action_space`.
        """
        raise NotImplementedError

    def choices(self, obs: Array, legal: Array) -> np.ndarray:
        """Return action numbers [S] or probabilities [S, A] for exact scoring at `obs` [S, ...]."""
        raise TypeError(f"{type(self).__name__} has no table to score exactly: give episodes.")

    def environment(self, env: Env) -> Env:
        """Return the view of `env` in which the policy acts."""
        return env

    def require_observations(self, space: Space) -> None:
        """Raise a `ValueError` if the policy cannot read observations from `space`."""

    def to_saved(self) -> tuple[Header, Arrays]:
        """Return the header and arrays that `jaxrl.load` reads; by default each array by path."""
        header: Header = {"class_name": type(self).__name__, "batch_shape": self.batch_shape}
        header["actions"] = None
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # a space with no JSON
            header["actions"] = json.loads(json.dumps(self.action_space.to_json()))
        arrays = {}
        for name, leaf in get_named_arrays(self).items():
            array = np.asarray(leaf)
            # An .npy file has no type for bfloat16 and other extension types.
            arrays[f"arrays/{name}"] = array.astype("float32") if array.dtype.kind == "V" else array
        return header, arrays

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file that `jaxrl.load` reads.

        Args:
            path: The file to write.

        Raises:
            ValueError: If a built-in policy consists of code, as a function policy does.
        """
        if is_builtin_class(type(self)) and not _defines_file_format(self):
            raise ValueError(f"A {type(self).__name__} cannot be saved, as files hold no code.")
        write_archive(path, *serialize_policy(self))

    def single(self) -> Self:
        """Return this policy without batch axes.

        Raises:
            ValueError: If it is a batch of several policies.
        """
        if set(self.batch_shape) - {1}:
            index = ", ".join("0" * len(self.batch_shape))
            raise ValueError(
                f"This is a batch of {list(self.batch_shape)} policies. "
                f"Select one, as in `policy[{index}]`."
            )
        return self[(0,) * len(self.batch_shape)] if self.batch_shape else self

    def __getitem__(self, index: Any) -> Self:
        if not self.batch_shape:
            raise TypeError("This is a single policy: call it on a state, and do not index it.")
        shape = np.empty(self.batch_shape, bool)[index].shape
        index = index if isinstance(index, tuple) else (index,)
        if any(part is ... for part in index):  # it must span only the batch axes
            return self._select_batch(np.indices(self.batch_shape)[(slice(None), *index)], shape)
        return self._select_batch(index, shape)

    def _select_batch(self, index: Any, shape: tuple[int, ...]) -> Self:
        selected: Self = jax.tree.map(lambda leaf: leaf[tuple(index)], self)
        return selected.replace(batch_shape=shape)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("A single policy has no length.")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return True


def serialize_policy(policy: Policy) -> tuple[str, Header, Arrays]:
    """Return a policy's kind, header and arrays.

    If its format cannot hold a user's space or labels, warn and keep only the arrays. An error
    would lose the training run that contains the policy.
    """
    if _defines_file_format(policy):
        try:
            header, arrays = policy.to_saved()
            json.dumps(header)
            return policy.saved_kind, header, arrays
        except (TypeError, ValueError) as error:
            warnings.warn(
                f"Only the arrays of this {type(policy).__name__} are saved ({error}). "
                "After loading, call `policy.restore(template)` to obtain a policy that can act.",
                stacklevel=3,
            )
    return Policy.saved_kind, *Policy.to_saved(policy)


def _defines_file_format(policy: Policy) -> bool:
    """An inherited format would load as the base class, without the subclass's methods."""
    return "saved_kind" in vars(type(policy))


def get_named_arrays(policy: Policy) -> dict[str, Any]:
    """Return the policy's leaves in order, by paths such as `params/0/kernel`."""
    pairs = jax.tree.leaves_with_path(policy)
    arrays_by_path = {
        jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in pairs
    }
    is_ambiguous = len(arrays_by_path) < len(pairs)
    return {jax.tree_util.keystr(path): x for path, x in pairs} if is_ambiguous else arrays_by_path


class RandomPolicy(Policy):
    """The uniform distribution over the legal actions."""

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        if legal is None:
            return self.action_space.sample(key)
        return self.action_space.element(draw_index(key, legal))


class FunctionPolicy(Policy):
    """A traceable function from a state to an action, or to probabilities [A]."""

    function: Callable[[PyTree], PyTree] = static()
    observation_space: Space = static()

    def choose(self, obs: PyTree) -> jax.Array:
        """Return the function's action, as an element of the space, or its probabilities [A].

        A continuous action is clipped to its bounds, as a learned one is.
        """
        choice = self.function(self.observation_space.unpack(obs))
        if is_distribution(choice, self.action_space):
            return jnp.asarray(choice)
        space = self.action_space
        action = self.action_space.pack(choice)
        if not isinstance(space, Box):
            return jnp.asarray(action)
        if action.shape != space.shape and not action.size == space.low.size == 1:
            raise ValueError(
                f"The policy gives an action of shape {list(action.shape)}, "
                f"not {list(space.shape)}."
            )
        return jnp.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        choice = self.choose(obs)
        if is_distribution(choice, self.action_space):
            return self.action_space.element(draw_index(key, choice))
        return choice


class TablePolicy(Policy):
    """An action, or a distribution over actions, for each state and optionally each time.

    Attributes:
        table: Action numbers [S] or probabilities [S, A]; with `timed`, [T, S] or [T, S, A].
        states: The numbering of the states.
    """

    table: Array
    states: States
    timed: bool = False

    saved_kind: ClassVar[str] = "policy"

    @property
    def stochastic(self) -> bool:
        """Whether `table` holds probabilities."""
        return bool(jnp.issubdtype(self.table.dtype, jnp.floating))

    def __call__(
        self, state: Any = None, /, *, time: int = 0, key: jax.Array | None = None, **fields: Any
    ) -> Any:
        """Return the label of the action for a state.

        Args:
            state: A label, a tuple or a dict.
            time: The step in the episode, for a finite-horizon policy.
            key: A random key with which to sample. By default the most probable action is chosen.
            **fields: Instead of `state`, its fields by name.

        Returns:
            The label, or None if the policy is from a log that has no action in the state.

        Raises:
            ValueError: If the state is unknown, or `time` is out of range.
        """
        self = self.single()
        if self.timed and not 0 <= time < len(self.table):
            raise ValueError(f"time must be from 0 to {len(self.table) - 1}, not {time}.")
        if not self.timed and fields and "time" in get_fields(self.states.space):
            fields["time"] = time
        index = self.states.index(state, **fields)
        if self.states.acting is not None and not self.states.acting[index]:
            return None
        choice = (self.table[time] if self.timed else self.table)[index]
        if self.stochastic:
            choice = np.argmax(choice) if key is None else draw_index(key, choice)
        return self.action_space.label(self.action_space.element(np.asarray(choice)))

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        """Look up the action. In a state that the table lacks, fall back to a legal action."""
        table = jnp.asarray(self.table)
        index = self.states.find(jnp.asarray(obs))
        choice = table[jnp.minimum(time, len(table) - 1), index] if self.timed else table[index]
        choice = draw_index(key, choice) if self.stochastic else choice
        if self.states.acting is None:  # then the table lacks only unreachable states
            fallback = 0 if legal is None else jnp.argmax(legal)
        else:
            legal = jnp.ones(self.action_space.size, bool) if legal is None else legal
            is_usable = jnp.asarray(self.states.acting)[index] & (choice >= 0) & legal[choice]
            index = jnp.where(is_usable, index, -1)
            fallback = draw_index(jax.random.fold_in(key, 1), legal)
        choice = jnp.where(index >= 0, choice, fallback)
        return self.action_space.element(choice.astype(jnp.int32))

    def require_observations(self, space: Space) -> None:
        """States are matched by value, so ranges may differ, but names and labels may not."""

        def list_labels(space: Any) -> Any:
            if hasattr(space, "fields"):
                return [(name, list_labels(field)) for name, field in space.fields.items()]
            return getattr(space, "labels", 0)

        if list_labels(self.states.space) != list_labels(space):
            raise ValueError(
                f"The policy's states are {self.states.space!r}, the problem's {space!r}."
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        table = (
            self.table if self.stochastic else get_action_numerals(self.action_space)[self.table]
        )
        return np.asarray(table, dtype).copy()

    def to_saved(self) -> tuple[Header, Arrays]:
        header, arrays = self.states.to_saved()
        header |= {"timed": self.timed, "batch_shape": self.batch_shape}
        return header | {"actions": self.action_space.to_json()}, arrays | {"policy": self.table}

    @staticmethod
    def from_saved(header: Header, arrays: Arrays) -> "TablePolicy":
        """Read the policy of a saved policy or solution."""
        return TablePolicy(
            table=arrays["policy"],
            states=States.from_saved(header, arrays),
            action_space=deserialize_space(header["actions"]),
            timed=header["timed"],
            batch_shape=tuple(header.get("batch_shape", ())),
        )

    def __repr__(self) -> str:
        kind = "stochastic" if self.stochastic else "deterministic"
        first = self[(0,) * len(self.batch_shape)] if self.batch_shape else self
        sizes = f"{len(first.states):,} states, {self.action_space.size} actions"
        steps = f", {len(first.table):,} steps" if self.timed else ""
        batch = f", batch_shape={self.batch_shape}" if self.batch_shape else ""
        return f"Policy({kind}, {sizes}{steps}{batch})"


def get_action_numerals(actions: FiniteSpace) -> np.ndarray:
    """Return each action's value [A] in users' arrays: its label if numeric, else its index."""
    fields = list(get_fields(actions).values())
    if len(fields) > 1:
        return np.arange(actions.size)
    labels = fields[0].labels
    if labels and all(isinstance(label, numbers.Real) for label in labels):
        return np.array(labels)
    return fields[0].element(np.arange(actions.size))


def is_distribution(choice: PyTree, actions: Space) -> bool:
    """Whether a policy's `choice` is probabilities [A] rather than an action."""
    if choice is None:
        raise ValueError("The policy returned None. Is a `return` missing?")
    if not isinstance(actions, FiniteSpace) or isinstance(choice, Mapping | tuple | str):
        return False
    if isinstance(choice, numbers.Number):
        return False
    choice = choice if hasattr(choice, "dtype") else jnp.asarray(choice)
    return bool(choice.shape == (actions.size,) and jnp.issubdtype(choice.dtype, jnp.floating))
