"""Squared distances and log-densities of fitted Gaussian models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT64
from hdmv.engine.blocks import map_rows
from hdmv.kernels.tiles import centred_tiles
from hdmv.multivariate.base import Tool, Transformer, restored

LOG_TWO_PI = float(np.log(2 * np.pi))


@dataclass(frozen=True, eq=False)
class SquaredNorm:
    """The block function ``offset + factor * |(block - centre) @ matrix|^2``."""

    centre: np.ndarray
    matrix: np.ndarray
    factor: float = 1.0
    offset: float = 0.0
    checks_values = True

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        for rows, centred in centred_tiles(block, self.centre, FLOAT64):
            out[rows] = self.offset + self.factor * self._squares(centred)

    def _squares(self, centred: np.ndarray) -> np.ndarray:
        scores = centred @ self.matrix
        return np.vecdot(scores, scores)


@dataclass(frozen=True, eq=False, kw_only=True)
class _LowRankNorm(SquaredNorm):
    """The same for ``variances`` along the columns of ``matrix`` and 1 elsewhere, once scaled."""

    scale: np.ndarray
    variances: np.ndarray

    def _squares(self, centred: np.ndarray) -> np.ndarray:
        centred /= self.scale
        scores = centred @ self.matrix
        squares = scores**2 @ (1 / self.variances)
        if len(self.variances) < len(self.scale):
            centred -= scores @ self.matrix.T
            squares += np.vecdot(centred, centred)
        return squares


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

    def _log_density(self) -> SquaredNorm:
        scale, axes, variances = self._invertible_structure()
        log_determinant = 2 * np.log(scale).sum() + np.log(variances).sum()
        offset = -(len(scale) * LOG_TWO_PI + log_determinant) / 2
        return _LowRankNorm(self.mean_, axes, -0.5, offset, scale=scale, variances=variances)

    def score_samples(self, X: Any) -> Any:
        """Give each row's log-likelihood under the model. It is lazy if ``X`` is."""
        return row_scores(self, X, self._log_density())

    def score(self, X: Any, y: Any = None) -> float:
        """Give the mean log-likelihood of the rows."""
        return mean_score(self, X, self._log_density())

    @property
    def _n_features_out(self) -> int:  # type: ignore[override]
        return len(self.components_)
