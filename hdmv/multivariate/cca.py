"""Canonical correlation analysis, in closed form from the joint moments."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from hdmv.buffers import block_buffer
from hdmv.dtypes import output_dtype, relative_rounding
from hdmv.engine.blocks import as_dask, map_rows, reduce_rows
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Footprint, Job
from hdmv.engine.routes import find_spectrum
from hdmv.engine.spectrum import Request, require_rows
from hdmv.engine.step import non_finite_cells, non_finite_error
from hdmv.estimators.base import check_choice, check_count
from hdmv.io.readers import open_array, open_source
from hdmv.io.source import ArraySource, RowNumbers, Source
from hdmv.kernels.affine import AffineMap
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import NonFiniteError
from hdmv.multivariate.base import (
    Transformer,
    largest_entry_signs,
    linear_map,
    require_covariance,
    restored,
)
from hdmv.multivariate.leading import leading_whitener
from hdmv.multivariate.rows import add_each, dense, open_weights, require_room_for_rows

_TIE, _LEAST_OVERLAP = 1e-8, 1e-6


class CCA(RegressorMixin, MultiOutputMixin, Transformer):
    """Canonical correlation analysis of two sets of columns, from one pass over both.

    Parameters
    ----------
    n_components : int, default 2
        The number of pairs of canonical variates.
    scale : bool, default True
        Whether the weights refer to standardised columns.
    max_iter, tol, copy
        Accepted as in scikit-learn. The solution is the exact limit of its iteration, and the
        input is never changed.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    correlations_ : ndarray of shape (n_components,)
        The canonical correlations, in falling order.
    x_weights_, x_loadings_, x_rotations_ : ndarray of shape (d, n_components)
    y_weights_, y_loadings_, y_rotations_ : ndarray of shape (n_targets, n_components)
    coef_ : ndarray of shape (n_targets, d)
    intercept_ : ndarray of shape (n_targets,)
    n_iter_ : list of int
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        scale: bool = True,
        max_iter: int = 500,
        tol: float = 1e-6,
        copy: bool = True,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_components, self.scale = n_components, scale
        self.max_iter, self.tol, self.copy = max_iter, tol, copy
        self.memory, self.nan_policy = memory, nan_policy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags

    def _check_parameters(self) -> None:
        check_count("n_components", self.n_components)
        check_choice("scale", self.scale, (False, True))

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        y = open_array(y)
        self._predict_1d_, targets = len(y.shape) == 1, _as_columns(y)
        (n_rows, width), n_targets = data.shape, targets.shape[1]
        require_rows(n_rows, 1)
        if self.n_components > (most := min(n_rows, width, n_targets)):
            raise ValueError(
                f"n_components is {self.n_components}, but {n_rows} rows of {width} feature(s) "
                f"and {n_targets} target(s) allow at most {most}."
            )
        self._target_names_ = None if targets.columns is None else list(targets.columns)
        sides = _sides_from_rows if n_rows < max(width, n_targets) else _sides_from_moments
        self._solve(*sides(data, targets, job, Request(standardize=bool(self.scale))))

    def _solve(self, x: _Side, y: _Side, white_cross: np.ndarray) -> None:
        left, correlations, right = np.linalg.svd(white_cross, full_matrices=False)
        count = min(self.n_components, len(correlations))
        if count < self.n_components:
            message = f"The ranks of X and y allow {count} component(s). The others are zero."
            warnings.warn(message, stacklevel=4)
        _break_ties(left, correlations, right, y.loadings, count)
        x_parts, y_parts = x.deflated(left[:, :count]), y.deflated(right[:count].T)
        signs, padding = largest_entry_signs(x_parts[0]), (0, self.n_components - count)
        self.x_weights_, self.x_rotations_, self.x_loadings_ = (
            np.pad(part * signs, ((0, 0), padding)) for part in x_parts
        )
        self.y_weights_, self.y_rotations_, self.y_loadings_ = (
            np.pad(part * signs, ((0, 0), padding)) for part in y_parts
        )
        self.correlations_ = np.pad(np.minimum(correlations[:count], 1), padding)
        self.x_mean_, self.x_std_ = x.mean, x.scale
        self.intercept_, self.y_std_ = y.mean, y.scale
        self.coef_ = (self.y_loadings_ * y.scale[:, None]) @ self.x_rotations_.T / x.scale
        self.n_iter_, self._n_features_out = [1] * count, self.n_components

    def _projection(self) -> Any:
        return linear_map(self.x_mean_, self.x_rotations_ / self.x_std_[:, None])

    def _open_targets(self, y: Any) -> Source:
        targets = _as_columns(open_array(y))
        if self._target_names_ is not None and len(self._target_names_) > 1:
            targets = targets.with_columns(self._target_names_)
        if targets.shape[1] != len(self.intercept_):
            raise ValueError(
                f"y has {targets.shape[1]} columns, but the fit had {len(self.intercept_)}."
            )
        return targets

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and give the canonical variates of ``X`` and of ``y``."""
        return self.fit(X, y).transform(X, y)

    def transform(self, X: Any, y: Any = None, copy: bool = True) -> Any:
        """Give the canonical variates of ``X``, or with ``y`` a pair. Lazy input stays lazy."""
        x_scores = self._components(X)
        if y is None:
            return x_scores
        targets = self._open_targets(y)
        projection = linear_map(self.intercept_, self.y_rotations_ / self.y_std_[:, None])
        y_scores = projection(targets, self._job())
        return x_scores, restored(targets, y_scores, self.get_feature_names_out())

    def inverse_transform(self, X: Any, y: Any = None) -> Any:
        """Map variates back to the units of ``X``, or with ``y`` give a pair."""
        self._require_fitted()
        names = getattr(self, "feature_names_in_", None)
        rows = self._rebuilt(X, self.x_loadings_.T * self.x_std_, self.x_mean_, names)
        if y is None:
            return rows
        names = [f"y{i}" for i in range(len(self.intercept_))]
        return rows, self._rebuilt(y, self.y_loadings_.T * self.y_std_, self.intercept_, names)

    def _regression(self) -> AffineMap:
        return AffineMap(self.x_mean_, self.coef_.T, self.intercept_)

    def predict(self, X: Any, copy: bool = True) -> Any:
        """Predict ``y`` from the variates of ``X``. The result is lazy if ``X`` is."""
        source, n_targets = self._open(X), len(self.intercept_)
        predicted = map_rows(source, self._regression(), self._job(), (n_targets,), np.float64)
        if self._predict_1d_:
            return restored(source, predicted[:, 0])
        return restored(source, predicted, [f"y{i}" for i in range(n_targets)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the R-squared of `predict`, averaged over the targets, in one pass."""
        source, job = self._open(X), self._job()
        along = [self._open_targets(y), RowNumbers(source.shape[0]), *open_weights(sample_weight)]
        errors = _SquaredErrors(self._regression(), job.nan_policy)
        weight, sums, squares, residual = reduce_rows(
            source, errors, job, merge=add_each, along=along
        )
        total = squares - sums**2 / weight
        unexplained = np.divide(residual, total, out=1.0 * (residual > 0), where=total > 0)
        return float(1 - unexplained.mean())


class _Side:
    """One of the two sets of columns."""

    def __init__(self, name: str, data: Source | Moments, job: Job, request: Request) -> None:
        spectrum: Any
        try:
            if isinstance(data, Moments):
                spectrum = CovarianceSpectrum(data, request)
            else:
                spectrum = find_spectrum(data, job, request)
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from error
        self.mean = spectrum.mean
        self.scale = np.ones(len(self.mean)) if spectrum.scale is None else spectrum.scale
        self.whitener, self.loadings = leading_whitener(spectrum, spectrum.rank, job)
        self.from_raw = self.whitener / self.scale[:, None]

    def deflated(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the weights, rotations and loadings of variates, from their white directions.

        Deflating by one variate after another makes the weights orthonormal, as QR does.
        """
        unit_variates = self.whitener @ directions
        weights, triangle = np.linalg.qr(unit_variates)
        lengths = np.abs(triangle.diagonal())
        loadings = self.loadings @ directions * lengths
        return weights * np.sign(triangle.diagonal()), unit_variates / lengths, loadings


def _sides_from_moments(
    data: Source, targets: Source, job: Job, request: Request
) -> tuple[_Side, _Side, np.ndarray]:
    """Give both sides, and the covariances between their white scores."""
    (n_rows, width), both = data.shape, data.shape[1] + targets.shape[1]
    require_covariance((n_rows, both), job)
    joint = reduce_rows(
        data,
        _JointMoments(job.nan_policy),
        job,
        along=[targets, RowNumbers(n_rows)],
        footprint=Footprint(per_row=8 * both, per_task=24 * both**2),
        label="Fitting",
    )
    require_rows(joint.n, 1)

    def moments(columns: slice, source: Source) -> Moments:
        return replace(
            joint,
            mean=joint.mean[columns],
            scatter=joint.scatter[columns, columns],
            spacing=relative_rounding(source.dtype),
            verdicts=joint.verdicts[columns],
        )

    x = _Side("X", moments(slice(width), data), job, request)
    y = _Side("y", moments(slice(width, None), targets), job, request)
    return x, y, x.from_raw.T @ joint.covariance()[:width, width:] @ y.from_raw


def _sides_from_rows(
    data: Source, targets: Source, job: Job, request: Request
) -> tuple[_Side, _Side, np.ndarray]:
    """Give the same for wide data, whose rows are smaller than their covariance."""
    n_rows = data.shape[0]
    require_room_for_rows((n_rows, data.shape[1] + targets.shape[1]), job)
    function = partial(_complete_pairs, nan_policy=job.nan_policy)
    pairs = reduce_rows(data, function, job, along=[targets, RowNumbers(n_rows)])
    x_rows, y_rows = map(np.concatenate, zip(*pairs, strict=True))
    require_rows(len(x_rows), 1)
    x = _Side("X", ArraySource(x_rows), job, request)
    y = _Side("y", ArraySource(y_rows), job, request)
    x_scores, y_scores = (x_rows - x.mean) @ x.from_raw, (y_rows - y.mean) @ y.from_raw
    return x, y, x_scores.T @ y_scores / (len(x_rows) - 1)


def _complete_pairs(block: np.ndarray, targets: Any, numbers: Any, nan_policy: str) -> list[Any]:
    targets = dense(targets)
    kept = _complete_targets(targets, numbers, nan_policy)
    return [(block[kept], targets[kept])]


def _break_ties(
    left: np.ndarray, correlations: np.ndarray, right: np.ndarray, loadings: np.ndarray, count: int
) -> None:
    """Turn equally correlated variates towards the first column of y that they overlap.

    That is where scikit-learn's iteration starts and stays. Rounding would otherwise choose.
    """
    for first in np.flatnonzero(np.diff(correlations[: count + 1]) > -_TIE):
        tied = slice(first, np.count_nonzero(correlations > correlations[first] - _TIE))
        overlaps = loadings @ right[tied].T
        squares = np.vecdot(overlaps, overlaps)
        column = np.argmax(squares > _LEAST_OVERLAP**2 * np.vecdot(loadings, loadings))
        turn = np.linalg.qr(overlaps[column, :, None], mode="complete").Q
        left[:, tied], right[tied] = left[:, tied] @ turn, turn.T @ right[tied]


def _as_columns(y: Source) -> Source:
    if len(y.shape) != 1:
        return open_source(y)
    if isinstance(y, ArraySource):
        return open_source(y.values[:, None])
    return open_source(as_dask(y, Job.of())[:, None])


def _complete_targets(targets: np.ndarray, numbers: np.ndarray, nan_policy: str) -> np.ndarray:
    """Mark the rows whose targets are finite, or raise the error that names one that is not."""
    rows, columns = non_finite_cells(targets)
    if len(rows) and nan_policy != "omit":
        error = non_finite_error(targets[rows[0], columns[0]], numbers[rows[0]], columns[0], None)
        raise ValueError(f"In y: {error}")
    return np.bincount(rows, minlength=len(targets)) == 0


@dataclass(frozen=True)
class _JointMoments:
    nan_policy: str
    checks_values = True

    def __call__(self, block: np.ndarray, targets: Any, numbers: np.ndarray) -> Moments:
        targets = dense(targets)
        dtype = np.promote_types(output_dtype(block.dtype), output_dtype(targets.dtype))
        joined = block_buffer((len(block), block.shape[1] + targets.shape[1]), dtype)
        np.concatenate([block, targets], axis=1, out=joined)
        try:
            return block_moments(joined)
        except NonFiniteError:
            return block_moments(joined[_complete_targets(targets, numbers, self.nan_policy)])


@dataclass(frozen=True, eq=False)
class _SquaredErrors:
    regression: AffineMap
    nan_policy: str

    def __call__(
        self, block: np.ndarray, targets: Any, numbers: np.ndarray, weights: Any = None
    ) -> tuple[Any, ...]:
        targets = dense(targets)
        kept = _complete_targets(targets, numbers, self.nan_policy)
        weights = (np.ones(len(block)) if weights is None else weights)[kept]
        predicted = np.empty(targets.shape)
        self.regression(block, predicted)
        centred, errors = targets[kept] - self.regression.offset, (targets - predicted)[kept]
        return weights.sum(), weights @ centred, weights @ centred**2, weights @ errors**2
