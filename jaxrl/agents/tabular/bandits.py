"""Agents for bandits, which are problems in which every action ends the episode."""

from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.tabular.action_selection import sample_epsilon_greedy
from jaxrl.agents.tabular.base import TabularState
from jaxrl.agents.tabular.q_learning import QLearning
from jaxrl.agents.tabular.rates import ByVisits, Rate
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_row
from jaxrl.core.env import Env
from jaxrl.core.keys import offset_key
from jaxrl.models.mdp import MDP
from jaxrl.models.simulator import has_custom_sampler
from jaxrl.runtime.validation import require_known, require_positive

# Each proposal of the gamma sampler is accepted with probability at least 0.95.
_GAMMA_PROPOSAL_COUNT = 4


def is_bandit(mdp: MDP) -> bool:
    """Return whether every action of `mdp` ends the episode."""
    return bool(mdp.finished[mdp.transitions.to_scipy().indices].all())


class EpsilonGreedy(QLearning):
    """Selects the arm with the highest mean reward, or with probability `epsilon` a random arm."""

    discount: float | None = 1.0
    learning_rate: Rate = ByVisits()
    record_episodes: int | None = 0

    prefers_vmap: ClassVar = True

    def fit_to_model(self, env: Env, mdp: MDP) -> Self:
        if not is_bandit(mdp):
            raise ValueError(
                f"{type(self).__name__} is for bandits, in which every action ends the episode, "
                f"but {type(env).__name__} has longer episodes. Use QLearning, which takes the "
                "same hyperparameters."
            )
        return super().fit_to_model(env, mdp)


class UCB1(EpsilonGreedy):
    """Selects each arm once, and then maximises mean + sqrt(2 ln N / n) (Auer et al., 2002).

    Here n is the number of times that the arm was selected, and N is the total over all arms.
    """

    exploration: Literal["epsilon_greedy", "softmax", "ucb"] = "ucb"


class ThompsonSampling(EpsilonGreedy):
    """Selects each arm with the posterior probability that it is optimal (Thompson, 1933).

    Attributes:
        likelihood: "bernoulli", with a uniform prior, or "gaussian", with a flat prior. The
            default is "bernoulli" if every reward is 0 or 1, and "gaussian" otherwise.
        reward_noise: The standard deviation of the rewards, for "gaussian".
    """

    likelihood: Literal["bernoulli", "gaussian"] | None = None
    reward_noise: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known(self.likelihood, ("bernoulli", "gaussian", None), "likelihood")
        require_positive(self.reward_noise, "reward_noise")

    def list_unused_settings(self) -> set[str]:
        return {"exploration", "epsilon", "temperature", "ucb_scale"}

    def fit_to_model(self, env: Env, mdp: MDP) -> Self:
        rewards = mdp.outcome_rewards.weights if mdp.outcome_rewards else mdp.rewards[mdp.legal]
        is_binary = np.isin(rewards, (0, 1)).all() and not has_custom_sampler(env)
        if self.likelihood == "bernoulli" and not (0 <= rewards.min() <= rewards.max() <= 1):
            raise ValueError(
                f'likelihood="bernoulli" needs rewards from 0 to 1, not from {rewards.min():g} to '
                f'{rewards.max():g}. Use likelihood="gaussian".'
            )
        likelihood = self.likelihood or ("bernoulli" if is_binary else "gaussian")
        return super().fit_to_model(env, mdp).replace(likelihood=likelihood)

    def select_action(self, table: TabularState, key: jax.Array, state: jax.Array) -> jax.Array:
        means = read_row(table.q, state)
        counts = read_row(table.visits, state).astype(jnp.float32)
        if self.likelihood == "bernoulli":
            successes = counts * jnp.clip(means, 0, 1)
            # X / (X + Y) is Beta(a, b) for independent X ~ Gamma(a) and Y ~ Gamma(b).
            x, y = sample_gamma(key, 1 + jnp.stack([successes, counts - successes]))
            samples = x / (x + y)
        else:
            posterior_std = self.reward_noise * jax.lax.rsqrt(jnp.maximum(counts, 1e-20))
            samples = means + posterior_std * jax.random.normal(key, means.shape, jnp.float32)
        samples = prevent_fusion(jnp.where(means > -jnp.inf, samples, -jnp.inf))
        return sample_epsilon_greedy(samples, 0.0, jnp.float32(0.5))


def sample_gamma(key: jax.Array, concentrations: jax.Array) -> jax.Array:
    """Sample Gamma(a, 1) for each a >= 1 in `concentrations` (Marsaglia and Tsang, 2000).

    JAX's sampler loops until every proposal of a batch is accepted. This one makes a fixed number
    of proposals in parallel, and returns a - 1/3 if all are rejected (probability about 6e-6).
    """
    shape = (_GAMMA_PROPOSAL_COUNT, *concentrations.shape)
    scales = concentrations - 1 / 3
    normals = prevent_fusion(jax.random.normal(key, shape, jnp.float32))
    uniforms = jax.random.uniform(offset_key(key, 1), shape, jnp.float32)
    cubes = (1 + normals * jax.lax.rsqrt(9 * scales)) ** 3
    # A negative cube gives NaN, which rejects the proposal.
    is_accepted = jnp.log(uniforms) < normals**2 / 2 + scales * (1 - cubes + jnp.log(cubes))
    return scales * jnp.select(list(is_accepted), list(cubes), 1)
