"""Moments and centred products of CSR blocks.

Columns that are mostly zero are centred implicitly: their mean is smaller than their spread, so
nothing cancels. The few well-filled columns go the dense way, a tile at a time, which is both
faster for them and safe at any offset.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, relative_rounding
from hdmv.kernels.jit import kernel
from hdmv.kernels.moments import Moments, _recentre_and_mirror, block_moments
from hdmv.kernels.tiles import TILE_BYTES, centred_tiles, check_block, kernel_ready

# From about this share of stored entries, BLAS outruns the sparse loops.
_FILLED = 1 / 8
_DENSE_TILE_BYTES = 8 * TILE_BYTES
_SORTED_ROWS = 2048

Entries = tuple[np.ndarray, ...]


def entries(block: Any) -> Entries:
    """Give a CSR block's row starts, columns and values for a kernel, each cell at most once."""
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    # Unsigned indices spare the kernels a test for negative ones.
    columns = np.ascontiguousarray(block.indices).view(f"u{block.indices.itemsize}")
    columns.flags.writeable = False
    return block.indptr.astype(np.int64), columns, kernel_ready(block.data)


class _Split:
    """A block's well-filled columns as dense tiles, and all its other entries."""

    def __init__(self, block: Any) -> None:
        self.n_rows, self.width = block.shape
        self.whole = entries(block)
        check_block(self.whole[2][:, None])
        is_filled = _column_counts(self.whole[1], self.width) > _FILLED * self.n_rows
        self.filled = np.flatnonzero(is_filled)
        self.places = np.where(is_filled, np.cumsum(is_filled) - 1, -1)
        self.light = _without(*self.whole, is_filled) if len(self.filled) else self.whole

    def tiles(self, row_bytes: int = 0) -> Iterator[tuple[slice, np.ndarray, Entries]]:
        """Yield each tile's rows, its filled columns and its other entries."""
        size = max(1, _DENSE_TILE_BYTES // max(8, row_bytes, 8 * len(self.filled)))
        starts, columns, values = self.whole
        buffer = block_buffer((min(size, self.n_rows), len(self.filled)), values.dtype)
        for first in range(0, self.n_rows, size):
            stop = min(first + size, self.n_rows)
            dense = buffer[: stop - first]
            if dense.size:
                _spread(starts[first : stop + 1], columns, values, self.places, dense)
            yield slice(first, stop), dense, (self.light[0][first : stop + 1], *self.light[1:])


def product_tiles(
    block: Any, centre: np.ndarray, matrix: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield tiles of ``(block - centre) @ matrix`` in one reused buffer of the matrix's type.

    Raises `NonFiniteError` if the block holds NaN or infinity.
    """
    split, matrix = _Split(block), kernel_ready(matrix)
    filled_rows = matrix[split.filled]
    at_zero = -(np.where(split.places < 0, centre, 0).astype(matrix.dtype) @ matrix)
    buffer = None
    for rows, dense, light in split.tiles(matrix[:1].nbytes):
        if buffer is None:
            buffer = block_buffer((len(dense), matrix.shape[1]), matrix.dtype)
        out = buffer[: len(dense)]
        if dense.size:
            for part, centred in centred_tiles(dense, centre[split.filled], matrix.dtype):
                np.matmul(centred, filled_rows, out=out[part])
            out += at_zero
        else:
            out[:] = at_zero
        _add_product(*light, matrix, out)
        yield rows, out


def sparse_block_moments(block: Any) -> Moments:
    """Give a CSR block's moments, in float64. Raises `NonFiniteError` on NaN or infinity."""
    n_rows, width = block.shape
    if not n_rows:
        return Moments.empty(width)
    split = _Split(block)
    mean, scatter = np.zeros(width), np.zeros((width, width))
    _add_upper_products(*split.light, mean, scatter)
    _recentre_and_mirror(scatter, mean, float(n_rows))
    verdicts, filled = np.zeros(width, np.uint8), split.filled
    if len(filled):
        among, cross = _filled_moments(split, mean)
        scatter[:, filled], scatter[filled] = cross, cross.T
        scatter[np.ix_(filled, filled)] = among.scatter
        mean[filled], verdicts[filled] = among.mean, among.verdicts
    return Moments(n_rows, mean, scatter, relative_rounding(block.dtype), verdicts)


def _filled_moments(split: _Split, light_mean: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Give the moments of the filled columns, and their scatter with all the other columns."""
    among, cross = Moments.empty(len(split.filled)), np.zeros((split.width, len(split.filled)))
    for rows, dense, (starts, columns, values) in split.tiles():
        among += block_moments(dense)
        if not rows.start:
            centre = among.mean
        for part, centred in centred_tiles(dense, centre, FLOAT64):
            _add_transposed_product(starts[part.start :], columns, values, centred, cross)
    cross -= np.outer(light_mean, among.n * (among.mean - centre))
    return among, cross


@kernel
def _column_counts(columns: np.ndarray, width: int) -> np.ndarray:
    counts = np.zeros(width, np.int64)
    for column in columns:
        counts[column] += 1
    return counts


@kernel
def _without(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, dropped: np.ndarray
) -> Entries:
    new_starts = np.zeros_like(starts)
    new_columns, new_values = np.empty_like(columns), np.empty_like(values)
    size = 0
    for i in range(len(starts) - 1):
        for at in range(starts[i], starts[i + 1]):
            new_columns[size], new_values[size] = columns[at], values[at]
            size += not dropped[columns[at]]
        new_starts[i + 1] = size
    return new_starts, new_columns[:size], new_values[:size]


@kernel
def _spread(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    out[:] = 0
    for i in range(len(out)):
        for at in range(starts[i], starts[i + 1]):
            if places[columns[at]] >= 0:
                out[i, places[columns[at]]] = values[at]


@kernel
def _add_product(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        row, at, stop = out[i], starts[i], starts[i + 1]
        # Four entries share each load and store of the result.
        while at + 4 <= stop:
            a, b = matrix[columns[at]], matrix[columns[at + 1]]
            c, d = matrix[columns[at + 2]], matrix[columns[at + 3]]
            p, q, r, s = values[at], values[at + 1], values[at + 2], values[at + 3]
            for j in range(len(row)):
                row[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
            at += 4
        for last in range(at, stop):
            a, p = matrix[columns[last]], values[last]
            for j in range(len(row)):
                row[j] += p * a[j]


@kernel
def _add_transposed_product(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, dense: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(dense)):
        row = dense[i]
        for at in range(starts[i], starts[i + 1]):
            target, value = out[columns[at]], values[at]
            for j in range(len(row)):
                target[j] += value * row[j]


@kernel
def _add_upper_products(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, mean: np.ndarray, out: np.ndarray
) -> None:
    n_rows, width = len(starts) - 1, len(mean)
    for first in range(0, n_rows, _SORTED_ROWS):
        stop = min(first + _SORTED_ROWS, n_rows)
        # Going through the entries by column keeps one row of the result in cache at a time.
        places, row_ends = _by_column(starts[first : stop + 1], columns, width)
        for i in range(len(places)):
            at = places[i]
            target, value = out[columns[at]], np.float64(values[at])
            mean[columns[at]] += value
            for other in range(at, row_ends[i]):
                target[columns[other]] += value * values[other]
    mean /= n_rows


@kernel
def _by_column(starts: np.ndarray, columns: np.ndarray, width: int) -> tuple[Any, Any]:
    """Sort entries by column, and give the place of each and the end of its row."""
    ends = np.cumsum(_column_counts(columns[starts[0] : starts[-1]], width))
    places, row_ends = np.empty(ends[-1], np.uint64), np.empty(ends[-1], np.uint64)
    for i in range(len(starts) - 1):
        for at in range(starts[i], starts[i + 1]):
            ends[columns[at]] -= 1
            places[ends[columns[at]]], row_ends[ends[columns[at]]] = at, starts[i + 1]
    return places, row_ends
