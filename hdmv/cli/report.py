"""A command's result, as text for people and as JSON for programs."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import click

from hdmv.io.stores import is_url, redacted


@dataclass
class Report:
    """Labelled lines of text, and the values behind them."""

    lines: list[tuple[str, str]] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, label: str, text: str, /, **values: Any) -> None:
        """Add a line to the text and `values` to the JSON."""
        self.lines.append((label, text))
        self.values.update(values)

    def add_array(self, role: str, path: str, array: Any) -> None:
        """Describe the array at `path` that plays `role`, such as "input" or "output"."""
        path = _shown(path)
        shape = [int(length) for length in array.shape]
        size = " x ".join(f"{length:,}" for length in shape)
        self.values[role] = {"path": path, "shape": shape, "dtype": str(array.dtype)}
        self.add(
            role.capitalize(),
            f"{click.format_filename(path)} ({size} {array.dtype}, {format_bytes(_size(array))})",
        )
        if notes := list(getattr(array, "notes", ())):
            self.values[role]["notes"] = notes
            self.lines += [("Note", note) for note in notes]

    def add_model(self, path: str) -> None:
        self.add("Model", click.format_filename(_shown(path)), model=_shown(path))

    @contextmanager
    def timed(self, source: Any) -> Iterator[None]:
        """Time the block, and add its time and its throughput in decoded bytes of `source`."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        rate = _size(source) / seconds
        text = f"{seconds:.2f} s, {format_bytes(rate)}/s"
        self.add("Time", text, seconds=seconds, bytes_per_second=rate)

    def as_text(self) -> str:
        width = max(len(label) for label, _ in self.lines)
        return "\n".join(
            f"{click.style(label.ljust(width), bold=True)}  {text}" for label, text in self.lines
        )

    def as_json(self) -> str:
        return json.dumps(self.values, indent=2)


def format_bytes(size: float) -> str:
    """Write a size in decimal units, as --memory reads them."""
    from rich.filesize import decimal

    return decimal(round(size))


def counted(number: int, noun: str) -> str:
    """Write "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _shown(path: str) -> str:
    return redacted(path) if is_url(path) else path


def _size(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
