"""The two passes that everything is built from: reduce over blocks of rows, and map over them."""

from __future__ import annotations

import math
import operator
import os
import uuid
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hdmv.engine.bands import for_short_blocks
from hdmv.engine.plan import Footprint, Job, plan_rows
from hdmv.engine.run import run
from hdmv.engine.step import MapStep, ReduceStep
from hdmv.engine.threads import mapping
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import Source
from hdmv.kernels.blas import one_blas_thread

_NO_FOOTPRINT = Footprint()


def reduce_rows(
    source: Source,
    function: Callable[..., Any],
    job: Job,
    *,
    merge: Callable[[Any, Any], Any] = operator.add,
    along: Sequence[Source] = (),
    footprint: Footprint = _NO_FOOTPRINT,
    label: str = "Reading",
) -> Any:
    """Summarise each block with ``function(block, *along)``, and merge the results in row order.

    ``along`` are arrays with the same rows, such as labels or `RowNumbers`, cut to match. Blocks
    are finite, may be empty, and must not be changed. ``merge`` must not change its arguments.
    """
    blocks = _Blocks(source, along, job, footprint)
    step = ReduceStep(function, blocks.readable, job.nan_policy, source.columns, merge)
    if blocks.is_small:
        return reduce(merge, blocks.without_graph(step))
    from dask.task_spec import Task, TaskRef

    name = _unique("reduce")
    layer, keys = blocks.tasks(name, step)
    # Merging in pairs holds the fewest partial results, and fixes the order of the sums.
    while len(keys) > 1:
        merged = []
        for pair in zip(keys[::2], keys[1::2], strict=False):
            key = (f"merge-{name}", len(layer))
            layer[key] = Task(key, merge, *map(TaskRef, pair))
            merged.append(key)
        keys = merged + keys[2 * len(merged) :]
    return blocks.run(name, layer, keys[0], label)


def map_rows(
    source: Source,
    function: Callable[..., None],
    job: Job,
    row_shape: tuple[int, ...],
    dtype: DTypeLike,
    *,
    along: Sequence[Source] = (),
    footprint: Footprint = _NO_FOOTPRINT,
    missing: Any = np.nan,
    check: bool = True,
) -> Any:
    """Fill one entry of shape ``row_shape`` for each row, with ``function(block, out, *along)``.

    The result is a Dask array if the source is lazy, else a NumPy array. Omitted rows get
    ``missing``. Without ``check``, NaN and infinity reach the function.
    """
    dtype, shape = np.dtype(dtype), (source.shape[0], *row_shape)
    blocks = _Blocks(source, along, job, footprint, math.prod(row_shape) * dtype.itemsize)
    policy = job.nan_policy if check else None
    result = np.empty(shape, dtype) if blocks.in_memory and not source.lazy else None
    step = MapStep(
        function, blocks.readable, policy, source.columns, row_shape, dtype, missing, result
    )
    if result is None:
        return blocks.array(_unique("map"), step, row_shape, dtype)
    if blocks.is_small:
        blocks.without_graph(step)
        return result
    from dask.task_spec import List, Task, TaskRef

    name = _unique("map")
    layer, keys = blocks.tasks(name, step)
    layer[name] = Task(name, len, List(*map(TaskRef, keys)))
    blocks.run(name, layer, name, "Applying")
    return result


def as_dask(source: Source, job: Job) -> Any:
    """Give a source's values, unchecked, as a Dask array of blocks of whole rows."""
    if isinstance(source, DaskSource):
        return source.array
    blocks = _Blocks(source, (), job, _NO_FOOTPRINT)
    if blocks.supplied:  # Tall bands were cut into blocks.
        return blocks.supplied[0]
    return blocks.array(
        _unique("read"), _Read(source), source.shape[1:], source.dtype, source.sparse
    )


class _Read:
    def __init__(self, source: Source) -> None:
        self.source = source

    def __call__(self, start: int, stop: int) -> Any:
        return self.source.read(slice(start, stop))


class _Blocks:
    """A source and its companions, cut at the same planned rows."""

    def __init__(
        self, source: Source, along: Sequence[Source], job: Job, needs: Footprint, output: int = 0
    ) -> None:
        n_rows, sources = source.shape[0], [source, *along]
        for other in along:
            if other.shape[0] != n_rows:
                raise ValueError(
                    f"The inputs have inconsistent numbers of samples: {n_rows} and "
                    f"{other.shape[0]} rows."
                )
        per_row = needs.per_row + output + sum(other.row_bytes for other in along)
        needs, self.paths = Footprint(per_row, needs.per_task, needs.shared), _local_paths(sources)
        plan = plan_rows(source, job, needs)
        if (better := for_short_blocks(source, plan)) is not source:
            source = sources[0] = better
            plan = plan_rows(source, job, needs)
        self.threads = plan.threads
        if not n_rows:
            self.edges = [0, 0]
        elif isinstance(source, DaskSource):
            self.edges = source.row_edges(plan.rows)
        else:
            self.edges = [*range(0, n_rows, plan.rows), n_rows]
        self.supplied = [s.row_blocks(self.edges) for s in sources if isinstance(s, DaskSource)]
        self.readable = [None if isinstance(s, DaskSource) else s for s in sources]
        self.in_memory = source.in_memory and not self.supplied
        self.is_small = self.in_memory and len(self.edges) - 1 <= self.threads

    def without_graph(self, step: Any) -> list[Any]:
        """Run a step on blocks in memory that are no more than the threads."""
        if len(self.edges) == 2:
            return [step(*self.edges)]
        with mapping(len(self.edges) - 1) as mapped:
            return list(mapped(lambda rows: step(*rows), pairwise(self.edges)))

    def tasks(self, name: str, step: Any, n_more_axes: int = 0) -> tuple[dict[Any, Any], list[Any]]:
        from dask.task_spec import DataNode, Task, TaskRef

        shared = TaskRef(f"step-{name}")
        layer: dict[Any, Any] = {shared.key: DataNode(shared.key, step)}
        keys = []
        for i, (start, stop) in enumerate(pairwise(self.edges)):
            key = (name, i, *[0] * n_more_axes)
            supplied = [TaskRef((a.name, i, *[0] * (a.ndim - 1))) for a in self.supplied]
            layer[key] = Task(key, _run_step, shared, self.paths, start, stop, *supplied)
            keys.append(key)
        return layer, keys

    def run(self, name: str, layer: dict[Any, Any], key: Any, label: str) -> Any:
        for array in self.supplied:
            layer.update(array.__dask_optimize__(array.dask, array.__dask_keys__()))
        with one_blas_thread():
            return run(layer, key, label, self.threads, self.in_memory)

    def array(
        self, name: str, step: Any, row_shape: tuple[int, ...], dtype: Any, sparse: bool = False
    ) -> Any:
        import dask.array as da
        from dask.highlevelgraph import HighLevelGraph

        layer, _ = self.tasks(name, step, len(row_shape))
        graph = HighLevelGraph.from_collections(name, layer, dependencies=self.supplied)
        chunks = (tuple(np.diff(self.edges).tolist()), *((size,) for size in row_shape))
        meta = np.empty((0,) * len(chunks), dtype)
        if sparse:
            from scipy.sparse import csr_array

            meta = csr_array(meta)
        return da.Array(graph, name, chunks, meta=meta)


def _local_paths(sources: Sequence[Source]) -> tuple[str, ...]:
    stored = [source.location for source in sources if not source.in_memory]
    return tuple(path for path in stored if path and os.path.exists(path))


def _run_step(step: Any, paths: tuple[str, ...], start: int, stop: int, *supplied: Any) -> Any:
    for path in paths:
        # To Zarr, a store that this machine cannot see holds its fill value throughout.
        if not os.path.exists(path):
            raise FileNotFoundError(
                f"{path} is gone, or is on a file system that a worker does not share."
            )
    with one_blas_thread():
        return step(start, stop, *supplied)


def _unique(prefix: str) -> str:
    # Hashing large matrices for a name would cost more than the sharing of tasks saves.
    return f"hdmv-{prefix}-{uuid.uuid4().hex}"
