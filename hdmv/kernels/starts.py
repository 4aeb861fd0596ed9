"""One start of K-means on rows in memory: greedy k-means++, then Lloyd's steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.kernels.jit import kernel
from hdmv.kernels.nearest import FLOAT32_SMALLEST, move, reassign

# Below this share of the two squared lengths, a float32 product has lost the squared distance.
_NEAR = 1e-4


@kernel
def seeds(
    rows: np.ndarray, centred: np.ndarray, lengths: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """Choose one row for each line of ``chances``, which are uniform random numbers.

    Each number draws a row with odds of its squared distance from those chosen so far. The row
    that leaves the least sum of these is taken.
    """
    (n_rows, width), (n_clusters, n_trials) = rows.shape, chances.shape
    chosen, drawn = np.empty(n_clusters, np.int64), np.empty(n_trials, np.int64)
    gaps, totals = np.full(n_rows, np.inf), np.empty(n_rows)
    candidates, trials = np.empty((n_trials, width), np.float32), np.empty((n_trials, n_rows))
    for k in range(n_clusters):
        total = 0.0
        for i in range(n_rows):
            total += gaps[i] if k else 1.0
            totals[i] = total
        for t in range(n_trials if k else 1):
            drawn[t] = _first_above(totals, chances[k, t] * total)
            for j in range(width):
                candidates[t, j] = centred[drawn[t], j]
        products = np.dot(candidates[: n_trials if k else 1], centred.T)
        left = np.empty(len(products))
        for t in range(len(products)):
            left[t] = _shorten(rows, lengths, drawn[t], products[t], gaps, trials[t])
        best = _first_least(left)
        chosen[k] = drawn[best]
        for i in range(n_rows):
            gaps[i] = trials[best, i]
    return chosen


def sparse_seeds(rows: Any, lengths: np.ndarray, chances: np.ndarray) -> list[int]:
    """Choose the rows that `seeds` would, of a float64 CSR array with these squared lengths."""
    gaps = np.ones(len(lengths))
    chosen: list[int] = []
    for line in (chances[0, :1], *chances[1:]):
        totals = gaps.cumsum()
        drawn = [_first_above(totals, chance * totals[-1]) for chance in line]
        squares = lengths[drawn, None] + lengths - 2 * (rows @ rows[drawn].toarray().T).T
        trials = squares.clip(0, gaps if chosen else None)
        best = _first_least(trials.sum(axis=1))
        gaps, chosen = trials[best], [*chosen, drawn[best]]
    return chosen


@kernel
def _first_least(values: np.ndarray) -> int:
    """Find the first value that rounding cannot tell from the least."""
    least, at = np.inf, 0
    for value in values:
        least = min(least, value)
    while values[at] > least * (1 + _NEAR):
        at += 1
    return at


@kernel
def _first_above(rising: np.ndarray, value: float) -> int:
    low, high = 0, len(rising) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if rising[middle] > value else (middle + 1, high)
    return low


@kernel
def _shorten(
    rows: np.ndarray,
    lengths: np.ndarray,
    new: int,
    products: np.ndarray,
    gaps: np.ndarray,
    out: np.ndarray,
) -> float:
    """Write the rows' squared gaps once the row ``new`` is a centre too, and give their sum."""
    length, total = np.float64(lengths[new]), 0.0
    for i in range(len(rows)):
        both = length + lengths[i]
        squared = both - 2 * products[i]
        is_clear = (squared > _NEAR * both + FLOAT32_SMALLEST) & (squared < np.inf)
        gap = squared if squared < gaps[i] else gaps[i]
        out[i] = gap if is_clear else -1.0
        total += gap if is_clear else 0.0
    for i in range(len(rows)):
        if out[i] < 0:
            squared = 0.0
            for j in range(rows.shape[1]):
                squared += (np.float64(rows[i, j]) - rows[new, j]) ** 2
            out[i] = min(squared, gaps[i])
            total += out[i]
    return total


@kernel
def descend(
    rows: np.ndarray, centres: np.ndarray, max_iter: int, tol: float
) -> tuple[float, np.ndarray]:
    """Move ``centres`` until a step gains under ``tol`` of the inertia. Give it and the labels."""
    n_clusters, width = centres.shape
    labels, leads = np.full(len(rows), -1, np.int32), np.zeros(len(rows))
    counts, pulls = np.zeros(n_clusters, np.int64), np.zeros((n_clusters, width))
    drifts, means, inertia = np.zeros(n_clusters), np.empty((n_clusters, width)), 0.0
    for _ in range(max_iter):
        inertia += reassign(rows, centres, drifts, labels, leads, counts, pulls)
        for k in range(n_clusters):
            for j in range(width):
                means[k, j] = centres[k, j] + pulls[k, j] / max(counts[k], 1)
        gain = -move(centres, means, drifts, counts, pulls)
        inertia -= gain
        if gain <= tol * inertia:
            break
    return inertia, labels
