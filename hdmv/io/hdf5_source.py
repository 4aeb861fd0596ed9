"""Read HDF5 files, and the AnnData and netCDF-4 files that are built on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from hdmv.extras import require
from hdmv.io.files import File, reading
from hdmv.io.groups import CF_PACKING, Entry, Group
from hdmv.io.source import Index, Source
from hdmv.io.spool import ChunkedSource

_DESCRIBING = {"encoding-type", "shape", "_index", "h5sparse_format", "h5sparse_shape"}


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    h5py = require("h5py", "hdf5", "Reading HDF5")
    with (
        reading(file, "an HDF5 or netCDF-4 file"),
        nullcontext(file.url) if file.is_local else file.open() as stream,
        h5py.File(stream, "r") as root,
    ):
        yield root


class Hdf5Source(ChunkedSource):
    """A dataset. The file is opened for each read, since its handle cannot be pickled."""

    def __init__(self, file: File, key: str) -> None:
        self.file, self.key = file, key
        with _opened(file) as root:
            dataset = root[key]
            super().__init__(dataset.shape, dataset.dtype, dataset.chunks or (1,) * dataset.ndim)

    def _decode(self, index: Index) -> np.ndarray:
        with _opened(self.file) as root:
            return root[self.key][index]


class Hdf5Group(Group):
    """The tree of an HDF5 file."""

    def __init__(self, file: File) -> None:
        self.file = file

    def entry(self, key: str) -> Entry | None:
        with _opened(self.file) as root:
            if (node := root.get(key or "/")) is None:
                return None
            attributes = {
                name: _text(node.attrs[name]) if name in _DESCRIBING else None
                for name in node.attrs
            }
            return Entry(getattr(node, "shape", None), getattr(node, "dtype", None), attributes)

    def children(self, key: str) -> list[str]:
        with _opened(self.file) as root:
            node = root[key or "/"]
            return list(node) if hasattr(node, "keys") else []

    def array(self, key: str) -> Source:
        return Hdf5Source(self.file, key)

    def dataset(self, folder: str, names: Sequence[str]) -> Any:
        if self.entry(folder) is None:
            return None
        entries = [self.entry(f"{folder}/{name}") for name in names or self.children(folder)]
        marks = CF_PACKING | {"DIMENSION_LIST"}
        if not any(entry and marks & entry.attributes.keys() for entry in entries):
            return None
        from hdmv.io.xarray_source import open_dataset

        require("h5netcdf", "hdf5", "Reading netCDF")
        stream = self.file.url if self.file.is_local else self.file.open()
        with reading(self.file, "a netCDF-4 file"):
            return open_dataset(stream, "h5netcdf", group=folder or None, phony_dims="sort")


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value
