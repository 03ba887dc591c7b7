"""Validation of users' arrays, and their conversion to one shape and convention."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.finite_spaces import convert_to_finite_space
from jaxrl.core.labels import align_labels, is_pandas
from jaxrl.core.policy import SUM_TOLERANCE
from jaxrl.core.states import States
from jaxrl.models.build import AxisLabels, SparseRows
from jaxrl.models.rewards import Rewards
from jaxrl.runtime.validation import require_known, require_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray

MAX_ROWS = 2**31 - 1

# An unvalidated argument: nested lists, or a NumPy, JAX, pandas or SciPy object.
type TableLike = Any
# An unvalidated description of an axis: a count, a sequence of labels, a space, or None.
type LabelsLike = Any


def is_sparse(value: TableLike) -> bool:
    """Return whether `value` is a SciPy sparse matrix or a sequence of them."""
    is_object_array = getattr(value, "dtype", None) == np.dtype(object)
    is_sequence = isinstance(value, list | tuple) or is_object_array
    return hasattr(next(iter(value), None) if is_sequence else value, "tocsr")


def convert_to_real_array(value: TableLike, name: str) -> np.ndarray:
    """Return `value` as a real array, without a copy if it is one. Errors call it `name`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"The {name} are ragged: their rows differ in length.") from None
    _require_real_dtype(array.dtype, name)
    return array


def _require_real_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"The {name} must be real numbers, not {dtype}.")


def resolve_dense_axes(shape: tuple[int, ...], axes: str | None) -> str:
    """Return "sas" if transitions of this `shape` are [S, A, S], or "ass" if [A, S, S].

    Raises:
        ValueError: If `shape` contradicts `axes`, or is ambiguous and `axes` is None.
    """
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"Transitions must have shape [S, A, S] or [A, S, S], not {list(shape)}.")
    if axes is not None:
        require_known(axes, ("sas", "ass"), "axes")
    matches = [name for name, size in zip(("sas", "ass"), shape, strict=False) if size == shape[2]]
    if not matches or axes not in (None, *matches):
        expected = {"sas": "[S, A, S]", "ass": "[A, S, S]", None: "[S, A, S] or [A, S, S]"}[axes]
        raise ValueError(f"Transitions must have shape {expected}, not {list(shape)}.")
    if axes is None and len(matches) == 2 and shape[2] > 1:
        raise ValueError(
            f"The axes of transitions with shape {list(shape)} are ambiguous. Set axes to 'sas' "
            "for [state, action, successor] or 'ass' for [action, state, successor]."
        )
    return axes or matches[0]


class SparseInput:
    """One SciPy matrix [S*A, S], or A matrices [S, S], read a block of states at a time."""

    def __init__(self, matrices: TableLike, name: str) -> None:
        is_single = hasattr(matrices, "tocsr")
        if not is_sparse(matrices) or not (
            is_single or all(hasattr(matrix, "tocsr") for matrix in matrices)
        ):
            raise ValueError(
                f"The {name} must be a SciPy sparse matrix [S*A, S] or a list of A matrices "
                "[S, S]. For plain arrays use MDP.from_dense."
            )
        matrices = [matrices] if is_single else list(matrices)
        shapes = [list(matrix.shape) for matrix in matrices]
        row_count = shapes[0][0]
        num_states = shapes[0][-1]
        expected_shape = [row_count if is_single else num_states, num_states]
        is_consistent = all(shape == expected_shape for shape in shapes)
        if not row_count * num_states or row_count % num_states or not is_consistent:
            raise ValueError(
                f"The {name} must be one matrix [S*A, S] or A matrices [S, S], "
                f"not {shapes[0] if is_single else shapes}."
            )
        self.actions_per_matrix = row_count // num_states
        self.shape = (num_states, self.actions_per_matrix * len(matrices))
        require_size(*self.shape)
        self.matrices = [_convert_to_csr(matrix, name) for matrix in matrices]

    def count_entries(self) -> np.ndarray:
        """Return the number of entries in each row [S, A]."""
        return np.hstack(
            [np.diff(matrix.indptr).reshape(self.shape[0], -1) for matrix in self.matrices]
        )

    def read_rows(self, block: slice) -> SparseRows:
        """Return the rows of a slice of states."""
        rows = slice(
            block.start * self.actions_per_matrix, block.stop * self.actions_per_matrix + 1
        )
        chunks = []
        for matrix in self.matrices:
            offsets = matrix.indptr[rows]
            entries = slice(offsets[0], offsets[-1])
            chunks.append((np.diff(offsets), matrix.indices[entries], matrix.data[entries]))
        if len(chunks) == 1:
            return SparseRows(*chunks[0])
        lengths, successors, values = map(np.concatenate, zip(*chunks, strict=True))
        states = np.tile(np.arange(block.stop - block.start, dtype=np.int32), len(chunks))
        order = np.argsort(np.repeat(states, lengths), kind="stable")
        lengths = lengths.reshape(len(chunks), -1).T.ravel()
        return SparseRows(lengths, successors[order], values[order])

    def get_entries(self, *indices: np.ndarray) -> np.ndarray:
        """Return the entries at (states, actions, successors), which broadcast."""
        states, actions, successors = np.broadcast_arrays(*indices)
        values = np.zeros(states.shape)
        stride = self.actions_per_matrix
        for index, matrix in enumerate(self.matrices):
            if (is_in_matrix := actions // stride == index).any():
                rows = states[is_in_matrix] * stride + actions[is_in_matrix] % stride
                values[is_in_matrix] = matrix[rows, successors[is_in_matrix]]
        return values


def _convert_to_csr(matrix: "sparray", name: str) -> "csr_array":
    import scipy.sparse

    _require_real_dtype(matrix.dtype, name)
    # SciPy converts without checking indices, and crashes on invalid ones.
    if matrix.format == "csc" and not np.all(
        (matrix.indices >= 0) & (matrix.indices < matrix.shape[0])
    ):
        raise ValueError(f"The {name} have a row index outside 0 to {matrix.shape[0] - 1}.")
    matrix = scipy.sparse.csr_array(matrix)
    if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
        raise ValueError(f"The {name} are not valid CSR: indptr decreases.")
    return matrix


def require_size(num_states: int, num_actions: int) -> None:
    """Raise an error if a model's [S, A] arrays alone exceed the free memory or `MAX_ROWS`."""
    purpose = f"A model of {num_states:,} states and {num_actions:,} actions"
    require_memory(32 * num_states * num_actions, purpose)
    if num_states * num_actions > MAX_ROWS:
        raise ValueError(f"{purpose} is over the limit of {MAX_ROWS:,} state-action pairs.")


def create_axis_labels(
    shape: tuple[int, int], states: LabelsLike, actions: LabelsLike
) -> AxisLabels:
    """Return the axes of a model of `shape` (S, A). An axis without labels is numbered."""
    num_states, num_actions = shape
    if not isinstance(states, States):
        states = States(space=convert_to_finite_space(num_states if states is None else states))
    action_space = convert_to_finite_space(num_actions if actions is None else actions)
    labels = AxisLabels(states, action_space)
    for axis, label_count, size in zip(("states", "actions"), labels.shape, shape, strict=True):
        if label_count != size:
            raise ValueError(f"There are {size:,} {axis}, but {label_count:,} labels for them.")
    return labels


def read_legal(legal: TableLike, labels: AxisLabels) -> np.ndarray:
    """Return a new mask [S, A] of the legal actions. With None, all are legal."""
    if legal is None:
        return np.ones(labels.shape, bool)
    axes = ({"state": labels.states}, {"action": labels.actions})
    mask = convert_to_real_array(align_labels(legal, "legal actions", *axes), "legal actions")
    if mask.shape != labels.shape or not (mask.dtype == bool or np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"legal must be a boolean mask of shape {list(labels.shape)}, "
            f"not {mask.dtype} {list(mask.shape)}."
        )
    return mask.astype(bool)


def is_mask_series(value: TableLike) -> bool:
    """Return whether `value` is a boolean Series, whose index (not values) names the states."""
    return is_pandas(value) and value.ndim == 1 and value.infer_objects().dtype.kind == "b"


def read_terminal(terminal: TableLike, states: States) -> np.ndarray:
    """Return the mask [S] of the terminal states, from a mask or a collection of states."""
    mask = np.zeros(len(states), bool)
    if terminal is None:
        return mask
    if is_mask_series(terminal):
        terminal = align_labels(terminal, "terminal mask", {"state": states})
    elif is_pandas(terminal) and terminal.ndim > 1:
        raise ValueError("terminal must be a list of states or a boolean mask, not a DataFrame.")
    terminal = terminal.tolist() if hasattr(terminal, "tolist") else terminal
    items = [terminal] if np.isscalar(terminal) else list(terminal)
    if items and isinstance(items[0], bool | np.bool_):
        if len(items) != len(mask):
            raise ValueError(f"A terminal mask needs {len(mask)} entries, not {len(items)}.")
        return np.array(items, bool)
    if len(items) == len(mask) > len(set(items)):
        raise ValueError("terminal repeats states. If it is a mask, give it a boolean dtype.")
    mask[[states.index(state) for state in items]] = True
    return mask


def read_start(start: TableLike, terminal: np.ndarray, states: States) -> np.ndarray:
    """Return the validated start distribution [S].

    Args:
        start: A state, a dict of probabilities by state, or probabilities [S]. None is uniform
            over the non-terminal states.
        terminal: The mask [S] of the terminal states.
        states: The states' numbering and labels.
    """
    if start is None:
        support = terminal if terminal.all() else ~terminal
        return support / support.sum()
    start = align_labels(start, "start probabilities", {"state": states}, fill=0)
    is_label = isinstance(start, tuple) and (states.space.shape or states.space.needs_python)
    if isinstance(start, dict) or is_label or not np.ndim(start):
        items = start.items() if isinstance(start, dict) else [(start, 1.0)]
        start = np.zeros(len(states))
        for state, probability in items:
            start[states.index(state)] += probability
    start = convert_to_real_array(start, "start probabilities").astype(np.float64)
    if start.shape != terminal.shape:
        raise ValueError(
            f"start must be a state, a dict or probabilities [{len(states)}], "
            f"not shape {list(start.shape)}."
        )
    if (is_invalid := ~(start >= 0)).any():
        state = int(is_invalid.argmax())
        raise ValueError(f"The start probability of {states.describe(state)} is {start[state]}.")
    error = abs(start.sum() - 1)
    if error > SUM_TOLERANCE:
        raise ValueError(f"The start probabilities sum to {start.sum():.8g}, not 1.")
    return start / start.sum() if error > 1e-14 else start


def read_rewards(rewards: TableLike, shape: tuple[int, int], axes: str) -> Rewards:
    """Return rewards as an array [S], [S, A] or [S, A, S], or as a lookup in sparse matrices.

    Args:
        rewards: R(s), R(s, a) or R(s, a, s'), dense or sparse.
        shape: The model's (S, A).
        axes: The order of the axes of R(s, a, s'): "sas" or "ass".
    """
    num_states, num_actions = shape
    if is_sparse(rewards):
        if getattr(rewards, "shape", None) == shape and num_actions > 1:
            return rewards.toarray()
        matrices = SparseInput(rewards, "rewards")
        if matrices.shape != shape:
            raise ValueError(
                f"The rewards have {matrices.shape[0]} states and {matrices.shape[1]} actions, "
                f"but the transitions have {num_states} and {num_actions}."
            )
        return matrices.get_entries
    rewards = convert_to_real_array(rewards, "rewards")
    full_shape = (num_actions, num_states, num_states) if axes == "ass" else (*shape, num_states)
    if rewards.shape in ((num_states,), shape):
        return rewards
    if rewards.shape == full_shape:
        return rewards.transpose(1, 0, 2) if axes == "ass" else rewards
    if axes == "sas" and rewards.shape == (num_states * num_actions,):
        return rewards.reshape(shape)
    if axes == "sas" and rewards.shape == (num_states * num_actions, num_states):
        return rewards.reshape(*shape, num_states)
    raise ValueError(
        f"Rewards must have shape [{num_states}] (state), {list(shape)} (state, action) or "
        f"{list(full_shape)} (as the transitions), not {list(rewards.shape)}."
    )
