"""Write large files past the page cache while the disk keeps up, and through it when it does not.

A direct write costs no CPU time and no fresh memory, and it does not push the source out of the
cache. But its thread waits for the disk. So one thread at a time writes directly. Any other that
has a block ready waits its turn if the disk is quick, and else hands the block to the page cache.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from hdmv.buffers import PAGE_BYTES

#: Add this to a writing pass's threads, for the one that waits.
WAITING_THREADS = int(hasattr(os, "O_DIRECT"))
_LEAST_BYTES = 2**22
# About what a core copies into fresh pages of the cache.
_CACHE_BYTES_PER_SECOND = 1e9


class _Disk:
    lock = threading.Lock()
    is_quick = True


def write_file(path: Path, values: np.ndarray) -> None:
    """Write the bytes of a C-contiguous array as a new file."""
    data = values.reshape(-1).view(np.uint8)
    suits = WAITING_THREADS and len(data) >= _LEAST_BYTES and not data.ctypes.data % PAGE_BYTES
    with open(path, "wb") as file:
        written = 0
        copy_seconds = len(data) / _CACHE_BYTES_PER_SECOND
        if suits and _Disk.lock.acquire(timeout=copy_seconds * _Disk.is_quick):
            try:
                start = time.perf_counter()
                written = _write_whole_pages(path, data)
                _Disk.is_quick = time.perf_counter() - start < copy_seconds
            finally:
                _Disk.lock.release()
        file.seek(written)
        file.write(data[written:].data)


def _write_whole_pages(path: Path, data: np.ndarray) -> int:
    # Some file systems refuse direct writes. A real fault recurs in the ordinary write.
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_DIRECT)
        try:
            return os.write(descriptor, data[: len(data) - len(data) % PAGE_BYTES].data)
        finally:
            os.close(descriptor)
    return 0
