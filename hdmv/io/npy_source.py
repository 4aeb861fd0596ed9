"""Read NumPy's ``.npy`` and ``.npz`` files, and SciPy's sparse ``.npz``."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from hdmv.io.files import File, Unpacked, reading
from hdmv.io.groups import Entry, Group, csr_source
from hdmv.io.source import ALL, GridSource, Index, Source


class NpySource(GridSource):
    """A ``.npy`` file, mapped anew for each read so that its pages leave with the block."""

    def __init__(self, file: File | Unpacked) -> None:
        with self._reading(file), file.open() as stream:
            self.shape, self.is_fortran, self.dtype = _header(stream)
            self.offset = stream.tell()
            if stream.seek(0, 2) < self.offset + math.prod(self.shape) * self.dtype.itemsize:
                raise ValueError("it is cut short.")
        if isinstance(file, File) and self.is_fortran and not file.is_local:
            # Each row is spread over the whole file.
            file = Unpacked(file, File.open)
        self.file, self.chunks = file, (1,) * len(self.shape)

    @staticmethod
    def _reading(file: Any) -> Any:
        return reading(file, "a complete .npy file of numbers")

    def part(self, index: Index) -> np.ndarray:
        with self._reading(self.file):
            if self.file.is_local:
                return np.asarray(np.lib.format.open_memmap(self.file.url, mode="r")[index])
            rows, row_shape = range(self.shape[0])[index[0]], self.shape[1:]
            size = math.prod(row_shape) * self.dtype.itemsize
            start = self.offset + rows.start * size
            raw = self.file.read(start, start + len(rows) * size) if rows else b""
            return np.frombuffer(raw, self.dtype).reshape(len(rows), *row_shape)[ALL, *index[1:]]


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
    if header[2].hasobject:
        raise ValueError("it holds pickled Python objects.")
    return header


@contextmanager
def _member(name: str, file: File) -> Iterator[IO[bytes]]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive, archive.open(name) as member:
        yield member


class NpzGroup(Group):
    """The arrays of a ``.npz`` file. One is unpacked to a temporary file when it is opened."""

    def __init__(self, file: File) -> None:
        self.file, self._entries = file, {}
        with reading(file, "a .npz file"), file.open() as stream, zipfile.ZipFile(stream) as zipped:
            for name in zipped.namelist():
                with zipped.open(name) as member:
                    try:
                        shape, _, dtype = _header(member)
                    except ValueError:  # Pickles are never loaded.
                        continue
                self._entries[name.removesuffix(".npy")] = Entry(shape, dtype)

    def entry(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def children(self, key: str) -> list[str]:
        return [] if key else list(self._entries)

    def array(self, key: str) -> Source:
        return NpySource(Unpacked(self.file, partial(_member, f"{key}.npy")))

    def open(self, key: Any) -> Source:
        if key is not None or not {"format", "shape", "data"} <= self._entries.keys():
            return super().open(key)
        layout, shape = (self.array(name).part(()) for name in ("format", "shape"))
        return csr_source(self, "", layout.astype(str).item(), shape)
