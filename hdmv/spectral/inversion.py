"""Tails and density of a sum of gamma variables, by inverting its Laplace transform.

The path of integration crosses the real axis at the saddle point, where the integrand has the size
of the answer, so nothing cancels however far out the tail is. It then bends right along a
hyperbola, on which the integrand dies fast and the trapezoid rule converges geometrically.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import expit

# The integrand is bounded on rays between 45 and 90 degrees, and the path runs midway.
_BEND = np.tan(np.pi / 8)
_STEP, _NODES_AT_ONCE, _MOST_NODES = 0.08, 16, 400
_BISECTIONS = 40
_CELLS_AT_ONCE = 2**17
# Beyond this logarithm the saddle point overflows, and the leading term of a tail is exact.
_LOG_LIMIT = 640.0
_PANEL = chebyshev.chebpts1(24)


@dataclass(frozen=True, eq=False)
class GammaSum:
    """The law of a sum of independent gamma variables, the smallest of whose rates is 1."""

    shapes: np.ndarray
    rates: np.ndarray

    def logs(self, log_x: np.ndarray) -> np.ndarray:
        """Give the logarithms of the lower tail, the upper tail and the density, as three rows."""
        inside = np.clip(log_x, -_LOG_LIMIT, _LOG_LIMIT)
        is_upper = inside > np.log(np.sum(self.shapes / self.rates))
        found = np.empty((2, len(log_x)))
        for upper in (False, True):
            side = is_upper == upper
            found[:, side] = _interpolated(partial(self._side, upper=upper), inside[side])
        below = np.minimum(log_x - inside, 0)
        found += np.outer(self.shapes.sum() - np.array([0, 1]), below)
        with np.errstate(over="ignore"):
            near, density = found * np.exp(np.maximum(log_x - inside, 0))
        far = np.log1p(-np.exp(near))
        return np.stack([np.where(is_upper, far, near), np.where(is_upper, near, far), density])

    def log_quantiles(self, log_tail: np.ndarray, upper: bool) -> np.ndarray:
        """Give the logarithms of the points with these tails, by Newton's method in a bracket."""
        low, high = np.full(len(log_tail), -2 * _LOG_LIMIT), np.full(len(log_tail), 50.0)
        mean = np.sum(self.shapes / self.rates)
        log_x = np.log(mean - log_tail * upper)
        sign, active = (-1 if upper else 1), np.arange(len(log_tail))
        for _ in range(100):
            if not len(active):
                break
            at = log_x[active]
            logs = self.logs(at)
            excess = sign * (logs[int(upper)] - log_tail[active])
            low[active] = np.where(excess < 0, at, low[active])
            high[active] = np.where(excess > 0, at, high[active])
            with np.errstate(over="ignore", invalid="ignore"):
                step = excess * np.exp(logs[int(upper)] - logs[2] - at)
            is_safe = (low[active] <= at - step) & (at - step <= high[active])
            log_x[active] = np.where(is_safe, at - step, (low[active] + high[active]) / 2)
            active = active[np.abs(log_x[active] - at) > 1e-10]
        return log_x

    def _side(self, log_x: np.ndarray, upper: bool) -> np.ndarray:
        """Give the logarithms of one tail and of the density, for a few points at a time."""
        size = max(1, _CELLS_AT_ONCE // (_NODES_AT_ONCE * len(self.rates)))
        x = np.exp(log_x)
        saddles, gaps = self._saddles(x, upper)
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        return np.hstack([self._integrate(x[part], saddles[part], gaps[part]) for part in parts])

    def _saddles(self, x: np.ndarray, upper: bool) -> tuple[np.ndarray, np.ndarray]:
        """Give each saddle point, and 1 minus it without the rounding of that subtraction."""
        position, step = np.zeros(len(x)), _LOG_LIMIT + 50
        for _ in range(_BISECTIONS):
            saddles = expit(position) if upper else -np.exp(-position)
            gaps = expit(-position) if upper else 1 - saddles
            slopes = (1 / (self.rates - 1 + gaps[:, None])) @ self.shapes - 1 / saddles
            step /= 2
            position += np.where(slopes < x, step, -step)
        return saddles, gaps

    def _integrate(self, x: np.ndarray, saddles: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        to_poles = self.rates - 1 + gaps[:, None]
        reach = np.minimum(gaps, np.abs(saddles))
        curvature = (reach[:, None] / to_poles) ** 2 @ self.shapes + (reach / saddles) ** 2
        width = reach / np.sqrt(np.maximum(curvature, 1))
        nearness = (width[:, None] / to_poles)[:, None, :]
        sums = np.zeros((2, len(x)))
        for first in range(0, _MOST_NODES, _NODES_AT_ONCE):
            t = _STEP * (np.arange(first, first + _NODES_AT_ONCE) + 0.5)
            path = _BEND * (np.cosh(t) - 1) + 1j * np.sinh(t)
            across, up = 1 - nearness * path.real[:, None], nearness * path.imag[:, None]
            exponent = (
                1j * (np.arctan2(up, across) @ self.shapes)
                - np.log(across**2 + up**2) @ self.shapes / 2
                - np.outer(x * width, path)
            )
            terms = np.exp(exponent) * (_BEND * np.sinh(t) + 1j * np.cosh(t))
            sums[0] += (terms / (1 + np.outer(width / saddles, path))).imag.sum(axis=1)
            sums[1] += terms.imag.sum(axis=1)
            if np.abs(terms[:, -1]).max() < 1e-15:
                break
        sums[0] *= width / np.abs(saddles)
        peak = -np.log(to_poles / self.rates) @ self.shapes - saddles * x
        return np.log(sums * _STEP / np.pi) + peak + np.outer([0, 1], np.log(width))


def _interpolated(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
    """Evaluate a smooth, costly function of two rows; at many points, by Chebyshev panels."""
    if len(points) <= 2 * len(_PANEL):
        return function(points) if len(points) else np.empty((2, 0))
    middle, radius = (points.max() + points.min()) / 2, np.ptp(points) / 2 + 1e-12
    values = function(middle + radius * _PANEL)
    series = chebyshev.chebfit(_PANEL, values.T, len(_PANEL) - 1)
    # The rounding of the values is no sign of a poor fit, so a tiny panel is always accepted.
    if radius < 1e-6 or np.abs(series[-3:]).max() < 1e-11 * max(1, np.abs(values).min() / 10):
        return chebyshev.chebval((points - middle) / radius, series)
    found = np.empty((2, len(points)))
    for half in (points <= middle, points > middle):
        found[:, half] = _interpolated(function, points[half])
    return found
