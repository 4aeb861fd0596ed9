"""Minimal-variance standardisation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine.blocks import map_rows
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.gram_spectrum import GramFactors, GramSpectrum
from hdmv.engine.spectrum import Spectrum
from hdmv.estimators.base import SpectralEstimator
from hdmv.io.readers import open_source
from hdmv.kernels.tiles import centred_tiles
from hdmv.spectral.gains import Gains
from hdmv.spectral.whitening import check_minimal_variance, minimal_variance_whitening


class MinimalVarianceScaler(OneToOneFeatureMixin, TransformerMixin, SpectralEstimator):
    """Centre each column, and divide it by its entry on the whitening matrix's diagonal.

    This is the standardisation of thesis 5.3.5, meant to come before PCA. The diagonal is small
    where the variance is large, so it *stretches* high-variance columns. For columns of equal
    variance use scikit-learn's ``StandardScaler``, or ``standardize=True`` on any estimator.

    Parameters
    ----------
    k : int, default 5
        The terms of the minimal-variance whitening polynomial.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `hdmv.Whitening`, which also lists the other attributes.

    Attributes
    ----------
    scale_ : ndarray of shape (d,)
        What the centred columns are divided by.
    """

    def __init__(
        self,
        k: int = 5,
        *,
        standardize: bool = False,
        ddof: int = 1,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.k = k
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    _derived = ("scale_",)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_minimal_variance(self.k, 0.5, "A")

    def _rule(self, spectrum: Spectrum) -> Gains:
        return minimal_variance_whitening(spectrum.eigenvalues, self.k)

    @cached_property
    def scale_(self) -> np.ndarray:
        """What the centred columns are divided by."""
        spectrum, gains = self.spectrum_, self.gains_
        weights = np.column_stack([gains.values, np.ones_like(gains.values)])
        if isinstance(spectrum, CovarianceSpectrum):
            sums = spectrum.parts.axes**2 @ weights
        elif isinstance(spectrum, GramSpectrum):
            sums = _AxisSquares(spectrum.factors, weights).of_all_columns(self._job())
        else:
            raise ValueError(f"The scaler needs an exact spectrum, not the {self.route_} route's.")
        diagonal, in_span = sums.T
        if len(weights) < len(diagonal):
            # What rounding leaves of a column in the span must not meet the large gain outside.
            diagonal = diagonal + gains.outside * np.where(in_span < 1 - 1e-14, 1 - in_span, 0)
        return diagonal if spectrum.scale is None else diagonal * spectrum.scale

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and scale it. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source).transform(source)

    def transform(self, X: Any) -> Any:
        """Centre and scale rows.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array
            In memory if ``X`` is, else lazy.
        """
        source = self._open(X)
        return self._apply(source, _Rescale(self.mean_, 1 / self.scale_))

    def inverse_transform(self, X: Any) -> Any:
        """Map the output of `transform` back to the data's units."""
        source = self._open(X)
        return self._apply(source, _Rescale(np.zeros_like(self.mean_), self.scale_, self.mean_))

    def _apply(self, source: Any, function: _Rescale) -> Any:
        dtype = output_dtype(source.dtype)
        return source.restore(map_rows(source, function, self._job(), source.shape[1:], dtype))


@dataclass(frozen=True, eq=False)
class _Rescale:
    centre: np.ndarray
    factors: np.ndarray
    offset: np.ndarray | float = 0.0
    checks_values = True

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, centred in centred_tiles(block, self.centre, FLOAT64):
            centred *= self.factors
            np.add(centred, self.offset, out=out[rows])


@dataclass(frozen=True, eq=False)
class _AxisSquares:
    """``axes**2 @ weights`` on the gram route, which never holds the axes."""

    factors: GramFactors
    weights: np.ndarray

    def of_all_columns(self, job: Any) -> np.ndarray:
        training = self.factors.training.for_blocks(0, job)[0]
        work = replace(self, factors=replace(self.factors, training=training))
        return np.concatenate(training.total(work, "of_columns", job, "Scaling"))

    def of_columns(self, blocks: list[slice]) -> list[np.ndarray]:
        return [axes**2 @ self.weights for axes in self.factors._axes(blocks)]
