"""Files and folders, local or behind a URL, as readers see them."""

from __future__ import annotations

import os
import re
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

from hdmv.io.stores import as_local, filesystem, is_storage_error, redacted

# What the file systems call the things that change when a file is written again.
_STAMP_KEYS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified", "created")
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_UNPACKING = threading.Lock()


class MissingSourceError(FileNotFoundError, ValueError):
    """There is nothing at the given path."""


@dataclass(frozen=True, repr=False)
class File:
    """An absolute path, or a URL with the fsspec file system that reaches it and its path there."""

    url: str
    remote: tuple[Any, str] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, location: Any, storage_options: dict[str, Any] | None = None) -> File:
        if (path := as_local(location)) is not None:
            return cls(str(path))
        system, inside = filesystem(location, storage_options)
        return cls(location.rstrip("/"), (system, inside.rstrip("/")))

    def __repr__(self) -> str:
        return self.location

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def location(self) -> str:
        """The path or URL with no credentials."""
        return self.url if self.is_local else redacted(self.url)

    @property
    def suffixes(self) -> list[str]:
        path = self.url if self.is_local else self.url.partition("?")[0]
        return PurePosixPath(path.lower()).suffixes

    def system(self) -> tuple[Any, str]:
        """Give the fsspec file system, and the path in it."""
        from fsspec.implementations.local import LocalFileSystem

        return self.remote or (LocalFileSystem(), self.url)

    @property
    def parent(self) -> File:
        remote = self.remote and (self.remote[0], self.remote[1].rpartition("/")[0])
        return File(self.url.rpartition("/")[0] if remote else os.path.dirname(self.url), remote)

    def __truediv__(self, name: str) -> File:
        remote = self.remote and (self.remote[0], f"{self.remote[1]}/{name}")
        return File(f"{self.url}/{name}", remote)

    def exists(self) -> bool:
        system, path = self.system()
        return system.exists(path)

    def is_file(self) -> bool:
        system, path = self.system()
        try:
            return system.info(path)["type"] == "file"
        except (FileNotFoundError, NotADirectoryError):  # fsspec's isfile hides all other errors.
            return False

    def open(self) -> IO[bytes]:
        if self.is_local:
            return open(self.url, "rb")
        system, path = self.system()
        return system.open(path, "rb")

    def read(self, start: int, stop: int) -> bytes:
        """Give a range of bytes, with nothing fetched beyond it."""
        system, path = self.system()
        found = system.cat_file(path, start=start, end=stop)
        # Some web servers ignore the range.
        return found[start:stop] if len(found) > stop - start else found

    def matches(self) -> list[File]:
        """List what this glob matches, in natural order. As in a shell, hidden files need a dot."""
        system, path = self.system()
        found = [each for each in system.glob(path) if each.count("/.") <= path.count("/.")]
        return self._in_order(system, found)

    def contents(self) -> list[File]:
        """List the files under this folder in natural order, less hidden ones and markers."""
        system, path = self.system()
        found = [each for each in system.find(path) if not re.search(r"/[._]", each[len(path) :])]
        return self._in_order(system, found)

    def _in_order(self, system: Any, paths: list[str]) -> list[File]:
        paths = sorted(paths, key=_natural_key)
        if self.is_local:
            return list(map(File, paths))
        return [File(system.unstrip_protocol(path), (system, path)) for path in paths]

    def stamps(self) -> list[Any]:
        """Give the name, size and last change of this file, or of each file in this folder."""
        if self.is_local:
            walk = os.walk(self.url, followlinks=True)
            paths = [os.path.join(folder, name) for folder, _, names in walk for name in names]
            stats = {path[len(self.url) :]: os.stat(path) for path in paths or [self.url]}
            return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
        system, path = self.system()
        system.invalidate_cache(path)
        found = {path: system.info(path)} if self.is_file() else system.find(path, detail=True)
        return sorted(
            (name[len(path) :], info["size"], next(filter(None, map(info.get, _STAMP_KEYS)), None))
            for name, info in found.items()
        )


def is_zarr(folder: File) -> bool:
    return any((folder / marker).is_file() for marker in ZARR_MARKERS)


def _natural_key(path: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def fingerprint_of(files: Sequence[File], settings: Any) -> str:
    """Hash the state of some files, and the settings that they are read with."""
    import hashlib
    import json

    state = json.dumps([[file.stamps() for file in files], settings], default=str, sort_keys=True)
    return hashlib.sha256(state.encode()).hexdigest()[:32]


class Unpacked:
    """A stream that cannot seek, copied once in each process to a temporary file that can."""

    is_local = True

    def __init__(self, origin: File, open_stream: Callable[[File], Any]) -> None:
        self.origin, self.open_stream = origin, open_stream
        self._path = ""

    def __repr__(self) -> str:
        return self.origin.location

    @property
    def url(self) -> str:
        import tempfile

        with _UNPACKING:
            if not os.path.exists(self._path):
                handle, path = tempfile.mkstemp(prefix="hdmv-")
                weakref.finalize(self, os.remove, path)
                with open(handle, "wb") as copy, self.open_stream(self.origin) as stream:
                    shutil.copyfileobj(stream, copy)
                self._path = path
        return self._path

    def open(self) -> IO[bytes]:
        return File(self.url).open()

    def read(self, start: int, stop: int) -> bytes:
        return File(self.url).read(start, stop)


@contextmanager
def reading(place: Any, kind: str) -> Iterator[None]:
    """Name the file in an error from the library that decodes it."""
    try:
        yield
    except (MemoryError, ImportError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        if is_storage_error(error):
            raise
        raise ValueError(redacted(f"{place} is corrupt, or is not {kind}: {error}")) from error
