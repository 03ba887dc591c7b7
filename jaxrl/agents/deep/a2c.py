"""Advantage actor-critic, the synchronous variant of A3C (Mnih et al., 2016)."""

import jax

from jaxrl.agents.agent import Experience, Metrics
from jaxrl.agents.deep.actor_critic import (
    ActorCritic,
    ActorCriticState,
    compute_policy_gradient_loss,
)
from jaxrl.runtime.validation import require_probability


class A2C(ActorCritic):
    """Takes one gradient step on -log π(a | s) * advantage for each batch (Mnih et al., 2016).

    Attributes:
        gae_lambda: The λ of generalised advantage estimation.
    """

    num_envs: int = 16
    num_steps: int = 16
    learning_rate = 3e-3
    gae_lambda: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        require_probability(self.gae_lambda, "gae_lambda")

    def update(
        self, state: ActorCriticState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[ActorCriticState, Metrics]:
        state, batch, metrics = self.compute_advantages(state, experience, self.gae_lambda)
        state = self.update_networks(state, batch, compute_policy_gradient_loss, progress)
        return self.update_scaling(state, experience, batch, progress), metrics
