"""K-means on data of any size, and the purity of a clustering."""

from __future__ import annotations

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning

from hdmv.engine import lloyd
from hdmv.engine.plan import Job, size_text
from hdmv.engine.progress import watch
from hdmv.engine.starts import Starts, best_start
from hdmv.engine.survey import SAMPLE_SLACK, in_memory, rows_that_fit, sample_size, survey
from hdmv.estimators.base import Estimator, check_count, check_range
from hdmv.estimators.cluster_shapes import Census, ClusterShapes, refitted, settle
from hdmv.estimators.measuring import fits_moments, fixed_seed, unfitted_copy
from hdmv.io.readers import open_source
from hdmv.io.source import ALL, ArraySource, Source
from hdmv.kernels.blas import one_blas_thread
from hdmv.kernels.extent import Extent, block_extent
from hdmv.kernels.nearest import Nearest

_SAMPLE_ROWS_PER_CLUSTER = 64
# Means need no more rows for more columns, so a Euclidean sample stops at this many values.
_MOST_SAMPLE_VALUES = 2**24
# Starts are repeated while one assignment of the sample, for each, costs this many products in all,
# or one pass over all rows.
_MOST_STARTS, _PRODUCTS_FOR_STARTS, _AGREEING_STARTS = 10, 2**28, 3
# The labels are held twice while they are joined, in at most a quarter of the budget.
_BUDGET_PER_LABEL, _MOST_LABELS = 32, 10_000_000


class KMeans(ClusterMixin, Estimator):
    """K-means: Euclidean, or with a covariance and a distance for each cluster (thesis 4.5.1).

    Parameters
    ----------
    n_clusters : int, default 8
    distance : hdmv distance, optional
        With one, the columns are scaled to [0, 1], and Euclidean K-means only gives the start.
        Each cluster then fits a copy of it. The default is plain Euclidean K-means.
    init : "k-means++" or array of shape (n_clusters, d), default "k-means++"
    n_init : int or "auto", default "auto"
        The number of k-means++ starts, which run on a sample. "auto" takes up to 10: fewer where
        the clusters and columns are many, or once three Euclidean starts agree on the best. It
        then moves single centres from crowded places to loose clusters, while that helps.
    max_iter : int, default 300
        The most steps of each stage.
    tol : float, default 1e-6
        Stop when moving the centres to their rows' means would gain this share of the inertia.
    memory : int or str, optional
        The memory budget, such as ``"2GB"``. The default is half of what there is.
    nan_policy : {"raise", "omit"}, default "raise"
        With "omit", rows with NaN or infinity are left out, and labelled -1.
    random_state : int, default 0
        The seed of the sample and the starts.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, d)
        In the data's own units.
    cluster_sizes_ : ndarray of shape (n_clusters,)
    labels_ : ndarray of shape (n,)
        Absent from saved models, and for a store of over ten million rows or whose labels would
        crowd the budget. `predict` gives them lazily.
    inertia_ : float
        The sum of the rows' squared distances to their clusters.
    n_iter_ : int
        The steps of the last stage: for a large store and no ``distance``, the passes over it.
    n_omitted_ : int
    """

    labels_: np.ndarray
    _shapes_: ClusterShapes | None
    _derived = ("labels_",)

    def __init__(
        self,
        n_clusters: int = 8,
        distance: Any = None,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-6,
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.distance, self.init = n_clusters, distance, init
        self.n_init, self.max_iter, self.tol = n_init, max_iter, tol
        self.memory, self.nan_policy, self.random_state = memory, nan_policy, random_state

    def _check_parameters(self) -> None:
        check_count("n_clusters", self.n_clusters)
        check_count("max_iter", self.max_iter)
        check_range("tol", self.tol, 0, 1)
        if self.n_init != "auto":
            check_count("n_init", self.n_init)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        template = None if self.distance is None else unfitted_copy(self.distance, self)
        with self._fitting(), one_blas_thread():
            source, job = self._open_training(X), self._job()
            start = self._given_centres()
            self._require_rows(source.shape[0])
            source = in_memory(source, job)
            extent, sample = self._sample(source, job)
            self.n_omitted_, self._shapes_ = source.shape[0] - extent.n, None
            if template is None:
                found: Any = self._fit_euclidean(source, sample, start, job)
            else:
                found = self._fit_shapes(source, sample, start, job, extent, template)
            self.cluster_sizes_, self.inertia_ = found.counts, found.inertia
            if found.labels and not self.n_omitted_:
                self.labels_ = np.concatenate(found.labels)
            elif _has_room_for_labels(source, job):
                self.labels_ = np.asarray(self._labels(source))
        if not self.cluster_sizes_.all():
            message = f"Only {np.count_nonzero(self.cluster_sizes_)} distinct clusters were found."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _given_centres(self) -> np.ndarray | None:
        shape = self.n_clusters, self.n_features_in_
        if isinstance(self.init, str) and self.init == "k-means++":
            return None
        if np.shape(self.init) != shape or not np.isfinite(np.asarray(self.init, float)).all():
            raise ValueError(f"init must be 'k-means++' or finite centres of shape {shape}.")
        return np.array(self.init, np.float64)

    def _sample(self, source: Source, job: Job) -> tuple[Extent, np.ndarray]:
        n_rows, width = source.shape
        room = rows_that_fit(width + self.n_clusters * (self.distance is not None), job)
        if room < min(n_rows, 2 * self.n_clusters):
            needed = size_text(2 * self.n_clusters * job.memory / max(room, 0.5))
            raise ValueError(
                f"Starting {self.n_clusters:,} clusters needs about {needed} of memory, and the "
                f"budget is {size_text(job.memory)}. Raise memory."
            )
        is_euclidean, seed = self.distance is None, fixed_seed(self.random_state)
        size = min(sample_size(width), _MOST_SAMPLE_VALUES // width if is_euclidean else n_rows)
        size = min(room, max(size, _SAMPLE_ROWS_PER_CLUSTER * self.n_clusters))
        extent, rows = survey(source, job, size, seed, block_extent, as_stored=is_euclidean)
        self._require_rows(min(extent.n, rows.shape[0]))
        if not np.abs([extent.low, extent.high]).max() < 1e140:
            raise ValueError("The values are too large to square in float64. Scale the data down.")
        return extent, rows.read(ALL)

    def _require_rows(self, n_rows: int) -> None:
        if n_rows < self.n_clusters:
            raise ValueError(
                f"The data have n_samples={n_rows} complete rows, fewer than "
                f"n_clusters={self.n_clusters}."
            )

    def _start(self, sample: np.ndarray, n_rows: int, job: Job) -> np.ndarray:
        most = enough = self.n_init
        is_free = isinstance(most, str) and self.distance is None
        if isinstance(most, str):
            cheap = _PRODUCTS_FOR_STARTS // (math.prod(sample.shape) * self.n_clusters)
            most = min(max(cheap, n_rows // sample.shape[0]), _MOST_STARTS)
            enough = _AGREEING_STARTS if is_free else most
        seed = fixed_seed(self.random_state)
        starts = Starts(int(most), int(enough), seed, int(self.max_iter), mends=is_free)
        return best_start(sample, self.n_clusters, starts, job)

    def _fit_euclidean(self, source: Source, sample: np.ndarray, start: Any, job: Job) -> Any:
        n_rows = source.shape[0]
        is_from_part = start is None and sample.shape[0] + self.n_omitted_ < n_rows
        start = self._start(sample, n_rows, job) if start is None else start
        is_held = isinstance(source, ArraySource) and not (source.sparse or self.n_omitted_)
        if not source.sparse and len(sample) + self.n_omitted_ == n_rows:
            assigning = lloyd.tracking(sample, start, job)
        elif is_held and n_rows <= job.memory // _BUDGET_PER_LABEL:
            assigning = lloyd.tracking(source.read(ALL), start, job)
        else:
            assigning = lloyd.passes(source, job, _has_room_for_labels(source, job))
        with assigning as assign:

            def settle(centres: np.ndarray, fully: bool) -> lloyd.Partition:
                return lloyd.lloyd(assign, centres, sample, self.max_iter if fully else 1, self.tol)

            found = settle(start, True)
            if is_from_part:
                share = sample.shape[0] / (n_rows - self.n_omitted_)
                expected = Nearest(start)(sample).inertia / share
                found = lloyd.with_far_rows(found, expected, settle, source, job)
        self.cluster_centers_, self.n_iter_ = found.centres, found.n_iter
        return found.tally

    def _fit_shapes(
        self,
        source: Source,
        sample: np.ndarray,
        start: Any,
        job: Job,
        extent: Extent,
        template: Any,
    ) -> Census:
        low, span = extent.low, np.where(extent.high > extent.low, extent.high - extent.low, 1.0)
        sample = (sample - low) / span
        start = self._start(sample, extent.n, job) if start is None else (start - low) / span
        with lloyd.tracking(sample, start, job) as assign:
            found = lloyd.lloyd(assign, start, sample, self.max_iter, self.tol)
        with watch(lambda *_: None):
            radius = found.tally.inertia / len(sample) or 1.0
            shapes = ClusterShapes(low, span, [None] * self.n_clusters, found.centres, radius)
            labels = np.concatenate(found.tally.labels)
            limits = self.max_iter, SAMPLE_SLACK * (len(sample) < extent.n)
            shapes, self.n_iter_ = settle(template, shapes, sample, labels, job, *limits)
        fitted = [model for model in shapes.models if model is not None]
        if fitted and len(sample) < extent.n and all(map(fits_moments, fitted)):
            shapes = refitted(template, shapes, shapes.census(source, job, True), sample)
        self._shapes_, self.cluster_centers_ = shapes, shapes.means * span + low
        return shapes.census(source, job, False, _has_room_for_labels(source, job))

    @property
    def distances_(self) -> list[Any]:
        """Each cluster's fitted distance, of rows scaled to [0, 1]. None stands for Euclidean."""
        self._require_fitted()
        return [None] * self.n_clusters if self._shapes_ is None else self._shapes_.models

    def report(self) -> dict[str, Any]:
        """Say what the fit found, as JSON values."""
        self._require_fitted()
        return {
            "n_rows": int(self.cluster_sizes_.sum()),
            "n_omitted": self.n_omitted_,
            "n_clusters": len(self.cluster_sizes_),
            "sizes": self.cluster_sizes_.tolist(),
            "inertia": float(self.inertia_),
            "n_iter": self.n_iter_,
        }

    def _labels(self, source: Source) -> Any:
        if self._shapes_ is None:
            return lloyd.nearest_labels(source, self.cluster_centers_, self._job())
        return self._shapes_.labels(source, self._job())

    def predict(self, X: Any) -> Any:
        """Give the number of each row's nearest cluster.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of int32, of shape (n,)
            In memory if ``X`` is, else lazy. An omitted row gets -1.
        """
        source = self._open(X)
        return source.restore(self._labels(source))

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and label its rows. See `fit` and `predict`."""
        source = open_source(X)
        self.fit(source)
        return self.predict(source) if source.lazy else source.restore(self.labels_)


def _has_room_for_labels(source: Source, job: Job) -> bool:
    return not source.lazy or source.shape[0] <= min(job.memory // _BUDGET_PER_LABEL, _MOST_LABELS)


def purity(labels_true: Any, labels_pred: Any) -> float:
    """Give the share of rows that belong to their cluster's most common class.

    It rises with the number of clusters, so compare it only between equal numbers of them.

    Parameters
    ----------
    labels_true, labels_pred : array of shape (n,)
        The classes, and the clusters.

    Returns
    -------
    float
    """
    from sklearn.metrics.cluster import contingency_matrix

    classes, clusters = np.asarray(labels_true), np.asarray(labels_pred)
    if classes.ndim != 1 or classes.shape != clusters.shape or not classes.size:
        raise ValueError(
            "The labels must be two non-empty 1-D arrays of one length, but their shapes are "
            f"{classes.shape} and {clusters.shape}."
        )
    table = contingency_matrix(classes, clusters, sparse=True)
    return float(table.max(axis=0).sum() / len(classes))
