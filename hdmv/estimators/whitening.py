"""Whitening: the classical methods, and the minimal-variance methods of O'Riordan's thesis."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.spectrum import Operator, Request, Spectrum
from hdmv.estimators.base import SpectralEstimator, check_choice
from hdmv.io.readers import open_source
from hdmv.spectral import scores
from hdmv.spectral.gains import Gains
from hdmv.spectral.whitening import (
    check_converges,
    check_iteration,
    check_minimal_variance,
    full_whitening,
    iterate_whitening,
    minimal_variance_whitening,
)

METHODS = ("zca", "pca", "cholesky", "zca-cor", "pca-cor")
_WHITE_TOLERANCE = 1e-6
# The default step always converges. This close to its limit, the limit itself serves as well.
_AT_THE_LIMIT = 1e-12


class BaseWhitening(OneToOneFeatureMixin, TransformerMixin, SpectralEstimator):
    """Everything about a whitening but its rule."""

    _derived = ("_operator",)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        """Apply the rule to bare eigenvalues, given their ``dimension`` and ``multiplicities``."""
        raise NotImplementedError

    def _rule(self, spectrum: Spectrum) -> Gains:
        return self._gains_for(
            spectrum.eigenvalues,
            dimension=len(spectrum.mean),
            multiplicities=spectrum.multiplicities,
        )

    @cached_property
    def _operator(self) -> Operator:
        return self.spectrum_.operator(self.gains_, self._request().basis)

    def _output_names(self) -> Any:
        if self._request().basis == "pca":
            return [f"pc{i}" for i in range(len(self.eigenvalues_))]
        return None

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the output's columns: as the input's, or ``pc0, pc1, ...`` for the PCA methods."""
        kept = super().get_feature_names_out(input_features)
        return np.asarray(self._output_names() or kept, dtype=object)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and whiten it. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source).transform(source)

    def transform(self, X: Any) -> Any:
        """Whiten rows.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array
            In memory if ``X`` is, else lazy. The type is float32 for float32, float16 and
            integers of up to 16 bits, else float64.
        """
        source = self._open(X)
        return source.restore(self._operator(source, self._job()), self._output_names())

    def inverse_transform(self, X: Any) -> Any:
        """Map whitened rows back to the data's units.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path
            Output of `transform`.

        Returns
        -------
        ndarray or dask.array.Array
            The original rows, less any part that the whitening mapped to zero.
        """
        self._require_fitted()
        if scores_names := self._output_names():
            source = open_source(X)
            self._check_width(source, len(scores_names))
            names = getattr(self, "feature_names_in_", None)
        else:
            source, names = self._open(X), None
        inverse = self.spectrum_.inverse(self.gains_, self._request().basis)
        return source.restore(inverse(source, self._job()), names)

    def report(self) -> dict[str, Any]:
        """Say what the fit found, and how white it makes the training data.

        Returns
        -------
        dict
            JSON values. Condition numbers are over the non-zero eigenvalues. Wasserstein scores
            are over all columns, so white output of lower rank scores ``wasserstein_floor``.
        """
        spectrum, width = self.spectrum_, self.n_features_in_
        before, counts = spectrum.eigenvalues, spectrum.multiplicities
        after = (self.gains_.values * np.sqrt(before)) ** 2
        rank = spectrum.rank
        if self.covariance is not None:
            before, after = self._sample_eigenvalues()
            rank = len(before)
        condition_after = scores.condition_number(after)
        return {
            "n_rows": spectrum.n,
            "n_columns": width,
            "n_omitted": self.n_omitted_,
            "route": spectrum.route,
            "precision": spectrum.precision,
            "rank": rank,
            **spectrum.facts(),
            "condition_before": scores.condition_number(before),
            "condition_after": condition_after if np.isfinite(condition_after) else None,
            "wasserstein_before": scores.wasserstein(before, width, counts),
            "wasserstein_after": scores.wasserstein(after, width, counts),
            "wasserstein_floor": None if rank is None else (width - rank) / width,
            "moment_condition": scores.moment_condition(after, counts),
            "white": rank is not None and bool(np.abs(after - 1).max() <= _WHITE_TOLERANCE),
            **(spectrum.errors(self.gains_) if hasattr(spectrum, "errors") else {}),
        }

    def _sample_eigenvalues(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the data's own eigenvalues before and after, where the fit was to an estimate."""
        sample = CovarianceSpectrum(self.moments_, self._request())
        root = sample.parts.loadings * (1 if sample.scale is None else sample.scale)
        matrix = cast(CovarianceSpectrum, self.spectrum_).matrix(self.gains_)
        return sample.eigenvalues, np.linalg.svdvals(root @ matrix) ** 2


class Whitening(BaseWhitening):
    """Classical whitening, by the pseudoinverse where the covariance is singular.

    Parameters
    ----------
    method : {"zca", "pca", "cholesky", "zca-cor", "pca-cor"}, default "zca"
        ZCA stays closest to the data. PCA gives ``rank_`` columns, by falling variance. Cholesky
        is triangular. The "-cor" methods standardise the columns first.
    standardize : bool, default False
        Whether to scale each column to unit variance first.
    ddof : int, default 1
        The covariance divides by ``n - ddof``.
    covariance : estimator from `hdmv.covariance`, optional
        An estimate to use in place of the sample covariance, such as ``LedoitWolf()``.
    route : str, default "auto"
        How the spectrum is found. By default it is chosen from the shape and ``memory``.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        With "omit", rows with NaN or infinity are left out of the fit and come out as NaN.
    random_state : int, optional
        The seed, for routes that draw random numbers.

    Attributes
    ----------
    mean_ : ndarray of shape (d,)
    eigenvalues_ : ndarray of shape (rank_,)
        The non-zero eigenvalues of the covariance, after any standardisation, in falling order.
    rank_ : int
    route_ : str
    n_omitted_ : int
        The rows left out by ``nan_policy="omit"``.
    """

    def __init__(
        self,
        method: str = "zca",
        *,
        standardize: bool = False,
        ddof: int = 1,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.method = method
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("method", self.method, METHODS)

    def _request(self) -> Request:
        basis, _, on_correlations = self.method.partition("-")
        standardize = bool(self.standardize or on_correlations)
        return replace(super()._request(), basis=basis, standardize=standardize)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        return full_whitening(eigenvalues)


class MinimalVarianceWhitening(BaseWhitening):
    """Whitening by a polynomial in the covariance, which needs no inverse (thesis 5.2).

    A fixed ``k`` gives partly white output by design: `report` says how white.

    Parameters
    ----------
    k : int, default 5
        The polynomial has degree ``k - 1``. A larger ``k`` gives whiter output.
    alpha : float, default 0.5
        The exponent in the constraint. At 0.5 the fit minimises the Wasserstein score.
    form : {"A", "B", "C", "D"}, default "A"
        A is a polynomial in the covariance, and B in its square root. C and D are A and B
        without the constant term.
    adjust : bool, default True
        Whether to rescale the polynomial for rank-deficient data (thesis 5.2.3).
    weight_power : float, default 1.0
        The adjustment weighs each eigenvalue by this power of it.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `Whitening`, which also lists the attributes.
    """

    def __init__(
        self,
        k: int = 5,
        alpha: float = 0.5,
        form: str = "A",
        *,
        adjust: bool = True,
        weight_power: float = 1.0,
        standardize: bool = False,
        ddof: int = 1,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.k, self.alpha, self.form = k, alpha, form
        self.adjust, self.weight_power = adjust, weight_power
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_minimal_variance(self.k, self.alpha, self.form, self.weight_power)

    def _request(self) -> Request:
        terms = self.k if self.form in "AC" else None
        return replace(super()._request(), polynomial_terms=terms, whitens=True)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        spectrum.update(adjust=self.adjust, weight_power=self.weight_power)
        return minimal_variance_whitening(eigenvalues, self.k, self.alpha, self.form, **spectrum)


class IterativeWhitening(BaseWhitening):
    """Repeat a whitening step until the output is white (thesis 5.4).

    The steps work on the eigenvalues, so the data are read once however many there are.

    Parameters
    ----------
    step : whitening estimator, optional
        The rule to repeat. The default is ``MinimalVarianceWhitening(k=2)``. A step that
        standardises does so once, before the first repeat.
    tol : float, default 1e-12
        Stop when each eigenvalue of the output is this close to 1.
    max_iter : int, optional
        Stop after this many steps, white or not.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `Whitening`, which also lists the attributes.

    Attributes
    ----------
    n_iter_ : int
        The number of steps to reach ``tol`` or ``max_iter``.
    """

    def __init__(
        self,
        step: BaseWhitening | None = None,
        *,
        tol: float = 1e-12,
        max_iter: int | None = None,
        standardize: bool = False,
        ddof: int = 1,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.step, self.tol, self.max_iter = step, tol, max_iter
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_iteration(self.tol, self.max_iter)
        if self.step is not None:
            if not isinstance(self.step, BaseWhitening):
                raise ValueError(f"step must be one of hdmv's whitenings, not {self.step!r}.")
            self.step._check_parameters()
            if self.max_iter is None and isinstance(self.step, MinimalVarianceWhitening):
                check_converges(self.step.k, self.step.alpha, self.step.form)

    def _request(self) -> Request:
        request = super()._request()
        if self.step is not None and self.step._request().standardize:
            return replace(request, standardize=True)
        return request

    def _iterate(self, eigenvalues: np.ndarray) -> tuple[Gains, int]:
        step = () if self.step is None else (self.step._gains_for,)
        return iterate_whitening(eigenvalues, *step, tol=self.tol, max_iter=self.max_iter)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        if self.step is None and self.max_iter is None and self.tol <= _AT_THE_LIMIT:
            return full_whitening(eigenvalues)
        return self._iterate(eigenvalues)[0]

    @property
    def n_iter_(self) -> int:
        """The number of steps to reach ``tol`` or ``max_iter``."""
        return self._iterate(self.eigenvalues_)[1]

    def report(self) -> dict[str, Any]:
        """Give `Whitening.report`, with the number of steps as ``n_iter``."""
        return super().report() | {"n_iter": self.n_iter_}
