"""What the text of one CSV field means."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

MISSING = frozenset(
    spell(text)
    for text in ("", "NA", "N/A", "N.A.", "#N/A", "#NA", "<NA>", "NaN", "NULL", "None", "\\N")
    for spell in (str, str.lower, str.upper, str.capitalize)
)
_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.I | re.ASCII)
# A number in any notation, or with a unit, a currency or brackets, but not a date or a time.
_DRESSED = re.compile(
    r"[^\w\s;|]{0,3}\s?(?:[A-Z]{3}\s)?\d+(?:[.,'\u2019\s]\d{3})*(?:[.,]\d+)?(?:[eEdD][+-]?\d+)?"
    r"\s?(?:[^\w\s,;|]{1,2}|°?[^\W\d_]{1,3})?"
)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:[,'\u2019\s]\d{3})+(?:\.\d+)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[.'\u2019\s]\d{3})+(?:,\d+)?"),
}
_WHOLE = re.compile(r"[+-]?\d+", re.ASCII)
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers."""

    decimal: str = "."
    #: Whether the user gave the mark, so that the other one in 1,234 must group thousands.
    is_certain: bool = False
    missing: frozenset[str] = MISSING

    def missing_numbers(self) -> list[float]:
        """Give the numbers that stand for no value, such as -999, however a field spells them."""
        return [float(text) for text in self.missing - MISSING if _PLAIN.fullmatch(text)]

    def number(self, cell: str) -> float | None:
        """Give a field's value: NaN if it is missing, and None if it is not a number."""
        text = cell.strip().replace("\u2212", "-")
        if text in self.missing:
            return math.nan
        other = "," if self.decimal == "." else "."
        if _GROUPED[self.decimal].fullmatch(text):
            if other in text and _EITHER_WAY.fullmatch(text) and not self.is_certain:
                return None
            text = re.sub(rf"[{other}'\u2019\s]", "", text)
        elif other in text:
            return None
        text = text.replace(",", ".")
        return float(text) if _PLAIN.fullmatch(text) else None


def resembles_number(cell: str) -> bool:
    """Say whether a field is meant as a number, whether or not it can be read as one."""
    return bool(_PLAIN.fullmatch(cell) or _DRESSED.fullmatch(cell))


def is_either_way(cell: str) -> bool:
    """Say whether a field's one mark could stand before decimals or group thousands."""
    return bool(_EITHER_WAY.fullmatch(cell))


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell))


def find_decimal(cells: Iterable[tuple[int, str]], delimiter: str, place: object) -> str:
    """Find the decimal mark from fields and their line numbers, or refuse to guess it."""
    point, comma, doubt = Notation("."), Notation(","), None
    # 1.234 is in doubt only where semicolons suggest a country that groups thousands so.
    doubtful_marks = ",." if delimiter == ";" else ","
    for line, field in cells:
        if is_whole(cell := field.strip(' "\r\n')):
            continue
        if _EITHER_WAY.fullmatch(cell) and cell[-4] in doubtful_marks:
            doubt = doubt or (line, cell)
        elif (point.number(cell) is None) != (comma.number(cell) is None):
            return "," if point.number(cell) is None else "."
    if doubt:
        line, cell = doubt
        raise ValueError(
            f"Line {line} of {place} has {cell!r}, where {cell[-4]!r} could mark decimals or "
            'thousands. Give decimal="." or decimal="," to say what marks decimals.'
        )
    return "."
