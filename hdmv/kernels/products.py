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
    n_vectors = vectors.shape[1]
    at_zero, scores, totals = np.zeros(n_vectors), np.empty(n_vectors), np.zeros(n_vectors)
    for j in range(len(mean)):
        for v in range(n_vectors):
            at_zero[v] -= mean[j] * vectors[j, v]
    for i in range(len(starts) - 1):
        for v in range(n_vectors):
            scores[v] = at_zero[v]
        for at in range(starts[i], starts[i + 1]):
            j, value = columns[at], values[at]
            for v in range(n_vectors):
                scores[v] += value * vectors[j, v]
        for at in range(starts[i], starts[i + 1]):
            j, value = columns[at], values[at]
            for v in range(n_vectors):
                out[j, v] += value * scores[v]
        for v in range(n_vectors):
            totals[v] += scores[v]
    for j in range(len(mean)):
        for v in range(n_vectors):
            out[j, v] -= mean[j] * totals[v]
    return totals


@kernel
def chebyshev_step(
    product: np.ndarray, current: np.ndarray, previous: np.ndarray, stretch: float, weight: float
) -> None:
    """Overwrite ``previous`` with ``weight * (stretch * product - current) - previous``."""
    for j in range(len(product)):
        for v in range(product.shape[1]):
            previous[j, v] = weight * (stretch * product[j, v] - current[j, v]) - previous[j, v]


@kernel
def add_multiple(factor: float, values: np.ndarray, total: np.ndarray) -> None:
    """Add ``factor * values`` to ``total``."""
    for j in range(len(values)):
        for v in range(values.shape[1]):
            total[j, v] += factor * values[j, v]
