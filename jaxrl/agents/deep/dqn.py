"""Deep Q-networks (Mnih et al., 2015), with double, dueling and n-step options."""

from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.agent import Experience, Metrics, Spaces
from jaxrl.agents.deep.base import TrainState
from jaxrl.agents.deep.distributions import (
    compute_masked_argmax,
    compute_masked_max,
    convert_to_actions,
    gather_action_scores,
    sample_epsilon_greedy,
)
from jaxrl.agents.deep.policy import NetworkPolicy
from jaxrl.agents.deep.replay import ReplayAgent, ReplayBatch, ReplayBuffer
from jaxrl.agents.deep.values import (
    interpolate_epsilon,
    update_reward_scale,
    validate_epsilon_schedule,
)
from jaxrl.core.env import Env
from jaxrl.core.keys import offset_key
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_positive

# The mean action value and the loss of one gradient step.
type _StepMetrics = tuple[jax.Array, jax.Array]


class DQNState(NamedTuple):
    """The state of `DQN`.

    Attributes:
        policy_template: The policy without its `params`, which are in `train_state`.
        train_state: The parameters and optimiser state of the online network.
        target_params: The parameters of the target network.
        replay: The replay buffer.
        warmup_steps: The number of steps that remain until learning starts.
        target_age: The number of steps since the last update of the target network.
    """

    policy_template: NetworkPolicy
    train_state: TrainState
    target_params: PyTree
    replay: ReplayBuffer
    warmup_steps: jax.Array
    target_age: jax.Array


class DQN(ReplayAgent):
    """Q-learning with experience replay and a target network (Mnih et al., 2015).

    The loss is (r + discount * max Q_target(s', ·) - Q(s, a))^2 / 2, extended to `n_step` rewards.

    Attributes:
        target_update_interval: The number of steps between updates of the target network.
        epsilon_start: The initial probability of a random action.
        epsilon_end: The final probability of a random action.
        exploration_fraction: The fraction of the run over which that probability changes.
        double: Whether the online network selects the next action that the target network
            evaluates (van Hasselt et al., 2016).
        dueling: Whether the network has separate outputs for the state value and the advantages
            (Wang et al., 2016).
    """

    num_envs: int = 8
    tau = 1.0
    n_step: int = 3
    learning_rate = 2e-3
    target_update_interval: float = 500
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    exploration_fraction: float = 0.2
    double: bool = True
    dueling: bool = False

    metrics: ClassVar = ("value", "value_loss", "epsilon")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_epsilon_schedule(self.epsilon_start, self.epsilon_end, self.exploration_fraction)
        require_positive(self.target_update_interval, "target_update_interval")

    def require_supported(self, env: Env) -> None:
        self.validate_action_space(env, allow_continuous=False)

    def init(self, key: jax.Array, spaces: Spaces) -> DQNState:
        policy = self.create_policy(key, spaces, "q", dueling=self.dueling)
        return DQNState(
            policy_template=policy.replace(params=None),
            train_state=self.create_train_state(policy.params),
            target_params=policy.params,
            replay=self.create_replay_buffer(spaces),
            warmup_steps=jnp.int32(self.learning_starts),
            target_age=jnp.int32(0),
        )

    def policy(self, state: DQNState) -> NetworkPolicy:
        return state.policy_template.replace(params=state.train_state.params)

    def compute_epsilon(self, progress: jax.Array) -> jax.Array:
        """Return the probability of a random action."""
        return interpolate_epsilon(
            self.epsilon_start, self.epsilon_end, self.exploration_fraction, progress
        )

    def act(
        self,
        state: DQNState,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        q = self.policy(state).compute_outputs(obs)
        raw_actions = sample_epsilon_greedy(key, q, legal, self.compute_epsilon(progress))
        return convert_to_actions(state.policy_template.action_space, raw_actions), raw_actions

    def compute_td_targets(
        self, batch: ReplayBatch, next_q: jax.Array, next_target_q: jax.Array
    ) -> jax.Array:
        """Compute r + discount * Q_target(s', a') for the best legal action a'.

        Args:
            batch: B transitions.
            next_q: The online network's values [B, A] of the next observations.
            next_target_q: The target network's values [B, A] of the next observations.

        Returns:
            The targets [B].
        """
        chex.assert_rank([next_q, next_target_q], 2)
        if self.double:
            next_actions = compute_masked_argmax(next_q, batch.next_legal)
            next_values = gather_action_scores(next_target_q, next_actions)
        else:
            next_values = compute_masked_max(next_target_q, batch.next_legal)
        return batch.reward + batch.discount * next_values

    def update(
        self, state: DQNState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[DQNState, Metrics]:
        rewards = experience.moves.reward
        policy = state.policy_template
        scale = update_reward_scale(policy.value_scale, rewards, self.normalize_rewards)
        policy = policy.update_normalizer(experience.moves.obs).replace(value_scale=scale)
        replay = state.replay.add_steps(experience)
        warmup_steps = jnp.maximum(state.warmup_steps - rewards.size, 0)

        def compute_dqn_loss(params: PyTree, batch: ReplayBatch) -> tuple[jax.Array, _StepMetrics]:
            next_features = policy.encode_observations(batch.next_obs)
            targets = self.compute_td_targets(
                batch._replace(reward=batch.reward / scale),
                policy.network.apply(jax.lax.stop_gradient(params), next_features),
                policy.network.apply(state.target_params, next_features),
            )
            q = policy.network.apply(params, policy.encode_observations(batch.obs))
            values = gather_action_scores(q, batch.raw_action)
            loss = optax.l2_loss(values, targets).mean()
            return loss, (values.mean(), loss)

        def train_step(
            step: jax.Array, carry: tuple[TrainState, _StepMetrics]
        ) -> tuple[TrainState, _StepMetrics]:
            train_state, _ = carry
            batch = self.sample_batch(replay, offset_key(key, step))
            return self.apply_gradient_step(train_state, compute_dqn_loss, batch, progress)

        missing = jnp.float32(jnp.nan)
        train_state, (value, loss) = self.run_gradient_steps(
            train_step,
            (state.train_state, (missing, missing)),
            self.is_learning(replay, warmup_steps),
        )

        target_age = state.target_age + rewards.size
        interval = jnp.ceil(self.target_update_interval).astype(jnp.int32)
        target_params = self.update_target(
            state.target_params, train_state.params, target_age >= interval
        )
        epsilon = self.compute_epsilon(progress)
        metrics = {"value": value * scale, "value_loss": loss, "epsilon": epsilon}
        target_age = target_age % interval
        state = DQNState(policy, train_state, target_params, replay, warmup_steps, target_age)
        return state, metrics
