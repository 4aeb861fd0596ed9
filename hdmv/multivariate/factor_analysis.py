"""Maximum-likelihood factor analysis, iterated on the covariance and not on the rows."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import require_rows
from hdmv.engine.survey import rows_that_fit
from hdmv.estimators.base import check_choice, check_count, check_range
from hdmv.io.source import RowNumbers, Source
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.sparse import sparse_block_moments
from hdmv.multivariate.base import largest_entry_signs, linear_map, require_covariance
from hdmv.multivariate.gaussian import LOG_TWO_PI, LatentGaussian
from hdmv.multivariate.leading import top_eigenpairs
from hdmv.multivariate.rows import add_each, dense, gather_rows

# scikit-learn's floor on a noise variance. Here it shrinks with a column's units.
_LEAST_NOISE = 1e-12
# Past this ratio of variance to noise, an eigensolver's rounding shows in the likelihood.
_LARGEST_EIGH_RATIO = 1e6
_ROTATION_TOLERANCE, _ROTATION_STEPS = 1e-6, 100
# scikit-learn takes the signs from single rows. Up to this many values are kept to match them.
_SIGN_VALUES = 2**20


class FactorAnalysis(LatentGaussian):
    """Factor analysis from one pass of moments. `fit` also takes `hdmv.Moments`.

    Parameters
    ----------
    n_components : int, optional
        The number of factors. The default is the number of columns.
    tol : float, default 0.01
        Stop when a step adds less than this to the log-likelihood.
    max_iter : int, default 1000
        The most steps. They read no data.
    noise_variance_init : array of shape (d,), optional
        The first guess at the noise variances. The default is 1 for each.
    rotation : {"varimax", "quartimax"}, optional
        An orthogonal rotation of the factors.
    copy, svd_method, iterated_power, random_state
        Accepted as in scikit-learn. Every step is exact, and the input is never changed.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, d)
        The loadings.
    noise_variance_, mean_ : ndarray of shape (d,)
    loglike_ : list of float
        The log-likelihood at each step.
    n_iter_ : int
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float = 1e-2,
        copy: bool = True,
        max_iter: int = 1000,
        noise_variance_init: Any = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: str | None = None,
        random_state: Any = 0,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_components, self.tol, self.copy, self.max_iter = n_components, tol, copy, max_iter
        self.noise_variance_init, self.rotation = noise_variance_init, rotation
        self.svd_method, self.iterated_power = svd_method, iterated_power
        self.random_state, self.memory, self.nan_policy = random_state, memory, nan_policy

    def _check_parameters(self) -> None:
        if self.n_components is not None:
            check_count("n_components", self.n_components, least=0)
        check_range("tol", self.tol, 0, np.inf)
        check_count("max_iter", self.max_iter)
        check_choice("svd_method", self.svd_method, ("randomized", "lapack"))
        check_choice("rotation", self.rotation, (None, "varimax", "quartimax"))

    def _first_noise(self) -> np.ndarray:
        if self.noise_variance_init is None:
            return np.ones(self.n_features_in_)
        noise = np.array(self.noise_variance_init, dtype=float)
        if noise.shape != (self.n_features_in_,) or not (np.isfinite(noise) & (noise > 0)).all():
            raise ValueError(
                f"noise_variance_init must hold {self.n_features_in_} positive numbers, one for "
                "each column."
            )
        return noise

    def _fit(self, data: Any, y: Any, job: Job) -> None:
        noise = self._first_noise()
        rows: np.ndarray | None
        if isinstance(data, Source) and data.shape[0] < data.shape[1]:
            rows = gather_rows(data, job)
            require_rows(n_rows := len(rows), 1)
            self.mean_ = rows.mean(axis=0)
            sample = _Covariance(root=(rows - self.mean_) / np.sqrt(n_rows))
        else:
            moments, rows = _moments_and_rows(data, job)
            require_rows(n_rows := moments.n, 1)
            self.mean_, sample = moments.mean, _Covariance(matrix=moments.covariance(ddof=0))
        loadings = self._maximise(sample, n_rows, noise)
        if rows is None or not len(rows):
            loadings *= largest_entry_signs(loadings)
        else:  # As in scikit-learn, the row furthest along each factor is on its positive side.
            loadings *= largest_entry_signs((rows - self.mean_) / self.noise_variance_ @ loadings)
        self.components_ = (_rotated(loadings, self.rotation) if self.rotation else loadings).T

    def _maximise(self, sample: _Covariance, n_rows: int, noise: np.ndarray) -> np.ndarray:
        """Alternate between the best loadings for the noise, and the noise that they leave."""
        width, variance = len(noise), sample.variance
        wanted = width if self.n_components is None else self.n_components
        floor = _LEAST_NOISE * np.where(variance > 0, np.minimum(variance, 1), 1)
        self.loglike_: list[float] = []
        previous = -np.inf
        for _ in range(self.max_iter):
            spread = np.sqrt(noise)
            values, axes, rest = sample.leading(spread, min(wanted, width, n_rows))
            loadings = axes * np.sqrt(np.maximum(values - 1, 0)) * spread[:, None]
            # A factor beyond the rank has no loadings, and adds nothing to the likelihood.
            explained = 1 + np.log(values[values > _LEAST_NOISE * values[:1]])
            deviance = width * LOG_TWO_PI + explained.sum() + rest + np.log(noise).sum()
            self.loglike_.append(float(-n_rows / 2 * deviance))
            if self.loglike_[-1] - previous < self.tol:
                break
            previous = self.loglike_[-1]
            noise = np.maximum(variance - np.vecdot(loadings, loadings), floor)
        else:
            message = f"FactorAnalysis did not converge in {self.max_iter} steps. Raise max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        self.noise_variance_, self.n_iter_ = noise, len(self.loglike_)
        return loadings

    def _projection(self) -> Any:
        weighted = self.components_ / self.noise_variance_
        information = np.eye(len(weighted)) + weighted @ self.components_.T
        return linear_map(self.mean_, np.linalg.solve(information, weighted).T)

    def _structure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scale = np.sqrt(self.noise_variance_)
        axes, strengths, _ = np.linalg.svd((self.components_ / scale).T, full_matrices=False)
        return scale, axes, 1 + strengths**2

    def get_covariance(self) -> np.ndarray:
        """Give the model's covariance, of shape (d, d)."""
        self._require_fitted()
        return self.components_.T @ self.components_ + np.diag(self.noise_variance_)


def _moments_and_rows(data: Source | Moments, job: Job) -> tuple[Moments, np.ndarray | None]:
    """Give the moments and, from the same pass, the rows that settle the factors' signs."""
    if isinstance(data, Moments):
        return data, None
    require_covariance(data.shape, job)
    n_rows, width = data.shape
    n_kept = max(1, min(_SIGN_VALUES // width, rows_that_fit(width, job)))
    moments, parts = reduce_rows(
        data,
        _MomentsAndRows(stride=-(-n_rows // n_kept)),
        job,
        merge=add_each,
        along=[RowNumbers(n_rows)],
        footprint=Footprint(per_task=24 * width**2),
        label="Fitting",
    )
    return moments, np.concatenate(parts)


@dataclass(frozen=True)
class _MomentsAndRows:
    stride: int
    checks_values = accepts_sparse = True

    def __call__(self, block: Any, numbers: np.ndarray) -> tuple[Moments, list[np.ndarray]]:
        summarise = block_moments if isinstance(block, np.ndarray) else sparse_block_moments
        return summarise(block), [dense(block[numbers % self.stride == 0])]


class _Covariance:
    """A covariance, given as its matrix or as a root with ``root.T @ root`` equal to it."""

    def __init__(self, matrix: Any = None, root: Any = None) -> None:
        self.matrix = matrix
        if matrix is None:
            self.root, self.variance = root, np.vecdot(root.T, root.T)
        else:
            self.variance = matrix.diagonal()

    @cached_property
    def root(self) -> np.ndarray:
        scale = np.sqrt(self.variance)
        divisor = np.where(scale > 0, scale, 1)
        values, vectors = np.linalg.eigh(self.matrix / divisor / divisor[:, None])
        return (vectors * np.sqrt(np.maximum(values, 0))).T * scale

    def leading(self, scale: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Give the scaled columns' largest eigenvalues, their axes, and the sum of the others."""
        ratios = self.variance / scale**2
        if count and 1e-6 < ratios.max() < _LARGEST_EIGH_RATIO:
            if self.matrix is not None:
                values, axes = top_eigenpairs(self.matrix / scale / scale[:, None], count)
            else:
                root = self.root / scale
                values, left = top_eigenpairs(root @ root.T, count)
                # An axis whose eigenvalue is under 1 gets no loadings, so its length is free.
                axes = (left.T @ root).T / np.sqrt(np.maximum(values, 1))
            return values, axes, ratios.sum() - values.sum()
        axes, spreads, _ = np.linalg.svd((self.root / scale).T, full_matrices=False)
        return spreads[:count] ** 2, axes[:, :count], np.sum(spreads[count:] ** 2)


def _rotated(loadings: np.ndarray, method: str) -> np.ndarray:
    """Maximise the orthomax criterion by repeated polar decompositions of its gradient."""
    rotated, reached = loadings, 0.0
    for _ in range(_ROTATION_STEPS):
        squares = rotated**2
        if method == "varimax":
            squares -= squares.mean(axis=0)
        left, strengths, right = np.linalg.svd(loadings.T @ (rotated * squares))
        rotated = loadings @ left @ right
        if strengths.sum() < reached * (1 + _ROTATION_TOLERANCE):
            break
        reached = strengths.sum()
    return rotated
