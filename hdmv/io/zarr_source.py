"""Read a Zarr array."""

from __future__ import annotations

from itertools import product

import numpy as np
import zarr
from zarr.storage import FsspecStore, ZipStore

from hdmv.buffers import block_buffer
from hdmv.io.chunk_files import ChunkFiles, local_path
from hdmv.io.source import ALL, Source


def store_location(array: zarr.Array) -> str | None:
    """Give the place where a Zarr array is stored, if it has one."""
    if isinstance(array.store, ZipStore):
        return str(array.store.path.absolute())
    if isinstance(array.store, FsspecStore):  # Dask opens even a local path this way.
        path = f"{array.store.path}/{array.path}".rstrip("/")
        return array.store.fs.unstrip_protocol(path).removeprefix("file://")
    folder = local_path(array)
    return None if folder is None else str(folder)


class ZarrSource(Source):
    """A Zarr array of format 2 or 3."""

    def __init__(self, array: zarr.Array) -> None:
        self.array = array
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        self.location = store_location(array)
        self._files = ChunkFiles.of(array) if array.ndim == 2 else None

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        if self._files is None:
            return self.array[(rows, columns)[: len(self.shape)]]
        wanted = [
            range(*part.indices(n)) for part, n in zip((rows, columns), self.shape, strict=True)
        ]
        pieces = list(product(*map(_overlaps, wanted, self.chunks)))
        if len(pieces) == 1:
            index, in_chunk, _ = zip(*pieces[0], strict=True)
            return self._files.read(index)[in_chunk]
        out = block_buffer(tuple(map(len, wanted)), self.dtype)
        for piece in pieces:
            index, in_chunk, in_out = zip(*piece, strict=True)
            out[in_out] = self._files.read(index)[in_chunk]
        return out


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """List the chunks along one axis that meet a range, and where in each of the two they meet."""
    overlaps = []
    for edge in range(wanted.start - wanted.start % size, wanted.stop, size):
        start, stop = max(edge, wanted.start), min(edge + size, wanted.stop)
        in_wanted = slice(start - wanted.start, stop - wanted.start)
        overlaps.append((edge // size, slice(start - edge, stop - edge), in_wanted))
    return overlaps
