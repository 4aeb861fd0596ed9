"""Turn whatever a user passes into a `Source`."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from hdmv.io.columns import listed, pick_columns
from hdmv.io.cubes import as_rows
from hdmv.io.dask_source import SOURCE_OF_ARRAY, DaskSource
from hdmv.io.files import File
from hdmv.io.formats import CSV_OPTIONS, open_location
from hdmv.io.groups import split_keys
from hdmv.io.source import ArraySource, Source
from hdmv.io.stores import reaching

_OPTIONS = ("key", "columns", "feature_axis", *CSV_OPTIONS)


def open_source(data: Any, **options: Any) -> Source:
    """Open real numbers as a matrix, with observations as rows. See `open_array` for the options.

    An array of more dimensions has its feature axis as the columns.
    """
    source = open_array(data, **options)
    if source.dtype.kind == "O" and isinstance(source, ArraySource):
        values = source.values.astype(np.float64)
        source = source.changed(values=values, dtype=values.dtype)
    if source.dtype.kind == "c":
        raise ValueError("Complex data not supported: pass real and imaginary parts as columns.")
    if source.dtype.kind not in "biuf":
        raise ValueError(f"The data must be real numbers, but their dtype is {source.dtype}.")
    if len(source.shape) < 2:
        raise ValueError(
            f"Expected a 2-D array of rows and columns, but the shape is {source.shape}. Reshape "
            "your data: reshape(-1, 1) gives one column and reshape(1, -1) one row."
        )
    if not source.shape[source.feature_axis]:
        raise ValueError(
            f"The data have no columns: 0 feature(s) (shape={source.shape}) while a minimum of 1 "
            "is required."
        )
    if len(source.shape) > 2 or source.feature_axis == 0:
        return as_rows(source)
    return source


def open_array(data: Any, storage_options: dict[str, Any] | None = None, **options: Any) -> Source:
    """Open an array in its own shape and type. No values are kept; CSV is checked row by row.

    Parameters
    ----------
    data : path, URL, glob, array, DataFrame, xarray object or Zarr group
    storage_options : dict, optional
        The fsspec options for a URL.
    **options
        ``key``, ``columns`` and ``feature_axis``, and for CSV ``delimiter``, ``decimal``,
        ``header``, ``skip_lines``, ``missing`` and ``encoding``. None means the default.
    """
    if not options and not isinstance(data, str | os.PathLike):
        return _open_object(data, None)
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise ValueError(
            f"There is no option {listed(unknown)}. Choose from {listed(_OPTIONS, 9)}."
        )
    options = {name: _plain(value) for name, value in options.items() if value is not None}
    left = dict(options)
    if isinstance(data, str | os.PathLike):
        source = _open_stored(File.at(data, storage_options), left)
    elif text_options := [name for name in CSV_OPTIONS if name in options]:
        raise ValueError(f"The option {listed(text_options)} is for CSV files alone.")
    else:
        source = _open_object(data, options.get("key"))
    if "feature_axis" in left:
        source = _with_feature_axis(source, left["feature_axis"])
    if "columns" in left:
        width = source.shape[source.feature_axis] if len(source.shape) > 1 else 0
        source = source.select(pick_columns(left["columns"], source.columns, width))
    return source.changed(options=source.options | options) if options else source


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _plain(option: Any) -> Any:
    """Give an option as a JSON value, so that a model or a result can record it."""
    if isinstance(option, slice) and option.step is None:
        return f"{'' if option.start is None else option.start}:{option.stop or ''}"
    if isinstance(option, list | tuple | range):
        return [_plain(item) for item in option]
    return option.tolist() if hasattr(option, "tolist") else option


def _open_stored(place: File, options: dict[str, Any]) -> Source:
    import logging

    with reaching(place.url):
        source = open_location(place, options)
    for note in source.notes:
        logging.getLogger(__name__).info(note)
    return source


def _open_object(data: Any, key: Any) -> Source:
    if is_instance(data, "xarray", "Dataset"):
        from hdmv.io.xarray_source import dataset_source

        return dataset_source(data, split_keys(key, data.__contains__), "The Dataset")
    if is_instance(data, "zarr", "Group") or is_instance(data, "zarr", "Array"):
        from hdmv.io.zarr_group import open_node

        return open_node(data, key)
    if is_instance(data, "h5py", "Group"):
        keys = [f"{data.name}/{name}" for name in split_keys(key, data.__contains__)]
        return open_array(data.file.filename, key=keys or data.name.strip("/") or None)
    if key is not None:
        raise ValueError(f"A {type(data).__name__} is one array, so it takes no key.")
    if isinstance(data, Source):
        return data
    if isinstance(data, np.ndarray):
        return ArraySource(data if isinstance(data, np.ma.MaskedArray) else np.asarray(data))
    if is_instance(data, "dask.array", "Array"):
        return SOURCE_OF_ARRAY.get(data.name) or DaskSource(data)
    if is_instance(data, "scipy.sparse", "sparray") or is_instance(
        data, "scipy.sparse", "spmatrix"
    ):
        return ArraySource(sys.modules["scipy.sparse"].csr_array(data))
    return _open_labelled(data) or ArraySource(np.asarray(data))


def _open_labelled(data: Any) -> Source | None:
    if is_instance(data, "pandas", "DataFrame"):
        from hdmv.io.frame_source import FrameSource

        return FrameSource(data)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        from hdmv.io.frame_source import dask_frame_source

        return dask_frame_source(data)
    if is_instance(data, "dask.dataframe", "Series"):
        return DaskSource(data.to_dask_array(lengths=True))
    if is_instance(data, "xarray", "DataArray"):
        from hdmv.io.xarray_source import array_source

        return array_source(data)
    if is_instance(data, "h5py", "Dataset") and os.path.isfile(data.file.filename):
        return open_array(data.file.filename, key=data.name)
    return None


def _with_feature_axis(source: Source, axis: int | str) -> Source:
    names, n_axes = list(source.dimensions or ()), len(source.shape)
    if axis in names:
        axis = names.index(str(axis))
    if not (str(axis).removeprefix("-").isdecimal() and -n_axes <= int(axis) < n_axes):
        named = f"{listed(names)}, or " if names else ""
        raise ValueError(f"There is no axis {axis!r}. Choose from {named}0 to {n_axes - 1}.")
    axis = int(axis) % n_axes
    if axis == source.feature_axis % n_axes:
        return source
    labels = source.labels.along(axis)
    return source.changed(feature_axis=axis, labels=labels, columns=labels.feature_names())
