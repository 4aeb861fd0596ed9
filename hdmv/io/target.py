"""Check where a result may go."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from pathlib import Path, PurePath, PurePosixPath

from hdmv.io.columns import listed
from hdmv.io.files import ZARR_MARKERS, File
from hdmv.io.folders import Folder, LocalFolder
from hdmv.io.formats import named_format
from hdmv.io.source import Source
from hdmv.io.stores import Location, StorageOptions, as_local, reaching, redacted

WORK, JOURNAL = ".hdmv-partial", "job.json"
#: Where an output's ``hdmv`` attribute, or that of a model saved with it, names the job.
STAMP = "job"
# What an unfinished run stores in a target on an object store.
_OWN_KEY = re.compile(r"(.*/)?(c([./]\d+)*|0|zarr\.json)")
# The last part of any key of a Zarr store, of a write that died in it, or of a file manager's note.
_ZARR_FILE = re.compile(
    r"(c|\d+)(\.\d+)*|zarr\.json|\.z(array|group|attrs|metadata)|.*\.partial"
    r"|\.DS_Store|\._.*|Thumbs\.db|\.nfs\w+"
)
_SAME_PROTOCOL = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}


class TargetExistsError(FileExistsError, ValueError):
    """Something is already stored at the target."""


def check_target(
    target: Location,
    sources: Iterable[Source | Location] = (),
    overwrite: bool = False,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Refuse a target that would harm a source or other files, or that cannot be written."""
    if not isinstance(target, str | os.PathLike):
        raise ValueError(f"A target must be a path or URL, not a {type(target).__name__}.")
    check_overlap(target, sources)
    name = redacted(target)
    if as_local(target) is None and re.match(r"https?://|\w+::", str(target)):
        raise ValueError(f"Cannot write {name}: give a path, or an object store's plain URL.")
    with reaching(target):
        folder = Folder.at(target, storage_options)
        check_replaceable(folder, name, overwrite)
    if kind := named_format(File(name)):
        raise ValueError(
            f"Cannot write {name} as {kind}: results are Zarr folders. Name it with .zarr."
        )
    if isinstance(folder, LocalFolder):
        parent = next(each for each in folder.path.parents if each.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise ValueError(f"Cannot write {name}: {parent} is not a writable folder.")


def check_overlap(target: Location, sources: Iterable[Source | Location]) -> None:
    """Refuse a target that is, holds or lies inside any of the sources."""
    taken = _taken_by(target)
    for source in sources:
        for location in source.locations() if isinstance(source, Source) else [source]:
            if _overlap(taken, _with_links(_resolved(location))):
                raise ValueError(
                    f"The target {redacted(target)} is, holds or lies inside the source "
                    f"{redacted(location)}. Write to another place."
                )


def check_apart(targets: Sequence[Location]) -> None:
    """Refuse targets of which one is, or holds, another."""
    for pair in combinations(targets, 2):
        if _overlap(*map(_taken_by, pair)):
            first, second = map(redacted, pair)
            raise ValueError(
                f"The targets {first} and {second} overlap. Give each a path of its own."
            )


def check_replaceable(folder: Folder, name: str, overwrite: bool) -> None:
    """Refuse a folder that holds anything, unless that is a Zarr store to be overwritten."""
    if any(folder.exists(marker) for marker in ZARR_MARKERS):
        if not overwrite:
            raise TargetExistsError(
                f"The target {name} exists. Replace it with --overwrite (overwrite=True)."
            )
        files = (key for key in folder.sizes() if not key.startswith(f"{WORK}/"))
        if others := [key for key in files if not _ZARR_FILE.fullmatch(posixpath.basename(key))]:
            raise TargetExistsError(
                f"The target {name} holds files that are no part of a Zarr store, so not even "
                f"overwrite replaces it: {listed(sorted(others), 3)}. Move them out first."
            )
    elif not _is_free(folder):
        raise TargetExistsError(
            f"The target {name} exists and is not a Zarr store, so not even overwrite "
            "replaces it. Write to another place."
        )


def work_folder(target: Folder) -> Folder:
    """Give the place of a run's journal, lock and model: beside a path, or inside a URL."""
    if isinstance(target, LocalFolder):
        return LocalFolder(target.path.with_name(f".{target.path.name}{WORK}"))
    return target / WORK


def stamp_of(folder: Folder) -> str | None:
    """Name the job that wrote a Zarr store, if one did."""
    record = folder.read_json("zarr.json").get("attributes", {}).get("hdmv")
    return record.get(STAMP) if isinstance(record, dict) else None


def _is_free(folder: Folder) -> bool:
    if isinstance(folder, LocalFolder):
        return not folder.exists() or (folder.path.is_dir() and not any(folder.path.iterdir()))
    keys = [key for key in folder.sizes() if not key.startswith(f"{WORK}/")]
    is_unfinished = work_folder(folder).exists(JOURNAL) and all(map(_OWN_KEY.fullmatch, keys))
    return not folder.exists() and (not keys or is_unfinished)


def _resolved(location: Location) -> PurePath:
    """Give a local path without links, or a URL as a relative path that starts with its kind."""
    # In a chain such as zip://inner::s3://outer, the last link says where the bytes are.
    stored = re.sub(r"^\w+(://.*)?::", "", os.fspath(location))
    if (path := as_local(stored)) is not None:
        return path.resolve()
    protocol, _, key = redacted(stored).partition("://")
    protocol = _SAME_PROTOCOL.get(protocol.lower(), protocol.lower())
    return PurePosixPath(protocol, posixpath.normpath(key.lstrip("/")))


def _taken_by(target: Location) -> list[PurePath]:
    """Give the places that a run clears: its target, and a local one's work folder."""
    path = _resolved(target)
    return [path, path.parent / f".{path.name}{WORK}"] if isinstance(path, Path) else [path]


def _with_links(source: PurePath) -> list[PurePath]:
    """Add the places that the links at the top of a local folder lead to."""
    if not (isinstance(source, Path) and source.is_dir()):
        return [source]
    with os.scandir(source) as entries:
        return [source, *{Path(each).resolve() for each in entries if each.is_symlink()}]


def _overlap(first: Sequence[PurePath], second: Sequence[PurePath]) -> bool:
    return any(_lies_in(a, b) or _lies_in(b, a) for a, b in product(first, second))


def _lies_in(inner: PurePath, outer: PurePath) -> bool:
    if inner.is_relative_to(outer):
        return True
    # Comparing files as well as names sees through bind mounts and case-blind file systems.
    return (
        isinstance(inner, Path)
        and isinstance(outer, Path)
        and outer.exists()
        and any(folder.exists() and folder.samefile(outer) for folder in (inner, *inner.parents))
    )
