"""Make any source cheap to read in blocks of columns."""

from __future__ import annotations

import shutil
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import output_dtype
from hdmv.engine.plan import BLOCK_BYTES, SMALL_BYTES, Job, size_text
from hdmv.io.dask_source import DaskSource
from hdmv.io.source import ALL, Source, unmasked

_LEAST_WIDTH = 256
# A block may grow to this size to take in whole chunks. A write holds about twelve of them.
_LARGEST_BLOCK_BYTES = 40 * 2**20
# Chunks that are decoded at one time for a copy, with their compressed forms, stay within this.
_DECODING_BYTES = 2**29
# Mapping more files than this for each block costs more than a copy.
_MAPPED_FILES = 64


def cut(length: int, size: int) -> list[slice]:
    """Cut a range into parts of the given size. An empty range is one empty part."""
    return [slice(start, min(start + size, length)) for start in range(0, max(1, length), size)]


def block_width(source: Source, height: int, job: Job) -> int:
    """Choose how many columns a block of this height has: whole chunks, where those are narrow."""
    column_bytes = max(1, height) * output_dtype(source.dtype).itemsize
    largest = min(_LARGEST_BLOCK_BYTES, job.memory // 16)
    width = max(_LEAST_WIDTH, min(BLOCK_BYTES, largest) // column_bytes // 256 * 256)
    grain = source.chunks[1]
    if grain * column_bytes <= largest:
        width = max(1, width // grain) * grain
    if source.in_memory and column_bytes * source.shape[1] > SMALL_BYTES:
        # Equal blocks, and as many for each thread.
        n_blocks = -(-source.shape[1] // (width * job.threads)) * job.threads
        return -(-source.shape[1] // n_blocks)
    return min(width, source.shape[1])


def fits_in_memory(source: Source, job: Job) -> bool:
    """Say whether two copies of a source leave most of the budget free."""
    return source.shape[0] * source.row_bytes <= job.memory // 6


def for_blocks(source: Source, height: int, width: int, job: Job) -> Source:
    """Give these data as a source that reads blocks of this shape at the cost of their size."""
    if isinstance(source, ColumnCopy) or (source.in_memory and not source.sparse):
        return source
    if isinstance(source, DaskSource):
        cluster = sys.modules.get("distributed")
        if cluster and cluster.futures_of(source.array):  # The workers hold its blocks already.
            return source
    elif not source.sparse:
        chunk_height, chunk_width = _grain(source)
        wasted = max(1, chunk_height / max(1, height)) * max(1, chunk_width / width)
        if wasted <= 2 or (source.is_mapped and height <= _MAPPED_FILES * chunk_height):
            return source
    return ColumnCopy(source, width, job)


def _grain(source: Source) -> tuple[int, int]:
    """Give the shape of the smallest part that is worth reading."""
    height, width = map(min, source.chunks, source.shape)
    if height == width == 1 and not all(file.is_local for file in source.files):
        width = source.shape[1]  # A remote file gives out runs of bytes, which are whole rows.
    return max(1, height), width


class ColumnCopy(Source):
    """A source that is read once, on first use, into a copy that is ordered by columns.

    Without it, each block of columns would decode every chunk of a store that is chunked by rows.
    The copy is an unnamed temporary file, or a CSC array for sparse data that fit in memory.
    Each process makes its own, and it goes with this object.
    """

    def __init__(self, source: Source, width: int, job: Job) -> None:
        self.source, self.width, self.job = source, width, job
        self.shape, self.dtype, self.chunks = source.shape, source.dtype, (1, width)
        self.in_memory = source.in_memory
        self.sparse = source.sparse and (source.in_memory or fits_in_memory(source, job))
        self._lock = threading.Lock()
        self._copy: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnCopy, (self.source, self.width, self.job)

    def locations(self) -> list[str]:
        return self.source.locations()

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        with self._lock:
            if self._copy is None:
                self._copy = self._sparse_copy() if self.sparse else self._dense_copy()
        return self._copy[rows, columns]

    def _sparse_copy(self) -> Any:
        from scipy.sparse import csc_array

        source = self.source
        if isinstance(source, DaskSource):  # A task must not wait for its own cluster.
            return csc_array(source.array.compute(scheduler="threads"))
        return csc_array(source.read(slice(0, self.shape[0])))

    def _dense_copy(self) -> _Panels:
        source, (n_rows, n_columns) = self.source, self.shape
        if isinstance(source, DaskSource):
            return self._computed_copy(source.array)
        height, width = _grain(source)
        chunk_bytes = height * width * self.dtype.itemsize
        if 2 * chunk_bytes > self.job.memory and not source.is_mapped:
            raise ValueError(
                f"Decoding one stored chunk needs {size_text(2 * chunk_bytes)}, and the memory "
                f"budget is {size_text(self.job.memory)}. Raise memory, or use smaller chunks."
            )
        height *= max(1, BLOCK_BYTES // chunk_bytes)
        spans = cut(n_columns, width * max(1, self.width // width))
        panels = _Panels(self.shape, self.dtype, self.width, [span.start for span in spans])

        def move(part: tuple[slice, slice]) -> None:
            panels[part] = source.read(*part)

        threads = min(_DECODING_BYTES, self.job.memory // 2) // (2 * chunk_bytes)
        with ThreadPoolExecutor(max(1, min(self.job.threads, threads))) as pool:
            list(pool.map(move, product(cut(n_rows, height), spans)))
        return panels

    def _computed_copy(self, array: Any) -> _Panels:
        # Masked integers become NaN.
        is_masked = isinstance(array._meta, np.ma.MaskedArray)
        dtype = output_dtype(self.dtype) if is_masked else self.dtype
        panels = _Panels(self.shape, dtype, self.width, list(accumulate(array.chunks[1])))
        array.store(panels, lock=False, scheduler="threads", num_workers=self.job.threads)
        return panels


class _Panels:
    """A matrix in a temporary file, as one C-ordered panel of columns after another."""

    def __init__(self, shape: Any, dtype: np.dtype, width: int, also_at: list[int]) -> None:
        import dask

        self.shape, self.dtype = shape, dtype
        self.edges = np.unique([*range(0, shape[1], width), *also_at, shape[1]]).tolist()
        folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        needed = shape[0] * shape[1] * dtype.itemsize
        if needed > shutil.disk_usage(folder).free:
            raise ValueError(
                f"Reading these data by columns needs a temporary copy of {size_text(needed)}, and "
                f"{folder} has no room. Set TMPDIR, or store the data in chunks of whole columns."
            )
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def __dask_tokenize__(self) -> int:
        return id(self)

    def _panels(self, columns: slice) -> list[tuple[int, int]]:
        first = np.searchsorted(self.edges, columns.start, side="right") - 1
        return list(pairwise(self.edges[first : np.searchsorted(self.edges, columns.stop) + 1]))

    def _offset(self, row: int, start: int, stop: int) -> int:
        return (start * self.shape[0] + row * (stop - start)) * self.dtype.itemsize

    def __setitem__(self, part: tuple[slice, slice], values: Any) -> None:
        rows, columns = part
        is_sparse = hasattr(values, "tocsc")
        values = values.tocsc() if is_sparse else unmasked(values)
        if values.dtype.kind == "f" and self.dtype.kind != "f":
            raise ValueError("The data hold masked integers. Convert them to floats first.")
        for start, stop in self._panels(columns):
            piece = values[:, start - columns.start : stop - columns.start]
            piece = np.ascontiguousarray(piece.toarray() if is_sparse else piece, self.dtype)
            with self._lock:
                self._file.seek(self._offset(rows.start, start, stop))
                self._file.write(piece.data)

    def __getitem__(self, part: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (slice(*p.indices(n)) for p, n in zip(part, self.shape, strict=True))
        height, pieces = rows.stop - rows.start, []
        for start, stop in self._panels(columns) if height else ():
            offset = self._offset(rows.start, start, stop)
            with self._lock:  # Mapping moves the file's position, which also flushes it.
                panel = np.memmap(self._file, self.dtype, "r", offset, (height, stop - start))
            pieces.append(panel[:, max(0, columns.start - start) : columns.stop - start])
        if len(pieces) == 1:
            return np.asarray(pieces[0])
        out = block_buffer((height, columns.stop - columns.start), self.dtype)
        return np.concatenate(pieces, axis=1, out=out) if pieces else out
