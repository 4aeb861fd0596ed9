"""Rules from a sample covariance matrix to a better estimate (thesis 2.5)."""

from __future__ import annotations

import numpy as np
from scipy.linalg import toeplitz

# A correlation matrix whose least eigenvalue is further below 0 than this is indefinite.
_ROUNDING = 1e-10
_HIGHEST_FLOOR, _BAND = 0.5, 64


def shrunk(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    """Move a covariance the given share of the way to its mean variance times the identity."""
    estimate = (1 - shrinkage) * covariance
    estimate[np.diag_indices_from(estimate)] += shrinkage * covariance.diagonal().mean()
    return estimate


def ledoit_wolf_shrinkage(covariance: np.ndarray, n_rows: int, mean_fourth_power: float) -> float:
    """Give the Ledoit-Wolf share, from the mean fourth power of the centred rows' lengths."""
    level, spread = _level_and_spread(covariance)
    if not spread:
        return 0.0
    noise = (mean_fourth_power / level / level - spread - len(covariance)) / n_rows
    return float(np.clip(noise / spread, 0, 1))


def oas_shrinkage(covariance: np.ndarray, n_rows: int) -> float:
    """Give the oracle approximating share of Chen and others, in scikit-learn's form."""
    width, (_, spread) = len(covariance), _level_and_spread(covariance)
    if not spread:
        return float(width > 1)
    return min((spread + width + width**2) / ((n_rows + 1) * spread), 1.0)


def _level_and_spread(covariance: np.ndarray) -> tuple[float, float]:
    """Give the mean variance, and the squared distance of ``covariance / it`` from the identity."""
    level = float(covariance.diagonal().mean())
    spread = 0.0
    for top in range(0, len(covariance), _BAND):  # A band stays in cache.
        band = covariance[top : top + _BAND] / level
        band[np.arange(len(band)), np.arange(top, top + len(band))] -= 1
        spread += float(np.einsum("ij,ij", band, band))
    return level, spread


def banded(covariance: np.ndarray, bandwidth: int) -> np.ndarray:
    """Zero the entries that are more than ``bandwidth`` from the diagonal."""
    return np.triu(np.tril(covariance, bandwidth), -bandwidth)


def tapered(covariance: np.ndarray, bandwidth: int) -> np.ndarray:
    """Fade the entries linearly, from ``bandwidth / 2`` off the diagonal to 0 at ``bandwidth``."""
    return covariance * toeplitz(np.clip(2 - 2 * np.arange(len(covariance)) / bandwidth, 0, 1))


def thresholded(covariance: np.ndarray, threshold: np.ndarray | float, soft: bool) -> np.ndarray:
    """Zero the small entries off the diagonal. With ``soft``, pull in the others as well."""
    excess = np.abs(covariance) - threshold
    estimate = np.where(excess >= 0, np.sign(covariance) * excess if soft else covariance, 0.0)
    np.fill_diagonal(estimate, covariance.diagonal())
    return estimate


def banded_precision(covariance: np.ndarray, bandwidth: int) -> np.ndarray:
    """Regress each variable on the ``bandwidth`` before it: the modified Cholesky estimate."""
    correlation, scales = to_correlation(covariance)
    root = np.zeros_like(correlation)
    for j in np.flatnonzero(covariance.diagonal()):
        before = slice(max(0, j - bandwidth), j)
        slopes = np.linalg.lstsq(correlation[before, before], correlation[before, j])[0]
        residual = 1 - slopes @ correlation[before, j]
        if residual <= _ROUNDING:
            raise ValueError(
                f"Column {j} is a combination of the {bandwidth} before it, so its precision is "
                "infinite. Lower the bandwidth or drop the column."
            )
        root[j, before.start : j + 1] = np.append(-slopes, 1) / np.sqrt(residual)
    return root.T @ root / scales / scales[:, None]


def to_correlation(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the correlations and the scales behind them. A constant column gets 0 and scale 1."""
    scales = np.sqrt(covariance.diagonal())
    scales[scales == 0] = 1
    return covariance / scales / scales[:, None], scales


def unit_free_inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a symmetric matrix in any units. If it is singular, give its pseudoinverse."""
    correlation, scales = to_correlation(matrix)
    values, vectors = np.linalg.eigh(correlation)
    kept = np.abs(values) > _ROUNDING * values[-1]
    if kept.sum() == np.count_nonzero(matrix.diagonal()):
        factor = vectors[:, kept] / scales[:, None]
        return (factor / values[kept]) @ factor.T
    values, vectors = np.linalg.eigh(matrix)
    largest = np.argsort(-np.abs(values))[: kept.sum()]
    return (vectors[:, largest] / values[largest]) @ vectors[:, largest].T


def repaired(estimate: np.ndarray, repair: str) -> tuple[np.ndarray, bool]:
    """Make an estimate positive semi-definite, and say whether it was indefinite.

    "shrink" scales the entries off the diagonal down, which keeps the variances and the zeros.
    "clip" zeroes the negative eigenvalues of the correlations. "none" changes nothing.
    """
    correlation, scales = to_correlation(estimate)
    least = np.linalg.eigvalsh(correlation)[0]
    if least >= -_ROUNDING:
        return estimate, False
    if repair == "clip":
        values, vectors = np.linalg.eigh(correlation)
        root = vectors * np.sqrt(values.clip(0)) * scales[:, None]
        return root @ root.T, True
    if repair == "shrink":
        # The estimate is wrong by at least -least, so no smaller eigenvalue can be trusted.
        variances = estimate.diagonal()
        estimate = estimate * (1 - min(-least, _HIGHEST_FLOOR)) / (1 - least)
        np.fill_diagonal(estimate, variances)
    return estimate, True
