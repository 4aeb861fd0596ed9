"""What each input type means for the output type and for rounding."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import DTypeLike

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@cache
def output_dtype(dtype: DTypeLike) -> np.dtype:
    """Give float32 for the types that it holds exactly, else float64."""
    return FLOAT32 if np.can_cast(dtype, FLOAT32) else FLOAT64


@cache
def relative_rounding(dtype: DTypeLike) -> float:
    """Give the relative spacing of stored values, once they are read as float64."""
    stored = np.dtype(dtype)
    is_coarse = stored.kind == "f" and stored.itemsize < 8
    return float(np.finfo(stored.name if is_coarse else "float64").eps)
