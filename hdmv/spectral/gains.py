"""What a rule returns: a gain for each eigen-direction, and one for all other directions."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from hdmv.storable import Storable


@dataclass(frozen=True)
class Recurrence(Storable):
    """A polynomial, in a form that can be applied to vectors without eigenvectors.

    With ``u = t / scale``, ``a = diagonal`` and ``b = norms``, its value at ``t`` is
    ``sum(coefficients[j] * q[j])``, where ``q[-1] = 0`` and::

        b[0] q[0]     = u ** lowest_power
        b[j+1] q[j+1] = (u - a[j]) q[j] - b[j] q[j-1]

    Attributes
    ----------
    diagonal : ndarray of shape (terms - 1,)
    norms : ndarray of shape (terms,)
    coefficients : ndarray of shape (terms,)
    scale : float
        The largest node of the fit.
    lowest_power : int
        1 for a polynomial without a constant term, else 0.
    """

    diagonal: np.ndarray
    norms: np.ndarray
    coefficients: np.ndarray
    scale: float
    lowest_power: int = 0

    def evaluate(self, points: ArrayLike) -> np.ndarray:
        """Return the polynomial, with its sign, at `points`.

        At a high degree, rounding grows quickly around an isolated large node. At the nodes,
        prefer the values that the fit kept.
        """
        scaled = np.asarray(points, dtype=np.float64) / self.scale
        previous = np.zeros_like(scaled)
        current = scaled**self.lowest_power / self.norms[0]
        total = self.coefficients[0] * current
        for j, centre in enumerate(self.diagonal):
            following = (scaled - centre) * current - self.norms[j] * previous
            previous, current = current, following / self.norms[j + 1]
            total = total + self.coefficients[j + 1] * current
        return total

    def times(self, factor: float) -> "Recurrence":
        """Return this polynomial multiplied by `factor`."""
        return replace(self, coefficients=self.coefficients * factor)


@dataclass(frozen=True)
class Gains(Storable):
    """The factors by which a method stretches each direction.

    Attributes
    ----------
    values : ndarray of shape (rank,)
        The gain for each eigenvalue, in the order of the eigenvalues.
    outside : float
        The gain for every direction outside the span of the data.
    recurrence : Recurrence or None
        The polynomial behind the gains, if there is one, before any repair of its sign.
    """

    values: np.ndarray
    outside: float = 0.0
    recurrence: Recurrence | None = None

    def roots(self) -> "Gains":
        """Return the square roots, which turn a distance's gains into those of its embedding."""
        return Gains(np.sqrt(self.values), float(np.sqrt(self.outside)))
