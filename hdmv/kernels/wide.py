"""Kernels on a block of whole columns, for data with more columns than rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.kernels.blas import call
from hdmv.kernels.jit import kernel, strict_kernel
from hdmv.kernels.tiles import kernel_ready

# BLAS packs its other operand once for each call, which takes this many columns to pay off.
_BLAS_COLUMNS, _TILE_VALUES = 1024, 2**18
# Below this share of stored values, a column's products are cheaper one by one.
_THIN = 1 / 16


def column_tiles(block: Any, height: int) -> Iterator[tuple[slice, np.ndarray, int]]:
    """Yield each tile's columns, a kernel-ready array that holds it, and where it starts there.

    Blocks that give the same ``height`` are cut alike. A CSC block is dense a tile at a time.
    """
    width, size = block.shape[1], max(_BLAS_COLUMNS, _TILE_VALUES // max(1, height))
    is_dense = isinstance(block, np.ndarray)
    for start in range(0, width, size):
        part = slice(start, min(start + size, width))
        if is_dense and block.flags.c_contiguous and block.dtype in (np.float32, np.float64):
            yield part, kernel_ready(block), start
        else:
            yield part, kernel_ready(block[:, part] if is_dense else block[:, part].toarray()), 0


def centred_columns(
    values: np.ndarray,
    start: int,
    centre: np.ndarray,
    weights: np.ndarray,
    marks: np.ndarray,
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the tile ``(values - centre) * weights`` from column ``start``, and its digest.

    The digest is ``marks @ (values - centre)``, summed in row order, so equal columns give equal
    digests on any machine and in any blocks. NaN and infinity spread into it.
    """
    tile, digest = block_buffer((len(values), len(centre)), dtype), np.zeros(len(centre))
    _centre_columns(values, start, *map(kernel_ready, (centre, weights, marks)), tile, digest)
    return tile, digest


def add_row_products(tile: np.ndarray, total: np.ndarray) -> None:
    """Add ``tile @ tile.T`` to the upper triangle of ``total``; both C-contiguous, of one type."""
    n_rows, width = tile.shape
    call("syrk", tile.dtype, b"L", b"T", n_rows, width, 1.0, tile, width, 1.0, total, n_rows)


def add_products_to_centre(tile: np.ndarray, raw: Any, weights: Any, total: np.ndarray) -> None:
    """Do as `add_row_products`, for a total that will be centred on both sides.

    The thin columns of a CSC tile go in uncentred, from ``raw * weights``: their means are too
    small beside their spreads to cost accuracy.
    """
    if not isinstance(raw, np.ndarray):
        is_thin = np.diff(raw.indptr) <= _THIN * len(tile)
        values = raw.data.astype(np.float64)
        _add_thin_products(values, raw.indices, raw.indptr, weights * is_thin, total)
        tile = tile.compress(~is_thin, axis=1)
    if tile.size:
        add_row_products(tile, total)


@kernel
def _add_thin_products(
    values: np.ndarray, rows: np.ndarray, starts: np.ndarray, weights: np.ndarray, total: np.ndarray
) -> None:
    for j in np.flatnonzero(weights):
        for first in range(starts[j], starts[j + 1]):
            line, value = total[rows[first]], values[first] * weights[j]
            for second in range(starts[j], starts[j + 1]):
                if rows[second] >= rows[first]:
                    line[rows[second]] += value * (values[second] * weights[j])


@strict_kernel
def column_moments(values: np.ndarray, start: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and the sum of squared deviations of ``width`` columns from ``start``."""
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
def _centre_columns(
    values: np.ndarray,
    start: int,
    centre: np.ndarray,
    weights: np.ndarray,
    marks: np.ndarray,
    tile: np.ndarray,
    digest: np.ndarray,
) -> None:
    for i in range(len(values)):
        row, out, mark = values[i, start : start + len(centre)], tile[i], marks[i]
        for j in range(len(centre)):
            value = row[j] - centre[j]
            digest[j] += mark * value
            out[j] = value * weights[j]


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
