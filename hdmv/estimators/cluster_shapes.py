"""The thesis's K-means, in which each cluster has its own covariance and distance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.lloyd import tile_footprint
from hdmv.engine.plan import Footprint, Job
from hdmv.estimators.measuring import fit_to_part, is_quadratic, squared_distances, tile_height
from hdmv.io.source import ArraySource, Source
from hdmv.kernels.moments import Moments, block_moments
from hdmv.storable import Storable

# A cluster that falls below this share of its Euclidean size is dwindling.
_SMALLEST_SHARE = 0.25
# This share of the rows may change sides in any step, with no meaning.
_JITTER = 0.002


@dataclass(frozen=True, eq=False)
class ClusterShapes(Storable):
    """One fitted distance for each cluster, of rows scaled to ``(row - low) / span``."""

    low: np.ndarray
    span: np.ndarray
    #: None marks a cluster too small for the distance. It gets the Euclidean one, over `radius`.
    models: list[Any]
    means: np.ndarray
    #: The mean squared distance in the Euclidean clustering.
    radius: float

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        """Give rows in the units that the clusters are in."""
        return (rows - self.low) / self.span

    def squares(self, scaled: np.ndarray, job: Job) -> np.ndarray:
        """Give the (clusters, rows) squared distances, which average 1 on a cluster's rows."""
        found, source = np.empty((len(self.models), len(scaled))), ArraySource(scaled)
        for k, model in enumerate(self.models):
            if model is None:
                found[k] = ((scaled - self.means[k]) ** 2).sum(axis=1) / self.radius
            else:
                found[k] = squared_distances(model, source, job)
                found[k] /= _mean_square(model)
        return found

    def labels(self, source: Source, job: Job) -> Any:
        """Give the number of each row's nearest cluster, or -1 if it is omitted."""
        function = _Assignment(self, replace(job, threads=1))
        return map_rows(
            source, function.fill, job, (), np.int32, footprint=self._footprint(job), missing=-1
        )

    def census(
        self, source: Source, job: Job, with_moments: bool, keep_labels: bool = False
    ) -> Census:
        """Assign all rows, in one pass."""
        function = _Assignment(self, replace(job, threads=1), with_moments, keep_labels)
        needs = self._footprint(job, with_moments)
        return reduce_rows(source, function, job, footprint=needs, label="Clustering")

    def _footprint(self, job: Job, with_moments: bool = False) -> Footprint:
        n_clusters, width = self.means.shape
        tile = tile_footprint(8 * (n_clusters + 3 * width), tile_height(width), job)
        matrices = 8 * n_clusters * width**2 * with_moments
        return Footprint(tile.per_row, tile.per_task + 3 * matrices, shared=8 * matrices)


@dataclass(frozen=True, eq=False)
class Census:
    """The clusters' sizes and moments, and their rows' total squared distance."""

    counts: np.ndarray
    inertia: float
    moments: list[Moments]
    labels: list[np.ndarray]

    def __add__(self, other: Census) -> Census:
        moments = [a + b for a, b in zip(self.moments, other.moments, strict=True)]
        counts, inertia = self.counts + other.counts, self.inertia + other.inertia
        return Census(counts, inertia, moments, self.labels + other.labels)


def settle(
    template: Any,
    shapes: ClusterShapes,
    sample: np.ndarray,
    labels: np.ndarray,
    job: Job,
    most: int,
    slack: float,
) -> tuple[ClusterShapes, int]:
    """Refit the clusters' distances and reassign the scaled sample, until its labels repeat.

    Such steps minimise nothing, and one cluster can swallow others. That shows as a cluster that
    dwindles, or as ever more rows on the move, while the clusters grow looser than they began.
    The result is then the step that had moved the fewest rows.
    """
    n_clusters, spreads = len(shapes.means), _spreads(sample)
    floors = _SMALLEST_SHARE * np.bincount(labels, minlength=n_clusters)
    calmest, fewest, first_looseness = shapes, np.inf, None
    seen: set[int] = set()
    while len(seen) < most and (key := hash(labels.tobytes())) not in seen:
        seen.add(key)
        parts = [sample[labels == k] for k in range(n_clusters)]
        shapes = _fitted(template, shapes, parts, spreads)
        before, labels = labels, shapes.squares(sample, job).argmin(axis=0)
        sizes, moved = np.bincount(labels, minlength=n_clusters), np.mean(labels != before)
        looseness = sum(map(_looseness, shapes.models))
        first_looseness = looseness if first_looseness is None else first_looseness
        is_unsettled = (sizes < floors).any() or moved > 2 * fewest + _JITTER
        if (is_unsettled and not looseness < first_looseness) or not sizes[floors > 0].all():
            return calmest, len(seen)
        if moved <= fewest:
            calmest, fewest = shapes, moved
        if moved <= slack:
            break
    return shapes, len(seen)


def _looseness(model: Any) -> float:
    """Give a cluster's rows times the log volume of its unit ball, or NaN if that is not known."""
    if not is_quadratic(model) or model.rank_ is None:
        return np.nan
    gains, level, scale = model.gains_, _mean_square(model), model.spectrum_.scale
    log_volume = -np.log(gains.values[gains.values > 0] / level).sum()
    if gains.outside:
        log_volume -= (model.n_features_in_ - model.rank_) * np.log(gains.outside / level)
    if scale is not None:
        log_volume += 2 * np.log(scale).sum()
    return model.n_samples_seen_ * float(log_volume)


def refitted(template: Any, shapes: ClusterShapes, census: Census, sample: np.ndarray) -> Any:
    """Fit each cluster's distance to the moments of all its rows."""
    spreads, models, means = _spreads(sample), list(shapes.models), shapes.means.copy()
    for k, moments in enumerate(census.moments):
        if models[k] is not None and moments.n >= models[k].n_samples_seen_ / 2:
            models[k], means[k] = _fit(template, moments, spreads) or models[k], moments.mean
    return replace(shapes, models=models, means=means)


def _fitted(
    template: Any, shapes: ClusterShapes, parts: list[np.ndarray], spreads: np.ndarray
) -> ClusterShapes:
    means = np.array([p.mean(axis=0) if len(p) else shapes.means[k] for k, p in enumerate(parts)])
    models = [_fit(template, ArraySource(part), spreads) for part in parts]
    return replace(shapes, models=models, means=means)


def _fit(template: Any, part: Source | Moments, spreads: np.ndarray) -> Any:
    try:
        return fit_to_part(template, part, spreads)
    except ValueError:  # The cluster has too few distinct rows for this distance.
        return None


def _spreads(sample: np.ndarray) -> np.ndarray:
    spreads = sample.std(axis=0)
    return np.where(spreads > 0, spreads, 1.0)


def _mean_square(model: Any) -> float:
    """Give the mean over a cluster's own rows: for a minimal-variance distance, its rank."""
    if not is_quadratic(model):
        return 1.0
    counts = model.spectrum_.multiplicities
    return float(
        np.sum(model.gains_.values * model.eigenvalues_ * (1 if counts is None else counts))
    )


@dataclass(frozen=True, eq=False)
class _Assignment:
    shapes: ClusterShapes
    job: Job
    with_moments: bool = False
    keep_labels: bool = False

    def _tiles(self, block: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        height = tile_height(block.shape[1])
        for rows in (slice(start, start + height) for start in range(0, len(block), height)):
            scaled = self.shapes.scaled(block[rows])
            yield rows, scaled, self.shapes.squares(scaled, self.job)

    def fill(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, _, squares in self._tiles(block):
            out[rows] = squares.argmin(axis=0)

    def __call__(self, block: np.ndarray) -> Census:
        n_clusters, width = self.shapes.means.shape
        wanted = range(n_clusters * self.with_moments)
        total = Census(np.zeros(n_clusters, int), 0.0, [Moments.empty(width) for _ in wanted], [])
        for _, scaled, squares in self._tiles(block):
            labels = squares.argmin(axis=0)
            moments = [block_moments(scaled.compress(labels == k, axis=0)) for k in wanted]
            counts = np.bincount(labels, minlength=n_clusters)
            kept = [labels.astype(np.int32)] if self.keep_labels else []
            total += Census(counts, float(squares.min(axis=0).sum()), moments, kept)
        return total
