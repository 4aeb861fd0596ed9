"""Cut a block into cache-sized tiles, and centre them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import output_dtype
from hdmv.kernels.jit import kernel, strict_kernel

TILE_BYTES = 2**20
# BLAS packs its other operand once for each call, which takes this many rows to pay off.
_BLAS_ROWS = 1024
_LINE = 512
# Kernels are compiled for these alone. Other types are converted a tile at a time.
_KERNEL_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int16)))


class NonFiniteError(ValueError):
    """A kernel met NaN or infinity. The engine finds where."""


def tile_rows(block: np.ndarray) -> int:
    """Choose how many rows of a block are worked on at once."""
    return max(1, min(len(block), max(_BLAS_ROWS, TILE_BYTES // (8 * block.shape[1]))))


def kernel_ready(values: np.ndarray) -> np.ndarray:
    """Give the values as a read-only C array of a compiled type, so one signature serves all."""
    dtype = values.dtype if values.dtype in _KERNEL_TYPES else output_dtype(values.dtype)
    ready = np.ascontiguousarray(values, dtype)
    ready = ready.view() if ready.flags.aligned else ready.copy()
    ready.flags.writeable = False
    return ready


def tiles(block: np.ndarray, n_rows: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the rows that each tile covers, and the tile, ready for a kernel."""
    n_rows = n_rows or tile_rows(block)
    for start in range(0, len(block), n_rows):
        rows = slice(start, start + n_rows)
        yield rows, kernel_ready(block[rows])


def centred_tiles(
    block: np.ndarray, centre: np.ndarray, dtype: np.dtype, totals: np.ndarray | None = None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield tiles of ``block - centre`` in one reused buffer, and add up ``totals`` at the end.

    Raises `NonFiniteError` at the first tile that holds NaN or infinity.
    """
    width = block.shape[1]
    buffer = block_buffer((tile_rows(block), width), dtype)
    # Short rows are taken several at once, as one line long enough to vectorise.
    repeats = min(len(buffer), -(-_LINE // width))
    line_centre, line_totals = np.empty((repeats, width)), np.zeros((repeats, width))
    line_centre[:] = centre
    for rows, tile in tiles(block):
        centred = buffer[: len(tile)]
        if not _centre(tile.ravel(), line_centre.ravel(), centred.ravel(), line_totals.ravel()):
            raise NonFiniteError
        yield rows, centred
    if totals is not None:
        totals += line_totals.sum(axis=0)


def require_finite(sums: np.ndarray | float) -> None:
    """Raise `NonFiniteError` unless these sums of a block's values are finite."""
    if not np.isfinite(sums).all():
        raise NonFiniteError


def check_block(block: np.ndarray) -> None:
    """Raise `NonFiniteError` if the block holds NaN or infinity."""
    if block.dtype.kind == "f":
        for _, tile in tiles(block):
            if not _all_finite(tile.ravel()):
                raise NonFiniteError


@strict_kernel
def _centre(values: np.ndarray, centre: np.ndarray, out: np.ndarray, totals: np.ndarray) -> bool:
    for start in range(0, values.size, centre.size):
        line, out_line = values[start : start + centre.size], out[start : start + centre.size]
        for j in range(line.size):
            value = line[j] - centre[j]
            out_line[j] = value
            totals[j] += value
    return _all_finite(totals)


@kernel
def _all_finite(values: np.ndarray) -> bool:
    n_finite = 0
    for i in range(values.size):
        n_finite += abs(values[i]) < np.inf
    return n_finite == values.size
