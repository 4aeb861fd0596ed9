"""Zarr metadata as plain JSON, so that it can be stored after the data that it describes."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

Document = dict[str, Any]
METADATA = "zarr.json"


def joined(path: str, name: str) -> str:
    """Give the key of a file of the node at ``path``. The root's path is empty."""
    return f"{path}/{name}" if path else name


def document_of(node: Any) -> Document:
    """Give what a Zarr array or group stores as its ``zarr.json``."""
    stored = node.metadata.to_buffer_dict(default_buffer_prototype())
    return json.loads(stored[METADATA].to_bytes())


def group_document(attributes: dict[str, Any] | None = None) -> Document:
    """Describe a group."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def array_at(store: Any, path: str, document: Document) -> zarr.Array:
    """Give the array that a document describes, without storing the document."""
    # Storing every chunk makes one that is absent an unfinished one.
    config = {"write_empty_chunks": True}
    metadata: Document = document | {"attributes": {}}
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store, path), config))


def object_keys(array: zarr.Array, region: tuple[slice, ...] | None = None) -> Iterator[str]:
    """List an array's chunks or shards, or those in a region that starts at the corner of one."""
    region = region or tuple(slice(0, length) for length in array.shape)
    sizes = array.shards or array.chunks
    ranges = [range(s.start // n, -(-s.stop // n)) for s, n in zip(region, sizes, strict=True)]
    return map(array.metadata.encode_chunk_key, product(*ranges))


def with_other_keys(document: Document, old: Document) -> Document:
    """Give an array chunk keys that the ``old`` array at the same place does not use."""
    used = old.get("chunk_key_encoding", {})
    if used.get("name") != "default":
        return document
    if not document["shape"]:
        name = "v2"  # A scalar's key has no separator to vary.
    elif used.get("configuration", {}).get("separator", "/") == "/":
        name = "default"
    else:
        return document
    return document | {"chunk_key_encoding": {"name": name, "configuration": {"separator": "."}}}


def consolidated(documents: dict[str, Document]) -> dict[str, Document]:
    """Repeat a group's members in its own document, so that storing that one shows them all."""
    if len(documents) == 1:
        return documents
    buffer = default_buffer_prototype().buffer
    stored = {
        joined(path, METADATA): buffer.from_bytes(json.dumps(document).encode())
        for path, document in documents.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        return documents | {"": document_of(zarr.consolidate_metadata(MemoryStore(stored)))}
