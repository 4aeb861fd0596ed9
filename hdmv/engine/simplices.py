"""Choose the bases of simplices among a source's rows, and fetch those rows in one pass.

Rows are chosen by number, so the choice does not depend on the chunking.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.io.source import RowNumbers, Source

# Where a sample takes more than this share of the subsets, drawing would mostly repeat itself.
_DENSE_SHARE = 0.25


def choose_subsets(n_rows: int, k: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Give all k-subsets of the rows if there are at most ``most``, else that many at random."""
    total = math.comb(n_rows, k)
    if total <= most / _DENSE_SHARE:
        members = chain.from_iterable(combinations(range(n_rows), k))
        subsets = np.fromiter(members, np.int64, total * k).reshape(total, k)
        return subsets if total <= most else subsets[rng.choice(total, most, replace=False)]
    subsets = np.empty((0, k), np.int64)
    while len(subsets) < most:
        subsets = np.vstack([subsets, _draw(n_rows, k, 2 * (most - len(subsets)), rng)])
        order = np.lexsort(subsets.T)
        repeats = order[1:][(np.diff(subsets[order], axis=0) == 0).all(axis=1)]
        subsets = np.delete(subsets, repeats, axis=0)
    return subsets[:most]


def _draw(n_rows: int, k: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw uniform subsets by Floyd's algorithm, which never has to try again."""
    subsets = np.empty((count, k), np.int64)
    for i, top in enumerate(range(n_rows - k, n_rows)):
        drawn = rng.integers(top + 1, size=count)
        subsets[:, i] = np.where((subsets[:, :i] == drawn[:, None]).any(axis=1), top, drawn)
    return np.sort(subsets, axis=1)


def in_order_of_use(subsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the rows as the subsets first use them, and give the subsets as places in that list."""
    rows, first_use, places = np.unique(subsets.ravel(), return_index=True, return_inverse=True)
    order = np.argsort(first_use)
    return rows[order], np.argsort(order)[places].reshape(subsets.shape)


@dataclass(frozen=True, eq=False)
class CompleteRows:
    """The rows that a fit may use, as runs of consecutive row numbers."""

    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, source: Source, job: Job) -> CompleteRows:
        """Find them. That takes a pass only where rows with missing values are left out."""
        n_rows = source.shape[0]
        if job.nan_policy != "omit":
            return cls(np.array([0]), np.array([n_rows]))
        runs = reduce_rows(source, _runs, job, along=[RowNumbers(n_rows)], label="Counting")
        return cls(*np.hstack(runs))

    @property
    def count(self) -> int:
        """The number of complete rows."""
        return int(self.lengths.sum())

    def fetch(self, source: Source, job: Job, *choices: np.ndarray) -> list[np.ndarray]:
        """Give an array of rows for each choice of places among the complete rows."""
        wanted = np.unique(np.concatenate(choices))
        before = np.cumsum(self.lengths) - self.lengths
        run = np.searchsorted(before, wanted, side="right") - 1
        pieces = reduce_rows(
            source,
            _Pick(self.starts[run] + wanted - before[run]),
            job,
            merge=operator.add,
            along=[RowNumbers(source.shape[0])],
            footprint=Footprint(shared=len(wanted) * source.shape[1] * source.dtype.itemsize),
            label="Sampling",
        )
        rows = np.concatenate(pieces)
        del pieces
        return [rows[np.searchsorted(wanted, choice)] for choice in choices]


def _runs(block: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return [np.stack([numbers[firsts], np.diff(firsts, append=len(numbers))])]


@dataclass(frozen=True, eq=False)
class _Pick:
    wanted: np.ndarray

    def __call__(self, block: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
        if not len(numbers):
            return []
        start, stop = np.searchsorted(self.wanted, [numbers[0], numbers[-1] + 1])
        return [block[np.searchsorted(numbers, self.wanted[start:stop])]]
