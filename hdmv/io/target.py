"""Check where a result may go, and put it there only once it is whole."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hdmv.io.source import Source

Location = str | os.PathLike[str]
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


class TargetExistsError(FileExistsError, ValueError):
    """Something is already stored at the target."""


def check_target(
    target: Location, sources: Iterable[Source | Location] = (), overwrite: bool = False
) -> None:
    """Refuse a target that would harm a source or other files, or that cannot be written."""
    if "://" in str(target):
        raise ValueError("The target must be a local path, not a URL.")
    path = _resolved(target)
    for source in sources:
        for location in source.locations() if isinstance(source, Source) else [source]:
            stored = _resolved(location)
            if _lies_in(path, stored) or _lies_in(stored, path):
                raise ValueError(
                    f"The target {target} is, holds or lies inside the source {location}. "
                    "Write to another place."
                )
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not any((path / marker).is_file() for marker in _ZARR_MARKERS):
            raise TargetExistsError(
                f"The target {target} exists and is not a Zarr store, so not even overwrite "
                "replaces it. Write to another place."
            )
        if not overwrite:
            raise TargetExistsError(
                f"The target {target} exists. Replace it with --overwrite (overwrite=True)."
            )
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise ValueError(f"Cannot write {target}: {parent} is not a writable folder.")


@contextmanager
def staged(target: Location, overwrite: bool) -> Iterator[Path]:
    """Give a folder beside the target to write in. It takes the target's place on success."""
    path = _resolved(target)
    work = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    new, old = work / "new", work / "old"
    new.mkdir(parents=True)
    try:
        yield new
        check_target(target, overwrite=overwrite)
        if path.exists():
            path.rename(old)
        new.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(work)


def _resolved(location: Location) -> Path:
    return Path(location).expanduser().resolve()


def _lies_in(inner: Path, outer: Path) -> bool:
    # Comparing files as well as names sees through bind mounts and case-blind file systems.
    return inner.is_relative_to(outer) or (
        outer.exists()
        and any(folder.exists() and folder.samefile(outer) for folder in (inner, *inner.parents))
    )
