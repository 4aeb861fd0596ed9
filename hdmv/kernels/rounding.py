"""Recognise float32 values that were later saved as float64 or as text."""

from __future__ import annotations

import math

import numpy as np

from hdmv.kernels.jit import strict_kernel

# What a column's values show of their history. The larger verdict wins when blocks merge.
NO_EVIDENCE, WAS_FLOAT32, FINER = 0, 1, 2
# Nearer to zero than this many standard deviations, float32 rounding is below the rank cut anyway.
OFFSET_THAT_MATTERS = 30.0


@strict_kernel
def judge_columns(tile: np.ndarray, columns: np.ndarray, verdicts: np.ndarray) -> None:
    """Raise the verdicts of the given columns to what this tile shows."""
    for j in columns:
        for i in range(len(tile)):
            if verdicts[j] == FINER:
                break
            verdicts[j] = max(verdicts[j], _judge(tile[i, j]))


@strict_kernel
def _judge(value: float) -> int:
    gap = abs(value - np.float64(np.float32(value)))
    if value == np.floor(value) and abs(value) < 2.0**53:
        # Whole numbers may be counts or dates, which are exact.
        return NO_EVIDENCE if gap == 0 else FINER
    if gap == 0:
        return WAS_FLOAT32
    # Text holds a float32 in at most nine digits, to within half a unit of the last.
    leading = math.floor(math.log10(abs(value)))
    for digit in range(9):
        unit = 10.0 ** float(leading - digit)
        if abs(value / unit - np.rint(value / unit)) < 1e-15 * abs(value / unit):
            return WAS_FLOAT32 if gap <= 0.500001 * unit else FINER
    return FINER
