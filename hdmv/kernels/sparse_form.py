"""Squared distances of CSR rows, at a cost that depends on their stored entries alone."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from hdmv.kernels.jit import kernel
from hdmv.kernels.sparse import entries, product_tiles

# One look-up in the d x d matrix costs about as much as this many vectorised products.
_LOOK_UP_COST = 8
# Rows whose terms are this much larger than their sum go through the factor instead.
_MOST_CANCELLATION = 1e6


class SparseForm:
    """Writes ``|(block - centre) @ factor|^2``. Raises `NonFiniteError` on NaN or infinity."""

    def __init__(self, centre: np.ndarray, factor: np.ndarray) -> None:
        self.centre, self.factor = centre, factor

    @cached_property
    def _expansion(self) -> tuple[Any, ...]:
        metric, shift = self.factor @ self.factor.T, self.centre @ self.factor
        lengths = np.sqrt(metric.diagonal())
        return metric, self.factor @ shift, shift @ shift, lengths, np.abs(self.centre) @ lengths

    def __call__(self, block: Any, out: np.ndarray) -> None:
        width, n_outputs = self.factor.shape
        # Forming the d x d matrix must be repaid too.
        repays = "_expansion" in vars(self) or _LOOK_UP_COST * block.nnz > width**2
        left = np.arange(len(out))
        if repays and _LOOK_UP_COST * block.nnz < 2 * n_outputs * len(out):
            _expanded_squares(*entries(block), *self._expansion, out)
            left = np.flatnonzero(np.isnan(out))
            if not len(left):
                return
            block = block[left]
        for rows, product in product_tiles(block, self.centre, self.factor):
            out[left[rows]] = np.einsum("ij,ij->i", product, product)


@kernel
def _expanded_squares(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    metric: np.ndarray,
    pull: np.ndarray,
    at_zero: float,
    lengths: np.ndarray,
    size_at_zero: float,
    out: np.ndarray,
) -> None:
    """Expand the square around 0, and write NaN where that would lose too many digits."""
    for i in range(len(out)):
        total, size, first = at_zero, size_at_zero, np.uint64(starts[i])
        for at in range(first, np.uint64(starts[i + 1])):
            j, value = columns[at], np.float64(values[at])
            row, cross = metric[j], -pull[j]
            for other in range(first, at):
                cross += row[columns[other]] * values[other]
            total += value * (2 * cross + value * row[j])
            size += abs(value) * lengths[j]
        out[i] = total if size * size < _MOST_CANCELLATION * total < np.inf else np.nan
