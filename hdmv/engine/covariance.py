"""The ``covariance`` route's pass: mergeable centred moments, in the cheapest safe precision."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT32, output_dtype, relative_rounding
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Footprint, Job, size_text
from hdmv.engine.run import near_data
from hdmv.engine.spectrum import Request, require_rows
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments, audited_block_moments, block_moments
from hdmv.kernels.sparse import sparse_block_moments
from hdmv.kernels.tiles import NonFiniteError

#: LAPACK's workspace for a larger symmetric eigenproblem overflows a 32-bit integer.
LARGEST_ORDER = 32_766
# The moments, the correlations, their eigenvectors, and the SVD with its workspace.
_MATRICES_IN_A_FIT = 12
_MATRICES_IN_A_TASK = 3
# How far from white float32 products may leave the output: a quarter of what is allowed.
_FLOAT32_TOLERANCE = 2.5e-4
# Up to this width, fused float64 products are as quick as audited float32 ones.
_EXACT_WIDTH = 72
# The pilot's eigenproblem and rows must be a small share of what float32 would save.
_PILOT_ROWS_PER_COLUMN, _PILOTS_PER_PASS, _LEAST_PILOT_ROWS = 3, 8, 1024


def moments(X: Any, *, memory: int | str | None = None, nan_policy: str = "raise") -> Moments:
    """Compute the count, mean and covariance of data of any size, in one pass in float64.

    Parameters
    ----------
    X : array, Dask array, Zarr array or path, of shape (n, d)
        Rows are observations.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        Whether a row with NaN or infinity is an error, or is left out.

    Returns
    -------
    Moments
        With ``n``, ``mean`` and ``covariance(ddof=1)``. Adding two merges them.
    """
    source = open_source(X)
    if not source.shape[0]:
        require_rows(0, 0)
    return moments_pass(source, Job.of(memory, nan_policy))


def moments_pass(source: Source, job: Job) -> Moments:
    """Compute a source's moments in float64."""
    return reduce_rows(source, _Exact(), job, footprint=_footprint(source), label="Fitting")


def obstacle(shape: tuple[int, ...], job: Job) -> str | None:
    """Say why this route cannot take data of this shape, if it cannot."""
    width = shape[1]
    needed = _MATRICES_IN_A_FIT * 8 * width**2
    matrices = f"{size_text(needed)} for its {width:,} x {width:,} matrices"
    if width > LARGEST_ORDER:
        return (
            f"The covariance route would need {matrices}, and LAPACK's 32-bit workspace limits "
            f"it to {LARGEST_ORDER:,} columns. Use fewer columns."
        )
    if needed > job.memory:
        return (
            f"The covariance route needs {matrices}, and the memory budget is "
            f"{size_text(job.memory)}. Set memory='{math.ceil(needed / 1e8) / 10:g}GB', "
            "or use fewer columns."
        )
    return None


def fit(source: Source, job: Job, request: Request) -> CovarianceSpectrum:
    """Find the spectrum of a source, trying float32 products first where they may do."""
    spectrum = _fit_in_float32(source, job, request)
    return spectrum or CovarianceSpectrum(moments_pass(source, job), request)


def _footprint(source: Source) -> Footprint:
    matrix = 8 * source.shape[1] ** 2
    return Footprint(per_task=_MATRICES_IN_A_TASK * matrix, shared=matrix)


class _Exact:
    checks_values = accepts_sparse = True

    def __call__(self, block: Any) -> Moments:
        is_dense = isinstance(block, np.ndarray)
        return block_moments(block) if is_dense else sparse_block_moments(block)


@dataclass(frozen=True, eq=False)
class _Audited:
    probes: np.ndarray
    checks_values = True

    def __call__(self, block: np.ndarray) -> tuple[Moments, np.ndarray]:
        return audited_block_moments(block, self.probes)


def _merge_audited(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    with np.errstate(invalid="ignore"):
        return first[0] + second[0], first[1] + second[1]


def _fit_in_float32(source: Source, job: Job, request: Request) -> CovarianceSpectrum | None:
    """Give the spectrum from float32 products, or None unless their measured error is harmless."""
    n_pilot = _pilot_rows(source)
    pilot_spreads = near_data(source, _pilot, source, n_pilot) if n_pilot else None
    if pilot_spreads is None:
        return None
    varying = pilot_spreads > 0
    probes = np.random.default_rng(0).standard_normal((2, len(varying))) * varying
    probes[:, varying] /= pilot_spreads[varying]
    found, error = reduce_rows(
        source,
        _Audited(probes),
        job,
        merge=_merge_audited,
        footprint=_footprint(source),
        label="Fitting",
    )
    if not (np.isfinite(error).all() and np.isfinite(found.scatter).all()):
        return None
    if error[:, ~varying].any() or not np.array_equal(found.scatter.diagonal() > 0, varying):
        return None
    spectrum = CovarianceSpectrum(found, request, precision="float32")
    if spectrum.rank < varying.sum():
        return None
    # With E the error and W the whitener, |W'EW| <= |W'E|_F |W|, and probes estimate that norm.
    whitener, spreads = spectrum.whitener(), spectrum.spreads
    probed = np.linalg.norm(error @ whitener, axis=1).max() / found.n
    probed *= (pilot_spreads[varying] / spreads[varying]).max()
    off_white = probed * _largest_singular_value(whitener * spreads[:, None])
    return spectrum if off_white <= _FLOAT32_TOLERANCE else None


def _pilot_rows(source: Source) -> int:
    """Count the rows to try float32 on, or give 0 where it cannot pay."""
    n_rows, width = source.shape
    n_pilot = max(_LEAST_PILOT_ROWS, _PILOT_ROWS_PER_COLUMN * width)
    if output_dtype(source.dtype) != FLOAT32 or source.sparse or width <= _EXACT_WIDTH:
        return 0
    return n_pilot if n_rows >= _PILOTS_PER_PASS * n_pilot else 0


def _pilot(source: Source, n_pilot: int) -> np.ndarray | None:
    """Give the first rows' column spreads, if those rows suggest that float32 will pass."""
    rows = np.asarray(source.read(slice(0, n_pilot)))
    try:
        pilot = block_moments(rows)
    except NonFiniteError:
        pilot = block_moments(rows[np.isfinite(rows).all(axis=1)])
    norms = np.sqrt(pilot.scatter.diagonal())
    varying = norms > 0
    if not varying.any():
        return None
    # Errors of about one rounding in each correlation must stay far below its least eigenvalue.
    # A Cholesky factor of the shifted matrix exists just when they do.
    correlation = pilot.scatter[np.ix_(varying, varying)] / norms[varying] / norms[varying, None]
    least = relative_rounding(FLOAT32) / _FLOAT32_TOLERANCE / 4
    try:
        np.linalg.cholesky(correlation - least * np.eye(len(correlation)))
    except np.linalg.LinAlgError:
        return None
    return norms / np.sqrt(pilot.n)


def _largest_singular_value(matrix: np.ndarray) -> float:
    vector = np.random.default_rng(0).standard_normal(matrix.shape[1])
    for _ in range(8):
        vector = (matrix @ vector) @ matrix
        vector /= np.linalg.norm(vector)
    return float(np.linalg.norm(matrix @ vector))
