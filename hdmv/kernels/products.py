"""Multiply a few vectors by a block's scatter matrix, without forming it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64
from hdmv.kernels.blas import call
from hdmv.kernels.jit import kernel
from hdmv.kernels.sparse import entries
from hdmv.kernels.tiles import TILE_BYTES, centred_tiles, require_finite

#: The d x b arrays that `ScatterProduct` and the merging of its results hold in one task.
ARRAYS_IN_A_PRODUCT = 5
_PANEL_BYTES = 6 * 2**20


@dataclass(frozen=True, eq=False)
class ScatterProduct:
    """The block function ``C.T @ C @ vectors``, where ``C = block - mean``, in float64."""

    mean: np.ndarray
    #: C-contiguous, of shape (d, b).
    vectors: np.ndarray
    checks_values = accepts_sparse = True

    def __call__(self, block: Any) -> np.ndarray:
        out = block_buffer(self.vectors.shape, FLOAT64)
        out[:] = 0
        self.add(block, out)
        return out

    def add(self, block: Any, out: np.ndarray) -> None:
        """Add the product to ``out``, which a `NonFiniteError` leaves spoilt."""
        if not isinstance(block, np.ndarray):
            require_finite(_add_sparse(*entries(block), self.mean, self.vectors, out))
            return
        width, n_vectors = self.vectors.shape
        # Fewer rows would not repay BLAS for packing the vectors.
        size = max(2 * n_vectors, TILE_BYTES // (8 * width))
        for first in range(0, len(block), size):
            for _, tile in centred_tiles(block[first : first + size], self.mean, FLOAT64):
                shape = n_vectors, width, len(tile)
                factors = tile @ self.vectors, n_vectors, tile, width
                call("gemm", FLOAT64, b"N", b"T", *shape, 1.0, *factors, 1.0, out, n_vectors)


@kernel
def _add_sparse(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    mean: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    # The scores are centred before they are multiplied back, so the mean is never squared.
    n_rows, (width, n_vectors) = len(starts) - 1, vectors.shape
    at_zero, totals = np.zeros(n_vectors), np.zeros(n_vectors)
    for j in range(width):
        for v in range(n_vectors):
            at_zero[v] -= mean[j] * vectors[j, v]
    # A panel of columns keeps its part of the vectors in cache, if the rows can fill it.
    n_panels = min(vectors.nbytes // _PANEL_BYTES, len(values) // (4 * n_rows + 1)) + 1
    panel = -(-width // n_panels)
    buffer = np.empty((min(n_rows, max(1, _PANEL_BYTES // (8 * n_vectors))), n_vectors))
    for first in range(0, n_rows, max(1, len(buffer))):
        scores, tile_starts = buffer[: n_rows - first], starts[first : first + len(buffer) + 1]
        for i in range(len(scores)):
            for v in range(n_vectors):
                scores[i, v] = at_zero[v]
        _sweep(tile_starts, columns, values, panel, scores, vectors, False)
        _sweep(tile_starts, columns, values, panel, scores, out, True)
        for i in range(len(scores)):
            for v in range(n_vectors):
                totals[v] += scores[i, v]
    for j in range(width):
        for v in range(n_vectors):
            out[j, v] -= mean[j] * totals[v]
    return totals


@kernel
def _sweep(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    panel: int,
    by_row: np.ndarray,
    by_column: np.ndarray,
    transposed: bool,
) -> None:
    """Add ``block @ by_column`` to ``by_row``, or else ``block.T @ by_row`` to ``by_column``."""
    reached, n_vectors = starts[:-1].copy(), by_row.shape[1]
    for edge in range(panel, len(by_column) + panel, panel):
        for i in range(len(by_row)):
            at, stop = reached[i], starts[i + 1]
            while at < stop and columns[at] < edge:
                j, value = columns[at], values[at]
                if transposed:
                    for v in range(n_vectors):
                        by_column[j, v] += value * by_row[i, v]
                else:
                    for v in range(n_vectors):
                        by_row[i, v] += value * by_column[j, v]
                at += 1
            reached[i] = at


@kernel
def chebyshev_step(
    product: np.ndarray, current: np.ndarray, previous: np.ndarray, weight: float
) -> None:
    """Overwrite ``previous`` with ``weight * (product - current) - previous``."""
    for j in range(len(product)):
        for v in range(product.shape[1]):
            previous[j, v] = weight * (product[j, v] - current[j, v]) - previous[j, v]


@kernel
def add_multiple(factor: float, values: np.ndarray, total: np.ndarray) -> None:
    """Add ``factor * values`` to ``total``."""
    for j in range(len(values)):
        for v in range(values.shape[1]):
            total[j, v] += factor * values[j, v]
