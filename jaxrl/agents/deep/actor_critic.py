"""The base class of on-policy gradient agents: an actor, a state-value critic and advantages."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.agent import Experience, Metrics, Spaces
from jaxrl.agents.deep.base import DeepAgent, TrainState
from jaxrl.agents.deep.batches import compute_next_values, flatten_steps, map_blocks
from jaxrl.agents.deep.distributions import convert_to_actions
from jaxrl.agents.deep.features import Moments, create_dummy_observation
from jaxrl.agents.deep.policy import Head, NetworkPolicy
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.keys import offset_key
from jaxrl.core.returns import lambda_returns
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_positive

# Twice the power of the action scale by which the variance of a quadratic cost falls.
_FORGETTING_RATE = 8.0


class ActorCriticState(NamedTuple):
    """The state of an actor-critic agent.

    Attributes:
        policy_template: The policy without its `params`, which are in `actor`.
        actor: The parameters and optimiser state of the policy network.
        critic: Those of the value network, which predicts standardised returns.
        return_moments: The moments that standardise the returns.
    """

    policy_template: NetworkPolicy
    actor: TrainState
    critic: TrainState
    return_moments: Moments


class OnPolicyBatch(NamedTuple):
    """B steps to learn from.

    Attributes:
        obs: The observations [B, ...].
        legal: The masks [B, A] of legal actions, or None.
        raw_action: The samples [B] or [B, D] of the policy's distribution.
        log_prob: Their log probabilities [B] under the policy that acted.
        advantage: The advantage estimates [B].
        value_target: The standardised returns [B] that the critic learns.
    """

    obs: PyTree
    legal: jax.Array | None
    raw_action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    value_target: jax.Array


def compute_policy_gradient_loss(log_probs: jax.Array, batch: OnPolicyBatch) -> jax.Array:
    """Return -`log_probs` * advantage [B], whose gradient is minus the policy gradient."""
    return -(log_probs * batch.advantage)


class ActorCritic(DeepAgent):
    """An actor and a critic, as separate networks with separate optimisers.

    Attributes:
        entropy_coef: The weight of the policy's entropy in the actor's objective.
        normalize_advantages: Whether each batch's advantages are standardised.
        normalize_values: Whether the critic learns returns standardised by their running moments.
    """

    activation = "tanh"
    max_grad_norm = 0.5
    entropy_coef: float = 0.01
    normalize_advantages: bool = True
    normalize_values: bool = True

    metrics: ClassVar = ("value", "value_loss", "entropy")
    is_data_parallel: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.entropy_coef, "entropy_coef", allow_zero=True)

    def require_supported(self, env: Env) -> None:
        self.validate_action_space(env)

    def init(self, key: jax.Array, spaces: Spaces) -> ActorCriticState:
        is_finite = isinstance(spaces.actions, FiniteSpace)
        head: Head = "categorical" if is_finite else "gaussian"
        policy = self.create_policy(key, spaces, head, gain=0.01, log_std=not is_finite)
        features = policy.encode_observations(create_dummy_observation(spaces.observations))
        critic_params = self.create_network(1).init(offset_key(key, 1), self.network, features)
        return ActorCriticState(
            policy_template=policy.replace(params=None),
            actor=self.create_train_state(policy.params),
            critic=self.create_train_state(critic_params),
            return_moments=Moments.create_empty(),
        )

    def policy(self, state: ActorCriticState) -> NetworkPolicy:
        return state.policy_template.replace(params=state.actor.params)

    def act(
        self,
        state: ActorCriticState,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        policy = self.policy(state)
        outputs = map_blocks(policy.compute_outputs, obs)
        raw_actions = policy.create_distribution(outputs, legal).sample(key)
        return convert_to_actions(policy.action_space, raw_actions), (raw_actions, outputs)

    def compute_advantages(
        self,
        state: ActorCriticState,
        experience: Experience,
        lambda_: float,
        baseline: bool = True,
    ) -> tuple[ActorCriticState, OnPolicyBatch, Metrics]:
        """Compute generalised advantage estimates, λ-return - V(s) (Schulman et al., 2016).

        Args:
            state: The state that collected `experience`.
            experience: The steps [T, N].
            lambda_: The λ of the returns.
            baseline: Whether V(s) is subtracted.

        Returns:
            The state with updated `return_moments`, a batch of T * N steps, and the metrics.
        """
        transitions = experience.moves
        raw_actions, outputs = experience.notes
        policy = state.policy_template
        moments = state.return_moments

        def compute_values(obs: PyTree, legal: jax.Array | None = None) -> jax.Array:
            standardized = self._apply_critic(state.critic.params, policy, obs)
            # Until the returns' scale is known, untrained values could permanently inflate it.
            scale = jnp.where(moments.count > 0, moments.std, not self.normalize_values)
            return moments.mean + scale * standardized

        values = map_blocks(compute_values, flatten_steps(transitions.obs))
        values = values.reshape(transitions.reward.shape)
        next_values = compute_next_values(experience, values, compute_values)
        returns = lambda_returns(transitions, next_values, jnp.asarray(self.discount), lambda_)
        advantages = returns - values if baseline else returns
        if self.normalize_advantages and advantages.size > 1:
            centered = advantages - advantages.mean() if baseline else advantages
            advantages = centered * jax.lax.rsqrt(jnp.square(centered).mean() + 1e-20)
        new_moments = moments.add_values(returns) if self.normalize_values else moments
        value_targets = (returns - new_moments.mean) / new_moments.std
        distribution = policy.create_distribution(outputs, experience.legal)
        log_probs, entropies = distribution.log_prob_and_entropy(raw_actions)
        batch = OnPolicyBatch(
            transitions.obs, experience.legal, raw_actions, log_probs, advantages, value_targets
        )
        metrics = {
            "value": values.mean(),
            "value_loss": jnp.square((returns - values) / new_moments.std).mean() / 2,
            "entropy": entropies.mean(),
        }
        return state._replace(return_moments=new_moments), flatten_steps(batch), metrics

    def update_networks(
        self,
        state: ActorCriticState,
        batch: OnPolicyBatch,
        policy_loss: Callable[[jax.Array, OnPolicyBatch], jax.Array],
        progress: jax.Array,
    ) -> ActorCriticState:
        """Take one gradient step for the actor and one for the critic.

        The actor minimises `policy_loss(log_probs, batch)` [B] - `entropy_coef` * entropy, and the
        critic minimises half its squared error against `batch.value_target`.
        """
        policy = state.policy_template

        def compute_actor_loss(params: PyTree, batch: OnPolicyBatch) -> tuple[jax.Array, None]:
            outputs = policy.network.apply(params, policy.encode_observations(batch.obs))
            distribution = policy.create_distribution(outputs, batch.legal)
            log_probs, entropies = distribution.log_prob_and_entropy(batch.raw_action)
            return (policy_loss(log_probs, batch) - self.entropy_coef * entropies).mean(), None

        def compute_critic_loss(params: PyTree, batch: OnPolicyBatch) -> tuple[jax.Array, None]:
            values = self._apply_critic(params, policy, batch.obs)
            return optax.l2_loss(values, batch.value_target).mean(), None

        actor, _ = self.apply_gradient_step(state.actor, compute_actor_loss, batch, progress)
        critic, _ = self.apply_gradient_step(state.critic, compute_critic_loss, batch, progress)
        return state._replace(actor=actor, critic=critic)

    def update_scaling(
        self,
        state: ActorCriticState,
        experience: Experience,
        batch: OnPolicyBatch,
        progress: jax.Array,
    ) -> ActorCriticState:
        """Update the policy's action scaling and its observation normaliser.

        This must follow the gradient steps, which compare with the old log probabilities.
        """
        state = _update_action_scaling(state, experience, batch, progress)
        policy = state.policy_template.update_normalizer(experience.moves.obs)
        return state._replace(policy_template=policy)

    def _apply_critic(self, params: PyTree, policy: NetworkPolicy, obs: PyTree) -> jax.Array:
        return self.create_network(1).apply(params, policy.encode_observations(obs))[:, 0]


def _update_action_scaling(
    state: ActorCriticState, experience: Experience, batch: OnPolicyBatch, progress: jax.Array
) -> ActorCriticState:
    policy = state.policy_template
    if (old := policy.action_scaling) is None:
        return state
    _, outputs = experience.notes
    normal = policy.create_distribution(flatten_steps(outputs), None)
    new = old.update(policy.action_space, normal, batch.raw_action, batch.advantage, 1 - progress)
    # Returns and observations from another scale would dominate their normalisers.
    weight = jnp.exp(-_FORGETTING_RATE * abs(new.log_scale - old.log_scale).max())
    moments = [part and part._replace(count=weight * part.count) for part in policy.moments]
    return state._replace(
        policy_template=policy.replace(action_scaling=new, moments=moments),
        return_moments=state.return_moments._replace(count=weight * state.return_moments.count),
    )
