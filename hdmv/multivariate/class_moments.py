"""One pass of per-class moments, with classes that are found along the way."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, relative_rounding
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.io.source import Source
from hdmv.kernels.blas import add_gram
from hdmv.kernels.jit import strict_kernel
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import require_finite, tile_rows, tiles
from hdmv.multivariate.base import require_covariance, require_memory
from hdmv.multivariate.labels import classes_of, encode, union
from hdmv.multivariate.rows import WIDE_FIT, require_room_for_rows

# Each class's matrix is held by the running tasks, by the merges that wait, and by the model.
_COPIES_OF_CLASS_MATRICES = 8
# Past this width the classes' matrices rival a block, so the plan must expect them.
_PILOT_WIDTH, _PILOT_LABELS = 200, 4096


@dataclass(frozen=True, eq=False)
class PooledMoments:
    """Each class's count and mean, and the scatter of all rows about their own class's mean."""

    classes: np.ndarray
    counts: np.ndarray
    means: np.ndarray
    scatter: Any
    #: Up to d of the rows: the first, when they are sorted by class and then by position.
    first_rows: np.ndarray

    def first_codes(self) -> np.ndarray:
        """Give the place among the classes of each of `first_rows`."""
        return np.searchsorted(self.counts.cumsum(), np.arange(len(self.first_rows)), "right")

    def __add__(self, other: PooledMoments) -> PooledMoments:
        classes, places = union(self.classes, other.classes)
        ours, theirs = np.split(places, [len(self.classes)])
        counts, means = np.zeros(len(classes), int), np.zeros((len(classes), self.means.shape[1]))
        counts[ours], means[ours] = self.counts, self.means
        steps, before = other.means - means[theirs], counts[theirs]
        counts[theirs] += other.counts
        shares = other.counts / counts[theirs]
        means[theirs] += steps * shares[:, None]
        steps *= np.sqrt(before * shares)[:, None]
        codes = np.concatenate([ours[self.first_codes()], theirs[other.first_codes()]])
        order = np.argsort(codes, kind="stable")[: means.shape[1]]
        first_rows = np.concatenate([self.first_rows, other.first_rows])[order]
        scatter = self.scatter + other.scatter + steps.T @ steps
        return PooledMoments(classes, counts, means, scatter, first_rows)

    def as_moments(self, covariance: np.ndarray, dtype: np.dtype) -> Moments:
        """Dress a covariance as moments of these rows, so that its rank allows for rounding."""
        n_rows, verdicts = int(self.counts.sum()), np.zeros(len(covariance), np.uint8)
        mean = self.counts @ self.means / n_rows
        return Moments(n_rows, mean, covariance * n_rows, relative_rounding(dtype), verdicts)


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """The moments of each class."""

    classes: np.ndarray
    moments: list[Moments]

    def pooled(self) -> PooledMoments:
        counts = np.array([part.n for part in self.moments], int)
        means = np.array([part.mean for part in self.moments])
        scatter = sum(part.scatter for part in self.moments)
        return PooledMoments(self.classes, counts, means, scatter, means[:0])

    def total(self) -> Moments:
        return reduce(operator.add, self.moments)


def pooled_moments(source: Source, labels: list[Source], job: Job) -> PooledMoments:
    """Compute the class means and one scatter matrix, however many classes there are."""
    require_covariance(source.shape, job)
    footprint = Footprint(source.row_bytes, 40 * source.shape[1] ** 2)
    function = _PooledBlock(job.nan_policy)
    return reduce_rows(source, function, job, along=labels, footprint=footprint, label="Fitting")


def class_moments(source: Source, labels: list[Source], job: Job) -> ClassMoments:
    """Compute each class's moments."""
    require_covariance(source.shape, job)
    width, expected = source.shape[1], 1
    if width > _PILOT_WIDTH:
        first = [part.read(slice(0, _PILOT_LABELS)) for part in labels]
        expected = len(classes_of(first[0], first[1], "omit")[1])
        _require_room(expected, width, job)
    return reduce_rows(
        source,
        _ClassBlock(job),
        job,
        merge=partial(_merge_classes, job=job),
        along=labels,
        footprint=Footprint(source.row_bytes, 8 * (2 * expected + 1) * width**2),
        label="Fitting",
    )


def class_rows(
    source: Source, labels: list[Source], job: Job, reason: str = WIDE_FIT, advice: str = ""
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give the classes and the rows of each, in float64, if they fit in memory."""
    require_room_for_rows(source.shape, job, reason, advice)
    function = partial(_labelled_rows, nan_policy=job.nan_policy)
    blocks, names = zip(*reduce_rows(source, function, job, along=labels), strict=True)
    rows, (classes, codes) = np.concatenate(blocks), union(*names)
    return classes, [rows[codes == code] for code in range(len(classes))]


def _labelled_rows(block: np.ndarray, *labels: np.ndarray, nan_policy: str) -> list[Any]:
    block, classes, codes = encode(block, labels[0], labels[1], nan_policy)
    return [(block.astype(FLOAT64), classes[codes])]


def _require_room(n_classes: int, width: int, job: Job) -> None:
    require_memory(
        f"The covariances of {n_classes:,} classes in {width:,} columns",
        _COPIES_OF_CLASS_MATRICES * n_classes * 8 * width**2,
        job,
        ", or use LinearDiscriminantAnalysis(), which keeps one",
    )


@dataclass(frozen=True)
class _ClassBlock:
    job: Job
    checks_values = True

    def __call__(self, block: np.ndarray, labels: np.ndarray, numbers: np.ndarray) -> ClassMoments:
        block, classes, codes = encode(block, labels, numbers, self.job.nan_policy)
        _require_room(len(classes), block.shape[1], self.job)
        # Small integers sort by radix, in linear time.
        order = np.argsort(codes.astype(np.min_scalar_type(len(classes))), kind="stable")
        members = np.split(order, np.bincount(codes).cumsum())[:-1]
        block, buffer = np.ascontiguousarray(block), block_buffer(block.shape, block.dtype)
        moments = [
            block_moments(block.take(rows, axis=0, out=buffer[: len(rows)], mode="clip"))
            for rows in members
        ]
        return ClassMoments(classes, moments)


def _merge_classes(first: ClassMoments, second: ClassMoments, job: Job) -> ClassMoments:
    classes, places = union(first.classes, second.classes)
    merged: dict[int, Moments] = {}
    for place, moments in zip(places.tolist(), first.moments + second.moments, strict=True):
        _require_room(len(classes), len(moments.mean), job)
        merged[place] = merged[place] + moments if place in merged else moments
    return replace(first, classes=classes, moments=[merged[i] for i in range(len(classes))])


@dataclass(frozen=True)
class _PooledBlock:
    nan_policy: str
    checks_values = True

    def __call__(self, block: np.ndarray, labels: np.ndarray, numbers: np.ndarray) -> PooledMoments:
        block, classes, codes = encode(block, labels, numbers, self.nan_policy)
        width, counts = block.shape[1], np.bincount(codes)
        # Any member is near enough to centre its class, and leaves a constant column at exactly 0.
        members = np.empty(len(classes), np.intp)
        members[codes] = np.arange(len(codes))
        centres = block[members].astype(FLOAT64, order="C")
        totals, gram = np.zeros(centres.shape), np.zeros((width, width))
        buffer = block_buffer((tile_rows(block), width), FLOAT64)
        for rows, tile in tiles(block):
            _centre_by_class(tile, codes[rows], centres, buffer, totals)
            add_gram(buffer[: len(tile)], gram)
        require_finite(totals)
        offsets = totals / counts[:, None]
        upper = np.triu(gram - totals.T @ offsets)
        early = np.flatnonzero(codes <= np.searchsorted(counts.cumsum(), width))
        first_rows = block[early[np.argsort(codes[early], kind="stable")[:width]]]
        scatter = upper + np.triu(upper, 1).T
        return PooledMoments(classes, counts, centres + offsets, scatter, first_rows)


@strict_kernel
def _centre_by_class(
    tile: np.ndarray, codes: np.ndarray, centres: np.ndarray, out: np.ndarray, totals: np.ndarray
) -> None:
    for i in range(len(tile)):
        row, centre, total, centred = tile[i], centres[codes[i]], totals[codes[i]], out[i]
        for j in range(len(row)):
            value = row[j] - centre[j]
            centred[j] = value
            total[j] += value
