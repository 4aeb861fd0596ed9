"""xarray objects and stores as sources."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hdmv.extras import require
from hdmv.io.columns import listed
from hdmv.io.cubes import StackSource
from hdmv.io.dask_source import DaskSource, stored_inputs
from hdmv.io.files import File, reading
from hdmv.io.groups import CF_PACKING, no_such_key, obvious_key
from hdmv.io.source import ArraySource, Index, Source
from hdmv.io.spool import ChunkedSource
from hdmv.io.xarray_labels import FEATURE_DIMENSION, FEATURE_VARIABLES, XarrayLabels


def open_dataset(store: Any, engine: str, **options: Any) -> Any:
    """Open a store lazily. Times stay as they are stored, and so are copied exactly."""
    xarray = require("xarray", "xarray", "Reading arrays with named dimensions")
    return xarray.open_dataset(
        store, engine=engine, cache=False, decode_times=False, decode_timedelta=False, **options
    )


class VariableSource(ChunkedSource):
    """A variable that xarray reads from storage, applying its scale and fill value."""

    def __init__(self, variable: Any, place: Any) -> None:
        self.variable, self.place = variable, str(place)
        stored = variable.encoding.get("preferred_chunks", {})
        chunks = tuple(stored.get(name, 1) for name in variable.dims)
        super().__init__(variable.shape, variable.dtype, chunks)

    def locations(self) -> list[str]:
        return [*super().locations(), *stored_inputs(self.variable)]

    def _decode(self, index: Index) -> np.ndarray:
        with reading(f"A chunk of {self.place}", "readable"):
            return self.variable[index].to_numpy()


def _values(variable: Any, place: Any) -> Source:
    if variable.chunks is not None:
        return DaskSource(variable.data)
    return (
        ArraySource(variable.to_numpy()) if variable._in_memory else VariableSource(variable, place)
    )


def _stacked(variables: dict[str, Any], place: Any) -> Source:
    if any(variable.chunks is not None for variable in variables.values()):
        import dask.array as da

        arrays = [variable.chunk().data for variable in variables.values()]
        return DaskSource(da.stack(arrays, axis=-1)).changed(columns=list(variables))
    return StackSource({name: _values(variable, place) for name, variable in variables.items()})


def array_source(array: Any, place: Any = "the array", **labels: Any) -> Source:
    """Open a DataArray. Its features are along its last axis, unless it is a written result."""
    source = _values(array.variable, place)
    source.dimensions, source.files = list(map(str, array.dims)), _origins(array)
    if array.ndim > 1 and (marked := array.attrs.get(FEATURE_DIMENSION)) in array.dims:
        source.feature_axis = array.dims.index(marked)
    source.labels = XarrayLabels(
        array.dims, array.coords.to_dataset(), array.name, axis=source.feature_axis, **labels
    )
    source.columns = source.labels.feature_names() if array.ndim > 1 else None
    return source


def dataset_source(dataset: Any, keys: Sequence[str], place: Any, stored: bool = False) -> Source:
    """Open some variables of a Dataset. In memory the default is all; in a store, the only one."""
    describing = _describing(dataset)
    shapes = {
        str(name): each.shape
        for name, each in dataset.data_vars.items()
        if each.ndim and each.dtype.kind in "biufc" and name not in describing
    }
    marked = dataset.attrs.get(FEATURE_VARIABLES, []) if stored else list(shapes)
    names = list(keys) or (marked if set(marked) == set(shapes) else [])
    is_stack = len(names) > 1 or (
        bool(names) and not keys and (stored or len(shapes[names[0]]) < 2)
    )
    names = names or [obvious_key(shapes, place)]
    by_name = {str(name): name for name in dataset.variables}
    if absent := [name for name in names if name not in by_name]:
        raise no_such_key(absent[0], shapes, place)
    chosen = dataset[[by_name[name] for name in names]]
    first = chosen[by_name[names[0]]]
    labels = {
        "stored": stored,
        "in_dataset": True,
        "attributes": dataset.attrs,
        "describing": {name: dataset.variables[name] for name in describing},
        "grid_mapping": first.attrs.get("grid_mapping"),
    }
    if is_stack:
        arrays = {name: chosen.variables[by_name[name]] for name in names}
        if any(set(each.dims) != set(first.dims) for each in arrays.values()):
            found = ", ".join(f"{name} {each.dims}" for name, each in arrays.items())
            raise ValueError(
                f"Only variables with the same dimensions can be stacked, not {found}. "
                "Pick some with --key (key=)."
            )
        source = _stacked({n: each.transpose(*first.dims) for n, each in arrays.items()}, place)
        variables = [by_name[name] for name in names]
        coordinates = chosen.coords.to_dataset()
        source.labels = XarrayLabels(first.dims, coordinates, variables=variables, **labels)
    else:
        source = array_source(first, place, **labels)
    source.files = _origins(dataset, *chosen.variables.values())
    if stored:
        source.notes = _notes({name: chosen[by_name[name]] for name in names}, bool(keys))
    return source


def _describing(dataset: Any) -> set[Any]:
    """Name the variables that describe coordinates: cell bounds and map projections."""
    attributes = (each.attrs for each in dataset.variables.values())
    named = {str(each.get(key)) for each in attributes for key in ("bounds", "grid_mapping")}
    return named & set(dataset.variables)


def _origins(*objects: Any) -> list[File]:
    paths = {each.encoding.get("source") for each in objects}
    return [File.at(path) for path in paths if isinstance(path, str) and os.path.exists(path)]


def _notes(arrays: dict[str, Any], were_named: bool) -> tuple[str, ...]:
    notes = [] if were_named else [f"Read the array{'s' * (len(arrays) > 1)} {listed(arrays)}."]
    for name, array in arrays.items():
        packing = {key: array.encoding[key] for key in sorted(CF_PACKING & array.encoding.keys())}
        if used := [f"{key} {value}" for key, value in packing.items() if str(value) != "nan"]:
            notes.append(f"Applied {', '.join(used)} to {name!r}.")
    return tuple(notes)
