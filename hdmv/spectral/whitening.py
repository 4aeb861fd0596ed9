"""Whitening rules, from positive eigenvalues in falling order to gains.

The minimal-variance rules are those of chapter 5 of O'Riordan's thesis.
"""

import itertools
import math
from collections.abc import Callable
from numbers import Integral, Real

import numpy as np

from hdmv.spectral.gains import Gains, Recurrence
from hdmv.spectral.polynomial import EXACT, fit_polynomial

# For each form: the power of the covariance that is its variable, and its lowest term.
_FORMS = {"A": (1.0, 0), "B": (0.5, 0), "C": (1.0, 1), "D": (0.5, 1)}
# Rounding keeps an iteration from coming reliably closer to white than this.
_TIGHTEST_TOLERANCE = 10 * EXACT
# A step whose polynomial has a root beside an eigenvalue sets it back by some 40 steps.
_PATIENCE = 200
# Keeps an eigenvalue that a diverging step crushes inside the range of the next fit.
_SMALLEST_SHARE = 1e-200


def full_whitening(eigenvalues: np.ndarray) -> Gains:
    """Return the gains that bring every eigenvalue to 1."""
    return Gains(1 / np.sqrt(eigenvalues))


def minimal_variance_whitening(
    eigenvalues: np.ndarray,
    k: int,
    alpha: float = 0.5,
    form: str = "A",
    *,
    adjust: bool = True,
    weight_power: float = 1.0,
    dimension: float | None = None,
    multiplicities: np.ndarray | None = None,
) -> Gains:
    """Return the gains of the minimal-variance whitening polynomial.

    Parameters
    ----------
    eigenvalues : ndarray of shape (rank,)
        Positive, in falling order.
    k : int
        One more than the highest power.
    alpha : float
        The exponent in the constraint ``tr(A S^alpha) = tr(S^(alpha - 1/2))``, thesis (5.2).
    form : {"A", "B", "C", "D"}
        A is a polynomial in the covariance and B in its square root. C and D are A and B
        without the constant term, so they need ``k >= 2``.
    adjust : bool
        Scale the polynomial to lie closest to the inverse square root, thesis (5.8).
        If False, scale it to meet the constraint.
    weight_power : float
        The adjustment weighs each eigenvalue by this power of it.
    dimension : int, optional
        The number of variables (default: the rank). Only the unadjusted constraint with
        ``alpha=0.5`` depends on it.
    multiplicities : ndarray of shape (rank,), optional
        How often each eigenvalue counts.

    Returns
    -------
    Gains
        Absolute values of the polynomial, since its sign leaves the output's covariance as it
        is. Forms A and C also have the signed polynomial as a recurrence.
    """
    check_minimal_variance(k, alpha, form, weight_power)
    eigenvalues = np.asarray(eigenvalues, dtype=np.float64)
    if multiplicities is None and adjust and (k, alpha, form, weight_power) == (2, 0.5, "A", 1):
        return _straight_line(eigenvalues)

    largest = float(eigenvalues[0])
    shares = eigenvalues / largest
    counts = np.ones_like(shares) if multiplicities is None else np.asarray(multiplicities)
    power, lowest = _FORMS[form]
    fit = fit_polynomial(
        eigenvalues**power,
        shares ** (alpha - 1),
        shares,
        k - lowest,
        multiplicities=counts,
        lowest_power=lowest,
    )
    if adjust:
        spread = fit.values * np.sqrt(shares)
        weighted = counts * shares ** (weight_power - 1) * spread
        factor = weighted.sum() / (weighted @ spread)
    else:
        required = counts @ shares ** (alpha - 0.5)
        if alpha == 0.5 and dimension is not None:
            required = dimension
        factor = required / (counts @ (fit.values * shares**alpha))
    factor = float(factor) / math.sqrt(largest)
    recurrence = fit.recurrence.times(factor) if power == 1 else None
    return Gains(np.abs(fit.values * factor), abs(fit.at_zero * factor), recurrence)


def check_minimal_variance(k: int, alpha: float, form: str, weight_power: float = 1.0) -> None:
    """Raise a ValueError for parameters that `minimal_variance_whitening` cannot use."""
    if not isinstance(form, str) or form not in _FORMS:
        raise ValueError(f"form must be 'A', 'B', 'C' or 'D', not {form!r}.")
    least = 1 + _FORMS[form][1]
    if not is_whole(k) or k < least:
        raise ValueError(f"k must be an integer of at least {least} for form {form}, not {k!r}.")
    if not is_finite(alpha) or alpha <= 0:
        raise ValueError(f"alpha must be a finite number above 0, not {alpha!r}.")
    if not is_finite(weight_power) or weight_power < 0:
        raise ValueError(f"weight_power must be a finite number from 0 up, not {weight_power!r}.")


def is_whole(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def is_finite(value: object) -> bool:
    return isinstance(value, (float, Real)) and math.isfinite(value)


def _straight_line(eigenvalues: np.ndarray) -> Gains:
    """Solve k = 2 in closed form, because every default fit repeats it tens of times."""
    largest = float(eigenvalues[0])
    shares = eigenvalues / largest
    roots = np.sqrt(shares)
    # Measuring from the largest eigenvalue spares the heaviest node from cancellation.
    below = 1.0 - shares
    total = float(roots.dot(roots))
    centre = float(shares.dot(below)) / total
    level = float(np.add.reduce(roots)) / total
    offsets = centre - below
    variation = float((shares * offsets).dot(offsets))
    if below[-1] > EXACT:
        slope = float((roots - level * shares).dot(offsets)) / variation
    else:
        slope, variation = 0.0, total
    unit = 1 / math.sqrt(largest)
    level, slope = level * unit, slope * unit
    recurrence = Recurrence(
        diagonal=np.array([1 - centre]),
        norms=np.array([math.sqrt(total), math.sqrt(variation / total)]),
        coefficients=np.array([level * math.sqrt(total), slope * math.sqrt(variation)]),
        scale=largest,
    )
    return Gains(np.abs(level + slope * offsets), abs(level + slope * (centre - 1)), recurrence)


def iterate_whitening(
    eigenvalues: np.ndarray,
    step: Callable[[np.ndarray], Gains] = _straight_line,
    *,
    tol: float = 1e-12,
    max_iter: int | None = None,
) -> tuple[Gains, int]:
    """Apply a whitening rule to its own output until that is white (thesis 5.4).

    Parameters
    ----------
    eigenvalues : ndarray of shape (rank,)
        Positive, in falling order.
    step : callable
        A whitening rule. The default is minimal-variance whitening with k = 2.
    tol : float
        Stop when every eigenvalue of the output is this close to 1. Below 1e-13, which is
        the limit set by rounding, it counts as 1e-13.
    max_iter : int, optional
        Stop after this many steps, white or not.

    Returns
    -------
    gains : Gains
        The product of the steps' gains, and 0 outside the span.
    steps : int

    Raises
    ------
    ValueError
        If `max_iter` is None and `step` does not converge.
    """
    check_iteration(tol, max_iter)
    tol = max(tol, _TIGHTEST_TOLERANCE)
    roots = np.sqrt(np.asarray(eigenvalues, dtype=np.float64))
    spreads = roots.copy()
    best, best_step = math.inf, 0
    for steps in itertools.count():
        order = spreads.argsort()[::-1]
        ordered = spreads[order]
        variances = ordered * ordered
        high, low = float(variances[0]), float(variances[-1])
        if max(high - 1, 1 - low) <= tol or steps == max_iter:
            break
        if low < high * _SMALLEST_SHARE:
            low = high * _SMALLEST_SHARE
            variances = np.maximum(variances, low)
        # The units of the data say nothing about progress, so the input is left out.
        error = max(math.log(high), -math.log(low)) if steps else math.inf
        if error < 0.99 * best:
            best, best_step = error, steps
        elif max_iter is None and steps - best_step > _PATIENCE:
            raise ValueError(
                f"The step does not converge to white: after {steps} steps the variances still "
                f"run from {low:.3g} to {high:.3g}. A minimal-variance step needs k >= 2, "
                "alpha < 1, form A or B and the rank adjustment. Change the step, or set "
                "max_iter to accept partly white output."
            )
        spreads[order] = ordered * _without_zeros(step(variances).values)
    return Gains(spreads / roots), steps


def check_iteration(tol: float, max_iter: int | None) -> None:
    """Raise a ValueError for parameters that `iterate_whitening` cannot use."""
    if not is_finite(tol) or tol < 0:
        raise ValueError(f"tol must be a finite number from 0 up, not {tol!r}.")
    if max_iter is not None and (not is_whole(max_iter) or max_iter < 1):
        raise ValueError(f"max_iter must be None or an integer of at least 1, not {max_iter!r}.")


def check_converges(k: int, alpha: float, form: str) -> None:
    """Raise a ValueError for a minimal-variance step that no repetition brings to white."""
    if k - _FORMS[form][1] < 2:
        cause = f"k = {k} leaves form {form} a single term, which cannot"
    elif alpha >= 1:
        cause = f"alpha = {alpha} does not shrink the large eigenvalues, so it cannot"
    else:
        return
    raise ValueError(
        f"The step does not converge to white: {cause} bring the variances together. "
        "Change the step, or set max_iter to accept partly white output."
    )


def _without_zeros(gains: np.ndarray) -> np.ndarray:
    """Raise gains of 0 to the smallest other one: no later step could restore their direction."""
    if np.count_nonzero(gains) == gains.size:
        return gains
    if not gains.any():
        raise ValueError("The step does not converge to white: all its gains are 0.")
    return np.maximum(gains, gains[gains > 0].min())
