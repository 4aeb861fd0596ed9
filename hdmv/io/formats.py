"""Choose the reader for a path, a URL or a glob."""

from __future__ import annotations

from typing import Any

from hdmv.io.columns import listed
from hdmv.io.files import COMPRESSIONS, File, MissingSourceError, is_zarr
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
    from hdmv.io.pieces import Concatenation, TableSource

    asked = dict(options)
    first = _open_one(files[0], options)
    if isinstance(first, TableSource):
        # The first file settles which columns are data.
        asked.setdefault("columns", first.chosen)
    source = Concatenation([first, *(_open_one(file, dict(asked)) for file in files[1:])])
    names = listed(file.location.rpartition("/")[2] for file in files)
    source.notes = (f"Read {len(files):,} files in this order: {names}.", *source.notes)
    source.location = place.location
    if is_folder:
        source.files = [place]
    return source


def _data_files(folder: File) -> list[File]:
    """List a folder's files, if it is a data set of one format."""
    files = folder.contents()
    if len(set(map(_named_format, files))) == 1 and _format(files[0]) in ("Parquet", "CSV", ".npy"):
        return files
    if parquet := [file for file in files if _named_format(file) == "Parquet"]:
        return parquet
    raise ValueError(
        f"{folder} is neither a Zarr store nor a folder of Parquet, CSV or .npy files alone. "
        "Give one file, or a pattern such as 'folder/*.npy'."
    )


def _named_format(file: File) -> str | None:
    *_, inner, last = ["", "", *file.suffixes]
    return "CSV" if last in COMPRESSIONS and _FORMATS.get(inner) == "CSV" else _FORMATS.get(last)


def _format(file: File) -> str | None:
    if not file.is_file():
        return "Zarr" if is_zarr(file) else None
    return _named_format(file) or _SIGNATURES.get(file.read(0, 4))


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
