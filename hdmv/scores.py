"""The scores by which O'Riordan's thesis judges a whitening or a distance, on data of any size.

Each takes arrays, Dask arrays, Zarr arrays or paths, with observations in rows. The scores of one
data set also take its `hdmv.Moments`, so that one pass serves them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.covariance import moments
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.routes import find_spectrum
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.engine.step import non_finite_cells, non_finite_error
from hdmv.io.readers import open_source
from hdmv.io.source import RowNumbers
from hdmv.kernels.moments import Moments
from hdmv.kernels.paired import PairedMoments, paired_moments
from hdmv.spectral import scores as of_spectrum

__all__ = [
    "cross_correlation_trace",
    "cross_covariance_trace",
    "moment_condition",
    "off_diagonal_squares",
    "relative_contrast",
    "wasserstein",
]

Memory = int | str | None


def wasserstein(Z: Any, *, memory: Memory = None, nan_policy: str = "raise") -> float:
    """Give the squared Wasserstein distance from the standard normal law, per column (5.9).

    Parameters
    ----------
    Z : array, Dask array, Zarr array, path or Moments
        Its covariance counts, and its mean does not.
    memory, nan_policy
        As in `hdmv.moments`.

    Returns
    -------
    float
        0 for white data of full rank. Each missing direction adds ``1 / d``.
    """
    spectrum = _spectrum(Z, memory, nan_policy)
    return of_spectrum.wasserstein(spectrum.eigenvalues, len(spectrum.mean))


def moment_condition(Z: Any, *, memory: Memory = None, nan_policy: str = "raise") -> float:
    """Give the moment condition (5.11) without units: ``S1 S3 / S2^2 - 1``.

    ``Sj`` is the trace of the covariance's j-th power. The parameters are those of `wasserstein`.

    Returns
    -------
    float
        0 when all non-zero eigenvalues are equal, whatever the rank.
    """
    return of_spectrum.moment_condition(_spectrum(Z, memory, nan_policy).eigenvalues)


def off_diagonal_squares(Z: Any, *, memory: Memory = None, nan_policy: str = "raise") -> float:
    """Give the sum of the squared covariances between different columns (SSOD).

    The thesis's Table 5.4 lists its square root. The parameters are those of `wasserstein`.

    Returns
    -------
    float
        0 for uncorrelated columns.
    """
    if not isinstance(Z, Moments):
        source, job = open_source(Z), Job.of(memory, nan_policy)
        if source.shape[1] > source.shape[0]:
            # Wide data get no d x d matrix: the squares of all its entries sum to the eigenvalues'.
            eigenvalues = find_spectrum(source, job, Request()).eigenvalues
            variances = _paired(source, source, job).covariances()
            return max(float(eigenvalues @ eigenvalues - variances @ variances), 0.0)
        Z = moments(source, memory=memory, nan_policy=nan_policy)
    return 2 * float(np.square(np.triu(Z.covariance(), 1)).sum())


def cross_covariance_trace(
    X: Any, Z: Any, *, memory: Memory = None, nan_policy: str = "raise"
) -> float:
    """Sum the covariances of each column with its whitened counterpart (thesis 5.3.2).

    Parameters
    ----------
    X, Z : array, Dask array, Zarr array or path, of the same shape
        The rows before and after whitening.
    memory, nan_policy
        As in `hdmv.moments`.

    Returns
    -------
    float
        Of all full whitenings, ZCA makes it largest.
    """
    return float(_paired(X, Z, Job.of(memory, nan_policy)).covariances().sum())


def cross_correlation_trace(
    X: Any, Z: Any, *, memory: Memory = None, nan_policy: str = "raise"
) -> float:
    """Give `cross_covariance_trace` for the standardised columns of ``X`` (thesis 5.3.2).

    ``Z`` is not rescaled, so the terms are correlations only if it is white. A constant column
    adds 0. The parameters are those of `cross_covariance_trace`.

    Returns
    -------
    float
        Of all full whitenings, ZCA-cor makes it largest.
    """
    paired = _paired(X, Z, Job.of(memory, nan_policy))
    spreads = np.sqrt(paired.first_squares / (paired.n - 1))
    return float((paired.covariances()[spreads > 0] / spreads[spreads > 0]).sum())


def relative_contrast(distances: Any, *, memory: Memory = None, nan_policy: str = "raise") -> float:
    """Give ``(largest - smallest) / smallest`` of some distances (thesis 2.2 and 3.3).

    Parameters
    ----------
    distances : array, Dask array, Zarr array or path
        The result of ``pairwise`` or of ``distance``. Zeros, such as that from a row to itself,
        are left out.
    memory, nan_policy
        As in `hdmv.moments`. With "omit", each NaN is left out.

    Returns
    -------
    float
        Near 0 when the distance cannot tell near from far.
    """
    import dask
    import dask.array as da

    from hdmv.engine.arrays import read

    Job.of(memory, nan_policy)
    values = distances if isinstance(distances, da.Array) else read(distances)
    if not values.size:
        raise ValueError("There are no distances to compare.")
    is_usable = da.isfinite(values)
    complete, any_negative, smallest, largest = dask.compute(
        is_usable.all(),
        (values < 0).any(),
        da.where(is_usable & (values > 0), values, np.inf).min(),
        da.where(is_usable, values, 0).max(),
    )
    if not complete and nan_policy == "raise":
        raise ValueError(
            "The distances hold NaN or infinity. Leave them out with nan_policy='omit'."
        )
    if any_negative or not largest:
        raise ValueError("Distances must not be negative, and at least one must be above 0.")
    return float(largest) / float(smallest) - 1


def _spectrum(Z: Any, memory: Memory, nan_policy: str) -> Spectrum:
    if isinstance(Z, Moments):
        return CovarianceSpectrum(Z, Request())
    return find_spectrum(open_source(Z), Job.of(memory, nan_policy), Request())


def _paired(X: Any, Z: Any, job: Job) -> PairedMoments:
    first, second = open_source(X), open_source(Z)
    if first.shape != second.shape:
        raise ValueError(f"X and Z must have the same shape, not {first.shape} and {second.shape}.")
    paired = reduce_rows(
        first,
        _Pair(job.nan_policy, second.columns),
        job,
        along=[second, RowNumbers(first.shape[0])],
        footprint=Footprint(per_task=64 * first.shape[1]),
        label="Scoring",
    )
    require_rows(paired.n, 1)
    return paired


@dataclass(frozen=True)
class _Pair:
    """Applies the policy on missing values to the second array, as the engine does to the first."""

    nan_policy: str
    names: Sequence[str] | None

    def __call__(self, block: np.ndarray, other: Any, numbers: np.ndarray) -> PairedMoments:
        other = other.toarray() if hasattr(other, "toarray") else np.asarray(other)
        rows, columns = non_finite_cells(other)
        if len(rows):
            if self.nan_policy == "raise":
                value = other[rows[0], columns[0]]
                raise non_finite_error(value, numbers[rows[0]], columns[0], self.names)
            block, other = np.delete(block, rows, axis=0), np.delete(other, rows, axis=0)
        return paired_moments(block, other)
