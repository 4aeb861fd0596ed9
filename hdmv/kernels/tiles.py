"""Cut a block into cache-sized tiles, and centre them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hdmv.dtypes import output_dtype
from hdmv.kernels.jit import kernel, strict_kernel

TILE_BYTES = 2**20
# BLAS packs its other operand once for each call, which takes this many rows to pay off.
_BLAS_ROWS = 512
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
    ready = np.require(values, dtype, ("C", "A", "E")).view()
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
    """Yield tiles of ``block - centre`` in one reused buffer, adding column sums to ``totals``.

    Raises `NonFiniteError` at the first tile that holds NaN or infinity.
    """
    buffer = np.empty((tile_rows(block), block.shape[1]), dtype)
    totals = np.zeros(block.shape[1]) if totals is None else totals
    for rows, tile in tiles(block):
        centred = buffer[: len(tile)]
        _centre(tile, centre, centred, totals)
        require_finite(totals)
        yield rows, centred


def require_finite(sums: np.ndarray | float) -> None:
    """Raise `NonFiniteError` unless these sums of a block's values are finite."""
    if not np.isfinite(sums).all():
        raise NonFiniteError


def check_block(block: np.ndarray) -> None:
    """Raise `NonFiniteError` if the block holds NaN or infinity."""
    if block.dtype.kind == "f":
        for _, tile in tiles(block):
            require_finite(_zero_if_finite(tile.reshape(-1)))


@strict_kernel
def _centre(tile: np.ndarray, centre: np.ndarray, out: np.ndarray, totals: np.ndarray) -> None:
    for i in range(tile.shape[0]):
        for j in range(tile.shape[1]):
            value = tile[i, j] - centre[j]
            out[i, j] = value
            totals[j] += value


@kernel
def _zero_if_finite(values: np.ndarray) -> float:
    n_bad = 0
    for i in range(values.size):
        n_bad += not abs(values[i]) < np.inf
    return np.nan if n_bad else 0.0
