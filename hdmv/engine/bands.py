"""Share a few tall bands of chunks among all threads.

A store that is chunked by columns, or not at all, may have fewer bands than there are threads.
Its chunks are then decoded side by side, and blocks of rows are cut from them.
"""

from __future__ import annotations

import uuid
from itertools import pairwise
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.engine.cluster import active_client
from hdmv.engine.plan import BLOCK_BYTES, Plan
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import Source

_PIECES_PER_THREAD = 4


def for_short_blocks(source: Source, plan: Plan) -> Source:
    """Give a source that serves better than the planned blocks of this one, or else itself."""
    is_plain = len(source.shape) == 2 and not (source.sparse or source.in_memory)
    if not is_plain or isinstance(source, DaskSource) or active_client():
        return source
    edges = [*range(0, source.shape[0], plan.rows), source.shape[0]]
    if len(edges) <= plan.threads and plan.rows * source.row_bytes > BLOCK_BYTES:
        return DaskSource(_cut(source, edges, plan.threads))
    return source


def _cut(source: Source, edges: list[int], threads: int) -> Any:
    import dask.array as da
    from dask.task_spec import Task, TaskRef

    width, grain = source.shape[1], source.chunks[1]
    step = grain * max(1, width // (grain * _PIECES_PER_THREAD * threads))
    height = max(1, BLOCK_BYTES // 2 // source.row_bytes)
    name = f"hdmv-cut-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {}
    heights: list[int] = []
    for start, stop in pairwise(edges):
        pieces = []
        for first in range(0, width, step):
            key: Any = (f"piece-{name}", start, first)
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
