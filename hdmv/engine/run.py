"""Run a task graph."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hdmv.buffers import release_buffers
from hdmv.engine import cluster
from hdmv.engine.progress import LISTENER
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import Source


def run(graph: Any, key: Any, label: str, threads: int, in_memory: bool = False) -> Any:
    """Compute one key on the active Dask scheduler, or on local threads for in-memory data."""
    import dask.threaded

    if not in_memory and (client := cluster.active_client()):
        return cluster.compute(client, graph, key, label)
    get = dask.threaded.get if in_memory else cluster.scheduler()
    # A pool of our own is joined on failure, so no task is still writing after the error.
    with ThreadPoolExecutor(threads) as pool, _reporting(label):
        try:
            return get(graph, key, pool=pool)
        finally:
            release_buffers()


def near_data(source: Source, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that reads a few rows of a source: on a worker, if a cluster reads it."""
    if source.in_memory or isinstance(source, DaskSource):
        return function(*arguments)
    if client := cluster.active_client():
        return client.submit(function, *arguments, pure=False).result()
    return function(*arguments)


def _reporting(label: str) -> AbstractContextManager[Any]:
    from dask.callbacks import Callback

    listener = LISTENER.get()
    if listener is None:
        return nullcontext()

    def report(_: Any, state: dict[str, Any]) -> None:
        done = len(state["finished"])
        listener(label, done, done + sum(len(state[s]) for s in ("ready", "waiting", "running")))

    return Callback(start_state=report, posttask=lambda key, result, g, state, w: report(g, state))
