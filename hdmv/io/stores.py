"""Reach local folders and object stores, and keep credentials out of what is shown or saved."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hdmv.extras import require

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_USER = re.compile(r"(?<=://)(?:[^\s/@:]*:(?!\d+/)[^\s@]*|[^\s/@]+)@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"=]*=[^\s'\"]*|(https?://[^\s?'\"]*)\?[^\s'\"]*")
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
# Hiding a shorter value would garble ordinary words.
_SHORTEST_SECRET = 6
_CLIENT_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure", "fsspec")

_SECRETS: set[str] = set()
_DEFAULT_OPTIONS: ContextVar[StorageOptions] = ContextVar("hdmv_storage_options", default=None)


def is_url(location: Any) -> bool:
    """Say whether this is a URL, such as ``s3://bucket/key``, and not a path or an array."""
    return isinstance(location, str) and _URL.match(location) is not None


@contextmanager
def default_options(storage_options: StorageOptions) -> Iterator[None]:
    """Use these options for every URL that is opened in this context without any of its own."""
    token = _DEFAULT_OPTIONS.set(_options(storage_options))
    try:
        yield
    finally:
        _DEFAULT_OPTIONS.reset(token)


def filesystem(url: Location, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """Give the fsspec file system of a URL or path, and the path within it."""
    import fsspec

    options = _options(storage_options) if is_url(url) else {}
    _require_client(url)
    # A cached listing would hide what other processes have written since.
    return fsspec.url_to_fs(os.fspath(url), **{"use_listings_cache": False, **options})


def open_store(location: Location, storage_options: StorageOptions = None, mode: str = "r") -> Any:
    """Give the Zarr store at a path or URL. It is read-only in mode "r", and is never cleared."""
    from zarr.storage import FsspecStore, LocalStore

    if (path := as_local(location)) is not None:
        return LocalStore(path, read_only=mode == "r")
    _require_client(location)
    options = {"use_listings_cache": False, **_options(storage_options)}
    return FsspecStore.from_url(str(location).rstrip("/"), options, read_only=mode == "r")


def as_local(location: Location) -> Path | None:
    """Give the absolute path that a location names, or None if it is not on this file system."""
    path = re.sub(r"^(?:\w+::)*(?:file|local)://", "", os.fspath(location))
    return None if is_url(path) else Path(path).expanduser().absolute()


def redacted(text: Any) -> str:
    """Drop the user, password and query of each URL, and any secret among the storage options."""
    text = _QUERY.sub(r"\1\2", _USER.sub("", str(text)))
    for secret in sorted(_SECRETS, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-])", "***", text)
    return text


def is_storage_error(error: BaseException) -> bool:
    """Say whether an object store's client raised this. Many such errors are not ``OSError``."""
    return type(error).__module__.startswith(_CLIENT_LIBRARIES)


@contextmanager
def reaching(location: Location) -> Iterator[None]:
    """Report a failure of an object store as an ``OSError`` that names the place, and no secret."""
    try:
        yield
    except Exception as error:
        is_refusal = is_url(location) and type(error) in (PermissionError, FileNotFoundError)
        if not (is_refusal or is_storage_error(error)):
            raise
        kind = type(error) if is_refusal else OSError
        raise kind(f"Cannot reach {redacted(location)}: {redacted(error)}") from None


def _options(storage_options: StorageOptions) -> dict[str, Any]:
    if not isinstance(storage_options, Mapping | None):
        raise ValueError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    options = dict(storage_options or _DEFAULT_OPTIONS.get() or {})
    _remember_secrets(options)
    return options


def _remember_secrets(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, Mapping):
            _remember_secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            _SECRETS.update([value] if _SECRET_NAME.search(name) else [])


def _require_client(url: Location) -> None:
    if is_url(url) and str(url).startswith("s3"):
        require("s3fs", "s3", "S3")
