"""The law of a squared quadratic distance for Gaussian data (O'Riordan's thesis, 3.4)."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hdmv.spectral.inversion import GammaSum

_LOWER, _UPPER, _DENSITY = range(3)
_NEGLIGIBLE_WEIGHT = 1e-200


class DistanceDistribution:
    """A weighted sum of independent chi-squares, used like a frozen `scipy.stats` law.

    It is the law of a **squared** distance: pass ``model.distance(Y) ** 2`` to `sf`, and take the
    root of what `isf` gives. Both tails keep their relative accuracy down to the smallest float,
    and `logsf` and `logcdf` go on from there. A Dask array gives a Dask array.

    Parameters
    ----------
    weights : array-like of shape (r,)
        The factor of each chi-square: for a distance, its gains times the eigenvalues. None may
        be negative, and zeros are left out.
    multiplicities : array-like of shape (r,), optional
        The degrees of freedom of each chi-square, which need not be whole. The default is 1.

    Attributes
    ----------
    weights, multiplicities : ndarray

    Examples
    --------
    >>> law = DistanceDistribution([1.0, 1.0])
    >>> round(float(law.isf(0.05)), 3)
    5.991
    """

    def __init__(self, weights: ArrayLike, multiplicities: ArrayLike | None = None) -> None:
        given = _non_negative("weights", weights)
        counts = np.ones(len(given)) if multiplicities is None else multiplicities
        counts = _non_negative("multiplicities", counts)
        if len(counts) != len(given):
            raise ValueError(f"There are {len(given)} weights but {len(counts)} multiplicities.")
        kept = (given > 0) & (counts > 0)
        if not kept.any():
            raise ValueError("weights must hold a positive value, with a positive multiplicity.")
        self.weights, self.multiplicities = given[kept], counts[kept]
        self._unit = 2 * self.weights.max()
        relative = np.maximum(self.weights / self.weights.max(), _NEGLIGIBLE_WEIGHT)
        rates, members = np.unique(1 / relative, return_inverse=True)
        self._law = GammaSum(np.bincount(members, self.multiplicities) / 2, rates)

    def __repr__(self) -> str:
        size = len(self.weights)
        return f"<DistanceDistribution: {size} weights, mean {self.mean():g}, std {self.std():g}>"

    def pdf(self, x: ArrayLike) -> Any:
        """Give the density at the squared distances ``x``."""
        return np.exp(self.logpdf(x))

    def cdf(self, x: ArrayLike) -> Any:
        """Give the probability of a squared distance of at most ``x``."""
        return np.exp(self.logcdf(x))

    def sf(self, x: ArrayLike) -> Any:
        """Give the probability of a squared distance above ``x``: its p-value."""
        return np.exp(self.logsf(x))

    def logpdf(self, x: ArrayLike) -> Any:
        """Give the logarithm of `pdf`."""
        return self._log(x, _DENSITY) - np.log(self._unit)

    def logcdf(self, x: ArrayLike) -> Any:
        """Give the logarithm of `cdf`."""
        return self._log(x, _LOWER)

    def logsf(self, x: ArrayLike) -> Any:
        """Give the logarithm of `sf`."""
        return self._log(x, _UPPER)

    def ppf(self, q: ArrayLike) -> Any:
        """Give the squared distance whose `cdf` is ``q``, or NaN if ``q`` is no probability."""
        return self._quantiles(q, upper=False)

    def isf(self, q: ArrayLike) -> Any:
        """Give the squared distance whose `sf` is ``q``, or NaN if ``q`` is no probability."""
        return self._quantiles(q, upper=True)

    def median(self) -> float:
        """Give the median."""
        return self.ppf(0.5)

    def interval(self, confidence: ArrayLike) -> tuple[Any, Any]:
        """Give the ends of the range with this probability and equal tails."""
        level = np.asarray(confidence, dtype=np.float64)
        if ((level < 0) | (level > 1)).any():
            raise ValueError(f"confidence must be between 0 and 1, not {confidence!r}.")
        return self.ppf((1 - level) / 2), self.isf((1 - level) / 2)

    def support(self) -> tuple[float, float]:
        """Give the ends of the range of possible values."""
        return 0.0, np.inf

    def mean(self) -> float:
        """Give the mean."""
        return self._unit * self._cumulant(1)

    def var(self) -> float:
        """Give the variance."""
        return self._unit**2 * self._cumulant(2)

    def std(self) -> float:
        """Give the standard deviation."""
        return self._unit * math.sqrt(self._cumulant(2))

    def stats(self, moments: str = "mv") -> Any:
        """Give any of the mean (m), variance (v), skewness (s) and excess kurtosis (k)."""
        if not moments or set(moments) - set("mvsk"):
            raise ValueError(f"moments must be letters of 'mvsk', not {moments!r}.")
        second, third, fourth = map(self._cumulant, (2, 3, 4))
        values = self.mean(), self.var(), third / second**1.5, fourth / second**2
        chosen = tuple(v for letter, v in zip("mvsk", values, strict=True) if letter in moments)
        return chosen if len(chosen) > 1 else chosen[0]

    def moment(self, order: int) -> float:
        """Give the mean of the squared distance raised to a whole ``order``."""
        if not isinstance(order, Integral) or order < 0:
            raise ValueError(f"order must be a whole number of at least 0, not {order!r}.")
        raw = [1.0]
        for n in range(order):
            raw.append(
                sum(math.comb(n, j) * self._cumulant(j + 1) * raw[n - j] for j in range(n + 1))
            )
        return raw[-1] * self._unit**order

    def efficiency(self) -> float:
        """Give the variance over that of the Mahalanobis distance, scaled to the same mean.

        It is 1 at best, and larger for a noisier distance (thesis 4.22 and 4.23).
        """
        return self._law.shapes.sum() * self._cumulant(2) / self._cumulant(1) ** 2

    def rvs(self, size: int | tuple[int, ...] | None = None, random_state: Any = None) -> Any:
        """Draw squared distances, as an array of shape ``size``."""
        rng = np.random.default_rng(random_state)
        terms = zip(self._law.shapes, self._unit / self._law.rates, strict=True)
        return sum(rng.gamma(shape, scale, size) for shape, scale in terms)

    def _cumulant(self, order: int) -> float:
        return math.factorial(order - 1) * self._law.shapes @ self._law.rates**-order

    def _log(self, x: Any, kind: int) -> Any:
        if hasattr(x, "dask") and hasattr(x, "numblocks"):
            return x.map_blocks(self._log, kind, meta=np.empty((0,) * x.ndim))
        x = np.asarray(x, dtype=np.float64)
        found = np.where(np.isnan(x), np.nan, -np.inf)
        if kind == _DENSITY:
            found[x == 0] = self._log_density_at_zero()
        else:
            found[x <= 0 if kind == _UPPER else x == np.inf] = 0
        inside = (x > 0) & (x < np.inf)
        found[inside] = self._law.logs(np.log(x[inside]) - np.log(self._unit))[kind]
        return found[()]

    def _log_density_at_zero(self) -> float:
        shapes = self._law.shapes
        if shapes.sum() == 1:
            return shapes @ np.log(self._law.rates)
        return np.inf if shapes.sum() < 1 else -np.inf

    def _quantiles(self, q: ArrayLike, upper: bool) -> Any:
        q = np.asarray(q, dtype=np.float64)
        found = np.full(q.shape, np.nan)
        # Each point is solved for in its smaller tail.
        for tail, is_upper in ((q, upper), (1 - q, not upper)):
            found[tail == 0] = np.inf if is_upper else 0
            chosen = (tail > 0) & (tail <= 0.5)
            logs = self._law.log_quantiles(np.log(tail[chosen]), is_upper)
            found[chosen] = np.exp(logs + np.log(self._unit))
        return found[()]


def _non_negative(name: str, values: ArrayLike) -> np.ndarray:
    array = np.atleast_1d(np.asarray(values, dtype=np.float64))
    if array.ndim != 1 or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be a flat list of finite numbers, none of them negative.")
    return array
