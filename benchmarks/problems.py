"""The benchmark's problems, as the plain arrays that every solver is given."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy import ndimage

import jaxrl


class Problem(NamedTuple):
    """Transitions [S, A, S] or CSR [S*A, S], and rewards [S, A]."""

    transitions: object
    rewards: np.ndarray

    @property
    def is_dense(self):
        return isinstance(self.transitions, np.ndarray)

    @property
    def nbytes(self):
        matrix = self.transitions
        parts = [matrix] if self.is_dense else [matrix.data, matrix.indices, matrix.indptr]
        return sum(part.nbytes for part in [*parts, self.rewards])

    def backup(self, values, discount):
        """The Bellman operator in plain NumPy, to check answers with."""
        expected = self.transitions.reshape(self.rewards.size, -1) @ values
        return (self.rewards + discount * expected.reshape(self.rewards.shape)).max(1)

    def model(self):
        build = jaxrl.MDP.from_dense if self.is_dense else jaxrl.MDP.from_sparse
        return build(self.transitions, self.rewards)


def build_from_padded(successors, probabilities, rewards, merge=True):
    """A problem from successors and probabilities [S, A, K]."""
    indptr = np.arange(0, successors.size + 1, successors.shape[-1], dtype=np.int32)
    data = np.ascontiguousarray(np.broadcast_to(probabilities, successors.shape)).ravel()
    parts = (data, successors.astype(np.int32, copy=False).ravel(), indptr)
    matrix = scipy.sparse.csr_array(parts, shape=(rewards.size, len(rewards)))
    if merge:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Problem(matrix, rewards)


def dense(rng, states, actions=10):
    transitions = rng.random((states, actions, states))
    transitions /= transitions.sum(-1, keepdims=True)
    return Problem(transitions, rng.random((states, actions)))


def sparse(rng, states, actions=4, successors=5, merge=True):
    shape = (states, actions, successors)
    probabilities = rng.random(shape)
    probabilities /= probabilities.sum(-1, keepdims=True)
    targets = rng.integers(states, size=shape, dtype=np.int32)
    return build_from_padded(targets, probabilities, rng.random(shape[:2]), merge)


def maze(rng, side, walls=0.25, slip=0.2):
    """Random walls; each step costs 1 until an absorbing corner. Slips go sideways."""
    regions, _ = ndimage.label(rng.random((side, side)) >= walls)
    rows, columns = np.nonzero(regions == np.bincount(regions.ravel())[1:].argmax() + 1)
    states = np.arange(len(rows), dtype=np.int32)
    numbers = np.full((side + 2, side + 2), -1, np.int32)
    numbers[rows + 1, columns + 1] = states
    steps = ((-1, 0), (0, 1), (1, 0), (0, -1))
    moves = np.stack([numbers[rows + 1 + a, columns + 1 + b] for a, b in steps], axis=1)
    moves = np.where(moves < 0, states[:, None], moves)
    moves[-1] = states[-1]
    rewards = np.where(states == states[-1], 0.0, -1.0)[:, None].repeat(4, axis=1)
    successors = np.stack([np.roll(moves, turn, axis=1) for turn in (0, 1, -1)], axis=2)
    return build_from_padded(successors, [1 - slip, slip / 2, slip / 2], rewards)


def queue(rng, capacity, actions=5):
    """A nearly critical queue: pay for faster service, or for the customers who wait."""
    length = np.arange(capacity + 1)[:, None]
    arrival = 0.3
    service = np.linspace(0.25, 0.35, actions) + rng.uniform(0, 0.005)
    moves = np.clip(length + np.array([1, -1, 0]), 0, capacity)[:, None, :].repeat(actions, axis=1)
    probabilities = np.stack(np.broadcast_arrays(arrival, service, 1 - arrival - service), axis=1)
    effort = np.linspace(0, 1, actions) ** 2
    return build_from_padded(
        moves, probabilities, -(10 * (length / capacity) ** 2 + 200 * effort / capacity)
    )


def tandem(rng, capacity):
    """Two queues in series that share one server's effort: slowly mixing, and not banded."""
    side = capacity + 1
    first, second = np.divmod(np.arange(side**2), side)
    states = first * side + second
    arrive = np.where(first < capacity, states + side, states)
    advance = np.where((first > 0) & (second < capacity), states - side + 1, states)
    moves = np.stack([arrive, advance, np.where(second > 0, states - 1, states)], axis=1)
    fraction = np.array([0.3, 0.5, 0.7])
    arrival = 0.32 + rng.uniform(0, 0.01)
    probabilities = np.stack(
        [np.full(3, arrival), (1 - arrival) * fraction, (1 - arrival) * (1 - fraction)], 1
    )
    costs = (first + 1.5 * second)[:, None] / capacity + 0.1 * abs(fraction - 0.5)
    return build_from_padded(moves[:, None, :].repeat(3, axis=1), probabilities, -costs)


def racetrack(rng, track, crash, scale=1):
    """A built-in track with each cell enlarged, and one absorbing state for the finish."""
    cells = jaxrl.make("racetrack", track=track).track.cells.repeat(scale, 0).repeat(scale, 1)
    drawing = np.array(list(".#SF"))[cells]
    starts = np.argwhere(drawing == "S")
    drawing[tuple(rng.permutation(starts)[4:].T)] = "."
    env = jaxrl.make("racetrack", track=["".join(row) for row in drawing], crash=crash)
    mdp = jaxrl.tabulate(env)
    going = mdp.transitions.to_scipy()
    ending = mdp.ending_probabilities().reshape(-1, 1)
    blocks = [[going, ending], [None, np.ones((mdp.num_actions, 1))]]
    matrix = scipy.sparse.block_array(blocks, format="csr")
    matrix.sum_duplicates()
    return Problem(matrix, np.vstack([mdp.rewards, np.zeros(mdp.num_actions)]))


# name: (generator, its arguments, discounts)
SUITE = {
    "dense 500": (dense, (500,), (0.9, 0.999)),
    "dense 2,000": (dense, (2000,), (0.99,)),
    "dense 4,000": (dense, (4000,), (0.999,)),
    "sparse 10,000": (sparse, (10_000,), (0.9, 0.999)),
    "sparse 100,000": (sparse, (100_000,), (0.99,)),
    "sparse 1,000,000": (sparse, (1_000_000,), (0.99,)),
    "maze 100": (maze, (100,), (0.99,)),
    "maze 300": (maze, (300,), (0.9, 0.99, 0.999)),
    "queue 2,000": (queue, (2000,), (0.99,)),
    "queue 20,000": (queue, (20_000,), (0.9, 0.999)),
    "tandem 100": (tandem, (100,), (0.999,)),
    "racetrack L stop": (racetrack, ("L", "stop"), (0.9,)),
    "racetrack R restart": (racetrack, ("R", "restart"), (0.999,)),
    "racetrack O x3 stop": (racetrack, ("O", "stop", 3), (0.99,)),
    "racetrack R x3 restart": (racetrack, ("R", "restart", 3), (0.999,)),
}


def generate_problem(name, seed):
    generator, arguments, _ = SUITE[name]
    return generator(np.random.default_rng(seed), *arguments)
