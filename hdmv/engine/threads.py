"""Share work on arrays in memory between threads, where steps are too short for a task graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from typing import Any

from hdmv.engine.plan import Job
from hdmv.kernels.blas import one_blas_thread

_PRODUCTS_PER_THREAD = 2**20


def threads_for(n_products: int, job: Job) -> int:
    """Give the number of threads that so many multiplications repay."""
    return max(1, min(job.threads, n_products // _PRODUCTS_PER_THREAD))


@contextmanager
def mapping(n_threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Give a ``map`` that runs on threads. Calls that have not begun by the end are dropped."""
    if n_threads == 1:
        yield map
        return
    pool = ThreadPoolExecutor(n_threads)
    try:
        yield lambda function, items: pool.map(_with_serial_blas, repeat(function), items)
    finally:
        pool.shutdown(cancel_futures=True)


def _with_serial_blas(function: Callable[[Any], Any], item: Any) -> Any:
    with one_blas_thread():
        return function(item)
