"""Stores a finite problem's action masks in a learned policy, so that it acts without them."""

import math
from typing import Any

import jax
import numpy as np

from jaxrl.core.batch import refresh_env
from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.policy import Policy
from jaxrl.core.states import States
from jaxrl.models.mdp import MDP

# The limit over all trials of a run. Above it, a policy needs the mask from its caller.
_MAX_MASK_ENTRIES = 2**28


def attach_legal_actions(policy: Policy, envs: list[Env]) -> Policy:
    """Return `policy` with the masks [..., S, A] of `envs`, if it uses masks and they fit.

    Args:
        policy: A batch with an axis for each swept name, and then one for seeds.
        envs: The environment of each setting.
    """
    first_env = envs[0]
    batch_shape = policy.batch_shape
    if not getattr(policy, "masked", False) or not isinstance(first_env, MDP | FiniteEnv):
        return policy
    if isinstance(first_env, MDP):
        states = first_env.states
        state_count = len(states)
    else:
        states = States(space=first_env.observation_space)
        state_count = states.space.size
    if state_count * first_env.action_space.size * math.prod(batch_shape) > _MAX_MASK_ENTRIES:
        return policy
    distinct_envs: dict[int, Any] = {id(env): env for env in envs}
    for env in distinct_envs.values():
        refresh_env(env)
    masks = {
        env_id: env.legal if isinstance(env, MDP) else _compute_masks(env, states.elements())
        for env_id, env in distinct_envs.items()
    }
    legal = np.stack([masks[id(env)] for env in envs])
    legal = legal.reshape(*batch_shape[:-1], 1, state_count, -1)
    if legal.all():
        return policy.replace(masked=False)
    return policy.replace(
        legal=np.broadcast_to(legal, batch_shape + legal.shape[-2:]),
        states=jax.tree.map(lambda leaf: np.broadcast_to(leaf, batch_shape + leaf.shape), states),
    )


@jax.jit
def _compute_masks(env: FiniteEnv, states: np.ndarray) -> jax.Array:
    return jax.lax.map(env.legal_actions, states, batch_size=4096)
