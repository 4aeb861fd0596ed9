"""Find, start and use a ``dask.distributed`` cluster. Nothing here imports it unasked."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hdmv.engine.progress import LISTENER
from hdmv.extras import require
from hdmv.io.stores import redacted

LOOPBACK = "127.0.0.1"
_SECONDS_BETWEEN_REPORTS = 0.5
_SECONDS_TO_CONNECT = 10
_PENDING_STATES = ("waiting", "no-worker", "queued", "processing")


def scheduler() -> Any:
    """Give the ``get`` of the scheduler that Dask is set to use."""
    import dask.threaded

    # Asking Dask would import distributed, which is slow, and holds no client until imported.
    if "distributed" in sys.modules or dask.config.get("scheduler", None):
        return dask.base.get_scheduler() or dask.threaded.get
    return dask.threaded.get


def active_client() -> Any:
    """Give the client that Dask would compute on, or None."""
    owner = getattr(scheduler(), "__self__", None)
    return owner if hasattr(owner, "run_on_scheduler") else None


def worker_limits(client: Any) -> tuple[int, int] | None:
    """Give the least memory and most threads of any worker. A memory of 0 means no limit."""
    workers = client.sync(client.scheduler.identity)["workers"].values()
    if not workers:  # An adaptive cluster starts them once it has work.
        return None
    limits = [worker["memory_limit"] for worker in workers if worker["memory_limit"]]
    return min(limits, default=0), max(worker["nthreads"] for worker in workers)


def compute(client: Any, graph: Any, key: Any, label: str) -> Any:
    """Compute one key on the cluster, and report the progress."""
    from distributed import KilledWorker, wait

    with warnings.catch_warnings():
        # A matrix is one key of the graph. Unlike scattered data, it survives a worker's death.
        warnings.filterwarnings("ignore", "Sending large graph")
        future = client.get(graph, key, sync=False)
    listener, total = LISTENER.get(), len(graph)
    try:
        while listener and not future.done():
            pending = client.run_on_scheduler(_count_pending, future.key)
            listener(label, total - min(total, max(1, pending or total)), total)
            with suppress(TimeoutError):
                wait(future, _SECONDS_BETWEEN_REPORTS)
        result = future.result()
    except KilledWorker as error:
        raise OSError(
            "Workers keep dying on the same block, most likely for lack of memory. Give a smaller "
            "budget with --memory, or larger workers."
        ) from error
    finally:
        # A traceback would keep the future, and so the remaining tasks, alive.
        future.release()
    if listener:
        listener(label, total, total)
    return result


def _count_pending(key: Any, dask_scheduler: Any) -> int | None:
    if key not in dask_scheduler.tasks:
        return None
    groups, unseen = set(), [dask_scheduler.tasks[key].group]
    while unseen:
        groups.add(group := unseen.pop())
        unseen.extend(group.dependencies - groups)
    return sum(group.states[state] for group in groups for state in _PENDING_STATES)


@contextmanager
def connected(address: str | None = None, workers: int | None = None) -> Iterator[Any]:
    """Compute on the scheduler at ``address``, or on so many new processes on loopback."""
    connect = require("distributed", "cluster", "A cluster").Client
    if workers is not None:
        with local_cluster(workers) as cluster, connect(cluster) as client:
            yield client
        return
    try:
        client = connect(address, timeout=_SECONDS_TO_CONNECT)
    except OSError as error:
        raise OSError(f"No Dask scheduler answers at {redacted(address)}.") from error
    with client:
        yield client


def local_cluster(workers: int, **options: Any) -> Any:
    """Start worker processes that share the machine's cores and listen on loopback alone."""
    from dask.system import CPU_COUNT
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        # A failure reaches the client as an exception, and is reported there once.
        silence_logs=logging.CRITICAL,
        **{"threads_per_worker": max(1, CPU_COUNT // workers), **options},
    )
