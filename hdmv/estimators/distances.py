"""Distances that are quadratic forms: Mahalanobis, minimal-variance, and any squared whitening."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from hdmv.dtypes import output_dtype
from hdmv.engine.linear import QuadraticOperator
from hdmv.engine.pairwise import pairwise
from hdmv.engine.spectrum import Operator, Request, Spectrum
from hdmv.estimators.base import SpectralEstimator, check_choice
from hdmv.estimators.whitening import BaseWhitening, IterativeWhitening
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.quadratic import take_roots
from hdmv.spectral import distances as rules
from hdmv.spectral.gains import Gains

if TYPE_CHECKING:
    from hdmv.spectral.distribution import DistanceDistribution


class QuadraticDistance(OneToOneFeatureMixin, TransformerMixin, SpectralEstimator):
    """Everything about a quadratic distance but its rule."""

    _derived: tuple[str, ...] = ("_form", "_embedding")  # type: ignore[misc]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        """Apply the rule to bare eigenvalues, given their ``dimension`` and ``multiplicities``."""
        raise NotImplementedError

    def _rule(self, spectrum: Spectrum) -> Gains:
        counts, width = spectrum.multiplicities, len(spectrum.mean)
        gains = self._gains_for(spectrum.eigenvalues, dimension=width, multiplicities=counts)
        noise = spectrum.outside_variance() if gains.outside else 0.0
        return rules.above_noise(gains, spectrum.eigenvalues, noise)

    @cached_property
    def _form(self) -> Operator:
        return self.spectrum_.quadratic_form(self.gains_)

    @cached_property
    def _embedding(self) -> Operator:
        return self.spectrum_.embedding(self.gains_)

    def distance(self, X: Any) -> Any:
        """Measure how far each row is from the training data's mean.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array, of shape (n,)
            The distances, not their squares. In memory if ``X`` is, else lazy. The type is
            float32 for float32, float16 and integers of up to 16 bits, else float64.
        """
        source = self._open(X)
        return source.restore(self._distances(source))

    def _squares(self, source: Source) -> Any:
        """Give the squared distances of an opened source's rows, flat and in float64."""
        return self._form(source, self._job())

    def _distances(self, source: Source) -> Any:
        """Give the distances of an opened source's rows, flat."""
        if isinstance(self._form, QuadraticOperator):
            return self._form.roots(source, self._job())
        squares, dtype = self._squares(source), output_dtype(source.dtype)
        if isinstance(squares, np.ndarray):
            return take_roots(squares, dtype)
        return squares.map_blocks(take_roots, dtype, meta=np.empty(0, dtype))

    def pairwise(self, A: Any, B: Any = None) -> Any:
        """Measure from each row of ``A`` to each row of ``B``.

        Parameters
        ----------
        A : array, Dask array, Zarr array or path, of shape (n, d)
        B : the same, of shape (m, d), optional
            The default is ``A``.

        Returns
        -------
        ndarray or dask.array.Array, of shape (n, m)
            Lazy if either input is. Equal rows are exactly 0 apart.
        """
        first = self._open(A)
        second = first if B is None or B is A else self._open(B)
        embedding = self._embedding
        if not self.gains_.outside and 2 * (self.rank_ or np.inf) < self.n_features_in_:
            embedding = self.spectrum_.operator(self.gains_.roots(), "pca")  # Fewer columns.
        return pairwise(first, second, embedding, self._job())

    def transform(self, X: Any) -> Any:
        """Embed rows, so that the Euclidean distance between them is this distance.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array, of shape (n, d)
            The mean goes to the origin. In memory if ``X`` is, else lazy.
        """
        source = self._open(X)
        return source.restore(self._embedding(source, self._job()))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and embed it. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source).transform(source)

    def distribution(self) -> DistanceDistribution:
        """Give the law of the *squared* distance, for Gaussian rows with the fitted moments.

        Returns
        -------
        hdmv.DistanceDistribution
        """
        from hdmv.spectral.distribution import DistanceDistribution

        weights = self.gains_.values * self.eigenvalues_
        return DistanceDistribution(weights, self.spectrum_.multiplicities)

    def efficiency(self) -> float:
        """Compare the squared distance's variance with Mahalanobis's, for Gaussian rows.

        Returns
        -------
        float
            The ratio of the variances at equal means (thesis 4.4). The least possible is 1.
        """
        return self.distribution().efficiency()

    def report(self) -> dict[str, Any]:
        """Say what the fit found.

        Returns
        -------
        dict
            JSON values. ``sees_outside`` says whether leaving the data's span adds distance.
        """
        spectrum = self.spectrum_
        return {
            "n_rows": spectrum.n,
            "n_columns": self.n_features_in_,
            "n_omitted": self.n_omitted_,
            "route": spectrum.route,
            "precision": spectrum.precision,
            "rank": spectrum.rank,
            **spectrum.facts(),
            "efficiency": self.efficiency(),
            "sees_outside": bool(self.gains_.outside),
        }


class MahalanobisDistance(QuadraticDistance):
    """The Mahalanobis distance, by the pseudoinverse where the covariance is singular.

    It ignores the part of a row outside the training data's span. The other distances see it.

    Parameters
    ----------
    ddof : int, default 0
        The covariance divides by ``n - ddof``.
    standardize, covariance, route, memory, nan_policy, random_state
        As in `hdmv.Whitening`, which also lists the attributes.
    """

    def __init__(
        self,
        *,
        standardize: bool = False,
        ddof: int = 0,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        return rules.mahalanobis_gains(eigenvalues)


class MinimalVarianceDistance(QuadraticDistance):
    """A distance with a polynomial in the covariance in place of its inverse (thesis 4.2).

    Of all such polynomials it gives the squared distance the least variance on Gaussian data.

    Parameters
    ----------
    k : int, default 3
        The polynomial has degree ``k - 1``. At 1 the distance is Euclidean, up to a factor.
        From the rank upwards it is Mahalanobis within the data's span.
    alpha : float, default 1.0
        The exponent in constraint 0, between 0 and 2. The polynomial approaches the covariance
        to the power ``alpha - 2``.
    correct_bias : bool, default False
        Whether to raise the polynomial to ``1 / (2 - alpha)``, towards the inverse (thesis 4.3.2).
    constraint : {0, 1, 2}, default 0
        With ``A`` the polynomial and ``S`` the covariance, 0 fixes the trace of ``A S^alpha``,
        1 penalises ``A S - I``, and 2 penalises ``S A S - S`` (thesis 4.6).
    gamma : float, default 100.0
        The weight of the penalty in constraints 1 and 2. In 2 it depends on the data's units.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `MahalanobisDistance`.
    """

    def __init__(
        self,
        k: int = 3,
        alpha: float = 1.0,
        *,
        correct_bias: bool = False,
        constraint: int = 0,
        gamma: float = 100.0,
        standardize: bool = False,
        ddof: int = 0,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.k, self.alpha, self.correct_bias = k, alpha, correct_bias
        self.constraint, self.gamma = constraint, gamma
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("correct_bias", self.correct_bias, (False, True))
        rules.check_minimal_variance_distance(self.k, self.alpha, self.constraint, self.gamma)

    def _request(self) -> Request:
        is_polynomial = not self.correct_bias or self.alpha == 1
        return replace(super()._request(), polynomial_terms=self.k if is_polynomial else None)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        return rules.minimal_variance_gains(
            eigenvalues,
            self.k,
            self.alpha,
            correct_bias=self.correct_bias,
            constraint=self.constraint,
            gamma=self.gamma,
            multiplicities=spectrum.get("multiplicities"),
        )


class WhiteningDistance(QuadraticDistance):
    """The Euclidean distance after a whitening (thesis 5.7).

    Parameters
    ----------
    whitening : whitening estimator, optional
        Only its rule and its standardisation are used, and it is left unchanged. The default,
        ``IterativeWhitening()``, gives Mahalanobis within the data's span and the largest of
        those gains outside it.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `MahalanobisDistance`.
    """

    def __init__(
        self,
        whitening: BaseWhitening | None = None,
        *,
        standardize: bool = False,
        ddof: int = 0,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.whitening = whitening
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _chosen(self) -> BaseWhitening:
        return IterativeWhitening() if self.whitening is None else self.whitening

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self._chosen(), BaseWhitening):
            raise ValueError(f"whitening must be one of hdmv's whitenings, not {self.whitening!r}.")
        self._chosen()._check_parameters()

    def _request(self) -> Request:
        inner = self._chosen()._request()
        return replace(
            super()._request(),
            standardize=bool(self.standardize or inner.standardize),
            polynomial_terms=inner.polynomial_terms and 2 * inner.polynomial_terms - 1,
        )

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        whitening = self._chosen()
        gains = whitening._gains_for(eigenvalues, **spectrum)
        if isinstance(whitening, IterativeWhitening):
            gains = replace(gains, outside=float(gains.values.max()))
        is_quadrature = spectrum.get("multiplicities") is not None
        return rules.squared_gains(gains, eigenvalues if is_quadrature else None)
