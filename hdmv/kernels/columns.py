"""The mean and variance of each column, and a checksum that no chunking changes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.kernels.jit import kernel, strict_kernel
from hdmv.kernels.sparse import entries
from hdmv.kernels.tiles import require_finite, tiles
from hdmv.kernels.wide_sparse import cell_bits

_ROW_KEY, _COLUMN_KEY = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1B54A32D192ED03)
_MIXER, _HALF = np.uint64(0xBF58476D1CE4E5B9), np.uint64(32)


@dataclass(frozen=True, eq=False)
class ColumnSummary:
    """The count of some rows, their mean, their centred sums of squares and their checksum."""

    n: int
    mean: np.ndarray
    squares: np.ndarray
    checksum: int

    def __add__(self, other: ColumnSummary) -> ColumnSummary:
        if not (self.n and other.n):
            return self if self.n else other
        n, step = self.n + other.n, other.mean - self.mean
        squares = self.squares + other.squares + step**2 * (self.n * other.n / n)
        checksum = (self.checksum + other.checksum) % 2**64
        return ColumnSummary(n, self.mean + step * (other.n / n), squares, checksum)


class SummariseColumns:
    """The block function that gives a `ColumnSummary`, from a block and its row numbers."""

    checks_values = accepts_sparse = True

    def __call__(self, block: Any, numbers: np.ndarray) -> ColumnSummary:
        n_rows, width = block.shape
        totals, squares, checksum = np.zeros(width), np.zeros(width), 0
        if not n_rows:
            return ColumnSummary(0, totals, squares, checksum)
        numbers = numbers.astype(np.uint64)
        # Measuring from a row avoids cancellation, and gives a constant column's value exactly.
        if isinstance(block, np.ndarray):
            origin = block[0].astype(np.float64)
            for rows, tile in tiles(block, max(1, 2**18 // width)):
                checksum += int(_add_dense(tile, numbers[rows], origin, totals, squares))
        else:
            origin = np.zeros(width)
            checksum = int(_add_sparse(*entries(block), numbers, origin, totals, squares))
        require_finite(squares)
        offset = totals / n_rows
        squares = np.maximum(squares - totals * offset, 0)
        return ColumnSummary(n_rows, origin + offset, squares, checksum % 2**64)


@kernel
def _cell_hash(value: float, row: Any, column: int) -> Any:
    mixed = cell_bits(value) + row * _ROW_KEY + np.uint64(column) * _COLUMN_KEY
    mixed = (mixed ^ (mixed >> _HALF)) * _MIXER
    return mixed ^ (mixed >> _HALF) if value != 0 else np.uint64(0)


@strict_kernel
def _add_dense(
    tile: np.ndarray, numbers: np.ndarray, origin: np.ndarray, totals: Any, squares: Any
) -> Any:
    checksum = np.uint64(0)
    for i in range(len(tile)):
        row, number = tile[i], numbers[i]
        for j in range(len(row)):
            step = row[j] - origin[j]
            totals[j] += step
            squares[j] += step * step
            checksum += _cell_hash(row[j], number, j)
    return checksum


@strict_kernel
def _add_sparse(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    numbers: np.ndarray,
    origin: np.ndarray,
    totals: np.ndarray,
    squares: np.ndarray,
) -> Any:
    checksum, absent = np.uint64(0), np.full(len(origin), len(numbers))
    for at in range(starts[0], starts[1]):
        origin[columns[at]] = values[at]
    for i in range(len(numbers)):
        for at in range(starts[i], starts[i + 1]):
            j = columns[at]
            step = values[at] - origin[j]
            totals[j] += step
            squares[j] += step * step
            absent[j] -= 1
            checksum += _cell_hash(values[at], numbers[i], j)
    for j in range(len(origin)):
        totals[j] -= absent[j] * origin[j]
        squares[j] += absent[j] * origin[j] * origin[j]
    return checksum
