"""The ``matrix-free`` route: block Lanczos on random probes, one pass for each step."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from hdmv.engine.matrix_free_covariance import (
    ImplicitCovariance,
    lanczos_bytes,
    pass_labels,
    seed_of,
)
from hdmv.engine.matrix_free_spectrum import MatrixFreeSpectrum
from hdmv.engine.plan import Job, size_text
from hdmv.engine.progress import announce
from hdmv.engine.spectrum import Request
from hdmv.io.source import Source
from hdmv.spectral.lanczos import Lanczos, Ritz

# Fewer probes serve where the basis of more would not fit.
_PROBES = (16, 8, 4)
_EXTRA_STEPS = 4
# How converged a pair must be to be deflated. The looser ones serve where the polynomial dips.
DEFLATION_TOLERANCES = (0.02, 0.1, 0.3)
# The rest of the memory is for blocks of data and for the deflated vectors.
_BASIS_SHARE, _VECTOR_SHARE = 0.7, 0.2
# No Ritz value reaches the eigenvalue that it approaches.
_TOP_MARGIN = 1.01
_BLOCKS_BEFORE_RESTART, _SPARE_PROBES, _MOST_PASSES = 8, 8, 300


def probes_for(width: int, job: Job, steps: int) -> int:
    """Give the most probes that the memory allows, or 0."""
    fitting = (n for n in _PROBES if lanczos_bytes(width, n, steps + 1) <= basis_budget(job))
    return next(fitting, 0)


def basis_budget(job: Job) -> float:
    """Give the memory that a Lanczos basis may take."""
    return _BASIS_SHARE * job.memory


def too_large(needed: int, job: Job, route: str = "matrix-free") -> str:
    """Say that a Lanczos basis of this size does not fit."""
    budget = needed / _BASIS_SHARE
    return (
        f"The {route} route needs {size_text(budget)} for its Lanczos vectors, and the memory "
        f"budget is {size_text(job.memory)}. Set memory='{math.ceil(budget / 1e8) / 10:g}GB', or "
        "use fewer columns."
    )


def obstacle_at(steps: int, width: int, job: Job, route: str) -> str | None:
    """Say why so many Lanczos steps do not fit in memory, if they do not."""
    if probes_for(width, job, steps):
        return None
    return too_large(lanczos_bytes(width, _PROBES[-1], steps + 1), job, route)


def obstacle(shape: tuple[int, ...], job: Job, request: Request) -> str | None:
    """Say why this route cannot take data of this shape, if it cannot."""
    return obstacle_at(_steps_for(request), shape[1], job, "matrix-free")


def _steps_for(request: Request) -> int:
    assert request.polynomial_terms is not None
    return request.polynomial_terms + _EXTRA_STEPS


def announce_fit(route: str, passes: int, source: Source) -> None:
    """Tell the user what a fit will cost, before it starts."""
    size = size_text(source.shape[0] * source.row_bytes)
    announce(f"The {route} fit takes up to {passes} passes over the data ({size}).")


def fit(source: Source, job: Job, request: Request) -> MatrixFreeSpectrum:
    """Estimate the spectrum of a source, well enough for the request's polynomial."""
    steps, seed = _steps_for(request), seed_of(request.random_state)
    n_probes, labels = probes_for(source.shape[1], job, steps), pass_labels(steps + 1)
    announce_fit("matrix-free", steps + 1, source)
    covariance = ImplicitCovariance(source, job, request, next(labels))
    lanczos = covariance.lanczos(job, seed, n_probes, steps + 1, labels)
    ritz = lanczos.advance(steps)
    record = {"n_passes": lanczos.steps + 1, "n_probes": n_probes, "seed": seed}
    most_terms = lanczos.dimension if lanczos.exhausted else steps - 1

    def spectrum_at(tolerance: float) -> MatrixFreeSpectrum:
        deflated, top = deflate(lanczos, ritz, tolerance, job)
        rest = lanczos.quadrature(ritz, len(deflated[0]))
        return MatrixFreeSpectrum(covariance, deflated, rest, top, most_terms, record)

    for tolerance in DEFLATION_TOLERANCES:
        spectrum = spectrum_at(tolerance)
        if request.rule is None or not spectrum.dips(spectrum.unchecked_gains(request)):
            return spectrum
        del spectrum
    return spectrum_at(DEFLATION_TOLERANCES[1])


def deflate(
    lanczos: Lanczos, ritz: Ritz, tolerance: float, job: Job
) -> tuple[tuple[np.ndarray, np.ndarray], float]:
    """Give the converged values and vectors that fit in memory, and a bound on the other values."""
    room = int(_VECTOR_SHARE * job.memory) // lanczos.basis[0].nbytes
    count = min(lanczos.n_converged(ritz, tolerance), room)
    bounds = (ritz.values + ritz.residuals)[count : count + lanczos.n_probes]
    top = _TOP_MARGIN * float(bounds.max(initial=ritz.values[-1]))
    return (ritz.values[:count], lanczos.vectors(ritz, count)), top


@dataclass(frozen=True, eq=False)
class LeadingPairs:
    """The largest eigenvalues of a covariance, with their vectors as columns."""

    n: int
    mean: np.ndarray
    scale: np.ndarray | None
    eigenvalues: np.ndarray
    vectors: np.ndarray
    total_variance: float
    #: Of the columns in their own units.
    variances: np.ndarray
    residuals: np.ndarray
    passes: int


def leading_pairs(
    source: Source, job: Job, request: Request, n_components: int, tolerance: float = 1e-6
) -> LeadingPairs:
    """Find the top eigenpairs by restarted block Lanczos, or all if the rank is lower.

    Each residual ends within ``tolerance`` of its eigenvalue, or at the level of rounding.
    """
    width, seed = source.shape[1], seed_of(request.random_state)
    n_probes = min(n_components + _SPARE_PROBES, width)
    # A restart holds the kept vectors twice.
    sizes = range(_BLOCKS_BEFORE_RESTART, 2, -1)
    fitting = (n for n in sizes if lanczos_bytes(width, n_probes, n + n // 2) <= basis_budget(job))
    if not (n_blocks := next(fitting, 0)):
        raise ValueError(too_large(lanczos_bytes(width, n_probes, 4), job))
    announce(f"Finding {n_components:,} components takes passes over the data until they converge.")
    labels = pass_labels(None)
    covariance = ImplicitCovariance(source, job, request, next(labels))
    lanczos = covariance.lanczos(job, seed, n_probes, n_blocks, labels)
    for steps in range(1, _MOST_PASSES):
        ritz = lanczos.advance(steps)
        values, residuals = ritz.values[:n_components], ritz.residuals[:n_components]
        # The first product only finds the data's span.
        if lanczos.exhausted or (steps > 1 and (residuals <= tolerance * values).all()):
            return LeadingPairs(
                covariance.n,
                covariance.mean,
                covariance.scale,
                values,
                lanczos.vectors(ritz, len(values)),
                covariance.total_variance,
                covariance.variances,
                residuals,
                steps + 1,
            )
        if lanczos.is_full:
            lanczos.restart(ritz, max(1, n_blocks // 2 - 1) * n_probes)
    raise ValueError(
        f"The top {n_components:,} components did not converge in {_MOST_PASSES} passes, because "
        "their eigenvalues lie too close to the next. Ask for fewer, or raise memory."
    )
