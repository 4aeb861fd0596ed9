"""The ``gram`` route's checked reference to its training rows, which are its basis."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hdmv.dtypes import FLOAT32
from hdmv.engine.column_source import block_width, cut, fits_in_memory, for_blocks
from hdmv.engine.columns import ColumnGraph, Merge, is_small
from hdmv.engine.plan import BLOCK_BYTES, Job
from hdmv.engine.run import near_data
from hdmv.engine.training import CHANGED, GONE, TrainingDataError, packed, unpacked
from hdmv.io.model_file import StreamedArray
from hdmv.io.source import ArraySource, Source
from hdmv.kernels import wide
from hdmv.storable import Storable

#: Training data up to this size are copied, so that the model needs nothing else.
COPIED_BYTES = 3 * BLOCK_BYTES
# A component below this share of its column's length is the rounding of the rotation.
_ROTATION_ROUNDING = 64 * np.finfo(np.float64).eps


@dataclass(frozen=True, eq=False)
class View(Storable):
    """A matrix with the data's columns: ``rotation.T @ (centred training rows * weights)``."""

    weights: np.ndarray
    rotation: np.ndarray | None = None

    def rotated(self, tile: wide.Tile) -> wide.Tile:
        """Rotate a tile of weighted rows."""
        if self.rotation is None:
            return tile
        tile = wide.dense(tile)
        turned = self.rotation.T @ tile
        # Else the rounding of a column in large units would hide all those in small units.
        turned[np.abs(turned) < _ROTATION_ROUNDING * np.linalg.norm(tile, axis=0)] = 0
        return turned


class TrainingRows(Storable):
    """The rows that a model was fitted on. Every read is checked against each column's digest.

    Attributes
    ----------
    source : Source
    kept : ndarray of int or None
        The complete rows, if some were left out.
    marks : ndarray of shape (n,)
        The weights of the rows in a digest.
    mean, digest : ndarray of shape (d,)
    stamp : str or None
        The stored data's fingerprint at the time of the fit.
    """

    mean: np.ndarray
    digest: np.ndarray

    def __init__(self, source: Source, job: Job) -> None:
        self.stamp = source.fingerprint()
        self.source = (
            near_data(source, _private_copy, source) if _is_copied(source, job) else source
        )
        self.names = None if source.columns is None else list(source.columns)
        self.keep(None)
        self.reader = self.source
        self.reader = self.for_blocks(source.shape[0], job)[0].reader

    @property
    def n_stored(self) -> int:
        """The number of rows in the source, omitted ones included."""
        return self.source.shape[0]

    def keep(self, kept: np.ndarray | None) -> None:
        """Say which rows count."""
        self.kept = kept
        self.n = self.n_stored if kept is None else len(kept)
        self.marks = np.random.PCG64(0).random_raw(self.n) | np.uint64(1)

    def for_blocks(self, height: int, job: Job) -> tuple[Self, list[slice]]:
        """Give these rows ready to be read beside blocks of this height, and their columns."""
        n_rows, n_columns = self.source.shape
        width = block_width(self.reader, max(height, n_rows), job)
        ready = copy.copy(self)
        ready.reader = for_blocks(self.reader, n_rows, width, job)
        return ready, cut(n_columns, width)

    def total(
        self, work: Any, method: str, job: Job, label: str, merge: Merge = operator.add
    ) -> Any:
        """Merge ``work.method(blocks)`` over shares of all the blocks of columns."""
        blocks = self.for_blocks(0, job)[1]
        blocks = [block for block in blocks if block.start < getattr(work, "stop", np.inf)]
        is_eager = is_small(self.source)
        # A task adds up its blocks in one N x N matrix, so large matrices get fewer tasks.
        n_tasks = max(2 * job.threads, 32 if 8 * self.n**2 <= BLOCK_BYTES else 8)
        size = len(blocks) if is_eager else -(-len(blocks) // n_tasks)
        shares = [blocks[share] for share in cut(len(blocks), size)]
        graph = ColumnGraph(work, job, eager=is_eager, local=self.source.in_memory)
        return graph.compute(graph.total(method, shares, merge=merge), label)

    def block(self, columns: slice, source: Source | None = None) -> Any:
        """Read the kept rows of some columns, unchecked. Another ``source`` may stand in."""
        try:
            return self.kept_in((source or self.reader).read(slice(0, self.n_stored), columns))
        except FileNotFoundError as error:
            raise self.changed(GONE) from error

    def kept_in(self, block: Any) -> Any:
        """Give the kept rows of a block, as a dense or CSC array."""
        block = block.tocsc() if hasattr(block, "tocsc") else block
        return block if self.kept is None else block[self.kept]

    def tile_width(self, height: int = 0) -> int:
        """Choose how many columns a tile has, beside rows of this height."""
        return wide.tile_width(max(height, self.n), self.reader.sparse)

    def tiles(
        self, columns: slice, view: View, dtype: np.dtype, height: int = 0, block: Any = None
    ) -> Iterator[tuple[slice, wide.Tile]]:
        """Yield a view's tiles, and their places among ``columns``, whose block may be given."""
        mean, weights, expected = self.mean[columns], view.weights[columns], self.digest[columns]
        block = self.block(columns) if block is None else block
        for part, values in wide.column_tiles(block, self.tile_width(height)):
            tile, digest = values.centred(mean[part], weights[part], dtype, self.marks)
            if not np.array_equal(digest, expected[part]):
                raise self.changed()
            yield part, view.rotated(tile)

    def check(self, columns: slice, block: Any) -> None:
        """Raise `TrainingDataError` unless a block holds these columns of the training rows."""
        view = View(np.broadcast_to(0.0, self.mean.shape))
        for _ in self.tiles(columns, view, FLOAT32, block=block):
            pass

    def verified(self, job: Job) -> Source:
        """Give the source for a new fit, once all of it is known to be unchanged."""
        fresh = copy.copy(self)
        fresh.reader = self.source
        fresh = fresh.for_blocks(0, job)[0]
        fresh.total(fresh, "_check_all", job, "Checking", max)
        return self.source

    def _check_all(self, blocks: list[slice]) -> bool:
        for columns in blocks:
            self.check(columns, self.block(columns))
        return True

    def changed(self, cause: str = CHANGED) -> Exception:
        """Make the error for training data that no longer serve."""
        remedy = "A model on the gram route stands alone once it is saved and loaded."
        return TrainingDataError.at(self.source.location, cause, remedy)

    def _state(self) -> dict[str, Any]:
        source, job = self.source, Job.of()
        values: Any
        if source.sparse and (source.in_memory or fits_in_memory(source, job)):
            values = packed(source)
        else:
            ready, blocks = self.for_blocks(0, job)
            chunks = (source.shape[0], blocks[0].stop)
            values = StreamedArray(source, chunks, _Saving(ready, blocks, job))
        fields = ("names", "kept", "n", "marks", "mean", "digest")
        return {name: getattr(self, name) for name in fields} | {"values": values}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        source = unpacked(state.pop("values"), len(state["mean"]))
        stamp = source.fingerprint()
        if not source.in_memory and _is_copied(source, Job.of()):
            source = _private_copy(source)
        return super()._from_state(state | {"source": source, "reader": source, "stamp": stamp})


@dataclass(frozen=True, eq=False)
class _Saving:
    """Copies the training rows into a model file, checking them on the way."""

    training: TrainingRows
    blocks: list[slice]
    job: Job
    write: Any = None

    def __call__(self, write: Any) -> None:
        graph = ColumnGraph(replace(self, write=write), self.job, local=True)
        graph.compute(graph.total("copy", self.blocks, merge=min), "Saving")

    def copy(self, columns: slice) -> bool:
        training = self.training
        block = training.reader.read(slice(0, training.n_stored), columns)
        training.check(columns, training.kept_in(block))
        self.write((0, columns.start // self.blocks[0].stop), block)
        return True


def _is_copied(source: Source, job: Job) -> bool:
    n_bytes = source.shape[0] * source.row_bytes
    if source.sparse and not source.in_memory:
        return False
    return n_bytes <= COPIED_BYTES and fits_in_memory(source, job)


def _private_copy(source: Source) -> Source:
    values = source.read(slice(0, source.shape[0]))
    return ArraySource(values.copy() if source.sparse else np.array(values, order="C"))
