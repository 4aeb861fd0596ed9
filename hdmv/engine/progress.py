"""Tell a listener how far each pass has come."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LOGGER = logging.getLogger("hdmv")
Listener = Callable[[str, int, int], None]
LISTENER: ContextVar[Listener | None] = ContextVar("hdmv_progress", default=None)


@contextmanager
def watch(listener: Listener) -> Iterator[None]:
    """Call ``listener(label, done, total)`` as the tasks of each pass in this context finish."""
    token = LISTENER.set(listener)
    try:
        yield
    finally:
        LISTENER.reset(token)


def announce(message: str) -> None:
    """Say what a job is about to do, on the logger "hdmv". The command line prints it."""
    LOGGER.info(message)
