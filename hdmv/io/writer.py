"""Describe a Zarr array and write its blocks, one writer for each stored object."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

from hdmv.io.chunk_files import ChunkFiles
from hdmv.io.direct import WAITING_THREADS
from hdmv.io.documents import Document, document_of, joined, object_keys
from hdmv.io.source import unmasked
from hdmv.io.staging import Permit

Shape = tuple[int, ...]
# How many roundings apart two computations of a block may be, with other threads or block sizes.
_ROUNDINGS = 64


@dataclass(frozen=True)
class Layout:
    """How a result is stored. Bad settings are refused here, before any data are read."""

    compressor: Any = None
    chunks: Shape | None = None
    shards: Shape | None = None

    def __post_init__(self) -> None:
        self._codec()
        for name, shape in {"chunks": self.chunks, "shards": self.shards}.items():
            if shape is not None and not (np.ndim(shape) == 1 and min(shape) > 0):
                raise ValueError(f"{name} must be a positive size for each axis, not {shape!r}.")
        if self.chunks and self.shards and np.any(np.remainder(self.shards, self.chunks)):
            raise ValueError(f"shards {self.shards} must be multiples of chunks {self.chunks}.")

    def _codec(self) -> Any:
        if not isinstance(self.compressor, str):
            return self.compressor
        codecs = {"none": None, "zstd": ZstdCodec(), "blosc": BloscCodec(cname="lz4")}
        if self.compressor not in codecs:
            raise ValueError(
                f"compressor must be one of {', '.join(codecs)} or a Zarr codec, "
                f"not {self.compressor!r}."
            )
        return codecs[self.compressor]

    def settings(self) -> dict[str, Any]:
        """Give the layout as JSON values."""
        shapes = {"chunks": self.chunks, "shards": self.shards}
        sizes = {name: shape and [int(size) for size in shape] for name, shape in shapes.items()}
        return {"compressor": repr(self._codec()), **sizes}

    def describe(self, shape: Shape, dtype: np.dtype, block: Shape, **extra: Any) -> Document:
        """Give an array's metadata. Without other settings, each block becomes one chunk."""
        chunks = self.chunks or self.shards or tuple(max(1, size) for size in block)
        if len(chunks) != len(shape):
            raise ValueError(f"chunks {chunks} need one size for each axis of the shape {shape}.")
        array = zarr.create_array(
            {},
            shape=shape,
            dtype=dtype,
            chunks=tuple(chunks),
            shards=self.shards and tuple(self.shards),
            compressors=self._codec(),
            zarr_format=3,
            **extra,
        )
        return document_of(array)


class BlockWriter:
    """Writes blocks of shape ``block``, each a whole number of the array's chunks or shards."""

    def __init__(self, array: zarr.Array, wanted_block: Shape, permit: Permit) -> None:
        self.array, self.permit = array, permit
        unit = array.shards or array.chunks
        self.block = tuple(
            max(1, wanted // size) * size for wanted, size in zip(wanted_block, unit, strict=True)
        )
        is_raw = not (array.compressors or array.shards) and array.dtype.kind in "biufc"
        self._object_bytes = math.prod(unit) * array.dtype.itemsize if is_raw else 1
        self._files = ChunkFiles.of(array) if is_raw and self.block == unit else None

    @property
    def waiting_threads(self) -> int:
        """The threads that a pass should add, for those that wait for the disk."""
        return 0 if self._files is None else WAITING_THREADS

    def _region(self, index: Shape) -> tuple[slice, ...]:
        axes = zip(index, self.block, self.array.shape, strict=True)
        return tuple(slice(i * size, min((i + 1) * size, length)) for i, size, length in axes)

    def is_stored(self, index: Shape, path: str, sizes: Mapping[str, int]) -> bool:
        """Say whether a block of the array at ``path`` is whole, from the sizes of the files."""
        keys = object_keys(self.array, self._region(index))
        return all(sizes.get(joined(path, key), 0) >= self._object_bytes for key in keys)

    def write(self, index: Shape, values: Any) -> bool:
        """Store a block."""
        self.permit.check()
        if self._files is not None:
            self._files.write(index, _dense(values))
        else:
            self.array[self._region(index)] = _dense(values)
        return True

    def matches(self, index: Shape, values: Any) -> bool:
        """Say whether a stored block holds these values, to within rounding."""
        stored, values = np.asarray(self.array[self._region(index)]), _dense(values)
        if stored.dtype.kind not in "fc":
            return np.array_equal(stored, values, equal_nan=stored.dtype.kind in "mM")
        largest = np.abs(stored).max(initial=0, where=np.isfinite(stored))
        tolerance = _ROUNDINGS * np.finfo(stored.dtype).eps * largest
        return bool(np.allclose(stored, values, rtol=0, atol=tolerance, equal_nan=True))


def _dense(values: Any) -> np.ndarray:
    return np.asarray(unmasked(values.toarray() if hasattr(values, "toarray") else values))
