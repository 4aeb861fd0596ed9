"""Read a Zarr array."""

from __future__ import annotations

from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, ZipStore

from hdmv.io.chunk_files import ChunkFiles, local_path
from hdmv.io.files import File, reading
from hdmv.io.source import Index
from hdmv.io.spool import ChunkedSource
from hdmv.io.stores import is_url


def store_location(array: zarr.Array) -> str | None:
    """Give the place where a Zarr array is stored, if it has one."""
    if isinstance(array.store, ZipStore):
        return str(array.store.path.absolute())
    if isinstance(array.store, FsspecStore):  # Dask opens even a local path this way.
        path = f"{array.store.path}/{array.path}".rstrip("/")
        return array.store.fs.unstrip_protocol(path).removeprefix("file://")
    folder = local_path(array)
    return None if folder is None else str(folder)


def store_file(node: Any) -> File | None:
    """Give the file or folder that holds a Zarr array or group, if one does."""
    if (location := store_location(node)) is None:
        return None
    if not is_url(location):
        return File(location)
    return File(location, (_blocking(node.store.fs), f"{node.store.path}/{node.path}".rstrip("/")))


def _blocking(system: Any) -> Any:
    """Give the twin of one of Zarr's asynchronous file systems that ordinary code can call."""
    if hasattr(system, "sync_fs"):
        return system.sync_fs
    return type(system)(*system.storage_args, **system.storage_options | {"asynchronous": False})


class ZarrSource(ChunkedSource):
    """A Zarr array of format 2 or 3."""

    def __init__(self, array: zarr.Array) -> None:
        self.array = array
        super().__init__(array.shape, array.dtype, array.chunks)
        if file := store_file(array):
            self.location, self.files = file.location, [file]
        names = getattr(array.metadata, "dimension_names", None)
        self.dimensions = names if names and all(names) else None
        self._chunk_files = ChunkFiles.of(array) if array.ndim else None
        self.is_mapped = self._chunk_files is not None and self._chunk_files.compressor is None

    def _decode(self, index: Index) -> np.ndarray:
        if self._chunk_files is not None:
            return self._gather(index, self._chunk_files.read)
        rows = range(self.shape[0])[index[0]] if index else range(1)
        place = f"A chunk of {self.location or 'the array'} in rows {rows.start} to {rows.stop}"
        with reading(place, "readable"):
            return self.array[index]
