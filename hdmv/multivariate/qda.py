"""Quadratic and regularised discriminant analysis, from each class's moments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import bandwidth

from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Job
from hdmv.engine.spectrum import Request
from hdmv.estimators.base import check_choice, check_range
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments
from hdmv.kernels.quadratic import QuadraticForm
from hdmv.kernels.tiles import tiles
from hdmv.multivariate.base import largest_entry_signs
from hdmv.multivariate.class_moments import ClassMoments, class_moments
from hdmv.multivariate.discriminant import Discriminant, stand_in
from hdmv.multivariate.gaussian import LogDensity, triangular_whitener
from hdmv.multivariate.labels import open_labels
from hdmv.multivariate.shrinkage import (
    check_shrinkage,
    class_covariances,
    require_classes,
    shrunk,
)
from hdmv.spectral.decompose import noise_floor


class _QuadraticDiscriminant(Discriminant):
    """A classifier with a Gaussian for each class. A subclass implements `_covariances`."""

    store_covariance: bool

    def _covariances(
        self, data: Source, labels: list[Source], job: Job
    ) -> tuple[ClassMoments, list[np.ndarray]]:
        raise NotImplementedError

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        found, covariances = self._covariances(data, open_labels(y), job)
        pooled, inverter = found.pooled(), _Inverter(found, self.distance)
        self._keep_classes(pooled.classes, pooled.counts, pooled.means)
        inverses = list(map(inverter.invert, found.classes.tolist(), found.moments, covariances))
        self._factors_ = [
            QuadraticForm.of(self.means_[0], root).factor if _needs_factoring(root) else root
            for root, _ in inverses
        ]
        self.log_determinants_ = np.array([logarithm for _, logarithm in inverses])
        if self.store_covariance:
            self.covariance_ = covariances

    def _scores(self) -> _ClassScores:
        peaks = self._log_priors() - self.log_determinants_ / 2
        forms = map(QuadraticForm, self.means_, self._factors_)
        return _ClassScores(list(map(LogDensity, forms, peaks)))

    def _principal(self) -> list[tuple[np.ndarray, np.ndarray]]:
        parts = [np.linalg.svd(factor[:, factor.any(axis=0)]) for factor in self._factors_]
        return [(s[::-1] ** -2.0, axes[:, len(s) - 1 :: -1]) for axes, s, _ in parts]

    @property
    def scalings_(self) -> list[np.ndarray]:
        """Each class's variances along its principal axes, in falling order."""
        return [variances for variances, _ in self._principal()]

    @property
    def rotations_(self) -> list[np.ndarray]:
        """Each class's principal axes, as columns."""
        return [axes * largest_entry_signs(axes) for _, axes in self._principal()]


class QuadraticDiscriminantAnalysis(_QuadraticDiscriminant):
    """Gaussian classes with a covariance each, from one pass.

    A singular covariance works: where a class does not vary, it gets the variance of all the
    data over its number of rows. Directions in which no row varies are ignored.

    Parameters
    ----------
    solver : {"svd", "eigen"}, default "svd"
        As in scikit-learn, "svd" takes ``reg_param`` and "eigen" takes ``shrinkage``.
    shrinkage : float or "auto", optional
        Shrinks each covariance. "auto" (Ledoit-Wolf) takes a second pass.
    priors : array of shape (n_classes,), optional
        The default is the classes' shares of the rows.
    reg_param : float, default 0
        Each covariance becomes ``(1 - reg_param) * covariance + reg_param * identity``.
    store_covariance : bool, default False
        Whether to keep ``covariance_``.
    tol : float, default 1e-4
        Accepted as in scikit-learn, where it only decides which classes are refused.
    covariance_estimator : estimator, optional
        Fitted to each class in place of ``shrinkage``. The rows must then fit in ``memory``.
    distance : quadratic distance, optional
        One of hdmv's distances. Fitted to each class, it stands in for the inverse covariance.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    classes_, class_counts_, priors_, log_determinants_ : ndarray of shape (n_classes,)
    means_ : ndarray of shape (n_classes, d)
    covariance_, rotations_, scalings_ : list of ndarray
    """

    def __init__(
        self,
        *,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Any = None,
        reg_param: float = 0.0,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
        distance: Any = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.solver, self.shrinkage, self.reg_param = solver, shrinkage, reg_param
        self.priors, self.store_covariance, self.tol = priors, store_covariance, tol
        self.covariance_estimator, self.distance = covariance_estimator, distance
        self.memory, self.nan_policy = memory, nan_policy

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("solver", self.solver, ("svd", "eigen"))
        check_range("reg_param", self.reg_param, 0, 1)
        check_shrinkage(self.solver, self.shrinkage, self.covariance_estimator)

    def _covariances(
        self, data: Source, labels: list[Source], job: Job
    ) -> tuple[ClassMoments, list[np.ndarray]]:
        estimator = self.covariance_estimator
        found, each, _ = class_covariances(data, labels, job, self.shrinkage, estimator)
        if self.solver == "svd" and self.reg_param:
            ridge = self.reg_param * np.eye(data.shape[1])
            each = [(1 - self.reg_param) * part + ridge for part in each]
        return found, each


class RegularizedDiscriminantAnalysis(_QuadraticDiscriminant):
    """Friedman's compromise between quadratic and linear discriminant analysis, from one pass.

    Parameters
    ----------
    pooling : float, default 0.5
        Friedman's lambda: the weight of the other classes' rows in a class's covariance. 0 gives
        quadratic and 1 linear discriminant analysis.
    shrinkage : float, default 0
        Friedman's gamma: how far each covariance then moves towards a multiple of the identity.
        It depends on the columns' units.
    priors, store_covariance, distance, memory, nan_policy
        As in `QuadraticDiscriminantAnalysis`, which also lists the attributes.
    """

    def __init__(
        self,
        pooling: float = 0.5,
        shrinkage: float = 0.0,
        *,
        priors: Any = None,
        store_covariance: bool = False,
        distance: Any = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.pooling, self.shrinkage, self.priors = pooling, shrinkage, priors
        self.store_covariance, self.distance = store_covariance, distance
        self.memory, self.nan_policy = memory, nan_policy

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_range("pooling", self.pooling, 0, 1)
        check_range("shrinkage", self.shrinkage, 0, 1)

    def _covariances(
        self, data: Source, labels: list[Source], job: Job
    ) -> tuple[ClassMoments, list[np.ndarray]]:
        found = class_moments(data, labels, job)
        require_classes(found.classes)
        pooled, own = found.pooled(), 1 - self.pooling
        scatter, n_rows = self.pooling * pooled.scatter, self.pooling * pooled.counts.sum()
        blends = [
            (own * part.scatter + scatter) / (own * part.n + n_rows) for part in found.moments
        ]
        return found, [shrunk(blend, self.shrinkage) for blend in blends]


@dataclass(eq=False)
class _Inverter:
    """Turns a class's covariance into a whitener and a log-determinant."""

    found: ClassMoments
    distance: Any

    @cached_property
    def overall(self) -> CovarianceSpectrum:
        return CovarianceSpectrum(self.found.total(), Request(ddof=0))

    def invert(self, label: Any, own: Moments, covariance: np.ndarray) -> tuple[np.ndarray, float]:
        n_rows = max(own.n, 2)
        moments = replace(own, n=n_rows, scatter=covariance * n_rows)
        rounding = moments.rounding_variance()
        if (covariance.diagonal() <= rounding).all():
            return self._filled(covariance, 0, own.n)
        if self.distance is not None:
            try:
                whitener, log_determinant = stand_in(self.distance, moments)
            except ValueError as error:
                raise ValueError(f"In class {label!r}: {error}") from error
            if log_determinant is not None:
                return whitener, log_determinant
            # This distance sees nothing outside the class's span, so that part is filled in.
            covariance = _inverse_within_span(whitener, covariance)
        elif (root := triangular_whitener(covariance, noise_floor(rounding, n_rows))) is not None:
            return root, float(-2 * np.log(root.diagonal()).sum())
        spectrum = CovarianceSpectrum(moments, Request(ddof=0))
        if spectrum.rank < len(covariance):
            return self._filled(covariance, spectrum.rank, own.n)
        return spectrum.whitener(), float(np.log(spectrum.eigenvalues).sum())

    def _filled(self, covariance: np.ndarray, rank: int, n_rows: int) -> tuple[np.ndarray, float]:
        """Give a singular class, where it is flat, what one typical row would add to it."""
        whitener = self.overall.whitener()
        shares, axes = np.linalg.eigh(whitener.T @ covariance @ whitener)
        is_flat = (np.arange(len(shares)) < len(shares) - rank) | (shares <= 0)
        shares[is_flat] = 1 / n_rows
        log_determinant = np.log(shares).sum() + np.log(self.overall.eigenvalues).sum()
        return whitener @ axes / np.sqrt(shares), float(log_determinant)


def _needs_factoring(root: np.ndarray) -> bool:
    return root.shape[0] != root.shape[1] or bandwidth(root)[1] > 0


def _inverse_within_span(root: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Give the covariance, on the same span, whose distance there is that of ``root``."""
    loadings = covariance @ root
    inverse = np.linalg.pinv(root.T @ loadings, hermitian=True, rtol=1e-10)
    return loadings @ inverse @ inverse @ loadings.T


@dataclass(frozen=True, eq=False)
class _ClassScores:
    parts: list[LogDensity]

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, tile in tiles(block):
            scores = np.empty((len(self.parts), len(tile)))
            for part, of_class in zip(self.parts, scores, strict=True):
                part(tile, of_class)
            out[rows] = scores.T
