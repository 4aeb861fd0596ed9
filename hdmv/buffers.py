"""Block-sized arrays whose memory is used again once nothing refers to them.

The first touch of fresh memory can cost more than the arithmetic done in it.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

PAGE_BYTES = 4096
_SMALLEST_BYTES, _LARGEST_BYTES = 2**20, 2**26
# The oldest drop out, so blocks of a past size do not stay. A deque needs no lock.
_IDLE: deque[np.ndarray] = deque(maxlen=6)


def block_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Give an uninitialised array, like ``numpy.empty``."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not _SMALLEST_BYTES <= n_bytes <= _LARGEST_BYTES or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    memory = _take(n_bytes)
    # Every view of the result refers to this array, because its own base is not an array.
    owner = np.frombuffer(memory.data, dtype)
    weakref.finalize(owner, _IDLE.append, memory).atexit = False
    return owner.reshape(shape)


def release_buffers() -> None:
    """Free the memory that waits to be used again."""
    _IDLE.clear()


def _take(n_bytes: int) -> np.ndarray:
    for _ in range(len(_IDLE)):
        try:
            memory = _IDLE.pop()
        except IndexError:  # Another thread took the last.
            break
        if len(memory) == n_bytes:
            return memory
        _IDLE.appendleft(memory)
    # Starting on a page lets a block go straight to the disk.
    memory = np.empty(n_bytes + PAGE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % PAGE_BYTES :][:n_bytes]
