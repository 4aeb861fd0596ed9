"""The least and greatest value of each column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.kernels.jit import strict_kernel
from hdmv.kernels.tiles import check_block, tiles

_LINE = 256


@dataclass(frozen=True, eq=False)
class Extent:
    """The count of some rows and their columns' ranges. ``a + b`` gives those of both sets."""

    n: int
    low: np.ndarray
    high: np.ndarray

    def __add__(self, other: Extent) -> Extent:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Extent(self.n + other.n, low, high)


def block_extent(block: Any, numbers: Any = None) -> Extent:
    """Give a dense or CSR block's extent. Raises `NonFiniteError` on NaN or infinity."""
    n_rows, width = block.shape
    if not isinstance(block, np.ndarray):
        check_block(block.data[:, None])
        low = np.where(np.bincount(block.indices, minlength=width) < n_rows, 0.0, np.inf)
        high = -low
        np.minimum.at(low, block.indices, block.data.astype(np.float64))
        np.maximum.at(high, block.indices, block.data.astype(np.float64))
        return Extent(n_rows, low, high)
    # Short rows are taken several at once, as one line long enough to vectorise.
    low = np.full((-(-_LINE // width), width), np.inf)
    high = -low
    for _, tile in tiles(block):
        check_block(tile)
        _widen(tile.ravel(), low.ravel(), high.ravel())
    return Extent(n_rows, low.min(axis=0), high.max(axis=0))


@strict_kernel
def _widen(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for start in range(0, values.size, low.size):
        line = values[start : start + low.size]
        for j in range(line.size):
            value, least, most = np.float64(line[j]), low[j], high[j]
            low[j] = value if value < least else least
            high[j] = value if value > most else most
