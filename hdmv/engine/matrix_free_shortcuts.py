"""Fit the polynomial to a stand-in for the spectrum, and apply it to the full data.

The stand-ins are those of section 5.3.3 of O'Riordan's thesis: a random projection, a sample of
the variables, or a Marchenko-Pastur law. None has the data's scale, and a polynomial explodes
beyond the eigenvalues it was fitted to. So a few Lanczos steps find the true top of the spectrum,
and the stand-in is scaled to the exact trace and given nodes up to that top.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.matrix_free import (
    DEFLATION_TOLERANCES,
    announce_fit,
    deflate,
    obstacle_at,
    probes_for,
)
from hdmv.engine.matrix_free_covariance import (
    ImplicitCovariance,
    pass_labels,
    seed_of,
)
from hdmv.engine.matrix_free_spectrum import MatrixFreeSpectrum
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import Request
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import centred_tiles

_STEPS = 3
_SKETCH_WIDTH, _SKETCH_MATRICES = 1024, 8
_LAW_NODES, _GUARD_NODES = 256, 64


class ProjectedSpectrum(MatrixFreeSpectrum):
    """Nodes from a sparse random projection."""

    route = "projection"


class SampledSpectrum(MatrixFreeSpectrum):
    """Nodes from a sample of the variables."""

    route = "sample"


class MarchenkoPasturSpectrum(MatrixFreeSpectrum):
    """Nodes from the law of uncorrelated variables of one variance."""

    route = "marchenko-pastur"


SHORTCUTS = {
    kind.route: kind for kind in (ProjectedSpectrum, SampledSpectrum, MarchenkoPasturSpectrum)
}


def obstacle(shape: tuple[int, ...], job: Job, request: Request) -> str | None:
    """Say why a shortcut cannot take data of this shape, if it cannot."""
    return obstacle_at(_STEPS, shape[1], job, request.route)


def fit(source: Source, job: Job, request: Request) -> MatrixFreeSpectrum:
    """Give the stand-in spectrum that ``request.route`` names. Its cost is the same for any k."""
    kind, seed = SHORTCUTS[request.route], seed_of(request.random_state)
    sketches = kind is not MarchenkoPasturSpectrum
    passes = 1 + sketches + _STEPS
    announce_fit(kind.route, passes, source)
    labels, n_probes = pass_labels(passes), probes_for(source.shape[1], job, _STEPS)
    covariance = ImplicitCovariance(source, job, request, next(labels))
    if sketches:
        nodes = _sketch_eigenvalues(covariance, job, seed, kind is SampledSpectrum, next(labels))
    lanczos = covariance.lanczos(job, seed, n_probes, _STEPS + 1, labels)
    ritz = lanczos.advance(_STEPS)
    deflated, top = deflate(lanczos, ritz, DEFLATION_TOLERANCES[0], job)
    m = len(deflated[0])
    measured = lanczos.quadrature(ritz, m)
    rest = measured.nodes, measured.gauss.mean(axis=1)
    if not lanczos.exhausted and (not sketches or len(nodes) > m):
        shape = (
            (nodes[m:], np.ones(len(nodes) - m))
            if sketches
            else _marchenko_pastur(covariance.n_varying / (covariance.n - 1))
        )
        trace = covariance.total_variance - deflated[0].sum()
        squares = rest[1] @ (rest[0] / top) ** 2
        shares, counts = _rescaled(shape, covariance.largest_rank - m, trace / top, squares)
        rest = top * shares, counts
    record = {"n_passes": 1 + sketches + lanczos.steps, "n_probes": n_probes, "seed": seed}
    return kind(covariance, deflated, rest, top, _GUARD_NODES, record)


def _rescaled(
    shape: tuple[np.ndarray, np.ndarray], count: int, trace: float, squares: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give nodes in (0, 1] with the data's count and trace, and guards that reach up to 1.

    The guards supply what the stand-in lacks of the sum of squares, and at least one eigenvalue.
    """
    nodes, weights = shape
    weights = weights * max(count, 1) / weights.sum()
    nodes = nodes * trace / (weights @ nodes)
    guards = np.linspace(1, 0, _GUARD_NODES, endpoint=False)
    guard_weights = guards**-2 / _GUARD_NODES
    guard_weights *= np.clip(squares - weights @ nodes**2, 1, None)
    guard_trace = guard_weights @ guards
    nodes = np.minimum(nodes * max(1 - guard_trace / trace, 0.5), 1)
    nodes, weights = np.append(guards, nodes), np.append(guard_weights, weights)
    order = np.argsort(-nodes, kind="stable")
    return nodes[order], weights[order]


def _marchenko_pastur(ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Give nodes and weights for the law's non-zero part, up to their scales."""
    angles = np.linspace(0, np.pi, _LAW_NODES + 2)[1:-1]
    nodes = 1 + ratio + 2 * np.sqrt(ratio) * np.cos(angles)
    return nodes, np.sin(angles) ** 2 / nodes


def _sketch_eigenvalues(
    covariance: ImplicitCovariance, job: Job, seed: int, samples: bool, label: str
) -> np.ndarray:
    """Give the non-zero eigenvalues of some columns, or of sums of all with random signs."""
    from scipy.sparse import csr_array

    rng = np.random.default_rng([seed, 1])
    columns = rng.permutation(np.flatnonzero(covariance.variances))
    affordable = int(np.sqrt(job.memory / (2 * 8 * _SKETCH_MATRICES)))
    width = min(_SKETCH_WIDTH, affordable, len(columns))
    columns = columns[:width] if samples else columns
    factors = rng.choice([-1.0, 1.0], len(columns))
    if covariance.scale is not None:
        factors /= covariance.scale[columns]
    places = columns, np.arange(len(columns)) % width
    sketch = _Sketch(covariance.mean, csr_array((factors, places), (len(covariance.mean), width)))
    footprint = Footprint(per_row=3 * 8 * width, per_task=3 * 8 * width**2, shared=8 * width**2)
    found = reduce_rows(covariance.training.source, sketch, job, footprint=footprint, label=label)
    values = np.linalg.eigvalsh(found.scatter)[::-1]
    return values[values > 1e-10 * values[0]]


@dataclass(frozen=True, eq=False)
class _Sketch:
    """The block function that gives the moments of ``block @ matrix``."""

    mean: np.ndarray
    matrix: Any
    accepts_sparse = True

    def __call__(self, block: Any) -> Moments:
        if not isinstance(block, np.ndarray):
            return block_moments((block @ self.matrix).toarray())
        reduced = np.empty((len(block), self.matrix.shape[1]))
        for first in range(0, len(block), 16):  # Few rows keep SciPy's transposed copy in cache.
            for _, tile in centred_tiles(block[first : first + 16], self.mean, reduced.dtype):
                reduced[first : first + 16] = tile @ self.matrix
        return block_moments(reduced)
