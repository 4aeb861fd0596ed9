"""Run a task graph."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hdmv.buffers import release_buffers
from hdmv.engine.progress import LISTENER


def run(graph: Any, key: Any, label: str, threads: int, in_memory: bool = False) -> Any:
    """Compute one key on the active Dask scheduler, or on local threads for in-memory data."""
    import dask.threaded

    get = dask.threaded.get if in_memory else _scheduler()
    # A pool of our own is joined on failure, so no task is still writing after the error.
    with ThreadPoolExecutor(threads) as pool, _reporting(label):
        try:
            return get(graph, key, pool=pool)
        finally:
            release_buffers()


def _scheduler() -> Any:
    import dask.threaded

    # Asking Dask would import distributed, which is slow, and holds no client until imported.
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        return dask.base.get_scheduler() or dask.threaded.get
    return dask.threaded.get


def _reporting(label: str) -> AbstractContextManager[Any]:
    from dask.callbacks import Callback

    listener = LISTENER.get()
    if listener is None:
        return nullcontext()

    def report(_: Any, state: dict[str, Any]) -> None:
        done = len(state["finished"])
        listener(label, done, done + sum(len(state[s]) for s in ("ready", "waiting", "running")))

    return Callback(start_state=report, posttask=lambda key, result, g, state, w: report(g, state))
