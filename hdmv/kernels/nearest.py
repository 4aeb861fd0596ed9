"""Assign rows to their nearest centres, and sum each centre's rows, in one sweep.

A float32 product ranks the centres. Where its rounding could change the winner, the distances
are taken again in float64, so the result is exact and does not depend on the blocks.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hdmv.dtypes import FLOAT32
from hdmv.kernels.jit import kernel
from hdmv.kernels.tiles import centred_tiles, kernel_ready

_FLOAT32_ROUNDING = 2.0**-24
# Beyond these squared sizes, float32 products may overflow or lose digits.
_FLOAT32_SMALLEST, _FLOAT32_LARGEST = 1e-30, 1e36


@dataclass(frozen=True, eq=False)
class Tally:
    """What one assignment of rows to centres found. ``a + b`` gives that of both sets of rows."""

    counts: np.ndarray
    #: The sum of each centre's rows, measured from that centre.
    pulls: np.ndarray
    inertia: float
    #: The rows' labels, block by block, if they were asked for.
    labels: list[np.ndarray]

    @property
    def steps(self) -> np.ndarray:
        """The way from each centre to the mean of its rows."""
        return self.pulls / np.maximum(self.counts, 1)[:, None]

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            self.counts + other.counts,
            self.pulls + other.pulls,
            self.inertia + other.inertia,
            self.labels + other.labels,
        )


class Nearest:
    """The block function that gives a `Tally`, and fills ``out`` with labels if it is given."""

    checks_values = True

    def __init__(self, centres: np.ndarray, keep_labels: bool = False) -> None:
        self.centres, self.keep_labels = kernel_ready(centres), keep_labels
        self.origin = centres.mean(axis=0)
        offsets = centres - self.origin
        self.halves = (offsets**2).sum(axis=1) / 2
        with np.errstate(over="ignore"):
            self.matrix = offsets.astype(FLOAT32)

    def __call__(self, block: np.ndarray, out: np.ndarray | None = None) -> Tally:
        labels = np.empty(len(block), np.int32) if out is None else out
        counts, pulls = np.zeros(len(self.centres), np.int64), np.zeros(self.centres.shape)
        inertia = 0.0
        for rows, centred in centred_tiles(block, self.origin, FLOAT32):
            with np.errstate(over="ignore", invalid="ignore"):
                products = self.matrix @ centred.T
            margins = _rank(products, self.halves, labels[rows])
            reach = 2 * self.halves.max()
            tile = kernel_ready(block[rows])
            inertia += _settle(tile, self.centres, margins, reach, labels[rows], counts, pulls)
        return Tally(counts, pulls, inertia, [labels] if self.keep_labels else [])


@kernel
def _rank(products: np.ndarray, halves: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Label each row, and give its lead over the next centre, in halves of squared distance."""
    best, second = np.full(len(labels), np.inf), np.full(len(labels), np.inf)
    labels[:] = 0
    for k in range(len(halves)):
        line, half, label = products[k], halves[k], np.int32(k)
        for i in range(len(labels)):
            value, leader, follower = half - line[i], best[i], second[i]
            wins = value < leader
            loser = leader if wins else value
            second[i] = loser if loser < follower else follower
            best[i] = value if wins else leader
            labels[i] = label if wins else labels[i]
    return second - best


@kernel
def _settle(
    tile: np.ndarray,
    centres: np.ndarray,
    margins: np.ndarray,
    reach: float,
    labels: np.ndarray,
    counts: np.ndarray,
    pulls: np.ndarray,
) -> float:
    width, inertia = tile.shape[1], 0.0
    rounding = 4 * (np.sqrt(width) + 2) * _FLOAT32_ROUNDING
    for i in range(len(tile)):
        label, nearest = labels[i], 0.0
        for j in range(width):
            nearest += (tile[i, j] - centres[label, j]) ** 2
        size = nearest + reach
        if not (margins[i] > rounding * size + _FLOAT32_SMALLEST and size < _FLOAT32_LARGEST):
            nearest = np.inf
            for k in range(len(centres)):
                squared = 0.0
                for j in range(width):
                    squared += (tile[i, j] - centres[k, j]) ** 2
                if squared < nearest:
                    label, nearest = np.int32(k), squared
            labels[i] = label
        for j in range(width):
            pulls[label, j] += tile[i, j] - centres[label, j]
        counts[label] += 1
        inertia += nearest
    return inertia
