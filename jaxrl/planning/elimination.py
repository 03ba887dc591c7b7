"""Stationary distributions by state elimination (Grassmann, Taksar and Heyman, 1985).

The algorithm never subtracts, so it is accurate even for a nearly decomposable chain.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import scipy.sparse

_MAX_OPERATIONS = 2**33
_MAX_BAND_ENTRIES = 2**26


def compute_log_stationary(chain: "scipy.sparse.csr_array", class_count: int) -> np.ndarray | None:
    """Compute the logarithm of the stationary distribution of each recurrent class.

    Args:
        chain: A transition matrix [S, S] whose states are all recurrent.
        class_count: The number of recurrent classes.

    Returns:
        Log probabilities [S], up to an additive constant in each class. None if the bandwidth is
        too large or the probabilities underflow.
    """
    entries = chain.tocoo()
    size = chain.shape[0]
    bandwidth = int(abs(entries.row - entries.col).max(initial=1))
    if size * bandwidth**2 > _MAX_OPERATIONS or 2 * size * bandwidth > _MAX_BAND_ENTRIES:
        return None
    # The rows of this view overlap outside the band, which is never accessed.
    band = np.zeros(size * (2 * bandwidth + 1))
    matrix = np.lib.stride_tricks.as_strided(band, (size, size), (16 * bandwidth, 8))
    np.add.at(band, 2 * bandwidth * entries.row.astype(np.int64) + entries.col, entries.data)
    outflows = np.zeros(size)
    for state in reversed(range(size)):
        window = slice(max(state - bandwidth, 0), state)
        outflows[state] = matrix[state, window].sum()
        if outflows[state]:
            matrix[window, window] += np.outer(
                matrix[window, state], matrix[state, window] / outflows[state]
            )
    if (outflows == 0).sum() != class_count:
        return None
    log_weights = np.zeros(size)
    with np.errstate(divide="ignore"):
        for state in np.flatnonzero(outflows).tolist():
            window = slice(max(state - bandwidth, 0), state)
            log_inflow = np.logaddexp.reduce(log_weights[window] + np.log(matrix[window, state]))
            log_weights[state] = log_inflow - np.log(outflows[state])
    return log_weights
