"""Choose arrays in a file that holds several: Zarr groups, HDF5, ``.npz`` and AnnData."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from hdmv.io.csr_source import CsrSource
from hdmv.io.cubes import StackSource
from hdmv.io.source import ALL, Source

_MOST_LISTED, _MOST_SEARCHED = 20, 1000
#: Attributes by which stored numbers differ from the values that they stand for.
CF_PACKING = frozenset({"scale_factor", "add_offset", "_FillValue", "missing_value"})


@dataclass(frozen=True)
class Entry:
    """An array in a group, or an inner group if it has no shape."""

    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sparse_layout(self) -> str | None:
        kind = str(self.attributes.get("encoding-type", ""))
        return kind[:3] if kind.endswith("_matrix") else self.attributes.get("h5sparse_format")

    @property
    def matrix_shape(self) -> tuple[int, ...] | None:
        """The shape, if this is a dense or sparse array of numbers."""
        if self.sparse_layout:
            sizes = self.attributes.get("shape", self.attributes.get("h5sparse_shape"))
            return tuple(map(int, sizes))
        return self.shape if self.dtype is not None and self.dtype.kind in "biufc" else None


class Group:
    """A tree of arrays. A format implements `entry`, `children` and `array`."""

    file: Any

    def entry(self, key: str) -> Entry | None:
        """Describe what is at a path, if anything that can be read."""
        raise NotImplementedError

    def children(self, key: str) -> list[str]:
        """Name what is directly inside the group at a path."""
        raise NotImplementedError

    def array(self, key: str) -> Source:
        """Open the dense array at a path."""
        raise NotImplementedError

    def dataset(self, folder: str, names: Sequence[str]) -> Any:
        """Open an inner group with xarray, if it has named dimensions or the arrays are packed."""
        return None

    def open(self, key: Any) -> Source:
        """Open the array or arrays that ``key`` names, or else the obvious one."""
        keys = split_keys(key, lambda name: self.entry(name) is not None)
        folder = ""
        if len(keys) == 1 and (inner := self.entry(keys[0])) and _is_group(inner):
            folder, keys = keys[0], []
        folders = {each.rpartition("/")[0] for each in keys} or {folder}
        names = [each.rpartition("/")[2] for each in keys]
        if len(folders) == 1 and (dataset := self.dataset(min(folders), names)) is not None:
            from hdmv.io.xarray_source import dataset_source

            return dataset_source(dataset, names, self.file, stored=True)
        chosen = keys or [self._obvious(folder)]
        arrays = {each: self._matrix(each) for each in chosen}
        source = StackSource(arrays) if len(arrays) > 1 else arrays[chosen[0]]
        if not keys:
            source.notes += (f"Read the array {chosen[0]!r}.",)
            if not folder and (dataset := self._inner_dataset(chosen[0])) is not None:
                return dataset.changed(notes=source.notes + dataset.notes)
        return source

    def _inner_dataset(self, key: str) -> Source | None:
        folder, _, name = key.rpartition("/")
        return None if self.dataset(folder, [name]) is None else self.open([key])

    def _arrays(self, folder: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the path and shape of each array of numbers, the least deep first."""
        folders = [folder]
        for parent in islice(folders, _MOST_SEARCHED):
            for name in sorted(self.children(parent)):
                key = f"{parent}/{name}".lstrip("/")
                if entry := self.entry(key):
                    if _is_group(entry):
                        folders.append(key)
                    elif entry.matrix_shape:
                        yield key, entry.matrix_shape

    def _obvious(self, folder: str) -> str:
        usual = f"{folder}/X".lstrip("/")
        if (entry := self.entry(usual)) and len(entry.matrix_shape or ()) > 1:
            return usual
        return obvious_key(dict(islice(self._arrays(folder), _MOST_SEARCHED)), self.file)

    def _matrix(self, key: str) -> Source:
        entry = self.entry(key)
        if entry is None or _is_group(entry):
            raise no_such_key(key, dict(islice(self._arrays(""), _MOST_SEARCHED)), self.file)
        if entry.sparse_layout:
            source = csr_source(self, f"{key}/", entry.sparse_layout, entry.matrix_shape)
        elif packing := CF_PACKING & entry.attributes.keys():
            raise ValueError(
                f"The array {key!r} in {self.file} has {', '.join(sorted(packing))}, but xarray "
                "cannot open its group to apply that. Name the dimensions of all its arrays."
            )
        else:
            source = self.array(key)
        if key in ("X", "raw/X") or key.startswith("layers/"):
            source.columns = self._variable_names("raw/var" if key == "raw/X" else "var", source)
        return source

    def _variable_names(self, key: str, matrix: Source) -> list[str] | None:
        """Give the names that AnnData keeps for a matrix's columns."""
        table = self.entry(key)
        if table is None:
            return None
        if table.dtype is not None:  # The old layout has one array of records.
            if "index" not in (table.dtype.names or ()):
                return None
            names = self.array(key).read(ALL)["index"]
        else:
            key = f"{key}/{table.attributes.get('_index')}"
            if (index := self.entry(key)) and _is_group(index):  # Nullable text is a group.
                key += "/values"
            if self.entry(key) is None:
                return None
            names = self.array(key).read(ALL)
        texts = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
        return texts if len(texts) == matrix.shape[-1] else None


def _is_group(entry: Entry) -> bool:
    return entry.shape is None and not entry.sparse_layout


def csr_source(group: Group, prefix: str, layout: str, shape: Any) -> Source:
    """Open the sparse matrix whose arrays' paths start with ``prefix``."""
    if layout != "csr":
        raise ValueError(
            f"The sparse matrix in {group.file} has the {layout.upper()} layout, which cannot be "
            "read row by row. Convert it with tocsr() and save it again."
        )
    data, indices, starts = (group.array(prefix + name) for name in ("data", "indices", "indptr"))
    return CsrSource(data, indices, starts, shape)


def split_keys(key: Any, exists: Any) -> list[str]:
    """Give the names in a user's ``key``: one, several joined by commas, or a list."""
    if isinstance(key, str):
        key = [key] if "," in key and exists(key) else [name.strip() for name in key.split(",")]
    keys = [str(name).strip("/") for name in key or ()]
    if len(set(keys)) < len(keys):
        raise ValueError(f"The key {','.join(keys)} names an array twice.")
    return keys


def obvious_key(shapes: Mapping[str, tuple[int, ...]], place: Any) -> str:
    """Give the only matrix among some arrays, or the only array. Else list the choices."""
    matrices = [key for key, shape in shapes.items() if len(shape) > 1] or list(shapes)
    if len(matrices) == 1:
        return matrices[0]
    if not matrices:
        raise ValueError(f"{place} holds no array of numbers.")
    raise ValueError(
        f"{place} holds several arrays: {_choices(shapes)}. Name one with --key (key=), or "
        "several of one shape, as a,b,c, to stack them as features."
    )


def no_such_key(key: str, shapes: Mapping[str, tuple[int, ...]], place: Any) -> Exception:
    return ValueError(f"{place} has no array {key!r}. It holds {_choices(shapes) or 'none'}.")


def _choices(shapes: Mapping[str, tuple[int, ...]]) -> str:
    keys = sorted(shapes, key=lambda key: len(shapes[key]) < 2)
    texts = [f"{key} ({' x '.join(map(str, shapes[key]))})" for key in keys[:_MOST_LISTED]]
    more = len(keys) - len(texts)
    return ", ".join(texts) + (f" and {more} more" if more else "")
