"""Jack's car rental: Sutton and Barto's example 4.2, with the Poisson tails counted in full."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

from jaxrl.core.env import FiniteEnv, Outcome, draw_index
from jaxrl.core.finite_spaces import Fields
from jaxrl.envs.drawing import draw_bars
from jaxrl.runtime.array_types import ArrayLike, PyTree
from jaxrl.runtime.validation import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Lot(NamedTuple):
    """The cars in a lot after the overnight move, and its Poisson rates."""

    cars: jax.Array
    request_rate: float
    return_rate: float


class CarRental(FiniteEnv):
    """Move cars between two lots overnight, to meet the next day's Poisson demand.

    The action is the number moved from the first lot to the second. Cars returned can be rented
    from the next day, and those beyond `capacity` leave the business. Both lots start half full.

    Attributes:
        capacity: The maximum number of cars in each lot.
        max_move: The maximum number of cars moved in one night.
        price: The reward for each rental.
        move_cost: The cost of each car moved.
        first_requests: The mean daily requests at the first lot; `second_requests` at the second.
        first_returns: The mean daily returns at the first lot; `second_returns` at the second.
    """

    capacity: int = 20
    max_move: int = 5
    price: float = 10.0
    move_cost: float = 2.0
    first_requests: float = 3.0
    second_requests: float = 4.0
    first_returns: float = 3.0
    second_returns: float = 2.0
    discount = 0.9
    max_steps = 100

    def __post_init__(self) -> None:
        require_count(self.capacity, "capacity")
        require_count(self.max_move, "max_move", minimum=0)
        for name in ("first_requests", "second_requests", "first_returns", "second_returns"):
            if isinstance(rate := getattr(self, name), int | float) and not rate >= 0:
                raise ValueError(f"{name} must be at least 0, not {rate}.")

    @property
    def states(self) -> Fields:
        return Fields(first=self.capacity + 1, second=self.capacity + 1)

    @property
    def actions(self) -> range:
        return range(-self.max_move, self.max_move + 1)

    def start(self) -> PyTree:
        return self.capacity // 2, self.capacity // 2

    def legal(self, state: PyTree, action: jax.Array) -> jax.Array:
        return (action <= state.first) & (-action <= state.second)

    def _list_lots(self, state: PyTree, action: jax.Array) -> list[_Lot]:
        first, second = state
        first_cars, second_cars = (
            jnp.clip(cars, 0, self.capacity) for cars in (first - action, second + action)
        )
        return [
            _Lot(first_cars, self.first_requests, self.first_returns),
            _Lot(second_cars, self.second_requests, self.second_returns),
        ]

    def _compute_capped_poisson(self, rate: float, count: jax.Array, cap: ArrayLike) -> jax.Array:
        """Return the probability that min(Poisson(rate), cap) equals `count`."""
        counts = np.arange(self.capacity + 1.0)
        mass = jnp.exp(xlogy(counts, rate) - rate - np.log(counts.clip(1)).cumsum())
        tail_mass = jnp.maximum(1 - jnp.cumsum(mass) + mass, 0)
        probability = jnp.where(count == cap, tail_mass[count], mass[count])
        return jnp.where((count >= 0) & (count <= cap), probability, 0)

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        """Return an outcome for each pair of final stocks, with its conditional mean revenue."""
        counts = jnp.arange(self.capacity + 1)
        probabilities = []
        revenues = []
        for lot in self._list_lots(state, action):
            rental_mass = self._compute_capped_poisson(lot.request_rate, counts, lot.cars)
            remaining = (lot.cars - counts)[:, None]
            return_mass = self._compute_capped_poisson(
                lot.return_rate, counts - remaining, self.capacity - remaining
            )
            joint = rental_mass[:, None] * return_mass
            marginal = joint.sum(0)
            mean_rented = (counts[:, None] * joint).sum(0) / jnp.where(marginal > 0, marginal, 1)
            probabilities.append(marginal)
            revenues.append(self.price * mean_rented)
        reward = revenues[0][:, None] + revenues[1] - self.move_cost * abs(action)
        return Outcome(
            probabilities[0][:, None] * probabilities[1], (counts[:, None], counts), reward
        )

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array
    ) -> tuple[PyTree, ArrayLike, ArrayLike]:
        """Sample the requests and returns directly, which is cheap and gives the actual revenue."""
        counts = jnp.arange(self.capacity + 1)
        keys = iter(jax.random.split(key, 4))
        reward = -self.move_cost * abs(action)
        final_stocks = []
        for lot in self._list_lots(state, action):
            requested, returned = (
                draw_index(next(keys), self._compute_capped_poisson(rate, counts, self.capacity))
                for rate in (lot.request_rate, lot.return_rate)
            )
            rented = jnp.minimum(requested, lot.cars)
            reward += self.price * rented
            final_stocks.append(jnp.minimum(lot.cars - rented + returned, self.capacity))
        return self.states.unpack(self.states.pack(final_stocks)), reward, False

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_bars(
            axes, {"first lot": state.first, "second lot": state.second}, self.capacity, "cars"
        )
