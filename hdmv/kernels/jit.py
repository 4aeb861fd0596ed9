"""The one set of compiler options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered, so that they vectorise. The flags that assume finite values stay off,
# because kernels find NaN and infinity by letting them spread into their sums.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a serial kernel that releases the GIL, cached on disk."""
    try:
        return numba.njit(cache=True, **_OPTIONS | options)(function)
    except RuntimeError:  # No folder for the cache is writable.
        return numba.njit(**_OPTIONS | options)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a part of kernels that is compiled into each of them."""
    return kernel(function, inline="always")


def strict_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel whose arithmetic must run in the order written."""
    return kernel(function, fastmath=False)
