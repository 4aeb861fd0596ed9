"""The few operations that a job needs on a folder, whether local or on an object store."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from hdmv.io.stores import Location, StorageOptions, as_local, filesystem, open_store

_REQUESTS_AT_ONCE = 16


class Folder:
    """Files named by their relative paths, each of which is written whole or not at all."""

    @staticmethod
    def at(location: Location, storage_options: StorageOptions = None) -> Folder:
        """Give the folder at a path or URL, which need not exist."""
        if (path := as_local(location)) is not None:
            return LocalFolder(path.resolve())
        store = open_store(location, storage_options, "w")
        return RemoteFolder(*filesystem(location, storage_options), store.fs)

    def __truediv__(self, name: str) -> Folder:
        raise NotImplementedError

    def store(self) -> Any:
        """Give the Zarr store rooted here. From a root further up, Zarr would add groups there."""
        raise NotImplementedError

    def sizes(self) -> dict[str, int]:
        """List every file, at any depth, with its size."""
        raise NotImplementedError

    def exists(self, name: str = "") -> bool:
        raise NotImplementedError

    def remove(self, names: Iterable[str]) -> None:
        raise NotImplementedError

    def _read(self, name: str) -> bytes:
        raise NotImplementedError

    def _write(self, name: str, content: bytes) -> None:
        raise NotImplementedError

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object. One that is missing or damaged reads as empty."""
        try:
            content = json.loads(self._read(name))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        return content if isinstance(content, dict) else {}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, json.dumps(content, indent=2).encode())


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __truediv__(self, name: str) -> LocalFolder:
        return LocalFolder(self.path / name)

    def store(self) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(self.path)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for folder, _, names in os.walk(self.path):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self.path).parts)
            for name in names:
                with suppress(FileNotFoundError):  # A worker of a failed run may still be at it.
                    sizes[prefix + name] = os.path.getsize(os.path.join(folder, name))
        return sizes

    def exists(self, name: str = "") -> bool:
        return (self.path / name).exists()

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def _write(self, name: str, content: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(content)
        partial.replace(path)


class RemoteFolder(Folder):
    def __init__(self, fs: Any, path: str, async_fs: Any) -> None:
        self.fs, self.path, self._async_fs = fs, path.rstrip("/"), async_fs

    def __truediv__(self, name: str) -> RemoteFolder:
        return RemoteFolder(self.fs, f"{self.path}/{name}", self._async_fs)

    def store(self) -> Any:
        from zarr.storage import FsspecStore

        return FsspecStore(self._async_fs, path=self.path)

    def sizes(self) -> dict[str, int]:
        found, prefix = self.fs.find(self.path, detail=True), f"{self.path}/"
        return {
            path.removeprefix(prefix): details["size"]
            for path, details in found.items()
            if path.startswith(prefix) and not path.endswith("/")  # Consoles mark folders so.
        }

    def exists(self, name: str = "") -> bool:
        try:  # fsspec's isfile would take a failed request for a missing object.
            return self.fs.info(f"{self.path}/{name}".rstrip("/"))["type"] == "file"
        except FileNotFoundError:
            return False

    def remove(self, names: Iterable[str]) -> None:
        # One at a time, because fsspec's bulk removal reads names as patterns.
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                self.fs.rm_file(f"{self.path}/{name}")

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(remove, names))

    def copy(self, name: str, new_name: str) -> None:
        """Copy an object within the store."""
        self.fs.cp_file(f"{self.path}/{name}", f"{self.path}/{new_name}")

    def _read(self, name: str) -> bytes:
        return self.fs.cat_file(f"{self.path}/{name}")

    def _write(self, name: str, content: bytes) -> None:
        self.fs.pipe_file(f"{self.path}/{name}", content)
