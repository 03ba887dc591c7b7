"""Any policy as named arrays. Files hold no code, so the caller supplies the class on loading."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxrl.core.finite_spaces import deserialize_space
from jaxrl.core.policy import Policy, get_named_arrays
from jaxrl.core.spaces import Space
from jaxrl.formats.archive import Arrays, Header, select_by_prefix
from jaxrl.runtime.array_types import Array


class PolicyArrays(Policy):
    """A user-defined `Policy` as `load` returns it: its `arrays` by path. It cannot act."""

    class_name: str
    arrays: dict[str, Array]

    saved_kind: ClassVar[str] = "policy_arrays"

    def restore[P: Policy](self, template: P) -> P:
        """Combine the saved arrays with the code of their class.

        Args:
            template: A policy of the saved class and sizes.

        Returns:
            `template` with its arrays replaced by the saved ones.

        Raises:
            ValueError: If the paths or shapes of its arrays differ from the saved ones.
        """
        expected = get_named_arrays(template)
        if expected.keys() != self.arrays.keys():
            raise ValueError(
                f"The saved {self.class_name} has the arrays {sorted(self.arrays)}, "
                f"but this {type(template).__name__} has {sorted(expected)}."
            )
        leaves = []
        for name, leaf in expected.items():
            shape = self.batch_shape + np.shape(leaf)[len(template.batch_shape) :]
            if self.arrays[name].shape != shape:
                raise ValueError(
                    f"The saved {name} has shape {list(self.arrays[name].shape)}, "
                    f"but this {type(template).__name__} needs {list(shape)}."
                )
            leaves.append(np.asarray(self.arrays[name], getattr(leaf, "dtype", None)))
        policy: P = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return policy.replace(batch_shape=self.batch_shape)

    def act(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(
            f"A file holds the arrays of a {self.class_name}, but not its code. Repeat the "
            "`train` call with the same `out`, or call `policy.restore(template)` with an "
            f"instance of {self.class_name}."
        )

    __call__ = choices = act

    def require_observations(self, space: Space) -> None:
        self.act()

    def to_saved(self) -> tuple[Header, Arrays]:
        header, _ = super().to_saved()
        arrays = {f"arrays/{name}": array for name, array in self.arrays.items()}
        return header | {"class_name": self.class_name}, arrays

    @staticmethod
    def from_saved(header: Header, arrays: Arrays, network: object = None) -> "PolicyArrays":
        """Read the header and arrays that `Policy.to_saved` returned."""
        return PolicyArrays(
            action_space=header["actions"] and deserialize_space(header["actions"]),
            batch_shape=tuple(header["batch_shape"]),
            class_name=header["class_name"],
            arrays=select_by_prefix("arrays/", arrays),
        )

    def __repr__(self) -> str:
        return f"PolicyArrays({self.class_name!r}, {list(self.arrays)}, {self.batch_shape})"
