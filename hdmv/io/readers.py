"""Turn whatever a user passes into a `Source`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from hdmv.io.dask_source import SOURCE_OF_ARRAY, DaskSource
from hdmv.io.npy_source import NpySource
from hdmv.io.source import ArraySource, Source


def open_source(data: Any) -> Source:
    """Open a matrix of real numbers, with observations as rows. No values are read."""
    source = open_array(data)
    if source.dtype.kind == "O" and isinstance(source, ArraySource):
        source.values = source.values.astype(np.float64)
        source.dtype = source.values.dtype
    if source.dtype.kind == "c":
        raise ValueError("Complex data not supported: pass real and imaginary parts as columns.")
    if source.dtype.kind not in "biuf":
        raise ValueError(f"The data must be real numbers, but their dtype is {source.dtype}.")
    if len(source.shape) != 2:
        raise ValueError(
            f"Expected a 2-D array of rows and columns, but the shape is {source.shape}. Reshape "
            "your data: reshape(-1, 1) gives one column and reshape(1, -1) one row."
        )
    if not source.shape[1]:
        raise ValueError(
            f"The data have no columns: 0 feature(s) (shape={source.shape}) while a minimum of 1 "
            "is required."
        )
    return source


def open_array(data: Any) -> Source:
    """Open an array of any shape and type, such as labels. No values are read."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data).expanduser().absolute())
    if is_instance(data, "dask.array", "Array"):
        return SOURCE_OF_ARRAY.get(data.name) or DaskSource(data)
    if is_instance(data, "zarr", "Array"):
        from hdmv.io.zarr_source import ZarrSource

        return ZarrSource(data)
    if is_instance(data, "scipy.sparse", "sparray") or is_instance(
        data, "scipy.sparse", "spmatrix"
    ):
        return ArraySource(sys.modules["scipy.sparse"].csr_array(data))
    source = ArraySource(data if isinstance(data, np.ma.MaskedArray) else np.asarray(data))
    if is_instance(data, "pandas", "DataFrame") and all(isinstance(n, str) for n in data.columns):
        source.columns = list(data.columns)
    return source


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _open_path(path: Path) -> Source:
    if not path.exists():
        raise MissingSourceError(f"{path} does not exist.")
    if path.suffix.lower() == ".npy":
        return NpySource(str(path))

    import zarr

    from hdmv.io.zarr_source import ZarrSource

    try:
        node = zarr.open(path, mode="r")
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise ValueError(f"{path} is neither a Zarr store nor a .npy file.") from error
    if isinstance(node, zarr.Group):
        arrays = ", ".join(sorted(node.array_keys())) or "none"
        raise ValueError(f"{path} is a Zarr group. Give the path of one of its arrays: {arrays}.")
    return ZarrSource(node)


class MissingSourceError(FileNotFoundError, ValueError):
    """There is nothing at the given path."""
