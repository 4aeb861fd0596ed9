"""Choose the reader for a path, a URL or a glob."""

from __future__ import annotations

from typing import Any

from hdmv.io.columns import listed
from hdmv.io.files import COMPRESSIONS, File, MissingSourceError, is_zarr
from hdmv.io.pieces import Concatenation, EmptyTableError, TableSource
from hdmv.io.source import Source

CSV_OPTIONS = ("delimiter", "decimal", "header", "skip_lines", "missing", "encoding")
_FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data"], "CSV"),
    **dict.fromkeys([".parquet", ".pq", ".parq"], "Parquet"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".h5ad", ".nc", ".nc4"], "HDF5"),
    ".npy": ".npy",
    ".npz": ".npz",
    ".zip": "zipped Zarr",
}
_SIGNATURES = {b"PAR1": "Parquet", b"\x89HDF": "HDF5", b"\x93NUM": ".npy", b"PK\3\4": "zipped Zarr"}


def open_location(place: File, options: dict[str, Any]) -> Source:
    """Open stored data. A table takes ``columns`` out of ``options``, since it reads no others."""
    if place.is_file() or is_zarr(place):
        return _open_one(place, options)
    is_folder = place.exists()
    if is_folder:
        files = _data_files(place)
    elif not (any(mark in place.url for mark in "*?[") and (files := place.matches())):
        is_glob = "*" in place.url
        raise MissingSourceError(f"{place} {'matches no file' if is_glob else 'does not exist'}.")
    source = _open_all(files, options)
    source.location = place.location
    if is_folder:
        source.files = [place]
    return source


def _open_all(files: list[File], options: dict[str, Any]) -> Source:
    """Open files as one array. The first table settles which columns are data."""
    parts: list[Source] = []
    asked = dict(options)
    for file in files:
        try:
            parts.append(part := _open_one(file, dict(asked)))
        except EmptyTableError:
            continue
        except ValueError as error:
            if file.location in str(error):
                raise
            raise ValueError(f"In {file}: {error}") from error
        if isinstance(first := parts[0], TableSource) and isinstance(part, TableSource):
            asked.setdefault("columns", first.chosen)
            added = {*part.header} - {*first.header} if part.header and first.header else set()
            doubts = [*first.empty, *sorted(added)]
            if part is not first and "columns" not in options and doubts:
                raise ValueError(
                    f"{first.location} has no values of {listed(doubts)}, and {file} may. Name "
                    "the columns to use with --columns (columns=)."
                )
    if not parts:
        raise ValueError(f"{files[0]} has no rows, and nor has any file that is read with it.")
    if isinstance(parts[0], TableSource):
        options.pop("columns", None)
    source = Concatenation(parts)
    names = listed(file.location.rpartition("/")[2] for file in files)
    source.notes = (f"Read {len(files):,} files in this order: {names}.", *source.notes)
    return source


def _data_files(folder: File) -> list[File]:
    """List a folder's files, if it is a data set of one format."""
    files = folder.contents()
    if len(set(map(named_format, files))) == 1 and _format(files[0]) in ("Parquet", "CSV", ".npy"):
        return files
    if parquet := [file for file in files if named_format(file) == "Parquet"]:
        return parquet
    raise ValueError(
        f"{folder} is neither a Zarr store nor a folder of Parquet, CSV or .npy files alone. "
        "Give one file, or a pattern such as 'folder/*.npy'."
    )


def named_format(file: File) -> str | None:
    """Give the format that a file's suffix stands for."""
    *_, inner, last = ["", "", *file.suffixes]
    return "CSV" if last in COMPRESSIONS and _FORMATS.get(inner) == "CSV" else _FORMATS.get(last)


def _format(file: File) -> str | None:
    kind = (named_format(file) or _SIGNATURES.get(file.read(0, 4))) if file.is_file() else None
    # A web server's list of a folder passes for a file.
    return kind or ("Zarr" if is_zarr(file) else None)


def _open_one(file: File, options: dict[str, Any]) -> Source:
    text_options = {name: options[name] for name in CSV_OPTIONS if name in options}
    kind = _format(file) or ("CSV" if text_options and file.is_file() else None)
    if kind is None:
        raise ValueError(
            f"{file} is neither a Zarr store nor an HDF5, netCDF-4, Parquet, CSV, .npy or .npz "
            "file. If it is a table in text, give its --delimiter (delimiter=)."
        )
    if text_options and kind != "CSV":
        raise ValueError(f"{file} is not CSV, so it takes no {' or '.join(text_options)} option.")
    key = options.get("key")
    if key is not None and kind in ("CSV", "Parquet", ".npy"):
        raise ValueError(f"{file} is one array, so it takes no key. Use --columns (columns=).")

    source: Source
    if kind == "CSV":
        from hdmv.io.csv_source import CsvSource

        source = CsvSource(file, options.pop("columns", None), **text_options)
    elif kind == "Parquet":
        from hdmv.io.parquet_source import ParquetSource

        source = ParquetSource(file, options.pop("columns", None))
    elif kind == "HDF5":
        from hdmv.io.hdf5_source import Hdf5Group

        source = Hdf5Group(file).open(key)
    elif kind in (".npy", ".npz"):
        from hdmv.io.npy_source import NpySource, NpzGroup

        source = NpySource(file) if kind == ".npy" else NpzGroup(file).open(key)
    else:
        from hdmv.io.zarr_group import open_zarr, open_zipped_zarr

        source = (open_zarr if kind == "Zarr" else open_zipped_zarr)(file, key)
    source.location = file.location
    if kind != "Zarr":
        source.files = [file]
    return source
