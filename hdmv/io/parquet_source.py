"""Read a Parquet file: its columns of numbers, or one column of lists."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hdmv.dtypes import output_dtype
from hdmv.extras import require
from hdmv.io.columns import (
    column_notes,
    is_identifier,
    listed,
    match_columns,
    names_of,
    pick_columns,
)
from hdmv.io.files import File, reading
from hdmv.io.pieces import EmptyTableError, TableSource
from hdmv.io.source import Source
from hdmv.io.spool import Spool

_PIECE_BYTES = 8 * 2**20
_SAMPLE_ROWS = 200
_MOST_KEPT_GROUPS = max(4, os.cpu_count() or 1)
_LAST_USE: WeakKeyDictionary[_RowGroup, float] = WeakKeyDictionary()
_LAST_USE_LOCK = threading.Lock()


class _RowGroup:
    """The batches of a large row group, kept on disk as they are decoded.

    A row group can only be decoded from its start, and tasks ask for its batches in any order.
    """

    def __init__(self) -> None:
        self.lock, self.spool = threading.Lock(), Spool()
        self.decoded: Iterator[np.ndarray] = iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowGroup, ()

    def batch(self, wanted: int, decoded: Iterator[np.ndarray]) -> np.ndarray:
        """Give a batch. ``decoded`` yields them all, and is used if none are kept."""
        with _LAST_USE_LOCK:
            _LAST_USE[self] = time.monotonic()
            for stale in sorted(_LAST_USE, key=_LAST_USE.__getitem__)[:-_MOST_KEPT_GROUPS]:
                del _LAST_USE[stale]
                with stale.lock:
                    stale.spool, stale.decoded = Spool(), iter(())
        with self.lock:
            if not self.spool:
                self.decoded = decoded
            try:
                for batch in range(min(len(self.spool), wanted), wanted + 1):
                    values = self.spool.get(batch, self.decoded.__next__)
            except BaseException:
                self.spool = Spool()  # The reader cannot go on.
                raise
            return values


class ParquetSource(TableSource):
    """One file, decoded in batches however large its row groups are. Nulls become NaN."""

    def __init__(self, file: File, columns: Any = None) -> None:
        self.file = file
        self._metadata: Any = None
        require("pyarrow.parquet", "tables", "Reading Parquet")
        with reading(file, "a Parquet file"), file.open() as stream:
            table = self._table(stream)
            schema, metadata = table.schema_arrow, table.metadata
        names = schema.names
        self.header = names_of(names)
        if not metadata.num_rows:
            raise EmptyTableError(f"{file} has no rows.")
        if len(set(names)) < len(names):
            match_columns(names, names)
        if columns is None:
            self.fields = self._obvious_fields(schema)
        else:
            self.fields = [names[i] for i in pick_columns(columns, names, len(names))]
        self.chosen = self.fields
        types = [schema.field(name).type for name in self.fields]
        self.is_list = len(types) == 1 and _is_list(types[0])
        if self.is_list:
            types, width = [types[0].value_type], self._list_length()
        else:
            self.columns, width = self.fields if self.header else None, len(types)
        if others := [name for name, t in zip(self.fields, types, strict=True) if not _dtype(t)]:
            raise ValueError(
                f"In {file}, {listed(others)} must hold numbers. Pick columns of numbers, or one "
                "column of lists of numbers, with --columns (columns=)."
            )
        self.dtype = output_dtype(np.result_type(*set(map(_dtype, types))))
        self.batch_rows = max(1, _PIECE_BYTES // (width * self.dtype.itemsize))
        groups = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self.batches = [
            (group, start // self.batch_rows, min(self.batch_rows, n_rows - start))
            for group, n_rows in enumerate(groups)
            for start in range(0, n_rows, self.batch_rows)
        ]
        self._large = {i: _RowGroup() for i, size in enumerate(groups) if size > self.batch_rows}
        self._set_pieces([n_rows for _, _, n_rows in self.batches], width)

    def _reopen(self, positions: Sequence[int]) -> Source:
        return ParquetSource(self.file, positions)

    def _table(self, stream: Any) -> Any:
        from pyarrow.parquet import ParquetFile

        # Without a buffer, Arrow loads a row group's columns whole.
        table = ParquetFile(stream, metadata=self._metadata, buffer_size=2**16, pre_buffer=False)
        self._metadata = table.metadata
        return table

    def _read(self, fields: list[str], n_rows: int, group: int | None = None) -> Any:
        with self.file.open() as stream:
            groups = None if group is None else [group]
            yield from self._table(stream).iter_batches(n_rows, groups, fields)

    def _obvious_fields(self, schema: Any) -> list[str]:
        from pyarrow import types

        index = (schema.pandas_metadata or {}).get("index_columns", [])
        left_out = {name: "the index" for name in index if isinstance(name, str)}
        fields = [field for field in schema if field.name not in left_out]
        lists = [f.name for f in fields if _is_list(f.type) and _dtype(f.type.value_type)]
        numbers = [f.name for f in fields if _dtype(f.type) and not types.is_boolean(f.type)]
        if numbers:
            with (
                reading(self.file, "a Parquet file"),
                closing(self._read(numbers, _SAMPLE_ROWS)) as r,
            ):
                sample: dict[str, Any] = next((batch.to_pydict() for batch in r), {})
            for name, values in sample.items():
                position = 0 if name == fields[0].name and not lists else None
                if is_identifier(name if self.header else None, values, position):
                    left_out[name] = "identifiers"
        numbers = [name for name in numbers if name not in left_out]
        # Lists of whole numbers beside a table of numbers may be tags or tokens.
        are_tags = len(numbers) > 1 and any(
            types.is_integer(schema.field(name).type.value_type) for name in lists
        )
        if len(lists) > 1 or are_tags or not (lists or numbers):
            raise ValueError(
                f"{self.file} has {'several kinds of data' if lists else 'no column of data'}. "
                f"Pick from {listed(lists + numbers or schema.names, 20)} with --columns "
                "(columns=)."
            )
        chosen = lists or numbers
        reason, used = "not the column of lists" if lists else "not numbers", set(chosen)
        left_out |= {
            f.name: reason for f in fields if f.name not in used and f.name not in left_out
        }
        self.notes = column_notes(chosen, left_out)
        return chosen

    def _list_length(self) -> int:
        with reading(self.file, "a Parquet file"), closing(self._read(self.fields, 64)) as batches:
            cells = (cell for batch in batches for cell in batch.column(0))
            length = next((len(cell) for cell in cells if cell.is_valid), 0)
        if not length:
            raise ValueError(
                f"The first list in column {self.fields[0]!r} of {self.file} is empty."
            )
        return length

    def _decode(self, piece: int) -> np.ndarray:
        group, batch, _ = self.batches[piece]
        # Through a copy, since a waiting reader must not keep its own row group alive.
        decoded = self.changed(_large={})._pieces_from(piece - batch)
        if group in self._large:
            return self._large[group].batch(batch, decoded)
        return next(decoded)

    def _pieces_from(self, first: int) -> Iterator[np.ndarray]:
        """Yield the pieces of the row group that starts with this one."""
        group = self.batches[first][0]
        batches = self._read(self.fields, self.batch_rows, group)
        for piece in range(first, len(self.batches)):
            with reading(self.file, "a Parquet file"):
                if (batch := next(batches)).num_rows != self.batches[piece][2]:
                    raise ValueError(f"row group {group} does not have the rows that it declares.")
            if self.is_list:
                yield self._list_values(batch.column(0), self.edges[piece])
            else:
                yield arrow_matrix(batch.select(self.fields), self.dtype)

    def _list_values(self, lists: Any, first_row: int) -> np.ndarray:
        from pyarrow.compute import list_value_length

        width = self.shape[1]
        lengths = list_value_length(lists).fill_null(width).to_numpy()
        if len(wrong := np.flatnonzero(lengths != width)):
            raise ValueError(
                f"In {self.file}, row {first_row + wrong[0]} of {self.fields[0]!r} has "
                f"{lengths[wrong[0]]} values, and the first row has {width}."
            )
        values = lists.flatten().to_numpy(zero_copy_only=False)
        values = values.reshape(-1, width).astype(self.dtype, copy=False)
        if not lists.null_count:
            return values
        out = np.full((len(lists), width), np.nan, self.dtype)
        out[np.asarray(lists.is_valid())] = values
        return out


def arrow_matrix(batch: Any, dtype: np.dtype) -> np.ndarray:
    """Give an Arrow batch of numbers as a C-ordered matrix, with NaN for nulls."""
    import pyarrow

    kind = pyarrow.from_numpy_dtype(dtype)
    if set(batch.schema.types) != {kind}:
        batch = batch.cast(pyarrow.schema((name, kind) for name in batch.schema.names), safe=False)
    return np.asarray(batch.to_tensor(null_to_nan=True))


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _dtype(kind: Any) -> str | None:
    """Name the NumPy type for an Arrow type of numbers."""
    from pyarrow import types

    if types.is_floating(kind):
        return f"f{kind.bit_width // 8}"
    if types.is_integer(kind) or types.is_boolean(kind):
        return str(kind)
    return "f8" if types.is_decimal(kind) else None
