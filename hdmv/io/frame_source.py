"""pandas and Dask DataFrames as sources, whose results keep their labels."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.io.columns import listed, names_of
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import ALL, Labels, Source


@dataclass(frozen=True, eq=False)
class FrameLabels(Labels):
    """A DataFrame's index and columns, with the sizes of its partitions if it is Dask's."""

    index: Any
    columns: Any
    partitions: tuple[int, ...] | None = None

    def restore(self, result: Any, names: Sequence[str] | None) -> Any:
        if names is None and result.shape[1:] == (len(self.columns),):
            names = self.columns
        if self.partitions is not None:
            blocks = result.rechunk((self.partitions, *result.shape[1:]))
            return sys.modules["dask.dataframe"].from_dask_array(blocks, names, self.index)
        if not isinstance(result, np.ndarray):
            return result
        pandas = sys.modules["pandas"]
        if result.ndim == 1:
            return pandas.Series(result, self.index, copy=False)
        return pandas.DataFrame(result, self.index, names, copy=False)

    def selected(self, positions: Sequence[int]) -> Labels:
        return replace(self, columns=self.columns[list(positions)])

    def along(self, axis: int) -> Labels:
        raise ValueError("The features of a DataFrame are its columns. Transpose it first.")

    def streamed(self) -> Labels:
        return Labels()


class FrameSource(Source):
    """A pandas DataFrame. Columns that are never read, such as text, may be of any type."""

    in_memory = numbered = True
    lazy = False

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.shape, self.dtype, self.chunks = frame.shape, _common_dtype(frame), (1, 1)
        self.columns = names_of(frame.columns)
        self.labels = FrameLabels(frame.index, frame.columns)

    def _take(self, positions: Sequence[int]) -> Source:
        return FrameSource(self.frame.iloc[:, list(positions)]).changed(lazy=self.lazy)

    @cached_property
    def _view(self) -> np.ndarray | None:
        """The values, where they are all of one NumPy type and so rarely need a copy."""
        return self.frame.to_numpy() if set(self.frame.dtypes) == {self.dtype} else None

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        if self._view is not None:
            return self._view[rows, columns]
        return _values(self.frame.iloc[rows, columns], self.dtype)


def dask_frame_source(frame: Any) -> Source:
    """Open a Dask DataFrame. This computes the length of each partition."""
    dtype = _common_dtype(frame)
    partitions = tuple(frame.map_partitions(len).compute())
    meta = np.empty((0, len(frame.columns)), dtype)
    array = frame.map_partitions(_values, dtype, meta=meta)
    array._chunks = (partitions, (len(frame.columns),))
    labels = FrameLabels(frame.index, frame.columns, partitions)
    return DaskSource(array).changed(columns=names_of(frame.columns), labels=labels, numbered=True)


def _numpy_dtype(dtype: Any) -> Any:
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))


def _is_number(dtype: Any) -> bool:
    return isinstance(plain := _numpy_dtype(dtype), np.dtype) and plain.kind in "biufc"


def _common_dtype(frame: Any) -> np.dtype:
    dtypes = set(frame.dtypes)
    if not dtypes or not all(map(_is_number, dtypes)):
        return FLOAT64
    common = np.result_type(*map(_numpy_dtype, dtypes))
    # Nullable types need room for NaN.
    return common if all(isinstance(each, np.dtype) for each in dtypes) else output_dtype(common)


def _values(frame: Any, dtype: np.dtype) -> np.ndarray:
    others = [i for i, each in enumerate(frame.dtypes) if not _is_number(each)]
    infer = sys.modules["pandas"].api.types.infer_dtype
    numbers = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
    if refused := [frame.columns[i] for i in others if infer(frame.iloc[:, i]) not in numbers]:
        raise ValueError(
            f"The column{'s' * (len(refused) > 1)} {listed(refused)} must hold numbers. Drop such "
            "columns, or move them to the index with set_index."
        )
    if dtype.kind != "f":
        return frame.to_numpy(dtype)
    return (frame.mask(frame.isna(), np.nan) if others else frame).to_numpy(dtype, na_value=np.nan)
