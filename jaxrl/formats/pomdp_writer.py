"""Writing Cassandra's `.pomdp` and `.mdp` models and `.alpha` value functions."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxrl.formats.archive import FORMAT_VERSION
from jaxrl.formats.files import PathLike, write_atomically
from jaxrl.formats.pomdp_reader import CassandraModel

_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_RESERVED_NAMES = {
    *("discount", "values", "states", "actions", "observations", "T", "O", "R", "uniform"),
    *("identity", "reward", "cost", "start", "include", "exclude", "reset"),
}


def write_pomdp(contents: CassandraModel, path: PathLike) -> None:
    """Write a model. Names that the format forbids become indices, and are listed in a comment."""
    sections = (_format_preamble, _format_transitions_and_rewards, _format_emissions)
    _write_lines(itertools.chain.from_iterable(section(contents) for section in sections), path)


def write_alpha(vectors: np.ndarray, actions: np.ndarray, path: PathLike) -> None:
    """Write each of `vectors` [K, S] as its index in `actions` [K], its values and a blank line."""
    pairs = zip(actions.tolist(), vectors, strict=True)
    _write_lines((f"{action}\n{_format_numbers(vector)}\n" for action, vector in pairs), path)


def _write_lines(lines: Iterable[str], path: PathLike) -> None:
    with write_atomically(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def _format_numbers(values: np.ndarray | float) -> str:
    """Format numbers exactly and without an exponent, which some readers reject."""
    return " ".join(np.format_float_positional(value, trim="0") for value in np.ravel(values))


def _format_preamble(contents: CassandraModel) -> Iterator[str]:
    yield f"# Written by jaxrl, format version {FORMAT_VERSION}"
    for name, value in contents.settings.items():
        if value:
            yield f"# jaxrl {name}: {int(value)}"
    if contents.discount is not None:
        yield f"discount: {_format_numbers(float(contents.discount))}"
    yield "values: reward"
    for axis, names in contents.names.items():
        if isinstance(names, int):
            yield f"{axis}: {names}"
        elif all(_VALID_NAME.fullmatch(name) and name not in _RESERVED_NAMES for name in names):
            yield f"{axis}: {' '.join(names)}"
        else:
            yield f"{axis}: {len(names)}  # {names!a}"
    if np.count_nonzero(contents.start) == 1 and contents.emissions is None:
        yield f"start: {contents.start.argmax()}"
    elif np.ptp(contents.start):
        yield f"start: {_format_numbers(contents.start)}"


def _format_transitions_and_rewards(contents: CassandraModel) -> Iterator[str]:
    transitions = contents.transitions
    num_actions = transitions.shape[0] // len(contents.start)
    any_observation = "" if contents.emissions is None else " : *"
    for row in range(transitions.shape[0]):
        pair = f"{row % num_actions} : {row // num_actions}"
        entries = slice(*transitions.indptr[row : row + 2])
        successors = transitions.indices[entries]
        for successor, probability in zip(successors, transitions.data[entries], strict=True):
            yield f"T: {pair} : {successor} {_format_numbers(probability)}"
        row_rewards = contents.rewards[entries]
        if not np.ptp(row_rewards):
            if row_rewards[0, 0]:
                yield f"R: {pair} : *{any_observation} {_format_numbers(row_rewards[0, 0])}"
            continue
        for successor, rewards in zip(successors, row_rewards, strict=True):
            if np.ptp(rewards):
                yield f"R: {pair} : {successor} {_format_numbers(rewards)}"
            else:
                yield f"R: {pair} : {successor}{any_observation} {_format_numbers(rewards[0])}"


def _format_emissions(contents: CassandraModel) -> Iterator[str]:
    if contents.emissions is not None:
        for action, state, observation in np.argwhere(contents.emissions):
            probability = _format_numbers(contents.emissions[action, state, observation])
            yield f"O: {action} : {state} : {observation} {probability}"
