"""One pass that summarises the columns and draws rows for an iteration to work on.

The rows are drawn by number, so they do not depend on the chunking.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hdmv.engine.blocks import as_dask, reduce_rows
from hdmv.engine.cluster import active_client
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.spectrum import require_rows
from hdmv.io.source import ALL, ArraySource, RowNumbers, Source
from hdmv.kernels.columns import ColumnSummary, SummariseColumns

#: A step that changes a smaller share of a sample's rows only chases its noise.
SAMPLE_SLACK = 0.002
_SAMPLE_VALUES, _USUAL_ROWS, _ROWS_PER_COLUMN = 2**20, (2**14, 2**16), 20
# A sample is held beside a subset of itself, and beside the blocks of a pass.
_COPIES_IN_THE_BUDGET = 4
_PIECE_BYTES, _MOST_BYTES_LOADED = 2**23, 2**27


def sample_size(width: int) -> int:
    """Give a number of rows from which a covariance of this width is well estimated."""
    return max(int(np.clip(_SAMPLE_VALUES // width, *_USUAL_ROWS)), _ROWS_PER_COLUMN * width)


def rows_that_fit(width: int, job: Job) -> int:
    """Give the most rows that a sample may hold in memory, beside a few values for each."""
    return job.memory // (_COPIES_IN_THE_BUDGET * 8 * (width + 2))


def spreads(columns: ColumnSummary) -> np.ndarray:
    """Give each column's standard deviation. A constant column gets its size, or else 1."""
    sizes = np.where(columns.mean != 0, np.abs(columns.mean), 1.0)
    return np.where(columns.squares > 0, np.sqrt(columns.squares / columns.n), sizes)


def survey(
    source: Source,
    job: Job,
    size: int = 0,
    seed: int = 0,
    summarise: Any = None,
    as_stored: bool = False,
) -> tuple[Any, Source]:
    """Summarise the complete rows, and give about ``size`` of them, or all if there are fewer.

    If the sample fits, it is in memory and must not be changed. It is dense float64, unless
    ``as_stored``. Else it is a view of the source, which may include incomplete rows. The summary
    is a `ColumnSummary`, or what ``summarise`` gives.
    """
    n_rows, width = source.shape
    wanted = min(size, n_rows)
    held = wanted <= rows_that_fit(width, job)
    gather = _Gather(summarise or SummariseColumns(), _draw(n_rows, wanted * held, seed))
    columns, parts = gather.run(source, job, wanted * held)
    if not columns.n:
        require_rows(0, 0)
    enlarged = min(n_rows, wanted * n_rows // columns.n)
    is_short = enlarged > 2 * wanted  # Most rows are incomplete, which leaves too few.
    if not held:
        return columns, RowSubset(source, _draw(n_rows, enlarged if is_short else wanted, seed))
    if is_short:
        gather = _Gather(gather.summarise, _draw(n_rows, enlarged, seed))
        columns, parts = gather.run(source, job, wanted)
    if source.sparse:
        from scipy.sparse import vstack

        rows = vstack(parts, format="csr")
        return columns, ArraySource(rows if as_stored else rows.astype(np.float64).toarray())
    dtype = source.dtype if as_stored else np.float64
    if sum(map(len, parts)) == n_rows and _is_plain_array(source):
        values = np.ascontiguousarray(source.read(ALL), dtype).view()
        values.flags.writeable = False
        return columns, ArraySource(values)
    return columns, ArraySource(np.concatenate([np.empty((0, width), dtype), *parts], dtype=dtype))


def in_memory(source: Source, job: Job) -> Source:
    """Read small dense data once, for an iteration that would read them often. Others stay put."""
    is_small = source.shape[0] * source.row_bytes <= min(
        job.memory // (2 * _COPIES_IN_THE_BUDGET), _MOST_BYTES_LOADED
    )
    if isinstance(source, ArraySource) or source.sparse or active_client() or not is_small:
        return source
    values = source.read(ALL) if source.in_memory else as_dask(source, job).compute()
    return ArraySource(values).changed(columns=source.columns)


def _is_plain_array(source: Source) -> bool:
    return isinstance(source, ArraySource) and type(source.values) is np.ndarray


def subset(rows: Source, chosen: np.ndarray) -> Source:
    """Give those rows of a sample from `survey` that a mask or their rising numbers choose."""
    if isinstance(rows, RowSubset):
        return RowSubset(rows.whole, rows.numbers[chosen])
    numbers = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
    return ArraySource(rows.read(ALL).take(numbers, axis=0))


class RowSubset(Source):
    """The rows of a source that have the given, rising, numbers."""

    def __init__(self, whole: Source, numbers: np.ndarray) -> None:
        self.whole, self.numbers = whole, numbers
        self.shape, self.dtype = (len(numbers), whole.shape[1]), whole.dtype
        self.chunks, self.sparse, self.in_memory = whole.chunks, whole.sparse, whole.in_memory

    @property
    def row_bytes(self) -> int:
        return self.whole.row_bytes

    def locations(self) -> list[str]:
        return self.whole.locations()

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        numbers, band = self.numbers[rows], max(1, self.chunks[0])
        if not len(numbers):
            return self.whole.read(slice(0, 0), columns)
        height = band * max(1, _PIECE_BYTES // (band * self.row_bytes))
        edges = [0, *(np.flatnonzero(np.diff(numbers // height)) + 1), len(numbers)]
        pieces = []
        for start, stop in pairwise(edges):
            span = slice(int(numbers[start]), int(numbers[stop - 1]) + 1)
            pieces.append(self.whole.read(span, columns)[numbers[start:stop] - span.start])
        if self.sparse:
            from scipy.sparse import vstack

            return vstack(pieces, format="csr")
        return np.concatenate(pieces)


def _draw(n_rows: int, size: int, seed: Any) -> np.ndarray:
    if size == n_rows:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(seed).choice(n_rows, size, replace=False, shuffle=False))


@dataclass(frozen=True, eq=False)
class _Gather:
    summarise: Callable[[Any, np.ndarray], Any]
    numbers: np.ndarray
    checks_values = accepts_sparse = True

    def run(self, source: Source, job: Job, n_held: int) -> tuple[Any, list[np.ndarray]]:
        width = source.shape[1]
        return reduce_rows(
            source,
            self,
            job,
            merge=lambda first, second: (first[0] + second[0], first[1] + second[1]),
            along=[RowNumbers(source.shape[0])],
            footprint=Footprint(per_task=64 * width, shared=n_held * width * source.dtype.itemsize),
            label="Sampling",
        )

    def __call__(self, block: Any, present: np.ndarray) -> tuple[Any, list[np.ndarray]]:
        summary = self.summarise(block, present)
        if not len(present):
            return summary, []
        start, stop = np.searchsorted(self.numbers, [present[0], present[-1] + 1])
        wanted = self.numbers[start:stop]
        if present[-1] - present[0] >= len(present):  # Some rows are omitted.
            places = np.searchsorted(present, wanted)
            rows = block[places[present[places] == wanted]]
        else:
            rows = block if len(wanted) == len(present) else block[wanted - present[0]]
        return summary, [rows]
