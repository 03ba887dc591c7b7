"""Building a sparse matrix from assignments, where the last one in the file takes precedence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    import scipy.sparse


class SparseRowBuilder:
    """Collects assignments to rows and cells, each tagged with its token position in a file.

    Assignments to whole rows must be made in file order. Assignments to cells may be in any order.

    Attributes:
        width: The number of columns.
        positions: After `to_csr`, the position of the last assignment to each row, or -1.
    """

    def __init__(self, height: int, width: int) -> None:
        self.width = width
        self.positions = np.full(height, -1)
        self._templates = [np.zeros(1)]
        self._template_indices = np.zeros(height, int)
        self._cells: list[Sequence[np.ndarray]] = []

    def set_rows(
        self,
        rows: np.ndarray,
        templates: np.ndarray,
        template_indices: np.ndarray | int,
        positions: np.ndarray | int,
    ) -> None:
        """Set `rows` [N] to `templates[template_indices]`, from `templates` [B, width or 1]."""
        self._template_indices[rows] = len(self._templates) + template_indices
        self.positions[rows] = positions
        self._templates += list(templates)

    def set_cells(
        self,
        rows: np.ndarray,
        columns: np.ndarray | int,
        values: np.ndarray | float,
        positions: np.ndarray | int,
    ) -> None:
        """Set individual cells. The arguments broadcast to [N]."""
        self._cells.append(np.broadcast_arrays(rows, columns, values, positions))

    def to_csr(self, purpose: str) -> "scipy.sparse.csr_array":
        """Build the matrix, with sorted columns and no explicit zeros.

        Args:
            purpose: The description of this work in a `MemoryError`.
        """
        import scipy.sparse

        used, template_indices = np.unique(self._template_indices, return_inverse=True)
        templates = [np.broadcast_to(self._templates[index], self.width) for index in used.tolist()]
        lengths = np.array(list(map(np.count_nonzero, templates)))
        cell_count = sum(len(rows) for rows, *_ in self._cells)
        require_memory(100 * int(lengths[template_indices].sum() + cell_count), purpose)

        nonzeros = list(map(np.flatnonzero, templates))
        data = np.concatenate(list(map(np.take, templates, nonzeros)))
        template_matrix = scipy.sparse.csr_array(
            (data, np.concatenate(nonzeros), np.cumsum([0, *lengths])), (len(used), self.width)
        )
        base = template_matrix[template_indices].tocoo()
        cells = [(base.row, base.col, base.data, self.positions[base.row]), *self._cells]
        rows, columns, values, positions = map(np.concatenate, zip(*cells, strict=True))

        # Keep each cell's last assignment, unless a later one replaced its whole row.
        keys = rows * np.int64(self.width) + columns
        order = np.flatnonzero(positions >= self.positions[rows])
        order = order[np.lexsort((positions[order], keys[order]))]
        order = order[(np.diff(keys[order], append=-1) != 0) & (values[order] != 0)]
        np.maximum.at(self.positions, rows, positions)
        shape = (len(self.positions), self.width)
        return scipy.sparse.csr_array((values[order], (rows[order], columns[order])), shape=shape)
