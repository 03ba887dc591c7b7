"""A policy over beliefs."""

from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import deserialize_space
from jaxrl.core.policy import Policy
from jaxrl.core.spaces import Space
from jaxrl.formats.archive import Arrays, Header
from jaxrl.formats.files import PathLike
from jaxrl.formats.pomdp_writer import write_alpha
from jaxrl.models.pomdp import POMDP
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree


class BeliefPolicy(Policy):
    """Takes the action of the alpha vector that is maximal at the belief.

    Attributes:
        vectors: The alpha vectors, shape [K, S] or, with a horizon, [T, K, S].
        actions: The index of each vector's action, shape [K] or [T, K].
    """

    vectors: Array
    actions: Array

    saved_kind: ClassVar[str] = "belief_policy"
    is_sampled: ClassVar[bool] = True

    @property
    def timed(self) -> bool:
        """Whether the policy has separate vectors for each step of a horizon."""
        return bool(self.vectors.ndim == 3)

    def stage(self, time: int) -> tuple[Array, Array]:
        """Return the vectors [K, S] and actions [K] for step `time`."""
        if not self.timed:
            return self.vectors, self.actions
        if not 0 <= time < len(self.vectors):
            raise ValueError(f"time must be from 0 to {len(self.vectors) - 1}, not {time}.")
        return self.vectors[time], self.actions[time]

    def _compute_scores(self, belief: npt.ArrayLike, time: int) -> np.ndarray:
        belief = np.asarray(belief, float)
        state_count = self.vectors.shape[-1]
        is_valid = belief.shape[-1:] == (state_count,) and (belief >= 0).all()
        if not (is_valid and np.allclose(belief.sum(-1), 1, atol=1e-4)):
            raise ValueError(
                f"belief must be {state_count} probabilities that sum to 1, "
                f"not {np.array2string(belief, threshold=8)}."
            )
        vectors, _ = self.stage(time)
        return np.asarray(belief @ vectors.T)

    def __call__(self, belief: npt.ArrayLike, *, time: int = 0) -> PyTree:
        """Return the greedy action.

        Args:
            belief: Probabilities of the states, shape [S] or [..., S].
            time: The step of the episode, if the policy has a horizon.

        Returns:
            For one belief, the action's label. For several, action indices of shape [...].

        Raises:
            ValueError: If `belief` is not a distribution over S states, or `time` is out of range.
        """
        _, actions = self.stage(time)
        indices = actions[self._compute_scores(belief, time).argmax(-1)]
        if indices.ndim:
            return indices
        return self.action_space.label(self.action_space.element(indices))

    def value(self, belief: npt.ArrayLike, *, time: int = 0) -> np.ndarray:
        """Return the maximum over the alpha vectors of their product with the belief.

        Args:
            belief: Probabilities of the states, shape [..., S].
            time: The step of the episode, if the policy has a horizon.

        Returns:
            The values, shape [...].

        Raises:
            ValueError: If `belief` is not a distribution over S states, or `time` is out of range.
        """
        return self._compute_scores(belief, time).max(-1)

    def act(
        self, key: jax.Array, obs: PyTree, legal: Array | None = None, time: ArrayLike = 0
    ) -> jax.Array:
        vectors = jnp.asarray(self.vectors, obs.dtype)
        actions = jnp.asarray(self.actions)
        if self.timed:
            time = jnp.minimum(time, len(vectors) - 1)
            vectors = vectors[time]
            actions = actions[time]
        scores = jnp.dot(vectors, obs, precision="highest")
        return self.action_space.element(actions[scores.argmax()])

    def environment(self, env: Env) -> Env:
        return env.beliefs() if isinstance(env, POMDP) else env

    def require_observations(self, space: Space) -> None:
        if getattr(space, "shape", None) != (state_count := self.vectors.shape[-1],):
            raise ValueError(
                f"The policy reads beliefs over {state_count:,} states, not {space!r}. "
                "See POMDP.beliefs()."
            )

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file that `jaxrl.load` reads, or the first step's vectors as `.alpha`."""
        if Path(path).suffix.lower() == ".alpha":
            write_alpha(*self.get_distinct_vectors(0), path)
        else:
            super().save(path)

    def get_distinct_vectors(self, time: int) -> tuple[Array, Array]:
        """Return the vectors and actions for step `time`, without the duplicates that pad them."""
        vectors, actions = self.stage(time)
        _, first_indices = np.unique(vectors, axis=0, return_index=True)
        first_indices.sort()
        return vectors[first_indices], actions[first_indices]

    def to_saved(self) -> tuple[Header, Arrays]:
        arrays = {"vectors": self.vectors, "actions": self.actions}
        return {"actions": self.action_space.to_json()}, arrays

    @staticmethod
    def from_saved(header: Header, arrays: Arrays, network: object = None) -> "BeliefPolicy":
        """Return the policy of a saved policy or solution."""
        space = deserialize_space(header["actions"])
        return BeliefPolicy(
            vectors=arrays["vectors"], actions=arrays["actions"], action_space=space
        )

    def __repr__(self) -> str:
        *steps, vector_count, state_count = self.vectors.shape
        suffix = f", {steps[0]:,} steps" if steps else ""
        return f"Policy({vector_count:,} vectors over beliefs in {state_count:,} states{suffix})"
