"""Linear discriminant analysis, from the class means and one pooled covariance."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from hdmv.dtypes import relative_rounding
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Job
from hdmv.engine.spectrum import Request
from hdmv.estimators.base import check_choice, check_count, check_range
from hdmv.io.source import Source
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.moments import Moments
from hdmv.multivariate.base import (
    Transformer,
    UnsupportedError,
    largest_entry_signs,
    linear_map,
    require_covariance,
)
from hdmv.multivariate.class_moments import PooledMoments, class_rows, pooled_moments
from hdmv.multivariate.discriminant import Discriminant, stand_in
from hdmv.multivariate.gaussian import triangular_whitener
from hdmv.multivariate.labels import open_labels
from hdmv.multivariate.shrinkage import (
    check_shrinkage,
    class_covariances,
    require_classes,
    shrunk,
)
from hdmv.spectral.decompose import RANK_TOLERANCE, noise_floor, pivoted_root

# scikit-learn's signs take an SVD, which past this width would be most of a fit's time.
_WIDEST_WITH_ITS_SIGNS = 256


class LinearDiscriminantAnalysis(Discriminant, Transformer):
    """Gaussian classes with one covariance, which may be singular, from one pass.

    Parameters
    ----------
    solver : {"svd", "lsqr", "eigen"}, default "svd"
        Which of scikit-learn's conventions to follow. All read the data in the same way.
    shrinkage : float or "auto", optional
        Shrinks the covariance, with "lsqr" or "eigen". "auto" (Ledoit-Wolf) takes a second pass.
    priors : array of shape (n_classes,), optional
        The default is the classes' shares of the rows.
    n_components : int, optional
        The columns of `transform`. The default is ``min(n_classes - 1, d)``.
    store_covariance : bool, default False
        Whether "svd" keeps ``covariance_``, as the other solvers do.
    tol : float, default 1e-4
        For "svd", standardised singular values up to this count as zero.
    covariance_estimator : estimator, optional
        Fitted to each class in place of ``shrinkage``. The rows must then fit in ``memory``.
    reduced_rank : bool, default False
        Whether to classify by the first ``n_components`` discriminants alone.
    distance : quadratic distance, optional
        One of hdmv's distances, whose matrix stands in for the inverse covariance.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    classes_, class_counts_, priors_ : ndarray of shape (n_classes,)
    means_ : ndarray of shape (n_classes, d)
    coef_, intercept_ : ndarray
        The linear scores: a row for each class, or one for two classes.
    xbar_ : ndarray of shape (d,)
    scalings_ : ndarray of shape (d, rank)
        The discriminant directions.
    explained_variance_ratio_ : ndarray of shape (n_components,)
    covariance_ : ndarray of shape (d, d)
    """

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Any = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
        *,
        reduced_rank: bool = False,
        distance: Any = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.solver, self.shrinkage, self.priors = solver, shrinkage, priors
        self.n_components, self.store_covariance, self.tol = n_components, store_covariance, tol
        self.covariance_estimator, self.reduced_rank = covariance_estimator, reduced_rank
        self.distance, self.memory, self.nan_policy = distance, memory, nan_policy

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        check_shrinkage(self.solver, self.shrinkage, self.covariance_estimator)
        check_range("tol", self.tol, 0, np.inf)
        if self.n_components is not None:
            check_count("n_components", self.n_components)

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        labels = open_labels(y)
        if self._takes_rows(data, job):
            self._solve(self._whitener_from_rows(data, labels, job), keep_signs=True)
            return
        if self.solver == "svd":
            self._fit_pooled(data, labels, job)
            return
        within, total = self._covariances(data, labels, job)
        if self.distance is not None:
            self._solve(stand_in(self.distance, within)[0])
            return
        floor = noise_floor(within.rounding_variance(), within.n)
        if (whitener := triangular_whitener(self.covariance_, floor)) is None:
            whitener = CovarianceSpectrum(within, Request(ddof=0)).whitener()
        self._solve(whitener, total if self.solver == "eigen" else None)

    def _takes_rows(self, data: Source, job: Job) -> bool:
        """Say whether the rows are so few that their own SVD is the cheaper."""
        n_rows, width = data.shape
        if self.solver != "svd" or self.distance is not None:
            return False
        if self.store_covariance:
            require_covariance(data.shape, job)
        return n_rows < (2 * width if width <= _WIDEST_WITH_ITS_SIGNS else width)

    def _fit_pooled(self, data: Source, labels: list[Source], job: Job) -> None:
        """Fit by the "svd" convention, which pools by the counts whatever the priors."""
        pooled = pooled_moments(data, labels, job)
        self._keep_classes(pooled.classes, pooled.counts, pooled.means)
        n_rows = pooled.counts.sum()
        within = pooled.scatter / n_rows
        if self.store_covariance and self.priors is not None:
            self._covariances(data, labels, job)
        elif self.store_covariance:
            self.covariance_ = within
        if self.distance is not None:
            self._solve(stand_in(self.distance, pooled.as_moments(within, data.dtype))[0])
            return
        scale, floor = self._scale(within.diagonal(), n_rows, data.dtype)
        correlation = within / scale / scale[:, None]
        if len(scale) <= _WIDEST_WITH_ITS_SIGNS:
            _, spreads, axes = np.linalg.svd(_triangle_of_rows(pooled, correlation, scale), False)
            self._solve(self._truncated(spreads**2, axes.T, scale, floor), keep_signs=True)
        elif (root := triangular_whitener(correlation, np.maximum(floor, self.tol**2))) is not None:
            self._solve(root / scale[:, None])
        else:
            self._solve(self._truncated(*np.linalg.eigh(correlation), scale, floor))

    def _covariances(self, data: Source, labels: list[Source], job: Job) -> tuple[Moments, Any]:
        """Keep the within-class covariance. Give it as moments, and that of all the rows."""
        shrinkage: Any = self.shrinkage
        if self.priors is not None or shrinkage == "auto" or self.covariance_estimator is not None:
            found, each, total = class_covariances(
                data, labels, job, shrinkage, self.covariance_estimator
            )
            pooled = found.pooled()
            self._keep_classes(pooled.classes, pooled.counts, pooled.means)
            within = np.tensordot(self.priors_, each, axes=1)
        else:
            pooled = pooled_moments(data, labels, job)
            self._keep_classes(pooled.classes, pooled.counts, pooled.means)
            within = pooled.scatter / pooled.counts.sum()
            between = np.cov(pooled.means.T, fweights=pooled.counts, ddof=0)
            within, total = shrunk(within, shrinkage), shrunk(within + between, shrinkage)
        self.covariance_ = within
        return pooled.as_moments(within, data.dtype), total

    def _whitener_from_rows(self, data: Source, labels: list[Source], job: Job) -> np.ndarray:
        classes, groups = class_rows(data, labels, job)
        require_classes(classes)
        means = np.array([rows[0] + (rows - rows[0]).mean(axis=0) for rows in groups])
        self._keep_classes(classes, np.array([len(rows) for rows in groups]), means)
        root = np.concatenate([rows - mean for rows, mean in zip(groups, means, strict=True)])
        if self.store_covariance:
            weights = np.repeat(self.priors_ / self.class_counts_, self.class_counts_)
            self.covariance_ = (root.T * weights) @ root
        root /= np.sqrt(len(root))
        scale, floor = self._scale(np.vecdot(root.T, root.T), len(root), data.dtype)
        _, spreads, axes = np.linalg.svd(root / scale, full_matrices=False)
        return self._truncated(spreads**2, axes.T, scale, floor)

    def _scale(self, variance: np.ndarray, n_rows: int, dtype: np.dtype) -> tuple[Any, Any]:
        """Give the columns' spreads, and the share of each variance that rounding could make."""
        rounding = (relative_rounding(dtype) * np.abs(self.means_).max(axis=0)) ** 2 / 12
        scale = np.where(variance > rounding, np.sqrt(np.abs(variance)), np.inf)
        return scale, noise_floor(rounding, n_rows) / scale**2

    def _truncated(self, values: Any, axes: Any, scale: Any, floor: Any) -> np.ndarray:
        least = max(self.tol**2, RANK_TOLERANCE**1.5 * values.max())
        kept = values > np.maximum(least, floor @ axes**2)
        if not kept.any():
            raise ValueError("The data have no variance within their classes.")
        return axes[:, kept] / np.sqrt(values[kept]) / scale[:, None]

    def _solve(self, whitener: np.ndarray, total: Any = None, keep_signs: bool = False) -> None:
        most = min(len(self.classes_) - 1, self.n_features_in_)
        if (count := self.n_components or most) > most:
            raise ValueError(
                f"n_components cannot be larger than min(n_features, n_classes - 1) = {most}."
            )
        self.xbar_ = self.priors_ @ self.means_
        if total is None:
            strengths, self.scalings_ = self._directions_of_means(whitener)
            self.scalings_ *= 1 if keep_signs else largest_entry_signs(self.scalings_)
        else:
            strengths, self.scalings_ = self._directions_of_total(whitener, total)
        self.explained_variance_ratio_ = np.sort(strengths / (strengths.sum() or 1))[::-1][:count]
        self._n_features_out = min(count, self.scalings_.shape[1])
        if self.reduced_rank:
            whitener = self.scalings_[:, :count]
        elif self.solver == "svd":
            whitener = self.scalings_
        # Scores about the overall mean keep their digits when the data lie far from the origin.
        self._coef_, self._intercept_ = self._linear_scores(whitener, self.xbar_)
        origin = self.xbar_ * (self.solver == "svd" or len(self.classes_) == 2)
        coef, intercept = self._linear_scores(whitener, origin)
        self.coef_, self.intercept_ = coef, intercept - coef @ origin
        if len(self.classes_) == 2:
            self.coef_, self.intercept_ = np.diff(coef, axis=0), np.diff(self.intercept_)

    def _linear_scores(self, whitener: np.ndarray, origin: np.ndarray) -> tuple[Any, Any]:
        means = (self.means_ - origin) @ whitener
        return means @ whitener.T, self._log_priors() - np.vecdot(means, means) / 2

    def _directions_of_means(self, whitener: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = (self.means_ - self.xbar_) * np.sqrt(self.priors_)[:, None] @ whitener
        _, spreads, axes = np.linalg.svd(means, full_matrices=False)
        return spreads**2, whitener @ axes[spreads > self.tol * spreads[0]].T

    def _directions_of_total(self, whitener: np.ndarray, total: np.ndarray) -> tuple[Any, Any]:
        between = total - self.covariance_
        if whitener.shape[1] == len(total):  # This call also gives scikit-learn's signs.
            strengths, directions = linalg.eigh(between, self.covariance_)
        else:
            strengths, axes = np.linalg.eigh(whitener.T @ between @ whitener)
            directions = whitener @ axes
            directions *= largest_entry_signs(directions)
        return strengths[::-1], directions[:, ::-1]

    def _scores(self) -> AffineMap:
        return AffineMap(self.xbar_, self._coef_.T, self._intercept_)

    def decision_function(self, X: Any) -> Any:
        """Give ``X @ coef_.T + intercept_``, which has one column less for two classes."""
        self._require_fitted()
        if self.solver == "svd" or len(self.classes_) == 2:
            return super().decision_function(X)
        scores = AffineMap(np.zeros_like(self.xbar_), self.coef_.T, self.intercept_)
        return self._answer(X, np.asarray, per_class=True, scores=scores)

    def _projection(self) -> Any:
        if self.solver == "lsqr":
            raise UnsupportedError("transform needs solver='svd' or 'eigen', not 'lsqr'.")
        centre = self.xbar_ * (self.solver == "svd")
        return linear_map(centre, self.scalings_[:, : self._n_features_out])


def _triangle_of_rows(pooled: PooledMoments, correlation: np.ndarray, scale: Any) -> Any:
    """Give the R, signs included, of LAPACK's QR of all the standardised rows in class order.

    Only the first d rows ever become pivots, so any root of the others' products can stand in
    for them. An SVD starts from this R, which therefore gives scikit-learn's signs.
    """
    first = (pooled.first_rows - pooled.means[pooled.first_codes()]) / scale
    first /= np.sqrt(pooled.counts.sum())
    others = pivoted_root(correlation - first.T @ first)
    return np.linalg.qr(np.vstack([first, others, np.zeros(len(scale))]), mode="r")
