"""Open a Zarr store, which may be zipped, and choose arrays in its groups."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zarr
from zarr.core.sync import collect_aiterator
from zarr.storage import FsspecStore, LocalStore, ZipStore

from hdmv.io.files import ZARR_MARKERS, File, Unpacked, is_zarr, reading
from hdmv.io.groups import CF_PACKING, Entry, Group
from hdmv.io.source import Source
from hdmv.io.zarr_source import ZarrSource, store_file


def open_zarr(file: File, key: Any) -> Source:
    """Open the Zarr store in a folder."""
    return open_node(_root(_store(file), "", file), key, file)


def _store(folder: File) -> Any:
    if folder.is_local:
        return LocalStore(folder.url, read_only=True)
    system, path = folder.system()
    return FsspecStore.from_mapper(system.get_mapper(path), read_only=True)


def open_zipped_zarr(file: File, key: Any) -> Source:
    """Open the Zarr store in a ZIP file, at its top or in one folder."""
    with reading(file, "a ZIP file"), file.open() as stream, zipfile.ZipFile(stream) as archive:
        paths = [name.rpartition("/") for name in archive.namelist()]
    folders = {folder for folder, _, name in paths if name in ZARR_MARKERS}
    if not folders:
        raise ValueError(f"{file} holds no Zarr store. Unzip it, and give the file inside.")
    # Zarr reads ZIP files from the local disk alone.
    store = ZipStore(file.url, mode="r") if file.is_local else _FetchedZipStore(file)
    tops = [folder for folder in folders if folder.rpartition("/")[0] not in folders - {folder}]
    if len(tops) > 1 and "" not in tops:
        raise ValueError(f"{file} holds several Zarr stores. Unzip it, and give one of them.")
    return open_node(_root(store, min(tops, key=len), file), key, file)


class _FetchedZipStore(ZipStore):
    def __init__(self, file: File) -> None:
        self.copy = Unpacked(file, File.open)
        super().__init__(self.copy.url, mode="r")

    def _sync_open(self) -> None:
        self.path = Path(self.copy.url)
        super()._sync_open()


def _root(store: Any, path: str, place: Any) -> Any:
    with reading(place, "a Zarr store"):
        return _node(store, path)


def _node(store: Any, path: str) -> Any:
    # Consolidated metadata fail as a whole on one type that Zarr does not know, and can be stale.
    try:
        return zarr.open_array(store, path=path, mode="r")
    except (FileNotFoundError, zarr.errors.NodeTypeValidationError):
        return zarr.open_group(store, path=path, mode="r", use_consolidated=False)


def open_node(node: Any, key: Any, file: File | None = None) -> Source:
    """Open a Zarr array, or the arrays of a group that ``key`` names."""
    place = file or store_file(node) or "The Zarr store"
    if isinstance(node, zarr.Group):
        if node.attrs.get("format") == "hdmv-model":
            raise ValueError(
                f"{place} is an hdmv model, not data. Give it with --model, or to hdmv.load."
            )
        source = ZarrGroup(node, place).open(key)
    elif key is not None:
        raise ValueError(f"{place} is a single array, so there is no key {key!r} to pick.")
    elif file is not None and _is_labelled(node) and (parent := _parent(file, node)):
        # Its coordinates are beside it, and xarray applies its scale and fill value.
        source = ZarrGroup(parent, place).open([file.url.rpartition("/")[2]])
        return source.changed(files=[file.parent])
    elif file is not None and (packing := CF_PACKING & node.attrs.keys()):
        raise ValueError(
            f"{place} has {', '.join(sorted(packing))}, which xarray applies only to an array "
            "with named dimensions in a group. Give that group."
        )
    else:
        source = ZarrSource(node)
    if isinstance(place, File):
        source.location, source.files = place.location, [place]
    return source


def _is_labelled(array: zarr.Array) -> bool:
    names = getattr(array.metadata, "dimension_names", None)
    return "_ARRAY_DIMENSIONS" in array.attrs or all(names or [not array.ndim])


def _parent(file: File, array: zarr.Array) -> Any:
    if isinstance(array.store, ZipStore) or not is_zarr(file.parent):
        return None
    return _root(_store(file.parent), "", file.parent)


class ZarrGroup(Group):
    """The tree under a Zarr group."""

    def __init__(self, root: zarr.Group, place: Any) -> None:
        self.store, self.root, self.file = root.store, root.path, place

    def _path(self, key: str) -> str:
        return f"{self.root}/{key}".strip("/")

    def _at(self, key: str) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return _node(self.store, self._path(key))
        except (FileNotFoundError, NotADirectoryError, ValueError):  # Or a type that Zarr lacks.
            return None

    def entry(self, key: str) -> Entry | None:
        if (node := self._at(key)) is None:
            return None
        return Entry(getattr(node, "shape", None), getattr(node, "dtype", None), dict(node.attrs))

    def children(self, key: str) -> list[str]:
        names = collect_aiterator(self.store.list_dir(self._path(key)))
        return [name for name in names if name and name != "zarr.json" and name[0] != "."]

    def array(self, key: str) -> Source:
        if not isinstance(array := self._at(key), zarr.Array):
            raise ValueError(f"{self.file} lacks its array {key!r}.")
        return ZarrSource(array)

    def dataset(self, folder: str, names: Sequence[str]) -> Any:
        def all_labelled(names: Sequence[str]) -> bool:
            nodes = (self._at(f"{folder}/{name}".lstrip("/")) for name in names)
            marks = (_is_labelled(node) for node in nodes if isinstance(node, zarr.Array))
            return next(marks, False) and all(marks)

        if (names and not all_labelled(names)) or not all_labelled(self.children(folder)):
            return None
        from hdmv.io.xarray_source import open_dataset

        group = self._path(folder) or None
        return open_dataset(self.store, "zarr", group=group, consolidated=False)
