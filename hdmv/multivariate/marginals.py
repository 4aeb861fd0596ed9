"""Each column's distribution, as exact ranks at a table of knots.

One pass samples rows by their numbers, which places the knots whatever the chunks. A second counts
the values below and at each knot. Only ranks between knots are interpolated, so the largest count
there bounds the error.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import require_rows
from hdmv.engine.survey import survey
from hdmv.io.source import ALL, Source
from hdmv.kernels.jit import strict_kernel
from hdmv.kernels.tiles import check_block, kernel_ready, tiles
from hdmv.multivariate.base import require_memory
from hdmv.multivariate.rows import dense
from hdmv.storable import Storable

_SAMPLED_ROWS_PER_KNOT = 16
# Enough rows to pay for bringing a column's table into the cache.
_TILE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Marginals(Storable):
    """Piecewise linear maps between each column's values and their normal scores.

    Attributes
    ----------
    knots : ndarray of shape (d, m)
        Rising values, padded with infinity to a power of two.
    scores : ndarray of shape (d, m, 3)
        The normal scores just below, at, and just above each knot. They differ at a tie.
    errors : ndarray of shape (d,)
        The bound on the error of ``rank / (n + 1)``.
    """

    knots: np.ndarray
    scores: np.ndarray
    errors: np.ndarray

    def to_scores(self, block: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out`` with a block's normal scores."""
        for rows, tile in tiles(block, _TILE_ROWS):
            _interpolate(tile, self.knots, self.scores, out[rows])

    def to_values(self, block: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out`` with the values that have these scores, whole in a column of such knots."""
        for j, (knots, scores) in enumerate(zip(self.knots, self.scores, strict=True)):
            used = knots < np.inf
            values = np.interp(block[:, j], scores[used, ::2].ravel(), knots[used].repeat(2))
            out[:, j] = values if (knots[used] % 1).any() else np.rint(values)


def find_marginals(source: Source, job: Job, n_knots: int, seed: Any) -> Marginals:
    """Find the marginals of a source in two passes."""
    n_rows, width = source.shape
    n_knots, n_sampled = min(n_knots, n_rows), min(n_rows, _SAMPLED_ROWS_PER_KNOT * n_knots)
    table_bytes = 16 * width * 2 ** n_knots.bit_length()
    needed = 32 * n_sampled * (width + 2) + 4 * table_bytes
    require_memory("The marginals", needed, job, ", or lower n_quantiles")
    extremes, sample = survey(source, job, n_sampled, seed, _Extremes.of)
    require_rows(n_used := extremes.n, 1)
    knots = _knots(sample.read(ALL), extremes, n_knots)
    footprint = Footprint(per_task=3 * table_bytes)
    counts = reduce_rows(source, _Counts(knots), job, footprint=footprint, label="Ranking")
    between, at = counts[..., 0], counts[..., 1]
    last = np.cumsum(between + at, axis=1)
    # Tied values share their mean rank, and the map jumps over the ranks that they cover.
    reach = np.where(at > 1, at / 2, 0)[..., None] * [-1, 0, 1]
    ranks = (last - (at - 1) / 2)[..., None] + reach
    return Marginals(knots, ndtri(ranks / (n_used + 1)), between.max(axis=1) / (n_used + 1))


def _knots(sample: np.ndarray, extremes: _Extremes, n_knots: int) -> np.ndarray:
    # Cosine spacing crowds the knots into the tails, where normal scores change fastest.
    levels = (1 - np.cos(np.linspace(0, np.pi, n_knots))) / 2
    places = np.rint(levels * (len(sample) + 1)).astype(int)
    knots = np.full((sample.shape[1], 2 ** n_knots.bit_length()), np.inf)
    for j, row in enumerate(knots):
        ordered = np.r_[extremes.lowest[j], np.sort(sample[:, j]), extremes.highest[j]]
        distinct = np.unique(ordered)
        chosen = distinct if len(distinct) <= n_knots else np.unique(ordered[places])
        row[: len(chosen)] = chosen
    return knots


@dataclass(frozen=True, eq=False)
class _Extremes:
    """The number of rows, and each column's least and greatest value."""

    n: int
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, block: Any, numbers: np.ndarray) -> _Extremes:
        lowest, highest = np.full(block.shape[1], np.inf), np.full(block.shape[1], -np.inf)
        for start in range(0, block.shape[0], _TILE_ROWS):
            tile = dense(block[start : start + _TILE_ROWS])
            check_block(tile)
            _widen(kernel_ready(tile), lowest, highest)
        return cls(block.shape[0], lowest, highest)

    def __add__(self, other: _Extremes) -> _Extremes:
        lowest = np.minimum(self.lowest, other.lowest)
        return _Extremes(self.n + other.n, lowest, np.maximum(self.highest, other.highest))


@dataclass(frozen=True, eq=False)
class _Counts:
    """Counts each column's values between a knot and the one before, and at the knot."""

    knots: np.ndarray

    def __call__(self, block: np.ndarray) -> np.ndarray:
        counts = np.zeros((*self.knots.shape, 2), np.int64)
        for _, tile in tiles(block, _TILE_ROWS):
            _count(tile, self.knots, counts)
        return counts


@strict_kernel
def _widen(tile: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> None:
    for i in range(len(tile)):
        for j in range(len(lowest)):
            lowest[j], highest[j] = min(lowest[j], tile[i, j]), max(highest[j], tile[i, j])


@strict_kernel
def _search(column: np.ndarray, knots: np.ndarray, values: np.ndarray, places: np.ndarray) -> None:
    # All values take each step of the bisection together, so no load waits for the one before.
    for i in range(len(values)):
        values[i], places[i] = column[i], 0
    step = len(knots) // 2
    while step:
        for i in range(len(values)):
            places[i] += step * (knots[np.uint64(places[i] + step - 1)] < values[i])
        step //= 2


@strict_kernel
def _count(tile: np.ndarray, knots: np.ndarray, counts: np.ndarray) -> None:
    values, places = np.empty(len(tile)), np.empty(len(tile), np.int64)
    for j in range(len(knots)):
        _search(tile[:, j], knots[j], values, places)
        for i in range(len(tile)):
            counts[j, places[i], np.int64(knots[j, places[i]] == values[i])] += 1


@strict_kernel
def _interpolate(tile: np.ndarray, knots: np.ndarray, scores: np.ndarray, out: np.ndarray) -> None:
    values, places = np.empty(len(tile)), np.empty(len(tile), np.int64)
    for j in range(len(knots)):
        _search(tile[:, j], knots[j], values, places)
        for i in range(len(tile)):
            k = places[i]
            if knots[j, k] == np.inf:
                out[i, j] = scores[j, k - 1, 1]
            elif k == 0 or knots[j, k] == values[i]:
                out[i, j] = scores[j, k, 1]
            else:
                share = (values[i] - knots[j, k - 1]) / (knots[j, k] - knots[j, k - 1])
                out[i, j] = scores[j, k - 1, 2] + share * (scores[j, k, 0] - scores[j, k - 1, 2])
