"""TOML, with a limit on nesting: the parser is recursive, and quadratic in a key's parts."""

import re
import tomllib
from typing import Any

_MAX_DEPTH = 32
# Strings and comments, which may be unterminated, and then the punctuation outside them.
_TOKEN = re.compile(
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#.*|[\[\]{}.,=\n]"
)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse a TOML document and return its top-level table.

    Raises:
        ValueError: The document is invalid, or is nested too deeply.
    """
    depth = 0
    dot_count = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] not in "\"'#":
            depth += (token in "[{") - (token in "]}")
            dot_count = dot_count + 1 if token == "." else 0
        if depth + dot_count > _MAX_DEPTH:
            line_number = text.count("\n", 0, match.start()) + 1
            raise ValueError(
                f"Line {line_number:,} nests arrays, tables or dotted keys over the limit of "
                f"{_MAX_DEPTH} levels. A parameter is a value, a list, or a list of lists."
            )
    return tomllib.loads(text)
