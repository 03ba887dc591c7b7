"""The base class of tabular agents that estimate the values of a fixed policy."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.tabular.action_selection import sample_weighted_action
from jaxrl.agents.tabular.base import TabularAgent, TabularState, create_index_policy
from jaxrl.backend.table_access import read_row
from jaxrl.core.env import Env
from jaxrl.core.keys import hash_key_to_uniform
from jaxrl.core.policy import TablePolicy
from jaxrl.models.mdp import MDP
from jaxrl.models.policies import tabulate_policy_with_fallback
from jaxrl.planning.tasks import Task, get_task
from jaxrl.runtime.array_types import PyTree


class PredictionAgent(TabularAgent):
    """A tabular agent that follows a fixed policy and learns its state values.

    Attributes:
        target_policy: The policy, in any form that `evaluate` takes. The default is uniform over
            the legal actions.
    """

    target_policy: PyTree = None

    is_control: ClassVar = False

    def fit_to_model(self, env: Env, mdp: MDP) -> Self:
        if getattr(self.target_policy, "timed", False):
            raise ValueError(
                "target_policy depends on the time, which a table of values ignores. "
                "Give a stationary policy."
            )
        policy, _ = tabulate_policy_with_fallback(mdp, self.target_policy, None)
        probabilities = policy.table if policy.stochastic else np.eye(mdp.num_actions)[policy.table]
        agent = self.replace(target_policy=probabilities)
        return super(PredictionAgent, agent).fit_to_model(env, mdp)

    def create_task(self, mdp: MDP) -> Task:
        return get_task(mdp).restrict_to_table(self.target_policy)

    def select_action(self, table: TabularState, key: jax.Array, state: jax.Array) -> jax.Array:
        probabilities = read_row(self.target_policy, state).astype(jnp.float32)
        return sample_weighted_action(probabilities, hash_key_to_uniform(key))

    def compute_expected_value(self, table: TabularState, state: jax.Array) -> jax.Array:
        return read_row(table.q, state)[0]

    def policy(self, state: TabularState) -> TablePolicy:
        """Return `target_policy`, over the state and action indices of the tabulated model."""
        return create_index_policy(self.target_policy, action_count=self.target_policy.shape[1])
