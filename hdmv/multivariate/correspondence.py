"""Correspondence analysis of a table of counts, dense or sparse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine import covariance
from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.estimators.base import check_count
from hdmv.io.source import RowNumbers, Source
from hdmv.kernels.blas import add_gram
from hdmv.kernels.tiles import require_finite, tile_rows, tiles
from hdmv.multivariate.base import Transformer, largest_entry_signs, require_memory
from hdmv.multivariate.leading import top_eigenpairs
from hdmv.multivariate.rows import add_each

# Past these widths, the iterative solver's passes cost less than a d x d eigenproblem.
_LARGEST_DIRECT_IN_MEMORY, _LARGEST_DIRECT = 1500, 6000
_ITERATIVE_TOLERANCE, _LEAST_LANCZOS_VECTORS = 1e-10, 40
# Inertias lie in [0, 1], and are differences from the trivial eigenvalue of 1.
_LEAST_INERTIA = 1e-14


class CorrespondenceAnalysis(Transformer):
    """Correspondence analysis: the principal axes of the rows' profiles, by chi-squared distance.

    It takes one pass. A table too wide for a d x d matrix takes one for each Lanczos step.
    `transform` gives the rows' principal coordinates. An empty row or column lies at the origin.

    Parameters
    ----------
    n_components : int, default 2
        The number of axes. Those that the table does not have are zero.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    eigenvalues_, percentage_of_variance_ : ndarray of shape (n_components,)
        The principal inertias, and their percentages of the total.
    total_inertia_ : float
        Pearson's chi-squared over the grand total.
    col_masses_ : ndarray of shape (d,)
    column_coordinates_ : ndarray of shape (d, n_components)
        The columns' principal coordinates.
    column_contributions_ : ndarray of shape (d, n_components)
        Each column's share of each axis's inertia. The largest lies on the positive side.
    components_ : ndarray of shape (n_components, d)
        The columns' standard coordinates.
    """

    def __init__(
        self, n_components: int = 2, *, memory: int | str | None = None, nan_policy: str = "raise"
    ) -> None:
        self.n_components, self.memory, self.nan_policy = n_components, memory, nan_policy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _check_parameters(self) -> None:
        check_count("n_components", self.n_components)

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        width, count = data.shape[1], min(self.n_components, data.shape[1])
        n_vectors = max(_LEAST_LANCZOS_VECTORS, 2 * count + 1)
        widest = _LARGEST_DIRECT_IN_MEMORY if data.in_memory else _LARGEST_DIRECT
        is_direct = width <= n_vectors or not (
            width > widest or covariance.obstacle(data.shape, job)
        )
        task_bytes = 24 * width * (width if is_direct else n_vectors)
        require_memory("The axes", task_bytes, job, ", or lower n_components")
        sums, products = reduce_rows(
            data,
            _Sums(is_direct),
            job,
            merge=add_each,
            along=[RowNumbers(data.shape[0])],
            footprint=Footprint(data.row_bytes * data.sparse, task_bytes),
            label="Fitting",
        )
        if not sums.any():
            raise ValueError("The table holds no counts: every complete row is zero.")
        self.col_masses_ = sums / sums.sum()
        weights = np.divide(1, np.sqrt(sums), out=np.zeros(width), where=sums > 0)
        trivial = np.sqrt(self.col_masses_)
        diagonal = products.diagonal() if is_direct else products
        self.total_inertia_ = max(float(diagonal @ weights**2 - 1), 0.0)
        if is_direct:
            residual = products * weights * weights[:, None] - np.outer(trivial, trivial)
            inertias, axes = top_eigenpairs(residual, count)
        else:

            def times(vector: np.ndarray) -> np.ndarray:
                product = reduce_rows(data, _Product(weights * vector), job, label="Iterating")
                # The shift by 1 keeps ARPACK going when the table has few axes, or none.
                return weights * product - trivial * (trivial @ vector) + vector

            operator = LinearOperator((width, width), times, dtype=FLOAT64)
            start = np.random.default_rng(0).standard_normal(width)
            values, axes = eigsh(operator, count, ncv=n_vectors, v0=start, tol=_ITERATIVE_TOLERANCE)
            inertias, axes = values[::-1] - 1, axes[:, ::-1]
        self._keep(inertias, axes, weights * np.sqrt(sums.sum()))

    def _keep(self, inertias: np.ndarray, axes: np.ndarray, scale: np.ndarray) -> None:
        is_real, padding = inertias > _LEAST_INERTIA, (0, self.n_components - len(inertias))
        axes = np.pad(axes * largest_entry_signs(axes) * is_real, ((0, 0), padding))
        self.eigenvalues_ = np.pad(np.where(is_real, inertias, 0), padding)
        self.percentage_of_variance_ = 100 * self.eigenvalues_ / (self.total_inertia_ or 1)
        self.components_, self.column_contributions_ = axes.T * scale, axes**2
        self.column_coordinates_ = self.components_.T * np.sqrt(self.eigenvalues_)
        self._n_features_out = self.n_components

    def _projection(self) -> Any:
        return self._coordinates

    def _coordinates(self, source: Source, job: Job) -> Any:
        function = _Coordinates(np.ascontiguousarray(self.components_.T))
        shape, dtype = (self._n_features_out,), output_dtype(source.dtype)
        return map_rows(source, function, job, shape, dtype, along=[RowNumbers(source.shape[0])])


def _check_counts(block: Any, numbers: np.ndarray) -> None:
    values = block.data if sparse.issparse(block) else block
    if values.dtype.kind in "bu" or not values.size or (least := values.min()) >= 0:
        return
    require_finite(least)
    row, column = (places[0] for places in (block < 0).nonzero())
    raise ValueError(
        f"Negative values in data: the count at row {numbers[row]}, column {column} is "
        f"{block[row, column]}. Correspondence analysis needs counts of 0 or more."
    )


def _parts(block: Any) -> Any:
    """Yield a block's rows in float64, a tile at a time, with the inverses of their totals."""
    ones = np.ones(block.shape[1])
    if sparse.issparse(block):
        parts: Any = [(slice(None), sparse.csr_array(block, dtype=FLOAT64))]
    else:
        parts = ((rows, tile.astype(FLOAT64, copy=False)) for rows, tile in tiles(block))
    for rows, part in parts:
        totals = part @ ones
        require_finite(totals)
        yield rows, part, np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)


class _OnCounts:
    accepts_sparse = checks_values = True


@dataclass(frozen=True)
class _Sums(_OnCounts):
    """Gives the column totals, and the sum of ``outer(row, row) / total`` or just its diagonal."""

    whole_matrix: bool

    def __call__(self, block: Any, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _check_counts(block, numbers)
        width = block.shape[1]
        sums, products = np.zeros(width), np.zeros((width, width) if self.whole_matrix else width)
        for _, part, inverses in _parts(block):
            sums += np.ones(len(inverses)) @ part
            if not self.whole_matrix:
                products += inverses @ (part * part)
            elif sparse.issparse(part):
                products += (part.T @ (sparse.diags_array(inverses) @ part)).toarray()
            else:
                scaled = block_buffer((tile_rows(block), width), FLOAT64)[: len(part)]
                add_gram(np.multiply(part, np.sqrt(inverses)[:, None], out=scaled), products)
        return sums, np.triu(products) + np.triu(products, 1).T if self.whole_matrix else products


@dataclass(frozen=True, eq=False)
class _Product(_OnCounts):
    vector: np.ndarray

    def __call__(self, block: Any) -> np.ndarray:
        terms = ((part @ self.vector * inverses) @ part for _, part, inverses in _parts(block))
        return sum(terms, np.zeros(len(self.vector)))


@dataclass(frozen=True, eq=False)
class _Coordinates(_OnCounts):
    standard: np.ndarray

    def __call__(self, block: Any, out: np.ndarray, numbers: np.ndarray) -> None:
        _check_counts(block, numbers)
        for rows, part, inverses in _parts(block):
            out[rows] = part @ self.standard * inverses[:, None]
