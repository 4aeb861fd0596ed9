"""The simplicial distances of O'Riordan's thesis, chapter 3."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hdmv.dtypes import output_dtype
from hdmv.engine.spectrum import Request, Spectrum
from hdmv.estimators.base import (
    NoMomentsError,
    SpectralEstimator,
    check_choice,
    check_count,
    check_range,
)
from hdmv.estimators.distances import QuadraticDistance
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments
from hdmv.spectral.distances import simplicial_gains
from hdmv.spectral.gains import Gains

if TYPE_CHECKING:
    from hdmv.engine.volumes import SimplexVolumes
    from hdmv.spectral.distribution import DistanceDistribution

_METHODS = ("auto", "polynomial", "volumes")


class SimplicialDistance(QuadraticDistance):
    """A distance from the mean volume of the simplices that join a point to ``k`` training rows.

    The training rows' mean of ``distance ** delta`` is 1. For ``delta=2`` the distance is a
    quadratic form, found exactly from the covariance. For any other ``delta`` it is found from
    volumes: the model then holds the rows that are vertices, and has no `pairwise`, `transform`,
    `distribution` or `partial_fit`.

    Parameters
    ----------
    k : int, default 3
        The dimension of the simplices, at most the rank of the data. For ``delta=2``, 1 is
        Euclidean and the rank is Mahalanobis, each up to a factor.
    delta : float, default 2.0
        The power of the volumes, above 0. A smaller one gives outliers less pull.
    n_simplices : int, default 10_000
        By volumes, all subsets of ``k`` rows are used if there are at most this many, else a
        sample of this many. See `sampling_error`.
    method : {"auto", "polynomial", "volumes"}, default "auto"
        The default is the polynomial for ``delta=2``, else volumes.
    random_state : int, optional
        The seed of the sample. The default is fixed, so that a fit can be repeated.
    standardize, ddof, covariance, route, memory, nan_policy
        As in `MahalanobisDistance`. Volumes take no ``ddof``, ``covariance`` or ``route``.

    Attributes
    ----------
    centre_ : ndarray of shape (d,)
        The point at distance 0: the mean, or by volumes the point with the smallest simplices.
    """

    volumes_: SimplexVolumes

    def __init__(
        self,
        k: int = 3,
        delta: float = 2.0,
        n_simplices: int = 10_000,
        *,
        method: str = "auto",
        standardize: bool = False,
        ddof: int = 0,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.k, self.delta, self.n_simplices, self.method = k, delta, n_simplices, method
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    @property
    def is_quadratic(self) -> bool:
        """Whether the distance is a quadratic form in the covariance, as opposed to volumes."""
        if self.__sklearn_is_fitted__():
            return "volumes_" not in vars(self)
        return not self._wants_volumes()

    def _wants_volumes(self) -> bool:
        return self.method == "volumes" or self.delta != 2

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("k", self.k)
        check_range("delta", self.delta, 0, np.inf, ends=False)
        check_count("n_simplices", self.n_simplices, least=2)
        check_choice("method", self.method, _METHODS)
        if self.method == "polynomial" and self.delta != 2:
            raise ValueError(f"method='polynomial' needs delta = 2, not {self.delta!r}.")
        if self._wants_volumes():
            for name, default in (("ddof", 0), ("covariance", None), ("route", "auto")):
                if getattr(self, name) != default:
                    raise self._undefined(name)

    def _undefined(self, name: str) -> NoMomentsError:
        return NoMomentsError(
            f"{name} is not defined for a simplicial distance by volumes (delta = {self.delta:g}), "
            "which is no quadratic form. It needs delta = 2, by the polynomial."
        )

    def _require_quadratic(self, name: str) -> None:
        if not self.is_quadratic:
            raise self._undefined(name)

    def _request(self) -> Request:
        return replace(super()._request(), polynomial_terms=self.k)

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        return simplicial_gains(eigenvalues, self.k, spectrum.get("multiplicities"))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to data. See `MahalanobisDistance.fit`; by volumes, ``X`` must be rows."""
        if not self._wants_volumes():
            return super().fit(X)
        from hdmv.engine.volumes import SimplexVolumes

        self._check_parameters()
        if isinstance(X, Moments | Spectrum | SpectralEstimator):
            raise self._undefined("A fit from moments or another model, in place of rows,")
        with self._fitting():
            source, job = self._open_training(X), self._job()
            k, most = int(self.k), int(self.n_simplices)
            self.volumes_ = SimplexVolumes(source, job, k, self.delta, most, self._request())
            self.n_omitted_ = source.shape[0] - self.volumes_.n
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows to the fit, for ``delta=2``. See `MahalanobisDistance.partial_fit`."""
        if self._wants_volumes():
            raise self._undefined("partial_fit")
        return super().partial_fit(X)

    def _by_volumes(self, fill: Any, source: Source, dtype: Any) -> Any:
        return self.volumes_.volumes.map(fill, source, self._job(), (), dtype)

    def _squares(self, source: Source) -> Any:
        if self.is_quadratic:
            return super()._squares(source)
        return self._by_volumes(self.volumes_.scale.squares, source, np.float64)

    def _distances(self, source: Source) -> Any:
        if self.is_quadratic:
            return super()._distances(source)
        return self._by_volumes(self.volumes_.scale.distances, source, output_dtype(source.dtype))

    def sampling_error(self, X: Any) -> Any:
        """Estimate how much each row's `distance` would vary from one seed to another.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array, of shape (n,)
            Standard errors, in the units of the distance. They are 0 where no simplices are
            sampled, and halve with four times as many.
        """
        source = self._open(X)
        if self.is_quadratic:
            return source.restore(self._distances(source) * 0)
        dtype = output_dtype(source.dtype)
        return source.restore(self._by_volumes(self.volumes_.scale.errors, source, dtype))

    def pairwise(self, A: Any, B: Any = None) -> Any:
        """Measure between rows, for ``delta=2``. See `MahalanobisDistance.pairwise`."""
        self._require_quadratic("pairwise")
        return super().pairwise(A, B)

    def transform(self, X: Any) -> Any:
        """Embed rows, for ``delta=2``. See `MahalanobisDistance.transform`."""
        self._require_quadratic("transform")
        return super().transform(X)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and embed it, for ``delta=2``."""
        if self._wants_volumes():
            raise self._undefined("fit_transform")
        return super().fit_transform(X)

    def distribution(self) -> DistanceDistribution:
        """Give the law of the *squared* distance for Gaussian rows, for ``delta=2``."""
        self._require_quadratic("distribution")
        return super().distribution()

    def efficiency(self) -> float:
        """Compare the variance with Mahalanobis's, for ``delta=2``."""
        self._require_quadratic("efficiency")
        return super().efficiency()

    def report(self) -> dict[str, Any]:
        """Say what the fit found.

        Returns
        -------
        dict
            JSON values. By volumes, ``sampling_error`` is the median relative error of the
            training rows' distances.
        """
        self._require_fitted()
        if self.is_quadratic:
            return super().report()
        return {
            "n_rows": self.n_samples_seen_,
            "n_columns": self.n_features_in_,
            "n_omitted": self.n_omitted_,
            "route": self.route_,
            "precision": "float64",
            "rank": None,
            "n_simplices": len(self.volumes_.corners),
            "n_vertices": len(self.volumes_.vertices),
            "sampled": self.volumes_.scale.unsampled > 0,
            "sampling_error": self.volumes_.typical_error,
            "sees_outside": True,
        }

    @cached_property
    def moments_(self) -> Moments:
        """The training data's moments, for ``delta=2``."""
        self._require_fitted()
        self._require_quadratic("The covariance, with its mean, rank and eigenvalues,")
        return super().moments_

    @property
    def centre_(self) -> np.ndarray:
        """The point at distance 0."""
        self._require_fitted()
        return self.mean_ if self.is_quadratic else self.volumes_.centre

    @property
    def route_(self) -> str:
        """The route that the fit took, or "volumes"."""
        return "volumes" if "volumes_" in vars(self) else super().route_

    @property
    def n_samples_seen_(self) -> int:
        """The number of complete training rows."""
        return self.volumes_.n if "volumes_" in vars(self) else super().n_samples_seen_
