"""The ``gram`` route's passes: the exact spectrum from the N x N products of the rows.

One pass serves data whose Gram matrix proves its own accuracy. Other data take a pass for the
rank, which comes from the standardised columns, and more while small directions are unresolved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hdmv.dtypes import FLOAT32, FLOAT64, output_dtype, relative_rounding
from hdmv.engine.columns import located_error
from hdmv.engine.covariance import LARGEST_ORDER
from hdmv.engine.gram_spectrum import GramFactors, GramSpectrum
from hdmv.engine.gram_training import TrainingRows, View
from hdmv.engine.plan import BLOCK_BYTES, Job, size_text
from hdmv.engine.spectrum import Request, require_rows
from hdmv.engine.step import non_finite_cells
from hdmv.io.source import Source
from hdmv.kernels import rounding, wide
from hdmv.spectral import decompose

# The Gram matrices, their eigenvectors with LAPACK's workspace, and the model's factors.
_MATRICES_IN_A_FIT, _VECTORS_IN_A_FIT, _MATRICES_IN_A_TASK = 10, 10, 4
# Below this many multiplications, float32 would not repay its pilot.
_FLOAT32_WORK = 3e8
_FLOAT32_TOLERANCE, _FLOAT32_CONDITION, _FLOAT32_RANGE = 2.5e-4, 1e4, 1e12
_PILOT_COLUMNS_PER_ROW, _PILOTS_PER_PASS = 4, 4
# Each pass resolves about six more decades of the singular values.
_MOST_REFINEMENTS = 60


def memory_needed(shape: tuple[int, ...]) -> int:
    """Give the bytes that this route needs for data of this shape."""
    return 8 * (_MATRICES_IN_A_FIT * shape[0] ** 2 + _VECTORS_IN_A_FIT * shape[1])


def obstacle(shape: tuple[int, ...], job: Job) -> str | None:
    """Say why this route cannot take data of this shape, if it cannot."""
    needed = memory_needed(shape)
    matrices = f"{size_text(needed)} for its {shape[0]:,} x {shape[0]:,} matrices"
    if shape[0] > LARGEST_ORDER:
        return (
            f"The gram route would need {matrices}, and LAPACK's 32-bit workspace limits it to "
            f"{LARGEST_ORDER:,} rows."
        )
    if needed > job.memory:
        return (
            f"The gram route needs {matrices} and {shape[1]:,} columns, and the memory budget is "
            f"{size_text(job.memory)}. Set memory='{math.ceil(needed / 1e8) / 10:g}GB'."
        )
    return None


def fit(source: Source, job: Job, request: Request) -> GramSpectrum:
    """Find the spectrum of a source from the products of its rows."""
    per_task = 8 * _MATRICES_IN_A_TASK * source.shape[0] ** 2 + 4 * BLOCK_BYTES
    job = replace(job, threads=max(1, min(job.threads, job.memory // (2 * per_task))))
    training = TrainingRows(source, job)
    survey = _Survey(training, request.standardize)
    if job.nan_policy == "omit":
        complete = training.total(survey, "complete_rows", job, "Checking", merge=np.logical_and)
        training.keep(None if complete.all() else np.flatnonzero(complete))
        require_rows(training.n, request.ddof)
    factors = _fit_in_float32(survey, job) or _fit_in_float64(survey, job)
    return GramSpectrum(factors, request.ddof, job)


@dataclass(frozen=True, eq=False)
class _Found:
    """The products of the rows over some columns, and the facts of each of those columns."""

    products: np.ndarray
    #: The probes times the same products in float64.
    probed: np.ndarray
    #: For each tile: the mean, the squared deviations, their share from rounding, the digest.
    columns: tuple[tuple[np.ndarray, ...], ...]

    def __add__(self, other: _Found) -> _Found:
        products = np.add(self.products, other.products, dtype=FLOAT64)
        return _Found(products, self.probed + other.probed, self.columns + other.columns)


@dataclass(frozen=True, eq=False)
class _Survey:
    """The first pass. With probes its products are float32, and the probes measure their error."""

    training: TrainingRows
    standardize: bool
    probes: np.ndarray | None = None
    #: A pilot reads only the columns before this one.
    stop: float = np.inf

    def complete_rows(self, blocks: list[slice]) -> np.ndarray:
        complete = np.ones(self.training.n, bool)
        for columns in blocks:
            complete[non_finite_cells(self.training.block(columns))[0]] = False
        return complete

    def products(self, blocks: list[slice]) -> _Found:
        n = self.training.n
        total = np.zeros((n, n), FLOAT64 if self.probes is None else FLOAT32)
        probed = np.zeros((2, n))
        facts = [each for columns in blocks for each in self._add(columns, total, probed)]
        return _Found(total, probed, tuple(facts))

    def _add(self, columns: slice, total: np.ndarray, probed: np.ndarray) -> Iterator[Any]:
        training = self.training
        block = training.block(slice(columns.start, min(columns.stop, self.stop)))
        for _, values in wide.column_tiles(block, training.tile_width()):
            mean, squares = values.moments()
            if not np.isfinite(mean).all():
                raise located_error(block, slice(0, training.n), columns, training.names)
            noise = _rounding_squares(values, mean, squares, training)
            weights = _weights(squares, squares > noise, self.standardize)
            tile, digest = values.centred(mean, weights, total.dtype, training.marks)
            wide.add_row_products(tile, total)
            if self.probes is not None:
                wide.add_probed_products(tile, self.probes, probed)
            yield mean, squares, noise, digest


def _rounding_squares(values: Any, mean: Any, squares: Any, training: TrainingRows) -> np.ndarray:
    """Bound the part of each column's squared deviations that storing it added."""
    n_rows, dtype = training.n, training.source.dtype
    spacing, variance = np.full(len(mean), relative_rounding(dtype)), squares / n_rows
    if dtype.kind == "f" and dtype.itemsize >= 8:
        is_far = np.abs(mean) > rounding.OFFSET_THAT_MATTERS * np.sqrt(variance)
        if len(far := np.flatnonzero(is_far & (variance > 0))):
            verdicts = np.zeros(len(far), np.uint8)
            rounding.judge_columns(values.picked(far), np.arange(len(far)), verdicts)
            spacing[far[verdicts == rounding.WAS_FLOAT32]] = relative_rounding(FLOAT32)
    return n_rows * ((spacing * mean) ** 2 + spacing**2 * variance) / 12


def _weights(squares: np.ndarray, varying: np.ndarray, standardize: bool) -> np.ndarray:
    """Give the factors that set constant columns aside, and may give the rest unit length."""
    return varying / np.sqrt(np.where(varying, squares, 1.0)) if standardize else varying * 1.0


@dataclass(frozen=True, eq=False)
class _Columns:
    """What the first pass found of each column."""

    survey: _Survey
    squares: np.ndarray
    #: The part of those squared deviations that rounding may have added.
    noise: np.ndarray
    varying: np.ndarray
    #: The share of each varying column's variance that rounding alone could explain.
    floor: np.ndarray

    @classmethod
    def of(cls, survey: _Survey, found: _Found) -> _Columns:
        training = survey.training
        training.mean, squares, noise, training.digest = (
            np.concatenate([tile[i] for tile in found.columns]) for i in range(4)
        )
        varying = decompose.varying_columns(squares, noise)
        floor = decompose.noise_floor(noise, training.n) * varying / np.where(varying, squares, 1)
        return cls(survey, squares, noise, varying, floor)

    def weights(self, standardize: bool) -> np.ndarray:
        return _weights(self.squares, self.varying, standardize)

    def direct(self, values: np.ndarray, vectors: np.ndarray, precision: str) -> GramFactors | None:
        """Give the factors, if the Gram matrix's eigenvalues prove their accuracy and full rank."""
        view = View(self.weights(self.survey.standardize))
        squares = (self.squares * view.weights**2)[self.varying]
        if not decompose.proves_rank(values[:-1], squares, self.floor.max() * squares.max()):
            return None
        singular, left = np.sqrt(values[:-1]), vectors[:, :-1]
        to_axes = left / singular
        return self.factors(singular, left, left, view, to_axes, view, None, precision)

    def factors(self, *parts: Any) -> GramFactors:
        return GramFactors(self.survey.training, self.survey.standardize, *parts)


def _fit_in_float32(survey: _Survey, job: Job) -> GramFactors | None:
    """Give the factors from float32 products, or None unless their measured error is harmless."""
    training = survey.training
    n, width = training.n, training.source.shape[1]
    n_pilot = _PILOT_COLUMNS_PER_ROW * n
    if output_dtype(training.source.dtype) != FLOAT32 or n * n * width < _FLOAT32_WORK:
        return None
    if training.source.sparse or width < _PILOTS_PER_PASS * n_pilot:
        return None
    survey = replace(survey, probes=np.random.default_rng(0).standard_normal((2, n)))
    sample = training.total(replace(survey, stop=n_pilot), "products", job, "Sampling")
    pilot = _mirrored(sample.products)
    if not np.isfinite(pilot).all():
        return None
    values = np.linalg.eigvalsh(_centred(pilot))
    if not values[1] > values[-1] / _FLOAT32_CONDITION:
        return None
    found = training.total(survey, "products", job, "Fitting")
    columns, products = _Columns.of(survey, found), _mirrored(found.products)
    spread = np.sqrt(columns.squares.max() / n)
    if not (np.isfinite(products).all() and 1 / _FLOAT32_RANGE < spread < _FLOAT32_RANGE):
        return None
    factors = columns.direct(*_eigen(_centred(products)), "float32")
    if factors is None:
        return None
    # With E the error and W the whitener, |W'EW| <= |W'E|_F |W|, and probes estimate that norm.
    error = (survey.probes @ products - found.probed) @ factors.to_axes
    off_white = np.linalg.norm(error, axis=1).max() / factors.singular_values[-1]
    return factors if off_white <= _FLOAT32_TOLERANCE else None


def _fit_in_float64(survey: _Survey, job: Job) -> GramFactors:
    training = survey.training
    found = training.total(survey, "products", job, "Fitting")
    columns, gram = _Columns.of(survey, found), _centred(_mirrored(found.products))
    del found
    if not np.isfinite(gram).all():
        raise ValueError("The values are too large to square in float64. Scale the data down.")
    pairs = _eigen(gram)
    if factors := columns.direct(*pairs, "float64"):
        return factors

    view, standard = (View(columns.weights(scaled)) for scaled in (survey.standardize, True))
    if not survey.standardize:
        del pairs
        pairs = _eigen(_centred(_products(training, standard, job, "Finding the rank")))
    strengths, span = _significant(*pairs, columns, job)
    del pairs
    if survey.standardize:
        values, left = strengths, span
    else:
        values, left = _eigen(span.T @ gram @ span)
        left = span @ left
    if values[-1] > values[0] / decompose.DIRECT_CONDITION:
        singular = np.sqrt(values)
        to_axes = left / singular
    else:
        singular, left, view, to_axes = _refined(training, View(view.weights, left), job)

    # Projecting rows on the axes gives the training rows these scores, rounding included.
    scores = gram @ (left / singular**2)
    if np.linalg.norm(scores.T @ scores - np.eye(len(singular))) <= decompose.PROJECTION_TOLERANCE:
        scores += left - span @ (span.T @ scores)
        dual, to_scores = view, None
    else:
        scores, dual, to_scores = left, standard, (span / strengths) @ (span.T @ left)
    factors = columns.factors(singular, left, scores, view, to_axes, dual, to_scores, "float64")
    if len(singular) == training.n - 1:
        return factors
    # The products cannot show what is under their own rounding, so that part is predicted.
    measured = gram.trace() - singular @ singular
    resolution = training.n * relative_rounding(FLOAT64) * gram.trace()
    predicted = columns.noise @ view.weights**2
    return replace(factors, outside_squares=max(measured * (measured > resolution), predicted))


def _significant(
    values: np.ndarray, vectors: np.ndarray, columns: _Columns, job: Job
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the standardised columns' eigenpairs that are more than rounding."""
    kept = values > decompose.RANK_TOLERANCE * values[0]
    doubtful = kept & (values <= columns.floor.max())
    if doubtful.any():
        # The floor of a direction is that of the columns, weighted by its squared eigenvector.
        view = View(columns.weights(True) * np.sqrt(columns.floor), vectors[:, doubtful])
        noise = _products(columns.survey.training, view, job, "Finding the rank").diagonal()
        kept[doubtful] = values[doubtful] ** 2 > noise
    if not kept.any():
        raise ValueError("The data have no variance beyond the rounding of their dtype.")
    span = vectors[:, kept]
    return values[kept], span - span.mean(axis=0)


def _refined(training: TrainingRows, view: View, job: Job) -> tuple[Any, Any, View, Any]:
    """Rotate the rows until they are nearly orthogonal, so that each is measured on its own scale.

    Gives the singular values, the left vectors, the last view, and the map from it to the axes.
    """
    for _ in range(_MOST_REFINEMENTS):
        products = _products(training, view, job, "Refining")
        singular, turn, to_axes, is_resolved = decompose.graded(products)
        left = view.rotation @ turn
        if is_resolved:
            return singular, left, view, to_axes
        view = View(view.weights, left)
    raise ValueError("The columns' units differ too much to resolve. Set standardize=True.")


@dataclass(frozen=True, eq=False)
class _Products:
    training: TrainingRows
    view: View

    def products(self, blocks: list[slice]) -> np.ndarray:
        training, view = self.training, self.view
        order = training.n if view.rotation is None else view.rotation.shape[1]
        total = np.zeros((order, order))
        for columns in blocks:
            for _, tile in training.tiles(columns, view, FLOAT64):
                wide.add_row_products(tile, total)
        return total


def _products(training: TrainingRows, view: View, job: Job, label: str) -> np.ndarray:
    return _mirrored(training.total(_Products(training, view), "products", job, label))


def _mirrored(upper: np.ndarray) -> np.ndarray:
    return np.add(upper, np.triu(upper, 1).T, dtype=FLOAT64)


def _centred(gram: np.ndarray) -> np.ndarray:
    """Remove the means of thin sparse columns, and the rounding of all other means."""
    means = gram.mean(axis=0)
    return gram - means - (means - means.mean())[:, None]


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1].copy(), vectors[:, ::-1].copy()
