"""Find good starting centres for K-means, on a dense or CSR sample in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from hdmv.engine.plan import Job
from hdmv.engine.threads import mapping, threads_for
from hdmv.kernels.nearest import Nearest, centred_in_float32, sweep_products
from hdmv.kernels.starts import descend, seeds, sparse_seeds
from hdmv.kernels.tiles import TILE_BYTES, kernel_ready

# Starts are compared once they are this near to settled. Only the best goes on.
_TOLERANCE = 1e-4
# Inertias this near differ by rounding, which must not choose between starts.
_SAME_INERTIA = 1e-9
# Up to this many rows, their inner products cost less than a few starts in all their columns.
_FEW_ROWS = 1024
# Among more clusters than this, even the best start often has two centres in one, and one in two.
_FEW_CLUSTERS = 5
_SPLIT = 0.01


@dataclass(frozen=True)
class Starts:
    """How many starts to try at most, and how many of them may agree on the best to end early."""

    most: int
    enough: int
    seed: int
    max_iter: int
    #: Whether to improve the best by moving single centres.
    mends: bool


@dataclass(frozen=True, eq=False)
class _Start:
    inertia: float
    labels: np.ndarray
    centres: np.ndarray


def best_start(sample: Any, n_clusters: int, starts: Starts, job: Job) -> np.ndarray:
    """Give the centres of least inertia that k-means++ starts reach."""
    is_dense, (n_rows, width) = isinstance(sample, np.ndarray), sample.shape
    is_wide = is_dense and starts.most > 1 and n_rows <= min(_FEW_ROWS, width // 4)
    kind = _DenseSample if is_dense else _SparseSample
    held = kind(_in_few_columns(sample, job) if is_wide else sample, starts.max_iter)
    shape = starts.most, n_clusters, 2 + int(math.log(n_clusters))
    chances = np.random.default_rng(starts.seed).random(shape)
    inertias: list[float] = []
    n_threads = min(starts.enough, threads_for(sweep_products(held.rows, n_clusters), job))
    with mapping(n_threads) as mapped:
        for found in mapped(lambda lines: held.settle(held.seed(lines)), chances):
            if not inertias or found.inertia < min(inertias) * (1 - _SAME_INERTIA):
                best = found
            inertias.append(max(found.inertia, 0))
            near = min(inertias) * (1 + _TOLERANCE)
            if sum(each <= near for each in inertias) >= starts.enough:
                break
    for _ in range(n_clusters if starts.mends and n_clusters > _FEW_CLUSTERS else 0):
        found = held.settle(_regrouped(held, best))
        if not found.inertia < best.inertia * (1 - _TOLERANCE):
            break
        best = found
    if not is_wide:
        return best.centres
    parts = (sample[best.labels == k] for k in range(n_clusters))
    return np.array([(part if len(part) else sample).mean(axis=0, dtype=float) for part in parts])


def join_closest(centres: np.ndarray, counts: np.ndarray, spared: Sequence[Any] = ()) -> int:
    """Join, in place, the two clusters whose union adds least inertia. Give the freed centre."""
    costs = cdist(centres, centres, "sqeuclidean") * counts * counts[:, None]
    costs /= np.maximum(counts + counts[:, None], 1)
    costs[list(spared)] = costs[:, list(spared)] = costs[np.tril_indices(len(centres))] = np.inf
    kept, freed = np.unravel_index(costs.argmin(), costs.shape)
    share = counts[freed] / np.maximum(counts[kept] + counts[freed], 1)
    centres[kept] += share * (centres[freed] - centres[kept])
    return int(freed)


def _regrouped(held: _DenseSample | _SparseSample, start: _Start) -> np.ndarray:
    """Split the cluster of most inertia, and join the two others whose union adds the least."""
    centres, n_clusters = start.centres.copy(), len(start.centres)
    counts, offsets = np.bincount(start.labels, minlength=n_clusters), centres - held.origin
    squares = np.einsum("ij,ij->i", offsets, offsets)
    with np.errstate(invalid="ignore"):  # A length may have overflowed float32.
        inertias = np.bincount(start.labels, held.lengths, n_clusters) - counts * squares
    loose = inertias.argmax()
    freed = join_closest(centres, counts, spared=[loose])
    step = _SPLIT * (held.row(np.argmax(start.labels == loose)) - centres[loose])
    centres[[loose, freed]] = centres[loose] - step, centres[loose] + step
    return centres


class _DenseSample:
    def __init__(self, rows: np.ndarray, max_iter: int) -> None:
        self.rows, self.max_iter = kernel_ready(rows), max_iter
        self.origin, self.centred, self.lengths = centred_in_float32(self.rows)

    def row(self, numbers: Any) -> np.ndarray:
        return self.rows[numbers].astype(np.float64)

    def seed(self, chances: np.ndarray) -> np.ndarray:
        return self.row(seeds(self.rows, self.centred, self.lengths, chances))

    def settle(self, centres: np.ndarray) -> _Start:
        inertia, labels = descend(self.rows, centres, self.max_iter, _TOLERANCE)
        return _Start(inertia, labels, centres)


class _SparseSample:
    def __init__(self, rows: Any, max_iter: int) -> None:
        self.rows, self.max_iter = rows.astype(np.float64), max_iter
        self.rows.sum_duplicates()
        # Only a column that is stored in every row can be far from 0 beside its spread.
        is_full = np.bincount(self.rows.indices, minlength=rows.shape[1]) == rows.shape[0]
        self.origin, self.centred = self.row(0) * is_full, self.rows.copy()
        self.centred.data -= self.origin[self.rows.indices]
        self.lengths = self.centred.power(2).sum(axis=1)

    def row(self, number: Any) -> np.ndarray:
        return self.rows[[number]].toarray()[0]

    def seed(self, chances: np.ndarray) -> np.ndarray:
        return self.rows[sparse_seeds(self.centred, self.lengths, chances)].toarray()

    def settle(self, centres: np.ndarray) -> _Start:
        for _ in range(self.max_iter):
            found = Nearest(centres, keep_labels=True)(self.rows)
            centres, inertia = centres + found.steps, found.inertia - found.gain
            if found.gain <= _TOLERANCE * inertia:
                break
        return _Start(inertia, found.labels[0], centres)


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

    bands = np.array_split(rows, threads_for(rows.size, job), axis=1)
    with mapping(len(bands)) as mapped:
        products = np.sum(list(mapped(products_of, bands)), axis=0)
    products[np.diag_indices_from(products)] += 1e-13 * products.trace() or 1.0
    return np.linalg.cholesky(products)
