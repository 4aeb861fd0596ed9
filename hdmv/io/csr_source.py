"""Read a sparse matrix that is stored as the three arrays of the CSR layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hdmv.io.files import reading
from hdmv.io.source import ALL, Source


class CsrSource(Source):
    """Values, their column numbers, and where each row starts in those two."""

    sparse = True

    def __init__(self, data: Source, indices: Source, starts: Source, shape: Sequence[int]) -> None:
        self.data, self.indices, self.starts = data, indices, starts
        self.shape, self.dtype = tuple(map(int, shape)), data.dtype.newbyteorder("=")
        n_rows, width = self.shape
        if starts.shape != (n_rows + 1,) or data.shape != indices.shape:
            raise ValueError(f"The arrays of the sparse matrix do not fit its shape {self.shape}.")
        self.chunks = (max(1, data.chunks[0] * n_rows // max(1, self.n_stored)), width)

    @property
    def n_stored(self) -> int:
        return self.data.shape[0]

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        from scipy.sparse import csr_array

        wanted = range(self.shape[0])[rows]
        starts = self.starts.read(slice(wanted.start, wanted.start + len(wanted) + 1))
        stored = slice(int(starts[0]), int(starts[-1]))
        data, indices = np.array(self.data.read(stored), self.dtype), self.indices.read(stored)
        with reading(self.location, "a CSR matrix"):
            block = csr_array(
                (data, np.array(indices), starts - starts[0]), shape=(len(wanted), self.shape[1])
            )
            # Compiled code trusts the column numbers.
            block.check_format(full_check=True)
        block.sum_duplicates()
        return block if columns == ALL else block[:, columns]
