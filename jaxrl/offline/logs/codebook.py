"""Assigns consecutive integer codes to labels, in order of first occurrence."""

import numpy as np
import pyarrow as pa

from jaxrl.offline.logs.cells import Labels


class Vocabulary:
    """The distinct `values` that have been encoded. A value's code is its index."""

    def __init__(self, data_type: pa.DataType) -> None:
        self.values = pa.array([], data_type)

    def encode_arrays(self, arrays: list[pa.Array]) -> list[np.ndarray]:
        """Return the codes of each array. A call rehashes all `values`, so pass large batches."""
        encoded = pa.concat_arrays([self.values, *arrays]).dictionary_encode()
        offsets = np.cumsum([len(self.values), *map(len, arrays)])
        self.values = encoded.dictionary
        return np.split(encoded.indices.to_numpy(), offsets)[1:-1]


class Codebook:
    """Codes for labels that span `field_count` columns.

    Attributes:
        vocabularies: The distinct texts of each column.
    """

    def __init__(self, field_count: int) -> None:
        self.vocabularies = [Vocabulary(pa.large_binary()) for _ in range(field_count)]
        # Each encodes a pair: the joint code of the preceding fields, and the code of the next.
        self._pair_vocabularies = [Vocabulary(pa.int64()) for _ in range(field_count - 1)]

    def __len__(self) -> int:
        if not self.vocabularies:
            return 1
        return len((self.vocabularies + self._pair_vocabularies)[-1].values)

    def encode_chunks(self, chunks: list[list[Labels]]) -> list[np.ndarray]:
        """Return the joint codes [N] of each chunk's rows, given the labels of each field."""
        joint_codes: list[np.ndarray] = []
        for field, columns in enumerate(zip(*chunks, strict=True)):
            texts = [column.texts.cast(pa.large_binary()) for column in columns]
            lookup_tables = self.vocabularies[field].encode_arrays(texts)
            codes = [
                table.take(column.codes, mode="clip")
                for table, column in zip(lookup_tables, columns, strict=True)
            ]
            if field:
                pairs = zip(joint_codes, codes, strict=True)
                keys = [pa.array(high.astype(np.int64) << 32 | low) for high, low in pairs]
                codes = self._pair_vocabularies[field - 1].encode_arrays(keys)
            joint_codes = codes
        return joint_codes

    def split_codes(self, codes: np.ndarray) -> list[np.ndarray]:
        """Split joint codes [N] into the codes [N] of each field."""
        fields = []
        for pairs in reversed(self._pair_vocabularies):
            keys = pairs.values.to_numpy()[codes]
            fields.append(keys & 0xFFFFFFFF)
            codes = keys >> 32
        return [codes, *reversed(fields)]
