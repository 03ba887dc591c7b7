"""Proximal policy optimisation (Schulman et al., 2017). Its loss is `compute_ppo_loss`."""

import functools

import chex
import jax
import jax.numpy as jnp

from jaxrl.agents.agent import Experience, Metrics
from jaxrl.agents.deep.actor_critic import ActorCritic, ActorCriticState, OnPolicyBatch
from jaxrl.agents.deep.batches import require_equal_minibatches, scan_minibatches
from jaxrl.runtime.validation import require_count, require_positive, require_probability

# An overflowing ratio would make the gradient NaN, even where it is clipped.
_MAX_LOG_RATIO = 20


def compute_ppo_loss(log_probs: jax.Array, batch: OnPolicyBatch, clip_range: float) -> jax.Array:
    """Compute PPO's clipped surrogate loss (Schulman et al., 2017, equation 7).

    The loss is -min(ratio * A, clip(ratio, 1 - ε, 1 + ε) * A), where A is the advantage and
    ratio = π(a | s) / π_old(a | s). `ActorCritic.update_networks` adds the entropy bonus and
    trains the critic.

    Args:
        log_probs: The log probabilities [B] of the batch's actions under the current policy.
        batch: The advantages [B], and the log probabilities [B] under the policy that acted.
        clip_range: The half-width ε of the clipping interval.

    Returns:
        The loss [B] of each step.
    """
    chex.assert_rank(log_probs, 1)
    chex.assert_equal_shape([log_probs, batch.log_prob, batch.advantage])
    log_ratios = log_probs - batch.log_prob
    ratios = jnp.exp(jnp.where(log_ratios < _MAX_LOG_RATIO, log_ratios, _MAX_LOG_RATIO))
    clipped_ratios = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    unclipped = ratios * batch.advantage
    clipped = jax.lax.stop_gradient(clipped_ratios) * batch.advantage
    return -jnp.where(unclipped <= clipped, unclipped, clipped)


class PPO(ActorCritic):
    """Minimises the clipped surrogate loss for several epochs per batch (Schulman et al., 2017).

    Attributes:
        num_epochs: The number of passes over each batch.
        num_minibatches: The number of gradient steps in each pass.
        gae_lambda: The λ of generalised advantage estimation.
        clip_range: The distance from 1 at which the ratio of an action's new and old
            probabilities is clipped.
    """

    num_envs: int = 16
    num_steps: int = 64
    learning_rate = 2e-3
    num_epochs: int = 4
    num_minibatches: int = 4
    gae_lambda: float = 0.95
    clip_range: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.num_epochs, "num_epochs")
        require_count(self.num_minibatches, "num_minibatches")
        require_equal_minibatches(self.num_envs * self.num_steps, self.num_minibatches)
        require_probability(self.gae_lambda, "gae_lambda")
        require_positive(self.clip_range, "clip_range")

    def update(
        self, state: ActorCriticState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[ActorCriticState, Metrics]:
        state, batch, metrics = self.compute_advantages(state, experience, self.gae_lambda)
        policy_loss = functools.partial(compute_ppo_loss, clip_range=self.clip_range)
        state = scan_minibatches(
            lambda state, minibatch: self.update_networks(state, minibatch, policy_loss, progress),
            state,
            key,
            batch,
            self.num_epochs,
            self.num_minibatches,
        )
        return self.update_scaling(state, experience, batch, progress), metrics
