"""What the engine knows of any input: its shape, its grain, and how to read a part."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

ALL = slice(None)


@dataclass(frozen=True)
class Node:
    """A Zarr array to be written, or a group if it has no values."""

    values: Any = None
    dimension_names: Sequence[str] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


class Source:
    """Rows that can be read a part at a time, from any thread or process.

    A reader subclasses this, sets ``shape``, ``dtype`` and ``chunks``, and implements `read`.
    It must pickle without its data, unless those are in memory.

    Attributes
    ----------
    shape : tuple of int
        Rows, then columns. Labels and scores have no columns.
    dtype : numpy.dtype
        The type of the values that `read` gives.
    chunks : tuple of int
        The shape of the smallest part that storage gives out.
    location : str or None
        Where the data are stored, with no credentials.
    columns : sequence of str or None
        The columns' names.
    in_memory : bool
        Whether the data are in this process, so that work on them stays here.
    lazy : bool
        Whether results are Dask arrays.
    sparse : bool
        Whether `read` gives SciPy CSR arrays.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    location: str | None = None
    columns: Sequence[str] | None = None
    in_memory = False
    lazy = True
    sparse = False

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        """Give a contiguous range of rows and columns. Callers never write to the result."""
        raise NotImplementedError

    @property
    def row_bytes(self) -> int:
        """The memory that one row takes, on average, once read."""
        return max(1, int(np.prod(self.shape[1:])) * self.dtype.itemsize)

    def locations(self) -> list[str]:
        """List every place that these data are read from, so that nothing overwrites one."""
        return [] if self.location is None else [self.location]

    def streamed(self) -> Self:
        """Give the same data as a source whose results are lazy."""
        twin = copy.copy(self)
        twin.lazy = True
        return twin

    def with_columns(self, names: Sequence[str]) -> Source:
        """Give these data with their columns in the order of a fitted model's ``names``."""
        if self.columns is not None and list(self.columns) != list(names):
            raise ValueError("The column names differ from those that the model was fitted on.")
        return self

    def restore(self, result: Any, names: Sequence[str] | None = None) -> Any:
        """Give a result of one entry or row for each row the input's labels and layout."""
        return result

    def to_store(self, result: Any) -> dict[str, Node]:
        """Lay out a lazy result as Zarr nodes, by their paths. The root's path is empty."""
        return {"": Node(result)}


def unmasked(values: Any) -> Any:
    """Turn masked values into NaN, so that they count as missing and never as data."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    return np.ma.filled(values.astype(np.result_type(values.dtype, np.float16)), np.nan)


class ArraySource(Source):
    """A NumPy array, masked array, memory map or SciPy CSR array."""

    in_memory = True
    lazy = False

    def __init__(self, values: Any) -> None:
        self.values = values
        self.shape, self.dtype = values.shape, values.dtype
        self.chunks = (1,) * values.ndim
        self.sparse = not isinstance(values, np.ndarray)
        self.location = mapped_file(values)

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        return unmasked(self.values[rows] if columns == ALL else self.values[rows, columns])


class RowNumbers(Source):
    """The number of each row, for block functions that need to know where they are."""

    def __init__(self, n_rows: int) -> None:
        self.shape, self.dtype, self.chunks = (n_rows,), np.dtype(np.int64), (1,)

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        return np.arange(*rows.indices(self.shape[0]))


def mapped_file(values: Any) -> str | None:
    """Give the file behind a memory map, or behind any view of one."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and values.filename:
            return str(values.filename)
        values = values.base
    return None
