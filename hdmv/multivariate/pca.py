"""Principal component analysis, on whichever route suits the data."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.special import gammaln

from hdmv.dtypes import FLOAT32, output_dtype
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.linear import MatrixOperator
from hdmv.engine.plan import Job
from hdmv.engine.routes import choose_route, find_spectrum
from hdmv.engine.spectrum import Request, require_rows
from hdmv.estimators.base import check_choice, check_count, check_range
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.moments import Moments
from hdmv.multivariate.base import largest_entry_signs, linear_map, require_memory
from hdmv.multivariate.gaussian import LOG_TWO_PI, LatentGaussian
from hdmv.multivariate.leading import leading_axes, leading_of_moments, leading_of_rows

ROUTES = ("auto", "covariance", "gram", "matrix-free")
_SOLVERS = ("auto", "full", "covariance_eigh", "arpack", "randomized")
_RESIDUAL, _LEAST_SHARE = 1e-8, 1e-12
# Past these orders, a few components of data in memory come sooner by iteration than by LAPACK.
_LARGEST_DIRECT_DENSE, _LARGEST_DIRECT_SPARSE, _FEW = 2000, 500, 1 / 20
# A part of a spectrum is worth finding alone from this order, and up to this share of it.
_LEAST_PARTIAL_ORDER, _PART = 50, 1 / 5
# From this many rows for each column, the engine's float32 products save more than that does.
_TALL = 24


class PCA(LatentGaussian):
    """Principal component analysis. `fit` also takes `hdmv.Moments`.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        How many components to keep: a number, the share of the variance that they must explain,
        or Minka's estimate. The default is ``min(n, d)``.
    whiten : bool, default False
        Whether `transform` scales each component to unit variance.
    tol : float, default 0
        The relative residual at which the ``matrix-free`` route stops. 0 means 1e-8.
    random_state : int, optional
        The seed of the ``matrix-free`` route's first vectors.
    copy, svd_solver, iterated_power, n_oversamples, power_iteration_normalizer
        Accepted as in scikit-learn. The result is always the exact one that its solvers
        approach, and the input is never changed.
    route : {"auto", "covariance", "gram", "matrix-free"}, default "auto"
        How the components are found. ``matrix-free`` needs a whole ``n_components``.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, d)
        Orthonormal axes, each with its largest entry positive.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray
        They are 0 beyond the rank of the data.
    mean_ : ndarray of shape (d,)
    noise_variance_ : float
        The mean of the eigenvalues left out.
    n_components_, n_samples_ : int
    route_ : str
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_components, self.copy, self.whiten = n_components, copy, whiten
        self.svd_solver, self.tol, self.iterated_power = svd_solver, tol, iterated_power
        self.n_oversamples, self.random_state = n_oversamples, random_state
        self.power_iteration_normalizer = power_iteration_normalizer
        self.route, self.memory, self.nan_policy = route, memory, nan_policy

    def _check_parameters(self) -> None:
        wanted: Any = self.n_components
        if isinstance(wanted, Integral):
            check_count("n_components", wanted, least=0)
        elif wanted not in (None, "mle") and not (
            isinstance(wanted, Real) and 0 < float(wanted) < 1
        ):
            raise ValueError(
                "n_components must be a whole number, a share between 0 and 1, 'mle' or None, "
                f"not {wanted!r}."
            )
        check_choice("whiten", self.whiten, (False, True))
        check_choice("svd_solver", self.svd_solver, _SOLVERS)
        check_choice("route", self.route, ROUTES)
        check_range("tol", self.tol, 0, np.inf)

    def _fit(self, data: Any, y: Any, job: Job) -> None:
        wanted: Any = self.n_components
        n_rows, width = (data.n, len(data.mean)) if isinstance(data, Moments) else data.shape
        self._check_shape(n_rows, job)
        route = self.route_ = "covariance" if isinstance(data, Moments) else self._route(data, job)
        request = Request(route=route, random_state=self.random_state)
        few = self._few(min(n_rows, width))
        pairs: Any = None
        if route == "matrix-free":
            from hdmv.engine.matrix_free import leading_pairs

            tolerance = self.tol or _RESIDUAL
            pairs = leading_pairs(data, job, request, max(1, wanted), tolerance=tolerance)
        elif few and route == "gram" and data.in_memory and not data.sparse:
            pairs = leading_of_rows(data, few)
        elif few and route == "covariance" and not _is_tall_float32(data):
            data = self._moments(data, job)
            pairs = leading_of_moments(data, few)
        if pairs is not None:
            self.mean_, self._spreads_ = pairs.mean, np.sqrt(pairs.variances)
            self._keep_variances(pairs.eigenvalues, pairs.variances.sum(), pairs.n, job)
            self._keep_axes(pairs.vectors[:, :wanted])
        elif isinstance(data, Moments):
            self._keep_spectrum(CovarianceSpectrum(data, request), job)
        else:
            self._keep_spectrum(find_spectrum(data, job, request), job)

    def _few(self, order: int) -> int:
        """Give ``n_components`` if they are few enough to find alone, else 0."""
        wanted: Any = self.n_components
        is_few = isinstance(wanted, Integral) and int(wanted) <= _PART * order
        return int(wanted) if is_few and order >= _LEAST_PARTIAL_ORDER else 0

    def _check_shape(self, n_rows: int, job: Job) -> None:
        require_rows(n_rows, 1)
        wanted: Any = self.n_components
        most = min(n_rows, self.n_features_in_)
        if wanted == "mle" and n_rows < self.n_features_in_:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features.")
        if isinstance(wanted, Integral) and int(wanted) > most:
            raise ValueError(
                f"n_components={wanted} must be between 0 and min(n_samples, n_features)={most}."
            )
        if wanted is None or isinstance(wanted, Integral):
            n_bytes = 16 * self.n_features_in_ * int(most if wanted is None else wanted)
            require_memory("The components", n_bytes, job, ", or lower n_components")

    def _route(self, data: Any, job: Job) -> str:
        wanted: Any = self.n_components
        is_counted, order = isinstance(wanted, Integral), min(data.shape)
        if self.route == "matrix-free":
            check_count("On the matrix-free route, n_components", wanted, least=0)
            return self.route
        largest = _LARGEST_DIRECT_SPARSE if data.sparse else _LARGEST_DIRECT_DENSE
        is_large = data.in_memory and order > largest
        if self.route == "auto" and is_counted and is_large and wanted < _FEW * order:
            return "matrix-free"
        route = choose_route(data, job, Request(route=self.route, polynomial_terms=1))
        if route == "matrix-free" and not is_counted:
            raise ValueError(
                f"All the components of {data.shape[0]:,} x {data.shape[1]:,} data are too much "
                "for the memory budget. Give a whole n_components, or choose a route."
            )
        return route

    def _keep_spectrum(self, spectrum: Any, job: Job) -> None:
        self.mean_, self._spreads_ = spectrum.mean, getattr(spectrum, "spreads", None)
        total = spectrum.eigenvalues.sum() if self._spreads_ is None else np.sum(self._spreads_**2)
        self._keep_variances(spectrum.eigenvalues, total, spectrum.n, job)
        self._keep_axes(leading_axes(spectrum, min(self.n_components_, spectrum.rank), job))

    def _keep_variances(self, eigenvalues: np.ndarray, total: float, n_rows: int, job: Job) -> None:
        self._check_shape(n_rows, job)  # Rows may have been omitted.
        wanted: Any = self.n_components
        most = min(n_rows, self.n_features_in_)
        variances = np.pad(eigenvalues[:most], (0, max(0, most - len(eigenvalues))))
        if wanted == "mle":
            count = _minka(variances, n_rows)
        elif wanted is None or isinstance(wanted, Integral):
            count = int(most if wanted is None else wanted)
        else:
            count = min(most, 1 + int(np.sum(variances.cumsum() / total <= wanted)))
        kept = self.explained_variance_ = variances[:count]
        self.n_components_, self.n_samples_ = count, n_rows
        self.explained_variance_ratio_ = kept / total
        self.singular_values_ = np.sqrt(kept * (n_rows - 1))
        # The total also holds what was not computed, or was too faint to count towards the rank.
        unlisted, rest = total - variances.sum(), variances[count:].sum()
        rest += unlisted if unlisted > _LEAST_SHARE * total else 0
        self.noise_variance_ = float(rest / (most - count)) if count < most else 0.0

    def _keep_axes(self, axes: np.ndarray) -> None:
        if missing := self.n_components_ - axes.shape[1]:
            # Beyond the rank, any orthonormal completion will do.
            extra = np.random.default_rng(0).standard_normal((len(axes), missing))
            for _ in range(2):
                extra = np.linalg.qr(extra - axes @ (axes.T @ extra)).Q
            axes = np.hstack([axes, extra])
        self.components_ = (axes * largest_entry_signs(axes)).T

    def _stretches(self) -> np.ndarray:
        return np.sqrt(self.explained_variance_) if self.whiten else np.ones(self.n_components_)

    def _projection(self) -> Any:
        stretches = self._stretches()
        matrix = self.components_.T / np.where(stretches > 0, stretches, np.inf)
        if self._spreads_ is None or not (len(stretches) and self.explained_variance_.all()):
            return linear_map(self.mean_, matrix)
        least_spread = 1 if self.whiten else np.sqrt(self.explained_variance_[-1])
        return MatrixOperator.of(AffineMap(self.mean_, matrix), self._spreads_, least_spread)

    def inverse_transform(self, X: Any) -> Any:
        """Map components back to the data's units. The result is lazy if ``X`` is."""
        self._require_fitted()
        loadings = self.components_ * self._stretches()[:, None]
        return self._rebuilt(X, loadings, self.mean_, getattr(self, "feature_names_in_", None))

    def _structure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        width = self.n_features_in_
        noise = 1.0 if self.n_components_ == width else self.noise_variance_
        variances = np.maximum(self.explained_variance_, self.noise_variance_) / (noise or 1)
        return np.full(width, np.sqrt(noise)), self.components_.T, variances

    def get_covariance(self) -> np.ndarray:
        """Give the covariance of the probabilistic model, whatever ``whiten`` is."""
        self._require_fitted()
        signal = np.maximum(self.explained_variance_ - self.noise_variance_, 0)
        noise = self.noise_variance_ * np.eye(self.n_features_in_)
        return (self.components_.T * signal) @ self.components_ + noise


def _is_tall_float32(data: Any) -> bool:
    if isinstance(data, Moments):
        return False
    return output_dtype(data.dtype) == FLOAT32 and data.shape[0] >= _TALL * data.shape[1]


def _minka(variances: np.ndarray, n_rows: int) -> int:
    """Choose the dimension with the best Laplace approximation to the evidence (Minka, 2000)."""
    width, rank = len(variances), np.count_nonzero(variances)
    if rank < width or width == 1:
        return int(rank)
    halves = (width - np.arange(width)) / 2
    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    inverses, log_n, evidence = 1 / variances, np.log(n_rows), []
    log_gaps = log_inverse_gaps = 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        for k in range(1, width):
            noise, n_pairs = variances[k:].mean(), k * width - k * (k + 1) / 2
            log_gaps += np.log(variances[k - 1] - variances[k:]).sum()
            log_inverse_gaps += np.log(inverses[k - 1] - inverses[: k - 1]).sum()
            across = (width - k) * np.log(1 / noise - inverses[:k]).sum()
            curvature = log_gaps + log_inverse_gaps + across + n_pairs * log_n
            fit = n_rows * (np.log(variances[:k]).sum() + (width - k) * np.log(noise))
            volume = (n_pairs + k) * LOG_TWO_PI - curvature - k * log_n
            evidence.append(prior[k - 1] + (volume - fit) / 2)
    return 1 + int(np.argmax(evidence))
