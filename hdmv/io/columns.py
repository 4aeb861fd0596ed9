"""Find columns by name or position, and tell a table's identifiers from its data."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

_RANGE = re.compile(r"(-?\d+)?:(-?\d+)?")
_ID_NAME = re.compile(r"(?i:(^|[\W_])id(_?\d*$|[\W_]))|[a-z](Id|ID)$")
_DATE_NAME = re.compile(r"date(time)?|timestamp", re.IGNORECASE)
# These can also name measurements, so the values must be distinct as well.
_COUNTER_NAME = re.compile(
    r"|#|no\.|nr\.?|index|idx|key|obs|uid|row_?names?|unnamed: \d+|.*[\W_](no\.?|nr\.?)"
    r"|(row|sample|subject|patient|record|case|user|customer|item|cell)(id)?",
    re.IGNORECASE,
)
# With fewer rows than these, a column may count up, or rise, by chance.
_COUNTING_ROWS, _RISING_ROWS = 5, 10


def listed(names: Iterable[Any], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [repr(name) if isinstance(name, str) else str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def names_of(labels: Iterable[Any]) -> list[str] | None:
    """Give column labels as text, or None where they only count the columns."""
    names = [str(label) for label in labels]
    return None if names == numbers(len(names)) else names


def numbers(count: int) -> list[str]:
    """Give the labels that only count the columns."""
    return [str(i) for i in range(count)]


def is_numbering(names: Sequence[str]) -> bool:
    """Say whether names are those labels, in any order."""
    return bool(names) and set(names) == set(numbers(len(names)))


def match_columns(present: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Give the position of each wanted name."""
    counts, positions = Counter(present), {name: i for i, name in enumerate(present)}
    if absent := [name for name in wanted if not counts[name]]:
        raise ValueError(
            f"The column names differ from those that the model was fitted on: the data lack "
            f"{listed(absent)}. They have {listed(present)}."
        )
    if repeated := sorted({name for name in wanted if counts[name] > 1} | _repeated(wanted)):
        raise ValueError(f"Several columns are named {listed(repeated)}. Give each its own name.")
    return [positions[name] for name in wanted]


def pick_columns(choice: Any, names: Sequence[str] | None, width: int) -> list[int]:
    """Resolve a user's ``columns``: names, positions and ranges, in a list or joined by commas."""
    known = {name: i for i, name in enumerate(names or ())}
    if isinstance(choice, str) and choice not in known:
        choice = [item if item in known else item.strip() for item in choice.split(",")]
    items = [choice] if isinstance(choice, str | slice | Integral) else list(choice)
    if repeated := _repeated(names or ()) & {item for item in items if isinstance(item, str)}:
        raise ValueError(f"Several columns are named {listed(repeated)}. Pick them by position.")
    positions = [position for item in items for position in _positions(item, known, width)]
    if not positions:
        raise ValueError(f"The choice {choice!r} picks none of the {width} columns.")
    if twice := _repeated(positions):
        raise ValueError(f"Column {listed(twice)} is picked twice.")
    return positions


def _positions(item: Any, known: dict[str, int], width: int) -> Sequence[int]:
    if isinstance(item, str):
        if item in known:
            return [known[item]]
        if ends := _RANGE.fullmatch(item):
            item = slice(*(None if end is None else int(end) for end in ends.groups()))
        elif item.removeprefix("-").isdecimal():
            item = int(item)
    if isinstance(item, slice):
        return range(width)[item]
    if isinstance(item, int | np.integer) and not isinstance(item, bool) and -width <= item < width:
        return [int(item) % width]
    named = f"{listed(known, 20)}, or " if known else ""
    raise ValueError(f"There is no column {item!r}. Choose from {named}0 to {width - 1}.")


def _repeated(items: Iterable[Any]) -> set[Any]:
    return {item for item, count in Counter(items).items() if count > 1}


def is_id_name(name: str) -> bool:
    """Say whether a column's name is one that people give to identifiers."""
    return bool(_ID_NAME.search(name) or _COUNTER_NAME.fullmatch(name))


def is_identifier(name: str | None, sample: Iterable[float | None], position: int | None) -> bool:
    """Say from its first numbers whether a column labels the rows. Refuse one that might do."""
    if position == 0 and name in ("", "Unnamed: 0"):  # So pandas and R head their row labels.
        return True
    first_values = []
    for value in sample:
        if value is not None and not math.isnan(value):
            if value % 1:
                return False
            first_values.append(int(value))
    if not first_values:
        return False
    if name is not None and (_ID_NAME.search(name) or _DATE_NAME.fullmatch(name)):
        return True
    n_rows = len(first_values)
    if name is not None and is_id_name(name) and len(set(first_values)) == n_rows:
        return True
    steps = {after - before for before, after in pairwise(first_values)}
    if n_rows >= _COUNTING_ROWS and steps == {1}:
        return True
    if position == 0 and n_rows >= _RISING_ROWS and min(steps) > 0:
        raise ValueError(
            f"The first column{f' ({name!r})' if name else ''} holds rising whole numbers "
            f"({listed(first_values[:3])}, ...), so it may label the rows. Name the columns to "
            'use: columns="1:" leaves it out, and columns="0:" keeps it.'
        )
    return False


def column_notes(used: Sequence[Any], left_out: dict[Any, str]) -> tuple[str, ...]:
    """Say which of a table's columns a reader took, and why it left the others."""
    notes = [f"Read the column{'s' * (len(used) > 1)} {listed(used)}."]
    for reason in dict.fromkeys(left_out.values()):
        names = listed(name for name in left_out if left_out[name] == reason)
        notes.append(f"Left out {names}: {reason}.")
    return tuple(notes)
