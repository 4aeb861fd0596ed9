"""A few leading eigenpairs, at less than the cost of them all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import ArpackError, eigsh

from hdmv.dtypes import FLOAT32, FLOAT64, relative_rounding
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Job
from hdmv.io.source import ALL, Source
from hdmv.kernels.blas import blas_threads_for, one_blas_thread
from hdmv.kernels.moments import Moments
from hdmv.spectral.decompose import DIRECT_CONDITION, noise_floor

_LEAST_LANCZOS_ORDER, _ORDER_PER_LANCZOS_PAIR, _MOST_RESTARTS = 300, 50, 40
_TILE_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class Leading:
    """The largest eigenvalues of a covariance, their axes, and the facts of its columns."""

    n: int
    mean: np.ndarray
    variances: np.ndarray
    eigenvalues: np.ndarray
    vectors: np.ndarray

    def is_resolved(self, spacing: float) -> bool:
        """Say whether these eigenvalues, and the sum of the rest, are far above all rounding."""
        total, spacing = self.variances.sum(), max(spacing, relative_rounding(FLOAT32))
        floor = noise_floor(spacing**2 * (self.mean**2 + self.variances) / 12, self.n)
        least = min(self.eigenvalues[-1], total - self.eigenvalues.sum())
        return bool(least > max(total / DIRECT_CONDITION, floor.sum()))


def leading_of_moments(moments: Moments, count: int) -> Leading | None:
    """Give the first principal axes, unless they need the care of a whole spectrum."""
    covariance = moments.covariance()
    if not np.isfinite(covariance.trace()):
        return None
    pairs = top_eigenpairs(covariance, count)
    found = Leading(moments.n, moments.mean, covariance.diagonal(), *pairs)
    return found if found.is_resolved(moments.spacing) else None


def leading_of_rows(source: Source, count: int) -> Leading | None:
    """Do the same for dense, wide rows in memory. Missing values give None too."""
    n_rows, width = source.shape
    mean, squares, products = np.empty(width), np.empty(width), np.zeros((n_rows, n_rows))

    def centred() -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, width, _TILE_COLUMNS):
            columns = slice(start, start + _TILE_COLUMNS)
            tile = source.read(ALL, columns).astype(FLOAT64)
            mean[columns] = tile.mean(axis=0)
            yield columns, np.subtract(tile, mean[columns], out=tile)

    with np.errstate(invalid="ignore", over="ignore"):
        for columns, tile in centred():
            squares[columns] = np.einsum("ij,ij->j", tile, tile)
            products += tile @ tile.T
        if not np.isfinite(squares.sum()):
            return None
    values, left = top_eigenpairs(products, count)
    axes = np.empty((width, count))
    found = Leading(n_rows, mean, squares / (n_rows - 1), values / (n_rows - 1), axes)
    if not found.is_resolved(relative_rounding(source.dtype)):
        return None
    for columns, tile in centred():
        axes[columns] = (left.T @ tile).T / np.sqrt(values)
    return found


def top_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Give a symmetric matrix's largest eigenvalues, in falling order, and their vectors."""
    order = len(matrix)
    if order >= max(_LEAST_LANCZOS_ORDER, _ORDER_PER_LANCZOS_PAIR * count):
        start = np.random.default_rng(0).standard_normal(order)
        with suppress(ArpackError, linalg.LinAlgError):
            with one_blas_thread():  # NumPy's and SciPy's threads would spin in each other's way.
                values, vectors = eigsh(matrix, count, which="LA", v0=start, maxiter=_MOST_RESTARTS)
            # Lanczos can miss a repeated eigenvalue. This factor exists only if none was missed.
            gaps = (vectors * values) @ vectors.T - matrix
            gaps.flat[:: order + 1] += values[0] * (1 + 1e-9)
            np.linalg.cholesky(gaps)
            return values[::-1], vectors[:, ::-1]
    with blas_threads_for(order):
        values, vectors = linalg.eigh(matrix, subset_by_index=(order - count, order - 1))
    if len(values) < count:  # LAPACK's bisection can come back short from a cluster of ties.
        values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def leading_axes(spectrum: Any, count: int, job: Job) -> np.ndarray:
    """Give an exact spectrum's first eigenvectors, as columns."""
    if isinstance(spectrum, CovarianceSpectrum):
        return spectrum.parts.axes[:, :count]
    return spectrum.leading_axes(count, job) if count else np.empty((len(spectrum.mean), 0))


def leading_whitener(spectrum: Any, count: int, job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Give the maps to an exact spectrum's first white scores and back, both d x ``count``."""
    if isinstance(spectrum, CovarianceSpectrum):
        return spectrum.parts.whitener[:, :count], spectrum.parts.loadings[:count].T
    axes, spreads = leading_axes(spectrum, count, job), np.sqrt(spectrum.eigenvalues[:count])
    return axes / spreads, axes * spreads
