"""The simplicial distance from the volumes of simplices (O'Riordan's thesis, 3.2.1 and 3.2.3).

With P(x) the mean volume^delta of the simplices that join x to the bases, and c its minimiser,
distance^delta = (P(x) - P(c)) / (the data's mean P - P(c)). P is held as its logarithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hdmv.buffers import block_buffer
from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job, size_text
from hdmv.engine.routes import find_spectrum
from hdmv.engine.simplices import CompleteRows, choose_subsets, in_order_of_use
from hdmv.engine.simplicial_centre import simplicial_centre, typical_height
from hdmv.engine.spectrum import Request, require_rows
from hdmv.io.source import ArraySource, RowNumbers, Source
from hdmv.kernels.columns import SummariseColumns
from hdmv.kernels.volumes import Bases, factor_bases, log_power_sums
from hdmv.storable import Storable

# The spread among this many groups of bases gives the sampling error.
_GROUPS = 32
_PRODUCT_BYTES, _LEAST_TILE, _LARGEST_TILE = 2**24, 16, 256
# Fetching a product from beyond the cache costs about as much as forming one this wide.
_REREADING_COST = 40
# The data's mean P comes from as many rows as this much arithmetic and memory allow.
_SCALE_FLOPS, _SCALE_BYTES, _LEAST_SCALE_ROWS, _MOST_SCALE_ROWS = 2e11, 2**26, 2_000, 100_000
_ORIGIN_ROWS = 65
# Below these shares, rounding would show in the distances.
_LEAST_SPREAD, _LEAST_HEIGHT = 1e-12, 1e-11


@dataclass(frozen=True, eq=False)
class MeanVolumes:
    """Measures P for rows in the data's units."""

    bases: Bases
    origin: np.ndarray
    units: np.ndarray
    delta: float

    def logs(self, rows: np.ndarray, n_groups: int = 1) -> np.ndarray:
        """Give log P of each row, over each of some equal groups of the bases."""
        vertices = self._shared_vertices()
        size = _tile_rows(len(vertices))
        groups = np.arange(n_groups + 1) * len(self.bases.corners) // n_groups
        logs = np.empty((len(rows), n_groups))
        buffer = block_buffer((len(vertices) * min(size, len(rows)),), np.float64)
        for start in range(0, len(rows), size):
            points = _placed(rows[start : start + size], self.origin, self.units)
            norms = np.einsum("ij,ij->i", points, points)
            if not norms.max() < 1e300:
                raise ValueError("A row is too far from the data to square in float64.")
            products = buffer[: len(vertices) * len(points)].reshape(-1, len(points))
            np.matmul(vertices, points.T, out=products)
            sums = log_power_sums(self.bases, groups, self.delta, points, norms, products)
            logs[start : start + size] = sums.T
        return logs - np.log(np.diff(groups))

    def _shared_vertices(self) -> np.ndarray:
        """Give the vertices, or none if it is faster to multiply each anew for each base."""
        vertices = self.bases.vertices
        repeats, width = self.bases.corners.size / len(vertices), vertices.shape[1]
        return vertices[:0] if (repeats - 1) * width < _REREADING_COST + width / 4 else vertices

    def map(
        self, fill: Callable[..., None], source: Source, job: Job, shape: Any, dtype: DTypeLike
    ) -> Any:
        """Fill an entry for each row with ``fill(self, block, out)``."""
        scratch = _PRODUCT_BYTES + 8 * _LARGEST_TILE * self.bases.vertices.shape[1]
        # Charging rows for their bases cuts the work into blocks small enough to share out.
        footprint = Footprint(
            per_row=32 * _GROUPS + min(len(self.bases.corners), 2**13),
            shared=sum(part.nbytes for part in self.bases) + job.threads * scratch,
        )
        return map_rows(source, partial(fill, self), job, shape, dtype, footprint=footprint)


def _tile_rows(n_vertices: int) -> int:
    return min(max(_PRODUCT_BYTES // (8 * n_vertices + 1) // 16 * 16, _LEAST_TILE), _LARGEST_TILE)


def _placed(rows: np.ndarray, origin: np.ndarray, units: np.ndarray) -> np.ndarray:
    points = np.subtract(rows, origin, dtype=np.float64, order="C")
    points /= units
    return points


@dataclass(frozen=True, eq=False)
class VolumeScale(Storable):
    """Turns P into a distance."""

    #: log P at the centre, and the log of the data's mean P less that.
    log_least: float
    log_spread: float
    #: For each group of bases, P at the centre and the data's mean P, over the spread.
    group_least: np.ndarray
    group_mean: np.ndarray
    #: The share of all subsets that are not bases.
    unsampled: float
    #: The relative variance of the spread, where it comes from a sample of the rows.
    spread_variance: float

    def distances(self, volumes: MeanVolumes, block: np.ndarray, out: np.ndarray) -> None:
        """Fill in a block's distances."""
        _root(self._log_powers(volumes.logs(block)[:, 0]), volumes.delta, out)

    def squares(self, volumes: MeanVolumes, block: np.ndarray, out: np.ndarray) -> None:
        """Fill in a block's squared distances."""
        _root(self._log_powers(volumes.logs(block)[:, 0]), volumes.delta / 2, out)

    def errors(self, volumes: MeanVolumes, block: np.ndarray, out: np.ndarray) -> None:
        """Fill in the standard errors of a block's distances."""
        logs = volumes.logs(block, len(self.group_mean))
        _root(self.log_errors(logs, volumes)[0], 1, out)

    def log_errors(self, logs: np.ndarray, volumes: MeanVolumes) -> tuple[np.ndarray, np.ndarray]:
        """Give the logs of standard errors and of distances, from each group's log P."""
        log_means = _over_groups(logs, volumes.bases)
        log_powers = self._log_powers(log_means)
        # Far rows are worked on in a unit of their own size, so that nothing overflows.
        log_unit = np.maximum(log_means - self.log_spread, 0)
        powers = np.exp(log_powers - log_unit)
        residuals = (
            np.exp(logs - self.log_spread - log_unit[:, None])
            - np.outer(np.exp(-log_unit), self.group_least)
            - np.outer(powers, self.group_mean - self.group_least)
        )
        variance = self.spread_variance * powers**2
        if self.unsampled:
            variance += self.unsampled * residuals.var(axis=1, ddof=1) / logs.shape[1]
        # A step of one error, unlike the slope of the root, stays finite at the centre.
        with np.errstate(divide="ignore"):
            raised = np.logaddexp(log_powers, np.log(variance) / 2 + log_unit) / volumes.delta
        return _log_excess(raised, log_powers / volumes.delta), log_powers / volumes.delta

    def _log_powers(self, logs: np.ndarray) -> np.ndarray:
        return _log_excess(logs, self.log_least) - self.log_spread


def _log_excess(logs: Any, lower: Any) -> Any:
    """Give log(exp(logs) - exp(lower)), with the difference clipped at 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(logs > lower, logs + np.log(-np.expm1(lower - logs)), -np.inf)


def _log_mean(logs: np.ndarray, axis: int, weights: np.ndarray | None = None) -> np.ndarray:
    peak = np.maximum(logs.max(axis=axis, keepdims=True), np.finfo(float).min)
    with np.errstate(divide="ignore"):
        return np.log(np.average(np.exp(logs - peak), axis, weights)) + peak.squeeze(axis)


def _over_groups(logs: np.ndarray, bases: Bases) -> np.ndarray:
    n_groups = logs.shape[1]
    return _log_mean(logs, 1, np.diff(np.arange(n_groups + 1) * len(bases.corners) // n_groups))


def _root(logs: np.ndarray, degree: float, out: np.ndarray) -> None:
    with np.errstate(over="ignore"):
        out[:] = np.minimum(np.exp(logs / degree), np.finfo(out.dtype).max)


class SimplexVolumes(Storable):
    """The fitted distance. It keeps the rows that are vertices, in their stored type.

    Attributes
    ----------
    n : int
        The number of complete training rows.
    vertices : ndarray of shape (v, d)
    corners : ndarray of shape (s, k)
        For each base, the places of its vertices.
    centre : ndarray of shape (d,)
    typical_error : float
        The median relative sampling error of the training rows' distances.
    """

    _derived = ("volumes",)

    def __init__(
        self, source: Source, job: Job, k: int, delta: float, most: int, request: Request
    ) -> None:
        _check_memory(source, job, k, most)
        complete = CompleteRows.of(source, job)
        self.n, self.delta = complete.count, float(delta)
        require_rows(self.n, 0)
        if k >= self.n:
            raise ValueError(
                f"k = {k} is more than the rank of the data: {self.n} samples have a rank of at "
                f"most {self.n - 1}."
            )
        seed = request.random_state
        rng = np.random.default_rng(0 if seed is None else seed)
        places, self.corners = in_order_of_use(choose_subsets(self.n, k, most, rng))
        n_scale = min(self.n, _scale_rows(source.shape[1], len(places), self.corners))
        chosen = np.sort(rng.choice(self.n, n_scale, replace=False))
        self.vertices, scale_rows = complete.fetch(source, job, places, chosen)
        # A median is not dragged away by outliers, which would cost the other rows their digits.
        self.origin = np.median(self.vertices[:_ORIGIN_ROWS].astype(np.float64), axis=0)
        self.units = self._units(source, job, request.standardize)
        self._check_rank(scale_rows, job)
        self._calibrate(scale_rows, job)

    @cached_property
    def volumes(self) -> MeanVolumes:
        """The factored bases."""
        bases = factor_bases(_placed(self.vertices, self.origin, self.units), self.corners)
        return MeanVolumes(bases, self.origin, self.units, self.delta)

    def _units(self, source: Source, job: Job, standardize: bool) -> np.ndarray:
        units = np.ones(source.shape[1])
        if standardize:
            along = [RowNumbers(source.shape[0])]
            columns = reduce_rows(source, SummariseColumns(), job, along=along, label="Scaling")
            spreads = np.sqrt(columns.squares / columns.n)
            units = np.where(spreads > 8 * np.spacing(np.abs(columns.mean)), spreads, 1.0)
        reach = np.abs(_placed(self.vertices[:_ORIGIN_ROWS], self.origin, units)).max(axis=0)
        # Simplices that fill the space give the same distance in any units of the columns.
        is_unit_free = self.corners.shape[1] == len(units)
        return np.ldexp(units, np.frexp(reach if is_unit_free else reach.max())[1])

    def _check_rank(self, scale_rows: np.ndarray, job: Job) -> None:
        """Refuse a k that would measure only rounding. A few rows usually prove the rank."""
        k = self.corners.shape[1]
        few = self.vertices[: 2 * k + 16]
        if np.any(few != few[0]) and _rank(few, job) >= k:
            return
        rank = _rank(scale_rows, job)
        if k > rank:
            rows = "the data" if len(scale_rows) == self.n else f"{len(scale_rows):,} sampled rows"
            raise ValueError(
                f"k = {k} is more than the rank of {rows}, {rank} (n_features = {few.shape[1]}), "
                f"so every simplex is flat. Use a k of at most {rank}."
            )

    def _calibrate(self, rows: np.ndarray, job: Job) -> None:
        """Find the centre, and the scale at which the data's mean distance^delta is 1."""
        volumes, (n_bases, k) = self.volumes, self.corners.shape
        if typical_height(volumes.bases) <= _LEAST_HEIGHT * np.median(volumes.bases.norms) ** 0.5:
            raise _flat_error(k)
        n_groups = min(_GROUPS, n_bases)

        def measure(points: np.ndarray) -> np.ndarray:
            return volumes.map(_fill_logs, ArraySource(points), job, (n_groups,), np.float64)

        logs = measure(rows)
        # For delta <= 1 the least P may be in the dip that each vertex has.
        found = self.origin + self.units * simplicial_centre(volumes.bases, self.delta)
        others = found[None]
        if self.delta < 1 and len(rows) < self.n:
            others = np.vstack([others, self.vertices[: len(rows)]])
        tried = np.vstack([measure(others), logs])
        log_means = _over_groups(tried, volumes.bases)
        best = int(log_means.argmin())
        self.centre = np.array(
            others[best] if best < len(others) else rows[best - len(others)], float
        )
        log_least, row_logs = float(log_means[best]), log_means[len(others) :]
        log_mean = _log_mean(row_logs, 0)
        if not log_mean > log_least + _LEAST_SPREAD:
            raise _flat_error(k)
        log_spread = float(_log_excess(log_mean, log_least))
        self.scale = VolumeScale(
            log_least,
            log_spread,
            np.exp(tried[best] - log_spread),
            np.exp(_log_mean(logs, 0) - log_spread),
            1 - n_bases / math.comb(self.n, k),
            float(np.exp(row_logs - log_spread).var() * (1 / len(rows) - 1 / self.n)),
        )
        step = -(-len(rows) // _LEAST_SCALE_ROWS)
        log_errors, log_distances = self.scale.log_errors(logs[::step], volumes)
        away = log_distances > -np.inf
        shares = log_errors[away] - log_distances[away]
        self.typical_error = float(np.exp(np.median(shares))) if away.any() else 0.0


def _fill_logs(volumes: MeanVolumes, block: np.ndarray, out: np.ndarray) -> None:
    out[:] = volumes.logs(block, out.shape[1])


def _rank(rows: np.ndarray, job: Job) -> int:
    route = "gram" if rows.shape[1] > 4 * len(rows) else "auto"
    request = Request(standardize=True, ddof=0, route=route)
    return len(find_spectrum(ArraySource(rows), job, request).eigenvalues)


def _flat_error(k: int) -> ValueError:
    return ValueError(
        f"With k = {k} the volumes do not tell the rows from their centre: the simplices are flat "
        "to rounding, or all of one size. Lower k, raise n_simplices or delta, or standardize."
    )


def _scale_rows(width: int, n_vertices: int, corners: np.ndarray) -> int:
    n_bases, k = corners.shape
    flops = 2 * n_vertices * width + 2 * n_bases * (k**2 + 30)
    affordable = min(int(_SCALE_FLOPS // flops), _SCALE_BYTES // (8 * width), _MOST_SCALE_ROWS)
    return max(affordable, _LEAST_SCALE_ROWS)


def _check_memory(source: Source, job: Job, k: int, most: int) -> None:
    n_rows, width = source.shape
    n_bases = min(most, math.comb(n_rows, k))
    n_vertices = min(n_rows, n_bases * k)
    per_vertex = width * (8 + source.dtype.itemsize) + 8 * _LEAST_TILE * job.threads
    needed = n_vertices * per_vertex + 8 * n_bases * k * (k + 8)
    if needed > job.memory:
        raise ValueError(
            f"{n_bases:,} simplices with k = {k} in {width:,} columns need {size_text(needed)} of "
            f"memory, and the budget is {size_text(job.memory)}. Lower n_simplices (--simplices) "
            "or k, raise memory, or use delta = 2."
        )
