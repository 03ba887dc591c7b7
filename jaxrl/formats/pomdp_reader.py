"""Reading Cassandra's `.pomdp` and `.mdp` format, in which later statements overwrite earlier."""

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl.formats.files import PathLike, read_text
from jaxrl.formats.kinds import CASSANDRA_SUFFIXES
from jaxrl.formats.pomdp_parser import AXES, NUMBER, Parser, Statement
from jaxrl.formats.sparse_builder import SparseRowBuilder
from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SUFFIXES = CASSANDRA_SUFFIXES
MAX_BYTES = 200_000_000
MAX_ASSIGNMENTS = 50_000_000

_SETTING = re.compile(r"^# jaxrl (horizon|max_steps|average): (\d+)\s*$", re.MULTILINE)
# The format's limit is 1e-5, which numbers printed with five decimals can just reach.
_ROW_TOLERANCE = 1.001e-5
# The format sets no limit for the start distribution.
_START_TOLERANCE = 1e-3


class CassandraModel(NamedTuple):
    """The model in a file.

    Attributes:
        names: For "states", "actions" and any "observations": a count or a list of names.
        discount: The discount factor, or None if the file has none.
        start: The start distribution [S].
        transitions: SciPy CSR [S * A, S], with row `s * A + a` and sorted columns.
        emissions: Observation probabilities [A, S, O], by next state. An MDP has None.
        rewards: For each entry of `transitions`, [N, O]; or [N, 1] if equal for all observations.
        settings: Any `horizon`, `max_steps` and `average`, which a file holds in a comment.
    """

    names: dict[str, Any]
    discount: float | None
    start: np.ndarray
    transitions: "csr_array"
    emissions: np.ndarray | None
    rewards: np.ndarray
    settings: dict[str, Any]


def read_pomdp(path: PathLike) -> CassandraModel:
    """Read a `.pomdp` or `.mdp` file.

    Raises:
        ValueError: The file is invalid or over a size limit. The message names the line.
        MemoryError: The model does not fit in memory.
    """
    text = read_text(path, MAX_BYTES)
    settings = {name: int(value) for name, value in _SETTING.findall(text[:1000])}
    parser = Parser(text, str(path))
    preamble, spans = parser.split_statements()
    for axis in ("states", "actions", "observations"):
        if axis in preamble:
            parser.declare_axis(preamble[axis])
        elif axis != "observations":
            parser.raise_error(-1, f"there is no `{axis}:` statement")
    sign = _read_reward_sign(parser, preamble.get("values"))
    discount = None
    if statement := preamble.get("discount"):
        (discount,) = parser.parse_numbers(statement.begin, statement.end, count=1, maximum=1)
    start = _read_start(parser, preamble.get("start"))
    transitions, emissions = _read_probabilities(parser, spans, start)
    rewards = sign * _read_rewards(parser, spans["r"], transitions) + 0.0  # -0.0 becomes 0.0
    return CassandraModel(parser.names, discount, start, transitions, emissions, rewards, settings)


def _read_reward_sign(parser: Parser, statement: Statement | None) -> int:
    if statement is None:
        return 1
    text = " ".join(parser.tokens[statement.begin : statement.end]).lower()
    if text.removesuffix("s") not in ("reward", "cost"):
        parser.raise_error(statement.begin, f"values must be reward or cost, not {text[:40]!r}")
    return 1 if text.startswith("reward") else -1


def _read_start(parser: Parser, statement: Statement | None) -> np.ndarray:
    num_states = parser.sizes["states"]
    if statement is None:
        return np.full(num_states, 1 / num_states)
    keyword, begin, end = statement
    tokens = parser.tokens[begin:end]
    if keyword == "start" and [token.lower() for token in tokens] == ["uniform"]:
        return np.full(num_states, 1 / num_states)
    is_numeric = keyword == "start" and all(map(NUMBER.fullmatch, tokens))
    is_index = len(tokens) == 1 and tokens[0].isdecimal() and (num_states > 1 or tokens == ["0"])
    if is_numeric and not is_index:
        probabilities = np.array(parser.parse_numbers(begin, end, num_states, 1 + _START_TOLERANCE))
        total = probabilities.sum()
        if abs(total - 1) > _START_TOLERANCE:
            parser.raise_error(begin, f"the start probabilities sum to {total:.8g}, not 1")
        return probabilities / total if abs(total - 1) > 1e-14 else probabilities
    is_listed = np.zeros(num_states, bool)
    for position in range(begin, end):
        is_listed[parser.parse_index(position, "states")] = True
    is_start = ~is_listed if keyword == "exclude" else is_listed
    if not is_start.any():
        parser.raise_error(begin, "the start excludes every state")
    return is_start / is_start.sum()


def _read_probabilities(
    parser: Parser, spans: dict[str, np.ndarray], start: np.ndarray
) -> tuple["csr_array", np.ndarray | None]:
    """Read the transitions [S * A, S] and any emissions [A, S, O]."""
    num_states = parser.sizes["states"]
    num_actions = parser.sizes["actions"]
    has_observations = "observations" in parser.names
    if len(spans["o"]) and not has_observations:
        parser.raise_error(spans["o"][0, 0], "there is no `observations:` statement")
    builders = {
        keyword: SparseRowBuilder(num_states * num_actions, parser.sizes[AXES[keyword][-1]])
        for keyword in ("t", "o")
    }
    row_count = 0
    for keyword, builder in builders.items():
        is_simple, indices, values = parser.parse_simple_statements(keyword, spans[keyword], 3)
        actions, states, columns = indices
        is_simple &= (columns >= 0) & (values >= 0) & (values <= 1)
        cells = (states * num_actions + actions, columns, values, spans[keyword][:, 0])
        builder.set_cells(*(array[is_simple] for array in cells))
        for begin, end in spans[keyword][~is_simple].tolist():
            row_count += _apply_statement(parser, builder, Statement(keyword, begin, end), start)
            if row_count > MAX_ASSIGNMENTS:
                message = f"wildcards set over the limit of {MAX_ASSIGNMENTS:,} rows"
                parser.raise_error(begin, message)
    transitions = _build_stochastic_matrix(parser, builders["t"], "transition")
    if not has_observations:
        return transitions, None
    require_memory(32 * num_states * num_actions * builders["o"].width, f"Reading {parser.path}")
    emissions = _build_stochastic_matrix(parser, builders["o"], "observation").toarray()
    return transitions, emissions.reshape(num_states, num_actions, -1).swapaxes(0, 1)


def _apply_statement(
    parser: Parser, builder: SparseRowBuilder, statement: Statement, start: np.ndarray
) -> int:
    """Apply a T or O statement, and return the number of rows that it set."""
    keyword, begin, end = statement
    indices, first = parser.parse_indices(keyword, begin, end)
    action, state, column = (*indices, None, None)[:3]
    num_states = parser.sizes["states"]
    num_actions = parser.sizes["actions"]
    width = builder.width
    states = np.arange(num_states) if state is None else np.array([state])
    actions = np.arange(num_actions) if action is None else np.array([action])
    rows = (states[:, None] * num_actions + actions).ravel()
    row_states = states.repeat(len(actions))

    shorthand = parser.tokens[first].lower() if end == first + 1 and len(indices) < 3 else ""
    if shorthand == "identity" and width == num_states:
        builder.set_rows(rows, np.zeros((1, 1)), 0, begin)
        builder.set_cells(rows, row_states, 1.0, first)
        return len(rows)
    values: np.ndarray | float
    if shorthand == "uniform":
        values = 1 / width
    elif shorthand == "reset" and keyword == "t":
        values = start
    else:
        count = (num_states * width, width, 1)[len(indices) - 1]
        numbers = parser.parse_numbers(first, end, count, 1 + _ROW_TOLERANCE)
        shape = (num_states, width)[len(indices) - 1 :]
        values = numbers[0] if count == 1 else np.reshape(numbers, shape)

    if column is not None:
        builder.set_cells(rows, column, values, begin)
    elif np.ndim(values) == 2:
        builder.set_rows(rows, np.asarray(values), row_states, first + row_states * width)
    else:
        builder.set_rows(rows, np.atleast_2d(values), 0, begin)
    return len(rows)


def _build_stochastic_matrix(parser: Parser, builder: SparseRowBuilder, kind: str) -> "csr_array":
    """Check that each row sums to 1 within the format's tolerance, and normalise it."""
    matrix = builder.to_csr(f"Reading the {kind}s of {parser.path}")
    sums = matrix.sum(1)
    errors = abs(sums - 1)
    if (is_invalid := errors > _ROW_TOLERANCE).any():
        row = int(is_invalid.argmax())
        state, action = divmod(row, parser.sizes["actions"])
        position = builder.positions[row]
        reason = f"sum to {sums[row]:.8g}, not 1" if position >= 0 else "are not given"
        parser.raise_error(
            position,
            f"the {kind} probabilities for action {parser.get_label('actions', action)!r} "
            f"and state {parser.get_label('states', state)!r} {reason}",
        )
    matrix.data /= np.where(errors > 1e-15, sums, 1).repeat(np.diff(matrix.indptr))
    return matrix


def _read_rewards(parser: Parser, spans: np.ndarray, transitions: "csr_array") -> np.ndarray:
    """Read the rewards [N, O or 1] of the N transitions that have nonzero probability."""
    num_states = parser.sizes["states"]
    num_actions = parser.sizes["actions"]
    num_observations = parser.sizes["observations"]
    row_offsets = transitions.indptr
    successors = transitions.indices
    rows = np.arange(len(row_offsets) - 1).repeat(np.diff(row_offsets))
    successor_order = np.argsort(successors, kind="stable")
    successor_offsets = successors[successor_order].searchsorted(np.arange(num_states + 1))

    def select_entries(action: int | None, state: int | None, successor: int | None) -> np.ndarray:
        if state is not None:
            entries = np.arange(
                row_offsets[state * num_actions], row_offsets[(state + 1) * num_actions]
            )
            if successor is not None:
                entries = entries[successors[entries] == successor]
        elif successor is not None:
            entries = successor_order[
                successor_offsets[successor] : successor_offsets[successor + 1]
            ]
        else:
            entries = np.arange(len(rows))
        return entries if action is None else entries[rows[entries] % num_actions == action]

    # Here a simple statement gives one reward to all entries of a state-action pair.
    simple = parser.parse_simple_statements("r", spans, 3 + ("observations" in parser.names))
    actions, states, *other_indices = simple.indices
    is_simple = simple.is_simple & (np.array(other_indices) == -1).all(0)
    simple_rows = np.where(is_simple, states * num_actions + actions, -1)

    rewards = np.zeros((len(rows), 1))
    for (begin, end), row, value in zip(
        spans.tolist(), simple_rows.tolist(), simple.values.tolist(), strict=True
    ):
        if row >= 0:
            rewards[row_offsets[row] : row_offsets[row + 1]] = value
            continue
        indices, first = parser.parse_indices("r", begin, end)
        action, state, successor, observation = (*indices, None, None, None)[:4]
        shape = (num_states, num_states, num_observations, 1)[len(indices) - 1 :]
        values = np.reshape(parser.parse_numbers(first, end, int(np.prod(shape))), shape[:-1])
        if rewards.shape[1] < num_observations and (observation is not None or values.ndim):
            purpose = f"Reading the rewards of {parser.path}"
            require_memory(32 * len(rows) * num_observations, purpose)
            rewards = rewards.repeat(num_observations, 1)
        entries = select_entries(action, state, successor)
        if values.ndim > 1:
            values = values[(rows[entries] // num_actions, successors[entries])[3 - values.ndim :]]
        rewards[entries, slice(None) if observation is None else observation] = values
    return rewards
