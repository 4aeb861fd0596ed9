"""Centre a block and multiply it by a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hdmv.kernels import narrow
from hdmv.kernels.sparse import product_tiles
from hdmv.kernels.tiles import centred_tiles, kernel_ready, require_finite, tiles


@dataclass(frozen=True, eq=False)
class AffineMap:
    """The block function ``(block - centre) @ matrix + offset``, in the matrix's precision."""

    centre: np.ndarray
    matrix: np.ndarray
    offset: np.ndarray | None = None
    #: Tells the engine that NaN and infinity are found without a separate scan.
    checks_values = True
    accepts_sparse = True

    def __call__(self, block: Any, out: np.ndarray) -> None:
        if not isinstance(block, np.ndarray):
            for rows, product in product_tiles(block, self.centre, self.matrix):
                out[rows] = product if self.offset is None else product + self.offset
            return
        is_narrow = max(self.matrix.shape) <= narrow.PRODUCT_WIDTH
        if is_narrow and self.offset is None and out.flags.c_contiguous:
            centre, matrix = kernel_ready(self.centre), kernel_ready(self.matrix)
            for rows, tile in tiles(block):
                require_finite(narrow.multiply(tile, centre, matrix, out[rows]))
            return
        for rows, centred in centred_tiles(block, self.centre, self.matrix.dtype):
            if self.offset is None:
                np.matmul(centred, self.matrix, out=out[rows])
            else:
                np.add(centred @ self.matrix, self.offset, out=out[rows])
