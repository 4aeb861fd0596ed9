"""Give results the dimensions and coordinates of an xarray input, in Python and in a store."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hdmv.io.columns import names_of
from hdmv.io.source import Labels, Node

#: Attributes of a written result that say where its features are, so that it opens as rows again.
FEATURE_VARIABLES, FEATURE_DIMENSION = "feature_variables", "feature_dimension"
_NEW_VARIABLE, _NEW_DIMENSION = "result", "component"


@dataclass(frozen=True, eq=False)
class XarrayLabels(Labels):
    """The labels of one array, or of several variables that are stacked along a last axis."""

    dimensions: tuple[Any, ...]
    coordinates: Any
    name: Any = None
    variables: Sequence[Any] | None = None
    axis: int = -1
    #: Results of stored data are plain Dask arrays until they are written.
    stored: bool = False
    in_dataset: bool = False
    attributes: Mapping[str, Any] = field(default_factory=dict)
    describing: Mapping[Any, Any] = field(default_factory=dict)
    grid_mapping: str | None = None
    #: The column names of those plain results, by the Dask array's name.
    _names: dict[str, Any] = field(default_factory=dict)

    def along(self, axis: int) -> XarrayLabels:
        if self.variables is not None:
            raise ValueError("Stacked variables are themselves the features: give no feature axis.")
        return replace(self, axis=axis)

    def feature_names(self) -> list[str] | None:
        index = self.coordinates.indexes.get(self.dimensions[self.axis])
        return None if index is None else names_of(index)

    def selected(self, positions: Sequence[int]) -> Labels:
        if self.variables is not None:
            return replace(self, variables=[self.variables[i] for i in positions])
        picked = {self.dimensions[self.axis]: list(positions)}
        return replace(
            self,
            coordinates=self.coordinates.isel(picked, missing_dims="ignore"),
            describing={
                name: each.isel(picked, missing_dims="ignore")
                for name, each in self.describing.items()
            },
        )

    def streamed(self) -> Labels:
        return replace(self, stored=True)

    def restore(self, result: Any, names: Sequence[str] | None) -> Any:
        if not self.stored:
            return self._labelled(result, names)
        if names is not None and not isinstance(result, np.ndarray):
            self._names[result.name] = names
        return result

    def _labelled(self, result: Any, names: Sequence[str] | None) -> Any:
        xarray = sys.modules["xarray"]
        if self.variables is None:
            array = self._array(result, names)
            is_dataset = self.in_dataset and result.ndim == len(self.dimensions)
            return array.to_dataset() if is_dataset else array
        if result.ndim == len(self.dimensions):
            return _data_array(result, self.coordinates, self.dimensions)
        if names is None and result.shape[-1] == len(self.variables):
            names = self.variables
        if names is None:
            dimensions = (*self.dimensions, self._free(_NEW_DIMENSION))
            return _data_array(result, self.coordinates, dimensions)
        variables = {name: (self.dimensions, result[..., i]) for i, name in enumerate(names)}
        return xarray.Dataset(variables, self.coordinates.coords)

    def _array(self, result: Any, names: Sequence[str] | None) -> Any:
        dimensions, coordinates = list(self.dimensions), self.coordinates
        feature = dimensions[self.axis]
        without = coordinates.drop_dims(feature, errors="ignore")
        if result.ndim < len(dimensions):
            dimensions.remove(feature)
            coordinates = without
        elif names is not None:
            if list(names) != list(map(str, coordinates.indexes.get(feature, ()))):
                coordinates = without.assign_coords({feature: list(names)})
        elif result.shape[self.axis] != coordinates.sizes.get(feature):
            coordinates = without
        return _data_array(result, coordinates, dimensions, self.name)

    def _free(self, name: str) -> str:
        while name in self.dimensions or name in self.coordinates.variables:
            name += "_"
        return name

    def to_store(self, result: Any) -> dict[str, Node]:
        xarray = sys.modules["xarray"]
        if not isinstance(result, xarray.DataArray | xarray.Dataset):
            result = self._labelled(result, self._names.get(result.name))
        root = _plain(self.attributes)
        for stale in ("hdmv", FEATURE_VARIABLES):
            root.pop(stale, None)
        if isinstance(result, xarray.DataArray):
            result = result.to_dataset(name=result.name or self._free(_NEW_VARIABLE))
        elif self.variables is not None:
            root[FEATURE_VARIABLES] = list(map(str, result.data_vars))
        levelled = [name for name in result.dims if _has_levels(result, name)]
        result = result.reset_index(levelled)

        shared: dict[str, Any] = {}
        if others := [str(name) for name in result.coords if name not in result.dims]:
            shared["coordinates"] = " ".join(others)
        if self.grid_mapping in self.describing:
            shared["grid_mapping"] = self.grid_mapping
        if self.variables is None and self.dimensions[self.axis] in result.dims:
            shared[FEATURE_DIMENSION] = str(self.dimensions[self.axis])
        nodes = {"": Node(attributes=root)}
        # The variables' own attributes, such as units and scale, are not true of a result.
        for name, each in result.data_vars.items():
            nodes[str(name)] = Node(each.data, list(map(str, each.dims)), dict(shared))
        wanted = {self.grid_mapping, *(each.attrs.get("bounds") for each in result.coords.values())}
        described = {name: each for name, each in self.describing.items() if name in wanted}
        for name, each in (described | dict(result.coords.variables)).items():
            nodes[str(name)] = _coordinate_node(each)
        return nodes


def _data_array(values: Any, coordinates: Any, dimensions: Sequence[Any], name: Any = None) -> Any:
    array = sys.modules["xarray"].DataArray(values, coordinates.coords, dimensions)
    array.name = name  # Given no name, the constructor takes the Dask array's.
    return array


def _has_levels(dataset: Any, dimension: Any) -> bool:
    return getattr(dataset.indexes.get(dimension), "nlevels", 1) > 1


def _coordinate_node(variable: Any) -> Node:
    variable = variable.to_base_variable().copy(deep=False)
    variable.encoding = {}
    if variable.dtype.kind in "OUT" and not _holds_dates(variable):
        values = variable.to_numpy().astype(np.dtypes.StringDType())
    else:
        if variable.dtype.kind in "MmO":
            variable = sys.modules["xarray"].conventions.encode_cf_variable(variable.compute())
        values = variable.chunk("auto").data if variable.ndim > 1 else variable.to_numpy()
    attributes = _plain(variable.attrs)
    attributes.pop("_FillValue", None)
    return Node(values, list(map(str, variable.dims)), attributes)


def _holds_dates(variable: Any) -> bool:
    return bool(variable.size) and hasattr(variable.to_numpy().flat[0], "calendar")


def _plain(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Give attributes as JSON values."""

    def convert(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(dict(attributes), default=convert))
