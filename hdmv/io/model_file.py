"""Model files: a Zarr group whose attributes describe an object and whose arrays hold its data."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from hdmv import __version__
from hdmv.dtypes import output_dtype
from hdmv.io.chunk_files import ChunkFiles
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.storable import STORABLE_TYPES, Storable

FORMAT, FORMAT_VERSION = "hdmv-model", 1


@dataclass(frozen=True, eq=False)
class StreamedArray:
    """A source's values, as part of a model. They are written by chunks, and loaded unread."""

    source: Source
    chunks: tuple[int, ...]
    #: Given ``write(index, values)``, calls it for each chunk.
    fill: Callable[[Callable[[tuple[int, ...], Any], None]], None]


def write_model(model: Storable, store: Any, standalone: bool = True) -> None:
    """Write a model into an empty store. Unless ``standalone``, stored data are only named."""
    group = zarr.open_group(store, mode="w", zarr_format=3)
    description = _Encoder(group, standalone).encode(model, "model")
    group.attrs.update(
        format=FORMAT,
        format_version=FORMAT_VERSION,
        hdmv_version=__version__,
        model=description,
        checksum=_checksum(description),
    )


def read_model(
    store: Any, find_type: Callable[[str], type[Storable]], standalone: bool = True
) -> Any:
    """Read a model. Only the types that ``find_type`` gives are built, and no code is run."""
    try:
        group = zarr.open_group(store, mode="r")
    except json.JSONDecodeError as error:
        raise ValueError(f"The model at {store} is damaged: its zarr.json is not JSON.") from error
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise ValueError(f"There is no hdmv model at {store}.") from error
    if group.attrs.get("format") != FORMAT:
        raise ValueError(f"{store} is a Zarr group, but not an hdmv model.")
    version, description = group.attrs.get("format_version"), group.attrs.get("model")
    if version not in (FORMAT_VERSION, None):
        raise ValueError(
            f"{store} has model format version {version}, and this hdmv reads version "
            f"{FORMAT_VERSION}. Upgrade hdmv."
        )
    try:
        if version is None or group.attrs.get("checksum") != _checksum(description):
            raise ValueError("its attributes have changed since it was saved")
        return _Decoder(group, find_type, standalone).decode(description, "model")
    except (AttributeError, KeyError, TypeError, RuntimeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"The model at {store} is damaged or unusable: {cause}.") from error


def _checksum(description: Any) -> int:
    return zlib.crc32(json.dumps(description, sort_keys=True).encode())


class _Encoder:
    def __init__(self, group: zarr.Group, standalone: bool) -> None:
        self.group, self.standalone = group, standalone
        # Holding each value keeps its id from being reused.
        self.written: dict[int, tuple[str, Any]] = {}

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{name}.{i}") for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": self._fields(value, name)}
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return None  # A generator's state says nothing of the fit that has consumed it.
        if id(value) in self.written:
            return {"same_as": self.written[id(value)][0]}
        self.written[id(value)] = name, value
        if STORABLE_TYPES.get(type(value).__name__) is type(value):
            return {"type": type(value).__name__, "state": self._fields(value._state(), name)}
        if isinstance(value, np.ndarray):
            return self._array(value, name)
        if isinstance(value, StreamedArray):
            return self._streamed(value, name)
        raise ValueError(f"A model file cannot hold {name}, which is a {type(value).__name__}.")

    def _fields(self, fields: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: self.encode(value, f"{name}.{key}") for key, value in fields.items()}

    def _array(self, values: np.ndarray, name: str) -> dict[str, Any]:
        if values.dtype.kind not in "biuf" or not values.size or not values.ndim:
            items = self.encode(values.ravel().tolist(), name)
            return {"values": items, "dtype": values.dtype.str, "shape": list(values.shape)}
        rows = min(len(values), max(1, 2**26 // values[:1].nbytes))
        self.group.create_array(
            name,
            shape=values.shape,
            dtype=values.dtype,
            chunks=(rows, *values.shape[1:]),
            compressors=zarr.codecs.Crc32cCodec(),
            config={"write_empty_chunks": True},
        )[...] = values
        return {"array": name}

    def _streamed(self, streamed: StreamedArray, name: str) -> dict[str, Any]:
        source = streamed.source
        if not (self.standalone or source.in_memory):
            if not (source.location and source.fingerprint()):
                raise ValueError(f"A model file cannot refer to {name}, which is not stored.")
            return {"source": source.location, "options": dict(source.options)}
        is_masked = isinstance(getattr(source, "values", None), np.ma.MaskedArray)
        array = self.group.create_array(
            name,
            shape=source.shape,
            dtype=output_dtype(source.dtype) if is_masked else source.dtype,
            chunks=streamed.chunks,
            compressors=zarr.codecs.ZstdCodec() if source.sparse else None,
            config={"write_empty_chunks": True},
        )
        files = None if source.sparse else ChunkFiles.of(array)

        def write(index: tuple[int, ...], values: Any) -> None:
            if files is None:
                array.blocks[index] = values.toarray() if hasattr(values, "toarray") else values
            else:
                files.write(index, values)

        streamed.fill(write)
        return {"streamed": name}


class _Decoder:
    def __init__(
        self, group: zarr.Group, find_type: Callable[[str], type[Storable]], standalone: bool
    ) -> None:
        self.group, self.find_type, self.standalone = group, find_type, standalone
        self.built: dict[str, Any] = {}

    def decode(self, entry: Any, name: str) -> Any:
        match entry:
            case list():
                return [self.decode(item, f"{name}.{i}") for i, item in enumerate(entry)]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.decode(items, name))
            case {"dict": fields}:
                return self._fields(fields, name)
            case {"same_as": other}:
                return self.built[other]
            case {"type": kind, "state": fields}:
                self.built[name] = self.find_type(kind)._from_state(self._fields(fields, name))
            case {"values": items, "dtype": dtype, "shape": shape}:
                self.built[name] = np.array(self.decode(items, name), dtype).reshape(shape)
            case {"array": key}:
                self.built[name] = self._whole(key)[...]
            case {"streamed": key}:
                self.built[name] = self._whole(key)
            case {"source": location, "options": options}:
                if self.standalone:
                    raise ValueError("it refers to data outside itself")
                self.built[name] = open_source(location, **options)
            case _:
                return entry
        return self.built[name]

    def _whole(self, key: str) -> zarr.Array:
        array = self.group[key]
        if array.nchunks_initialized != array.nchunks:  # Zarr would give zeros.
            raise KeyError(f"chunks of {key}")
        return array

    def _fields(self, fields: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: self.decode(entry, f"{name}.{key}") for key, entry in fields.items()}
