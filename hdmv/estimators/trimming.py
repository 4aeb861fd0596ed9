"""Fit a distance to the nearest rows alone, and find what is a large distance under it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.survey import subset
from hdmv.estimators.measuring import fit_to_part, is_quadratic, squared_distances, tile_height
from hdmv.io.readers import open_source
from hdmv.io.source import ArraySource, Source
from hdmv.kernels.jit import kernel
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import require_finite, tiles
from hdmv.spectral.trimming import chi_square_through, untrimmed_weights

# Rows this close to a cut count as on it, so that rounding never parts equal distances.
TIE = 1 + 1e-9
_FOLDS, _ENOUGH_HELD_OUT = 8, 200
# With this many rows for each column, rows in the fit are no nearer than new ones.
_PLENTY = 2000
_BINS, _BRACKET_DEVIATIONS = 2**16, 7.0


@dataclass(frozen=True, eq=False)
class Trimmer:
    """Fits copies of a distance to parts of some data, whose columns have the given spreads."""

    template: Any
    spreads: np.ndarray
    job: Job

    def fit(self, data: Source | Moments) -> Any:
        """Fit a copy of the distance to some of the rows, or to their moments."""
        return fit_to_part(self.template, data, self.spreads)

    def distances(self, model: Any, rows: Source) -> np.ndarray:
        """Give the distances of a sample's rows."""
        return np.sqrt(np.asarray(squared_distances(model, rows, self.job)))

    def start(self, rows: Source, mean: np.ndarray) -> np.ndarray:
        """Give the rows' standardised Euclidean distances, or NaN for those that are omitted."""
        squares = map_rows(rows, _Standardised(mean, 1 / self.spreads), self.job, (), float)
        return np.sqrt(np.asarray(squares))

    def trim(
        self, rows: Source, found: np.ndarray, share: float, max_iter: int, slack: float
    ) -> tuple[Any, np.ndarray, np.ndarray, int]:
        """Refit on the nearest ``share`` of the rows, until at most ``slack`` of them change.

        Returns the model, the mask of its rows, all rows' distances, and the number of rounds.
        """
        model, kept, n_iter = None, np.zeros(len(found), bool), 0
        while n_iter < max_iter:
            nearest = found <= cut(found, share)
            if np.count_nonzero(nearest != kept) <= slack * len(found):
                break
            chosen = subset(rows, nearest)
            if not _varies(chosen):
                break
            model, kept, n_iter = self.fit(chosen), nearest, n_iter + 1
            found = self.distances(model, rows)
        if model is None:  # Most rows are one and the same, so the others must stay.
            model, kept, n_iter = self.fit(rows), np.ones(len(found), bool), 1
            found = self.distances(model, rows)
        return model, kept, found, n_iter

    def moments_within(self, source: Source, model: Any, limit: float) -> Moments:
        """Give the moments of the rows within a distance, in one pass."""
        matrix = 8 * source.shape[1] ** 2
        needs = Footprint(per_row=source.row_bytes, per_task=3 * matrix, shared=2 * matrix)
        function = _Within(model._form.exact, limit * limit)
        return reduce_rows(source, function, self.job, footprint=needs, label="Fitting")

    def optimism(self, rows: Source, found: np.ndarray, n_fitted: int) -> float:
        """Measure how much larger these rows' squared distances are when the fit leaves them out.

        The factor is for a fit to ``n_fitted`` rows: its excess over 1 falls as their inverse.
        """
        n_rows, numbers = len(found), np.arange(len(found))
        if n_fitted > _PLENTY * rows.shape[1] or n_rows < _FOLDS:
            return 1.0
        inside = outside = 0.0
        for fold in range(min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / n_rows))):
            held = numbers % _FOLDS == fold
            try:
                model = self.fit(subset(rows, ~held))
            except ValueError:  # The other folds have too low a rank for this distance.
                continue
            inside += np.sum(found[held] ** 2)
            outside += np.sum(self.distances(model, subset(rows, held)) ** 2)
        excess = max(outside / inside - 1, 0) if inside else 0.0
        return 1 + excess * n_rows / n_fitted


def cut(found: np.ndarray, share: float) -> float:
    """Give the distance within which ``share`` of the rows lie, and two at least."""
    rank = min(len(found), max(2, math.ceil(share * len(found)))) - 1
    return float(np.partition(found, rank)[rank]) * TIE


def gaussian_law(
    model: Any, found: np.ndarray, kept: float, optimism: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give the weights and multiplicities of a new row's squared distance, if ``kept`` is kept."""
    if not is_quadratic(model):
        shares = kept / 3, kept * 0.95
        low, high = np.quantile(found**2, shares) * optimism
        weight, freedom = chi_square_through(low, high or float(np.mean(found**2)), shares)
        return np.array([weight]), np.array([freedom])
    weights, counts = model.gains_.values * model.eigenvalues_, model.spectrum_.multiplicities
    counts = np.ones(len(weights)) if counts is None else counts
    weights, counts = weights[weights > 0], counts[weights > 0]
    # The weights' sum is the kept rows' mean square, unless the covariance was an estimate.
    level = np.mean(found[found <= cut(found, kept)] ** 2) if model.covariance is not None else 0
    optimism *= level / (counts @ weights) or 1.0
    return untrimmed_weights(weights, counts, kept) * optimism, counts


def streamed_quantile(values: Any, pilot: np.ndarray, share: float, job: Job) -> float:
    """Give the value below which ``share`` of lazy values lie, in one pass and constant memory.

    A ``pilot`` sample of them brackets it, and a fine histogram of the bracket finds it.
    """
    margin = _BRACKET_DEVIATIONS * math.sqrt(share * (1 - share) / len(pilot)) + 20 / len(pilot)
    low, high = np.quantile(pilot, np.clip([share - margin, share + margin], 0, 1))
    edges = np.linspace(low, high, _BINS) * TIE
    if share + margin >= 1:  # The pilot does not reach this far into the tail.
        edges = np.append(edges, np.geomspace(edges[-1] or 1e-12, (high or 1) * 1e12, _BINS))
    source, job = open_source(values[:, None]), Job(job.memory, job.threads, "omit")
    counts = reduce_rows(source, _Histogram(edges), job, label="Ranking").cumsum()
    return float(edges[min(np.searchsorted(counts, round(share * counts[-1])), len(edges) - 1)])


@dataclass(frozen=True, eq=False)
class _Histogram:
    edges: np.ndarray

    def __call__(self, block: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(self.edges, block[:, 0]), minlength=len(self.edges) + 1)


@dataclass(frozen=True, eq=False)
class _Within:
    form: Any
    squared_limit: float
    checks_values = True

    def __call__(self, block: np.ndarray) -> Moments:
        total, size = Moments.empty(block.shape[1]), tile_height(block.shape[1])
        squares = np.empty(min(size, len(block)))
        for tile in (block[start : start + size] for start in range(0, len(block), size)):
            self.form(tile, squares[: len(tile)])
            total += block_moments(tile.compress(squares[: len(tile)] <= self.squared_limit, 0))
        return total


@dataclass(frozen=True, eq=False)
class _Standardised:
    mean: np.ndarray
    factors: np.ndarray
    checks_values = True

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, tile in tiles(block):
            _squared_lengths(tile, self.mean, self.factors, out[rows])
        require_finite(out)


@kernel
def _squared_lengths(tile: np.ndarray, mean: np.ndarray, factors: np.ndarray, out: Any) -> None:
    for i in range(len(tile)):
        total = 0.0
        for j in range(len(mean)):
            total += ((tile[i, j] - mean[j]) * factors[j]) ** 2
        out[i] = total


def _varies(rows: Source) -> bool:
    if not isinstance(rows, ArraySource):
        return True
    values = rows.values
    return bool((values[-1] != values[0]).any() or (values != values[0]).any())
