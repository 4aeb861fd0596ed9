"""The ``covariance`` route's spectrum: from moments to the matrix of any rule."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.engine.linear import MatrixOperator, QuadraticOperator
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.moments import Moments
from hdmv.kernels.quadratic import QuadraticForm
from hdmv.spectral.decompose import decompose, noise_floor, varying_columns
from hdmv.spectral.gains import Gains

_EPSILON = float(np.finfo(np.float64).eps)
# The error that a computed projection leaves, in roundings of the columns' spreads.
_PROJECTION_ULPS = 30


class CovarianceSpectrum(Spectrum):
    """A spectrum that keeps its moments and all its eigenvectors."""

    route = "covariance"
    rank: int

    def __init__(self, moments: Moments, request: Request, precision: str = "float64") -> None:
        require_rows(moments.n, request.ddof)
        self.moments, self.precision = moments, precision
        self.n, self.mean, self.ddof = moments.n, moments.mean, request.ddof
        covariance, rounding = moments.covariance(self.ddof), moments.rounding_variance()
        varying = varying_columns(covariance.diagonal(), rounding)
        floor = noise_floor(rounding, self.n)
        self.spreads = np.sqrt(covariance.diagonal()) * varying
        self.scale = None
        if request.standardize:
            self.scale = np.where(varying, self.spreads, 1.0)
            covariance, floor = covariance / self.scale / self.scale[:, None], floor / self.scale**2
        self.parts = decompose(covariance, floor, varying, self.n)
        self.eigenvalues = self.parts.eigenvalues
        self.rank = len(self.eigenvalues)

    def reused(self, request: Request) -> Spectrum:
        if (request.standardize, request.ddof) == (self.scale is not None, self.ddof):
            return self
        return CovarianceSpectrum(self.moments, request, self.precision)

    def facts(self) -> dict[str, Any]:
        n_varying = int(self.parts.varying.sum())
        return {"n_constant": len(self.mean) - n_varying, "n_dropped": n_varying - self.rank}

    def outside_variance(self) -> float:
        if self.rank == self.parts.varying.sum():
            return 0.0
        projector = self._from_raw(self._outside_projector())
        measured = np.sum(projector * (self.moments.covariance(self.ddof) @ projector))
        resolution = _EPSILON * np.sum((self.spreads @ np.abs(projector)) ** 2)
        # The covariance cannot show what is under its own rounding, so that part is predicted.
        stored = self.moments.rounding_variance() * self.parts.varying
        computed = (_PROJECTION_ULPS * _EPSILON * self.spreads) ** 2
        predicted = (stored + computed) @ np.sum(projector**2, axis=1)
        return float(max(measured if measured > resolution else 0.0, predicted))

    def whitener(self) -> np.ndarray:
        """Give the d x r matrix from centred rows, in their own units, to white scores."""
        return self._from_raw(self.parts.whitener)

    def matrix(self, gains: Gains, basis: str = "zca") -> np.ndarray:
        """Give the matrix that centred rows, in their own units, are multiplied by."""
        output_spreads = gains.values * np.sqrt(self.eigenvalues)
        matrix = self.parts.whitener * output_spreads
        if basis != "pca":
            matrix = matrix @ self._output_axes(basis).T
        if basis == "cholesky":
            matrix = np.tril(matrix)
        if gains.outside and self.rank < len(self.mean):
            matrix += gains.outside * self._outside_projector()
        return self._from_raw(matrix)

    def operator(self, gains: Gains, basis: str = "zca") -> MatrixOperator:
        affine = AffineMap(self.mean, self.matrix(gains, basis))
        output_spread = (gains.values * np.sqrt(self.eigenvalues)).max()
        return MatrixOperator.of(affine, self.spreads, output_spread)

    def quadratic_form(self, gains: Gains) -> QuadraticOperator:
        roots = gains.roots()
        sees_outside = gains.outside and self.rank < len(self.mean)
        form = QuadraticForm.of(
            self.mean,
            self.matrix(roots, "zca") if sees_outside else self.matrix(Gains(roots.values), "pca"),
        )
        output_spread = (roots.values * np.sqrt(self.eigenvalues)).max()
        return QuadraticOperator.of(form, self.spreads, output_spread)

    def inverse(self, gains: Gains, basis: str = "zca") -> MatrixOperator:
        output_spreads = (gains.values * np.sqrt(self.eigenvalues))[:, None]
        loadings = self.parts.loadings
        matrix = np.divide(
            loadings, output_spreads, out=np.zeros(loadings.shape), where=output_spreads != 0
        )
        if basis != "pca":
            matrix = self._output_axes(basis) @ matrix
        if gains.outside and self.rank < len(self.mean):
            matrix += self._outside_projector() / gains.outside
        if self.scale is not None:
            matrix *= self.scale
        return MatrixOperator(AffineMap(np.zeros(len(matrix)), matrix, self.mean))

    def _from_raw(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.scale is None else matrix / self.scale[:, None]

    def _output_axes(self, basis: str) -> np.ndarray:
        """Give the d x r orthonormal directions along which the scores come out."""
        if basis == "zca":
            return self.parts.axes
        # With whitener' = Q R, the map whitener Q = R' is lower triangular.
        columns = np.flatnonzero(self.parts.varying)
        rotation, triangle = np.linalg.qr(self.parts.whitener[columns].T)
        axes = np.zeros_like(self.parts.axes)
        axes[columns[: self.rank]] = (rotation * np.where(triangle.diagonal() < 0, -1, 1)).T
        return axes

    def _outside_projector(self) -> np.ndarray:
        """Give the map to what is left of a row once its part in the span is taken away."""
        if self.rank == self.parts.varying.sum():
            return np.diag(~self.parts.varying).astype(float)
        return np.eye(len(self.mean)) - self.parts.whitener @ self.parts.loadings
