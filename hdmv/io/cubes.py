"""Take an array of any shape as rows of features, and give results its shape back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import ALL, GridSource, Index, Labels, Node, Source

# Rows are read in order, which can cut across chunks. Blocks grow this far to spare decoding.
_LARGEST_BAND_BYTES = 256 * 2**20


def as_rows(cube: Source) -> Source:
    """Give a matrix with the feature axis as its columns, and the other axes in C order."""
    axis = cube.feature_axis % len(cube.shape)
    grid, width = _without(cube.shape, axis), cube.shape[axis]
    rows: Source
    if isinstance(cube, DaskSource):
        rows = cube.holding(_flattened(np.moveaxis(cube.array, axis, -1)))
    elif cube.sparse:
        raise ValueError("Sparse data must have their features as columns.")
    else:
        rows = FlatSource(cube, axis)
    rows.shape, rows.feature_axis, rows.dimensions = (math.prod(grid), width), -1, None
    rows.labels = CubeLabels(grid, axis, cube.labels)
    name = cube.dimensions[axis] if cube.dimensions else axis
    rows.notes += (f"Took axis {name} of the shape {cube.shape} as the features.",)
    return rows


class FlatSource(Source):
    """The rows of an array that is not a matrix."""

    def __init__(self, cube: Source, axis: int) -> None:
        self.inherit(cube)
        self.cube, self.axis, self.grid = cube, axis, _without(cube.shape, axis)
        chunk = [max(1, min(pair)) for pair in zip(cube.chunks, cube.shape, strict=True)]
        bands = (
            size * math.prod(self.grid[k + 1 :])
            for k, size in enumerate(_without(chunk, axis))
            if size > 1
        )
        row_bytes = max(1, cube.shape[axis] * cube.dtype.itemsize)
        band = max(1, min(next(bands, 1), _LARGEST_BAND_BYTES // row_bytes))
        # The width makes the area that of one stored chunk, which is what a plan allows for.
        self.chunks = (band, max(1, min(cube.shape[axis], math.prod(chunk) // band)))

    def locations(self) -> list[str]:
        return [*super().locations(), *self.cube.locations()]

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        wanted = range(self.shape[0])[rows]
        parts = [
            np.moveaxis(
                self.cube.part((*box[: self.axis], columns, *box[self.axis :])), self.axis, -1
            )
            for box in _boxes(wanted.start, wanted.stop, self.grid)
        ]
        shape = (len(wanted), len(range(self.shape[1])[columns]))
        if len(parts) == 1 and parts[0].flags.c_contiguous:
            return parts[0].reshape(shape)
        # A masked part of an integer array is read as floats.
        out = block_buffer(shape, np.result_type(self.dtype, *parts))
        filled = 0
        for part in parts:
            n_rows = math.prod(part.shape[:-1])
            out[filled : filled + n_rows].reshape(part.shape)[...] = part
            filled += n_rows
        return out


def _boxes(start: int, stop: int, grid: Sequence[int]) -> Iterator[Index]:
    """Cover a range of a grid's cells, counted in C order, with a few boxes."""
    while start < stop:
        strides = (math.prod(grid[k + 1 :]) for k in range(len(grid)))
        k, stride = next(
            (k, size) for k, size in enumerate(strides) if not start % size and start + size <= stop
        )
        corner = [int(i) for i in np.unravel_index(start, grid)]
        count = min((stop - start) // stride, grid[k] - corner[k])
        leading = (slice(i, i + 1) for i in corner[:k])
        yield (*leading, slice(corner[k], corner[k] + count), *[ALL] * (len(grid) - k - 1))
        start += count * stride


class StackSource(GridSource):
    """Arrays of one shape, as the features along a new last axis."""

    def __init__(self, arrays: dict[str, Source]) -> None:
        self.arrays = list(arrays.values())
        first = self.arrays[0]
        if any(each.shape != first.shape or each.sparse for each in self.arrays):
            shapes = ", ".join(f"{name} {each.shape}" for name, each in arrays.items())
            raise ValueError(f"Only dense arrays of one shape can be stacked, not {shapes}.")
        self.shape, self.chunks = (*first.shape, len(arrays)), (*first.chunks, 1)
        self.dtype = np.result_type(*(each.dtype for each in self.arrays))
        self.columns = list(arrays)
        self.in_memory = all(each.in_memory for each in self.arrays)
        self.lazy = not self.in_memory

    def locations(self) -> list[str]:
        inner = (place for each in self.arrays for place in each.locations())
        return [*super().locations(), *inner]

    def part(self, index: Index) -> np.ndarray:
        *box, features = self.padded(index)
        return np.stack([each.part(tuple(box)) for each in self.arrays[features]], axis=-1)


@dataclass(frozen=True)
class CubeLabels(Labels):
    """The shape that rows came from, around the labels of the array of that shape."""

    grid: tuple[int, ...]
    axis: int
    inner: Labels

    def restore(self, result: Any, names: Sequence[str] | None) -> Any:
        return self.inner.restore(self._shaped(result), names)

    def to_store(self, result: Any) -> dict[str, Node]:
        # A result that is already restored has another shape, except for a transposed matrix.
        is_flat = len(self.grid) > 1 and getattr(result, "ndim", None) in (1, 2)
        if is_flat and result.shape != self.grid and result.shape[0] == math.prod(self.grid):
            result = self._shaped(result)
        return self.inner.to_store(result)

    def selected(self, positions: Sequence[int]) -> Labels:
        return replace(self, inner=self.inner.selected(positions))

    def streamed(self) -> Labels:
        return replace(self, inner=self.inner.streamed())

    def _shaped(self, result: Any) -> Any:
        if isinstance(result, np.ndarray) or not result.size:
            cube = result.reshape(self.grid + result.shape[1:])
        else:
            chunks, row_chunks = _box_chunks(self.grid, result.chunksize[0])
            whole = tuple((size,) for size in result.shape[1:])
            cube = _reshaped_blocks(result.rechunk((row_chunks, *whole)), chunks + whole)
        return cube if result.ndim == 1 else np.moveaxis(cube, -1, self.axis)


def _flattened(cube: Any) -> Any:
    """Give a Dask array, whose last axis holds the features, as a matrix."""
    grid, width = cube.shape[:-1], cube.shape[-1]
    if not cube.size:
        return cube.reshape(math.prod(grid), width)
    chunks, row_chunks = _box_chunks(grid, math.prod(cube.chunksize) // width)
    return _reshaped_blocks(cube.rechunk((*chunks, (width,))), (row_chunks, (width,)))


def _box_chunks(grid: Sequence[int], n_rows: int) -> tuple[Any, tuple[int, ...]]:
    """Cut a grid into boxes of up to ``n_rows`` consecutive cells, and give their sizes too."""
    from dask.array.core import normalize_chunks

    box = [max(1, min(n, n_rows // math.prod(grid[k + 1 :]))) for k, n in enumerate(grid)]
    chunks = normalize_chunks(tuple(box), tuple(grid))
    return chunks, tuple(map(math.prod, product(*chunks)))


def _reshaped_blocks(array: Any, chunks: Any) -> Any:
    """Reshape each block on its own. Dask's reshape would join whole planes of a cube."""
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    name = f"hdmv-reshape-{tokenize(array.name, chunks)}"
    blocks = zip(
        np.ndindex(array.numblocks), np.ndindex(*map(len, chunks)), product(*chunks), strict=True
    )
    layer = {
        (name, *new): Task((name, *new), np.reshape, TaskRef((array.name, *old)), shape)
        for old, new, shape in blocks
    }
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[array])
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), array.dtype))


def _without(sizes: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*sizes[:axis], *sizes[axis + 1 :])
