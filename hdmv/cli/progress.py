"""Show the engine's passes on stderr: bars on a terminal, plain lines in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from hdmv.engine.progress import LOGGER, watch

SECONDS_BETWEEN_LINES = 30


class Bars:
    """One bar per pass."""

    def __init__(self, console: Console) -> None:
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self.unfinished: dict[str, TaskID] = {}

    def __call__(self, label: str, done: int, total: int) -> None:
        if label not in self.unfinished:
            self.unfinished[label] = self.display.add_task(label)
        self.display.update(self.unfinished[label], completed=done, total=total)
        if done >= total:
            del self.unfinished[label]


class Lines:
    """A line at the end of each pass, and now and then during a long one."""

    def __init__(self) -> None:
        self.last_line = time.monotonic()

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total or now - self.last_line >= SECONDS_BETWEEN_LINES:
            self.last_line = now
            click.echo(f"{label}: {100 * done // total if total else 100}%", err=True)


class Announcements(logging.Handler):
    """The library's messages, as plain lines."""

    def emit(self, record: logging.LogRecord) -> None:
        # While there are bars, Rich stands in for sys.stderr and prints above them.
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def _announcing() -> Iterator[None]:
    handler, level = Announcements(), LOGGER.level
    # The readers also speak of the result, when it is opened at the end.
    handler.addFilter(lambda record: record.name == LOGGER.name)
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.setLevel(level)
        LOGGER.removeHandler(handler)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of every pass made inside the block."""
    console = Console(stderr=True)
    if console.is_interactive:
        bars = Bars(console)
        with bars.display, watch(bars), _announcing():
            yield
    else:
        with watch(Lines()), _announcing():
            yield
