"""The syntax of Cassandra's format: tokens, statements, names, indices and numbers.

A position is an index into the file's tokens. Each colon is a token.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from jaxrl.runtime.validation import require_known

MAX_PAIRS = 10_000_000
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# The axes that a transition, observation or reward statement indexes.
AXES = {
    "t": ("actions", "states", "states"),
    "o": ("actions", "states", "observations"),
    "r": ("actions", "states", "states", "observations"),
}

_TOKEN = re.compile(r"[^\s:]+|:")
# A sign that is separated from its number. After a colon it is a name.
_DETACHED_SIGN = re.compile(r"([^\s:]\s+)([-+])(\s+)(?=[\d.])")
_PREAMBLE = ("discount", "values", "states", "actions", "observations", "start")
_KEYWORDS = (*AXES, *_PREAMBLE, "include", "exclude")
_COLON_CODE = 0
_MAX_MAGNITUDE = 1e30  # a sampled reward is float32
_WILDCARD = -1
_INVALID_INDEX = -2


class Statement(NamedTuple):
    """A lower-case keyword, and the range of positions after its colon."""

    keyword: str
    begin: int
    end: int


class SimpleStatements(NamedTuple):
    """The bulk parse of N statements. `indices` and `values` are valid where `is_simple`.

    Attributes:
        is_simple: Whether a statement [N] has the expected number of indices, of which the first
            two are not `*`, followed by one number.
        indices: For each axis, the index [N], with -1 for `*`.
        values: The number [N].
    """

    is_simple: np.ndarray
    indices: list[np.ndarray]
    values: np.ndarray


class Parser:
    """The tokens of one file, and the axes that have been declared so far.

    Attributes:
        names: For each declared axis, its size or its list of names.
        sizes: The size of each declared axis. There is 1 observation unless declared otherwise.
    """

    def __init__(self, text: str, path: str) -> None:
        self.path = path
        self._text = re.sub(r"#[^\r\n]*", "", text).rstrip("\x1a\0")
        if re.search(r"[-+]\s", self._text):
            self._text = _DETACHED_SIGN.sub(r"\1\3\2", self._text)
        self.tokens = self._text.replace(":", " : ").split()
        self._distinct_tokens = list(dict.fromkeys([":", *self.tokens]))
        token_codes = {token: code for code, token in enumerate(self._distinct_tokens)}
        self._codes = np.fromiter(map(token_codes.__getitem__, self.tokens), np.int32)
        self.names: dict[str, int | list[str]] = {}
        self.sizes = {"observations": 1}
        self._name_indices: dict[str, dict[str, int]] = {}

    def raise_error(self, position: int, message: str) -> NoReturn:
        """Raise a `ValueError` that names the line of `position`, unless that is negative."""
        if position < 0:
            raise ValueError(f"{self.path}: {message}.")
        token = next(itertools.islice(_TOKEN.finditer(self._text), position, None))
        line_number = 1 + len(re.findall(r"\r\n?|\n", self._text[: token.start()]))
        raise ValueError(f"{self.path}, line {line_number:,}: {message}.") from None

    def _map_tokens(self, convert: Callable[[str], float], positions: np.ndarray) -> np.ndarray:
        """Apply `convert` to the tokens at `positions`, with one call per distinct token."""
        codes = self._codes.take(positions, mode="clip")
        used_codes = np.flatnonzero(np.bincount(codes))
        results = np.zeros(len(self._distinct_tokens))
        results[used_codes] = [convert(self._distinct_tokens[code]) for code in used_codes.tolist()]
        return np.asarray(results[codes])

    def split_statements(self) -> tuple[dict[str, Statement], dict[str, np.ndarray]]:
        """Split the tokens into statements.

        Returns:
            The preamble's statements by keyword, with `include` and `exclude` under "start"; and,
            for each key of `AXES`, the begin and end positions [N, 2] of its statements.
        """
        tokens = self.tokens
        colons = np.flatnonzero(self._codes[1:] == _COLON_CODE) + 1
        # The other colons follow an index.
        colons = colons[(colons < 2) | (self._codes[colons - 2] != _COLON_CODE)]
        kinds = self._map_tokens(
            lambda token: (*_KEYWORDS, token.lower()).index(token.lower()), colons - 1
        ).astype(int)
        has_two_keywords = np.isin(kinds, [_KEYWORDS.index("include"), _KEYWORDS.index("exclude")])
        heads = colons - 1 - has_two_keywords
        invalid = [] if not tokens or heads[:1].tolist() == [0] else [0]
        invalid += [head + 1 for head in heads[has_two_keywords] if tokens[head].lower() != "start"]
        for position in [*invalid, *heads[kinds == len(_KEYWORDS)][:1]]:
            self.raise_error(position, f"{tokens[position][:40]!r} does not begin a statement")

        begins = colons + 1
        ends = np.append(heads, len(tokens))[1:]
        preamble: dict[str, Statement] = {}
        for index in np.flatnonzero((kinds >= len(AXES)) | (begins >= ends)):
            statement = Statement(_KEYWORDS[kinds[index]], int(begins[index]), int(ends[index]))
            keyword, begin, end = statement
            key = "start" if keyword in ("include", "exclude") else keyword
            if begin >= end:
                self.raise_error(begin - 1, f"{keyword} is empty")
            if key in preamble:
                self.raise_error(begin - 1, f"{keyword} is given twice")
            preamble[key] = statement
        spans = np.stack([begins, ends], 1)
        return preamble, {keyword: spans[kinds == kind] for kind, keyword in enumerate(AXES)}

    def declare_axis(self, statement: Statement) -> None:
        """Record the size and any names of the states, actions or observations."""
        axis, begin, end = statement
        names = self.tokens[begin:end]
        if len(names) == 1 and NUMBER.fullmatch(names[0]):
            if not (names[0].isdecimal() and 0 < float(names[0]) <= MAX_PAIRS):
                self.raise_error(begin, f"the number of {axis} must be from 1 to {MAX_PAIRS:,}")
            self.names[axis] = self.sizes[axis] = int(names[0])
        else:
            self.names[axis] = names
            self.sizes[axis] = len(names)
            self._name_indices[axis] = {name: index for index, name in enumerate(names)}
            self._validate_names(axis, names, begin)
        if self.sizes["states"] * self.sizes.get("actions", 1) > MAX_PAIRS:
            self.raise_error(begin, f"states times actions is over the limit of {MAX_PAIRS:,}")

    def _validate_names(self, axis: str, names: list[str], begin: int) -> None:
        for index, name in enumerate(names):
            next_name = "".join(names[index + 1 : index + 2]).lower()
            # "start" is a valid name unless the next token continues a start statement.
            is_start = next_name in ("uniform", "include", "exclude") or "." in next_name
            if name in _PREAMBLE and (name != "start" or is_start):
                self.raise_error(begin + index, f"{name!r} is a keyword. Is its colon missing?")
            if self._name_indices[axis][name] != index or name in ("*", ":"):
                self.raise_error(
                    begin + index, f"{name!r} cannot name two {axis}, or is not a name"
                )

    def get_label(self, axis: str, index: int) -> str | int:
        """Return the name at `index` on `axis`, or `index` if the axis has no names."""
        names = self.names[axis]
        return index if isinstance(names, int) else names[index]

    def parse_index(self, position: int, axis: str) -> int | None:
        """Return the index on `axis` of the name or numeral at `position`, or None for `*`."""
        token = self.tokens[position]
        index = self._convert_index(axis, token)
        if index != _INVALID_INDEX:
            return None if index == _WILDCARD else index
        try:
            require_known(token, self._name_indices.get(axis) or [token], axis.removesuffix("s"))
        except ValueError as error:
            self.raise_error(position, f"u{str(error)[1:-1]}")  # "Unknown ..." as a clause
        self.raise_error(
            position, f"the {axis} are 0 to {self.sizes[axis] - 1}, not {token[:40]!r}"
        )

    def _convert_index(self, axis: str, token: str) -> int:
        if (index := self._name_indices.get(axis, {}).get(token)) is not None:
            return index
        if token.isdecimal() and float(token) < self.sizes[axis]:
            return int(token)
        return _WILDCARD if token == "*" else _INVALID_INDEX

    def parse_indices(self, keyword: str, begin: int, end: int) -> tuple[list[int | None], int]:
        """Return a statement's indices, with None for `*`, and the position of its first number."""
        axes = AXES[keyword]
        indices = [self.parse_index(begin, "actions")]
        while begin + 1 < end and self.tokens[begin + 1] == ":":
            if begin + 3 == end and len(indices) == len(axes):
                return indices, begin + 2  # POMDPFiles.jl writes a colon before the number
            if begin + 2 == end or len(indices) == len(axes):
                self.raise_error(begin + 1, f"{keyword.upper()} has a colon too many")
            begin += 2
            indices.append(self.parse_index(begin, axes[len(indices)]))
        return indices, begin + 1

    def parse_numbers(
        self, begin: int, end: int, count: int, maximum: float | None = None
    ) -> list[float]:
        """Return exactly `count` numbers, which must be from 0 to `maximum` if that is given."""
        tokens = self.tokens[begin:end]
        for offset, token in enumerate(tokens):
            if not NUMBER.fullmatch(token):
                self.raise_error(begin + offset, f"{token[:40]!r} is not a number")
        if len(tokens) != count:
            position = begin + count if len(tokens) > count else end - 1
            self.raise_error(
                position, f"the statement needs {count:,} numbers, and has {len(tokens):,}"
            )
        numbers = list(map(float, tokens))
        low = -_MAX_MAGNITUDE if maximum is None else 0
        high = _MAX_MAGNITUDE if maximum is None else maximum
        if min(numbers) < low or max(numbers) > high:
            offset = next(i for i, number in enumerate(numbers) if not low <= number <= high)
            self.raise_error(begin + offset, f"{tokens[offset]} is outside {low:.2g} to {high:.2g}")
        return numbers

    def parse_simple_statements(
        self, keyword: str, spans: np.ndarray, index_count: int
    ) -> SimpleStatements:
        """Parse with array operations the statements that have `index_count` indices and a number.

        Most statements of a large file have this form.

        Args:
            keyword: A key of `AXES`.
            spans: The begin and end positions [N, 2] of the statements.
            index_count: The expected number of indices.
        """
        begins, ends = spans.T
        values = self._map_tokens(
            lambda token: float(token) if NUMBER.fullmatch(token) else np.nan, ends - 1
        )
        has_all_indices = index_count == len(AXES[keyword])
        has_final_colon = (self._codes[ends - 2] == _COLON_CODE) & has_all_indices
        is_simple = ends - begins == 2 * index_count + has_final_colon
        is_simple &= abs(values) <= _MAX_MAGNITUDE
        indices = []
        for level, axis in enumerate(AXES[keyword][:index_count]):
            positions = begins + 2 * level
            convert = functools.partial(self._convert_index, axis)
            indices.append(self._map_tokens(convert, positions).astype(int))
            is_simple &= indices[-1] >= (_WILDCARD if level > 1 else 0)
            if level < index_count - 1:
                is_simple &= self._codes.take(positions + 1, mode="clip") == _COLON_CODE
        return SimpleStatements(is_simple, indices, values)
