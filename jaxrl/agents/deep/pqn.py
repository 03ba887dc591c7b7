"""Parallelised Q-networks (Gallici et al., 2024): Q(λ) with no replay or target network."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl.agents.agent import Experience, Metrics, Spaces
from jaxrl.agents.deep.base import DeepAgent, TrainState
from jaxrl.agents.deep.batches import (
    compute_next_values,
    flatten_steps,
    map_blocks,
    require_equal_minibatches,
    scan_minibatches,
)
from jaxrl.agents.deep.distributions import (
    compute_masked_max,
    convert_to_actions,
    gather_action_scores,
    sample_epsilon_greedy,
)
from jaxrl.agents.deep.policy import NetworkPolicy
from jaxrl.agents.deep.values import (
    interpolate_epsilon,
    update_reward_scale,
    validate_epsilon_schedule,
)
from jaxrl.core.env import Env
from jaxrl.core.returns import lambda_returns
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_probability


class PQNState(NamedTuple):
    """The policy without its `params`, and those parameters with their optimiser state."""

    policy_template: NetworkPolicy
    train_state: TrainState


class _RegressionBatch(NamedTuple):
    obs: PyTree
    raw_action: jax.Array
    target: jax.Array


class PQN(DeepAgent):
    """Q-learning on parallel instances, stabilised by layer normalisation (Gallici et al., 2024).

    The loss is (G - Q(s, a))^2 / 2, where the λ-return G bootstraps from max Q(s', ·).

    Attributes:
        num_epochs: The number of passes over each batch.
        num_minibatches: The number of gradient steps in each pass.
        td_lambda: The λ of the returns.
        epsilon_start: The initial probability of a random action.
        epsilon_end: The final probability of a random action.
        exploration_fraction: The fraction of the run over which that probability changes.
        normalize_rewards: Whether values are learned in units of the largest absolute reward.
    """

    num_envs: int = 32
    num_steps: int = 32
    num_epochs: int = 4
    num_minibatches: int = 8
    td_lambda: float = 0.95
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    exploration_fraction: float = 0.2
    normalize_rewards: bool = True

    metrics: ClassVar = ("value", "value_loss", "epsilon")
    is_data_parallel: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count(self.num_epochs, "num_epochs")
        require_count(self.num_minibatches, "num_minibatches")
        require_equal_minibatches(self.num_envs * self.num_steps, self.num_minibatches)
        require_probability(self.td_lambda, "td_lambda")
        validate_epsilon_schedule(self.epsilon_start, self.epsilon_end, self.exploration_fraction)

    def require_supported(self, env: Env) -> None:
        self.validate_action_space(env, allow_continuous=False)

    def init(self, key: jax.Array, spaces: Spaces) -> PQNState:
        policy = self.create_policy(key, spaces, "q", layer_norm=True)
        return PQNState(policy.replace(params=None), self.create_train_state(policy.params))

    def policy(self, state: PQNState) -> NetworkPolicy:
        return state.policy_template.replace(params=state.train_state.params)

    def compute_epsilon(self, progress: jax.Array) -> jax.Array:
        """Return the probability of a random action."""
        return interpolate_epsilon(
            self.epsilon_start, self.epsilon_end, self.exploration_fraction, progress
        )

    def act(
        self,
        state: PQNState,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        policy = self.policy(state)
        q = map_blocks(policy.compute_outputs, obs)
        raw_actions = sample_epsilon_greedy(key, q, legal, self.compute_epsilon(progress))
        return convert_to_actions(policy.action_space, raw_actions), (raw_actions, q)

    def update(
        self, state: PQNState, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[PQNState, Metrics]:
        transitions = experience.moves
        raw_actions, q = experience.notes
        policy = self.policy(state)
        scale = update_reward_scale(policy.value_scale, transitions.reward, self.normalize_rewards)
        next_values = compute_next_values(
            experience,
            compute_masked_max(q, experience.legal),
            lambda obs, legal: compute_masked_max(policy.compute_outputs(obs), legal),
        )
        scaled = transitions._replace(reward=transitions.reward / scale)
        targets = lambda_returns(scaled, next_values, jnp.asarray(self.discount), self.td_lambda)

        def compute_pqn_loss(params: PyTree, batch: _RegressionBatch) -> tuple[jax.Array, None]:
            q = policy.network.apply(params, policy.encode_observations(batch.obs))
            values = gather_action_scores(q, batch.raw_action)
            return optax.l2_loss(values, batch.target).mean(), None

        def train_step(train_state: TrainState, batch: _RegressionBatch) -> TrainState:
            train_state, _ = self.apply_gradient_step(
                train_state, compute_pqn_loss, batch, progress
            )
            return train_state

        batch = flatten_steps(_RegressionBatch(transitions.obs, raw_actions, targets))
        train_state = scan_minibatches(
            train_step, state.train_state, key, batch, self.num_epochs, self.num_minibatches
        )
        values = gather_action_scores(q, raw_actions)
        metrics = {
            "value": values.mean() * scale,
            "value_loss": optax.l2_loss(values, targets).mean(),
            "epsilon": self.compute_epsilon(progress),
        }
        template = state.policy_template.update_normalizer(transitions.obs)
        return PQNState(template.replace(value_scale=scale), train_state), metrics
