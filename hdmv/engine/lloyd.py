"""Euclidean K-means: Lloyd's passes over blocks, from k-means++ starts on a sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.progress import watch
from hdmv.io.source import ArraySource, Source
from hdmv.kernels.nearest import Nearest, Tally
from hdmv.kernels.tiles import TILE_BYTES

# Starts are compared once they are this near to settled. Only the best goes on.
_START_TOLERANCE = 1e-4
_TILES_IN_THE_BUDGET = 16


@dataclass(frozen=True, eq=False)
class Partition:
    """Centres, their tally, and the passes that it took to find them."""

    centres: np.ndarray
    tally: Tally
    n_iter: int


def nearest_labels(source: Source, centres: np.ndarray, job: Job) -> np.ndarray:
    """Give the number of each row's nearest centre, or -1 if it is omitted. Lazy as the source."""
    needs = _footprint(centres, job)
    return map_rows(source, Nearest(centres), job, (), np.int32, footprint=needs, missing=-1)


def tally(source: Source, centres: np.ndarray, job: Job, keep_labels: bool = False) -> Tally:
    """Assign all rows to their nearest centres, in one pass."""
    function = Nearest(centres, keep_labels)
    return reduce_rows(
        source, function, job, footprint=_footprint(centres, job), label="Clustering"
    )


def best_start(
    sample: np.ndarray, n_clusters: int, n_starts: int, job: Job, max_iter: int, seed: int
) -> np.ndarray:
    """Give the centres of least inertia that k-means++ starts reach on rows in memory."""
    from sklearn.cluster import kmeans_plusplus

    # Its distances come from inner products, which cancel far from the origin.
    centred, random = sample - sample.mean(axis=0), np.random.RandomState(seed)
    found = []
    with watch(lambda *_: None):
        for _ in range(n_starts):
            start = sample[kmeans_plusplus(centred, n_clusters, random_state=random)[1]]
            found.append(lloyd(ArraySource(sample), start, sample, job, max_iter, _START_TOLERANCE))
    return min(found, key=lambda partition: partition.tally.inertia).centres


def lloyd(
    source: Source,
    centres: np.ndarray,
    sample: np.ndarray,
    job: Job,
    max_iter: int,
    tol: float,
    keep_labels: bool = False,
) -> Partition:
    """Move centres to their rows' means until that gains under ``tol`` of the inertia.

    Where the source is larger than the sample, passes are dear, and momentum saves most of them.
    It is dropped whenever it overshoots.
    """
    means, streak, promised = centres, 0, np.inf
    for n_iter in range(1, max_iter + 2):
        found = tally(source, centres, job, keep_labels)
        steps = found.steps
        gain = float(np.sum(found.pulls * steps))
        if n_iter > max_iter or (gain <= tol * found.inertia and found.counts.all()):
            break
        if streak > 1 and found.inertia > promised:
            centres, streak = means, 0
            continue
        earlier, means, promised = means, centres + steps, found.inertia - gain
        if not found.counts.all():
            means, streak = _refilled(means, found.counts, sample), 0
        momentum = streak / (streak + 3) if source.shape[0] > len(sample) else 0.0
        centres, streak = means + momentum * (means - earlier), streak + 1 if momentum else 1
    return Partition(centres, found, min(n_iter, max_iter))


def _refilled(centres: np.ndarray, counts: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Move each centre that has no rows to the row that is furthest from all others."""
    centres, filled = centres.copy(), counts > 0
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
    tile = tile_footprint(4 * (n_clusters + width), max(1024, TILE_BYTES // (8 * width)), job)
    return Footprint(tile.per_row + 4, tile.per_task + 3 * centres.nbytes, 2 * centres.nbytes)
