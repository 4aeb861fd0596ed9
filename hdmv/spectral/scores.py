"""How far a covariance is from white, judged by its eigenvalues."""

import math

import numpy as np


def wasserstein(
    eigenvalues: np.ndarray, dimension: int, multiplicities: np.ndarray | None = None
) -> float:
    """Return the Wasserstein score, thesis (5.9).

    This is the squared distance to the standard normal distribution, per variable. It is 0 for
    white data of full rank, and each missing direction adds ``1 / dimension``.

    Parameters
    ----------
    eigenvalues : ndarray
        Those that are left out count as 0.
    dimension : int
        The number of variables.
    multiplicities : ndarray, optional
        How often each eigenvalue counts.
    """
    counts = _counts(eigenvalues, multiplicities)
    # A sum of squares, as the thesis's three traces cancel for nearly white data.
    present = counts @ (np.sqrt(eigenvalues) - 1) ** 2
    return max(float(present + (dimension - counts.sum())) / dimension, 0.0)


def condition_number(eigenvalues: np.ndarray) -> float:
    """Return the largest eigenvalue over the smallest, which is infinite if that is 0."""
    smallest = float(np.min(eigenvalues))
    return float(np.max(eigenvalues)) / smallest if smallest > 0 else math.inf


def moment_condition(eigenvalues: np.ndarray, multiplicities: np.ndarray | None = None) -> float:
    """Return the moment condition, thesis (5.11), in a form that has no units.

    With ``Sj`` the trace of the j-th power of the covariance, this is
    ``(S1 S3 - S2^2) / S2^2``. It is 0 exactly when all non-zero eigenvalues are equal.

    Parameters
    ----------
    eigenvalues : ndarray
    multiplicities : ndarray, optional
        How often each eigenvalue counts.
    """
    shares = np.asarray(eigenvalues) / np.max(eigenvalues)
    weights = _counts(eigenvalues, multiplicities) * shares
    # The same quantity as a weighted variance, which cannot cancel to a negative number.
    mean = np.average(shares, weights=weights)
    return float(np.average((shares / mean - 1) ** 2, weights=weights))


def fuzzy_rank(
    eigenvalues: np.ndarray, gains: np.ndarray, multiplicities: np.ndarray | None = None
) -> float:
    """Return the fuzzy rank, thesis 5.5, from the gains of a minimal-variance whitening.

    The thesis sums ``p sqrt(L)``. For a least-squares fit that equals the sum of its squares,
    which does not need the polynomial's sign.
    """
    return float(_counts(eigenvalues, multiplicities) @ (gains * np.sqrt(eigenvalues)) ** 2)


def _counts(eigenvalues: np.ndarray, multiplicities: np.ndarray | None) -> np.ndarray:
    return np.ones(len(eigenvalues)) if multiplicities is None else np.asarray(multiplicities)
