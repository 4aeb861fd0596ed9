"""Read stored arrays lazily, and write arrays to Zarr."""

from __future__ import annotations

import math
import uuid
from typing import Any

import numpy as np

from hdmv import __version__
from hdmv.engine.blocks import as_dask
from hdmv.engine.plan import Job
from hdmv.engine.run import run
from hdmv.io.dask_source import SOURCE_OF_ARRAY, DaskSource
from hdmv.io.readers import open_array
from hdmv.io.target import Location, check_target, staged
from hdmv.io.writer import BlockWriter, Layout, Shape

# A block that is being written is held beside its input, its padding and its encoded form.
_COPIES_IN_A_WRITE = 4


def read(source: Any, *, memory: int | str | None = None, **options: Any) -> Any:
    """Open stored data as a lazy array. No values are read.

    Parameters
    ----------
    source : path, URL or array
        Anything that the estimators take: see ``docs/inputs.md``.
    memory : int or str, optional
        The budget that the blocks are sized for, such as ``"2GB"``.
    **options
        What to read and how, such as ``key``, ``columns``, ``feature_axis`` and
        ``storage_options``.

    Returns
    -------
    dask.array.Array
    """
    opened = open_array(source, **options).streamed()
    array = as_dask(opened, Job.of(memory))
    if not isinstance(opened, DaskSource):
        SOURCE_OF_ARRAY[array.name] = opened
    return array


def write(
    array: Any,
    target: Location,
    overwrite: bool = False,
    *,
    compressor: Any = None,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    attributes: dict[str, Any] | None = None,
    memory: int | str | None = None,
) -> None:
    """Write an array to Zarr, block by block. The target appears only once it is whole.

    Parameters
    ----------
    array : array
        A lazy or in-memory array.
    target : path
        Where the Zarr array goes. It must not be, hold or lie inside a source of ``array``.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``target``. Nothing else is ever replaced.
    compressor : {"none", "zstd", "blosc"} or Zarr codec, optional
        The default is none, because whitened floats hardly compress.
    chunks, shards : tuple of int, optional
        The stored layout. By default each block of ``array`` is one chunk.
    attributes : dict, optional
        JSON values to store with the array.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``.
    """
    layout, job = Layout(compressor, chunks, shards), Job.of(memory)
    source = open_array(array)
    check_target(target, [source], overwrite)
    values = as_dask(source, job)
    attributes = {"hdmv": {"version": __version__}} | (attributes or {})
    with staged(target, overwrite) as store:
        stored = layout.create(
            store, values.shape, values.dtype, values.chunksize, attributes=attributes
        )
        _write_blocks(values, BlockWriter(stored, values.chunksize), job, source.in_memory)


def _write_blocks(values: Any, writer: BlockWriter, job: Job, in_memory: bool) -> None:
    from dask.task_spec import List, Task, TaskRef

    if not values.size:
        return
    values = values.rechunk(writer.block)
    name = f"hdmv-write-{uuid.uuid4().hex}"
    graph = dict(values.__dask_optimize__(values.dask, values.__dask_keys__()))
    keys = []
    for index in np.ndindex(values.numblocks):
        key = (name, *index)
        graph[key] = Task(key, writer, index, TaskRef((values.name, *index)))
        keys.append(key)
    graph[name] = Task(name, len, List(*map(TaskRef, keys)))
    block_bytes = math.prod(writer.block) * values.dtype.itemsize
    threads = min(job.threads, max(1, job.memory // (_COPIES_IN_A_WRITE * block_bytes)))
    run(graph, name, "Writing", threads, in_memory)
