"""Random matrices that are a function of a seed and a position, and their products with blocks.

Entries come from the SplitMix64 hash of a counter, so any part can be made alone, and a seed gives
the same matrix with every version of NumPy.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from hdmv.kernels.jit import kernel

_GOLDEN, _FIRST, _SECOND = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_LEVELS = 2**16
# Rows that are turned on their side, so that one entry of the matrix serves whole vectors.
_LANE_BYTES, _STRIP, _TURNED_ROWS, _VECTOR = 512, 512, 8, 32


@cache
def normal_levels() -> np.ndarray:
    """Give equally likely quantiles of the normal distribution, with a variance of exactly 1."""
    from scipy.special import ndtri

    levels = ndtri((np.arange(_LEVELS) + 0.5) / _LEVELS)
    return levels / np.sqrt(np.mean(levels**2))


@kernel
def _hash(seed: int, counter: int) -> np.uint64:
    bits = np.uint64(seed) + np.uint64(counter + 1) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@kernel
def fill_gaussian(seed: int, first: int, levels: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` with the Gaussian matrix's rows from ``first`` on."""
    width = out.shape[1]
    draws = np.empty((width + 3) // 4, np.uint64)
    quarters = draws.view(np.uint16)
    for j in range(len(out)):
        for k in range(len(draws)):
            draws[k] = _hash(seed, (first + j) * len(draws) + k)
        row = out[j]
        for k in range(width):
            row[k] = levels[quarters[k]]


@kernel
def fill_signs(seed: int, first: int, width: int, targets: np.ndarray, signs: np.ndarray) -> None:
    """Give the places and signs of the sparse matrix's entries, in its rows from ``first`` on.

    A row has one entry in each of ``targets.shape[1]`` equal parts of its ``width``.
    """
    count = targets.shape[1]
    edges = (np.arange(count + 1) * width // count).astype(np.uint64)
    for j in range(len(targets)):
        for t in range(count):
            bits = _hash(seed, (first + j) * count + t)
            place = ((bits >> np.uint64(32)) * (edges[t + 1] - edges[t])) >> np.uint64(32)
            targets[j, t] = edges[t] + place
            signs[j, t] = 1 - 2 * np.int64(bits & np.uint64(1))


@kernel
def _turn(rows: np.ndarray, start: int, strip: np.ndarray) -> None:
    """Copy columns from ``start`` into the rows of ``strip``, in runs that share a cache line."""
    whole = len(rows) - len(rows) % _TURNED_ROWS
    for top in range(0, whole, _TURNED_ROWS):
        some = rows[top : top + _TURNED_ROWS]
        for j in range(len(strip)):
            for i in range(_TURNED_ROWS):
                strip[j, np.uint64(top + i)] = some[i, np.uint64(start + j)]
    for i in range(whole, len(rows)):
        for j in range(len(strip)):
            strip[j, i] = rows[i, start + j]


@kernel
def add_signed(
    values: np.ndarray, start: int, targets: np.ndarray, signs: np.ndarray, out: np.ndarray
) -> None:
    """Add the product of the columns from ``start`` and those rows of the sparse matrix."""
    n_lanes = _LANE_BYTES // out.itemsize
    strip = np.zeros((min(_STRIP, len(targets)), n_lanes), out.dtype)
    sums = np.empty((out.shape[1], n_lanes), out.dtype)
    for top in range(0, len(values), n_lanes):
        lanes = min(n_lanes, len(values) - top)
        # Whole vectors are quicker than a few lanes less.
        padded = lanes if lanes < _VECTOR // 4 else lanes + -lanes % _VECTOR
        sums[:] = 0
        for left in range(0, len(targets), _STRIP):
            width = min(_STRIP, len(targets) - left)
            _turn(values[top : top + lanes], start + left, strip[:width])
            for t in range(targets.shape[1]):
                for j in range(width):
                    target, sign = targets[left + j, t], signs[left + j, t]
                    for i in range(padded):
                        sums[target, i] += sign * strip[j, i]
        for i in range(lanes):
            for k in range(out.shape[1]):
                out[top + i, k] += sums[k, i]


@kernel
def add_sparse_gaussian(
    csc: tuple, first: int, seed: int, levels: np.ndarray, out: np.ndarray
) -> None:
    """Add the product of a CSC block and the Gaussian matrix. Empty columns cost nothing."""
    data, rows, starts = csc
    entries = np.empty((1, out.shape[1]), out.dtype)
    for j in range(len(starts) - 1):
        if starts[j] < starts[j + 1]:
            fill_gaussian(seed, first + j, levels, entries)
        for at in range(starts[j], starts[j + 1]):
            value, row = data[at], out[rows[at]]
            for k in range(len(row)):
                row[k] += value * entries[0, k]


@kernel
def add_sparse_signed(
    csc: tuple, start: int, targets: np.ndarray, signs: np.ndarray, out: np.ndarray
) -> None:
    """Add the product of a CSC block's columns from ``start`` and those sparse rows."""
    data, rows, starts = csc
    for j in range(len(targets)):
        for at in range(starts[start + j], starts[start + j + 1]):
            for t in range(targets.shape[1]):
                out[rows[at], targets[j, t]] += signs[j, t] * data[at]
