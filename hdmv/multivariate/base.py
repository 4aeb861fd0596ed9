"""What the classical tools share: the steps of a fit, and linear maps of rows."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from hdmv.engine import covariance
from hdmv.engine.linear import MatrixOperator
from hdmv.engine.plan import Job, size_text
from hdmv.engine.spectrum import require_rows
from hdmv.estimators.base import Estimator
from hdmv.io.readers import is_instance, open_source
from hdmv.io.source import Source
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.blas import blas_threads_for
from hdmv.kernels.moments import Moments


class UnsupportedError(NotImplementedError, ValueError):
    """Options that do not go together. It is also the error that scikit-learn raises for them."""


def require_memory(what: str, n_bytes: int, job: Job, advice: str = "") -> None:
    """Refuse something that must be held whole and does not fit the budget."""
    if n_bytes > job.memory:
        raise ValueError(
            f"{what} would need {size_text(n_bytes)} of memory, and the budget is "
            f"{size_text(job.memory)}. Raise memory{advice}."
        )


def require_covariance(shape: tuple[int, ...], job: Job) -> None:
    """Refuse, before reading, data too short or too wide for a covariance matrix."""
    require_rows(shape[0], 1)
    if reason := covariance.obstacle(shape, job):
        raise ValueError(reason)


def largest_entry_signs(vectors: np.ndarray) -> np.ndarray:
    """Give the sign for each column that makes its largest entry positive."""
    largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
    return np.where(largest < 0, -1.0, 1.0)


def restored(source: Source, result: Any, names: Any = None) -> Any:
    """Give a result its input's layout. A pandas table gives an array, as in scikit-learn."""
    labelled = source.restore(result, None if names is None else list(names))
    is_table = any(is_instance(labelled, "pandas", kind) for kind in ("DataFrame", "Series"))
    return result if is_table else labelled


class Tool(Estimator):
    """A classical tool. A subclass implements `_check_parameters` and `_fit`."""

    #: Whether `fit` may be given `Moments` in place of data.
    _takes_moments = False

    def _check_parameters(self) -> None:
        raise NotImplementedError

    def _fit(self, data: Any, y: Any, job: Job) -> None:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to data of any size.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)
            Rows are observations.
        y : array, Dask array, Zarr array or path, with n rows
            The labels of a classifier, or the second set of variables of `CCA`, chunked in any
            way. Other tools ignore it.

        Returns
        -------
        self
        """
        self._check_parameters()
        name = type(self).__name__
        if y is None and self.__sklearn_tags__().target_tags.required:
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        with self._fitting():
            if not isinstance(X, Moments):
                X = self._open_training(X)
            elif self._takes_moments:
                self.n_features_in_ = len(X.mean)
            else:
                raise ValueError(f"{name} needs the rows themselves, not their moments.")
            with blas_threads_for(self.n_features_in_):
                self._fit(X, y, self._job())
        return self

    def _moments(self, data: Source | Moments, job: Job) -> Moments:
        if isinstance(data, Source):
            require_covariance(data.shape, job)
            data = covariance.moments_pass(data, job)
        require_rows(data.n, 1)
        return data


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Tool):
    """A tool that maps rows to components. A subclass implements `_projection`."""

    _n_features_out: int

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _projection(self) -> Any:
        """Give the operator from rows to components."""
        raise NotImplementedError

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and transform it. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source, y)._components(source)

    def transform(self, X: Any) -> Any:
        """Map rows to the components.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of shape (n, n_components)
            In memory if ``X`` is, else lazy. The type is float32 for float32, float16 and
            integers of up to 16 bits, else float64.
        """
        return self._components(X)

    def _components(self, X: Any) -> Any:
        source = self._open(X)
        result = self._projection()(source, self._job())
        return restored(source, result, self.get_feature_names_out())

    def _rebuilt(self, components: Any, loadings: np.ndarray, mean: np.ndarray, names: Any) -> Any:
        """Give ``components @ loadings + mean``."""
        source = open_source(components)
        self._check_width(source, len(loadings))
        inverse = linear_map(np.zeros(len(loadings)), loadings, mean)
        return restored(source, inverse(source, self._job()), names)


def linear_map(centre: np.ndarray, matrix: np.ndarray, offset: Any = None) -> MatrixOperator:
    """Give the operator ``(rows - centre) @ matrix + offset``, which works in float64."""
    return MatrixOperator(AffineMap(centre, np.ascontiguousarray(matrix), offset))
