"""Share a few tall bands of chunks among all threads.

A store that is chunked by columns, or not at all, has fewer bands than there are threads. Its
chunks are then decoded side by side, once, and blocks of rows are cut from them.
"""

from __future__ import annotations

import uuid
from itertools import pairwise
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.engine.plan import BLOCK_BYTES
from hdmv.io.source import Source

_PIECES_PER_THREAD = 4


def is_worth_cutting(source: Source, edges: list[int], threads: int) -> bool:
    """Say whether the planned blocks of a stored source are large and leave threads idle."""
    is_plain = len(source.shape) == 2 and not (source.sparse or source.in_memory)
    return is_plain and len(edges) <= threads and edges[1] * source.row_bytes > BLOCK_BYTES


def in_short_blocks(source: Source, edges: list[int], threads: int) -> Any:
    """Give a source as a Dask array of short blocks, reading the rows between edges once."""
    import dask.array as da
    from dask.task_spec import Task, TaskRef

    width, grain = source.shape[1], source.chunks[1]
    step = grain * max(1, width // (grain * _PIECES_PER_THREAD * threads))
    height = max(1, BLOCK_BYTES // 2 // source.row_bytes)
    name, graph, heights = f"hdmv-cut-{uuid.uuid4().hex}", {}, []  # type: ignore[var-annotated]
    for start, stop in pairwise(edges):
        pieces = []
        for first in range(0, width, step):
            key = (f"piece-{name}", start, first)
            columns = slice(first, min(first + step, width))
            graph[key] = Task(key, source.read, slice(start, stop), columns)
            pieces.append(TaskRef(key))
        for top in range(0, stop - start, height):
            key = (name, len(heights), 0)
            graph[key] = Task(key, _side_by_side, slice(top, top + height), source.dtype, *pieces)
            heights.append(min(height, stop - start - top))
    return da.Array(graph, name, (tuple(heights), (width,)), meta=np.empty((0, 0), source.dtype))


def _side_by_side(rows: slice, dtype: np.dtype, *pieces: np.ndarray) -> np.ndarray:
    parts = [piece[rows] for piece in pieces]
    if len(parts) == 1:
        return parts[0]
    out = block_buffer((len(parts[0]), sum(part.shape[1] for part in parts)), dtype)
    left = 0
    for part in parts:
        # As one opaque value, a row's few columns are copied in one step.
        whole = np.dtype((np.void, part.shape[1] * dtype.itemsize))
        place = out[:, left : left + part.shape[1]].view(whole)
        place[...] = np.ascontiguousarray(part, dtype).view(whole)
        left += part.shape[1]
    return out
