"""Undo the shrinking that trimming causes in a Gaussian distance's distribution."""

from __future__ import annotations

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtr, chdtri

_ROUNDS = 30


def untrimmed_weights(weights: np.ndarray, counts: np.ndarray, kept: float) -> np.ndarray:
    """Give the chi-square weights of a squared distance, from its terms' means on the kept rows.

    The kept rows are the share ``kept`` with ``Q = sum(w chi2(1)) <= c``. Among them a term's mean
    is ``w P(Q + w chi2(2) <= c) / kept``. Both probabilities come from the shifted chi-square with
    the same three moments, which is exact for equal weights. ``counts`` are multiplicities.
    """
    if kept >= 1:
        return weights
    size = weights.max()
    found = observed = weights / size
    for _ in range(_ROUNDS):
        sums = np.array([counts @ found**power for power in (1, 2, 3)])
        shift, scale, freedom = _shifted_chi_square(*sums)
        cut = shift + scale * chdtri(freedom, 1 - kept)
        powers = found ** np.arange(1, 4)[:, None]
        shift, scale, freedom = _shifted_chi_square(*(sums[:, None] + 2 * powers))
        found = observed * kept / chdtr(freedom, np.maximum(cut - shift, 1e-3 * cut) / scale)
    return found * size


def chi_square_through(low: float, high: float, shares: tuple[float, float]) -> tuple[float, float]:
    """Give the weight and degrees of freedom of the chi-square with these two quantiles."""

    def quantiles(log_freedom: float) -> np.ndarray:
        return chdtri(np.exp(log_freedom), 1 - np.array(shares))

    def ratio(log_freedom: float) -> float:
        return np.divide(*quantiles(log_freedom))

    limits = 0.0, 16.0
    wanted = np.clip(low / high, ratio(limits[0]), ratio(limits[1]))
    best = brentq(lambda log_freedom: ratio(log_freedom) - wanted, *limits)
    return high / quantiles(best)[1], float(np.exp(best))


def _shifted_chi_square(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> tuple:
    scale = third / second
    return first - second / scale, scale, second / scale**2
