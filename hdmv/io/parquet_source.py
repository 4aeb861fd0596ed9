"""Read a Parquet file: its columns of numbers, or one column of lists."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.extras import require
from hdmv.io.columns import column_notes, is_identifier, listed, names_of, pick_columns
from hdmv.io.files import File, reading
from hdmv.io.pieces import TableSource
from hdmv.io.source import Source

_PIECE_BYTES = 8 * 2**20
_SAMPLE_ROWS = 200
_MOST_CURSORS = 8
# Decoding this many batches again costs less than keeping them.
_FEW_BATCHES = 3


class _Cursors:
    """Readers that stopped inside a row group, which can only be decoded from its start.

    Tasks run in any order, so the batches that a reader passes over go to a temporary file.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: list[tuple[int, int, Iterator[Any]]] = []
        self.metadata: Any = None
        self.passed: dict[int, tuple[Any, dict[int, int]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cursors, ()

    def take(self, group: int, batch: int) -> tuple[int, Iterator[Any] | None]:
        """Give the reader that is nearest before a batch, and the batch that it gives next."""
        with self.lock:
            usable = [each for each in self.waiting if each[0] == group and each[1] <= batch]
            if not usable:
                return 0, None
            self.waiting.remove(nearest := max(usable, key=lambda each: each[1]))
            return nearest[1:]

    def set_aside(self, group: int, batch: int, values: np.ndarray) -> None:
        with self.lock:
            if group not in self.passed:
                if len(self.passed) == _MOST_CURSORS:
                    self.passed.pop(next(iter(self.passed)))[0].close()
                file = tempfile.TemporaryFile()  # noqa: SIM115 - open while the source lives
                weakref.finalize(self, file.close)
                self.passed[group] = file, {}
            file, offsets = self.passed[group]
            if batch not in offsets:
                offset = file.seek(0, 2)
                np.save(file, values)
                offsets[batch] = offset

    def recall(self, group: int, batch: int) -> np.ndarray | None:
        with self.lock:
            file, offsets = self.passed.get(group, (None, {}))
            if file is None or batch not in offsets:
                return None
            file.seek(offsets[batch])
            return np.load(file)

    def keep(self, group: int, batch: int, reader: Iterator[Any]) -> None:
        with self.lock:
            self.waiting = [*self.waiting, (group, batch, reader)][-_MOST_CURSORS:]


class ParquetSource(TableSource):
    """One file, decoded in batches however large its row groups are. Nulls become NaN."""

    def __init__(self, file: File, columns: Any = None) -> None:
        self.file, self._cursors = file, _Cursors()
        require("pyarrow.parquet", "tables", "Reading Parquet")
        with reading(file, "a Parquet file"), file.open() as stream:
            table = self._table(stream)
            schema, metadata = table.schema_arrow, table.metadata
        names = schema.names
        self.header = names_of(names)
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
        self._set_pieces([n_rows for _, _, n_rows in self.batches], width)

    def _reopen(self, positions: Sequence[int]) -> Source:
        return ParquetSource(self.file, positions)

    def _table(self, stream: Any) -> Any:
        from pyarrow.parquet import ParquetFile

        # Without a buffer, Arrow loads a row group's columns whole.
        table = ParquetFile(
            stream, metadata=self._cursors.metadata, buffer_size=2**16, pre_buffer=False
        )
        self._cursors.metadata = table.metadata
        return table

    def _read(self, fields: list[str], n_rows: int, group: int | None = None) -> Any:
        with self.file.open() as stream:
            groups = None if group is None else [group]
            yield from self._table(stream).iter_batches(n_rows, groups, fields, use_threads=False)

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
        if len(lists) > 1 or not (lists or numbers):
            raise ValueError(
                f"{self.file} has {'several columns of lists' if lists else 'no column of data'}. "
                f"Pick from {listed(lists or schema.names, 20)} with --columns (columns=)."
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
        group, wanted, _ = self.batches[piece]
        if (kept := self._cursors.recall(group, wanted)) is not None:
            return kept
        position, reader = self._cursors.take(group, wanted)
        reader = reader or self._read(self.fields, self.batch_rows, group)
        for passed in range(position, wanted):
            values = self._next_piece(reader, piece - wanted + passed)
            if wanted - position > _FEW_BATCHES:
                self._cursors.set_aside(group, passed, values)
        values = self._next_piece(reader, piece)
        if piece + 1 < len(self.batches) and self.batches[piece + 1][0] == group:
            self._cursors.keep(group, wanted + 1, reader)
        return values

    def _next_piece(self, reader: Iterator[Any], piece: int) -> np.ndarray:
        group, _, n_rows = self.batches[piece]
        with reading(self.file, "a Parquet file"):
            if (batch := next(reader)).num_rows != n_rows:
                raise ValueError(f"row group {group} does not have the rows that it declares.")
        if self.is_list:
            return self._list_values(batch.column(0), self.edges[piece])
        return arrow_matrix([batch.column(name) for name in self.fields], self.dtype)

    def _list_values(self, lists: Any, first_row: int) -> np.ndarray:
        from pyarrow.compute import list_value_length

        width = self.shape[1]
        lengths = list_value_length(lists).fill_null(width).to_numpy()
        if len(wrong := np.flatnonzero(lengths != width)):
            raise ValueError(
                f"In {self.file}, row {first_row + wrong[0]} of {self.fields[0]!r} has "
                f"{lengths[wrong[0]]} values, and the first row has {width}."
            )
        values = _numpy(lists.flatten()).reshape(-1, width).astype(self.dtype, copy=False)
        if not lists.null_count:
            return values
        out = np.full((len(lists), width), np.nan, self.dtype)
        out[_numpy(lists.is_valid())] = values
        return out


def arrow_matrix(columns: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Give Arrow columns of numbers as a C-ordered matrix, with NaN for nulls."""
    return np.ascontiguousarray(np.array([_numpy(column) for column in columns], dtype).T)


def _numpy(column: Any) -> np.ndarray:
    values = column.to_numpy(zero_copy_only=False)
    # Decimals, and booleans with nulls, come as objects.
    return values.astype(FLOAT64) if values.dtype == object else values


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
