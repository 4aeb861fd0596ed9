"""Map rows to fewer columns, by a random matrix or by a sample of the columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import output_dtype
from hdmv.engine.blocks import map_rows
from hdmv.engine.column_source import block_width, cut, for_blocks
from hdmv.engine.columns import ColumnGraph, band_height, located_error
from hdmv.engine.plan import BLOCK_BYTES, Footprint, Job
from hdmv.engine.step import non_finite_cells
from hdmv.io.source import Source
from hdmv.kernels import projection
from hdmv.kernels.tiles import NonFiniteError, check_block, kernel_ready, require_finite

# A block needs this many rows to outweigh making the random matrix again.
_LEAST_ROWS = 256
_TILE_VALUES, _SIGNED_COLUMNS = 2**21, 2**14


@dataclass(frozen=True, eq=False)
class Reduction:
    """A linear map to ``width`` columns, to which each range of input columns adds its share."""

    width: int
    accepts_sparse = True
    checks_values = True

    def add(self, block: Any, first: int, out: np.ndarray) -> None:
        """Add the share of a block that starts at column ``first``. NaN reaches ``out``."""
        raise NotImplementedError

    def __call__(self, block: Any, out: np.ndarray) -> None:
        out[:] = 0
        with np.errstate(invalid="ignore", over="ignore"):
            self.add(block, 0, out)
        require_finite(out)

    def suits_rows(self, source: Source) -> bool:
        """Say whether blocks of whole rows can be tall enough to be worked on efficiently."""
        return source.sparse or _LEAST_ROWS * source.row_bytes <= 4 * BLOCK_BYTES

    def apply(self, source: Source, job: Job) -> Any:
        """Map all rows. The result is lazy if the source is."""
        dtype = output_dtype(source.dtype)
        if self.suits_rows(source):
            rows = min(_LEAST_ROWS, -(-source.shape[0] // job.threads))
            footprint = Footprint(per_task=min(rows * source.row_bytes, job.memory // 8))
            return map_rows(source, self, job, (self.width,), dtype, footprint=footprint)
        height = band_height(source, job, self.width * dtype.itemsize)
        width = block_width(source, height, job)
        shares = _Shares(self, for_blocks(source, height, width, job), source.columns, job, dtype)
        graph = ColumnGraph(shares, job)
        bands, blocks = cut(source.shape[0], height), cut(source.shape[1], width)
        tokens = [graph.call("finished", graph.total("share", blocks, rows)) for rows in bands]
        return graph.array(tokens, [bands, [slice(0, self.width)]], dtype, source.lazy)


@dataclass(frozen=True, eq=False)
class _Shares:
    reduction: Reduction
    source: Source
    names: Any
    job: Job
    dtype: np.dtype

    def share(self, columns: slice, rows: slice) -> np.ndarray:
        block = self.source.read(rows, columns)
        out = block_buffer((block.shape[0], self.reduction.width), self.dtype)
        out[:] = 0
        self.reduction.add(block, columns.start, out)
        if self.job.nan_policy != "omit" and not np.isfinite(out).all():
            raise located_error(block, rows, columns, self.names)
        return out

    def finished(self, total: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(total).all(axis=1, keepdims=True), total, np.nan)


def _csc(block: Any, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    columns = block.tocsc()
    return columns.data.astype(dtype), columns.indices, columns.indptr


@dataclass(frozen=True, eq=False)
class GaussianMatrix(Reduction):
    """Independent normal entries of variance ``1 / width``."""

    seed: int

    def add(self, block: Any, first: int, out: np.ndarray) -> None:
        levels = (projection.normal_levels() / math.sqrt(self.width)).astype(out.dtype)
        if not isinstance(block, np.ndarray):
            projection.add_sparse_gaussian(_csc(block, out.dtype), first, self.seed, levels, out)
            return
        product = block_buffer(out.shape, out.dtype)
        for part in cut(block.shape[1], max(1, _TILE_VALUES // self.width)):
            tile = block_buffer((part.stop - part.start, self.width), out.dtype)
            projection.fill_gaussian(self.seed, first + part.start, levels, tile)
            out += np.matmul(block[:, part].astype(out.dtype, copy=False), tile, out=product)


@dataclass(frozen=True, eq=False)
class SignMatrix(Reduction):
    """``count`` entries of ``+-1 / sqrt(count)`` for each input column."""

    seed: int
    count: int

    def suits_rows(self, source: Source) -> bool:
        return source.in_memory or super().suits_rows(source)

    def add(self, block: Any, first: int, out: np.ndarray) -> None:
        csc = None if isinstance(block, np.ndarray) else _csc(block, out.dtype)
        is_ready = csc is None and block.flags.c_contiguous and block.dtype == out.dtype
        for part in cut(block.shape[1], max(1, min(_SIGNED_COLUMNS, _TILE_VALUES // self.count))):
            shape = (part.stop - part.start, self.count)
            targets, signs = block_buffer(shape, np.uint32), block_buffer(shape, out.dtype)
            projection.fill_signs(self.seed, first + part.start, self.width, targets, signs)
            signs /= math.sqrt(self.count)
            if csc is not None:
                projection.add_sparse_signed(csc, part.start, targets, signs, out)
            elif is_ready:
                projection.add_signed(kernel_ready(block), part.start, targets, signs, out)
            else:
                values = kernel_ready(block[:, part].astype(out.dtype, order="C"))
                projection.add_signed(values, 0, targets, signs, out)


@dataclass(frozen=True, eq=False)
class ColumnSample(Reduction):
    """Some columns, in rising order, times a factor."""

    columns: np.ndarray
    factor: float

    def suits_rows(self, source: Source) -> bool:
        is_by_rows = source.in_memory or source.chunks[1] >= source.shape[1]
        return is_by_rows or super().suits_rows(source)

    def add(self, block: Any, first: int, out: np.ndarray) -> None:
        here = slice(*np.searchsorted(self.columns, [first, first + block.shape[1]]))
        picked = block[:, self.columns[here] - first]
        is_dense = isinstance(block, np.ndarray)
        out[:, here] = picked if is_dense else picked.toarray()
        out[:, here] *= self.factor
        try:
            check_block(block if is_dense else block.data[:, None])
        except NonFiniteError:  # As everywhere, a row counts as incomplete as a whole.
            out[non_finite_cells(block)[0]] = np.nan
