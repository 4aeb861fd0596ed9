"""BLAS calls that release the GIL, and the limit of one BLAS thread inside a task."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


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
def _libraries() -> ThreadpoolController:
    import scipy.linalg.cython_blas  # noqa: F401  (SciPy's BLAS must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The BLAS thread count is global, so the first task in sets it and the last out resets it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limit: Any = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit = _libraries().limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


_SHARED_LIMIT = _SharedLimit()


def one_blas_thread() -> Any:
    """Keep BLAS serial in this context, while Dask supplies the threads."""
    return _SHARED_LIMIT.hold()
