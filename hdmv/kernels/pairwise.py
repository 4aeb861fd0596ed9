"""Distances between two sets of embedded rows, by one product that is checked for cancellation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.kernels.jit import kernel
from hdmv.kernels.quadratic import squared_lengths
from hdmv.kernels.tiles import TILE_BYTES, kernel_ready

# Below this share of the two squared lengths, a squared distance is taken from the difference
# of the embedded rows, and below the next from that of the rows themselves.
_NEAR, _VERY_NEAR = 1e-4, 1e-10
_TILE_ROWS, _TILE_COLUMNS = 256, 1024


@dataclass(frozen=True, eq=False)
class DistancesTo:
    """The block function that measures from embedded rows to each of ``others``."""

    #: In float64, as the block is.
    others: np.ndarray
    #: The same rows before their embedding, dense or sparse.
    raw_others: Any
    #: The embedding's matrix, on a route that has one.
    matrix: np.ndarray | None

    def __call__(self, block: np.ndarray, out: np.ndarray, raw: Any) -> None:
        block, others = kernel_ready(block), kernel_ready(self.others)
        lengths, other_lengths = np.empty(len(block)), np.empty(len(others))
        squared_lengths(block, lengths)
        squared_lengths(others, other_lengths)
        width = max(1, min(len(others), _TILE_COLUMNS))
        height = min(len(block), _TILE_ROWS * _TILE_COLUMNS // width)
        buffer, largest = block_buffer((height * width,), float), float(np.finfo(out.dtype).max)
        for left in range(0, len(others), width):
            columns = slice(left, left + width)
            for top in range(0, len(block), height):
                rows = slice(top, top + height)
                first, second = block[rows], others[columns]
                tile = buffer[: len(first) * len(second)].reshape(len(first), len(second))
                with np.errstate(over="ignore", invalid="ignore"):
                    np.matmul(first, second.T, out=tile)
                    doubtful = _roots(tile, first, second, lengths[rows], other_lengths[columns])
                    if len(doubtful):
                        self._settle(tile, doubtful, raw[rows], self.raw_others[columns])
                np.minimum(tile, largest, out=out[rows, columns], casting="same_kind")

    def _settle(self, tile: np.ndarray, pairs: np.ndarray, raw: Any, raw_others: Any) -> None:
        """Measure pairs that are too near, or too far, for their embedded rows to tell."""
        size = max(1, TILE_BYTES // (8 * raw.shape[1]))
        for start in range(0, len(pairs), size):
            rows, columns = np.divmod(pairs[start : start + size], tile.shape[1])
            steps = _dense(raw[rows]) - _dense(raw_others[columns])
            moved = steps.any(axis=1)
            distances = np.where(moved, tile[rows, columns], 0.0)
            if self.matrix is not None:
                distances[moved] = np.hypot.reduce(steps[moved] @ self.matrix, axis=1, initial=0.0)
            complete = np.isfinite(steps).all(axis=1)
            tile[rows, columns] = np.where(complete, np.fmin(distances, np.inf), np.nan)


def _dense(rows: Any) -> np.ndarray:
    return np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows, dtype=np.float64)


@kernel
def _roots(
    tile: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    first_lengths: np.ndarray,
    second_lengths: np.ndarray,
) -> np.ndarray:
    """Turn inner products into distances, in place. Give the flat places of doubtful ones."""
    doubtful, count = np.empty(tile.size, np.int32), 0
    for i in range(len(first)):
        line, length, n_near = tile[i], first_lengths[i], 0
        for j in range(len(line)):
            both = length + second_lengths[j]
            square = both - 2 * line[j]
            is_clear = square > _NEAR * both
            line[j] = np.sqrt(square) if is_clear else -1.0
            n_near += not is_clear
        for j in range(len(line) if n_near else 0):
            if line[j] < 0:
                square = 0.0
                for column in range(first.shape[1]):
                    square += (first[i, column] - second[j, column]) ** 2
                line[j] = np.sqrt(square)
                if not square > _VERY_NEAR * (length + second_lengths[j]):
                    doubtful[count] = i * len(line) + j
                    count += 1
    return doubtful[:count]
