"""Apply gains to rows on the ``gram`` route.

A band of rows takes one sweep over the columns to get its scores, from its products with the
training rows, and one more to lay the stretched scores out as a sum of training rows. The
training rows themselves skip the first sweep, because the fit has their scores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT32, FLOAT64, output_dtype
from hdmv.engine.blocks import map_rows
from hdmv.engine.column_source import cut, for_blocks
from hdmv.engine.columns import BAND_ROWS, ColumnGraph, band_height, is_small, located_error
from hdmv.engine.gram_training import COPIED_BYTES, TrainingRows, View
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.training import TrainingDataError
from hdmv.io.source import ArraySource, Source
from hdmv.kernels import wide

# A block holds too few rows of this size to repay centring the basis for each.
_LONG_ROW_BYTES = 2**16
# A row with this share of its squared length outside the span loses little to a subtraction.
_WELL_OUTSIDE = 0.05


@dataclass(frozen=True, eq=False)
class Scoring:
    """The scores of rows are ``((rows - centre) * weights) @ view.T @ mixing``."""

    centre: np.ndarray
    weights: np.ndarray
    view: View
    mixing: np.ndarray
    #: The training rows' scores.
    known: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Expansion:
    """Stretched scores come out as ``scores @ mixing.T @ view + offset``.

    What lies outside the span is added as the centred rows times ``through``, less the scores
    times ``in_span``.
    """

    view: View
    mixing: np.ndarray
    through: np.ndarray | None = None
    in_span: np.ndarray | float = 0.0
    offset: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class GramMap:
    """Score rows, stretch the scores and expand them.

    Without a scoring the rows are scores, and without an expansion the result is. With
    ``squared``, it is the squared length of the stretched scores and of the part outside the span.
    """

    training: TrainingRows
    scoring: Scoring | None
    stretch: np.ndarray
    expansion: Expansion | None
    #: Whether the fit has shown float32 products to be accurate enough for float32 output.
    is_mild: bool
    squared: bool = False
    #: Whether the squared length outside the span is the whole less that of the scores.
    subtracts: bool = False

    def __call__(self, source: Source, job: Job) -> Any:
        held = self.training.source
        dtype = FLOAT64 if self.squared else output_dtype(source.dtype)
        held_bytes = held.shape[0] * held.shape[1] * held.dtype.itemsize
        suits_columns = source.shape[0] <= BAND_ROWS or source.row_bytes > _LONG_ROW_BYTES
        is_like_training = self._may_be_training(source)
        is_held = held.in_memory and held_bytes <= COPIED_BYTES
        if is_held and not ((source.in_memory and suits_columns) or is_like_training):
            # Rows of any number stream past a basis that every task can hold.
            dense_width = 0 if source.sparse else source.shape[1]
            footprint = Footprint(per_row=8 * (dense_width + 3 * held.shape[0]))
            function = _WholeRows(self, replace(job, threads=1), dtype)
            return map_rows(source, function, job, self.row_shape, dtype, footprint=footprint)
        return self.by_columns(source, job, dtype, source.lazy)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row's result."""
        if self.squared:
            return ()
        return (len(self.stretch if self.expansion is None else self.training.mean),)

    def _may_be_training(self, source: Source) -> bool:
        is_known = self.scoring is not None and self.scoring.known is not None
        return is_known and source.shape == self.training.source.shape

    def by_columns(
        self, source: Source, job: Job, dtype: np.dtype, lazy: bool, in_task: bool = False
    ) -> Any:
        """Apply the map to bands of rows, in blocks of columns."""
        n_training = self.training.n_stored
        height = band_height(source, job, 8 * n_training)
        training, blocks = self.training.for_blocks(height, job)
        may_match = not in_task and self._may_be_training(source)
        is_stamped = may_match and training.stamp and source.fingerprint() == training.stamp
        width = blocks[0].stop if self.scoring else source.shape[1]
        tallest = n_training if may_match else height
        reader = training.reader if is_stamped else for_blocks(source, tallest, width, job)
        is_fast = self.is_mild and dtype == FLOAT32
        result = None
        if self.expansion and not (lazy or self.squared):
            result = np.empty((source.shape[0], *self.row_shape), dtype)
        policy = job.nan_policy
        sweeps = _Sweeps(self, training, reader, source.columns, policy, dtype, is_fast, result)
        eager = in_task or (not lazy and is_small(source) and is_small(training.source))
        graph = ColumnGraph(sweeps, job, eager=eager, local=not lazy)

        matches = bool(is_stamped)
        if may_match and not is_stamped:
            matches = graph.total("matches", blocks, merge=min)
        bands, tokens = cut(source.shape[0], height), []
        for rows in bands:
            products = None
            if self.scoring is not None and matches is not True:
                products = graph.total("products", blocks, rows, matches)
            scores = graph.call("scores", rows, products, matches)
            if self.expansion is None:
                tokens.append(graph.call("finished", scores))
                continue
            mixed = graph.call("mixed", scores, matches)
            if self.squared:
                rest = graph.call("subtracted", scores, products, matches)
                outside = graph.total("outside_squares", blocks, rows, mixed, rest, matches)
                tokens.append(graph.call("finished", scores, outside, rest))
            else:
                tokens += [graph.call("expanded", part, rows, mixed, matches) for part in blocks]
        if result is not None:
            graph.finish(tokens)
            return result
        parts = blocks if self.expansion else [slice(0, len(self.stretch))]
        return graph.array(tokens, [bands] if self.squared else [bands, parts], dtype, lazy)


@dataclass(frozen=True, eq=False)
class _WholeRows:
    """The map as a block function."""

    map: GramMap
    job: Job
    dtype: np.dtype
    accepts_sparse = True

    def __call__(self, block: Any, out: np.ndarray) -> None:
        out[:] = self.map.by_columns(ArraySource(block), self.job, self.dtype, False, True)


@dataclass(frozen=True, eq=False)
class _Sweeps:
    """The tasks of a map. ``matches`` says that the source holds the training rows."""

    map: GramMap
    training: TrainingRows
    source: Source
    names: Any
    nan_policy: str
    dtype: np.dtype
    is_fast: bool
    #: The whole result, where it is in memory and tasks write straight into it.
    result: np.ndarray | None

    def matches(self, columns: slice) -> bool:
        try:
            self.training.check(columns, self.training.block(columns, self.source))
        except TrainingDataError:
            return False
        return True

    def products(self, columns: slice, rows: slice, matches: bool) -> Any:
        """Give each row's products with the basis, and last its squared length if that is used."""
        scoring, expansion = self.map.scoring, self.map.expansion
        if matches or scoring is None:
            return 0.0
        block = self.source.read(rows, columns)
        total, squares = np.zeros((block.shape[0], len(scoring.mixing))), np.zeros(block.shape[0])
        tiles = self._centred(block, columns, scoring.weights)
        passed = None
        if self.map.subtracts and expansion and expansion.through is not None:
            passed = self._centred(block, columns, expansion.through)
        for _, basis in self._basis(columns, rows, scoring.view, matches):
            wide.add_products(next(tiles), basis, total)
            if passed is not None:
                squares += wide.row_squares(next(passed), basis)
        self._check(total, block, rows, columns)
        return np.column_stack([total, squares])

    def scores(self, rows: slice, products: Any, matches: bool) -> np.ndarray:
        scoring = self.map.scoring
        if scoring is None:
            block = self.source.read(rows, slice(0, self.source.shape[1]))
            scores = np.array(block.toarray() if self.source.sparse else block, FLOAT64)
            self._check(scores, block, rows, slice(0, 0))
        elif matches and scoring.known is not None:
            return scoring.known[rows]
        else:
            scores = products[:, :-1] @ scoring.mixing
        scores[~np.isfinite(scores).all(axis=1)] = np.nan
        return scores

    def subtracted(self, scores: np.ndarray, products: Any, matches: bool) -> np.ndarray:
        """Give the squared length outside the span, or -1 for rows that need another sweep."""
        if matches or not self.map.subtracts:
            return np.full(len(scores), -1.0)
        expansion: Any = self.map.expansion
        rest = products[:, -1] - scores**2 @ expansion.in_span**2
        return np.where(rest < _WELL_OUTSIDE * products[:, -1], -1, rest)

    def finished(self, scores: np.ndarray, outside: Any = 0.0, rest: Any = -1.0) -> np.ndarray:
        stretched = scores * self.map.stretch
        if self.map.squared:
            return np.einsum("ij,ij->i", stretched, stretched) + np.where(rest < 0, outside, rest)
        return stretched.astype(self.dtype)

    def mixed(self, scores: np.ndarray, matches: bool) -> np.ndarray:
        """Give the share of each of the view's rows in each result."""
        expansion: Any = self.map.expansion
        stretch = 0.0 if self.map.squared else self.map.stretch
        if self._leaves_span(matches):
            stretch = stretch - expansion.in_span
        return (expansion.mixing @ (scores * stretch).T).astype(self._precision, copy=False).T

    def expanded(self, columns: slice, rows: slice, mixed: np.ndarray, matches: bool) -> np.ndarray:
        expansion: Any = self.map.expansion
        if self.result is None:
            out = block_buffer((len(mixed), columns.stop - columns.start), self.dtype)
        else:
            out = self.result[rows, columns]
        passed = None
        if self._leaves_span(matches):
            passed = self._centred(self.source.read(rows, columns), columns, expansion.through)
        for part, tile in self._basis(columns, rows, expansion.view, matches):
            if passed is None and expansion.offset is None:
                wide.mix(mixed, tile, out[:, part])
                continue
            total = wide.mix(mixed, tile, block_buffer(out[:, part].shape, mixed.dtype))
            if passed is not None:
                total += wide.dense(next(passed))
            offset = 0.0 if expansion.offset is None else expansion.offset[columns][part]
            np.add(total, offset, out=out[:, part])
        return out

    def outside_squares(
        self, columns: slice, rows: slice, mixed: Any, rest: Any, matches: bool
    ) -> Any:
        if not (self._leaves_span(matches) and (rest < 0).any()):
            return 0.0
        outside = self.expanded(columns, rows, mixed, matches)
        return np.einsum("ij,ij->i", outside, outside)

    @property
    def _precision(self) -> np.dtype:
        return FLOAT32 if self.is_fast else FLOAT64

    def _leaves_span(self, matches: bool) -> bool:
        expansion: Any = self.map.expansion
        is_spanned = matches and len(self.map.stretch) == self.training.n - 1
        return expansion.through is not None and not is_spanned

    def _basis(self, columns: slice, rows: slice, view: View, matches: bool) -> Iterator[Any]:
        block = self.training.block(columns, self.source) if matches else None
        return self.training.tiles(columns, view, self._precision, rows.stop - rows.start, block)

    def _centred(self, block: Any, columns: slice, weights: np.ndarray) -> Iterator[wide.Tile]:
        scoring: Any = self.map.scoring
        block = block.tocsc() if self.source.sparse else block
        centre, weights = scoring.centre[columns], weights[columns]
        for part, values in wide.column_tiles(block, self.training.tile_width(block.shape[0])):
            yield values.centred(centre[part], weights[part], self._precision, wide.NO_MARKS)[0]

    def _check(self, sums: np.ndarray, block: Any, rows: slice, columns: slice) -> None:
        if self.nan_policy != "omit" and not np.isfinite(sums).all():
            raise located_error(block, rows, columns, self.names)
