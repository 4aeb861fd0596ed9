"""A covariance that is never formed: one pass for its columns, then one for each product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, relative_rounding
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.matrix_free_training import TrainingData
from hdmv.engine.plan import Footprint, Job, plan_rows
from hdmv.engine.spectrum import Request, require_rows
from hdmv.engine.step import ReduceStep
from hdmv.io.source import RowNumbers, Source
from hdmv.kernels.columns import ColumnSummary, SummariseColumns
from hdmv.kernels.products import ARRAYS_IN_A_PRODUCT, ScatterProduct
from hdmv.spectral.decompose import noise_floor, varying_columns
from hdmv.spectral.lanczos import Lanczos
from hdmv.storable import Storable

_COLUMN_ARRAYS = 10


def seed_of(random_state: Any) -> int:
    """Give the seed of a fit. None means 0, so that a fit can be repeated by default."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    if random_state is None or (isinstance(random_state, Integral) and int(random_state) >= 0):
        return int(random_state or 0)
    raise ValueError(
        f"random_state must be None, a whole number from 0 up or a generator, not {random_state!r}."
    )


def pass_labels(total: int | None) -> Iterator[str]:
    """Name the passes of a fit for the progress display."""
    return (f"Fitting, pass {i}" + (f" of {total}" if total else "") for i in count(1))


def lanczos_bytes(width: int, n_probes: int, n_blocks: int) -> int:
    """Give the memory of a Lanczos basis, with the arrays of one step and one task."""
    return 8 * width * (min(n_blocks * n_probes, width) + (4 + ARRAYS_IN_A_PRODUCT) * n_probes)


class ImplicitCovariance(Storable):
    """The covariance of a source's columns, after any standardisation.

    Attributes
    ----------
    variances : ndarray of shape (d,)
        In the columns' own units, and 0 where they are constant.
    total_variance : float
        The exact trace.
    floor : ndarray of shape (d,)
        Each column's share of the largest eigenvalue that rounding the stored values could make.
    """

    def __init__(self, source: Source, job: Job, request: Request, label: str) -> None:
        fingerprint = source.fingerprint()
        summary = _summarise(source, job, label)
        require_rows(summary.n, request.ddof)
        self.training = TrainingData(source, summary, fingerprint)
        self.n, self.mean, self.ddof = summary.n, summary.mean, request.ddof
        variances = summary.squares / (self.n - self.ddof)
        magnitudes = np.hypot(self.mean, np.sqrt(variances))
        rounding = (relative_rounding(source.dtype) * magnitudes) ** 2 / 12
        varying = varying_columns(variances, rounding)
        self.variances, self.n_varying = variances * varying, int(varying.sum())
        self.scale = np.where(varying, np.sqrt(variances), 1.0) if request.standardize else None
        squared = self._factors() ** 2
        self.total_variance = float(variances @ squared)
        self.floor = noise_floor(rounding, self.n) * squared

    @property
    def largest_rank(self) -> int:
        """The rank of data in general position, which stands in for the unknown one."""
        return min(self.n - 1, self.n_varying)

    def _factors(self) -> np.ndarray:
        return (self.variances > 0) / (1.0 if self.scale is None else self.scale)

    def _on_training(self, job: Job) -> Job:
        return replace(job, nan_policy="omit" if self.n < self.training.shape[0] else "raise")

    def times(
        self, vectors: np.ndarray, job: Job, label: str | None, held: int = 0, stretch: float = 1.0
    ) -> np.ndarray:
        """Multiply columns by ``stretch`` times the covariance, with ``held`` bytes in other use.

        With a label the pass is spread over the workers. With None the calling task makes it.
        """
        factors = self._factors()[:, None]
        # Stretching first keeps the product in range, whatever the data's units.
        scaled = np.multiply(vectors, stretch * factors, out=block_buffer(vectors.shape, FLOAT64))
        function, job = ScatterProduct(self.mean, scaled), self._on_training(job)
        if label is None:
            product = block_buffer(vectors.shape, FLOAT64)
            product[:] = 0
            adding = _Adding(function, product, checks_values=job.nan_policy == "raise")
            _reduce_here(self.training.source, adding, job, lambda *_: None)
        else:
            footprint = Footprint(per_task=ARRAYS_IN_A_PRODUCT * scaled.nbytes, shared=held)
            source = self.training.source
            product = reduce_rows(source, function, job, footprint=footprint, label=label)
        return np.multiply(product, factors / (self.n - self.ddof), out=scaled)

    def verify(self, job: Job, label: str | None) -> None:
        """Refuse to go on if the training data have changed or gone. See `times` for ``label``."""
        job = replace(job, nan_policy="omit")
        self.training.verify(lambda: _summarise(self.training.source, job, label))

    def lanczos(
        self, job: Job, seed: int, n_probes: int, n_blocks: int, labels: Iterator[str]
    ) -> Lanczos:
        """Start from random signs a Krylov space with room for ``n_blocks``. A step is a pass."""
        width = len(self.mean)
        signs = np.random.default_rng(seed).integers(0, 2, (n_probes, width), np.int8) * 2 - 1
        held = lanczos_bytes(width, n_probes, n_blocks) - 8 * width * n_probes * ARRAYS_IN_A_PRODUCT
        return Lanczos(
            lambda rows: self.times(rows.T, job, next(labels), held).T,
            signs * (self.variances > 0).astype(FLOAT64),
            n_blocks * n_probes,
            self.floor,
        )


@dataclass(frozen=True, eq=False)
class _Adding:
    """Adds each block's product to one total. Incomplete rows must be left out beforehand."""

    function: ScatterProduct
    total: np.ndarray
    checks_values: bool
    accepts_sparse = True

    def __call__(self, block: Any) -> None:
        self.function.add(block, self.total)


def _summarise(source: Source, job: Job, label: str | None) -> ColumnSummary:
    numbers = [RowNumbers(source.shape[0])]
    if label is None:
        return _reduce_here(source, SummariseColumns(), job, ColumnSummary.__add__, numbers)
    footprint = Footprint(per_task=_COLUMN_ARRAYS * 8 * source.shape[1])
    return reduce_rows(
        source, SummariseColumns(), job, along=numbers, footprint=footprint, label=label
    )


def _reduce_here(source: Source, function: Any, job: Job, merge: Any, along: Any = ()) -> Any:
    """Do as `reduce_rows` does, block after block in this thread."""
    step = ReduceStep(function, [source, *along], job.nan_policy, source.columns, merge)
    n_rows = source.shape[0]
    size = plan_rows(source, replace(job, threads=1), Footprint()).rows
    total = step(0, size)
    for start in range(size, n_rows, size):
        total = merge(total, step(start, min(start + size, n_rows)))
    return total
