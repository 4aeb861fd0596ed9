"""BLAS calls that release the GIL, and the limit of one BLAS thread inside a task."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_SERIAL_ORDER = 640


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    # The wrappers in scipy.linalg.blas hold the GIL; its Cython entry points do not.
    from numba.extending import get_cython_function_address

    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def call(name: str, dtype: np.dtype, *arguments: bytes | int | float | np.ndarray) -> None:
    """Call a Fortran BLAS routine, named without its type letter. It sees C arrays transposed."""
    prefix, real = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)

    def pointer(argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            return argument.ctypes.data
        if isinstance(argument, bytes):
            return argument
        return ctypes.byref((real if isinstance(argument, float) else ctypes.c_int)(argument))

    _routine(prefix + name, len(arguments))(*map(pointer, arguments))


def add_gram(tile: np.ndarray, total: np.ndarray) -> None:
    """Add ``tile.T @ tile`` to the upper triangle of ``total``; both C-contiguous, of one type."""
    n_rows, width = tile.shape
    call("syrk", tile.dtype, b"L", b"N", width, n_rows, 1.0, tile, width, 1.0, total, width)


@cache
def _libraries() -> list[Any]:
    import scipy.linalg.cython_blas  # noqa: F401  (SciPy's BLAS must be loaded to be found)

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    # From threadpoolctl 3.8, OpenBLAS obeys only the thread that set it first, until that lets go.
    # Here the first task in and the last one out may be on any threads.
    let_go = getattr(library, "clear_controlling_thread", lambda force: None)
    let_go(force=True)
    library.set_num_threads(count)
    let_go(force=False)


class _SharedLimit:
    """The BLAS thread count is global, so the first task in sets it and the last out resets it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._counts: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._counts = [library.get_num_threads() for library in _libraries()]
            self._holders += 1
            # Every holder looks, because some builds keep a count for each thread.
            for library in _libraries():
                if library.get_num_threads() != 1:
                    _set_threads(library, 1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for library, count in zip(_libraries(), self._counts, strict=True):
                    _set_threads(library, count)


_SHARED_LIMIT = _SharedLimit()


def one_blas_thread() -> AbstractContextManager[None]:
    """Keep BLAS serial in this context, while Dask supplies the threads."""
    return _SHARED_LIMIT


def blas_threads_for(order: int) -> AbstractContextManager[None]:
    """Keep BLAS serial for matrices of a small order.

    Its threads gain little there, and afterwards they spin on the cores that the next pass needs.
    """
    return _SHARED_LIMIT if order <= _SERIAL_ORDER else nullcontext()
