"""The spectrum of a covariance matrix, in any units.

``eigh`` loses the small columns when units differ. So the rank comes from the correlation matrix
``U C U'``, and the eigenvalues from the SVD ``sqrt(C) U' D = P s V'``, where ``D`` holds the
column scales.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hdmv.storable import Storable

#: Correlation eigenvalues below this share of the largest count as zero.
RANK_TOLERANCE = 1e-10
# A dependent column is rounded at each step of the sum that made it.
_ROUNDING_MARGIN = 4.0
#: How far from white a projection on the span may leave the training rows.
PROJECTION_TOLERANCE = 1e-7
#: Up to this condition number a direct ``eigh`` is accurate to 1e-8.
DIRECT_CONDITION = 1e7
# Within this ratio of variances, the null space of a direct ``eigh`` is as good as any.
_LIKE_VARIANCES = 100.0
# Past this spread of singular values only a Jacobi SVD finds the small ones.
_JACOBI_CONDITION = 1e9
# Products of rows resolve every direction once their correlations are this well conditioned.
_RESOLVED_CONDITION = 1e5


@dataclass(frozen=True, eq=False)
class Decomposition(Storable):
    """The r non-zero eigenvalues of a covariance matrix, in falling order, and their directions.

    Attributes
    ----------
    eigenvalues : ndarray of shape (r,)
    axes : ndarray of shape (d, r)
        The orthonormal eigenvectors.
    whitener : ndarray of shape (d, r)
        Centred rows times this are their white scores. In exact arithmetic, and within the span,
        it is ``axes / sqrt(eigenvalues)``.
    loadings : ndarray of shape (r, d)
        White scores times this are the centred rows.
    varying : ndarray of bool, shape (d,)
        The columns that are not constant.
    """

    eigenvalues: np.ndarray
    axes: np.ndarray
    whitener: np.ndarray
    loadings: np.ndarray
    varying: np.ndarray


def noise_floor(rounding_variance: np.ndarray, n_rows: int) -> np.ndarray:
    """Give each column's share of the largest eigenvalue that rounding alone could make."""
    edge = (1 + np.sqrt(len(rounding_variance) / n_rows)) ** 2  # Marchenko-Pastur
    return _ROUNDING_MARGIN * edge * rounding_variance


def varying_columns(variance: np.ndarray, rounding_variance: np.ndarray) -> np.ndarray:
    """Mark the columns that vary by more than their own rounding, or refuse data with none."""
    if not np.isfinite(variance).all():
        raise ValueError("The values are too large to square in float64. Scale the data down.")
    varying = variance > rounding_variance
    if not varying.any():
        raise ValueError("The data have no variance: every column is constant.")
    return varying


def decompose(
    covariance: np.ndarray, floor: np.ndarray, varying: np.ndarray, n_rows: int
) -> Decomposition:
    """Decompose a covariance matrix, counting as zero what is within the `noise_floor`."""
    if not varying.all():
        covariance, floor = covariance[np.ix_(varying, varying)], floor[varying]
    direct = _direct(covariance, floor) if 2 * n_rows >= len(covariance) else None
    eigenvalues, axes, whitener, loadings = direct or _scaled(covariance, floor, n_rows)
    # As in scikit-learn, the largest entry of each axis is positive.
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(len(eigenvalues))])

    def in_all_columns(factor: np.ndarray) -> np.ndarray:
        if len(factor) == len(varying):
            return factor * signs
        full = np.zeros((len(varying), len(eigenvalues)))
        full[varying] = factor * signs
        return full

    factors = in_all_columns(axes), in_all_columns(whitener), in_all_columns(loadings.T).T
    return Decomposition(eigenvalues, *factors, varying)


def proves_rank(eigenvalues: np.ndarray, variance: np.ndarray, floor: float) -> bool:
    """Say whether falling eigenvalues from a direct ``eigh`` are accurate, and none counts as 0."""
    largest, smallest = eigenvalues[0], eigenvalues[-1]
    largest_correlation = min(len(variance), largest / variance.min())
    cut = max(RANK_TOLERANCE * largest_correlation * variance.max(), floor)
    return bool(smallest > max(largest / DIRECT_CONDITION, cut))


def graded(products: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Decompose ``B = P s V'`` from ``B B'``, where the rows of ``B`` may differ in scale.

    Gives ``s``, ``P``, the ``T`` with ``V = B' T``, and whether the products could resolve them.
    If not, ``P' B`` has rows that are nearer to orthogonal.
    """
    lengths = np.sqrt(products.diagonal())
    values, vectors = np.linalg.eigh(products / lengths / lengths[:, None])
    roots = np.sqrt(np.maximum(values, np.finfo(float).eps * values[-1]))
    rotation, singular, left = _svd((vectors * roots).T * lengths)
    to_axes = (vectors / roots) @ rotation / lengths[:, None]
    return singular, left, to_axes, bool(values[0] > values[-1] / _RESOLVED_CONDITION)


def _direct(covariance: np.ndarray, floor: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Use one ``eigh`` where its result proves both its own accuracy and the rank."""
    variance = covariance.diagonal()
    if variance.max() > 1e4 * variance.min():
        return None
    eigenvalues, axes = np.linalg.eigh(covariance)
    rank = len(variance)
    if variance.max() <= _LIKE_VARIANCES * variance.min():
        # Below this, an eigenvalue is below the cut for correlations too.
        zero = RANK_TOLERANCE * eigenvalues[-1] * (variance.min() / variance.max())
        rank = int(np.count_nonzero(eigenvalues > zero))
    eigenvalues, axes = eigenvalues[::-1][:rank].copy(), axes[:, ::-1][:, :rank]
    if not proves_rank(eigenvalues, variance, floor.max()):
        return None
    spreads = np.sqrt(eigenvalues)
    return eigenvalues, axes, axes / spreads, (axes * spreads).T


def pivoted_root(products: np.ndarray) -> np.ndarray:
    """Give ``B`` with ``B' B = products``, in as many rows as their rank, by pivoted Cholesky."""
    from scipy.linalg.lapack import dpstrf

    triangle, pivots, rank, _ = dpstrf(products)
    return np.triu(triangle[:rank])[:, np.argsort(pivots)]


def _low_rank_eigh(correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the eigenpairs that rounding leaves, in rising order, quickly if they are few."""
    root = pivoted_root(correlation)
    if 2 * len(root) > len(correlation):  # A regularised estimate has more rank than its rows.
        return np.linalg.eigh(correlation)
    _, roots, vectors = np.linalg.svd(root, full_matrices=False)
    return roots[::-1] ** 2, vectors[::-1].T


def _scaled(covariance: np.ndarray, floor: np.ndarray, n_rows: int) -> tuple[np.ndarray, ...]:
    scales = np.sqrt(covariance.diagonal())
    correlation = covariance / scales / scales[:, None]
    is_low_rank = 2 * n_rows < len(correlation)
    values, vectors = (_low_rank_eigh if is_low_rank else np.linalg.eigh)(correlation)
    kept = values > np.maximum(RANK_TOLERANCE * values[-1], (floor / scales**2) @ vectors**2)
    if not kept.any():
        raise ValueError("The data have no variance beyond the rounding of their dtype.")
    roots, vectors = np.sqrt(values[kept]), vectors[:, kept]
    root = (vectors * roots).T * scales
    rotation, spreads, axes = _svd(root)
    whitener = (vectors / roots) @ rotation  # For now, of the standardised columns.
    if len(roots) < len(scales):
        projecting = axes / spreads * scales[:, None]
        allowed = max(PROJECTION_TOLERANCE, 2 * _off_white(whitener, correlation))
        if _off_white(projecting, correlation) <= allowed:
            whitener = projecting
    return spreads**2, axes, whitener / scales[:, None], rotation.T @ root


def _off_white(whitener: np.ndarray, covariance: np.ndarray) -> float:
    error = whitener.T @ covariance @ whitener - np.eye(whitener.shape[1])
    return float(np.linalg.norm(error))


def _svd(root: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give ``P, s, V`` with ``root = P s V'``, each singular value to high relative accuracy."""
    rotation, spreads, axes = np.linalg.svd(root, full_matrices=False)
    if spreads[-1] > spreads[0] / _JACOBI_CONDITION:
        return rotation, spreads, axes.T
    from scipy.linalg.lapack import dgejsv

    # joba=2 allows any scaling of rows and columns; jobr=0 and jobp=0 keep every tiny value.
    spreads, axes, rotation, work, _, info = dgejsv(root.T, joba=2, jobr=0, jobp=0)
    if info:
        raise np.linalg.LinAlgError("The singular value decomposition did not converge.")
    return rotation, spreads * (work[0] / work[1]), axes
