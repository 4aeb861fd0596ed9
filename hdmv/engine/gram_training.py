"""The ``gram`` route's checked reference to its training rows, which are its basis."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hdmv.engine.column_source import block_width, cut, fits_in_memory, for_blocks
from hdmv.engine.columns import ColumnGraph, is_small
from hdmv.engine.plan import BLOCK_BYTES, Job
from hdmv.engine.run import near_data
from hdmv.io.model_file import StreamedArray
from hdmv.io.readers import open_source
from hdmv.io.source import ArraySource, Source
from hdmv.kernels.wide import centred_columns, column_tiles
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

    def rotated(self, tile: np.ndarray) -> np.ndarray:
        """Rotate a tile of weighted rows."""
        if self.rotation is None:
            return tile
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

    def keep(self, kept: np.ndarray | None) -> None:
        """Say which rows count."""
        self.kept = kept
        self.n = self.source.shape[0] if kept is None else len(kept)
        self.marks = np.random.default_rng(0).uniform(1, 2, self.n)

    def for_blocks(self, height: int, job: Job) -> tuple[Self, list[slice]]:
        """Give these rows ready to be read beside blocks of this height, and the blocks' columns."""
        n_rows, n_columns = self.source.shape
        width = block_width(self.reader, max(height, n_rows), job)
        ready = copy.copy(self)
        ready.reader = for_blocks(self.reader, n_rows, width, job)
        return ready, cut(n_columns, width)

    def total(self, work: Any, method: str, job: Job, label: str, **options: Any) -> Any:
        """Merge ``work.method(columns)`` over all blocks of columns, or the first ``stop``."""
        stop = options.pop("stop", self.source.shape[1])
        blocks = [block for block in self.for_blocks(0, job)[1] if block.start < stop]
        graph = ColumnGraph(work, job, eager=is_small(self.source), local=self.source.in_memory)
        return graph.compute(graph.total(method, blocks, **options), label)

    def block(self, columns: slice, source: Source | None = None) -> Any:
        """Read the kept rows of some columns, unchecked."""
        try:
            block = (source or self.reader).read(slice(0, self.source.shape[0]), columns)
        except FileNotFoundError as error:
            raise self._changed("are gone") from error
        return block if self.kept is None else block[self.kept]

    def tiles(
        self, columns: slice, view: View, dtype: np.dtype, height: int = 0, source: Any = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield a view's tiles, and their places among ``columns``. ``source`` may stand in."""
        mean, weights, expected = self.mean[columns], view.weights[columns], self.digest[columns]
        block = self.block(columns, source)
        for part, values, start in column_tiles(block, max(height, self.n)):
            tile, digest = centred_columns(
                values, start, mean[part], weights[part], self.marks, dtype
            )
            if not np.array_equal(digest, expected[part]):
                raise self._changed("have changed since the fit")
            yield part, view.rotated(tile)

    def are_in(self, columns: slice, source: Source) -> bool:
        """Say whether another source of the same shape has the same values in these columns."""
        view = View(np.broadcast_to(0.0, self.mean.shape))
        try:
            for _ in self.tiles(columns, view, np.dtype(np.float32), source=source):
                pass
        except TrainingDataError:
            return False
        return True

    def verified(self, job: Job) -> Source:
        """Give the source for a new fit, once all of it is known to be unchanged."""
        fresh = copy.copy(self)
        fresh.reader = self.source
        fresh = fresh.for_blocks(0, job)[0]
        if not fresh.total(fresh, "_are_intact", job, "Checking", merge=min):
            raise self._changed("have changed since the fit")
        return self.source

    def _are_intact(self, columns: slice) -> bool:
        return self.are_in(columns, self.reader)

    def _changed(self, how: str) -> Exception:
        from hdmv.io.stores import redacted

        where = f" at {redacted(self.source.location)}" if self.source.location else ""
        return TrainingDataError(
            f"The training data{where} {how}, and a model on the gram route reads them to work. "
            "Fit it again. To change or remove the data afterwards, save the model and load it."
        )

    def _state(self) -> dict[str, Any]:
        source, job = self.source, Job.of()
        values: Any
        if source.sparse and (source.in_memory or fits_in_memory(source, job)):
            rows = source.read(slice(0, source.shape[0])).tocsr()
            values = (rows.data, rows.indices, rows.indptr)
        else:
            ready, blocks = self.for_blocks(0, job)
            chunks = (source.shape[0], blocks[0].stop)
            values = StreamedArray(source, chunks, _Saving(ready, blocks, job))
        fields = ("names", "kept", "n", "marks", "mean", "digest")
        return {name: getattr(self, name) for name in fields} | {"values": values}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        values = state.pop("values")
        if isinstance(values, tuple):
            from scipy.sparse import csr_array

            values = csr_array(values, shape=(len(values[2]) - 1, len(state["mean"])))
            values.check_format()
        source = open_source(values)
        stamp = source.fingerprint()
        if not source.in_memory and _is_copied(source, Job.of()):
            source = _private_copy(source)
        return super()._from_state(state | {"source": source, "reader": source, "stamp": stamp})


class TrainingDataError(ValueError):
    """The data that a model refers to have changed or gone."""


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
        block = training.reader.read(slice(0, training.source.shape[0]), columns)
        if not training.are_in(columns, _Held(block)):
            raise training._changed("have changed since the fit")
        self.write((0, columns.start // self.blocks[0].stop), block)
        return True


class _Held(Source):
    """One block that has been read already."""

    def __init__(self, block: Any) -> None:
        self.block = block

    def read(self, rows: slice, columns: slice = slice(None)) -> Any:
        return self.block


def _is_copied(source: Source, job: Job) -> bool:
    n_bytes = source.shape[0] * source.row_bytes
    if source.sparse and not source.in_memory:
        return False
    return n_bytes <= COPIED_BYTES and fits_in_memory(source, job)


def _private_copy(source: Source) -> Source:
    values = source.read(slice(0, source.shape[0]))
    return ArraySource(values.copy() if source.sparse else np.array(values, order="C"))
