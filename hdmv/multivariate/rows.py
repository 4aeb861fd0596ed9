"""Passes that keep rows, and arrays that go along with them."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.engine.plan import Job
from hdmv.engine.survey import survey
from hdmv.io.readers import open_array
from hdmv.io.source import ALL, Source
from hdmv.multivariate.base import require_memory

# The rows, their standardised copy, and an SVD with its workspace.
_COPIES_OF_GATHERED_ROWS = 4
WIDE_FIT = "With more columns than rows, the fit"


def add_each(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    """Merge two tuples of sums."""
    return tuple(a + b for a, b in zip(first, second, strict=True))


def dense(rows: Any) -> np.ndarray:
    """Give dense or sparse rows as an array."""
    return rows.toarray() if hasattr(rows, "toarray") else rows


def require_room_for_rows(
    shape: tuple[int, ...], job: Job, reason: str = WIDE_FIT, advice: str = ""
) -> None:
    """Refuse to hold all the rows of data that are too large."""
    n_bytes = _COPIES_OF_GATHERED_ROWS * 8 * shape[0] * shape[1]
    require_memory(f"{reason} holds all the rows, which", n_bytes, job, advice)


def gather_rows(source: Source, job: Job) -> np.ndarray:
    """Give all the complete rows in float64. For wide data they are smaller than a covariance."""
    require_room_for_rows(source.shape, job)
    return survey(source, job, source.shape[0])[1].read(ALL)


def open_weights(sample_weight: Any) -> list[Source]:
    """Open a score's optional weights, to go along with the rows."""
    if sample_weight is None:
        return []
    weights = open_array(sample_weight)
    if len(weights.shape) != 1:
        raise ValueError(f"sample_weight must have one entry for each row, not {weights.shape}.")
    return [weights]
