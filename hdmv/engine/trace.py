"""Estimate the trace of a function of the covariance, without forming the covariance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from hdmv.engine.matrix_free import basis_budget, too_large
from hdmv.engine.matrix_free_covariance import (
    ImplicitCovariance,
    lanczos_bytes,
    pass_labels,
    seed_of,
)
from hdmv.engine.plan import Job
from hdmv.engine.progress import announce
from hdmv.engine.spectrum import Request, require_rows
from hdmv.io.readers import open_source
from hdmv.spectral.lanczos import Lanczos, standard_error

Function = Callable[[np.ndarray], np.ndarray]

_LEAST_STEPS = 4
_DEFLATION_TOLERANCE = 1e-4
# More steps are of no use once truncation is this small beside the probes' own error.
_TRUNCATION_SHARE = 0.25
_ROUNDING = 1e-10


@dataclass(frozen=True)
class TraceEstimate:
    """An estimate with its errors. ``float(estimate)`` is its value.

    Attributes
    ----------
    value : float
    sampling_error : float
        The standard error of the mean over the probes.
    truncation_error : float
        How far more passes could move the value.
    n_probes, n_passes : int
    """

    value: float
    sampling_error: float
    truncation_error: float
    n_probes: int
    n_passes: int

    def __float__(self) -> float:
        return self.value

    @property
    def standard_error(self) -> float:
        """Both errors in one: the truth lies within twice this in about 95% of runs."""
        return standard_error(self.sampling_error, self.truncation_error)

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Give the range that holds the true trace with about this probability."""
        from scipy.special import stdtrit

        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r}.")
        quantile = float(stdtrit(self.n_probes - 1, (1 + confidence) / 2))
        reach = quantile * self.sampling_error + self.truncation_error
        return self.value - reach, self.value + reach


def estimate_trace(
    X: Any,
    function: float | Function = 1,
    *,
    n_probes: int = 32,
    max_passes: int = 20,
    standardize: bool = False,
    ddof: int = 1,
    memory: int | str | None = None,
    nan_policy: str = "raise",
    random_state: Any = None,
) -> TraceEstimate:
    """Estimate the sum of a function of the covariance's eigenvalues, by Hutchinson's method.

    Block Lanczos turns random probes into a quadrature rule, and the eigenvalues that converge
    count exactly. Passes stop once more of them would not help.

    Parameters
    ----------
    X : array, sparse matrix, Dask array, Zarr array or path, of shape (n, d)
        Rows are observations.
    function : float or callable, default 1
        A power, or a smooth function of an array of eigenvalues, such as ``numpy.log1p``. It is
        summed over all d of them. The power 1 is exact, and takes one pass.
    n_probes : int, default 32
        The sampling error falls with the root of this.
    max_passes : int, default 20
        The most passes over the data. Fewer are made if ``memory`` cannot hold their vectors.
    standardize : bool, default False
        Whether to take the correlation matrix instead.
    ddof : int, default 1
        The covariance divides by ``n - ddof``.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        Whether a row with NaN or infinity is an error, or is left out.
    random_state : int, optional
        The seed of the probes. The default is 0.

    Returns
    -------
    TraceEstimate
        With ``value``, ``standard_error`` and ``interval(confidence)``.
    """
    for name, count, least in (
        ("n_probes", n_probes, 2),
        ("max_passes", max_passes, _LEAST_STEPS + 1),
        ("ddof", ddof, 0),
    ):
        if not isinstance(count, Integral) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    of_values = _as_function(function)
    source, job, seed = open_source(X), Job.of(memory, nan_policy), seed_of(random_state)
    require_rows(source.shape[0], ddof)
    request, width = Request(bool(standardize), ddof), source.shape[1]
    if function == 1:
        exact = ImplicitCovariance(source, job, request, "Reading").total_variance
        return TraceEstimate(exact, _ROUNDING * exact, 0.0, n_probes, 1)

    with np.errstate(all="ignore"):
        at_zero = float(of_values(np.zeros(1))[0])
    if not np.isfinite(at_zero) and source.shape[0] <= width:
        raise _singular()
    lengths = range(max_passes - 1, _LEAST_STEPS - 1, -1)
    fitting = (n for n in lengths if lanczos_bytes(width, n_probes, n + 1) <= basis_budget(job))
    if not (most_steps := next(fitting, 0)):
        raise ValueError(too_large(lanczos_bytes(width, n_probes, _LEAST_STEPS + 1), job))
    announce(f"The trace estimate takes up to {most_steps + 1} passes over the data.")
    labels = pass_labels(most_steps + 1)
    covariance = ImplicitCovariance(source, job, request, next(labels))
    lanczos = covariance.lanczos(job, seed, n_probes, most_steps + 1, labels)
    history: list[float] = []
    for steps in range(1, most_steps + 1):
        value, sampling, truncation = _sum(lanczos, steps, of_values, at_zero, covariance)
        history.append(value)
        if not (np.isfinite(at_zero) or lanczos.exhausted):
            # No second rule brackets such a sum, so its own progress must say how far it is.
            truncation = 2 * abs(value - history[(steps - 1) // 2])
        if lanczos.exhausted or (steps > 2 and truncation <= _TRUNCATION_SHARE * sampling):
            break
    return TraceEstimate(value, sampling, truncation, n_probes, lanczos.steps + 1)


def _as_function(function: Any) -> Function:
    if callable(function):
        return lambda values: np.asarray(function(values), dtype=np.float64)
    if not (isinstance(function, Real) and np.isfinite(float(function))):
        raise ValueError(f"function must be a power or a callable, not {function!r}.")
    return lambda values: values ** float(function)


def _singular() -> ValueError:
    return ValueError(
        "The covariance is singular, and the function is not finite at 0. Shift it, as "
        "numpy.log1p does."
    )


def _sum(
    lanczos: Lanczos, steps: int, function: Function, at_zero: float, covariance: ImplicitCovariance
) -> tuple[float, float, float]:
    """Give the estimate after so many steps, its sampling error and its truncation bound."""
    ritz, width = lanczos.advance(steps), len(covariance.mean)
    m = lanczos.n_converged(ritz, _DEFLATION_TOLERANCE)
    rest = lanczos.quadrature(ritz, m)
    if np.isfinite(at_zero):
        base, share = at_zero, rest.gauss_share(covariance.largest_rank - m) / 2
    elif len(ritz.values) < lanczos.size or covariance.n_varying < width:
        raise _singular()
    else:
        base, share = float(function(ritz.values[-1:])[0]), 1.0
    # Measured from the base, the eigenvalues that no node stands for add nothing.
    exact, values = function(ritz.values[:m]) - base, function(rest.nodes) - base
    value = width * base + exact.sum() + (values @ rest.weights(share)).mean()
    if not np.isfinite(value):
        raise ValueError("The function is not finite at the covariance's eigenvalues.")
    sampling, truncation = rest.errors(values, share)
    return float(value), max(sampling, _ROUNDING * abs(float(value))), truncation
