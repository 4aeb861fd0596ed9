"""The distance from each row of one source to each row of another."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine.blocks import as_dask, map_rows
from hdmv.engine.linear import MatrixOperator
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import Operator
from hdmv.engine.threads import mapping, threads_for
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import ALL, ArraySource, Source, unmasked
from hdmv.kernels.blas import one_blas_thread
from hdmv.kernels.pairwise import DistancesTo

# A square block of a lazy result then takes 32 MB.
_BLOCK_SIDE, _BAND = 2048, 256


def pairwise(first: Source, second: Source, embedding: Operator, job: Job) -> Any:
    """Give the Euclidean distances between embedded rows: lazy if either source is."""
    dtype = np.result_type(output_dtype(first.dtype), output_dtype(second.dtype))
    matrix = embedding.exact.matrix if isinstance(embedding, MatrixOperator) else None
    if first.lazy or second.lazy:
        return _lazy_pairwise(first, second, embedding, job, matrix, dtype)
    rows = embedding(_in_float64(first), job)
    if second is first:
        return _between_all(rows, first.read(ALL), job, matrix, dtype)
    others = embedding(_in_float64(second), job)
    return map_rows(
        ArraySource(rows),
        DistancesTo(others, second.read(ALL), matrix),
        job,
        (len(others),),
        dtype,
        along=[first],
        footprint=Footprint(per_row=8),
        check=False,
    )


def _between_all(rows: np.ndarray, raw: Any, job: Job, matrix: Any, dtype: np.dtype) -> np.ndarray:
    """Measure each pair once, so that the result is exactly symmetric."""
    out = np.empty((len(rows), len(rows)), dtype)

    def fill(top: int) -> None:
        band, below = slice(top, top + _BAND), slice(top + _BAND, None)
        DistancesTo(rows[top:], raw[top:], matrix)(rows[band], out[band, top:], raw[band])
        out[below, band] = out[band, below].T
        out[band, band] = np.minimum(out[band, band], out[band, band].T)

    tops = range(0, len(rows), _BAND)
    n_threads = min(threads_for(out.size * rows.shape[1] // 8, job), max(1, len(tops)))
    with one_blas_thread(), mapping(n_threads) as mapped:
        list(mapped(fill, tops))
    return out


def _lazy_pairwise(
    first: Source,
    second: Source,
    embedding: Operator,
    job: Job,
    matrix: np.ndarray | None,
    dtype: np.dtype,
) -> Any:
    import dask
    import dask.array as da

    def located(source: Source, most_rows: int) -> tuple[Any, Any]:
        embedded = embedding(_in_float64(source.streamed()), job)
        most_rows = max(1, min(most_rows, _BLOCK_SIDE**2 // source.shape[1]))
        if max(embedded.chunks[0]) > most_rows:
            embedded = embedded.rechunk({0: most_rows})
        embedded = embedded.rechunk({1: -1})
        return embedded, as_dask(source, job).rechunk({0: embedded.chunks[0], 1: -1})

    others, raw_others = located(second, _BLOCK_SIDE)
    rows, raw = located(first, _BLOCK_SIDE**2 // max(1, *others.chunks[0]))
    operands = rows, "ie", raw, "id", others, "je", raw_others, "jd"
    shared = dask.delayed((matrix, dtype), traverse=False), None
    meta = np.empty((0, 0), dtype)
    return da.blockwise(
        _block, "ij", *operands, *shared, concatenate=True, align_arrays=False, meta=meta
    )


def _block(rows: Any, raw: Any, others: Any, raw_others: Any, shared: tuple[Any, Any]) -> Any:
    matrix, dtype = shared
    out = np.empty((len(rows), len(others)), dtype)
    if out.size:
        with one_blas_thread():
            DistancesTo(others, unmasked(raw_others), matrix)(rows, out, unmasked(raw))
    return out


def _in_float64(source: Source) -> Source:
    """Give the same rows in float64, so that their embedding keeps near points apart."""
    if source.dtype == FLOAT64:
        return source
    if isinstance(source, DaskSource):
        return DaskSource(source.array.astype(FLOAT64))
    return _Widened(source)


class _Widened(Source):
    def __init__(self, inner: Source) -> None:
        self.inner, self.dtype = inner, FLOAT64
        for name in ("shape", "chunks", "location", "columns", "in_memory", "lazy", "sparse"):
            setattr(self, name, getattr(inner, name))

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        return self.inner.read(rows, columns).astype(FLOAT64)

    def locations(self) -> list[str]:
        return self.inner.locations()
