"""Keep decoded chunks in a temporary file, where reading in row order would decode them often."""

from __future__ import annotations

import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from itertools import product
from typing import IO, Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.io.source import GridSource, Index

# A read is wasteful if it decodes this many times what it gives, and chunks are kept once such
# reads have decoded the array this many times over.
_WASTE = 4
# A smaller chunk is decoded about as fast as it is found in the file.
_SMALLEST_KEPT_BYTES = 2**16


class Spool:
    """Arrays that are each made once. The file goes with this object, and a pickle is empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._places: dict[Hashable, tuple[Any, ...]] = {}
        self._making: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()

    def __len__(self) -> int:
        return len(self._places)

    def get(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Give the array kept under a key, or else make it and keep it."""
        with self._making.setdefault(key, threading.Lock()):
            if key not in self._places:
                self._put(key, values := np.ascontiguousarray(make()))
                return values
        dtype, offset, shape = self._places[key]
        assert self._file is not None
        with self._lock:  # Mapping moves the file's position.
            return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))

    def _put(self, key: Hashable, values: np.ndarray) -> None:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            try:
                self._file.write(values.data)
                self._file.flush()
            except OSError as error:
                error.add_note(f"This was in {tempfile.gettempdir()}. TMPDIR names another folder.")
                raise
            self._places[key] = values.dtype, offset, values.shape


class ChunkedSource(GridSource):
    """An array whose chunks are decoded whole. A subclass implements `_decode`."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, chunks: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.chunks = shape, dtype, chunks
        self._spool, self._wasted = Spool(), 0

    def _decode(self, index: Index) -> np.ndarray:
        raise NotImplementedError

    def part(self, index: Index) -> np.ndarray:
        if not self.is_mapped and self._should_keep(index):
            return self._gather(index, self._kept_chunk)
        return self._decode(index)

    def _ranges(self, index: Index) -> list[range]:
        return [range(n)[part] for part, n in zip(self.padded(index), self.shape, strict=True)]

    def _should_keep(self, index: Index) -> bool:
        itemsize, size = self.dtype.itemsize, math.prod(self.shape)
        if (
            self.dtype.kind not in "biuf"
            or math.prod(self.chunks) * itemsize < _SMALLEST_KEPT_BYTES
        ):
            return False
        wanted = self._ranges(index)
        decoded = math.prod(
            min(length, part.stop + -part.stop % step) - (part.start - part.start % step)
            for part, step, length in zip(wanted, self.chunks, self.shape, strict=True)
        )
        if not 0 < _WASTE * math.prod(map(len, wanted)) <= decoded:
            return False
        self._wasted += decoded
        return self._wasted > _WASTE * size and (
            bool(self._spool) or shutil.disk_usage(tempfile.gettempdir()).free > 2 * size * itemsize
        )

    def _kept_chunk(self, chunk: tuple[int, ...], _: Any = None) -> np.ndarray:
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(chunk, self.chunks, strict=True))
        return self._spool.get(chunk, partial(self._decode, box))

    def _gather(self, index: Index, read: Callable[..., np.ndarray]) -> np.ndarray:
        """Assemble a part from whole chunks, which ``read`` gives by their place in the grid.

        Its second argument is where the chunk's part goes, in case it can decode straight there.
        """
        wanted = self._ranges(index)
        pieces = list(product(*map(_overlaps, wanted, self.chunks)))
        if len(pieces) == 1:
            chunk, in_chunk, _ = zip(*pieces[0], strict=True)
            return read(chunk)[in_chunk]
        out = block_buffer(tuple(map(len, wanted)), self.dtype)
        for piece in pieces:
            chunk, in_chunk, in_out = zip(*piece, strict=True)
            place = out[in_out]
            if not np.may_share_memory(values := read(chunk, place), place):
                place[...] = values[in_chunk]
        return out


def _overlaps(wanted: range, size: int) -> list[tuple[int, slice, slice]]:
    """List the chunks along one axis that meet a range, and where in each of the two they meet."""
    overlaps = []
    for edge in range(wanted.start - wanted.start % size, wanted.stop, size):
        start, stop = max(edge, wanted.start), min(edge + size, wanted.stop)
        in_wanted = slice(start - wanted.start, stop - wanted.start)
        overlaps.append((edge // size, slice(start - edge, stop - edge), in_wanted))
    return overlaps
