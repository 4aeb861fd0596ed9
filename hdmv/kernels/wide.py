"""Kernels on a block of whole columns, for data with more columns than rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.kernels.blas import call
from hdmv.kernels.jit import kernel, strict_kernel
from hdmv.kernels.sparse import entries
from hdmv.kernels.tiles import kernel_ready
from hdmv.kernels.wide_sparse import SparseColumns, SparseTile, cell_bits

# BLAS packs its other operand once for each call, which takes this many columns to pay off.
_BLAS_COLUMNS, _TILE_VALUES, _SPARSE_TILE_VALUES = 1024, 2**18, 2**21
#: The marks that ask for no digest.
NO_MARKS = np.empty(0, np.uint64)

Tile = np.ndarray | SparseTile


@dataclass(frozen=True, eq=False)
class DenseColumns:
    """``width`` columns of a kernel-ready array, from ``start``."""

    values: np.ndarray
    start: int
    width: int

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each column's mean and sum of squared deviations."""
        return _moments(self.values, self.start, self.width)

    def picked(self, columns: np.ndarray) -> np.ndarray:
        """Give the values of some columns."""
        return self.values[:, self.start + columns]

    def centred(
        self, centre: np.ndarray, weights: np.ndarray, dtype: np.dtype, marks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the tile ``(columns - centre) * weights``, and the digest of each column.

        A digest adds up the values' bits times their rows' ``marks``, so equal columns give equal
        digests on any machine, in any blocks, and whether they are sparse or dense.
        """
        tile = block_buffer((len(self.values), self.width), dtype)
        digest = np.zeros(self.width, np.uint64)
        _centre(self.values, self.start, np.array(centre), np.array(weights), marks, tile, digest)
        return tile, digest


def tile_width(height: int, is_sparse: bool) -> int:
    """Choose how many columns of this height are worked on at once."""
    values = _SPARSE_TILE_VALUES if is_sparse else _TILE_VALUES
    return max(_BLAS_COLUMNS, values // max(1, height))


def column_tiles(block: Any, size: int) -> Iterator[tuple[slice, DenseColumns | SparseColumns]]:
    """Cut a dense or CSC block into parts of ``size`` columns, and yield each with its place."""
    n_rows, width = block.shape
    is_dense = isinstance(block, np.ndarray)
    if not is_dense:
        starts, rows, values = entries(block)
        stored = rows.astype(np.uint64), values.astype(np.float64)
    for start in range(0, width, size):
        part = slice(start, min(start + size, width))
        if not is_dense:
            yield part, SparseColumns(n_rows, (starts[start : part.stop + 1], *stored))
        elif block.flags.c_contiguous and block.dtype in (np.float32, np.float64):
            yield part, DenseColumns(kernel_ready(block), start, part.stop - start)
        else:
            yield part, DenseColumns(kernel_ready(block[:, part]), 0, part.stop - start)


def dense(tile: Tile) -> np.ndarray:
    """Give a tile as an array."""
    return tile if isinstance(tile, np.ndarray) else tile.dense()


def add_row_products(tile: Tile, total: np.ndarray) -> None:
    """Add ``tile @ tile.T`` to the upper triangle of a total of its type.

    After a sparse tile, the total must still be centred on both sides.
    """
    if isinstance(tile, SparseTile):
        tile.add_thin_squares(total)
        tile = tile.filled()
    n_rows, width = tile.shape
    if width:
        call("syrk", tile.dtype, b"L", b"T", n_rows, width, 1.0, tile, width, 1.0, total, n_rows)


def add_products(rows: Tile, basis: Tile, total: np.ndarray) -> None:
    """Add ``rows @ basis.T`` to a float64 total."""
    if isinstance(rows, SparseTile) and isinstance(basis, SparseTile):
        basis.add_products_with(rows, total)
    else:
        total += dense(rows) @ dense(basis).T


def row_squares(rows: Tile, basis: Tile) -> np.ndarray:
    """Give the rows' squared lengths. The basis says which sparse columns are thin."""
    thin_part: Any = 0.0
    if isinstance(rows, SparseTile) and isinstance(basis, SparseTile):
        thin_part = rows.squares_in(basis.is_thin)
        rows = rows.dense(np.flatnonzero(~basis.is_thin))
    values = dense(rows)
    return np.einsum("ij,ij->i", values, values) + thin_part


def mix(shares: np.ndarray, tile: Tile, out: np.ndarray) -> np.ndarray:
    """Write ``shares @ tile`` to ``out``, and give it."""
    if isinstance(tile, np.ndarray):
        return np.matmul(shares, tile, out=out)
    tile.mix(shares, out)
    return out


@strict_kernel
def _moments(values: np.ndarray, start: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    # Averaging differences from the first row gives a constant column's value exactly.
    mean, total, squares = np.empty(width), np.zeros(width), np.zeros(width)
    for j in range(width):
        mean[j] = values[0, start + j]
    for i in range(len(values)):
        row = values[i, start : start + width]
        for j in range(width):
            total[j] += row[j] - mean[j]
    for j in range(width):
        mean[j] += total[j] / len(values)
    for i in range(len(values)):
        row = values[i, start : start + width]
        for j in range(width):
            squares[j] += (row[j] - mean[j]) * (row[j] - mean[j])
    return mean, squares


@strict_kernel
def _centre(
    values: np.ndarray,
    start: int,
    centre: np.ndarray,
    weights: np.ndarray,
    marks: np.ndarray,
    tile: np.ndarray,
    digest: np.ndarray,
) -> None:
    for i in range(len(values)):
        row, out = values[i, start : start + len(centre)], tile[i]
        for j in range(len(centre)):
            out[j] = (row[j] - centre[j]) * weights[j]
        if len(marks):
            mark = marks[i]
            for j in range(len(centre)):
                digest[j] += mark * cell_bits(row[j])


@kernel
def add_probed_products(tile: np.ndarray, probes: np.ndarray, out: np.ndarray) -> None:
    """Add ``probes @ tile @ tile.T`` to ``out`` in float64, for two probes."""
    first, second = np.zeros(tile.shape[1]), np.zeros(tile.shape[1])
    for i in range(len(tile)):
        row, p, q = tile[i], probes[0, i], probes[1, i]
        for j in range(len(row)):
            first[j] += p * row[j]
            second[j] += q * row[j]
    for i in range(len(tile)):
        row, p, q = tile[i], 0.0, 0.0
        for j in range(len(row)):
            p += first[j] * row[j]
            q += second[j] * row[j]
        out[0, i] += p
        out[1, i] += q
