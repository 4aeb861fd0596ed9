"""Create a Zarr array and write its blocks, one writer for each stored object."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

from hdmv.io.chunk_files import ChunkFiles
from hdmv.io.source import unmasked

Shape = tuple[int, ...]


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

    def create(self, store: Any, shape: Shape, dtype: np.dtype, block: Shape, **extra: Any) -> Any:
        """Create the empty array. Without other settings, each block becomes one chunk."""
        chunks = self.chunks or self.shards or tuple(max(1, size) for size in block)
        if len(chunks) != len(shape):
            raise ValueError(f"chunks {chunks} need one size for each axis of the shape {shape}.")
        return zarr.create_array(
            store,
            shape=shape,
            dtype=dtype,
            chunks=tuple(chunks),
            shards=self.shards and tuple(self.shards),
            compressors=self._codec(),
            zarr_format=3,
            **extra,
        )


class BlockWriter:
    """Writes blocks of shape ``block``, each a whole number of the array's chunks or shards."""

    def __init__(self, array: zarr.Array, wanted_block: Shape) -> None:
        self.array = array
        unit = array.shards or array.chunks
        self.block = tuple(
            max(1, wanted // size) * size for wanted, size in zip(wanted_block, unit, strict=True)
        )
        is_plain = not array.compressors and self.block == array.chunks
        self._files = ChunkFiles.of(array) if is_plain else None

    def __call__(self, index: Shape, values: Any) -> None:
        values = unmasked(values.toarray() if hasattr(values, "toarray") else values)
        if self._files is not None:
            self._files.write(index, values)
        else:
            corner = np.multiply(index, self.block).tolist()
            self.array[tuple(map(slice, corner, np.add(corner, values.shape).tolist()))] = values
