"""The squared length of centred rows times a matrix."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT32, FLOAT64
from hdmv.kernels import blas, narrow
from hdmv.kernels.jit import kernel
from hdmv.kernels.sparse_form import SparseForm
from hdmv.kernels.tiles import centred_tiles, check_block, kernel_ready, tile_rows, tiles

# Up to this width float32 saves too little to give up digits for.
_EXACT_WIDTH = 20
_LARGEST = float(np.finfo(FLOAT64).max)


@dataclass(frozen=True, eq=False)
class QuadraticForm:
    """The block function ``|(block - centre) @ factor|^2``. Make one with `of`."""

    centre: np.ndarray
    #: Lower triangular if it is square.
    factor: np.ndarray
    #: The factor in float32, where that is accurate enough.
    fast_factor: np.ndarray | None = None
    checks_values = True
    accepts_sparse = True

    @classmethod
    def of(cls, centre: np.ndarray, matrix: np.ndarray) -> QuadraticForm:
        """Give the form of any matrix, by a triangular factor if that takes less arithmetic."""
        width, n_outputs = matrix.shape
        if 2 * n_outputs < width:
            return cls(centre, np.ascontiguousarray(matrix))
        # QR keeps the accuracy that a Cholesky factor of ``matrix @ matrix.T`` would halve.
        triangle: Any = np.linalg.qr(matrix.T, mode="r")
        factor = np.zeros((width, width))
        factor[:, : len(triangle)] = triangle.T
        return cls(centre, factor)

    @cached_property
    def _sparse(self) -> SparseForm:
        return SparseForm(self.centre, self.factor)

    def __call__(self, block: Any, out: np.ndarray) -> None:
        if not isinstance(block, np.ndarray):
            self._sparse(block, out)
            np.fmin(out, _LARGEST, out=out)
            return
        self._multiply(block, out, self.factor if self.fast_factor is None else self.fast_factor)
        if out.max() < np.inf:
            return
        overflowed = np.flatnonzero(~np.isfinite(out))
        far = block[overflowed]
        check_block(far)
        squares = out[overflowed]
        if self.fast_factor is not None:
            self._multiply(far, squares, self.factor)
        out[overflowed] = np.fmin(squares, _LARGEST)

    def _multiply(self, block: np.ndarray, out: np.ndarray, factor: np.ndarray) -> None:
        width, n_outputs = factor.shape
        if width <= narrow.PRODUCT_WIDTH:
            product = np.empty((tile_rows(block), n_outputs), factor.dtype)
            centre, factor = kernel_ready(self.centre), kernel_ready(factor)
            for rows, tile in tiles(block):
                narrow.multiply(tile, centre, factor, product[: len(tile)])
                squared_lengths(product[: len(tile)], out[rows])
            return
        for rows, tile in centred_tiles(block, self.centre, factor.dtype):
            if n_outputs == width:
                shape = width, len(tile), 1.0, factor, width, tile, width
                blas.call("trmm", factor.dtype, b"L", b"U", b"N", b"N", *shape)
                squared_lengths(tile, out[rows])
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    squared_lengths(tile @ factor, out[rows])

    def in_float32(self) -> QuadraticForm:
        """Give the twin that multiplies in float32, and in float64 for rows that overflow it."""
        if len(self.centre) <= _EXACT_WIDTH:
            return self
        return QuadraticForm(self.centre, self.factor, self.factor.astype(FLOAT32))


@dataclass(frozen=True, eq=False)
class Roots:
    """The block function that gives the square roots of a form."""

    form: QuadraticForm
    checks_values = True
    accepts_sparse = True

    def __call__(self, block: Any, out: np.ndarray) -> None:
        squares = out if out.dtype == FLOAT64 else block_buffer(out.shape, FLOAT64)
        self.form(block, squares)
        take_roots(squares, out.dtype, out)


def take_roots(squares: np.ndarray, dtype: np.dtype, out: np.ndarray | None = None) -> np.ndarray:
    """Give the roots of float64 squares in ``dtype``, no larger than it can hold."""
    out = np.empty(len(squares), dtype) if out is None else out
    _capped_roots(squares, float(np.finfo(dtype).max), out)
    return out


@kernel
def _capped_roots(squares: np.ndarray, largest: float, out: np.ndarray) -> None:
    for i in range(len(out)):
        root = np.sqrt(squares[i])
        out[i] = largest if root > largest else root


@kernel
def squared_lengths(rows: np.ndarray, out: np.ndarray) -> None:
    """Write each row's sum of squares, taken in float64."""
    for i in range(len(rows)):
        row, total = rows[i], 0.0
        for j in range(len(row)):
            total += np.float64(row[j]) * np.float64(row[j])
        out[i] = total
