"""Plain reference solvers and small problems, sharing no code with the library."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxrl

METHODS = [
    "auto",
    "value_iteration",
    "policy_iteration",
    "modified_policy_iteration",
    "gauss_seidel",
]

FOREST = (
    np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0], [1, 0, 0], [1, 0, 0]]]),
    np.array([[0.0, 0], [0, 1], [4, 2]]),
)


def random_model(rng, states, actions, successors=None):
    """Transitions [S, A, S] and rewards [S, A]."""
    transitions = rng.random((states, actions, states)) + 0.01
    if successors:
        transitions *= rng.random(transitions.shape).argsort(-1) < successors
    return transitions / transitions.sum(-1, keepdims=True), rng.normal(size=(states, actions))


def as_csr(transitions):
    return scipy.sparse.csr_array(transitions.reshape(-1, len(transitions)))


def both_storages(transitions, rewards, **options):
    return [
        jaxrl.MDP.from_dense(transitions, rewards, axes="sas", **options),
        jaxrl.MDP.from_sparse(as_csr(transitions), rewards, **options),
    ]


def policy_values(transitions, rewards, discount, policy):
    """The values of action probabilities [S, A]."""
    chain = np.einsum("sa,saj->sj", policy, transitions)
    expected_rewards = (policy * np.where(policy > 0, rewards, 0)).sum(1)
    return np.linalg.solve(np.eye(len(chain)) - discount * chain, expected_rewards)


def optimal_values(transitions, rewards, discount):
    """Textbook policy iteration."""
    actions = rewards.argmax(1)
    states = np.arange(len(rewards))
    while True:
        values = policy_values(transitions, rewards, discount, np.eye(rewards.shape[1])[actions])
        q = rewards + discount * transitions @ values
        better = q.max(1) > q[states, actions] + 1e-12
        if not better.any():
            return values
        actions = np.where(better, q.argmax(1), actions)


def exact_values(transitions, rewards, discount):
    """The best of all policies that end or are discounted, in rational arithmetic."""
    size = len(rewards)
    best = [-np.inf] * len(rewards)
    for actions in itertools.product(*(np.flatnonzero(row > -np.inf) for row in rewards)):
        system = [
            [(s == j) - Fraction(discount) * Fraction(transitions[s, a, j]) for j in range(size)]
            + [Fraction(rewards[s, a])]
            for s, a in enumerate(actions)
        ]
        for i in range(size):
            if not system[i][i]:
                break
            system[i] = [x / system[i][i] for x in system[i]]
            for k in set(range(size)) - {i}:
                system[k] = [
                    x - system[k][i] * y for x, y in zip(system[k], system[i], strict=True)
                ]
        else:
            best = [max(old, row[-1]) for old, row in zip(best, system, strict=True)]
    return best


def true_error(values, exact):
    return max(
        abs(Fraction(value) - expected) for value, expected in zip(values, exact, strict=True)
    )


class Machine(jaxrl.FiniteEnv):
    """A machine that wears out, with a shelf of spares."""

    breakdown_cost: float = 20.0
    discount = 0.95

    states = jaxrl.Fields(wear=4, spares=3)
    actions = jaxrl.Fields(repair=2, order=2)

    def start(self):
        return {"wear": 0, "spares": 1}

    def legal(self, state, action):
        return (action.repair <= state.spares) & (state.spares + action.order <= 2)

    def outcomes(self, state, action):
        wear = jnp.where(action.repair, 0, state.wear)
        after = state.replace(wear=wear, spares=state.spares - action.repair + action.order)
        reward = 5 - wear - 3 * action.order - self.breakdown_cost * (wear == 3)
        worn = after.replace(wear=jnp.minimum(wear + 1, 3))
        return [jaxrl.Outcome(0.7, after, reward), jaxrl.Outcome(0.3, worn, reward)]


def machine_arrays(breakdown_cost=20.0):
    transitions = np.zeros((12, 4, 12))
    rewards = np.full((12, 4), -np.inf)
    for wear, spares, repair, order in itertools.product(range(4), range(3), range(2), range(2)):
        if repair <= spares and spares + order <= 2:
            state = wear * 3 + spares
            action = repair * 2 + order
            now = 0 if repair else wear
            left = spares - repair + order
            transitions[state, action, now * 3 + left] += 0.7
            transitions[state, action, min(now + 1, 3) * 3 + left] += 0.3
            rewards[state, action] = 5 - now - 3 * order - breakdown_cost * (now == 3)
    return transitions, rewards


class Camera(jaxrl.Env):
    """A tree of observations, and a dict for a state."""

    max_steps = 5
    observation_space = jaxrl.Tree(
        {
            "image": jaxrl.Box(0, 255, (4, 4, 3), np.uint8),
            "parts": (jaxrl.Discrete(6), jaxrl.Box(0, 1, (2,))),
        }
    )
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return {"time": 0, "position": jax.random.uniform(key, (2,))}

    def step(self, key, state, action):
        return {"time": state["time"] + 1, "position": state["position"] / 2}, 1.0, False

    def observe(self, state):
        image = jnp.full((4, 4, 3), 50 * state["time"], jnp.uint8)
        return {"image": image, "parts": (state["time"], state["position"])}


class Arrays(jaxrl.FiniteEnv):
    """Transitions [S, A, S], whose missing mass ends the episode, and rewards [S, A]."""

    transitions: np.ndarray
    rewards: np.ndarray

    states = property(lambda self: len(self.rewards))
    actions = property(lambda self: self.rewards.shape[1])

    def start(self):
        return jaxrl.Outcome(1 / self.states, jnp.arange(self.states))

    def legal(self, state, action):
        return jnp.asarray(self.rewards)[state, action] > -np.inf

    def outcomes(self, state, action):
        probabilities, reward = (
            jnp.asarray(x)[state, action] for x in (self.transitions, self.rewards)
        )
        rest = jnp.where(probabilities.sum() > 1 - 1e-9, 0, 1 - probabilities.sum())
        continuing = jaxrl.Outcome(probabilities, jnp.arange(self.states), reward)
        return [continuing, jaxrl.Outcome(rest, state, reward, True)]


def limit_of(chain):
    """The long-run average of a chain's powers."""
    lazy = (np.eye(len(chain)) + chain) / 2
    for _ in range(18):
        lazy = lazy @ lazy
    return np.where(lazy > 1e-12, lazy, 0)


def gain_and_bias(chain, rewards):
    limit = limit_of(chain)
    gain = limit @ rewards
    return gain, np.linalg.solve(np.eye(len(chain)) - chain + limit, rewards - gain)


def total_reward(chain, rewards):
    """The undiscounted values of a chain in which no endless loop gains."""
    gain, bias = gain_and_bias(chain, rewards)
    return np.where(gain < -1e-9, -np.inf, bias)


def chain_of(transitions, rewards, actions):
    states = np.arange(len(rewards))
    return transitions[states, actions], rewards[states, actions]


def best_of_all(transitions, rewards, compute_values):
    """The highest `worth(chain, rewards)` [S] over every deterministic policy."""
    policies = itertools.product(*(np.flatnonzero(row > -np.inf) for row in rewards))
    return np.max([compute_values(*chain_of(transitions, rewards, p)) for p in policies], axis=0)


def tangled_model(rng, states=6, actions=2):
    """Few successors and small whole rewards, so that cycles, traps and ties are common."""
    transitions = np.zeros((states, actions, states))
    for row in np.ndindex(states, actions):
        reach = np.clip(row[0] + rng.integers(-1, 3, rng.integers(1, 3)), 0, states - 1)
        np.add.at(transitions[row], reach, rng.dirichlet(np.full(len(reach), 5.0)))
    rewards = rng.integers(-2, 3, (states, actions)).astype(float)
    rewards[rng.random(states) < 0.3, 1] = -np.inf
    return transitions, rewards
