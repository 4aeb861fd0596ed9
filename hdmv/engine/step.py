"""What one task does: read its rows, deal with missing values, and call a block function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.io.source import Source, unmasked
from hdmv.kernels.tiles import TILE_BYTES, NonFiniteError, check_block

_DENSE_TILE_BYTES = 8 * TILE_BYTES


@dataclass(frozen=True, eq=False)
class Step:
    """A block function and its inputs. It is one key of the graph, so it travels once.

    A block function may set two attributes. ``checks_values`` says that it raises
    `NonFiniteError` itself, which spares a scan. ``accepts_sparse`` says that it takes CSR
    blocks; other functions get those a dense tile at a time.
    """

    function: Callable[..., Any]
    #: The data, then any arrays that go along with its rows. None marks one that Dask supplies.
    sources: Sequence[Source | None]
    #: "raise", "omit", or None to pass all values on unchecked.
    nan_policy: str | None
    column_names: Sequence[str] | None

    def _pieces(self, start: int, stop: int, supplied: Sequence[Any]) -> Any:
        """Yield each piece's first row, counted from ``start``, with its block and companions."""
        given = iter(supplied)
        parts = [
            unmasked(next(given)) if source is None else source.read(slice(start, stop))
            for source in self.sources
        ]
        if not hasattr(parts[0], "tocsr"):
            yield 0, np.asarray(parts[0]), parts[1:]
        elif getattr(self.function, "accepts_sparse", False):
            yield 0, parts[0].tocsr(), parts[1:]
        else:
            block = parts[0].tocsr()
            size = max(1, _DENSE_TILE_BYTES // (block.shape[1] * block.dtype.itemsize))
            for first in range(0, max(1, stop - start), size):
                rows = slice(first, first + size)
                yield first, block[rows].toarray(), [part[rows] for part in parts[1:]]

    def _call(self, block: Any, *arguments: Any) -> Any:
        if self.nan_policy and not getattr(self.function, "checks_values", False):
            check_block(block if isinstance(block, np.ndarray) else block.data[:, None])
        return self.function(block, *arguments)

    def _complete_rows(self, block: Any, first_row: int) -> np.ndarray:
        """Mark the rows of a block that a kernel rejected, or raise the error that says why."""
        rows, columns = non_finite_cells(block)
        if not len(rows):
            raise ValueError("The values are too large to sum in float64. Scale the data down.")
        if self.nan_policy != "omit":
            value, column = block[rows[0], columns[0]], columns[0]
            raise non_finite_error(value, first_row + rows[0], column, self.column_names)
        complete = np.ones(block.shape[0], bool)
        complete[rows] = False
        return complete


def non_finite_cells(block: Any) -> tuple[np.ndarray, ...]:
    """Give the rows and columns of a dense or CSR block's NaN and infinite values."""
    if isinstance(block, np.ndarray):
        return np.nonzero(~np.isfinite(block))
    entries = block.tocoo()
    bad = ~np.isfinite(entries.data)
    return entries.row[bad], entries.col[bad]


def non_finite_error(value: float, row: int, column: int, names: Sequence[str] | None) -> Exception:
    """Make the error for a value that is not a number, counting rows and columns from 0."""
    kind = "NaN (a missing value)" if np.isnan(value) else "infinity"
    name = "" if names is None else f" ({names[column]!r})"
    return ValueError(
        f"The data hold {kind} at row {row}, column {column}{name}. Repair it, or leave such rows "
        "out with --nan-policy omit (nan_policy='omit')."
    )


@dataclass(frozen=True, eq=False)
class ReduceStep(Step):
    """Summarises rows with ``function(block, *along)``."""

    merge: Callable[[Any, Any], Any]

    def __call__(self, start: int, stop: int, *supplied: Any) -> Any:
        pieces = self._pieces(start, stop, supplied)
        return reduce(self.merge, (self._summary(start + at, *rest) for at, *rest in pieces))

    def _summary(self, first_row: int, block: Any, along: list[Any]) -> Any:
        try:
            return self._call(block, *along)
        except NonFiniteError:
            pass
        complete = self._complete_rows(block, first_row)
        return self._summary(first_row, block[complete], [part[complete] for part in along])


@dataclass(frozen=True, eq=False)
class MapStep(Step):
    """Fills a result with ``function(block, out, *along)``."""

    row_shape: tuple[int, ...]
    dtype: np.dtype
    #: What an omitted row gets.
    missing: Any
    #: The whole result, where it is in memory and tasks write straight into it.
    result: np.ndarray | None = None

    def __call__(self, start: int, stop: int, *supplied: Any) -> np.ndarray:
        if self.result is None:
            out = block_buffer((stop - start, *self.row_shape), self.dtype)
        else:
            out = self.result[start:stop]
        for at, block, along in self._pieces(start, stop, supplied):
            self._fill(start + at, block, out[at : at + block.shape[0]], along)
        return out

    def _fill(self, first_row: int, block: Any, out: np.ndarray, along: list[Any]) -> None:
        try:
            if len(out):
                self._call(block, out, *along)
            return
        except NonFiniteError:
            pass
        complete = self._complete_rows(block, first_row)
        kept = np.empty((complete.sum(), *self.row_shape), self.dtype)
        self._fill(first_row, block[complete], kept, [part[complete] for part in along])
        out[complete], out[~complete] = kept, self.missing
