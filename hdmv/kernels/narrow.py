"""Fused kernels for few columns, where BLAS is far from its peak.

Each centres a strip of rows into a transposed buffer, so that its loops run along the rows and
vectorise whatever the width.
"""

from __future__ import annotations

import numpy as np

from hdmv.kernels.jit import kernel, strict_kernel

STRIP = 256
# Keeps the buffer's rows from sharing cache sets.
_PITCH = STRIP + 8


@kernel
def strip_buffer(width: int, like: np.ndarray) -> np.ndarray:
    """Make a buffer for `centre_strip`, padded with zero rows to a multiple of four."""
    return np.zeros(((width + 3) // 4 * 4, _PITCH), like.dtype)


@strict_kernel
def centre_strip(strip: np.ndarray, centre: np.ndarray, buffer: np.ndarray) -> None:
    """Write ``(strip - centre).T`` into the buffer."""
    n_rows, width = strip.shape
    in_fours = n_rows - n_rows % 4
    # Four rows are read side by side, and fill one vector of each line.
    for i in range(0, in_fours, 4):
        a, b, c, d = strip[i], strip[i + 1], strip[i + 2], strip[i + 3]
        # Unsigned indices spare a test for wrapping around.
        at_a, at_b, at_c, at_d = np.uint64(i), np.uint64(i + 1), np.uint64(i + 2), np.uint64(i + 3)
        for j in range(width):
            shift = centre[j]
            buffer[j, at_a] = a[j] - shift
            buffer[j, at_b] = b[j] - shift
            buffer[j, at_c] = c[j] - shift
            buffer[j, at_d] = d[j] - shift
    for i in range(in_fours, n_rows):
        for j in range(width):
            buffer[j, i] = strip[i, j] - centre[j]


@kernel
def add_moments(tile: np.ndarray, centre: np.ndarray, totals: np.ndarray, gram: np.ndarray) -> None:
    """Add the centred tile's column sums to ``totals`` and its products to ``gram`` (upper)."""
    width = tile.shape[1]
    buffer = strip_buffer(width, gram)
    sums = np.zeros((len(buffer), len(buffer)))
    for start in range(0, len(tile), STRIP):
        strip = tile[start : start + STRIP]
        centre_strip(strip, centre, buffer)
        for j in range(width):
            line, total = buffer[j], 0.0
            for i in range(len(strip)):
                total += line[i]
            totals[j] += total
        for j in range(0, width, 4):
            for k in range(j, width, 2):
                _add_products(buffer, j, k, len(strip), sums)
    for j in range(width):
        for k in range(j, width):
            gram[j, k] += sums[j, k]


@kernel
def _add_products(buffer: np.ndarray, j: int, k: int, n_rows: int, sums: np.ndarray) -> None:
    # Four lines against two: eight running sums fill the vector registers.
    a0, a1, a2, a3 = buffer[j], buffer[j + 1], buffer[j + 2], buffer[j + 3]
    b0, b1 = buffer[k], buffer[k + 1]
    s00 = s01 = s10 = s11 = s20 = s21 = s30 = s31 = 0.0
    for i in range(n_rows):
        s00 += a0[i] * b0[i]
        s01 += a0[i] * b1[i]
        s10 += a1[i] * b0[i]
        s11 += a1[i] * b1[i]
        s20 += a2[i] * b0[i]
        s21 += a2[i] * b1[i]
        s30 += a3[i] * b0[i]
        s31 += a3[i] * b1[i]
    sums[j, k] += s00
    sums[j, k + 1] += s01
    sums[j + 1, k] += s10
    sums[j + 1, k + 1] += s11
    sums[j + 2, k] += s20
    sums[j + 2, k + 1] += s21
    sums[j + 3, k] += s30
    sums[j + 3, k + 1] += s31
