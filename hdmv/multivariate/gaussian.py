"""Squared distances and log-densities of fitted Gaussian models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from hdmv.dtypes import FLOAT64
from hdmv.engine.blocks import map_rows
from hdmv.kernels.tiles import centred_tiles
from hdmv.multivariate.base import Tool, Transformer, restored
from hdmv.spectral.decompose import RANK_TOLERANCE

LOG_TWO_PI = float(np.log(2 * np.pi))


@dataclass(frozen=True, eq=False)
class LogDensity:
    """The block function ``peak - squares / 2``, given the one for squared distances."""

    squares: Callable[[np.ndarray, np.ndarray], None]
    peak: float
    checks_values = True

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        self.squares(block, out)
        np.subtract(self.peak, out / 2, out=out)


@dataclass(frozen=True, eq=False)
class _LowRankSquares:
    """Squared distances for scaled columns with ``variances`` along ``axes`` and 1 across them."""

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, centred in centred_tiles(block, self.centre, FLOAT64):
            centred /= self.scale
            scores = centred @ self.axes
            out[rows] = scores**2 @ (1 / self.variances)
            if len(self.variances) < len(self.scale):
                centred -= scores @ self.axes.T
                out[rows] += np.vecdot(centred, centred)


def triangular_whitener(covariance: np.ndarray, floor: np.ndarray) -> np.ndarray | None:
    """Give the lower triangular whitener, if no direction is near the columns' noise ``floor``.

    It takes a tenth of the time of an eigenproblem, which the other covariances need.
    """
    variance = covariance.diagonal()
    if not ((variance > floor) & (variance < np.inf)).all():
        return None
    scale = np.sqrt(variance)
    reversed_factor, failed = lapack.dpotrf((covariance / scale / scale[:, None])[::-1, ::-1])
    if failed:
        return None
    whitener = lapack.dtrtri(reversed_factor)[0][::-1, ::-1]
    # The correlation's least eigenvalue is at least the reciprocal of its inverse's trace.
    least = max(RANK_TOLERANCE * len(scale), (floor / variance).max())
    is_safe = least * np.einsum("ij,ij", whitener, whitener) < 1
    return np.divide(whitener, scale[:, None], order="C") if is_safe else None


def row_scores(model: Tool, X: Any, function: Any) -> Any:
    """Give one float64 for each row of new data."""
    source = model._open(X)
    return restored(source, map_rows(source, function, model._job(), (), FLOAT64))


def mean_score(model: Tool, X: Any, function: Any) -> float:
    """Average `row_scores` over the complete rows, without holding them."""
    source = model._open(X)
    return float(np.nanmean(map_rows(source, function, model._job(), (), FLOAT64)))


class LatentGaussian(Transformer):
    """A Gaussian whose covariance is of low rank plus a diagonal: PCA and factor analysis."""

    mean_: np.ndarray
    components_: np.ndarray
    _takes_moments = True

    def _structure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give ``scale, axes, variances``.

        Columns divided by the scale have these variances along the axes, and 1 across them.
        """
        raise NotImplementedError

    def _invertible_structure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._require_fitted()
        scale, axes, variances = self._structure()
        if not (scale.all() and variances.all()):
            raise np.linalg.LinAlgError(
                "The model's covariance is singular, so it has no density or precision. Use "
                "fewer components than the rank of the data."
            )
        return scale, axes, variances

    def get_precision(self) -> np.ndarray:
        """Give the inverse of the model's covariance, of shape (d, d)."""
        scale, axes, variances = self._invertible_structure()
        precision = (axes / variances) @ axes.T
        if len(variances) < len(scale):
            precision += np.eye(len(scale)) - axes @ axes.T
        return precision / scale / scale[:, None]

    def _log_density(self) -> LogDensity:
        scale, axes, variances = self._invertible_structure()
        log_determinant = 2 * np.log(scale).sum() + np.log(variances).sum()
        peak = -(len(scale) * LOG_TWO_PI + log_determinant) / 2
        return LogDensity(_LowRankSquares(self.mean_, scale, axes, variances), peak)

    def score_samples(self, X: Any) -> Any:
        """Give each row's log-likelihood under the model. It is lazy if ``X`` is."""
        return row_scores(self, X, self._log_density())

    def score(self, X: Any, y: Any = None) -> float:
        """Give the mean log-likelihood of the rows."""
        return mean_score(self, X, self._log_density())

    @property
    def _n_features_out(self) -> int:  # type: ignore[override]
        return len(self.components_)
