"""The ``gram`` route's spectrum: N x N factors that turn the training rows into eigenvectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64
from hdmv.engine import covariance
from hdmv.engine.gram_map import Expansion, GramMap, Scoring
from hdmv.engine.gram_training import TrainingRows, View
from hdmv.engine.plan import Job
from hdmv.engine.routes import choose_route, find_spectrum
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.io.source import Source
from hdmv.kernels import wide
from hdmv.kernels.moments import Moments
from hdmv.spectral.gains import Gains
from hdmv.storable import Storable

# What projecting a row on the axes leaves of it, as a share of its length.
_PROJECTION_ROUNDING = 30 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class GramFactors(Storable):
    """The singular value decomposition ``Y = U s V'`` of the centred, weighted training rows.

    Weights are 1, or give each column unit length, so nothing here depends on ``ddof``.

    Attributes
    ----------
    singular_values : ndarray of shape (r,)
    left : ndarray of shape (n, r)
        U.
    scores : ndarray of shape (n, r)
        The training rows' scores: U, but for what the directions that count as zero add.
    view, to_axes
        V is ``view.T @ to_axes``.
    dual, to_scores
        A row's scores are ``(centred row * dual.weights) @ dual.T @ to_scores``. Where rows are
        projected on V, ``to_scores`` is None and stands for ``to_axes / s``.
    outside_squares : float
        The sum of squares of Y in the directions that count as zero.
    """

    training: TrainingRows
    standardize: bool
    singular_values: np.ndarray
    left: np.ndarray
    scores: np.ndarray
    view: View
    to_axes: np.ndarray
    dual: View
    to_scores: np.ndarray | None
    precision: str
    outside_squares: float = 0.0

    def peaks(self, blocks: list[slice]) -> np.ndarray:
        """Give each axis's entry of largest magnitude among these blocks of columns."""
        each = np.arange(self.to_axes.shape[1])
        tiles = self._axes(blocks, np.dtype(self.precision))
        return reduce(_larger, (axes[np.abs(axes).argmax(axis=0), each] for axes in tiles))

    def axes(self, blocks: list[slice]) -> list[np.ndarray]:
        """Give these columns' rows of V, tile by tile."""
        return list(self._axes(blocks))

    def _axes(self, blocks: list[slice], dtype: np.dtype = FLOAT64) -> Iterator[np.ndarray]:
        shares = self.to_axes.astype(dtype, order="C", copy=False).T
        for columns in blocks:
            for part, tile in self.training.tiles(columns, self.view, dtype):
                out = block_buffer((len(shares), part.stop - part.start), dtype)
                yield wide.mix(shares, tile, out).T

    def total(self, method: str, job: Job, label: str, **options: Any) -> Any:
        """Merge the results of a method over all columns."""
        ready = replace(self, training=self.training.for_blocks(0, job)[0])
        return ready.training.total(ready, method, job, label, **options)


def _larger(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(np.abs(second) > np.abs(first), second, first)


class GramSpectrum(Spectrum):
    """An exact spectrum whose eigenvectors are made from the training rows, tile by tile."""

    route = "gram"
    rank: int

    def __init__(self, factors: GramFactors, ddof: int, job: Job) -> None:
        training, weights = factors.training, factors.view.weights
        require_rows(training.n, ddof)
        self.factors, self.memory, self.precision = factors, job.memory, factors.precision
        self.n, self.mean, self.ddof = training.n, training.mean, ddof
        # What turns the factors' weighted rows into the centred, scaled rows of the model.
        self.unit = float(np.sqrt(self.n - ddof)) if factors.standardize else 1.0
        self.scale = None
        if factors.standardize:
            self.scale = 1 / np.where(weights > 0, weights * self.unit, 1.0)
        self.eigenvalues = (factors.singular_values * self.unit) ** 2 / (self.n - ddof)
        self.rank = len(self.eigenvalues)

    def facts(self) -> dict[str, Any]:
        n_varying = int(np.count_nonzero(self.factors.view.weights))
        return {"n_constant": len(self.mean) - n_varying, "n_dropped": n_varying - self.rank}

    def outside_variance(self) -> float:
        squares = self.factors.outside_squares * self.unit**2
        return squares / (self.n - self.ddof) + _PROJECTION_ROUNDING**2 * self.eigenvalues.sum()

    def reused(self, request: Request) -> Spectrum:
        """Give the spectrum for another request. Cholesky or a new scaling reads the data."""
        job = self._job()
        if request.basis == "cholesky" or request.standardize != self.factors.standardize:
            choose_route(self.factors.training.source, job, request)
            return find_spectrum(self._verified(), job, request)
        return self if request.ddof == self.ddof else GramSpectrum(self.factors, request.ddof, job)

    @property
    def moments(self) -> Moments:
        """The training rows' moments, from a new pass, if a d x d matrix fits."""
        if reason := covariance.obstacle((self.n, len(self.mean)), self._job()):
            raise TooWideError(f"A model on the gram route keeps no moments to add to. {reason}")
        return covariance.moments_pass(self._verified(), self._job())

    @cached_property
    def signs(self) -> np.ndarray:
        """As in scikit-learn, the largest entry of each axis is positive. This takes a pass."""
        return np.sign(self.factors.total("peaks", self._job(), "Orienting", merge=_larger))

    def leading_axes(self, count: int, job: Job) -> np.ndarray:
        """Form the first eigenvectors, as the columns of a d x ``count`` array, of either sign."""
        leading = replace(self.factors, to_axes=self.factors.to_axes[:, :count])
        return np.concatenate(leading.total("axes", job, "Forming the axes"))

    def operator(self, gains: Gains, basis: str = "zca") -> GramMap:
        stretch = self.factors.singular_values * self.unit
        if basis == "pca":
            return self._map(self._scoring(), stretch * gains.values * self.signs)
        if basis != "zca":
            raise ValueError(f"The {basis} method needs route='covariance'.")
        return self._map(self._scoring(), stretch * gains.values, self._on_axes(gains.outside))

    def quadratic_form(self, gains: Gains) -> GramMap:
        stretch = self.factors.singular_values * self.unit * np.sqrt(gains.values)
        outside = self._on_axes(np.sqrt(gains.outside)) if gains.outside else None
        subtracts = self.factors.to_scores is None and self.precision == "float64"
        return self._map(self._scoring(), stretch, outside, squared=True, subtracts=subtracts)

    def inverse(self, gains: Gains, basis: str = "zca") -> GramMap:
        factors, width = self.factors, len(self.mean)
        stretch = factors.singular_values * self.unit
        shrink = np.divide(1, gains.values, out=np.zeros(self.rank), where=gains.values != 0)
        # Adding up the training rows themselves keeps every column accurate in its own units.
        rows = Expansion(View((factors.view.weights > 0) * 1.0), factors.left, offset=self.mean)
        if basis == "pca":
            return self._map(None, self.signs * shrink / stretch, rows)
        if gains.outside:
            through = (np.ones(width) if self.scale is None else self.scale) / gains.outside
            rows = replace(rows, through=through, in_span=1 / (gains.outside * stretch))
        scoring = Scoring(np.zeros(width), np.ones(width), factors.view, factors.to_axes)
        return self._map(scoring, shrink / stretch, rows)

    def _scoring(self) -> Scoring:
        factors, to_scores = self.factors, self.factors.to_scores
        if to_scores is None:
            to_scores = factors.to_axes / factors.singular_values
        known = factors.scores if factors.training.kept is None else None
        return Scoring(self.mean, factors.dual.weights, factors.dual, to_scores, known)

    def _on_axes(self, outside: float) -> Expansion:
        """Lay scores out along the axes, and pass on ``outside`` times the rest of each row."""
        factors = self.factors
        if not outside:
            return Expansion(factors.view, factors.to_axes)
        through = outside / (np.ones(len(self.mean)) if self.scale is None else self.scale)
        in_span = outside * factors.singular_values * self.unit
        return Expansion(factors.view, factors.to_axes, through, in_span)

    def _map(self, scoring: Any, stretch: Any, expansion: Any = None, **options: Any) -> GramMap:
        is_mild = self.precision == "float32"
        return GramMap(self.factors.training, scoring, stretch, expansion, is_mild, **options)

    def _job(self) -> Job:
        return Job.of(self.memory, "raise" if self.factors.training.kept is None else "omit")

    def _verified(self) -> Source:
        return self.factors.training.verified(self._job())


class TooWideError(AttributeError, ValueError):
    """The moments of these data do not fit in memory."""
