"""The checkpoint interface of the solvers, and the conversion of their attributes to arrays."""

import array
from collections.abc import Callable, Mapping

import numpy as np

type SolverCheckpoint = dict[str, np.ndarray]


class SolverCheckpointer:
    """The checkpoint interface of `run_solver`. This base class saves nothing."""

    def restore_checkpoint(self) -> SolverCheckpoint:
        """Begin a host loop, and return the state that the same loop last saved, or {}.

        A solve can run several loops in sequence. They are identified by their order.
        """
        return {}

    def save_if_due(
        self, iteration_count: int, export_state: Callable[[], SolverCheckpoint]
    ) -> None:
        """Save the result of `export_state`, which is called only if a checkpoint is due."""


def export_attributes(instance: object, attribute_names: Mapping[str, str]) -> SolverCheckpoint:
    """Convert attributes (numbers, strings and arrays) to arrays, omitting those that are None.

    Args:
        instance: The object to read.
        attribute_names: The attribute name for each saved key.
    """
    values = {key: getattr(instance, name, None) for key, name in attribute_names.items()}
    return {key: _convert_to_array(value) for key, value in values.items() if value is not None}


def restore_attributes(
    instance: object, attribute_names: Mapping[str, str], checkpoint: SolverCheckpoint
) -> None:
    """Set the attributes that `export_attributes` wrote to `checkpoint`."""
    for key, name in attribute_names.items():
        if (saved := checkpoint.get(key)) is None:
            continue
        if saved.dtype == np.uint8:
            setattr(instance, name, saved.tobytes().decode())
        elif isinstance(getattr(instance, name, None), array.array):
            setattr(instance, name, array.array("d", saved))
        else:
            setattr(instance, name, saved if saved.ndim else saved.item())


def _convert_to_array(value: object) -> np.ndarray:
    return np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else np.asarray(value)
