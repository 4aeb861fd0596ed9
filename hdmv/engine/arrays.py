"""Read stored arrays lazily, and write arrays to Zarr."""

from __future__ import annotations

import hashlib
from typing import Any

from hdmv import __version__
from hdmv.engine.blocks import as_dask
from hdmv.engine.plan import Job
from hdmv.engine.writing import Writing
from hdmv.io.dask_source import SOURCE_OF_ARRAY, DaskSource, stored_sources
from hdmv.io.readers import open_array
from hdmv.io.source import Node, Source
from hdmv.io.staging import Identity, staged
from hdmv.io.stores import Location, StorageOptions
from hdmv.io.target import check_target
from hdmv.io.writer import Layout, Shape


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
    resume: bool = False,
    compressor: Any = None,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    attributes: dict[str, Any] | None = None,
    memory: int | str | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write an array to Zarr, block by block. The target appears only once it is whole.

    Parameters
    ----------
    array : array
        A lazy or in-memory array.
    target : path or URL
        Where the Zarr array goes. It must not be, hold or lie inside a source of ``array``.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``target``. Nothing else is ever replaced.
    resume : bool, default False
        Whether to keep the blocks that an interrupted write of the same array has finished.
    compressor : {"none", "zstd", "blosc"} or Zarr codec, optional
        The default is none, because whitened floats hardly compress.
    chunks, shards : tuple of int, optional
        The stored layout. By default each block of ``array`` is one chunk.
    attributes : dict, optional
        JSON values to store with the array.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``.
    storage_options : dict, optional
        fsspec's settings for a URL, such as its endpoint and credentials.
    """
    layout, job = Layout(compressor, chunks, shards), Job.of(memory)
    source = open_array(array)
    check_target(target, [source], overwrite or resume, storage_options=storage_options)
    attributes = {"hdmv": {"version": __version__}} | (attributes or {})
    nodes = with_attributes(source.to_store(as_dask(source, job)), attributes)
    identity = identity_of(source, layout)
    with staged(target, identity, overwrite, resume, storage_options) as stage:
        writing = Writing(stage, nodes, layout, job, source.in_memory)
        writing.write()
        writing.commit()


def with_attributes(nodes: dict[str, Node], attributes: dict[str, Any]) -> dict[str, Node]:
    """Add attributes to the root of some nodes."""
    root = nodes.get("", Node())
    return nodes | {"": Node(root.values, root.dimension_names, root.attributes | attributes)}


def identity_of(source: Source, layout: Layout, **settings: Any) -> Identity:
    """Say what a job on this source computes, as far as that is known without reading it."""
    described = {"shape": list(map(int, source.shape)), "dtype": str(source.dtype)}
    return Identity(_fingerprint(source), described | layout.settings() | settings)


def _fingerprint(source: Source) -> str | None:
    if not isinstance(source, DaskSource):
        return source.fingerprint()
    graph = source.array.dask
    parts = [each.fingerprint() for each in stored_sources(graph)]
    if not parts or None in parts:
        return None
    # Dask names an in-memory array by a hash of its values. Other names may be random.
    parts += [n for n in graph.layers if n.startswith("array-") and f"original-{n}" not in graph]
    return hashlib.sha256(" ".join(sorted(set(map(str, parts)))).encode()).hexdigest()
