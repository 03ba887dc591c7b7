"""Models as named arrays: those that `MDP.save` writes, and those that users write."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.finite_spaces import deserialize_space
from jaxrl.core.states import States
from jaxrl.formats.archive import Arrays, Header
from jaxrl.models.build import build_dense, build_sparse, create_csr_reader
from jaxrl.models.dense import Dense
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import Storage
from jaxrl.runtime.validation import require_known

if TYPE_CHECKING:
    from jaxrl.models.mdp import MDP, Builder

_KEY_ALIASES = {"p": "transitions", "r": "rewards", "gamma": "discount"}
_SCALAR_KEYS = ("axes", "discount", "horizon", "average")
_OPTION_KEYS = ("states", "actions", "legal", "start", "terminal", *_SCALAR_KEYS)
_ARGUMENT_KEYS = ("transitions", "rewards", *_OPTION_KEYS)
_CSR_INDEX_KEYS = ("indices", "indptr", "shape")
_CSR_KEYS = ("data", *_CSR_INDEX_KEYS)


def serialize_model(mdp: "MDP") -> tuple[Header, Arrays]:
    """Return the header and arrays of a saved model: dense as [S, A, S], and sparse as CSR."""
    if not isinstance(mdp.transitions, Dense | Sparse):
        raise ValueError("A matrix-free model has no table to save. See jaxrl.tabulate.")
    header = {
        "actions": mdp.actions.to_json(),
        "axes": mdp.axes,
        "discount": None if mdp.discount is None else float(mdp.discount),
        "horizon": None if mdp.horizon is None else int(mdp.horizon),
        "max_steps": None if mdp.max_steps is None else int(mdp.max_steps),
        "average": bool(mdp.average),
    }
    arrays: Arrays = {"rewards": mdp.rewards, "start": mdp.start, "terminal": mdp.terminal}
    if isinstance(mdp.transitions, Dense):
        arrays["transitions"] = mdp.transitions.weights
        arrays["outcome_rewards"] = mdp.outcome_rewards and mdp.outcome_rewards.weights
    else:
        arrays |= export_sparse_arrays(mdp)
    state_header, state_arrays = mdp.states.to_saved()
    return header | state_header, arrays | state_arrays


def export_sparse_arrays(mdp: "MDP") -> Arrays:
    """Return a sparse model as CSR, with each entry's termination and reward if it has them."""
    layout = mdp.transitions
    assert isinstance(layout, Sparse)
    # Each row's overflow is inserted directly after its padded entries.
    positions = (layout.overflow_rows.astype(np.int64) + 1) * layout.width

    def merge_overflow(padded: np.ndarray, overflow: np.ndarray) -> np.ndarray:
        return np.insert(padded.ravel(), positions, overflow) if len(positions) else padded.ravel()

    def flatten_weights(storage: Storage | None) -> np.ndarray | None:
        if not isinstance(storage, Sparse):
            return None
        return merge_overflow(storage.weights, storage.overflow_weights)

    probabilities = merge_overflow(layout.weights, layout.overflow_weights)
    endings = flatten_weights(mdp.endings)
    rewards = flatten_weights(mdp.outcome_rewards)
    if endings is not None:
        probabilities = probabilities + endings
    is_possible = probabilities > 0
    slot_counts = layout.width + np.bincount(layout.overflow_rows, minlength=mdp.rewards.size)
    lengths = np.add.reduceat(is_possible, slot_counts.cumsum() - slot_counts, dtype=np.int64)
    return {
        "indptr": np.concatenate([[0], lengths.cumsum()]),
        "indices": merge_overflow(layout.successors, layout.overflow_successors)[is_possible],
        "data": probabilities[is_possible],
        "terminated": None if endings is None else endings[is_possible] > 0,
        "outcome_rewards": None if rewards is None else rewards[is_possible],
    }


def read_saved_model[M: MDP](cls: type[M], header: Header, arrays: Arrays) -> M:
    """Rebuild and validate the model that `serialize_model` returned."""
    rewards = arrays["rewards"]
    terminal = arrays["terminal"]
    shape = rewards.shape
    options = {name: header[name] for name in ("discount", "horizon", "max_steps")} | {
        "states": States.from_saved(header, arrays),
        "actions": deserialize_space(header["actions"]),
        "legal": rewards > -np.inf,
        "start": arrays["start"],
        "terminal": terminal,
        "average": header.get("average", False),
    }
    if rewards[terminal].any():
        rewards = rewards.max(1)  # Only R(s) gives rewards in terminal states.
    builder: Builder
    if "transitions" in arrays:
        builder = (build_dense, arrays["transitions"])
        rewards = arrays.get("outcome_rewards", rewards)
    else:
        indptr = arrays["indptr"]
        num_actions = shape[1]
        columns = (
            arrays["indices"],
            arrays["data"],
            arrays.get("outcome_rewards"),
            arrays.get("terminated"),
        )
        read_rows = create_csr_reader(indptr, num_actions, columns)
        builder = (build_sparse, np.diff(indptr).reshape(-1, num_actions), read_rows)
        rewards = None if "outcome_rewards" in arrays else rewards
    return cls.assemble(shape, builder, rewards, header["axes"], options)


def read_user_model[M: MDP](cls: type[M], saved: Arrays, overrides: dict[str, Any]) -> M:
    """Build a model from arrays named as the arguments of `from_dense`, or as the parts of CSR.

    Args:
        cls: The class of the result.
        saved: A file's arrays. Names ignore case, and `P`, `R` and `gamma` are accepted.
        overrides: Options that take precedence over the file's.
    """
    import scipy.sparse

    arrays = {_KEY_ALIASES.get(name.lower(), name.lower()): array for name, array in saved.items()}
    if len(arrays) < len(saved):
        raise ValueError(f"Two of the arrays {', '.join(saved)} mean the same thing.")
    if "rewards" not in arrays or not ("transitions" in arrays or {*_CSR_KEYS} <= arrays.keys()):
        raise ValueError(
            "A model needs the arrays `rewards` and either `transitions` or the CSR parts "
            f"{', '.join(_CSR_KEYS)}, but the file has: {', '.join(saved) or 'none'}."
        )
    for name in arrays:
        require_known(name, (*_ARGUMENT_KEYS, *_CSR_KEYS, "format", "_is_array"), "array")
        if arrays[name].dtype.kind == "S":
            arrays[name] = arrays[name].astype(str)
        if name in (*_SCALAR_KEYS, "format") or (name in _OPTION_KEYS and not arrays[name].ndim):
            if arrays[name].size != 1:
                raise ValueError(f"`{name}` must be one value, not {arrays[name].size}.")
            arrays[name] = arrays[name].item()
    options = {name: arrays[name] for name in _ARGUMENT_KEYS if name in arrays} | overrides
    if "transitions" in options:
        return cls.from_dense(**options)
    if arrays.get("format", "csr") != "csr":
        raise ValueError(f"Sparse transitions must be saved as CSR, not {arrays['format']}.")
    for name in _CSR_INDEX_KEYS:
        array = arrays[name]
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise ValueError(
                f"`{name}` must be a list of integers, not {array.dtype} {list(array.shape)}."
            )
    matrix = scipy.sparse.csr_array(
        (arrays["data"], arrays["indices"], arrays["indptr"]), shape=tuple(arrays["shape"])
    )
    return cls.from_sparse(matrix, **options)
