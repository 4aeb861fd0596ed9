"""Read and write the chunk files of a local Zarr array directly.

Zarr's own pipeline copies each chunk several times, partly on one shared event loop. For the
plain layouts a chunk is one file and at most one decompression, so a task does that itself.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.storage import LocalStore

from hdmv.buffers import block_buffer
from hdmv.io.direct import write_file

# These frame their own output, so decoding needs none of their settings.
_COMPRESSORS = {"zstd": numcodecs.Zstd, "blosc": numcodecs.Blosc}
# Codecs do not say how much of a buffer they filled. A whole chunk overwrites this at its end.
_MARK = np.frombuffer(os.urandom(16), np.uint8)


def local_path(array: zarr.Array) -> Path | None:
    """Give the folder of an array in a local store."""
    return (
        Path(array.store.root, array.path).absolute() if type(array.store) is LocalStore else None
    )


@dataclass(frozen=True)
class ChunkFiles:
    """The chunks of a local, unsharded, unfiltered, C-ordered array."""

    folder: Path
    metadata: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    fill_value: Any
    compressor: Any

    @classmethod
    def of(cls, array: zarr.Array) -> ChunkFiles | None:
        """Give an array's chunk files, or None if its layout needs Zarr's pipeline."""
        folder, layout = local_path(array), array.metadata.to_dict()
        if folder is None or array.dtype.kind not in "biuf":
            return None
        if layout["zarr_format"] == 2:
            if array.filters or array.order != "C":
                return None
            dtype, compressors = array.dtype, list(array.compressors)
        else:
            serializer, *codecs = layout["codecs"]
            names = [codec["name"] for codec in codecs]
            if layout["chunk_grid"]["name"] != "regular" or serializer["name"] != "bytes":
                return None
            if len(names) > 1 or not set(names) <= _COMPRESSORS.keys():
                return None
            is_big = serializer.get("configuration", {}).get("endian") == "big"
            dtype = array.dtype.newbyteorder(">" if is_big else "<")
            compressors = [_COMPRESSORS[name]() for name in names]
        compressor = compressors[0] if compressors else None
        return cls(folder, array.metadata, array.chunks, dtype, array.fill_value or 0, compressor)

    def _path(self, index: tuple[int, ...]) -> Path:
        return self.folder / self.metadata.encode_chunk_key(index)

    def read(self, index: tuple[int, ...], place: np.ndarray | None = None) -> np.ndarray:
        """Give one whole chunk, padded if it is at an edge, and in ``place`` if that suits it."""
        path = self._path(index)
        try:
            # Mapping spares a copy out of the page cache.
            stored = np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else b""
        except FileNotFoundError:
            if not self.folder.exists():
                raise
            # Zarr stores no chunk that holds the fill value alone.
            return np.full(self.shape, self.fill_value, self.dtype)
        try:
            raw = stored if self.compressor is None else self._decompressed(stored, place)
            return np.frombuffer(raw, self.dtype).reshape(self.shape)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"The chunk {path} is corrupt: {error}") from error

    def _decompressed(self, stored: Any, place: np.ndarray | None) -> np.ndarray:
        layout = None if place is None else (place.shape, place.dtype, place.flags.c_contiguous)
        if place is not None and layout == (self.shape, self.dtype, True):
            raw = place.reshape(-1).view(np.uint8)
        else:
            raw = block_buffer((math.prod(self.shape) * self.dtype.itemsize,), np.uint8)
        if len(raw) < len(_MARK):
            return self.compressor.decode(stored)
        raw[-len(_MARK) :] = _MARK
        self.compressor.decode(stored, out=raw)
        if np.array_equal(raw[-len(_MARK) :], _MARK):
            raise ValueError("it is too short")
        return raw

    def write(self, index: tuple[int, ...], values: np.ndarray) -> None:
        """Write one chunk of an uncompressed array, padding it if it is at an edge."""
        if values.shape != self.shape:
            padded = block_buffer(self.shape, self.dtype)
            padded[...] = self.fill_value
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        path = self._path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A chunk has its name only once it is whole, which is how a resumed run knows it.
        partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
        try:
            write_file(partial, np.ascontiguousarray(values, self.dtype))
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
