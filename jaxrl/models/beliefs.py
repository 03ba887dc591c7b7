"""Beliefs about a POMDP's state: Bayes' rule, and the environment that observes them."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.spaces import Box
from jaxrl.runtime.array_types import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxrl.models.pomdp import POMDP, Hidden

# The POMDP's state, and the belief [S].
type BeliefState = tuple[Hidden, jax.Array]


@jax.jit
def compute_joint_probabilities(
    pomdp: "POMDP", beliefs: jax.Array, actions: jax.Array, observations: jax.Array
) -> jax.Array:
    """Compute P(s', o | b, a) = O(o | a, s') * sum_s b(s) * T(s' | s, a).

    Args:
        pomdp: The model, which supplies T and O.
        beliefs: b, shape [..., S].
        actions: Action indices [...].
        observations: Observation indices [...].

    Returns:
        The unnormalised next beliefs [..., S].
    """

    def compute_single(belief: jax.Array, action: jax.Array, observation: jax.Array) -> jax.Array:
        apply_chain = pomdp.mdp.transitions.restrict_to_policy(
            jnp.full(len(belief), action), belief.dtype
        )
        _, apply_transpose = jax.vjp(apply_chain, belief)
        (predicted,) = apply_transpose(belief)
        return predicted * jnp.asarray(pomdp.emissions, belief.dtype)[action, :, observation]

    compute_batch = jnp.vectorize(compute_single, signature="(s),(),()->(s)")
    return jnp.asarray(compute_batch(beliefs, actions, observations))


class Beliefs(Env):
    """A POMDP whose observation is the belief [S], a sufficient statistic of the history."""

    pomdp: "POMDP"

    @property
    def observation_space(self) -> Box:
        return Box(0.0, 1.0, (self.pomdp.num_states,))

    @property
    def action_space(self) -> FiniteSpace:
        return self.pomdp.action_space

    def reset(self, key: jax.Array) -> BeliefState:
        return self.pomdp.reset(key), jnp.asarray(self.pomdp.start, jnp.float32)

    def step(
        self, key: jax.Array, state: BeliefState, action: PyTree
    ) -> tuple[BeliefState, jax.Array, jax.Array]:
        hidden, belief = state
        hidden, reward, terminated = self.pomdp.step(key, hidden, action)
        action_index = self.action_space.number(self.action_space.pack(action))
        # The true state's probability can underflow, and its observation must remain possible.
        joint = compute_joint_probabilities(
            self.pomdp, jnp.maximum(belief, 1e-25), action_index, hidden.seen
        )
        return (hidden, jnp.minimum(joint / joint.sum(), 1)), reward, terminated

    def observe(self, state: BeliefState) -> jax.Array:
        _, belief = state
        return jnp.asarray(belief)

    def draw(self, axes: "Axes", state: BeliefState) -> None:
        hidden, belief = state
        axes.bar(range(len(belief)), belief, color="#9ecae1")
        axes.plot(hidden.state, belief[hidden.state], "v", color="#e6550d", clip_on=False)
        axes.set(ylim=(0, 1), xlabel="state (the true one is marked)", ylabel="belief")

    def __repr__(self) -> str:
        return f"Beliefs({self.pomdp!r})"
