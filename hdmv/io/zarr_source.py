"""Read a Zarr array."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, ZipStore

from hdmv.buffers import block_buffer
from hdmv.io.chunk_files import ChunkFiles, local_path
from hdmv.io.files import File, reading
from hdmv.io.source import GridSource, Index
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


class ZarrSource(GridSource):
    """A Zarr array of format 2 or 3."""

    def __init__(self, array: zarr.Array) -> None:
        self.array = array
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        if file := store_file(array):
            self.location, self.files = file.location, [file]
        names = getattr(array.metadata, "dimension_names", None)
        self.dimensions = names if names and all(names) else None
        self._chunk_files = ChunkFiles.of(array) if array.ndim else None

    def part(self, index: Index) -> np.ndarray:
        if self._chunk_files is None:
            rows = range(self.shape[0])[index[0]] if index else range(1)
            place = f"A chunk of {self.location or 'the array'} in rows {rows.start} to {rows.stop}"
            with reading(place, "readable"):
                return self.array[index]
        wanted = [range(n)[part] for part, n in zip(self.padded(index), self.shape, strict=True)]
        pieces = list(product(*map(_overlaps, wanted, self.chunks)))
        if len(pieces) == 1:
            chunk, in_chunk, _ = zip(*pieces[0], strict=True)
            return self._chunk_files.read(chunk)[in_chunk]
        out = block_buffer(tuple(map(len, wanted)), self.dtype)
        for piece in pieces:
            chunk, in_chunk, in_out = zip(*piece, strict=True)
            self._chunk_files.read_into(chunk, in_chunk, out[in_out])
        return out


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """List the chunks along one axis that meet a range, and where in each of the two they meet."""
    overlaps = []
    for edge in range(wanted.start - wanted.start % size, wanted.stop, size):
        start, stop = max(edge, wanted.start), min(edge + size, wanted.stop)
        in_wanted = slice(start - wanted.start, stop - wanted.start)
        overlaps.append((edge // size, slice(start - edge, stop - edge), in_wanted))
    return overlaps
