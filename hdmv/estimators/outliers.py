"""Find outliers by their distance from the bulk of the data."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from hdmv.engine.blocks import map_rows
from hdmv.engine.progress import watch
from hdmv.engine.spectrum import require_rows
from hdmv.engine.survey import SAMPLE_SLACK, sample_size, spreads, subset, survey
from hdmv.estimators import trimming
from hdmv.estimators.base import Estimator, check_count, check_range
from hdmv.estimators.distances import MinimalVarianceDistance
from hdmv.estimators.measuring import (
    fits_moments,
    fixed_seed,
    is_quadratic,
    squared_distances,
    unfitted_copy,
)
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.blas import blas_threads_for
from hdmv.spectral.distribution import DistanceDistribution


class OutlierDetector(OutlierMixin, Estimator):
    """Score rows by their distance from the data, after trimming the furthest from the fit.

    The default needs no labels and no scaling: the columns' units change no score.

    Parameters
    ----------
    distance : hdmv distance, optional
        The default is ``MinimalVarianceDistance(k=3, standardize=True)``. A copy is fitted.
    contamination : float, optional
        Flag this share of the training rows, up to 0.5. By default `false_alarm_rate` decides.
    false_alarm_rate : float, default 0.01
        Flag the rows whose distance Gaussian data would exceed with this probability.
    trim : float, default 0.25
        The share of furthest rows that the fit leaves out, up to 0.5. Set 0 for clean data.
    max_iter : int, default 20
        The most rounds of trimming.
    max_samples : int, optional
        With more rows than this, the rounds run on a sample, and one pass over all rows ends the
        fit. The default is 16,384 to 65,536 by the width, and at least 20 for each column.
    route : str, default "auto"
        How the default distance finds its spectrum.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        With "omit", rows with NaN or infinity are left out. They score NaN and are predicted 0.
    random_state : int, default 0
        The seed of the sample.

    Attributes
    ----------
    distance_ : estimator
        The distance, fitted to the kept rows.
    threshold_ : float
        Rows further away than this are outliers. ``offset_`` is its negative.
    distribution_ : DistanceDistribution
        The law of a new Gaussian row's squared distance, corrected for the trimming.
    n_iter_ : int
        The rounds of trimming.
    n_samples_seen_, n_omitted_ : int
        The complete training rows, and the others.
    """

    def __init__(
        self,
        distance: Any = None,
        *,
        contamination: float | None = None,
        false_alarm_rate: float = 0.01,
        trim: float = 0.25,
        max_iter: int = 20,
        max_samples: int | None = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = 0,
    ) -> None:
        self.distance, self.contamination = distance, contamination
        self.false_alarm_rate, self.trim = false_alarm_rate, trim
        self.max_iter, self.max_samples, self.route = max_iter, max_samples, route
        self.memory, self.nan_policy, self.random_state = memory, nan_policy, random_state

    def _check_parameters(self) -> None:
        if self.contamination is not None:
            check_range("contamination", self.contamination, 0, 0.5)
        check_range("false_alarm_rate", self.false_alarm_rate, 0, 1, ends=False)
        check_range("trim", self.trim, 0, 0.5)
        check_count("max_iter", self.max_iter)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples, least=16)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the distance and the threshold.

        A store is read at most twice, and once more for a ``contamination`` share.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        default = MinimalVarianceDistance(k=3, standardize=True, route=self.route)
        template = unfitted_copy(default if self.distance is None else self.distance, self)
        with self._fitting():
            source = self._open_training(X)
            with blas_threads_for(min(source.shape)):
                self._fit(source, template)
        return self

    def _fit(self, source: Source, template: Any) -> None:
        job, share = self._job(), 1 - self.trim
        size = self.max_samples or sample_size(source.shape[1])
        columns, rows = survey(source, job, size, fixed_seed(self.random_state))
        require_rows(columns.n, 0)
        self.n_samples_seen_, self.n_omitted_ = columns.n, source.shape[0] - columns.n
        trimmer = trimming.Trimmer(template, spreads(columns), job)
        with watch(lambda *_: None):
            found = trimmer.start(rows, columns.mean)
            if np.isnan(found).any():
                rows, found = subset(rows, ~np.isnan(found)), found[~np.isnan(found)]
            is_sample = len(found) < columns.n
            slack = SAMPLE_SLACK * is_sample
            model, kept, found, self.n_iter_ = trimmer.trim(
                rows, found, share, self.max_iter, slack
            )
        n_fitted, share, fitted = int(kept.sum()), float(kept.mean()), found[kept]
        if is_sample and share == 1:
            model, n_fitted = trimmer.fit(source), columns.n
        elif is_sample and fits_moments(model):
            moments = trimmer.moments_within(source, model, trimming.cut(found, 1 - self.trim))
            model, n_fitted, share = trimmer.fit(moments), moments.n, moments.n / columns.n
        with watch(lambda *_: None):
            found = trimmer.distances(model, rows) if is_sample else found
            optimism = trimmer.optimism(subset(rows, kept), fitted, n_fitted)
        self.distance_ = model
        self._law_ = trimming.gaussian_law(model, found, share, optimism)
        self._mean_, self._spreads_ = columns.mean, trimmer.spreads
        if self.contamination is None:
            self.threshold_ = float(np.sqrt(self.distribution_.isf(self.false_alarm_rate)))
        elif is_sample:
            lazy = self._distances(source.streamed())
            self.threshold_ = trimming.streamed_quantile(lazy, found, 1 - self.contamination, job)
        else:
            self.threshold_ = float(np.quantile(found, 1 - self.contamination)) * trimming.TIE

    @property
    def offset_(self) -> float:
        """The score below which a row is an outlier."""
        return -self.threshold_

    @property
    def distribution_(self) -> DistanceDistribution:
        """The law of a new Gaussian row's squared distance."""
        return DistanceDistribution(*self._law_)

    def report(self) -> dict[str, Any]:
        """Say what the fit found, as JSON values."""
        self._require_fitted()
        return {
            "n_rows": self.n_samples_seen_,
            "n_omitted": self.n_omitted_,
            "n_iter": self.n_iter_,
            "threshold": self.threshold_,
        }

    def _distances(self, source: Source) -> Any:
        """Give one float64 distance for each row, without the source's labels or layout."""
        return np.sqrt(squared_distances(self.distance_, source, self._job()))

    def score_samples(self, X: Any) -> Any:
        """Give minus each row's distance: as in scikit-learn, outliers score lowest.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of shape (n,)
            In memory if ``X`` is, else lazy.
        """
        source = self._open(X)
        return source.restore(-self._distances(source))

    def decision_function(self, X: Any) -> Any:
        """Give ``score_samples(X) - offset_``, which is negative for outliers."""
        source = self._open(X)
        return source.restore(self.threshold_ - self._distances(source))

    def predict(self, X: Any) -> Any:
        """Give -1 for each outlier, 1 for each other row, and 0 for one that is omitted."""
        source = self._open(X)
        found = self._distances(source)
        return source.restore((found <= self.threshold_).astype(int) - (found > self.threshold_))

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and flag its rows. See `fit` and `predict`."""
        source = open_source(X)
        return self.fit(source).predict(source)

    def explain(self, X: Any) -> Any:
        """Give each variable's share of each row's squared distance.

        The shares are those of the squares of the distance's symmetric embedding, so a variable
        that breaks its usual correlations counts even where its own value is ordinary. A distance
        without an embedding gives the shares of the squared standard scores.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of shape (n, d)
            Each row sums to 1, unless it is at the centre.
        """
        source = self._open(X)
        return source.restore(self._shares(source))

    def _shares(self, source: Source) -> Any:
        model, job = self.distance_, self._job()
        if is_quadratic(model):
            squares = model._embedding(source, job).astype(np.float64) ** 2
        else:
            scores = partial(_standard_scores, self._mean_, self._spreads_)
            squares = map_rows(source, scores, job, source.shape[1:], float) ** 2
        totals = squares.sum(axis=1, keepdims=True)
        return squares / (totals + (totals == 0))


def _standard_scores(mean: np.ndarray, spreads: np.ndarray, block: Any, out: np.ndarray) -> None:
    np.divide(block - mean, spreads, out=out)
