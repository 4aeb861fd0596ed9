"""Tiles of whole columns from a CSC block, at the cost of their stored entries."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.kernels.jit import kernel, strict_kernel

# Below this share of stored values, a column's products are cheaper one by one.
_THIN = 1 / 16
_STRIP = 16


@dataclass(frozen=True, eq=False)
class SparseColumns:
    """Some columns of a CSC block: their starts, and the block's rows and float64 values."""

    n_rows: int
    csc: tuple[np.ndarray, ...]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each column's mean and sum of squared deviations."""
        return _moments(self.csc, self.n_rows)

    def picked(self, columns: np.ndarray) -> np.ndarray:
        """Give the values of some columns."""
        width = len(self.csc[0]) - 1
        return SparseTile(self, np.zeros(width), np.ones(width)).dense(columns)

    def centred(
        self, centre: np.ndarray, weights: np.ndarray, dtype: np.dtype, marks: np.ndarray
    ) -> tuple[SparseTile, np.ndarray]:
        """Do as `DenseColumns.centred`, always in float64."""
        digest = np.zeros(len(centre), np.uint64)
        if len(marks):
            _add_digest(self.csc, marks, digest)
        return SparseTile(self, np.array(centre), np.array(weights)), digest


@dataclass(frozen=True, eq=False)
class SparseTile:
    """``(columns - centre) * weights``, which is formed only for the well-filled columns.

    The means of the other, thin columns are too small beside their spreads to cost accuracy.
    """

    columns: SparseColumns
    centre: np.ndarray
    weights: np.ndarray

    @cached_property
    def is_thin(self) -> np.ndarray:
        """Mark the columns that are multiplied as they are stored."""
        return np.diff(self.columns.csc[0]) <= _THIN * self.columns.n_rows

    def dense(self, picked: np.ndarray | None = None) -> np.ndarray:
        """Form all the columns, or some."""
        picked = np.arange(len(self.centre)) if picked is None else picked
        out = block_buffer((self.columns.n_rows, len(picked)), np.float64)
        out[:] = -(self.centre * self.weights)[picked]
        _spread(self.columns.csc, self.centre, self.weights, picked, out)
        return out

    def filled(self) -> np.ndarray:
        """Form the columns that are not thin."""
        return self.dense(np.flatnonzero(~self.is_thin))

    def add_thin_squares(self, total: np.ndarray) -> None:
        """Add the row products of the thin columns, uncentred, to the upper triangle."""
        csc = self.columns.csc
        _add_pairs(csc, csc, self.weights * self.is_thin, self.weights, True, total)

    def add_products_with(self, rows: SparseTile, total: np.ndarray) -> None:
        """Add ``rows @ self.T`` to ``total``."""
        if len(filled := np.flatnonzero(~self.is_thin)):
            total += rows.dense(filled) @ self.dense(filled).T
        ours, theirs = self.weights * self.is_thin, rows.weights * self.is_thin
        _add_pairs(rows.columns.csc, self.columns.csc, theirs, ours, False, total)
        our_shift, their_shift = self.centre * ours, rows.centre * theirs
        by_row = _row_sums(rows.columns.csc, theirs * our_shift, len(total))
        by_column = _row_sums(self.columns.csc, ours * their_shift, total.shape[1])
        _take_shifts(by_row - their_shift @ our_shift, by_column, total)

    def squares_in(self, is_counted: np.ndarray) -> np.ndarray:
        """Give the rows' squared lengths over some columns whose centres are small."""
        (starts, rows, values), n_rows = self.columns.csc, self.columns.n_rows
        stored, weights = slice(starts[0], starts[-1]), self.weights**2 * is_counted
        squares = starts - starts[0], rows[stored], values[stored] ** 2
        linear = _row_sums(self.columns.csc, weights * self.centre, n_rows)
        return _row_sums(squares, weights, n_rows) - 2 * linear + weights @ self.centre**2

    def mix(self, shares: np.ndarray, out: np.ndarray) -> None:
        """Write ``shares @ self``."""
        by_row = np.ascontiguousarray(shares.T, np.float64)
        _mix(self.columns.csc, self.centre, self.weights * self.is_thin, by_row, out)
        if not self.is_thin.all():
            out[:, ~self.is_thin] = shares @ self.filled()


@kernel
def cell_bits(value: float) -> Any:
    """Give a value's bits for a digest, folded so that the sign reaches the low half. 0 gives 0."""
    bits = np.float64(value).view(np.uint64)
    return bits ^ (bits >> np.uint64(32)) if value != 0 else np.uint64(0)


@kernel
def _add_digest(csc: tuple, marks: np.ndarray, digest: np.ndarray) -> None:
    starts, rows, values = csc
    for j in range(len(digest)):
        for at in range(starts[j], starts[j + 1]):
            digest[j] += marks[rows[at]] * cell_bits(values[at])


@strict_kernel
def _moments(csc: tuple, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    starts, _, values = csc
    mean, squares = np.empty(len(starts) - 1), np.zeros(len(starts) - 1)
    for j in range(len(mean)):
        absent = n_rows - (starts[j + 1] - starts[j])
        origin, total = 0.0 if absent else values[starts[j]], 0.0
        for at in range(starts[j], starts[j + 1]):
            total += values[at] - origin
        mean[j] = origin + total / n_rows
        for at in range(starts[j], starts[j + 1]):
            squares[j] += (values[at] - mean[j]) ** 2
        squares[j] += absent * mean[j] * mean[j]
    return mean, squares


@strict_kernel
def _spread(
    csc: tuple, centre: np.ndarray, weights: np.ndarray, picked: np.ndarray, out: np.ndarray
) -> None:
    starts, rows, values = csc
    for place, j in enumerate(picked):
        for at in range(starts[j], starts[j + 1]):
            out[rows[at], place] = (values[at] - centre[j]) * weights[j]


@kernel
def _add_pairs(
    first: tuple, second: tuple, weights: Any, other_weights: Any, is_upper: bool, total: np.ndarray
) -> None:
    (starts, rows, values), (other_starts, other_rows, other_values) = first, second
    for j in np.flatnonzero(weights):
        for at in range(starts[j], starts[j + 1]):
            line, value = total[rows[at]], values[at] * weights[j] * other_weights[j]
            for other in range(at if is_upper else other_starts[j], other_starts[j + 1]):
                line[other_rows[other]] += value * other_values[other]


@kernel
def _row_sums(csc: tuple, weights: np.ndarray, n_rows: int) -> np.ndarray:
    (starts, rows, values), sums = csc, np.zeros(n_rows)
    for j in range(len(weights)):
        for at in range(starts[j], starts[j + 1]):
            sums[rows[at]] += values[at] * weights[j]
    return sums


@kernel
def _take_shifts(by_row: np.ndarray, by_column: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(by_row)):
        for k in range(len(by_column)):
            total[i, k] -= by_row[i] + by_column[k]


@kernel
def _mix(
    csc: tuple, centre: np.ndarray, weights: np.ndarray, by_row: np.ndarray, out: np.ndarray
) -> None:
    (starts, rows, values), height = csc, len(out)
    totals, strip = np.zeros(height), np.empty((_STRIP, height))
    for shares in by_row:
        for i in range(height):
            totals[i] += shares[i]
    for left in range(0, len(centre), _STRIP):
        width = min(_STRIP, len(centre) - left)
        for j in range(left, left + width):
            column, shift = strip[j - left], centre[j] * weights[j]
            for i in range(height):
                column[i] = -shift * totals[i]
            for at in range(starts[j], starts[j + 1] if weights[j] else 0):
                shares, value = by_row[rows[at]], values[at] * weights[j]
                for i in range(height):
                    column[i] += value * shares[i]
        for i in range(height):
            for j in range(width):
                out[i, left + j] = strip[j, i]
