"""Multi-armed bandits. Each episode is one pull."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import AGENT_COLOUR
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BernoulliBandit(FiniteEnv):
    """Pull an arm, which pays 1 with the chance given in `means`, and otherwise 0."""

    means: Array = (0.1, 0.3, 0.5, 0.7, 0.9)
    discount = 1.0

    states = 1

    def __post_init__(self) -> None:
        if not isinstance(self.means, jax.core.Tracer):
            means = np.array(self.means, np.float64)
            vars(self)["means"] = means
            if means.ndim != 1 or not means.size or not self._is_valid_mean(means).all():
                raise ValueError(f"means must be a list of possible mean rewards, not {means}.")

    def _is_valid_mean(self, means: np.ndarray) -> np.ndarray:
        return (means >= 0) & (means <= 1)

    @property
    def actions(self) -> int:
        return len(self.means)

    def start(self) -> PyTree:
        return 0

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        probability = jnp.asarray(self.means)[action]
        return Outcome(jnp.array([probability, 1 - probability]), 0, jnp.array([1, 0]), True)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        axes.bar(range(self.actions), self.means, color=AGENT_COLOUR)
        axes.set(xlabel="arm", ylabel="mean reward")


class GaussianBandit(BernoulliBandit):
    """Pull an arm, which pays its entry of `means` plus normal noise of deviation `noise`.

    `outcomes` returns the mean rewards, since exact values depend only on those.
    """

    means: Array = (-1.0, -0.5, 0.0, 0.5, 1.0)
    noise: float = 1.0

    def _is_valid_mean(self, means: np.ndarray) -> np.ndarray:
        return np.isfinite(means)

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        return Outcome(1, 0, jnp.asarray(self.means)[action], True)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array
    ) -> tuple[PyTree, ArrayLike, ArrayLike]:
        return state, jnp.asarray(self.means)[action] + self.noise * jax.random.normal(key), True
