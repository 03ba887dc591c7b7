"""Perishable inventory, after De Moor, Gijsbrechts and Boute (2022)."""

from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.envs.drawing import draw_bars
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_known, require_positive

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)


class Inventory(FiniteEnv):
    """Order goods that keep for `useful_life` days. The state is the stock by age, at first none.

    An order is the next day's freshest stock. Demand is gamma, rounded to a whole number.

    Attributes:
        useful_life: The number of days before a unit expires.
        issue: Whether demand takes the newest stock first ("lifo") or the oldest ("fifo").
        max_order: The maximum number of units in one order.
        max_demand: The value at which daily demand is capped.
        demand_mean: The mean of the gamma distribution.
        demand_variation: Its standard deviation divided by its mean.
        order_cost: The cost of each unit ordered.
        shortage_cost: The cost of each unit of unmet demand.
        waste_cost: The cost of each unit that expires.
        holding_cost: The cost of each other unsold unit.
    """

    useful_life: int = 2
    issue: Literal["lifo", "fifo"] = "lifo"
    max_order: int = 10
    max_demand: int = 100
    demand_mean: float = 4.0
    demand_variation: float = 0.5
    order_cost: float = 3.0
    shortage_cost: float = 5.0
    waste_cost: float = 7.0
    holding_cost: float = 1.0
    discount = 0.99
    max_steps = 1000

    def __post_init__(self) -> None:
        require_known(self.issue, ("lifo", "fifo"), "issue")
        for name in ("useful_life", "max_order", "max_demand"):
            require_count(getattr(self, name), name)
        for name in ("demand_mean", "demand_variation"):
            require_positive(getattr(self, name), name)

    @property
    def states(self) -> Fields:
        return Fields(**{f"age_{age}": self.max_order + 1 for age in range(self.useful_life)})

    @property
    def actions(self) -> int:
        return self.max_order + 1

    def start(self) -> PyTree:
        return (0,) * self.useful_life

    def _compute_demand_probabilities(self) -> jax.Array:
        """Integrate over log(demand / mean), as `gammainc` compiles more slowly than a solve."""
        shape = 1 / jnp.square(self.demand_variation)
        # Beyond this cutoff the density has fallen by e^-36.
        cutoff = jnp.sqrt(72 / shape) + 36 / shape
        edges = jnp.log(np.append(np.arange(0.5, self.max_demand), 1e30) / self.demand_mean)
        edges = jnp.clip(edges, -cutoff, jnp.log1p(cutoff))
        half_widths = jnp.diff(edges) / 2
        log_demands = edges[:-1, None] + half_widths[:, None] * (_NODES + 1)
        densities = jnp.exp(
            shape * (log_demands - jnp.exp(log_demands) + jnp.log(shape)) - gammaln(shape)
        )
        positive_masses = half_widths * (densities * _WEIGHTS).sum(1)
        return jnp.append(jnp.maximum(1 - positive_masses.sum(), 0), positive_masses)

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        unmet = jnp.arange(self.max_demand + 1, dtype=jnp.int32)
        remaining = [*state]
        ages = range(len(state))
        for age in ages if self.issue == "lifo" else reversed(ages):
            remaining[age] = jnp.maximum(state[age] - unmet, 0)
            unmet = jnp.maximum(unmet - state[age], 0)
        *carried, expired = remaining
        cost = (
            self.shortage_cost * unmet
            + self.waste_cost * expired
            + self.holding_cost * sum(carried)
        )
        return Outcome(
            self._compute_demand_probabilities(),
            (action, *carried),
            -cost - self.order_cost * action,
        )

    def post_decision(self, state: PyTree, action: jax.Array) -> PyTree:
        """Under LIFO the oldest stock is sold last and then expires, so it affects no successor."""
        return (action, *state[:-1]) if self.issue == "lifo" else None

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_bars(axes, {f"age {age}": n for age, n in enumerate(state)}, self.max_order, "units")
