"""The table of outlier scores and flags, its worst rows, and the variables behind them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hdmv.dtypes import output_dtype
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.survey import RowSubset
from hdmv.io.readers import open_source
from hdmv.io.source import ALL, ArraySource, RowNumbers, Source

_MOST_DRIVERS, _LEAST_SHARE_OF_THE_FIRST = 3, 0.1


@dataclass(frozen=True, eq=False)
class Ranking:
    """Counts of some scored rows, and the numbers and scores of the worst, worst first."""

    n_rows: int
    n_flagged: int
    rows: np.ndarray
    scores: np.ndarray


def score_table(distances: Any, threshold: float, source_dtype: np.dtype) -> Any:
    """Give lazy distances as a table of scores and flags."""
    dtype = output_dtype(source_dtype)
    chunks = distances.chunks[0], (2,)
    meta = np.empty((0, 0), dtype)
    return distances.map_blocks(_table, threshold, dtype, new_axis=1, chunks=chunks, meta=meta)


def _table(distances: np.ndarray, threshold: float, dtype: np.dtype) -> np.ndarray:
    table = np.empty((len(distances), 2), dtype)
    table[:, 0], table[:, 1] = np.minimum(distances, np.finfo(dtype).max), distances > threshold
    table[np.isnan(distances), 1] = np.nan
    return table


def rank_rows(written: Any, source: Source, top: int, job: Job) -> Ranking:
    """Read back the table that was written for a source, and find its ``top`` worst rows."""
    axis = getattr(source.labels, "axis", -1) % written.ndim  # Where the source had its features.
    table = open_source(written, feature_axis=None if axis == written.ndim - 1 else axis)
    return reduce_rows(
        table,
        partial(_rank_block, top),
        replace(job, nan_policy="omit"),
        merge=partial(_merge, top),
        along=[RowNumbers(table.shape[0])],
        footprint=Footprint(per_row=24),
        label="Ranking",
    )


def _rank_block(top: int, table: np.ndarray, rows: np.ndarray) -> Ranking:
    return Ranking(len(table), int(np.count_nonzero(table[:, 1])), *_worst(top, rows, table[:, 0]))


def _merge(top: int, first: Ranking, second: Ranking) -> Ranking:
    worst = _worst(top, np.append(first.rows, second.rows), np.append(first.scores, second.scores))
    return Ranking(first.n_rows + second.n_rows, first.n_flagged + second.n_flagged, *worst)


def _worst(top: int, rows: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if 0 < top < len(scores):
        near = scores >= np.partition(scores, -top)[-top]
        rows, scores = rows[near], scores[near]
    order = np.lexsort((rows, -scores))[:top] if top else rows[:0]
    return rows[order], scores[order]


def drivers(detector: Any, source: Source, ranking: Ranking) -> list[dict[str, Any]]:
    """Give each worst row's number, place in a cube, score and leading variables."""
    if not len(ranking.rows):
        return []
    source, rising = detector._open(source), np.sort(ranking.rows)
    values = RowSubset(source, rising).read(ALL)
    values = np.asarray(values.toarray() if source.sparse else values, np.float64)
    shares, names = detector._shares(ArraySource(values)), source.columns or range(source.shape[1])
    entries = []
    for row, score in zip(ranking.rows, ranking.scores, strict=True):
        at = np.searchsorted(rising, row)
        leading = np.argsort(-shares[at], kind="stable")[:_MOST_DRIVERS]
        causes = [
            {"column": names[j], "value": float(values[at, j]), "share": float(shares[at, j])}
            for j in leading
            if shares[at, j] > _LEAST_SHARE_OF_THE_FIRST * shares[at, leading[0]]
        ]
        entries.append({"row": int(row), "score": float(score), "drivers": causes})
        if len(grid := getattr(source.labels, "grid", ())) > 1:
            entries[-1]["position"] = list(map(int, np.unravel_index(row, grid)))
    return entries
