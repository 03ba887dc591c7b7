"""Small environments with known solutions, and an agent that compiles quickly."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.core.policy import TablePolicy
from jaxrl.core.states import States


class Probe(jaxrl.Env):
    """Two states and three actions, given by tables [2, 3], so that all probes share a program."""

    rewards: Any
    successors: Any
    ends: Any
    legal: Any
    max_steps = 4

    observation_space = jaxrl.Box(0, 1, (2,))
    action_space = jaxrl.Discrete(range(-1, 2))

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        index = (state, action + 1)
        reward = jnp.where(self.legal[index], self.rewards[index], jnp.nan)
        return self.successors[index], reward, self.ends[index]

    def observe(self, state):
        return jax.nn.one_hot(state, 2)

    def legal_actions(self, state):
        return self.legal[state]


def create_probe(rewards, successors=0, ends=False, legal=True, **settings):
    """Create a `Probe`, broadcasting each table to [2, 3]."""
    tables = {"rewards": (rewards, "float32"), "successors": (successors, "int32")}
    tables |= {"ends": (ends, bool), "legal": (legal, bool)}
    arrays = {n: jnp.broadcast_to(jnp.array(*table), (2, 3)) for n, table in tables.items()}
    return Probe(**arrays, **settings)


class Aim(jaxrl.Env):
    """One step, which costs the squared distance from (12 + side, -1), where side is -1 or 1."""

    discount = 1.0
    observation_space = jaxrl.Box(-1, 1, (1,))
    action_space = jaxrl.Box([10, -2], [14, 2])

    def reset(self, key):
        return jnp.where(jax.random.bernoulli(key, shape=(1,)), 1.0, -1.0)

    def step(self, key, state, action):
        cost = (action[0] - 12 - state[0]) ** 2 + (action[1] + 1) ** 2
        return state, jnp.where(self.action_space.contains(action), -cost, jnp.nan), True


class Arms(jaxrl.Env):
    """A two-armed bandit with `length` steps. Arm 1 pays `prize` plus noise, and arm 0 pays 0."""

    prize: float = 1.0
    noise: float = 0.1
    length: float = 1.0
    discount = 1.0
    observation_space = jaxrl.Discrete(1)
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, time, action):
        reward = action * (self.prize + self.noise * jax.random.uniform(key, minval=-1))
        return time + 1, reward, time + 1 >= self.length

    def observe(self, time):
        return jnp.int32(0)


class Averager(jaxrl.Agent):
    """Selects arms uniformly, and moves each arm's estimate by `rate` times its error."""

    rate: float = 0.5
    num_envs = 2
    num_steps = 2
    metrics: ClassVar = ("estimate", "progress")

    def init(self, key, spaces):
        return jnp.array([0.5, 0.0])

    def act(self, state, key, obs, legal, progress):
        return jax.random.bernoulli(key, shape=obs.shape).astype(jnp.int32), None

    def update(self, state, key, experience, progress):
        is_selected = experience.moves.action[..., None] == jnp.arange(2)
        errors = jnp.where(is_selected, experience.moves.reward[..., None] - state, 0)
        state += self.rate * errors.mean((0, 1))
        return state, {"estimate": state[1], "progress": progress}

    def policy(self, state):
        return TablePolicy(
            table=jax.nn.softmax(100 * state)[np.newaxis],
            states=States(space=Arms.observation_space),
            action_space=Arms.action_space,
        )
