"""Fewer columns by chance: random projection and variable sampling (thesis 5.3.3)."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state

from hdmv.dtypes import output_dtype
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.columns import is_small
from hdmv.engine.reduction import ColumnSample, GaussianMatrix, Reduction, SignMatrix
from hdmv.estimators.base import Estimator, check_choice, check_count, check_range
from hdmv.io.readers import open_source
from hdmv.io.source import Source

KINDS = ("gaussian", "sparse")
_LEAST_NONZEROS = 8


class BaseReduction(TransformerMixin, Estimator):
    """A random linear map that is drawn from the data's shape alone."""

    random_state: Any
    n_components_: int

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _draw(self, n_rows: int, n_columns: int, seed: int) -> None:
        raise NotImplementedError

    def _reduction(self) -> Reduction:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the map for data of this shape. Stored or large data are not read.

        Parameters
        ----------
        X : array, sparse matrix, Dask array, Zarr array or path, of shape (n, d)
        y : ignored

        Returns
        -------
        self
        """
        job = self._job()
        with self._fitting():
            source = self._open_training(X)
            self._draw(source.shape[0], source.shape[1], _seed(self.random_state))
            if is_small(source):  # Finding NaN now costs nothing.
                reduce_rows(source, len, job)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Draw the map and apply it to ``X``. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source).transform(source)

    def transform(self, X: Any) -> Any:
        """Map rows to ``n_components_`` columns.

        Parameters
        ----------
        X : array, sparse matrix, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array
            In memory if ``X`` is, else lazy.
        """
        source = self._open(X)
        return source.restore(self._apply(source), list(self.get_feature_names_out()))

    def _apply(self, source: Source) -> Any:
        return self._reduction().apply(source, self._job())

    def _input_names(self, input_features: Any) -> np.ndarray:
        self._require_fitted()
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))


class RandomProjection(BaseReduction):
    """Multiply rows by a random matrix, which nearly keeps the distances between them.

    The matrix is made again from its seed, a tile at a time, and is never held whole.

    Parameters
    ----------
    n_components : int or "auto", default "auto"
        The number of output columns. By default it is the Johnson-Lindenstrauss size for ``eps``
        and the number of rows in `fit`.
    eps : float, default 0.1
        With "auto", the share by which a squared distance may change.
    kind : {"gaussian", "sparse"}, default "gaussian"
        A sparse matrix is much faster. It sends each input column to the same number of outputs,
        with random signs, so it also keeps the distances between sparse rows.
    density : float, optional
        The share of the sparse matrix's entries that are not 0. By default each input column has
        ``sqrt(n_components) / 2`` entries, and at least 8.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        With "omit", rows with NaN or infinity come out as NaN.
    random_state : int, optional
        The seed. With the same seed, chunking does not change the matrix.

    Attributes
    ----------
    n_components_ : int
    seed_ : int
        What the matrix is made from.
    n_nonzero_ : int or None
        The sparse matrix's entries for each input column.
    """

    def __init__(
        self,
        n_components: int | str | None = "auto",
        *,
        eps: float = 0.1,
        kind: str = "gaussian",
        density: float | None = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.n_components, self.eps, self.kind, self.density = n_components, eps, kind, density
        self.memory, self.nan_policy, self.random_state = memory, nan_policy, random_state

    def _draw(self, n_rows: int, n_columns: int, seed: int) -> None:
        check_choice("kind", self.kind, KINDS)
        width: Any = self.n_components
        if width in ("auto", None):
            width = self._safe_width(n_rows, n_columns)
        check_count("n_components", width)
        count = max(_LEAST_NONZEROS, math.ceil(math.sqrt(width) / 2))
        if self.density is not None:
            check_range("density", self.density, 0, 1)
            if self.kind != "sparse":
                raise ValueError("density applies to kind='sparse' alone.")
            count = max(1, round(self.density * width))
        self.n_components_, self.seed_ = int(width), seed
        self.n_nonzero_ = int(min(count, width)) if self.kind == "sparse" else None

    def _safe_width(self, n_rows: int, n_columns: int) -> int:
        check_range("eps", self.eps, 0, 1, ends=False)
        # The bound of Dasgupta and Gupta (2003), rounded down as in scikit-learn.
        width = int(4 * math.log(max(2, n_rows)) / (self.eps**2 / 2 - self.eps**3 / 3))
        if width > n_columns:
            raise ValueError(
                f"Keeping the distances between {n_rows:,} rows within eps = {self.eps:g} takes "
                f"{width:,} components, and the data have only {n_columns:,} columns. Raise eps, "
                "or give the number of components."
            )
        return width

    def _reduction(self) -> Reduction:
        if self.n_nonzero_ is None:
            return GaussianMatrix(self.n_components_, self.seed_)
        return SignMatrix(self.n_components_, self.seed_, self.n_nonzero_)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the output's columns ``rp0, rp1, ...``."""
        self._require_fitted()
        if input_features is not None:
            self._input_names(input_features)
        return np.array([f"rp{i}" for i in range(self.n_components_)], dtype=object)


class VariableSampler(BaseReduction):
    """Keep a random sample of the columns, in their order.

    Sparse input in memory gives sparse output.

    Parameters
    ----------
    n_components : int
        The number of columns to keep.
    rescale : bool, default False
        Whether to multiply by ``sqrt(d / n_components)``, which keeps squared distances on average.
    memory, nan_policy, random_state
        As in `RandomProjection`.

    Attributes
    ----------
    columns_ : ndarray of shape (n_components,)
        The positions of the kept columns.
    n_components_ : int
    """

    def __init__(
        self,
        n_components: int,
        *,
        rescale: bool = False,
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.n_components, self.rescale = n_components, rescale
        self.memory, self.nan_policy, self.random_state = memory, nan_policy, random_state

    def _draw(self, n_rows: int, n_columns: int, seed: int) -> None:
        check_count("n_components", self.n_components)
        check_choice("rescale", self.rescale, (False, True))
        if self.n_components > n_columns:
            raise ValueError(
                f"Cannot sample {self.n_components:,} columns from data with {n_columns:,} "
                "feature(s). Ask for fewer components."
            )
        drawn = np.random.default_rng(seed).choice(n_columns, self.n_components, replace=False)
        self.columns_, self.n_components_ = np.sort(drawn), int(self.n_components)

    def _reduction(self) -> ColumnSample:
        factor = math.sqrt(self.n_features_in_ / self.n_components_) if self.rescale else 1.0
        return ColumnSample(self.n_components_, self.columns_, factor)

    def _apply(self, source: Source) -> Any:
        if source.sparse and not source.lazy:
            rows = source.read(slice(0, source.shape[0]))
            if np.isfinite(rows.data).all():
                picked = rows[:, self.columns_].astype(output_dtype(source.dtype))
                return picked * self._reduction().factor
        return super()._apply(source)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Give the names of the kept columns."""
        self._require_fitted()
        if input_features is None and "feature_names_in_" not in vars(self):
            return np.array([f"x{i}" for i in self.columns_], dtype=object)
        return self._input_names(input_features)[self.columns_]
