"""Builds spaces for a log's labels. Their numbering does not depend on the order of the rows."""

import keyword
import re
import unicodedata

import numpy as np

from jaxrl.core.finite_spaces import Discrete, Fields, FiniteSpace, get_fields, is_integer_literal
from jaxrl.offline.logs.cells import decode_labels
from jaxrl.offline.logs.codebook import Codebook


def build_label_space(
    codebook: Codebook, codes: np.ndarray, field_names: list[str]
) -> tuple[FiniteSpace, np.ndarray]:
    """Build the space of some labels.

    Args:
        codebook: The labels' codebook.
        codes: The distinct codes [N] to include.
        field_names: A name for each column of the labels.

    Returns:
        The space, and the element [N, ...] for each code.
    """
    if not field_names:
        return Discrete(1), np.zeros(len(codes), np.int32)
    fields = []
    columns = []
    for vocabulary, field_codes in zip(
        codebook.vocabularies, codebook.split_codes(codes), strict=True
    ):
        distinct_codes, inverse = np.unique(field_codes, return_inverse=True)
        field, elements = _build_field(vocabulary.values.take(distinct_codes).to_pylist())
        fields.append(field)
        columns.append(elements[inverse])
    if len(fields) == 1:
        return fields[0], columns[0]
    identifiers = _convert_to_identifiers(field_names)
    return Fields(**dict(zip(identifiers, fields, strict=True))), np.stack(columns, -1)


def find_similar_labels(space: FiniteSpace) -> list[str]:
    """Describe the pairs of labels that differ only in case, final punctuation or Unicode form."""
    pairs = []
    for field in get_fields(space).values():
        first_labels: dict[str, str] = {}
        for label in field.labels or ():
            if not isinstance(label, str):
                continue
            folded = unicodedata.normalize("NFKC", label).casefold()
            key = folded.strip(" \"'").removesuffix(".0").rstrip(".,;") or folded
            if (first_label := first_labels.setdefault(key, label)) != label:
                pairs.append(f"{first_label!a} and {label!a}")
    return pairs


def _build_field(cells: list[bytes]) -> tuple[Discrete, np.ndarray]:
    """Sort the labels. They become integers if all of them would then print unchanged."""
    texts = decode_labels(cells)
    labels: list[int] | list[str] = texts
    if all(map(is_integer_literal, texts)):
        labels = list(map(int, texts))
    order = sorted(range(len(labels)), key=labels.__getitem__)
    minimum = labels[order[0]]
    maximum = labels[order[-1]]
    if (
        isinstance(minimum, int)
        and isinstance(maximum, int)
        and maximum - minimum == len(labels) - 1
        and max(-minimum, maximum) < 2**30
    ):
        field = Discrete(range(minimum, maximum + 1))
    else:
        field = Discrete([labels[index] for index in order])
    return field, field.element(np.argsort(order)).astype(np.int32)


def _convert_to_identifiers(names: list[str]) -> list[str]:
    """Fields are attributes, so "Stock level" becomes `Stock_level`."""
    identifiers: list[str] = []
    for name in names:
        name = re.sub(r"\W+", "_", name).strip("_")
        if not name.isidentifier():
            name = f"column_{name}" if name.isascii() else "column"
        while keyword.iskeyword(name) or name in (*identifiers, "self"):
            name += "_"
        identifiers.append(name)
    return identifiers
