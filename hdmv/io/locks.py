"""Let one run at a time write to a target. A run that dies leaves no lock stuck."""

from __future__ import annotations

import hashlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hdmv.io.folders import Folder

LOCK = "lock"
LEASE_SECONDS, _RENEWAL_SECONDS = 90, 15


class TargetBusyError(BlockingIOError, ValueError):
    """Another run is writing to the target."""

    @classmethod
    def at(cls, target: str, advice: str = "") -> TargetBusyError:
        return cls(f"Another run is writing to {target}, which is locked until that ends.{advice}")


@contextmanager
def file_lock(folder: Path, target: str) -> Iterator[None]:
    """Hold a lock in a local folder, which the operating system frees when the process ends."""
    import locket

    path = folder / LOCK
    lock = locket.lock_file(str(path), timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
        inode = path.stat().st_ino
        lock.acquire()
    except (locket.LockError, FileNotFoundError):
        raise TargetBusyError.at(target) from None
    try:
        # A run that ended in between has removed the file, and a third may hold a new one.
        if not path.exists() or path.stat().st_ino != inode:
            raise TargetBusyError.at(target)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                folder.rmdir()
    finally:
        lock.release()


@contextmanager
def lease(folder: Folder, target: str) -> Iterator[str]:
    """Hold a lock on an object store. Gives the name of an object that exists while it holds.

    Each run stores a claim and then looks for others, so of two rivals at least one backs off.
    A claim lapses once its process is known to be dead, or has not renewed it for a while.
    """
    import psutil

    name, released = f"{LOCK}-{uuid.uuid4().hex}", threading.Event()
    holder = {"host": _host(), "pid": os.getpid(), "started": psutil.Process().create_time()}

    def claim() -> None:
        folder.write_json(name, holder | {"renewed": time.time()})

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with suppress(Exception):  # The next turn tries again.
                if not folder.exists(name):
                    return
                claim()

    claim()
    renewal = threading.Thread(target=renew, daemon=True)
    renewal.start()
    try:
        rivals = [other for other in folder.sizes() if other.startswith(LOCK) and other != name]
        if any(_is_live(folder.read_json(other)) for other in rivals):
            advice = f" If it has died, the lock lapses within {LEASE_SECONDS} seconds."
            raise TargetBusyError.at(target, advice)
        folder.remove(rivals)
        yield name
    finally:
        released.set()
        renewal.join()
        with suppress(Exception):  # An unreachable store must not hide the first error.
            folder.remove([name])


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:16]


def _is_live(claim: dict[str, Any]) -> bool:
    import psutil

    if time.time() - claim.get("renewed", 0) > LEASE_SECONDS:
        return False
    if claim["host"] != _host():
        return True
    try:
        process = psutil.Process(claim["pid"])
        is_same = abs(process.create_time() - claim["started"]) < 2  # The clock may be adjusted.
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
