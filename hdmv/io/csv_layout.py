"""Find from the first lines of a CSV file where its table starts and which columns are data."""

from __future__ import annotations

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from hdmv.io.columns import is_id_name, is_identifier, listed
from hdmv.io.csv_cells import MISSING, Notation, find_decimal, is_whole, resembles_number
from hdmv.io.pieces import EmptyTableError

_DELIMITERS = ("\t", ";", "|", ",", " ")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_WORD, _WITH_UNIT = re.compile(r"\w"), re.compile(r"[\d.,]+ ?[^\W\d]+")
_FRACTION = re.compile(r"[+-]?\d+[.,]\d+")
_TRIAL_CHARACTERS = 2**15
_MOST_JUDGED_CELLS, _MOST_TITLE_LINES = 200, 100


class Record(NamedTuple):
    """The fields of one row, and the numbers of its first and last lines, counted from 1."""

    line: int
    last_line: int
    cells: list[str]


def records(lines: Iterable[str], delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """Split lines into rows. A blank line has no fields. Bad quoting raises ``csv.Error``."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    for cells in reader:
        is_blank = len(cells) == 1 and cells[0].isspace()
        last = first_line + reader.line_num - 1
        yield Record(line, last, [] if is_blank else [cell.strip() for cell in cells])
        line = last + 1


def bad_quoting(line: int, place: Any, cause: Any) -> ValueError:
    """Make the error for a row that cannot be split into its fields."""
    return ValueError(
        f"Line {line} of {place} has a quotation mark that is out of place or never closed "
        f"({cause}). Repair it."
    )


@dataclass(frozen=True)
class CsvLayout:
    """How a file is written."""

    delimiter: str
    notation: Notation
    width: int
    header: list[str] | None
    #: The number of lines before the first row of data.
    n_leading_lines: int
    notes: tuple[str, ...]


class CsvHead:
    """The first lines of a file, and the layout that they show.

    ``all_lines`` are read only if the first ones leave the decimal mark open.
    """

    def __init__(
        self,
        lines: Sequence[str],
        all_lines: Iterable[str],
        place: Any,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: bool | None = None,
        skip_lines: int = 0,
        missing: str | Sequence[str] = (),
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        if not isinstance(header, bool | None):
            raise ValueError(f"header must be True or False, not {header!r}. See skip_lines too.")
        self.place, self.lines, self.first_line = place, lines[skip_lines:], skip_lines + 1
        texts = missing.split(",") if isinstance(missing, str) else map(str, missing)
        self.missing = MISSING | {text.strip() for text in texts}
        delimiter = self._delimiter(delimiter, decimal)
        rows = self._records(self.lines, delimiter, is_trial=False)
        if not any(any(row.cells) for row in rows):
            raise EmptyTableError(f"{place} has no rows.")
        self.width = _usual_width(rows)
        self.is_numeric = self._numeric_columns([r for r in rows if len(r.cells) == self.width])
        self.has_units = any(map(_WITH_UNIT.fullmatch, self._numeric_cells(rows[-1])))
        names, title, self.rows = self._split(rows, header)
        cells = ((row.line, cell) for row in self.rows for cell in self._numeric_cells(row))
        later = (
            (number, cell)
            for number, line in enumerate(all_lines if delimiter == ";" else (), 1)
            if number > len(lines) and _FRACTION.search(line)
            for cell, is_numeric in zip(line.split(";"), self.is_numeric, strict=False)
            if is_numeric
        )
        mark = decimal or find_decimal(chain(cells, later), delimiter, place)
        notes = [
            f"Skipped line {row.line}, above the table: {self._text(row)}."
            for row in title
            if any(row.cells)
        ]
        notes += ["Read commas as decimal marks."] * (mark == "," and not decimal)
        notes += ["Found no header, so the first row is data."] * (not names and header is None)
        if names and header is None and not self._names_columns(names):
            notes += [f"Took line {names.line} for the header: {self._text(names)}."]
        leading = names.last_line if names else title[-1].last_line if title else skip_lines
        self.layout = CsvLayout(
            delimiter,
            Notation(mark, decimal is not None, self.missing),
            self.width,
            names and self._names(names),
            leading,
            tuple(notes),
        )

    def _text(self, row: Record) -> str:
        return repr(self.lines[row.line - self.first_line].strip()[:60])

    def _records(self, lines: Sequence[str], delimiter: str, is_trial: bool) -> list[Record]:
        rows, line = [], self.first_line
        try:
            for row in records(lines, delimiter, self.first_line):
                rows += [row] * bool(row.cells)
                line = row.last_line + 1
        except csv.Error as error:
            # These lines may just end inside quotes. Reading the whole file will tell.
            if not is_trial and (len(rows) < 2 or "end of data" not in str(error)):
                raise bad_quoting(line, self.place, error) from None
        return rows

    def _delimiter(self, given: str | None, decimal: str | None) -> str:
        if given is not None:
            if len(delimiter := _DELIMITER_NAMES.get(given, given)) != 1:
                raise ValueError(f"delimiter must be one character, tab or space, not {given!r}.")
            return delimiter
        size = sum(map(len, self.lines))
        trial = self.lines[: max(8, len(self.lines) * _TRIAL_CHARACTERS // max(1, size))]

        def merit(delimiter: str) -> tuple[float, bool]:
            """Give the share of the text that becomes numbers in rows of one width."""
            rows = self._records(trial, delimiter, is_trial=True)
            width = _usual_width(rows)
            even = [row.cells for row in rows if len(row.cells) == width]
            return sum(len(c) + 1 for row in even for c in row if resembles_number(c)), width > 1

        # Commas split 1,5;2,5 too, but into fewer numbers. Among equals, the first is taken.
        candidates = [mark for mark in _DELIMITERS if mark != decimal]
        return max(candidates, key=merit)

    def _is_text(self, cell: str) -> bool:
        return cell not in self.missing and not resembles_number(cell)

    def _numeric_columns(self, rows: list[Record]) -> list[bool]:
        """Mark the columns in which numbers are not outnumbered by kinds of text."""
        marks = []
        for column in zip(*(row.cells for row in rows[len(rows) > 1 :]), strict=True):
            present = [cell for cell in column if cell not in self.missing]
            texts = [cell for cell in present if not resembles_number(cell)]
            # A sign such as "?" stands for no value, however many of the first rows have it.
            is_sign = len(set(texts)) == 1 and not _WORD.search(texts[0])
            marks.append(is_sign or len(set(texts)) <= len(present) - len(texts))
        if not any(marks) and len(rows) == 1:
            raise EmptyTableError(f"{self.place} has no rows of data, only {self._text(rows[0])}.")
        if not any(marks):
            raise ValueError(
                f"{self.place} has no column of numbers: line {rows[-1].line} is "
                f"{self._text(rows[-1])}. If it is a table, give its --delimiter (delimiter=)."
            )
        return marks

    def _split(
        self, rows: list[Record], header: bool | None
    ) -> tuple[Record | None, list[Record], list[Record]]:
        """Give the header, if there is one, the lines of a title, and the rows of data."""
        for i, row in enumerate(rows):
            if self._is_title(row, rows[i + 1 :]) or (i and not any(row.cells)):
                continue
            title = rows[:i]
            if header or (header is None and self._is_header(row, rows[i + 1 :])):
                return row, title, rows[i + 1 :]
            for each in title:
                self._refuse_as_title(each, rows[i:])
            return None, title, rows[i:]
        raise ValueError(f"{self.place} has no rows.")

    def _is_title(self, row: Record, below: list[Record]) -> bool:
        if not below:
            return False
        if self._is_above_header(row, below):
            return True
        cells = row.cells
        if len(cells) != self.width:
            return not self._names_columns(row)
        is_alone = sum(map(bool, cells)) == 1 and self.width > 2
        return is_alone and self.is_numeric[0] and self._is_text(cells[0])

    def _is_above_header(self, row: Record, below: list[Record]) -> bool:
        """Say whether a header follows, which is fuller than every line before it."""
        most_filled = 0
        for each in [row, *below[:_MOST_TITLE_LINES]]:
            n_filled = sum(map(bool, self._numeric_cells(each)))
            if each is not row and self._names_columns(each) and n_filled > most_filled:
                return True
            if len(each.cells) == self.width and not each.cells[0].startswith(("# ", "sep=")):
                most_filled = max(most_filled, n_filled)
            if most_filled == sum(self.is_numeric) or resembles_number(each.cells[0]):
                break
        return False

    def _numeric_cells(self, row: Record) -> list[str]:
        return [cell for cell, mark in zip(row.cells, self.is_numeric, strict=False) if mark]

    def _names_columns(self, row: Record) -> bool:
        """Say whether a row has text above most of the columns of numbers."""
        if len(row.cells) != self.width and not self._is_uneven_header(row):
            return False
        pairs = zip(self._names(row), self.is_numeric, strict=True)
        cells = [cell for cell, is_numeric in pairs if is_numeric and cell]
        names = [cell for cell in cells if self._is_name(cell)]
        # One text in many columns stands for no value.
        return 2 * len(names) > len(cells) and (len(names) == 1 or len(set(names)) > 1)

    def _is_name(self, cell: str) -> bool:
        if _WITH_UNIT.fullmatch(cell) and resembles_number(cell):  # Such as 400nm.
            return not self.has_units
        return self._is_text(cell) and bool(_WORD.search(cell))

    def _is_uneven_header(self, row: Record) -> bool:
        # R writes no name above its row names, and NumPy starts a header with "#".
        if len(row.cells) == self.width + 1:
            return row.cells[0] == "#" or not row.cells[-1]
        return len(row.cells) == self.width - 1 and all(row.cells) and self.width > 2

    def _names(self, row: Record) -> list[str]:
        cells = row.cells
        if len(cells) > self.width:
            cells = cells[1:] if cells[0] == "#" else cells[:-1]
        elif len(cells) < self.width:
            last_line = self.lines[-1].rstrip("\r\n ")
            ends_in_delimiter = last_line.endswith(_DELIMITERS[:-1])
            cells = [*cells, ""] if ends_in_delimiter else ["", *cells]
        return [cells[0].removeprefix("# "), *cells[1:]]

    def _is_header(self, row: Record, below: list[Record]) -> bool:
        if self._names_columns(row):
            return True
        cells, others = self._numeric_cells(row), list(map(self._numeric_cells, below[:20]))
        texts = [cell for cell in cells if self._is_text(cell)]
        has_corner = is_id_name(row.cells[0])
        order = _order(cells)
        if order and others and (_order(others[0]) < order or texts):
            # Numbers such as 0,1,2, years or wavelengths can name columns.
            are_positions = cells == [str(j) for j in range(len(cells))]
            data_differ = not any(all(map(is_whole, each)) for each in others)
            if has_corner or any(map(self._is_name, texts)) or (are_positions and data_differ):
                return True
        elif not texts and not (has_corner and row.cells[0]):
            return False
        raise ValueError(
            f"Line {row.line} of {self.place}, {self._text(row)}, could be the header or a row of "
            "data. Say which with --header or --no-header (header= True or False)."
        )

    def _refuse_as_title(self, row: Record, below: list[Record]) -> None:
        """With no header below it, a line may be a damaged row, or name a single column."""
        if (
            all(re.fullmatch(r"'-?\d+(,\d+)?'", self._text(each)) for each in below)
            and self.width > 1
        ):
            raise ValueError(
                f"Line {below[0].line} of {self.place}, {self._text(below[0])}, could be one "
                'number or two. Give decimal="," for one, or --skip-lines (skip_lines=) for two.'
            )
        if any(row.cells) and 2 * sum(map(resembles_number, row.cells)) >= sum(
            map(bool, row.cells)
        ):
            raise ValueError(
                f"Line {row.line} of {self.place}, {self._text(row)}, has {len(row.cells)} of "
                f"the table's {self.width} fields. Repair it, or skip it with "
                f"--skip-lines {row.last_line} (skip_lines=)."
            )

    def refuse_late_numbers(self, last_rows: Sequence[Record]) -> None:
        """Refuse a column that starts with one text, such as "n.d.", and goes on with numbers."""
        number, header = self.layout.notation.number, self.layout.header
        for j in (j for j, is_numeric in enumerate(self.is_numeric) if not is_numeric):
            texts = {row.cells[j] for row in self.rows if len(row.cells) == self.width}
            texts = set(filter(self._is_text, texts))
            later = {row.cells[j] for row in last_rows} - self.missing - texts
            if len(texts) == 1 and later and None not in map(number, later):
                name = header[j] if header else j
                raise ValueError(
                    f"Column {name!r} of {self.place} has {listed(texts)} in "
                    "its first rows and numbers in its last. Declare that text with --missing "
                    "(missing=), or leave the column out with --columns (columns=)."
                )

    def obvious_columns(self) -> tuple[list[int], dict[int, str]]:
        """Give the positions of the columns of data, and why each other one is left out."""
        header, number, left_out = self.layout.header, self.layout.notation.number, {}
        rows = [row.cells for row in self.rows if len(row.cells) == self.width]
        for j in range(self.width):
            name = header[j] if header else None
            cells = [row[j] for row in rows if row[j] not in self.missing]
            if not self.is_numeric[j]:
                left_out[j] = "not numbers"
            elif (
                _are_codes(cells)
                or (name and is_id_name(name) and None in map(number, cells))
                or is_identifier(name, map(number, cells), j)
            ):
                left_out[j] = "identifiers"
        if not (used := [j for j in range(self.width) if j not in left_out]):
            raise ValueError(
                f"{self.place} has only text and identifiers. Pick from "
                f"{listed(header or range(self.width), 20)} with --columns (columns=)."
            )
        return used, left_out


def _are_codes(cells: Sequence[str]) -> bool:
    """Say whether fields are distinct whole numbers that are padded with zeros."""
    is_padded = any(len(cell) > 1 and cell[0] == "0" for cell in cells)
    return all(map(is_whole, cells)) and is_padded and len(set(cells)) == len(cells)


def _usual_width(rows: Sequence[Record]) -> int:
    # Later rows win a tie, since titles come first.
    widths = Counter(len(row.cells) for row in reversed(rows) if not row.cells[0].startswith("#"))
    return max(widths, key=widths.__getitem__, default=len(rows[-1].cells) if rows else 0)


_SORTED, _EVEN, _COUNTING = 1, 2, 3


def _order(cells: Sequence[str]) -> int:
    """Say how much the numbers in a row look like the labels of an axis. 0 is not at all."""
    found = (Notation("," if "," in c else ".").number(c) for c in cells[:_MOST_JUDGED_CELLS])
    numbers = [number for number in found if number is not None and math.isfinite(number)]
    steps = [after - before for before, after in pairwise(numbers)]
    if not steps or min(steps) * max(steps) <= 0:
        return 0
    if set(steps) == {1} and (numbers[0] == 0 or len(numbers) > 2):
        return _COUNTING
    if len(numbers) > 3 and math.isclose(min(steps), max(steps)):
        return _EVEN
    return _SORTED * (len(numbers) > 9)
