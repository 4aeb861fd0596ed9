"""Euclidean K-means: Lloyd's passes over blocks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import count, pairwise
from typing import Any, cast

import numpy as np

from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.starts import join_closest
from hdmv.engine.threads import mapping, threads_for
from hdmv.io.source import Source
from hdmv.kernels.nearest import (
    Nearest,
    Tally,
    Tracker,
    strip_height,
    sweep_products,
)
from hdmv.kernels.tiles import tiles

# A smaller share of the inertia is rounding.
_NO_GAIN = 1e-24
_TILES_IN_THE_BUDGET = 16
# Sampling alone seldom puts the inertia this far above its estimate.
_UNEXPECTED = 1.1

Assign = Callable[[np.ndarray], Tally]


@dataclass(frozen=True, eq=False)
class Partition:
    """Centres, their tally, and the passes that it took to find them."""

    centres: np.ndarray
    tally: Tally
    n_iter: int


def nearest_labels(source: Source, centres: np.ndarray, job: Job) -> np.ndarray:
    """Give the number of each row's nearest centre, or -1 if it is omitted. Lazy as the source."""
    needs, function = _footprint(centres, job), cast(Any, Nearest(centres))
    return map_rows(source, function, job, (), np.int32, footprint=needs, missing=-1)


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
    n_parts = threads_for(sweep_products(rows, len(centres)), job)
    edges = [len(rows) * part // n_parts for part in range(n_parts + 1)]
    trackers = [Tracker(rows[start:stop], centres) for start, stop in pairwise(edges)]
    with mapping(n_parts) as mapped:
        yield lambda centres: reduce(operator.add, mapped(lambda each: each(centres), trackers))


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


def with_far_rows(
    found: Partition,
    expected: float,
    settle: Callable[[np.ndarray, bool], Partition],
    source: Source,
    job: Job,
) -> Partition:
    """Give centres to far groups that a sample has missed, while that lowers the inertia.

    They show as more inertia than the sample leads one to expect. ``settle`` runs Lloyd's steps
    from some centres: to the end, or only a few.
    """
    for _ in range(len(found.centres) - 1):
        if found.tally.inertia <= _UNEXPECTED * expected:
            break
        centres = found.centres.copy()
        far = reduce_rows(source, _Furthest(centres), job, merge=_further, label="Finding far rows")
        centres[join_closest(centres, found.tally.counts)] = far[1]
        trial = settle(centres, False)
        if not trial.tally.inertia < found.tally.inertia:
            break
        found = settle(trial.centres, True)
    return found


@dataclass(frozen=True, eq=False)
class _Furthest:
    centres: np.ndarray

    def __call__(self, block: np.ndarray) -> tuple[float, Any]:
        nearest, best = Nearest(self.centres, keep_labels=True), (-1.0, None)
        for _, tile in tiles(block):
            gaps = np.linalg.norm(tile - self.centres[nearest(tile).labels[0]], axis=1)
            best = _further(best, (gaps.max(), tile[gaps.argmax()].copy()))
        return best


def _further(first: tuple[float, Any], second: tuple[float, Any]) -> tuple[float, Any]:
    return second if second[0] > first[0] else first


def _refilled(centres: np.ndarray, counts: np.ndarray, sample: Any) -> np.ndarray:
    """Move each centre that has no rows to the row that is furthest from all others."""
    centres, filled = centres.copy(), counts > 0
    sample = sample if isinstance(sample, np.ndarray) else sample.toarray()
    for empty in np.flatnonzero(~filled):
        centres[empty], filled[empty] = _Furthest(centres[filled])(sample)[1], True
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
