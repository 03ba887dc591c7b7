"""REINFORCE (Williams, 1992)."""

import jax

from jaxrl.agents.agent import Experience, Metrics
from jaxrl.agents.deep.actor_critic import (
    ActorCritic,
    ActorCriticState,
    compute_policy_gradient_loss,
)


class REINFORCE(ActorCritic):
    """Takes one gradient step on -log π(a | s) * return for each batch (Williams, 1992).

    If a time limit or the end of the batch truncates an episode, its return bootstraps from a
    learned state value.

    Attributes:
        baseline: Whether the state value is subtracted from the return, to reduce the variance.
    """

    num_envs: int = 8
    num_steps: int = 256
    learning_rate = 3e-3
    baseline: bool = True

    def update(
        self, state: ActorCriticState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[ActorCriticState, Metrics]:
        state, batch, metrics = self.compute_advantages(state, experience, 1.0, self.baseline)
        state = self.update_networks(state, batch, compute_policy_gradient_loss, progress)
        return self.update_scaling(state, experience, batch, progress), metrics
