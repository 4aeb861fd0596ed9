"""One pass that takes stock of data, whatever is wrong with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.io.source import Source
from hdmv.kernels.extent import Extent, block_extent
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import NonFiniteError


@dataclass(frozen=True, eq=False)
class Stock:
    """Each column's count of NaN and of infinities, and a summary of the complete rows."""

    missing: np.ndarray
    infinite: np.ndarray
    complete: Moments | Extent

    def __add__(self, other: Stock) -> Stock:
        complete = self.complete + other.complete  # type: ignore[operator]
        return Stock(self.missing + other.missing, self.infinite + other.infinite, complete)


def take_stock(source: Source, job: Job, with_moments: bool) -> Stock:
    """Count the values that are not finite, and give the other rows' moments, or their extent."""
    width = source.shape[1]
    matrix = 8 * width**2 * with_moments
    needs = Footprint(per_row=width * (not source.sparse), per_task=3 * matrix, shared=matrix)
    function = _Count(with_moments, job.nan_policy == "omit", accepts_sparse=not with_moments)
    job = replace(job, nan_policy="raise")
    return reduce_rows(source, function, job, footprint=needs, label="Inspecting")


@dataclass(frozen=True, eq=False)
class _Count:
    with_moments: bool
    omit: bool
    accepts_sparse: bool
    checks_values = True

    def __call__(self, block: Any) -> Stock:
        summarise = block_moments if self.with_moments else block_extent
        missing, infinite = np.zeros((2, block.shape[1]), np.int64)
        try:
            return Stock(missing, infinite, summarise(block))
        except NonFiniteError:
            if not self.omit:
                raise
        if isinstance(block, np.ndarray):
            missing, infinite = np.isnan(block).sum(axis=0), np.isinf(block).sum(axis=0)
            complete = np.isfinite(block).all(axis=1)
        else:
            cells, complete = block.tocoo(), np.ones(block.shape[0], bool)
            np.add.at(missing, cells.col[np.isnan(cells.data)], 1)
            np.add.at(infinite, cells.col[np.isinf(cells.data)], 1)
            complete[cells.row[~np.isfinite(cells.data)]] = False
        return Stock(missing, infinite, summarise(block[complete]))
