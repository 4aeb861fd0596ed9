"""Read a CSV or TSV file. Opening it checks every row, and notes where its pieces start."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT64
from hdmv.extras import require
from hdmv.io.columns import column_notes, listed, pick_columns
from hdmv.io.csv_cells import is_either_way, resembles_number
from hdmv.io.csv_layout import CsvHead, CsvLayout, Record, bad_quoting, records
from hdmv.io.files import COMPRESSIONS, File, Unpacked, reading
from hdmv.io.parquet_source import arrow_matrix
from hdmv.io.pieces import EmptyTableError, TableSource
from hdmv.io.source import Source

_PIECE_BYTES = 4 * 2**20
# The layout is judged from this many lines, or from fewer if they are long.
_HEAD_LINES, _FEWEST_HEAD_LINES, _HEAD_BYTES = 200, 12, 2**20
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|median):?", re.IGNORECASE)
# The lines at the end that may sum up a table, and the rows that make an exact sum no accident.
_SUMMARY_LINES, _FEWEST_SUMMED_ROWS = 8, 10


@dataclass
class _Parsed:
    """The whole rows at the start of some text."""

    values: np.ndarray
    n_bytes: int
    n_lines: int
    blank_lines: list[int] = field(default_factory=list)


class CsvSource(TableSource):
    """A delimited text file. A row is read, or skipped as blank, or refused by its line number."""

    def __init__(
        self, file: File, columns: Any = None, encoding: str | None = None, **options: Any
    ) -> None:
        require("pyarrow.csv", "tables", "Reading CSV")
        self.file, self.dtype = _seekable_utf8(file, encoding), FLOAT64
        lines = self._head(_HEAD_LINES + options.get("skip_lines", 0))
        texts = [self._decoded(line, number) for number, line in enumerate(lines, 1)]
        texts[:1] = [text.removeprefix("\ufeff") for text in texts[:1]]
        with io.TextIOWrapper(self.file.open(), "utf-8", "replace") as all_lines:
            head = CsvHead(texts, all_lines, file, **options)
        self.layout: CsvLayout = head.layout
        self.header = self.layout.header
        if self.header == [str(i) for i in range(self.layout.width)]:
            self.header = None
        self.label_columns = [j for j, is_numeric in enumerate(head.is_numeric) if not is_numeric]
        self.start = sum(map(len, lines[: self.layout.n_leading_lines]))
        if not self.start and lines[0].startswith(codecs.BOM_UTF8):
            self.start = len(codecs.BOM_UTF8)
        if columns is None:
            used, left_out = head.obvious_columns()
            self.label_columns = list(left_out)
            head.refuse_late_numbers(self._scan(used, left_out))
        else:
            self._scan(pick_columns(columns, self.header, self.layout.width))

    def _reopen(self, positions: Sequence[int]) -> Source:
        twin = self.changed()
        twin._scan(positions)
        return twin

    def _head(self, n_lines: int) -> list[bytes]:
        with self.file.open() as stream:
            text = b""
            while more := stream.read(max(_HEAD_BYTES, len(text))):
                text += more
                lines = text.splitlines(keepends=True)
                if (
                    len(more) >= _HEAD_BYTES
                    and len(lines) > n_lines - _HEAD_LINES + _FEWEST_HEAD_LINES
                ):
                    return lines[:-1][:n_lines]
        return text.splitlines(keepends=True)[:n_lines]

    def _decoded(self, line: bytes, number: int) -> str:
        try:
            text = line.decode()
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise ValueError(
                f"Line {number} of {self.file} is not UTF-8 text. Give its --encoding "
                "(encoding=), such as cp1252 or utf-16."
            )
        return text

    def _scan(self, used: Sequence[int], left_out: dict[int, str] | None = None) -> list[Record]:
        """Parse the whole file once, to note where each piece lies. Give its last rows."""
        self.used, self.pieces = list(used), []
        sizes, blank_lines, has_values = [], [], np.zeros(len(used), bool)
        sums, last, tail = np.zeros(len(used)), np.zeros(len(used)), b""
        offset, line, text = self.start, self.layout.n_leading_lines + 1, b""
        with self.file.open() as stream:
            stream.read(offset)
            while True:
                text += (more := stream.read(max(_PIECE_BYTES, len(text))))
                is_last = not (more and stream.read(1) and stream.seek(-1, 1))
                end = self._table_end(text if is_last else text[: _last_line_end(text)])
                parsed = self._parse(text[:end], line, is_last)
                self.pieces.append((offset, offset + parsed.n_bytes, line))
                sizes.append(len(parsed.values))
                blank_lines += parsed.blank_lines
                has_values |= ~np.isnan(parsed.values).all(axis=0)
                with np.errstate(all="ignore"):
                    sums += parsed.values.sum(axis=0, where=np.isfinite(parsed.values))
                last = parsed.values[-1] if len(parsed.values) else last
                tail = (tail + text[: parsed.n_bytes][-_HEAD_BYTES:])[-_HEAD_BYTES:]
                line += parsed.n_lines
                if is_last:
                    blank_lines += [
                        line + i for i, bare in enumerate(text[end:].splitlines()) if bare
                    ]
                    break
                offset += parsed.n_bytes
                text = text[parsed.n_bytes :]
        if not sum(sizes):
            raise EmptyTableError(f"{self.file} has no rows of data.")
        last_rows = self._last_rows(tail, line)
        self._refuse_summary(last_rows, sum(sizes) > _FEWEST_SUMMED_ROWS and _is_sum(last, sums))
        self.kept: Any = slice(None)
        self.notes = self.layout.notes
        if left_out is not None:
            if has_values.any() and not has_values.all():
                self.kept = np.flatnonzero(has_values).tolist()
                left_out |= {used[j]: "empty" for j in np.flatnonzero(~has_values).tolist()}
                names = (self._name(j) for j in left_out if left_out[j] == "empty")
                self.empty = [name for name in names if isinstance(name, str)]
                used = [used[j] for j in self.kept]
            reasons = {self._name(j): reason for j, reason in left_out.items()}
            self.notes += column_notes([self._name(j) for j in used], reasons)
        if blank_lines:
            self.notes += (f"Skipped blank lines: {listed(blank_lines)}.",)
        self.columns = self.header and [self.header[j] for j in used]
        self.chosen = [self._name(j) for j in used]
        self._set_pieces(sizes, len(used))
        return last_rows

    def _table_end(self, text: bytes) -> int:
        """Find where the rows of bare separators start that spreadsheets leave below a table."""
        filled = len(text.rstrip(self.layout.delimiter.encode() + b" \r\n"))
        ending = re.compile(rb"\r\n?|\n").search(text, filled)
        return 0 if not filled else ending.end() if ending else len(text)

    def _name(self, column: int) -> str | int:
        return (self.header[column] or column) if self.header else column

    def _last_rows(self, tail: bytes, next_line: int) -> list[Record]:
        """Give those of the table's last lines that are each a whole row."""
        lines = tail.splitlines()[len(tail) == _HEAD_BYTES :][-_HEAD_LINES:]
        rows: list[Record] = []
        for number, line in enumerate(lines, next_line - len(lines)):
            with suppress(csv.Error):
                rows += records([line.decode(errors="replace")], self.layout.delimiter, number)
        return [row for row in rows if len(row.cells) == self.layout.width and any(row.cells)]

    def _refuse_summary(self, rows: list[Record], ends_in_sum: bool) -> None:
        for row in rows[-_SUMMARY_LINES:]:
            for label in filter(_SUMMARY.fullmatch, row.cells):
                if sum(label in each.cells for each in rows) == 1:
                    raise ValueError(
                        f"Line {row.line} of {self.file} has the label {label!r}, so it seems to "
                        "sum up the table. Delete it, or rename it if it is data."
                    )
        if ends_in_sum:
            raise ValueError(
                f"The last row of {self.file} is the sum of those above it. Delete it, or move it "
                "up if it is data."
            )

    def _decode(self, piece: int) -> np.ndarray:
        start, stop, line = self.pieces[piece]
        values = self._parse(self.file.read(start, stop), line, is_last=True).values
        if len(values) != self.edges[piece + 1] - self.edges[piece]:
            raise ValueError(f"{self.file} has changed since it was opened.")
        return values[:, self.kept]

    def _parse(self, text: bytes, first_line: int, is_last: bool) -> _Parsed:
        parsed = self._parse_plain(text, first_line) or self._parse_rows(text, first_line, is_last)
        if codes := self.layout.notation.missing_numbers():
            parsed.values = np.where(np.isin(parsed.values, codes), np.nan, parsed.values)
        return parsed

    def _parse_plain(self, text: bytes, first_line: int) -> _Parsed | None:
        """Parse with Arrow, where each line is one row of plain numbers."""
        import pyarrow
        from pyarrow import csv as arrow

        lines, notation = text.splitlines(), self.layout.notation
        if not lines or (b'"' in text and any(line.count(b'"') % 2 for line in lines)):
            return None
        plain = text
        if self.layout.delimiter == " ":
            lines = [b" ".join(line.split()) for line in lines]
            plain = b"\n".join(lines)
        names = [str(j) for j in range(self.layout.width)]
        types = {names[j]: pyarrow.float64() for j in self.used}
        try:
            table = arrow.read_csv(
                pyarrow.BufferReader(plain),
                arrow.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
                arrow.ParseOptions(delimiter=self.layout.delimiter),
                arrow.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(notation.missing),
                    decimal_point=notation.decimal,
                ),
            )
        except pyarrow.ArrowInvalid:
            return None
        if not table.num_rows:
            return None
        values = arrow_matrix(table.combine_chunks().to_batches()[0], FLOAT64)
        blank_lines = [] if all(lines) else [first_line + i for i, x in enumerate(lines) if not x]
        may_be_blank = self.label_columns and np.isnan(values).all(axis=1).any()
        if len(values) + len(blank_lines) != len(lines) or may_be_blank:
            return None
        return _Parsed(values, len(text), len(lines), blank_lines)

    def _parse_rows(self, text: bytes, first_line: int, is_last: bool) -> _Parsed:
        """Parse field by field, which takes more notations and can say what is wrong, and where."""
        lines = text.splitlines(keepends=True)
        texts = (self._decoded(line, number) for number, line in enumerate(lines, first_line))
        rows, blank_lines, n_lines = [], [], 0
        try:
            for row in records(texts, self.layout.delimiter, first_line):
                if row.last_line > row.line:
                    self._refuse_joined(lines[n_lines : row.last_line - first_line + 1], row.line)
                n_lines = row.last_line - first_line + 1
                # Where rows have no labels, one of separators alone is a row of missing values.
                if any(row.cells) or (
                    len(row.cells) == self.layout.width and not self.label_columns
                ):
                    rows.append(self._values(row))
                else:
                    blank_lines.append(row.line)
        except csv.Error as error:
            if is_last or "unexpected end of data" not in str(error):
                raise bad_quoting(first_line + n_lines, self.file, error) from None
        values = np.array(rows, FLOAT64).reshape(-1, len(self.used))
        return _Parsed(values, sum(map(len, lines[:n_lines])), n_lines, blank_lines)

    def _refuse_joined(self, lines: Sequence[bytes], first_line: int) -> None:
        """Refuse a field of several lines that are each a row, which stray quotes have joined."""
        layout = self.layout
        bare = (line.decode().replace('"', "'") for line in lines if line.strip())
        if all(
            len(row.cells) == layout.width
            and all(layout.notation.number(row.cells[j]) is not None for j in self.used)
            for row in records(bare, layout.delimiter)
        ):
            raise bad_quoting(first_line, self.file, f"it would join {len(lines)} rows into one")

    def _values(self, row: Record) -> np.ndarray:
        width, place = self.layout.width, f"Line {row.line} of {self.file}"
        if len(row.cells) < width or any(row.cells[width:]):
            raise ValueError(
                f"{place} has {len(row.cells)} field{'s' * (len(row.cells) > 1)}, and the table "
                f"has {width}: {self.layout.delimiter.join(row.cells)[:60]!r}. Repair or delete it."
            )
        numbers = [self.layout.notation.number(row.cells[j]) for j in self.used]
        if None in numbers:
            column = self.used[numbers.index(None)]
            cell = row.cells[column]
            if is_either_way(cell):
                fix = f"If {cell[-4]!r} groups thousands, confirm the --decimal mark (decimal=)"
            elif row.line == self.layout.n_leading_lines + 1 and not any(numbers):
                fix = "If the table starts further down, give --skip-lines (skip_lines=)"
            elif resembles_number(cell):
                fix = "Write plain numbers, give the --decimal mark (decimal=)"
            else:
                fix = "Repair or delete it, declare it with --missing (missing=)"
            raise ValueError(
                f"{place} has {cell[:40]!r} in column {self._name(column)!r}, which is not a "
                f"number. {fix}, or leave the column out with --columns (columns=)."
            )
        return np.array(numbers, FLOAT64)


def _is_sum(last: np.ndarray, sums: np.ndarray) -> bool:
    """Say whether the last row is the sum of the others, from the sums of them all."""
    given = np.isfinite(last)
    is_large = np.abs(last[given]).max(initial=0) > 1
    return bool(is_large and np.allclose(last[given], sums[given] / 2, rtol=1e-5, atol=0))


def _last_line_end(text: bytes) -> int:
    # A carriage return at the very end may be the first half of a line's ending.
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1


def _seekable_utf8(file: File, encoding: str | None) -> File | Unpacked:
    try:
        name = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise ValueError(f"There is no text encoding {encoding!r}.") from None
    compression = COMPRESSIONS.get("".join(file.suffixes[-1:]))
    if compression is None and name.startswith("utf-8"):
        return file
    return Unpacked(file, partial(_as_utf8, compression, name))


@contextmanager
def _as_utf8(compression: str | None, encoding: str, file: File) -> Iterator[Any]:
    from fsspec.compression import compr

    with reading(file, f"{encoding} text"), file.open() as raw:
        text = io.TextIOWrapper(compr[compression](raw, mode="rb"), encoding, newline="")
        yield _Encoded(text)


@dataclass
class _Encoded:
    text: io.TextIOWrapper

    def read(self, size: int) -> bytes:
        return self.text.read(size).encode()
