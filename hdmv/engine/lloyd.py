"""Euclidean K-means: Lloyd's passes over blocks, from k-means++ starts on a sample."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count, pairwise
from typing import Any

import numpy as np

from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.threads import mapping, threads_for
from hdmv.io.source import Source
from hdmv.kernels.nearest import Nearest, Tally, Tracker, centred_in_float32, strip_height
from hdmv.kernels.starts import descend, seeds, sparse_seeds
from hdmv.kernels.tiles import TILE_BYTES, kernel_ready

# Starts are compared once they are this near to settled. Only the best goes on.
_START_TOLERANCE = 1e-4
# Smaller shares of the inertia are rounding: between two starts, and in a step's gain.
_SAME_INERTIA, _NO_GAIN = 1e-9, 1e-24
# Up to this many rows, their inner products cost less than a few starts in all their columns.
_FEW_ROWS = 1024
# What a row costs beside its products with the centres.
_PRODUCTS_PER_ROW = 64
_TILES_IN_THE_BUDGET = 16

Assign = Callable[[np.ndarray], Tally]


@dataclass(frozen=True, eq=False)
class Partition:
    """Centres, their tally, and the passes that it took to find them."""

    centres: np.ndarray
    tally: Tally
    n_iter: int


@dataclass(frozen=True)
class Starts:
    """How many starts to try at most, and how many of them may agree on the best to end early."""

    most: int
    enough: int
    seed: int


def nearest_labels(source: Source, centres: np.ndarray, job: Job) -> np.ndarray:
    """Give the number of each row's nearest centre, or -1 if it is omitted. Lazy as the source."""
    needs = _footprint(centres, job)
    return map_rows(source, Nearest(centres), job, (), np.int32, footprint=needs, missing=-1)


def best_start(sample: Any, n_clusters: int, starts: Starts, max_iter: int, job: Job) -> np.ndarray:
    """Give the centres of least inertia that k-means++ starts reach on dense or CSR rows."""
    is_dense, (n_rows, width) = isinstance(sample, np.ndarray), sample.shape
    is_wide = is_dense and starts.most > 1 and n_rows <= min(_FEW_ROWS, width // 4)
    if is_dense:
        rows = kernel_ready(_in_few_columns(sample, job) if is_wide else sample)
        start = partial(_dense_start, rows, *centred_in_float32(rows)[1:], max_iter)
    else:
        rows = sample.astype(np.float64)
        rows.sum_duplicates()
        start = partial(_sparse_start, rows, max_iter)
    shape = starts.most, n_clusters, 2 + int(math.log(n_clusters))
    least, inertias = np.inf, []
    with mapping(min(starts.enough, _threads_for(rows, n_clusters, job))) as mapped:
        for inertia, *found in mapped(start, np.random.default_rng(starts.seed).random(shape)):
            if inertia < least * (1 - _SAME_INERTIA):
                least, (labels, centres) = inertia, found
            inertias.append(inertia)
            if (
                sum(each <= least + abs(least) * _START_TOLERANCE for each in inertias)
                >= starts.enough
            ):
                break
    if not is_wide:
        return centres
    parts = (sample[labels == k] for k in range(n_clusters))
    return np.array([(part if len(part) else sample).mean(axis=0, dtype=float) for part in parts])


def _dense_start(rows: Any, centred: Any, lengths: Any, max_iter: int, chances: Any) -> tuple:
    centres = rows[seeds(rows, centred, lengths, chances)].astype(np.float64)
    return *descend(rows, centres, max_iter, _START_TOLERANCE), centres


def _sparse_start(rows: Any, max_iter: int, chances: np.ndarray) -> tuple:
    centres = sparse_seeds(rows, chances)
    for _ in range(max_iter):
        found = Nearest(centres)(rows)
        centres, inertia = centres + found.steps, found.inertia - found.gain
        if found.gain <= _START_TOLERANCE * inertia:
            break
    return inertia, None, centres


def _in_few_columns(rows: np.ndarray, job: Job) -> np.ndarray:
    """Give rows with the same distances between them, in as many columns as there are rows."""
    step = max(256, TILE_BYTES // (16 * len(rows)))

    def products_of(band: np.ndarray) -> np.ndarray:
        total = np.zeros((len(band), len(band)))
        for start in range(0, band.shape[1], step):
            steps = band[:, start : start + step].astype(np.float64)
            steps -= steps[0].copy()
            total += steps @ steps.T
        return total

    bands = np.array_split(rows, _threads_for(rows, 1, job), axis=1)
    with mapping(len(bands)) as mapped:
        products = sum(mapped(products_of, bands))
    products[np.diag_indices_from(products)] += 1e-13 * products.trace() or 1.0
    return np.linalg.cholesky(products)


@contextmanager
def passes(source: Source, job: Job, keep_labels: bool) -> Iterator[Assign]:
    """Give the function that assigns all rows of a source, in one pass."""
    numbers = count(1)

    def assign(centres: np.ndarray) -> Tally:
        function, label = Nearest(centres, keep_labels), f"Clustering, pass {next(numbers)}"
        return reduce_rows(source, function, job, footprint=_footprint(centres, job), label=label)

    yield assign


@contextmanager
def tracking(rows: np.ndarray, centres: np.ndarray, job: Job) -> Iterator[Assign]:
    """Give what `passes` does, for complete rows in memory. It skips those that cannot move."""
    n_parts = _threads_for(rows, len(centres), job)
    edges = [len(rows) * part // n_parts for part in range(n_parts + 1)]
    trackers = [Tracker(rows[start:stop], centres) for start, stop in pairwise(edges)]
    with mapping(n_parts) as mapped:
        yield lambda centres: reduce(operator.add, mapped(lambda each: each(centres), trackers))


def _threads_for(rows: Any, n_clusters: int, job: Job) -> int:
    return threads_for(rows.size * n_clusters + rows.shape[0] * _PRODUCTS_PER_ROW, job)


def lloyd(
    assign: Assign, centres: np.ndarray, sample: np.ndarray, max_iter: int, tol: float
) -> Partition:
    """Move centres to their rows' means until that gains under ``tol`` of the inertia.

    Where there are more rows than the sample, steps are dear, and momentum saves most of them.
    It is dropped whenever it overshoots.
    """
    means, streak, promised, tol = centres, 0, np.inf, max(tol, _NO_GAIN)
    for n_iter in range(1, max_iter + 2):
        found = assign(centres)
        steps, gain = found.steps, found.gain
        if n_iter > max_iter or (gain <= tol * found.inertia and found.counts.all()):
            break
        if streak > 1 and found.inertia > promised:
            centres, streak = means, 0
            continue
        earlier, means, promised = means, centres + steps, found.inertia - gain
        if not found.counts.all():
            means, streak = _refilled(means, found.counts, sample), 0
            if np.array_equal(means, centres):  # There are too few distinct rows.
                break
        momentum = streak / (streak + 3) if found.counts.sum() > sample.shape[0] else 0.0
        centres, streak = means + momentum * (means - earlier), streak + 1 if momentum else 1
    return Partition(centres, found, min(n_iter, max_iter))


def _refilled(centres: np.ndarray, counts: np.ndarray, sample: Any) -> np.ndarray:
    """Move each centre that has no rows to the row that is furthest from all others."""
    centres, filled = centres.copy(), counts > 0
    sample = sample if isinstance(sample, np.ndarray) else sample.toarray()
    for empty in np.flatnonzero(~filled):
        labels = Nearest(centres[filled], keep_labels=True)(sample).labels[0]
        gaps = np.linalg.norm(sample - centres[filled][labels], axis=1)
        centres[empty], filled[empty] = sample[gaps.argmax()], True
    return centres


def tile_footprint(row_bytes: int, n_rows: int, job: Job) -> Footprint:
    """Give the needs of a tile. Under a tight budget, blocks are made smaller than a whole one."""
    if _TILES_IN_THE_BUDGET * row_bytes * n_rows > job.memory:
        return Footprint(per_row=row_bytes)
    return Footprint(per_task=row_bytes * n_rows)


def _footprint(centres: np.ndarray, job: Job) -> Footprint:
    n_clusters, width = centres.shape
    tile = tile_footprint(4 * (n_clusters + width), strip_height(n_clusters, width), job)
    return Footprint(tile.per_row + 12, tile.per_task + 4 * centres.nbytes, 2 * centres.nbytes)
