"""Keep a polynomial clear of zero over a whole range, where no single gain can be repaired."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hdmv.spectral.gains import Recurrence

_GRID = np.sin(np.linspace(0, np.pi / 2, 512)) ** 2
_FLOOR_SHARE = 0.1


def dips(polynomial: Recurrence, nodes: np.ndarray, counts: np.ndarray, top: float) -> bool:
    """Say whether a polynomial fitted to these nodes comes too near 0 between 0 and ``top``."""
    return bool((_on_grid(polynomial, top) < _floor(polynomial, nodes, counts, top)).any())


def lifted(polynomial: Recurrence, nodes: np.ndarray, counts: np.ndarray, top: float) -> Recurrence:
    """Move a polynomial towards a fit with fewer terms, just far enough that it does not dip.

    Its basis is orthonormal, so those fits are the starts of its series. The one that changes it
    least is taken. The mean of gain times eigenvalue stays as it is.
    """
    values, floor = _on_grid(polynomial, top), _floor(polynomial, nodes, counts, top)
    coefficients, mass = polynomial.coefficients, counts * nodes
    candidates = [_start(polynomial, 1)]
    for terms in range(1, len(coefficients)):
        lower = _on_grid(_start(polynomial, terms), top)
        if (lower > floor).all():
            share = np.min((lower - floor) / np.maximum(lower - values, lower - floor))
            damped = np.append(coefficients[:terms], share * coefficients[terms:])
            candidates.append(replace(polynomial, coefficients=damped))
    before = polynomial.evaluate(nodes)
    best = min(candidates, key=lambda other: mass @ (other.evaluate(nodes) - before) ** 2)
    return best.times((mass @ np.abs(before)) / (mass @ best.evaluate(nodes)))


def _on_grid(polynomial: Recurrence, top: float) -> np.ndarray:
    # A missing constant term is a root at 0 by design, so that factor is left out.
    return replace(polynomial, lowest_power=0).evaluate(top * _GRID)


def _floor(polynomial: Recurrence, nodes: np.ndarray, counts: np.ndarray, top: float) -> float:
    """Give a tenth of what the typical gain would be at ``top``, if it fell as 1 / eigenvalue."""
    typical = np.average(nodes / top, weights=counts * nodes / top)
    level = polynomial.coefficients[0] / polynomial.norms[0]
    return float(_FLOOR_SHARE * level * min(1, typical))


def _start(polynomial: Recurrence, terms: int) -> Recurrence:
    return replace(
        polynomial,
        diagonal=polynomial.diagonal[: terms - 1],
        norms=polynomial.norms[:terms],
        coefficients=polynomial.coefficients[:terms],
    )
