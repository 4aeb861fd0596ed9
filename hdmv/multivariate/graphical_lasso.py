"""A sparse inverse covariance: streamed moments, then scikit-learn's solver."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn import config_context, covariance

from hdmv.engine.plan import Job
from hdmv.estimators.base import check_choice, check_count, check_range
from hdmv.io.source import Source
from hdmv.kernels.quadratic import QuadraticForm
from hdmv.multivariate.base import Tool
from hdmv.multivariate.gaussian import LOG_TWO_PI, LogDensity, mean_score, row_scores
from hdmv.multivariate.rows import gather_rows

_EPSILON = float(np.finfo(np.float64).eps)


class IllConditionedError(FloatingPointError, ValueError):
    """The solver broke down. It is also the error that scikit-learn raises then."""


class GraphicalLasso(Tool):
    """The L1-penalised Gaussian precision, from one pass. `fit` also takes `hdmv.Moments`.

    Parameters
    ----------
    alpha : float, default 0.01
        The penalty, in the units of the covariance. More gives a sparser precision.
    covariance : "precomputed", optional
        Says that `fit` is given the covariance matrix itself.
    assume_centered : bool, default False
        Whether to take the mean as 0.
    mode, tol, enet_tol, max_iter, verbose, eps
        Passed to the solver, `sklearn.covariance.GraphicalLasso`.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    location_ : ndarray of shape (d,)
    covariance_, precision_ : ndarray of shape (d, d)
    costs_ : list of tuple
        The objective and the dual gap at each step.
    n_iter_ : int
    """

    _takes_moments = True
    store_precision = True
    error_norm = covariance.EmpiricalCovariance.error_norm

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        mode: str = "cd",
        covariance: str | None = None,
        tol: float = 1e-4,
        enet_tol: float = 1e-4,
        max_iter: int = 100,
        verbose: bool = False,
        eps: float = _EPSILON,
        assume_centered: bool = False,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.alpha, self.mode, self.covariance = alpha, mode, covariance
        self.tol, self.enet_tol, self.max_iter = tol, enet_tol, max_iter
        self.verbose, self.eps, self.assume_centered = verbose, eps, assume_centered
        self.memory, self.nan_policy = memory, nan_policy

    def _check_parameters(self) -> None:
        for name in ("alpha", "tol", "enet_tol", "eps"):
            check_range(name, getattr(self, name), 0, np.inf)
        check_count("max_iter", self.max_iter, least=0)
        check_choice("mode", self.mode, ("cd", "lars"))
        check_choice("covariance", self.covariance, (None, "precomputed"))

    def _sample_covariance(self, data: Any, job: Job) -> np.ndarray:
        self.location_ = np.zeros(self.n_features_in_)
        if self.covariance == "precomputed" and isinstance(data, Source):
            if data.shape[0] != data.shape[1]:
                raise ValueError(f"A precomputed covariance must be square, not {data.shape}.")
            return gather_rows(data, Job.of(job.memory))
        moments = self._moments(data, job)
        if self.assume_centered:
            return moments.covariance(ddof=0) + np.outer(moments.mean, moments.mean)
        self.location_ = moments.mean
        return moments.covariance(ddof=0)

    def _fit(self, data: Any, y: Any, job: Job) -> None:
        if self.n_features_in_ < 2:
            raise ValueError("The data have 1 feature(s), and GraphicalLasso needs 2 columns.")
        sample = self._sample_covariance(data, job)
        if len(constant := np.flatnonzero(sample.diagonal() <= 0)):
            raise IllConditionedError(
                f"Column {constant[0]} is constant, so its precision is infinite. Leave it out."
            )
        names = ("alpha", "mode", "tol", "enet_tol", "max_iter", "verbose", "eps")
        options = {name: getattr(self, name) for name in names}
        try:
            with config_context(skip_parameter_validation=True):
                solved = covariance.GraphicalLasso(covariance="precomputed", **options).fit(sample)
        except FloatingPointError as error:
            raise IllConditionedError(
                "The covariance is too ill-conditioned for the graphical lasso. Raise alpha, "
                "lower enet_tol, or standardise the columns."
            ) from error
        self.covariance_, self.precision_ = solved.covariance_, solved.precision_
        self.costs_, self.n_iter_ = solved.costs_, solved.n_iter_

    def get_precision(self) -> np.ndarray:
        """Give ``precision_``."""
        self._require_fitted()
        return self.precision_

    def mahalanobis(self, X: Any) -> Any:
        """Give each row's squared distance from the location, as scikit-learn does."""
        root = np.linalg.cholesky(self.get_precision())
        return row_scores(self, X, QuadraticForm(self.location_, root))

    def score(self, X_test: Any, y: Any = None) -> float:
        """Give the mean Gaussian log-likelihood of the rows."""
        root = np.linalg.cholesky(self.get_precision())
        peak = np.log(root.diagonal()).sum() - len(root) * LOG_TWO_PI / 2
        return mean_score(self, X_test, LogDensity(QuadraticForm(self.location_, root), peak))
