"""The weighted least-squares polynomial fit behind every minimal-variance rule."""

from typing import NamedTuple

import numpy as np

from hdmv.spectral.gains import Recurrence

# A fit this close, relatively, at every node is exact: more terms would fit rounding, which
# leaves the nodes as they are and ruins the value at 0.
EXACT = 1e-14
_ROUNDING = 4 * np.finfo(np.float64).eps
# Each sweep removes 16 digits of what earlier directions left, so this covers all of float64.
_MAX_SWEEPS = 24


class PolynomialFit(NamedTuple):
    """A fitted polynomial: its values at the nodes and at 0, and its recurrence."""

    values: np.ndarray
    at_zero: float
    recurrence: Recurrence


def fit_polynomial(
    nodes: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    terms: int,
    *,
    multiplicities: np.ndarray | None = None,
    lowest_power: int = 0,
) -> PolynomialFit:
    """Minimise ``sum(multiplicities * weights * (p(nodes) - target) ** 2)`` over polynomials.

    Arnoldi's method builds orthonormal polynomials on the nodes and keeps their values, so
    the fit stays accurate at any degree and with weights of very different sizes.

    Parameters
    ----------
    nodes : ndarray of shape (n,)
        Positive, in any order. Ties are allowed.
    target, weights : ndarray of shape (n,)
        Functions of the nodes. The weights are positive.
    terms : int
        The most terms to use. The fit stops sooner once it is exact.
    multiplicities : ndarray of shape (n,), optional
        How often each node counts. These need not be whole numbers.
    lowest_power : int
        The power of the first term: 1 leaves out the constant.

    Returns
    -------
    PolynomialFit
    """
    scale = float(nodes.max())
    points, first, position = np.unique(nodes / scale, return_index=True, return_inverse=True)
    mass = weights if multiplicities is None else weights * multiplicities
    root_mass = np.sqrt(np.bincount(position, mass))
    residual = root_mass * target[first]
    negligible = EXACT * np.abs(residual)

    # Row j is the j-th polynomial times root_mass. Its extra last entry is its value at 0,
    # which takes part in every update and in no inner product.
    points = np.append(points, 0.0)
    basis = np.empty((min(terms, root_mass.size), points.size))
    coefficients = np.zeros(len(basis))
    diagonal: list[float] = []
    norms: list[float] = []
    candidate = np.append(root_mass, 1.0) * points**lowest_power
    for j in range(len(basis)):
        removed, norm = _orthogonalise(candidate, basis[:j])
        if norm == 0:
            break
        norms.append(norm)
        diagonal.extend(removed[-1:])
        basis[j] = candidate / norm
        on_nodes = basis[: j + 1, :-1]
        correction = on_nodes @ residual
        coefficients[: j + 1] += correction
        residual -= correction @ on_nodes
        # Digits that cancelled in making this polynomial limit how exact the fit can get.
        cancelled = np.abs(removed) @ np.abs(on_nodes[:j]) / norm
        negligible += _ROUNDING * abs(correction[j]) * cancelled
        if (np.abs(residual) <= negligible).all():
            break
        candidate = points * basis[j]

    coefficients = coefficients[: len(norms)]
    fitted = coefficients @ basis[: len(norms)]
    recurrence = Recurrence(np.array(diagonal), np.array(norms), coefficients, scale, lowest_power)
    return PolynomialFit((fitted[:-1] / root_mass)[position], float(fitted[-1]), recurrence)


def _orthogonalise(vector: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, float]:
    """Remove the rows of `basis` from `vector`, in place; return how much of each, and the norm.

    Two sweeps are too few when light nodes carry all that is new: their part is then smaller
    than the rounding at the heavy nodes. So sweep until no entry cancels any more.
    """
    removed = np.zeros(len(basis))
    for sweep in range(_MAX_SWEEPS):
        overlap = basis[:, :-1] @ vector[:-1]
        change = overlap @ basis
        vector -= change
        removed += overlap
        if sweep and (np.abs(change) <= np.abs(vector)).all():
            break
    return removed, _norm(vector[:-1])


def _norm(vector: np.ndarray) -> float:
    """Return the length of a vector whose squares may underflow."""
    largest = float(np.abs(vector).max())
    return largest * float(np.linalg.norm(vector / largest)) if largest else 0.0
