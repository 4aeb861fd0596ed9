"""Covariance and precision estimators, from one pass of mergeable statistics."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.covariance import moments_pass, obstacle
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import require_rows
from hdmv.engine.survey import spreads, survey
from hdmv.estimators.base import Estimator, check_choice, check_count, check_range
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments
from hdmv.kernels.radial import RadialMoments, RadialSummary
from hdmv.spectral import covariance_rules as rules
from hdmv.spectral.decompose import varying_columns

_Memory = int | str | None


class EmpiricalCovariance(Estimator):
    """The sample covariance, with ddof=0 as in scikit-learn. All other estimators start from it.

    Parameters
    ----------
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        With "omit", rows with NaN or infinity are left out.

    Attributes
    ----------
    location_ : ndarray of shape (d,)
        The mean.
    covariance_ : ndarray of shape (d, d)
    precision_ : ndarray of shape (d, d)
        The inverse of ``covariance_``, or its pseudoinverse.
    """

    _derived: ClassVar[tuple[str, ...]] = ("precision_",)
    #: Whether `Moments` are too little for this estimate.
    _needs_rows = False

    def __init__(self, *, memory: _Memory = None, nan_policy: str = "raise") -> None:
        self.memory, self.nan_policy = memory, nan_policy

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the covariance, in one pass.

        Parameters
        ----------
        X : array, Dask array, Zarr array, path or Moments
            Rows are observations. `LedoitWolf` cannot work from moments.
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        with self._fitting():
            if not isinstance(X, Moments):
                X = self._summarise(self._open_training(X), self._job())
            require_rows(X.n, 0)
            varying_columns(X.scatter.diagonal() / X.n, X.rounding_variance())
            self.n_features_in_, self.location_ = len(X.mean), X.mean
            self.covariance_ = self._estimate(X.covariance(ddof=0), X, standardize=False)
        return self

    @cached_property
    def precision_(self) -> np.ndarray:
        """The inverse of ``covariance_``, or its pseudoinverse."""
        self._require_fitted()
        return rules.unit_free_inverse(self.covariance_)

    def _check_parameters(self) -> None:
        pass

    def _summarise(self, source: Source, job: Job, standardize: bool = False) -> Moments:
        if reason := obstacle(source.shape, job):
            raise ValueError(reason)
        return self._pass(source, job, standardize)

    def _pass(self, source: Source, job: Job, standardize: bool) -> Moments:
        return moments_pass(source, job)

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        return sample

    def _improved(self, moments: Moments, standardize: bool) -> Moments:
        """Give moments whose covariance is this estimate, made in standard units if asked."""
        require_rows(moments.n, 0)
        sample, worker = moments.covariance(ddof=0), clone(self)
        varying = varying_columns(sample.diagonal(), moments.rounding_variance())
        if standardize:
            scales = np.where(varying, np.sqrt(sample.diagonal()), np.inf)
            estimate = worker._estimate(sample / scales / scales[:, None], moments, True)
            scales[~varying] = 0
            estimate = estimate * scales * scales[:, None]
        else:
            estimate = worker._estimate(sample, moments, False)
        if getattr(worker, "indefinite_", False) and worker.repair == "none":
            raise ValueError(
                f"The {type(self).__name__} estimate is not positive semi-definite, so it gives "
                "no whitening or distance. Set repair='shrink' or 'clip'."
            )
        return replace(moments, scatter=estimate * moments.n)


class ShrunkCovariance(EmpiricalCovariance):
    """The sample covariance, moved a fixed share towards its mean variance times the identity.

    Parameters
    ----------
    shrinkage : float, default 0.1
        The share, from 0 to 1.
    memory, nan_policy
        As in `EmpiricalCovariance`, which also lists the attributes.
    """

    def __init__(
        self, shrinkage: float = 0.1, *, memory: _Memory = None, nan_policy: str = "raise"
    ) -> None:
        self.shrinkage = shrinkage
        super().__init__(memory=memory, nan_policy=nan_policy)

    def _check_parameters(self) -> None:
        check_range("shrinkage", self.shrinkage, 0, 1)

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        return rules.shrunk(sample, self.shrinkage)


class OAS(EmpiricalCovariance):
    """Oracle approximating shrinkage, whose share suits Gaussian data. It is ``shrinkage_``.

    The parameters and other attributes are those of `EmpiricalCovariance`.
    """

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        self.shrinkage_ = rules.oas_shrinkage(sample, moments.n)
        return rules.shrunk(sample, self.shrinkage_)


class LedoitWolf(EmpiricalCovariance):
    """Ledoit-Wolf shrinkage, whose share assumes no distribution. It is ``shrinkage_``.

    The parameters and other attributes are those of `EmpiricalCovariance`.
    """

    _needs_rows = True

    def _pass(self, source: Source, job: Job, standardize: bool) -> Moments:
        scale = spreads(survey(source, job)[0]) if standardize else None
        matrix = 8 * source.shape[1] ** 2
        footprint = Footprint(per_task=3 * matrix, shared=matrix)
        return reduce_rows(source, RadialSummary(scale), job, footprint=footprint, label="Fitting")

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        if not isinstance(moments, RadialMoments) or standardize != (moments.scale is not None):
            raise ValueError(
                "LedoitWolf needs fourth moments, which were not kept. Fit to the rows, or use OAS."
            )
        if not np.finfo(float).tiny < moments.fourth < np.inf:
            raise ValueError("The values' fourth powers do not fit in float64. Rescale the data.")
        self.shrinkage_ = rules.ledoit_wolf_shrinkage(sample, moments.n, moments.fourth / moments.n)
        return rules.shrunk(sample, self.shrinkage_)


class _Sparsified(EmpiricalCovariance):
    """An estimate that changes entries one by one, and so may come out indefinite."""

    repair: str

    def _check_parameters(self) -> None:
        check_choice("repair", self.repair, ("shrink", "clip", "none"))

    def _entries(self, sample: np.ndarray, n_rows: int) -> np.ndarray:
        raise NotImplementedError

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        estimate, self.indefinite_ = rules.repaired(self._entries(sample, moments.n), self.repair)
        return estimate


class BandedCovariance(_Sparsified):
    """The sample covariance near its diagonal, for ordered variables (Bickel and Levina).

    Parameters
    ----------
    bandwidth : int, default 1
        Variables further apart than this get covariance 0.
    repair : {"shrink", "clip", "none"}, default "shrink"
        What to do if the estimate has a negative eigenvalue. "shrink" scales the entries off the
        diagonal down until it is positive definite, which keeps the variances and the zeros.
        "clip" zeroes the negative eigenvalues of the correlations.
    memory, nan_policy
        As in `EmpiricalCovariance`, which also lists the attributes.

    Attributes
    ----------
    indefinite_ : bool
        Whether the estimate had a negative eigenvalue before any repair.
    """

    _least_bandwidth = 0

    def __init__(
        self,
        bandwidth: int = 1,
        *,
        repair: str = "shrink",
        memory: _Memory = None,
        nan_policy: str = "raise",
    ) -> None:
        self.bandwidth, self.repair = bandwidth, repair
        super().__init__(memory=memory, nan_policy=nan_policy)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("bandwidth", self.bandwidth, self._least_bandwidth)

    def _entries(self, sample: np.ndarray, n_rows: int) -> np.ndarray:
        return rules.banded(sample, self.bandwidth)


class TaperedCovariance(BandedCovariance):
    """The sample covariance, faded to 0 between ``bandwidth / 2`` and ``bandwidth`` (Cai et al.).

    The parameters and attributes are those of `BandedCovariance`.
    """

    _least_bandwidth = 1

    def _entries(self, sample: np.ndarray, n_rows: int) -> np.ndarray:
        return rules.tapered(sample, self.bandwidth)


class ThresholdedCovariance(_Sparsified):
    """The sample covariance without its small entries, for unordered variables.

    Parameters
    ----------
    threshold : float, optional
        Covariances smaller than this in size become 0. The default has no units: it drops the
        correlations under ``2 sqrt(log(d) / n)``, the most that chance gives independent columns.
    soft : bool, default False
        Whether to move the other covariances towards 0 by the threshold, too.
    repair, memory, nan_policy
        As in `BandedCovariance`, which also lists the attributes.
    """

    def __init__(
        self,
        threshold: float | None = None,
        *,
        soft: bool = False,
        repair: str = "shrink",
        memory: _Memory = None,
        nan_policy: str = "raise",
    ) -> None:
        self.threshold, self.soft, self.repair = threshold, soft, repair
        super().__init__(memory=memory, nan_policy=nan_policy)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.threshold is not None:
            check_range("threshold", self.threshold, 0, np.inf)

    def _entries(self, sample: np.ndarray, n_rows: int) -> np.ndarray:
        if self.threshold is not None:
            return rules.thresholded(sample, self.threshold, self.soft)
        spreads = np.sqrt(sample.diagonal())
        chance = 2 * np.sqrt(np.log(len(sample)) / n_rows)
        return rules.thresholded(sample, chance * np.outer(spreads, spreads), self.soft)


class BandedPrecision(EmpiricalCovariance):
    """A banded inverse covariance for ordered variables, by the modified Cholesky factor.

    Parameters
    ----------
    bandwidth : int, default 1
        Each variable is regressed on this many before it.
    memory, nan_policy
        As in `EmpiricalCovariance`, which also lists the attributes.
    """

    _derived = ()

    def __init__(
        self, bandwidth: int = 1, *, memory: _Memory = None, nan_policy: str = "raise"
    ) -> None:
        self.bandwidth = bandwidth
        super().__init__(memory=memory, nan_policy=nan_policy)

    def _check_parameters(self) -> None:
        check_count("bandwidth", self.bandwidth, least=0)

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        self.precision_ = rules.banded_precision(sample, self.bandwidth)
        return rules.unit_free_inverse(self.precision_)


class SparsePrecision(EmpiricalCovariance):
    """A sparse inverse covariance, by scikit-learn's graphical lasso on the correlations.

    Parameters
    ----------
    alpha : float, default 0.1
        The penalty on the entries off the diagonal, in standard units.
    memory, nan_policy
        As in `EmpiricalCovariance`, which also lists the attributes.
    """

    _derived = ()

    def __init__(
        self, alpha: float = 0.1, *, memory: _Memory = None, nan_policy: str = "raise"
    ) -> None:
        self.alpha = alpha
        super().__init__(memory=memory, nan_policy=nan_policy)

    def _check_parameters(self) -> None:
        check_range("alpha", self.alpha, 0, np.inf)

    def _estimate(self, sample: np.ndarray, moments: Moments, standardize: bool) -> np.ndarray:
        from sklearn.covariance import graphical_lasso

        correlation, scales = rules.to_correlation(sample)
        varying = np.flatnonzero(sample.diagonal())
        cells, inverse = np.ix_(varying, varying), correlation.copy()
        if len(varying) > 1:
            try:
                correlation[cells], inverse[cells] = graphical_lasso(correlation[cells], self.alpha)
            except (FloatingPointError, np.linalg.LinAlgError) as error:
                raise ValueError(
                    f"The correlations are too near singular for alpha={self.alpha}. Raise alpha."
                ) from error
        self.precision_ = inverse / scales / scales[:, None]
        return correlation * scales * scales[:, None]
