"""Distance rules, from positive eigenvalues in falling order to gains.

A row's squared distance is the sum, over the eigen-directions, of the gain times its squared
coordinate. The rules are those of chapters 3 and 4 of O'Riordan's thesis.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hdmv.spectral.gains import Gains, Recurrence
from hdmv.spectral.polynomial import fit_polynomial
from hdmv.spectral.whitening import is_finite, is_whole

# The repair of sign keeps a gain, over its target, above this share of those before it.
_FLOOR = 0.1
# The most that rounding outside the span may add to the training rows' mean squared distance.
_NOISE_SHARE = 0.01
# Keeps the square of an eigenvalue's share of the largest within float64.
_SMALLEST_SHARE = 1e-140


def mahalanobis_gains(eigenvalues: np.ndarray) -> Gains:
    """Return the gains of the pseudoinverse, which are 0 outside the span."""
    return Gains(1 / np.asarray(eigenvalues, dtype=np.float64))


def minimal_variance_gains(
    eigenvalues: np.ndarray,
    k: int,
    alpha: float = 1.0,
    *,
    correct_bias: bool = False,
    constraint: int = 0,
    gamma: float = 100.0,
    multiplicities: np.ndarray | None = None,
) -> Gains:
    """Return the gains of the minimal-variance distance.

    Parameters
    ----------
    eigenvalues : ndarray of shape (rank,)
        Positive, in falling order.
    k, alpha, correct_bias, constraint, gamma
        As in `hdmv.MinimalVarianceDistance`.
    multiplicities : ndarray of shape (rank,), optional
        How often each eigenvalue counts.

    Returns
    -------
    Gains
        All positive: the polynomial is raised where it dips. The recurrence is the polynomial
        before that repair. There is none after a bias correction.
    """
    check_minimal_variance_distance(k, alpha, constraint, gamma)
    eigenvalues = np.asarray(eigenvalues, dtype=np.float64)
    largest = float(eigenvalues.max())
    shares = np.maximum(eigenvalues / largest, _SMALLEST_SHARE)
    counts = np.ones_like(shares) if multiplicities is None else np.asarray(multiplicities)
    target, weights = shares ** (alpha - 2), shares**2
    if constraint == 2:
        damping = shares**2 + 1 / gamma / largest / largest
        target, weights = shares / damping, weights * (damping / damping.max())
    fit = fit_polynomial(shares * largest, target, weights, k, multiplicities=counts)
    if constraint == 0:
        factor = float(counts @ shares ** (alpha - 1) / (counts @ (fit.values * shares**alpha)))
    else:
        factor = gamma / (1 + gamma) if constraint == 1 else 1.0

    values = _without_dips(shares, fit.values * factor, target)
    weakest = shares.argmin()
    if constraint == 2:
        outside = max(fit.at_zero, _FLOOR * values[weakest])
    else:
        # The exact value at 0 is within these bounds. At a high degree, nearly tied eigenvalues
        # can make the computed one anything.
        most = factor * target[weakest] * len(fit.recurrence.norms) ** max(2 - alpha, 1)
        outside = max(min(fit.at_zero * factor, most), values[weakest])
    recurrence = fit.recurrence.times(factor / largest)
    gains = Gains(values / largest, float(outside / largest), recurrence)
    return _bias_corrected(gains, alpha) if correct_bias and alpha != 1 else gains


def _bias_corrected(gains: Gains, alpha: float) -> Gains:
    with np.errstate(over="ignore"):
        powers = np.append(gains.values, gains.outside) ** (1 / (2 - alpha))
    if not 0 < powers.min() <= powers.max() < np.inf:
        raise ValueError(
            f"The bias correction for alpha = {alpha} leaves the range of float64 in these units. "
            "Standardise the data, or bring alpha closer to 1."
        )
    return Gains(powers[:-1], float(powers[-1]))


def check_minimal_variance_distance(k: int, alpha: float, constraint: int, gamma: float) -> None:
    """Raise a ValueError for parameters that `minimal_variance_gains` cannot use."""
    _check_k(k)
    if not is_finite(alpha) or not 0 < alpha < 2:
        raise ValueError(f"alpha must be a number above 0 and below 2, not {alpha!r}.")
    if not is_whole(constraint) or constraint not in (0, 1, 2):
        raise ValueError(f"constraint must be 0, 1 or 2, not {constraint!r}.")
    if constraint and alpha != 1:
        raise ValueError(
            f"alpha belongs to constraint 0: leave it at 1 for constraint {constraint}."
        )
    if not is_finite(gamma) or gamma <= 0:
        raise ValueError(f"gamma must be a finite number above 0, not {gamma!r}.")


def _check_k(k: int) -> None:
    if not is_whole(k) or k < 1:
        raise ValueError(f"k must be a whole number of at least 1, not {k!r}.")


def _without_dips(nodes: np.ndarray, values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Raise gains that fall towards 0 or below it, where a far point would score as near."""
    rising = np.argsort(nodes)
    reached = np.empty_like(values)
    reached[rising] = np.maximum.accumulate(np.abs(values / target)[rising])
    return np.maximum(values, _FLOOR * np.minimum(reached, 1.0) * target)


def simplicial_gains(
    eigenvalues: np.ndarray, k: int, multiplicities: np.ndarray | None = None
) -> Gains:
    """Return the gains of the simplicial distance with delta = 2 (thesis 3.2.2).

    With ``e`` the elementary symmetric functions, the gain on an eigenvalue is ``e[k - 1]`` of
    the others over ``k e[k]`` of all. Only positive terms are added, so any ``k`` is accurate.

    Parameters
    ----------
    eigenvalues : ndarray of shape (rank,)
        Positive, in falling order.
    k : int
        The dimension of the simplices, at most the rank.
    multiplicities : ndarray of shape (rank,), optional
        How often each eigenvalue counts. Whole numbers are exact. Other weights are first
        gathered into whole eigenvalues with the same trace.

    Returns
    -------
    Gains
        The training rows' mean squared distance is 1. With multiplicities there is a recurrence.
    """
    _check_k(k)
    eigenvalues = np.asarray(eigenvalues, dtype=np.float64)
    if multiplicities is None:
        return _symmetric_ratios(eigenvalues, k)
    whole = _whole_eigenvalues(eigenvalues, np.asarray(multiplicities))
    gains = _symmetric_ratios(whole, k)
    # The reciprocal of a gain is close to a straight line in its eigenvalue.
    known, reciprocals = np.append(whole, 0.0)[::-1], 1 / np.append(gains.values, gains.outside)
    values = 1 / np.interp(eigenvalues, known, reciprocals[::-1])
    return Gains(values, gains.outside, _polynomial_through(whole, gains, k))


def _symmetric_ratios(eigenvalues: np.ndarray, k: int) -> Gains:
    if k > len(eigenvalues):
        raise ValueError(
            f"k = {k} is more than the rank of the data, {len(eigenvalues)}, so every simplex is "
            f"flat. Use a k of at most {len(eigenvalues)}."
        )
    # In this unit the logarithms stay smallest, and so keep the most digits.
    unit = float(np.sort(eigenvalues)[-k])
    logs = np.log(eigenvalues) - math.log(unit)
    after = [level[-2::-1] for level in _log_symmetric(logs[::-1], k - 1)]
    others = np.full(len(logs), -np.inf)
    for before in _log_symmetric(logs, k - 1):
        np.logaddexp(others, before[:-1] + after.pop(), out=others)
    # Each product of k eigenvalues is counted k times here.
    total = np.logaddexp.reduce(others + logs)
    return Gains(np.exp(others - total) / unit, math.exp(before[-1] - total) / unit)


def _log_symmetric(logs: np.ndarray, highest: int) -> Iterator[np.ndarray]:
    """Yield, for orders 0 to `highest`, the log of ``e`` of the first 0, 1, 2, ... values."""
    level = np.zeros(len(logs) + 1)
    yield level
    for _ in range(highest):
        level = np.append(-np.inf, np.logaddexp.accumulate(logs + level[:-1]))
        yield level


def _whole_eigenvalues(nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Cut the weighted nodes, from the largest down, into units of weight 1, and average each."""
    rising = np.argsort(nodes)
    nodes, weights = nodes[rising][::-1], weights[rising][::-1]
    ends = np.cumsum(weights)
    count = max(1, round(float(ends[-1])))
    cuts = np.union1d(np.append(0.0, ends), np.arange(min(count, math.ceil(ends[-1]))))
    starts = cuts[:-1]
    traces = np.diff(cuts) * nodes[np.searchsorted(ends, starts, side="right")]
    return np.bincount(np.minimum(starts.astype(int), count - 1), traces)


def squared_gains(whitening: Gains, nodes: np.ndarray | None = None) -> Gains:
    """Return the gains of the Euclidean distance after a whitening (thesis 5.7).

    Given the quadrature `nodes`, a polynomial whitening also yields its square's recurrence.
    """
    gains = Gains(whitening.values**2, whitening.outside**2)
    if nodes is None or whitening.recurrence is None:
        return gains
    degree = len(whitening.recurrence.diagonal) + whitening.recurrence.lowest_power
    return replace(gains, recurrence=_polynomial_through(nodes, gains, 2 * degree + 1))


def above_noise(gains: Gains, eigenvalues: np.ndarray, outside_variance: float) -> Gains:
    """Lower the gain outside the span until the training rows' own rounding there is harmless."""
    allowed = _NOISE_SHARE * float(gains.values @ eigenvalues)
    if gains.outside * outside_variance <= allowed:
        return gains
    return replace(gains, outside=allowed / outside_variance)


def _polynomial_through(nodes: np.ndarray, gains: Gains, terms: int) -> Recurrence:
    """Recover the polynomial that gave these gains, at the nodes and at 0."""
    nodes, values = np.append(nodes, 0.0), np.append(gains.values, gains.outside)
    return fit_polynomial(nodes, values, np.ones_like(nodes), terms).recurrence
