"""Assign rows to their nearest centres, and sum each centre's rows, in one sweep.

A float32 product ranks the centres. Where its rounding could change the winner, the distances
are taken again in float64, so the result is exact and does not depend on the blocks.

Each row keeps its lead: how much further its second centre is than its first. Until the centres
have moved that far, its label stands and it is not read again (Hamerly's bound).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hdmv.kernels.jit import inlined, kernel
from hdmv.kernels.sparse import entries
from hdmv.kernels.tiles import kernel_ready, require_finite, tiles

_FLOAT32_ROUNDING = 2.0**-24
#: Beyond these squared sizes, float32 products may overflow or lose digits.
FLOAT32_SMALLEST, FLOAT32_LARGEST = 1e-30, 1e36
# Sparse rows are not centred, so a square under this share of their size has cancelled.
_SPARSE_DOUBT = 1e-7
# Running sums keep the rounding of their largest value, so they start afresh after such a fall.
_STEEPEST_FALL = 1e-4
# What a row costs beside its products with the centres.
_PRODUCTS_PER_ROW = 64


@dataclass(frozen=True, eq=False)
class Tally:
    """What one assignment of rows to centres found. ``a + b`` gives that of both sets of rows."""

    counts: np.ndarray
    #: The sum of each centre's rows, measured from that centre.
    pulls: np.ndarray
    inertia: float
    #: The rows' labels, block by block, if they were asked for.
    labels: list[np.ndarray]

    @cached_property
    def steps(self) -> np.ndarray:
        """The way from each centre to the mean of its rows."""
        return self.pulls / np.maximum(self.counts, 1)[:, None]

    @property
    def gain(self) -> float:
        """The inertia that those steps would save."""
        return float(np.vdot(self.pulls, self.steps))

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            self.counts + other.counts,
            self.pulls + other.pulls,
            self.inertia + other.inertia,
            self.labels + other.labels,
        )


class Tracker:
    """Follows a block's rows from one set of centres to the next. A call spoils the last tally."""

    def __init__(self, block: np.ndarray, centres: np.ndarray) -> None:
        self.block, self.centres = block, np.array(centres, order="C")
        self._forget()

    def _forget(self) -> None:
        self.labels, self.leads = np.full(len(self.block), -1, np.int32), np.zeros(len(self.block))
        self.counts = np.zeros(len(self.centres), np.int64)
        self.pulls, self.inertia, self.peak = np.zeros(self.centres.shape), 0.0, 0.0

    def __call__(self, centres: np.ndarray) -> Tally:
        drifts, sums = np.empty(len(centres)), (self.counts, self.pulls)
        self.inertia += move(self.centres, np.array(centres, order="C"), drifts, *sums)
        self.peak = max(self.peak, self.inertia)
        self.inertia += _sweep(self.block, self.centres, drifts, self.labels, self.leads, *sums)
        if self.peak and self.inertia < _STEEPEST_FALL * self.peak:
            self._forget()
            return self(centres)
        return Tally(*sums, self.inertia, [self.labels])


@dataclass(frozen=True, eq=False)
class Nearest:
    """The block function that gives a `Tally`, or only fills ``out`` with labels."""

    centres: np.ndarray
    keep_labels: bool = False
    checks_values = accepts_sparse = True

    def __call__(self, block: Any, out: np.ndarray | None = None) -> Tally:
        labels = np.empty(block.shape[0], np.int32) if out is None else out
        centres = np.require(self.centres, float, ("C", "W"))
        labels[:], (n_clusters, width) = -1, centres.shape
        n_summed = n_clusters if out is None else 0
        sums = np.zeros(n_summed, np.int64), np.zeros((n_summed, width))
        if isinstance(block, np.ndarray):
            inertia = _sweep_afresh(block, centres, labels, *sums)
        else:
            inertia = _sweep_sparse(block, centres, labels, *sums)
        return Tally(*sums, inertia, [labels] if self.keep_labels else [])


def _sweep_afresh(block: Any, centres: np.ndarray, labels: np.ndarray, *sums: Any) -> float:
    return _sweep(block, centres, np.zeros(len(centres)), labels, np.zeros(len(block)), *sums)


def _sweep_sparse(block: Any, centres: np.ndarray, labels: Any, counts: Any, pulls: Any) -> float:
    squares = np.einsum("ij,ij->i", centres, centres)
    inertia = _assign_sparse(*entries(block), centres.T.copy(), squares, labels, counts, pulls)
    pulls -= counts[:, None] * centres[: len(counts)]
    doubtful, height = np.flatnonzero(labels < 0), strip_height(*centres.shape)
    for rows in (doubtful[start : start + height] for start in range(0, len(doubtful), height)):
        found = labels[rows]
        inertia += _sweep_afresh(block[rows].toarray(), centres, found, counts, pulls)
        labels[rows] = found
    return inertia


def _sweep(
    block: np.ndarray,
    centres: np.ndarray,
    drifts: np.ndarray,
    labels: np.ndarray,
    leads: np.ndarray,
    *sums: np.ndarray,
) -> float:
    is_ready = np.may_share_memory(kernel_ready(block[:2]), block)
    change = 0.0
    for rows, tile in tiles(block, len(block) * is_ready):
        change += reassign(tile, centres, drifts, labels[rows], leads[rows], *sums)
    require_finite(change)
    return change


def sweep_products(rows: Any, n_clusters: int) -> int:
    """Give the cost of assigning dense or CSR rows once, in multiplications."""
    return rows.size * n_clusters + rows.shape[0] * _PRODUCTS_PER_ROW


@kernel
def strip_height(n_clusters: int, width: int) -> int:
    """Give a number of rows that stay in cache with their products, yet repay packing centres."""
    return min(max(2**16 // (n_clusters + width), min(4 * n_clusters, 256)), 1024)


@kernel
def move(
    centres: np.ndarray, targets: np.ndarray, drifts: np.ndarray, counts: np.ndarray, pulls: Any
) -> float:
    """Move centres and their sums. Give the inertia's change, and in ``drifts`` the leads' loss."""
    change = longest = 0.0
    for k in range(len(centres)):
        centre, target, pull, squared, along = centres[k], targets[k], pulls[k], 0.0, 0.0
        for j in range(len(centre)):
            step, held = target[j] - centre[j], pull[j] if counts[k] else 0.0
            squared += step * step
            along += step * held
            centre[j], pull[j] = target[j], held - counts[k] * step
        change += counts[k] * squared - 2 * along
        drifts[k] = np.sqrt(squared)
        longest = max(longest, drifts[k])
    for k in range(len(centres)):
        drifts[k] += longest
    return change


@kernel
def reassign(
    rows: np.ndarray,
    centres: np.ndarray,
    drifts: np.ndarray,
    labels: np.ndarray,
    leads: np.ndarray,
    counts: np.ndarray,
    pulls: np.ndarray,
) -> float:
    """Label the rows whose leads are used up, and give the inertia's change.

    A new row has the label -1 and no lead. The sums are updated unless they are empty.
    """
    n_clusters, width = centres.shape
    origin, matrix, squares = centred_in_float32(centres)
    reach, rounding = 0.0, 8 * (np.sqrt(width) + 2) * _FLOAT32_ROUNDING
    for k in range(n_clusters):
        reach = max(reach, squares[k])
    height = min(strip_height(n_clusters, width), len(rows))
    strip, chosen = np.empty((height, width), np.float32), np.empty(height, np.uint64)
    lengths, winners = np.empty(height, np.float32), np.empty(height, np.int32)
    best, second = np.empty(height, np.float32), np.empty(height, np.float32)
    change, cursor = 0.0, np.uint64(0)
    while cursor < len(rows):
        count = 0
        while count < height and cursor < len(rows):
            lead = leads[cursor] - drifts[np.uint32(max(labels[cursor], 0))]
            leads[cursor], chosen[count] = lead, cursor
            count += not lead > 0
            cursor += np.uint64(1)
        if not count:
            break
        for at in range(count):
            lengths[at] = _centre_row(rows, chosen[at], origin, strip, at)
        _rank(np.dot(matrix, strip[:count].T), squares, best, second, winners)
        for at in range(count):
            i, label, size = chosen[at], winners[at], lengths[at] + reach
            error = rounding * size + FLOAT32_SMALLEST
            near, far = lengths[at] + error + best[at], lengths[at] - error + second[at]
            if not (near < far and size < FLOAT32_LARGEST):
                label, near, far = _rank_exactly(rows, i, centres)
                if not near < np.inf:
                    return np.inf
            leads[i] = np.sqrt(far) - np.sqrt(near)
            if label != labels[i] and len(counts):
                change += _add_row(rows, i, centres, label, 1, counts, pulls)
                if labels[i] >= 0:
                    change -= _add_row(rows, i, centres, labels[i], -1, counts, pulls)
            labels[i] = label
    return change


@kernel
def _assign_sparse(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    by_column: np.ndarray,
    squares: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
) -> float:
    """Label and add up the rows whose inner products are decisive. The others keep their -1."""
    inertia, products = 0.0, np.empty(len(squares))
    for i in range(len(labels)):
        length, label, near, far = 0.0, 0, np.inf, np.inf
        for k in range(len(squares)):
            products[k] = 0.0
        for at in range(starts[i], starts[i + 1]):
            value, column = np.float64(values[at]), columns[at]
            length += value * value
            for k in range(len(squares)):
                products[k] += value * by_column[column, k]
        for k in range(len(squares)):
            squared = length + squares[k] - 2 * products[k]
            if squared < near:
                label, near, far = k, squared, near
            elif squared < far:
                far = squared
        if min(near, far - near) > _SPARSE_DOUBT * (length + squares[label]) and near < np.inf:
            labels[i], inertia = label, inertia + near
            if len(counts):
                counts[label] += 1
                for at in range(starts[i], starts[i + 1]):
                    totals[label, columns[at]] += values[at]
    return inertia


@kernel
def centred_in_float32(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the rows' mean, the rows less that mean, and their squared lengths."""
    n_rows, width = rows.shape
    mean, centred = np.zeros(width), np.empty((n_rows, width), np.float32)
    lengths = np.empty(n_rows, np.float32)
    for i in range(n_rows):
        for j in range(width):
            mean[j] += rows[i, j] * (1 / n_rows)
    for i in range(n_rows):
        lengths[i] = _centre_row(rows, i, mean, centred, i)
    return mean, centred, lengths


@inlined
def _centre_row(rows: np.ndarray, i: int, origin: np.ndarray, out: np.ndarray, at: int) -> Any:
    length = np.float32(0)
    for j in range(rows.shape[1]):
        value = np.float32(rows[i, j] - origin[j])
        out[at, j] = value
        length += value * value
    return length


@kernel
def _rank(products: Any, squares: Any, best: Any, second: Any, winners: Any) -> None:
    """Find each row's two least squared distances, less its own squared length."""
    for i in range(products.shape[1]):
        best[i], second[i], winners[i] = np.inf, np.inf, 0
    for k in range(len(squares)):
        line, square, label = products[k], squares[k], np.int32(k)
        for i in range(len(line)):
            value, leader, follower = square - line[i] - line[i], best[i], second[i]
            wins = value < leader
            loser = leader if wins else value
            second[i] = loser if loser < follower else follower
            best[i] = value if wins else leader
            winners[i] = label if wins else winners[i]


@kernel
def _rank_exactly(rows: np.ndarray, i: int, centres: np.ndarray) -> tuple[Any, float, float]:
    label, near, far = np.int32(0), np.inf, np.inf
    for k in range(len(centres)):
        squared = 0.0
        for j in range(rows.shape[1]):
            squared += (rows[i, j] - centres[k, j]) ** 2
        if squared < near:
            label, near, far = np.int32(k), squared, near
        elif squared < far:
            far = squared
    return label, near, far


@inlined
def _add_row(rows: Any, i: int, centres: Any, k: int, sign: int, counts: Any, pulls: Any) -> float:
    squared = 0.0
    for j in range(rows.shape[1]):
        step = rows[i, j] - centres[k, j]
        pulls[k, j] += sign * step
        squared += step * step
    counts[k] += sign
    return squared
