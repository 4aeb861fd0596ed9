"""Fused centring and products for few columns, where BLAS is far from its peak.

Each kernel centres a strip of rows that fits the first cache, and multiplies it there. A vector
may run on past a row's end into the next row. What comes of those lanes is dropped or overwritten.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.kernels.jit import inlined, kernel
from hdmv.kernels.vectors import VECTOR_BYTES, add_multiple, load, prefetch, store, zeros

#: The most columns for which `add_moments` and `multiply` beat BLAS.
MOMENTS_WIDTH, PRODUCT_WIDTH = 200, 40
_STRIP_VALUES = 640
# In values: one line of the cache, and how far ahead to ask for it.
_CACHE_LINE, _AHEAD = 16, 2048


@kernel
def add_moments(tile: np.ndarray, centre: np.ndarray, totals: np.ndarray, gram: np.ndarray) -> None:
    """Add the centred tile's column sums to ``totals`` and its products to ``gram`` (upper)."""
    width, values, lanes = len(centre), tile.reshape(-1), VECTOR_BYTES // 8
    line, pitch = _strip_of(centre), (width + 7) // 8 * 8
    centred, line_totals = np.zeros(len(line) + 8), np.zeros(len(line))
    sums = np.zeros((pitch, pitch))
    for start in range(0, len(values), len(line)):
        strip = values[start : start + len(line)]
        _centre(strip, line, centred, line_totals)
        n_rows = len(strip) // width
        for j in range(0, width, 8):
            for k in range(j, width, lanes):
                products = _eight_sums(centred, j, 1, width, centred, k, width, n_rows)
                store(sums, j * pitch + k, pitch, products, True)
    for i in range(len(line)):
        totals[i % width] += line_totals[i]
    for j in range(width):
        for k in range(j, width):
            gram[j, k] += sums[j, k]


@kernel
def multiply(tile: np.ndarray, centre: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> float:
    """Write ``(tile - centre) @ matrix``, and give the sum of the centred values.

    All the arrays are C-contiguous, and the product has the matrix's precision.
    """
    (width, n_outputs), lanes = matrix.shape, VECTOR_BYTES // matrix.itemsize
    values, results, line = tile.reshape(-1), out.reshape(-1), _strip_of(centre)
    n_rows, pitch = len(line) // width, (n_outputs + lanes - 1) // lanes * lanes
    padded = np.zeros((width, pitch), matrix.dtype)
    for j in range(width):
        for k in range(n_outputs):
            padded[j, k] = matrix[j, k]
    centred, line_totals = np.zeros(len(line), matrix.dtype), np.zeros(len(line))
    product = np.empty(n_rows * n_outputs + lanes, matrix.dtype)
    for first in range(0, len(tile), n_rows):
        _centre(values[first * width : (first + n_rows) * width], line, centred, line_totals)
        for i in range(0, n_rows, 8):
            # Memory then works while the products do.
            for at in range((first + i) * width, (first + i + 8) * width, _CACHE_LINE):
                prefetch(values, at + _AHEAD)
            for at in range((first + i) * n_outputs, (first + i + 8) * n_outputs, _CACHE_LINE):
                prefetch(results, at + _AHEAD)
            for k in range(pitch - lanes, -1, -lanes):  # Falling, so that overruns are replaced.
                rows = _eight_sums(centred, i * width, width, 1, padded, k, pitch, width)
                store(product, i * n_outputs + k, n_outputs, rows, False)
        target = results[first * n_outputs : (first + n_rows) * n_outputs]
        for j in range(len(target)):
            target[j] = product[j]
    total = 0.0
    for j in range(len(line)):
        total += line_totals[j]
    return total


@kernel
def _strip_of(centre: np.ndarray) -> np.ndarray:
    """Repeat the centre for each row of a strip, which has a multiple of eight."""
    n_eights = max(2, len(centre) // 24, _STRIP_VALUES // (8 * len(centre)))
    line = np.empty(n_eights * 8 * len(centre))
    for start in range(0, len(line), len(centre)):
        for j in range(len(centre)):
            line[start + j] = centre[j]
    return line


@inlined
def _centre(strip: np.ndarray, line: np.ndarray, out: np.ndarray, totals: np.ndarray) -> None:
    for j in range(len(strip)):
        value = strip[j] - line[j]
        out[j] = value
        totals[j] += value


@inlined
def _eight_sums(
    a: np.ndarray, at: int, gap: int, step: int, b: np.ndarray, b_at: int, b_step: int, depth: int
) -> tuple[Any, ...]:
    """Sum ``depth`` vectors of ``b`` in eight ways, by weights ``gap`` apart in ``a``."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(b)
    for i in range(depth):
        vector, first = load(b, b_at + i * b_step), at + i * step
        s0 = add_multiple(s0, a, first, vector)
        s1 = add_multiple(s1, a, first + gap, vector)
        s2 = add_multiple(s2, a, first + 2 * gap, vector)
        s3 = add_multiple(s3, a, first + 3 * gap, vector)
        s4 = add_multiple(s4, a, first + 4 * gap, vector)
        s5 = add_multiple(s5, a, first + 5 * gap, vector)
        s6 = add_multiple(s6, a, first + 6 * gap, vector)
        s7 = add_multiple(s7, a, first + 7 * gap, vector)
    return s0, s1, s2, s3, s4, s5, s6, s7
