"""Sources whose rows come in consecutive pieces: several files, or the parts of one."""

from __future__ import annotations

import threading
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.io.columns import match_columns
from hdmv.io.source import ALL, GridSource, Index, Source

_RECENT = threading.local()


class EmptyTableError(ValueError):
    """A table has no rows. Among several files, such a one is passed over."""


def _overlaps(edges: Sequence[int], rows: slice) -> Iterator[tuple[int, slice]]:
    """Yield each piece that meets a range of rows, with the range inside that piece."""
    start, stop, _ = rows.indices(edges[-1])
    while start < stop:
        i = bisect_right(edges, start) - 1
        yield i, slice(start - edges[i], min(stop, edges[i + 1]) - edges[i])
        start = edges[i + 1]


def _joined(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    out = block_buffer((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
    return np.concatenate(parts, out=out)


class TableSource(Source):
    """A table that is decoded a piece at a time. A subclass implements `_decode` and `_reopen`."""

    #: The names of all the table's columns, used or not.
    header: Sequence[str] | None
    #: The names or positions of the columns that are read.
    chosen: Sequence[str | int]
    #: The names of the columns that were left out for having no values.
    empty: Sequence[str] = ()

    def _set_pieces(self, sizes: Sequence[int], width: int) -> None:
        self.edges = [0, *accumulate(sizes)]
        self.shape, self.chunks = (self.edges[-1], width), (max([1, *sizes]), width)
        self._token = uuid.uuid4()

    def _decode(self, piece: int) -> np.ndarray:
        raise NotImplementedError

    def _reopen(self, positions: Sequence[int]) -> Source:
        """Open other columns of the same table."""
        raise NotImplementedError

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        parts = [self._piece(i)[inside, columns] for i, inside in _overlaps(self.edges, rows)]
        return _joined(parts or [np.empty((0, self.shape[1]))[:, columns]], self.dtype)

    def _piece(self, i: int) -> np.ndarray:
        # Blocks smaller than a piece would otherwise each decode all of it.
        if getattr(_RECENT, "key", None) != (self._token, i):
            _RECENT.values, _RECENT.key = self._decode(i), (self._token, i)
        return _RECENT.values

    def with_columns(self, names: Sequence[str]) -> Source:
        if self.header is None or self.columns is None or set(names) <= set(self.columns):
            return super().with_columns(names)
        return self._reopen(match_columns(self.header, names)).changed(
            location=self.location,
            files=self.files,
            options=self.options | {"columns": list(names)},
        )


class Concatenation(GridSource):
    """The rows of several sources, one after another."""

    def __init__(self, parts: Sequence[Source]) -> None:
        first = parts[0]
        self.inherit(first)
        self.parts = [_like(first, part) for part in parts]
        self.edges = [0, *accumulate(part.shape[0] for part in parts)]
        self.shape = (self.edges[-1], *first.shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.chunks = max(part.chunks for part in parts)
        self.files = [file for part in parts for file in part.files]
        # Coordinates describe one file alone.
        self.labels = Source.labels

    @property
    def n_stored(self) -> int:
        return sum(part.n_stored for part in self.parts)

    def with_columns(self, names: Sequence[str]) -> Source:
        if self.columns is None or list(self.columns) == list(names):
            return self
        return Concatenation([part.with_columns(names) for part in self.parts]).changed(
            location=self.location,
            files=self.files,
            options=self.options | {"columns": list(names)},
        )

    def part(self, index: Index) -> Any:
        overlaps = list(_overlaps(self.edges, index[0])) or [(0, slice(0, 0))]
        parts = [self.parts[i].part((inside, *index[1:])) for i, inside in overlaps]
        if self.sparse:
            from scipy.sparse import vstack

            return vstack(parts, format="csr", dtype=self.dtype)
        return _joined(parts, self.dtype)


def _like(first: Source, part: Source) -> Source:
    """Give a part the columns of the first, or refuse it."""
    if first.columns and part.columns and sorted(first.columns) == sorted(part.columns):
        part = part.with_columns(first.columns)
    if (part.shape[1:], part.sparse) != (first.shape[1:], first.sparse) or not part.shape:
        raise ValueError(
            f"{part.location} has the shape {part.shape} and {first.location} has {first.shape}. "
            "Files that are read together must differ only in their number of rows."
        )
    if part.columns != first.columns:
        raise ValueError(f"{part.location} and {first.location} have different column names.")
    return part
