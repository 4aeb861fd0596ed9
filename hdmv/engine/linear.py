"""Apply a matrix to all rows, in float32 where that is accurate enough."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT32, FLOAT64, output_dtype, relative_rounding
from hdmv.engine.blocks import map_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.io.source import Source
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.quadratic import QuadraticForm, Roots

# A tenth of the error that float32 output is allowed.
_FLOAT32_TOLERANCE = 1e-4
# Within this range of column scales, no float32 product overflows or loses digits.
_FLOAT32_RANGE = 1e25
_FLOAT32_OUTPUT_RANGE = 1e6


def float32_suffices(matrix: np.ndarray, spreads: np.ndarray, output_spread: float) -> bool:
    """Say whether float32 can multiply columns of the given spreads by a matrix.

    Each product is rounded relative to its own size, so the error grows with how far the
    products cancel: the norm of the matrix, in the columns' units, over the output's spread.
    """
    varying = spreads[spreads > 0]
    in_range = varying.min() > 1 / _FLOAT32_RANGE and varying.max() < _FLOAT32_RANGE
    cancellation = np.linalg.norm(matrix * spreads[:, None]) / output_spread
    return bool(in_range and cancellation * relative_rounding(FLOAT32) <= _FLOAT32_TOLERANCE)


@dataclass(frozen=True, eq=False)
class MatrixOperator:
    """An affine map of rows, with a float32 twin for float32 output where that is safe."""

    exact: AffineMap
    fast: AffineMap | None = None

    @classmethod
    def of(cls, exact: AffineMap, spreads: np.ndarray, output_spread: float) -> MatrixOperator:
        """Make the operator for data whose columns have the given standard deviations."""
        if not float32_suffices(exact.matrix, spreads, output_spread):
            return cls(exact)
        return cls(exact, replace(exact, matrix=exact.matrix.astype(FLOAT32)))

    def __call__(self, source: Source, job: Job) -> Any:
        dtype = output_dtype(source.dtype)
        function = self.fast if self.fast and dtype == FLOAT32 else self.exact
        footprint = Footprint(shared=function.matrix.nbytes)
        return map_rows(
            source, function, job, function.matrix.shape[1:], dtype, footprint=footprint
        )


@dataclass(frozen=True, eq=False)
class QuadraticOperator:
    """The squared length of an affine map of rows, in float64."""

    exact: QuadraticForm
    #: Multiplies in float32, for the types that float32 holds.
    fast: QuadraticForm | None = None

    @classmethod
    def of(
        cls, exact: QuadraticForm, spreads: np.ndarray, output_spread: float
    ) -> QuadraticOperator:
        """Make the operator for data whose columns have the given standard deviations."""
        in_range = 1 / _FLOAT32_OUTPUT_RANGE < output_spread < _FLOAT32_OUTPUT_RANGE
        # The gain on a constant column counts in no spread, and must fit all the same.
        in_range = in_range and np.abs(exact.factor).max() < _FLOAT32_RANGE
        if in_range and float32_suffices(exact.factor, spreads, output_spread):
            return cls(exact, exact.in_float32())
        return cls(exact)

    def __call__(self, source: Source, job: Job) -> Any:
        return self._map(source, job, self._form_for(source), FLOAT64)

    def roots(self, source: Source, job: Job) -> Any:
        """Give the lengths themselves, in the output type, with no second pass over the result."""
        return self._map(source, job, Roots(self._form_for(source)), output_dtype(source.dtype))

    def _form_for(self, source: Source) -> QuadraticForm:
        return self.fast if self.fast and output_dtype(source.dtype) == FLOAT32 else self.exact

    def _map(self, source: Source, job: Job, function: Any, dtype: np.dtype) -> Any:
        footprint = Footprint(per_row=8, shared=2 * self.exact.factor.nbytes)
        return map_rows(source, function, job, (), dtype, footprint=footprint)
