"""Dask arrays as sources, and the stored data that a lazy array depends on."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hdmv.io.source import ALL, ArraySource, Source, mapped_file, unmasked

#: The source behind each array from `hdmv.read`, by the array's name. Going back to it lets the
#: engine choose its own blocks, and keeps the source's labels.
SOURCE_OF_ARRAY: WeakValueDictionary[str, Source] = WeakValueDictionary()
_VALUES_IN_A_SPARSE_CHUNK = 2**20


class DaskSource(Source):
    """A Dask array. The engine takes its blocks from its graph, and `read` computes a part."""

    def __init__(self, array: Any) -> None:
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        self.array = array
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunksize
        self.sparse = hasattr(array._meta, "tocsr")

    def holding(self, array: Any) -> DaskSource:
        """Give this source's labels to an array that is made from its own."""
        return self.changed(array=array, shape=array.shape, chunks=array.chunksize)

    def _take(self, positions: Sequence[int]) -> Source:
        leading = [ALL] * (self.feature_axis % len(self.shape))
        return self.holding(self.array[*leading, list(positions)])

    @property
    def n_stored(self) -> int:
        size = math.prod(self.shape)
        if not self.sparse:
            return size
        # Counting would compute the array, so each chunk is taken to be of a usual size.
        return min(size, self.array.numblocks[0] * _VALUES_IN_A_SPARSE_CHUNK)

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        return unmasked(self.array[(rows, columns)[: len(self.shape)]].compute())

    def fingerprint(self) -> None:
        """Give None: the files say nothing of what the graph does with them."""

    def locations(self) -> list[str]:
        return [*super().locations(), *stored_inputs(self.array.dask)]

    def row_edges(self, n_rows: int) -> list[int]:
        """Give block edges about ``n_rows`` apart, joining small chunks and cutting large ones."""
        edges, previous = [0], 0
        for edge in accumulate(self.array.chunks[0]):
            if edge - edges[-1] > n_rows and previous > edges[-1]:
                edges.append(previous)
            edges.extend(range(edges[-1] + n_rows, edge, n_rows))
            previous = edge
        return [*edges, previous] if previous else edges

    def row_blocks(self, edges: list[int]) -> Any:
        """Give the array in full-width blocks between the given edges."""
        return self.array.rechunk((tuple(np.diff(edges).tolist()), *self.shape[1:]))


def stored_inputs(holder: Any) -> list[str]:
    """List the stored arrays that a task graph or a model holds, in its closures too."""
    return sorted({place for source in _walk(holder) for place in source.locations()})


def stored_sources(holder: Any) -> list[Source]:
    """Give those stored arrays as sources, which can say whether they have changed."""
    return [source for source in _walk(holder) if source.locations()]


def _walk(holder: Any) -> Iterator[Source]:
    import zarr

    from hdmv.io.zarr_source import ZarrSource

    pending, seen = [holder], set()
    while pending:
        held = pending.pop()
        if isinstance(held, str | int | float | type | ModuleType) or id(held) in seen:
            continue
        seen.add(id(held))
        if isinstance(held, Source):
            yield held
        elif isinstance(held, zarr.Array):
            yield ZarrSource(held)
        elif isinstance(held, np.ndarray):
            if mapped_file(held):
                yield ArraySource(held)
        elif isinstance(held, FunctionType):
            pending += [held.__closure__, held.__defaults__]
        elif not str(type(held).__module__).startswith("distributed"):  # Futures hold the client.
            pending += gc.get_referents(held)
