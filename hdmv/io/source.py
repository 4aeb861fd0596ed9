"""What the engine knows of any input: its shape, its grain, and how to read a part."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hdmv.io.columns import is_numbering, match_columns, numbers
from hdmv.io.files import File, fingerprint_of

ALL = slice(None)
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Node:
    """A Zarr array to be written, or a group if it has no values."""

    values: Any = None
    dimension_names: Sequence[str] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


class Labels:
    """What an input has beside its values, and its results get back. A plain array has nothing."""

    def restore(self, result: Any, names: Sequence[str] | None) -> Any:
        return result

    def to_store(self, result: Any) -> dict[str, Node]:
        return {"": Node(result)}

    def selected(self, positions: Sequence[int]) -> Labels:
        """Give the labels of some of the columns."""
        return self

    def along(self, axis: int) -> Labels:
        """Give the labels for features along another axis."""
        return self

    def feature_names(self) -> list[str] | None:
        """Give the names along the feature axis, where it has a coordinate."""
        return None

    def streamed(self) -> Labels:
        """Give the labels for lazy results."""
        return self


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
    options : dict
        The options that open the same data at ``location`` again, with no credentials.
    files : sequence of File
        The files and folders that hold the data.
    columns : sequence of str or None
        The columns' names.
    numbered : bool
        Whether the columns have labels, though these may only count them, as a DataFrame's can.
    feature_axis : int
        The axis that becomes the columns when an array of any shape is taken as rows.
    dimensions : sequence of str or None
        The axes' names.
    notes : tuple of str
        The choices that the reader made, for the user to see.
    in_memory : bool
        Whether the data are in this process, so that work on them stays here.
    lazy : bool
        Whether results are Dask arrays.
    sparse : bool
        Whether `read` gives SciPy CSR arrays.
    is_mapped : bool
        Whether part of a stored chunk can be read without the rest.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    location: str | None = None
    options: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed
    files: Sequence[File] = ()
    columns: Sequence[str] | None = None
    numbered = False
    feature_axis = -1
    dimensions: Sequence[str] | None = None
    labels = Labels()
    notes: tuple[str, ...] = ()
    in_memory = False
    lazy = True
    sparse = False
    is_mapped = False

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        """Give a contiguous range of rows and columns. Callers never write to the result."""
        raise NotImplementedError

    def part(self, index: Index) -> Any:
        """Give a contiguous range along each of the leading axes."""
        return self.read(*index)

    @property
    def n_stored(self) -> int:
        """The number of values that are stored: for sparse data, those that are not zero."""
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        """The memory that one row takes, on average, once read."""
        if self.sparse:
            # Each value has a column number, and each row a pointer.
            return 8 + self.n_stored * (self.dtype.itemsize + 4) // max(1, self.shape[0])
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    def locations(self) -> list[str]:
        """List every place that these data are read from, so that nothing overwrites one."""
        if self.files:
            return [file.location for file in self.files]
        return [] if self.location is None else [self.location]

    def fingerprint(self) -> str | None:
        """Give a token that changes with the stored data or the options, or None if unknown.

        It comes from the files' sizes and their modification times or ETags. No values are read.
        """
        if self.in_memory or not self.files:
            return None
        return fingerprint_of(self.files, [self.shape, str(self.dtype), self.options])

    def streamed(self) -> Self:
        """Give the same data as a source whose results are lazy."""
        return self.changed(lazy=True, labels=self.labels.streamed())

    def changed(self, **attributes: Any) -> Self:
        """Give a copy with other attributes."""
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def with_columns(self, names: Sequence[str]) -> Source:
        """Give these data with their columns in the order of a fitted model's ``names``."""
        present = self.columns
        if present is None and self.numbered and is_numbering(names):
            present = numbers(self.shape[1])
        if present is None or list(present) == list(names):
            return self
        chosen = self.select(match_columns(present, names))
        chosen.options = self.options | {"columns": list(names)}
        return chosen

    def select(self, positions: Sequence[int]) -> Source:
        """Give some of the columns, in the given order."""
        chosen = self._take(positions)
        chosen.labels = self.labels.selected(positions)
        if self.columns is not None:
            chosen.columns = [self.columns[position] for position in positions]
        return chosen

    def _take(self, positions: Sequence[int]) -> Source:
        return Selection(self, positions)

    def restore(self, result: Any, names: Sequence[str] | None = None) -> Any:
        """Give a result of one entry or row for each row the input's labels and layout.

        ``names`` are those of the result's columns, where they are not the input's.
        """
        return self.labels.restore(result, None if names is None else list(names))

    def to_store(self, result: Any) -> dict[str, Node]:
        """Lay out a lazy result as Zarr nodes, by their paths. The root's path is empty."""
        return self.labels.to_store(result)

    def inherit(self, other: Source) -> None:
        """Take over all that another source knows, as a view of it does."""
        for name in (
            *("shape", "dtype", "chunks", "location", "options", "files", "columns", "labels"),
            *("feature_axis", "dimensions", "notes", "numbered", "in_memory", "lazy", "sparse"),
        ):
            setattr(self, name, getattr(other, name))


class GridSource(Source):
    """An array of any number of dimensions. A subclass implements `part`."""

    def part(self, index: Index) -> Any:
        raise NotImplementedError

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        return self.part((rows,) if columns == ALL else (rows, columns))

    def padded(self, index: Index) -> list[slice]:
        """Give an index with a range for every axis."""
        return [*index, *[ALL] * (len(self.shape) - len(index))]


class Selection(GridSource):
    """Some of another source's columns."""

    def __init__(self, whole: Source, positions: Sequence[int]) -> None:
        self.inherit(whole)
        self.whole, self.positions = whole, np.asarray(positions)
        self.axis = whole.feature_axis % len(whole.shape)
        self.shape = (*whole.shape[: self.axis], len(positions), *whole.shape[self.axis + 1 :])

    @property
    def n_stored(self) -> int:
        return self.whole.n_stored if self.sparse else super().n_stored

    @property
    def row_bytes(self) -> int:
        # The columns between the chosen ones are read too.
        span = int(np.ptp(self.positions)) + 1
        return super().row_bytes * (1 if self.sparse else -(-span // len(self.positions)))

    def locations(self) -> list[str]:
        return [*super().locations(), *self.whole.locations()]

    def part(self, index: Index) -> Any:
        ranges = self.padded(index)
        wanted = self.positions[ranges[self.axis]]
        ranges[self.axis] = slice(first := int(wanted.min()), int(wanted.max()) + 1)
        span = self.whole.part(tuple(ranges))
        return span[:, wanted - first] if self.sparse else span.take(wanted - first, self.axis)


def unmasked(values: Any) -> Any:
    """Turn masked values into NaN, so that they count as missing and never as data."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    return np.ma.filled(values.astype(np.result_type(values.dtype, np.float16)), np.nan)


class ArraySource(GridSource):
    """A NumPy array, masked array, memory map or SciPy CSR array."""

    in_memory = True
    lazy = False

    def __init__(self, values: Any) -> None:
        self.values = values
        self.shape, self.dtype = values.shape, values.dtype
        self.chunks = (1,) * values.ndim
        self.sparse = not isinstance(values, np.ndarray)
        self.location = mapped_file(values)

    @property
    def n_stored(self) -> int:
        return self.values.size

    def part(self, index: Index) -> Any:
        if self.sparse and len(index) == 1 and len(self.shape) == 2:
            return _sparse_rows(self.values, range(self.shape[0])[index[0]])
        return unmasked(self.values[index])


def _sparse_rows(matrix: Any, rows: range) -> Any:
    """Give rows of a CSR array as a view. SciPy's slices and constructor would copy them."""
    pointers = matrix.indptr[rows.start : rows.start + len(rows) + 1]
    view = type(matrix)((len(rows), matrix.shape[1]), dtype=matrix.dtype)
    stored = slice(pointers[0], pointers[-1])
    view.data, view.indices = matrix.data[stored], matrix.indices[stored]
    view.indptr = pointers - pointers[0]
    return view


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
