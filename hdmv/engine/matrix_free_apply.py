"""Apply a polynomial in an implicit covariance to rows, by Chebyshev's three-term recurrence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine.blocks import map_rows
from hdmv.engine.matrix_free_covariance import ImplicitCovariance
from hdmv.engine.plan import Footprint, Job, size_text
from hdmv.engine.progress import announce
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import Source
from hdmv.kernels.products import add_multiple, chebyshev_step

# The arrays of one batch: the recurrence's, the product's, and a centred tile of training rows.
_ARRAYS = 9
_ARRAY_BYTES = 2**25
# A wide batch repays reading and centring. Sparse rows in memory cost neither, and want cache.
_WIDE_BATCH, _NARROW_BATCH = 256, 16


@dataclass(frozen=True, eq=False)
class PolynomialOperator:
    """Given gains on the deflated vectors, and a Chebyshev series over ``[0, top]`` on the rest.

    "forward" maps centred rows, "backward" maps back into the data's units, and "form" gives
    the quadratic form of centred rows.
    """

    covariance: ImplicitCovariance
    scale: np.ndarray | None
    vectors: np.ndarray
    gains: np.ndarray
    series: np.ndarray
    top: float
    kind: Literal["forward", "backward", "form"]

    @property
    def passes(self) -> int:
        """The passes over the training data for one batch of rows."""
        return len(self.series) // 2 if self.kind == "form" else len(self.series) - 1

    def __call__(self, source: Source, job: Job) -> Any:
        training, (n_rows, width) = self.covariance.training.source, source.shape
        is_graph = isinstance(training, DaskSource)
        if not (is_graph and source.lazy):
            self.covariance.verify(job, "Checking the training data")
        row_bytes = _ARRAYS * 8 * width
        shared = self.vectors.nbytes
        widest = _NARROW_BATCH if training.sparse and training.in_memory else _WIDE_BATCH
        affordable = (job.memory - shared) // (3 * job.threads * row_bytes)
        batch = max(1, min(widest, _ARRAY_BYTES // (8 * width), affordable, n_rows))
        if self.passes:
            total = self.passes * -(-n_rows // batch)
            announce(
                f"Applying the polynomial takes {total:,} passes over the training data "
                f"({size_text(training.shape[0] * training.row_bytes)}): {self.passes} for every "
                f"{batch:,} rows."
            )
        # Batches share out the threads, unless there is only one or Dask holds the data.
        spread = is_graph or (n_rows <= batch and not source.lazy)
        function = _Batches(self, job, batch, "Applying" if spread else None, source.lazy)
        footprint = Footprint(row_bytes, batch * row_bytes, shared)
        if self.kind == "form":
            return map_rows(source, function, job, (), FLOAT64, footprint=footprint)
        dtype = output_dtype(source.dtype)
        return map_rows(source, function, job, (width,), dtype, footprint=footprint)


@dataclass(frozen=True, eq=False)
class _Batches:
    """The block function. A batch of rows becomes the columns of a d x b array."""

    operator: PolynomialOperator
    job: Job
    size: int
    label: str | None
    #: A lazy result may be computed long after the training data were last checked.
    verifies: bool
    accepts_sparse = True

    def __call__(self, block: Any, out: np.ndarray) -> None:
        if self.verifies:
            self.operator.covariance.verify(self.job, self.label)
        for first in range(0, len(out), self.size):
            rows = block[first : first + self.size]
            out[first : first + self.size] = self._apply(rows).T

    def _apply(self, rows: Any) -> np.ndarray:
        operator, covariance = self.operator, self.operator.covariance
        columns = block_buffer(rows.shape[::-1], FLOAT64)
        if isinstance(rows, np.ndarray):
            columns[:] = rows.T
        else:
            rows.T.astype(FLOAT64).toarray(out=columns)
        if operator.kind != "backward":
            columns -= covariance.mean[:, None]
            if operator.scale is not None:
                columns /= operator.scale[:, None]
        scores = self._deflate(columns)
        if operator.kind == "form":
            return operator.gains @ scores**2 + np.maximum(self._form(columns), 0)
        total = block_buffer(columns.shape, FLOAT64)
        np.matmul(operator.vectors, operator.gains[:, None] * scores, out=total)
        for coefficient, (_, term) in zip(operator.series, self._terms(columns), strict=False):
            add_multiple(coefficient, term, total)
        if operator.kind == "backward":
            if operator.scale is not None:
                total *= operator.scale[:, None]
            total += covariance.mean[:, None]
        return total

    def _deflate(self, columns: np.ndarray) -> np.ndarray:
        """Take the deflated directions out of ``columns``, and give their scores."""
        vectors = self.operator.vectors
        scores = vectors.T @ columns
        if len(scores):
            columns -= np.matmul(vectors, scores, out=block_buffer(columns.shape, FLOAT64))
        return scores

    def _terms(self, columns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each Chebyshev polynomial applied to ``columns``, after the one before it."""
        previous, current, weight = block_buffer(columns.shape, FLOAT64), columns, 1.0
        previous[:], stretch = 0, 2 / self.operator.top
        while True:
            yield previous, current
            product = self.operator.covariance.times(current, self.job, self.label, stretch=stretch)
            chebyshev_step(product, current, previous, weight)
            self._deflate(previous)
            previous, current, weight = current, previous, 2.0

    def _form(self, columns: np.ndarray) -> np.ndarray:
        # T[2j] = 2 T[j]^2 - T[0] and T[2j-1] = 2 T[j] T[j-1] - T[1], which halves the passes.
        series = self.operator.series
        forms: list[np.ndarray] = []
        for previous, current in self._terms(columns):
            pairs = [(previous, current), (current, current)] if forms else [(current, current)]
            for pair in pairs:
                inner = np.einsum("jv,jv->v", *pair)
                forms.append(inner if len(forms) < 2 else 2 * inner - forms[len(forms) % 2])
            if len(forms) >= len(series):
                break
        return series @ np.array(forms[: len(series)])
