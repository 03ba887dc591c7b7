"""Soft actor-critic (Haarnoja et al., 2018), for continuous or finite actions."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.agent import Experience, Metrics, Spaces
from jaxrl.agents.deep.base import TrainState
from jaxrl.agents.deep.distributions import (
    Categorical,
    convert_to_actions,
    gather_action_scores,
    is_bounded,
)
from jaxrl.agents.deep.features import create_dummy_observation
from jaxrl.agents.deep.networks import Network
from jaxrl.agents.deep.policy import Head, NetworkPolicy
from jaxrl.agents.deep.replay import ReplayAgent, ReplayBatch, ReplayBuffer
from jaxrl.agents.deep.values import update_reward_scale
from jaxrl.backend.reductions import sum_last_axis
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.keys import offset_key
from jaxrl.core.spaces import Box, Space
from jaxrl.runtime.array_types import ArrayLike, PyTree
from jaxrl.runtime.validation import require_positive

# With finite actions, the default target is this fraction of the maximum entropy.
_TARGET_ENTROPY_FRACTION = 0.3


class SACState(NamedTuple):
    """The state of `SAC`.

    Attributes:
        policy_template: The policy without its `params`, which are in `actor`.
        actor: The parameters and optimiser state of the policy network.
        critics: Those of the two Q networks, stacked along a leading axis.
        log_temperature: Those of the logarithm of the entropy weight.
        target_params: The stacked parameters of the two target networks.
        replay: The replay buffer.
        reward_scale: The reward that corresponds to a critic output of 1.
        warmup_steps: The number of steps that remain until learning starts.
    """

    policy_template: NetworkPolicy
    actor: TrainState
    critics: TrainState
    log_temperature: TrainState
    target_params: PyTree
    replay: ReplayBuffer
    reward_scale: jax.Array
    warmup_steps: jax.Array


class SAC(ReplayAgent):
    """An off-policy actor-critic with an entropy bonus (Haarnoja et al., 2018).

    The actor maximises V(s) = E[min(Q1, Q2)(s, a)] + temperature * entropy. Both critics regress
    on r + discount * V(s'), which is computed with target networks.

    Attributes:
        temperature: The initial weight of the entropy, in the units of the values.
        target_entropy: The entropy that the temperature is tuned to maintain. The default is -1
            per continuous dimension, or 0.3 of the maximum over the legal actions.
    """

    learning_rate = 3e-3
    max_grad_norm = None
    tau = 0.01
    temperature: float = 0.1
    target_entropy: float | None = None

    metrics: ClassVar = ("value", "value_loss", "entropy", "temperature")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.temperature, "temperature")

    def require_supported(self, env: Env) -> None:
        self.validate_action_space(env)
        if isinstance(env.action_space, Box) and not is_bounded(env.action_space).all():
            raise ValueError(f"SAC needs bounded actions, not {env.action_space!r}. Use PPO.")

    def _create_critic(self, actions: Space) -> Network:
        """Return a network with an output per finite action, or a continuous action as input."""
        if isinstance(actions, FiniteSpace):
            return self.create_network(actions.size)
        return self.create_network(1, hidden=self.hidden)

    def _apply_critics(self, params: PyTree, actions: Space, *inputs: PyTree) -> jax.Array:
        """Return the outputs [2, B, K] of the two critics, whose `params` are stacked."""
        critic = self._create_critic(actions)
        return jax.vmap(lambda critic_params: critic.apply(critic_params, *inputs))(params)

    def init(self, key: jax.Array, spaces: Spaces) -> SACState:
        is_finite = isinstance(spaces.actions, FiniteSpace)
        head: Head = "categorical" if is_finite else "squashed"
        policy = self.create_policy(key, spaces, head, gain=0.1)
        inputs = [policy.encode_observations(create_dummy_observation(spaces.observations))]
        if not is_finite:
            inputs.append(jnp.zeros((1, math.prod(spaces.actions.shape)), jnp.float32))
        critic = self._create_critic(spaces.actions)

        def init_critic(key_offset: jax.Array) -> PyTree:
            return critic.init(offset_key(key, key_offset), self.network, *inputs)

        critic_params = jax.vmap(init_critic)(jnp.arange(1, 3))
        return SACState(
            policy_template=policy.replace(params=None),
            actor=self.create_train_state(policy.params),
            critics=self.create_train_state(critic_params),
            log_temperature=self.create_train_state(jnp.log(jnp.float32(self.temperature))),
            target_params=critic_params,
            replay=self.create_replay_buffer(spaces),
            reward_scale=jnp.float32(0),
            warmup_steps=jnp.int32(self.learning_starts),
        )

    def policy(self, state: SACState) -> NetworkPolicy:
        return state.policy_template.replace(params=state.actor.params)

    def act(
        self,
        state: SACState,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        policy = self.policy(state)
        # Until learning starts, outputs of 0 spread the actions over their whole range.
        outputs = jnp.where(state.warmup_steps > 0, 0, policy.compute_outputs(obs))
        raw_actions = policy.create_distribution(outputs, legal).sample(key)
        return convert_to_actions(policy.action_space, raw_actions), raw_actions

    def compute_soft_values(
        self,
        policy: NetworkPolicy,
        critic_params: PyTree,
        obs: PyTree,
        legal: jax.Array | None,
        noise: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Compute the two terms of the soft state value.

        Args:
            policy: The policy over whose actions the expectations are taken.
            critic_params: The stacked parameters of the two critics.
            obs: The observations [B, ...].
            legal: The masks [B, A] of legal actions, or None.
            noise: Standard normal noise [B, D], from which continuous actions are sampled.

        Returns:
            E[min(Q1, Q2)] [B] and the entropy [B]. They are exact for finite actions, and
            single-sample estimates for continuous ones.
        """
        features = policy.encode_observations(obs)
        actions = policy.action_space
        outputs = policy.network.apply(policy.params, features)
        distribution = policy.create_distribution(outputs, legal)
        if isinstance(distribution, Categorical):
            log_probs = distribution.log_probs
            q = jnp.minimum(*self._apply_critics(critic_params, actions, features))
            expected_q = sum_last_axis(jnp.exp(log_probs) * q)
            return expected_q, -sum_last_axis(jnp.exp(log_probs) * log_probs)
        raw_actions, log_probs = distribution.transform_noise(noise)
        q = jnp.minimum(*self._apply_critics(critic_params, actions, features, raw_actions))
        return q[:, 0], -log_probs

    def _compute_target_entropy(self, actions: Space, legal: jax.Array | None) -> ArrayLike:
        if not isinstance(actions, FiniteSpace):
            return -math.prod(actions.shape) if self.target_entropy is None else self.target_entropy
        maximum = math.log(actions.size) if legal is None else jnp.log(legal.sum(1, jnp.float32))
        if self.target_entropy is None:
            return _TARGET_ENTROPY_FRACTION * maximum
        return jnp.minimum(self.target_entropy, maximum)

    def update_networks(
        self, state: SACState, batch: ReplayBatch, key: jax.Array, progress: jax.Array
    ) -> tuple[SACState, Metrics]:
        """Take one gradient step each for the critics, the actor and the temperature."""
        policy = self.policy(state)
        actions = policy.action_space
        temperature = jnp.exp(state.log_temperature.params)
        noise = jax.random.normal(key, (2, *batch.raw_action.shape), jnp.float32)

        def compute_critic_loss(
            params: PyTree, inputs: tuple[ReplayBatch, jax.Array]
        ) -> tuple[jax.Array, Metrics]:
            batch, noise = inputs
            next_q, entropy = self.compute_soft_values(
                policy, state.target_params, batch.next_obs, batch.next_legal, noise
            )
            rewards = batch.reward / state.reward_scale
            targets = rewards + batch.discount * (next_q + temperature * entropy)
            features = policy.encode_observations(batch.obs)
            if isinstance(actions, FiniteSpace):
                q = self._apply_critics(params, actions, features)
                q = gather_action_scores(q, batch.raw_action)
            else:
                q = self._apply_critics(params, actions, features, batch.raw_action)[..., 0]
            loss = optax.l2_loss(q - targets).mean()
            return loss, {"value": q.mean() * state.reward_scale, "value_loss": loss}

        critics, metrics = self.apply_gradient_step(
            state.critics, compute_critic_loss, (batch, noise[0]), progress
        )

        def compute_actor_loss(params: PyTree, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
            new_policy = policy.replace(params=params)
            q, entropy = self.compute_soft_values(new_policy, critics.params, *inputs)
            return -(q + temperature * entropy).mean(), entropy.mean()

        actor, entropy = self.apply_gradient_step(
            state.actor, compute_actor_loss, (batch.obs, batch.legal, noise[1]), progress
        )

        def compute_temperature_loss(
            log_temperature: jax.Array, excess_entropy: jax.Array
        ) -> tuple[jax.Array, None]:
            return log_temperature * excess_entropy.mean(), None

        target_entropy = self._compute_target_entropy(actions, batch.legal)
        excess_entropy = jnp.atleast_1d(entropy - target_entropy)
        log_temperature, _ = self.apply_gradient_step(
            state.log_temperature, compute_temperature_loss, excess_entropy, progress
        )
        state = state._replace(
            actor=actor,
            critics=critics,
            log_temperature=log_temperature,
            target_params=self.update_target(state.target_params, critics.params),
        )
        return state, metrics | {"entropy": entropy, "temperature": temperature}

    def update(
        self, state: SACState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[SACState, Metrics]:
        rewards = experience.moves.reward
        replay = state.replay.add_steps(experience)
        state = state._replace(
            policy_template=state.policy_template.update_normalizer(experience.moves.obs),
            replay=None,  # type: ignore[arg-type]  # the loop below must not carry the buffer
            reward_scale=update_reward_scale(state.reward_scale, rewards, self.normalize_rewards),
            warmup_steps=jnp.maximum(state.warmup_steps - rewards.size, 0),
        )

        def train_step(
            step: jax.Array, carry: tuple[SACState, Metrics]
        ) -> tuple[SACState, Metrics]:
            state, _ = carry
            batch = self.sample_batch(replay, offset_key(key, 2 * step))
            return self.update_networks(state, batch, offset_key(key, 2 * step + 1), progress)

        missing_metrics: Metrics = dict.fromkeys(self.metrics, jnp.float32(jnp.nan))
        state, metrics = self.run_gradient_steps(
            train_step, (state, missing_metrics), self.is_learning(replay, state.warmup_steps)
        )
        return state._replace(replay=replay), metrics
