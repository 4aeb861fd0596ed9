"""What the routes that read their training data again have in common."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.io.stores import redacted

CHANGED, GONE = "have changed since the fit", "are gone or cannot be read"


class TrainingDataError(ValueError):
    """The data that a model refers to have changed or gone."""

    @classmethod
    def at(cls, location: str | None, cause: str, remedy: str = "") -> TrainingDataError:
        """Say where the data were, what became of them, and what to do."""
        where = f" at {redacted(location)}" if location else ""
        return cls(
            f"The training data{where} {cause}, and this model reads them to work. Restore them, "
            f"or fit again. {remedy}".strip()
        )


def packed(source: Source) -> Any:
    """Give all rows as a model file holds them: one array, or the three of a CSR matrix."""
    rows = source.read(slice(0, source.shape[0]))
    if not source.sparse:
        return np.asarray(rows)
    rows = rows.tocsr()
    return rows.data, rows.indices, rows.indptr


def unpacked(values: Any, width: int) -> Source:
    """Undo `packed`."""
    if isinstance(values, tuple):
        from scipy.sparse import csr_array

        values = csr_array(values, shape=(len(values[2]) - 1, width))
        values.check_format()
    return open_source(values)
