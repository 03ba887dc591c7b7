"""Tic-tac-toe, with the opponent as part of the environment."""

import enum
import functools
import operator
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Discrete, Fields
from jaxrl.core.states import States
from jaxrl.core.struct import Struct
from jaxrl.envs.drawing import draw_grid
from jaxrl.models.build import AxisLabels
from jaxrl.models.policies import tabulate_policy
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_known

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The player to move observes their own marks as x.
Mark = enum.IntEnum("Mark", "empty x o", start=0)
_BOARD = Fields(**{f"cell_{cell}": Mark for cell in range(9)})
_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_ONE_HOT = np.eye(9, dtype=np.int32)
_WIN_REWARD = 10


class Opponent(Struct):
    """An opponent's move probabilities `chances` [3^9, 9], valid for the first player `first`."""

    chances: Array
    first: str
    name: str

    def __repr__(self) -> str:
        return self.name


class TicTacToe(FiniteEnv):
    """Play x on cells 0 to 8, row by row. A win pays 10, a loss -10 and a draw 0.

    Attributes:
        opponent: "random", "perfect" (uniform over the best moves), or any policy for this
            problem. It is shown the board with its own marks as x.
        first: Who starts: "agent", "opponent", or "either" by a coin flip.
    """

    opponent: Any = "random"
    first: Literal["agent", "opponent", "either"] = "agent"
    discount = 1.0

    states = _BOARD
    actions = 9

    def __post_init__(self) -> None:
        require_known(self.first, ("agent", "opponent", "either"), "first player")
        if not isinstance(self.opponent, Opponent):
            is_named = isinstance(self.opponent, str)
            first = "either" if is_named else self.first
            name = repr(self.opponent) if is_named else "<policy>"
            probabilities = _compute_move_probabilities(self.opponent, first)
            vars(self)["opponent"] = Opponent(chances=probabilities, first=first, name=name)
        elif self.opponent.first not in (self.first, "either"):
            raise ValueError(
                f"The opponent policy was tabulated for first={self.opponent.first!r}. To use "
                f"first={self.first!r}, pass `opponent` again too."
            )

    def _list_replies(self, board: Array) -> tuple[Array, Array]:
        """Return the opponent's move probabilities [9] and the resulting boards [9, 9]."""
        probabilities = jnp.asarray(self.opponent.chances)[_BOARD.number(_swap_marks(board))]
        return probabilities, board + Mark.o * _ONE_HOT * (board == Mark.empty)

    def start(self) -> list[Outcome]:
        agent_probability = {"agent": 1, "opponent": 0, "either": 0.5}[self.first]
        empty = jnp.zeros(9, jnp.int32)
        probabilities, boards = self._list_replies(empty)
        return [
            Outcome(agent_probability, empty),
            Outcome((1 - agent_probability) * probabilities, boards),
        ]

    def legal(self, state: PyTree, action: jax.Array) -> jax.Array:
        return jnp.stack(state)[action] == Mark.empty

    def outcomes(self, state: PyTree, action: jax.Array) -> list[Outcome]:
        board = jnp.where(jnp.arange(9) == action, Mark.x, jnp.stack(state))
        has_won = _has_line(board, Mark.x)
        is_over = has_won | (board != Mark.empty).all()
        probabilities, boards = self._list_replies(board)
        has_lost = _has_line(boards, Mark.o)
        terminated = has_lost | (boards != Mark.empty).all(-1)
        return [
            Outcome(is_over, board, _WIN_REWARD * has_won, True),
            Outcome(probabilities * ~is_over, boards, -_WIN_REWARD * has_lost, terminated),
        ]

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_grid(axes, np.zeros((3, 3)), {}, None)
        for cell, mark in enumerate(state):
            axes.text(cell % 3, cell // 3, " XO"[mark], size=28, ha="center", va="center")


def _swap_marks(boards: Array) -> Array:
    return -boards % 3


def _has_line(boards: Array, mark: int) -> Array:
    is_marked = boards == mark
    lines = (is_marked[..., a] & is_marked[..., b] & is_marked[..., c] for a, b, c in _LINES)
    return functools.reduce(operator.or_, lines)


@functools.cache
def _enumerate_boards() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all boards [3^9, 9], their legal moves, and each move's board for the other player."""
    boards = _BOARD.element(np.arange(_BOARD.size))
    is_over = _has_line(boards, Mark.x) | _has_line(boards, Mark.o)
    legal = (boards == Mark.empty) & ~is_over[:, None]
    return boards, legal, _BOARD.number(_swap_marks(boards[:, None] + _ONE_HOT * legal[..., None]))


def _compute_move_probabilities(player: Any, first: str) -> np.ndarray:
    boards, legal, successors = _enumerate_boards()
    if not isinstance(player, str):
        return _tabulate_opponent(player, first)
    require_known(player, ("random", "perfect"), "opponent")
    if player == "perfect":
        terminal_values = -_has_line(boards, Mark.o).astype(int)
        values = terminal_values
        for _ in range(9):
            q = np.where(legal, -values[successors], -2)
            values = np.where(legal.any(1), q.max(1), terminal_values)
        legal = legal & (q == values[:, None])
    return legal / np.maximum(legal.sum(1, keepdims=True), 1)


def _tabulate_opponent(policy: Any, first: str) -> np.ndarray:
    """Return the policy's move probabilities on the boards that it can reach, breadth first."""
    boards, legal, successors = _enumerate_boards()
    table = np.zeros(legal.shape)
    frontier: Any = {"agent": successors[0], "opponent": [0], "either": [0, *successors[0]]}[first]
    while len(frontier := np.intersect1d(frontier, np.flatnonzero(legal.any(1)))):
        names = AxisLabels(States(space=_BOARD, subset=boards[frontier]), Discrete(9))
        tabulated = tabulate_policy(names, legal[frontier], policy, None)
        table[frontier] = tabulated.table if tabulated.stochastic else _ONE_HOT[tabulated.table]
        agent_boards = successors[frontier][table[frontier] > 0]
        frontier = successors[agent_boards][legal[agent_boards]]
    return table
