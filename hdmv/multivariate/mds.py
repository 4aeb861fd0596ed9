"""Classical scaling of quadratic distances, with no matrix of all pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Job
from hdmv.estimators.base import check_count
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.multivariate.base import Transformer, largest_entry_signs, linear_map
from hdmv.multivariate.discriminant import check_distance
from hdmv.multivariate.leading import leading_axes
from hdmv.multivariate.pca import PCA

_EMBEDDING_SHARE = 0.25


class ClassicalMDS(Transformer):
    """Classical (Torgerson) scaling of a quadratic distance, in two passes.

    The doubly centred matrix of such distances has the eigenvalues of a d x d matrix, so it is
    never formed. Unlike scikit-learn's class, this one can also `transform` new rows.

    Parameters
    ----------
    n_components : int, default 2
    metric : "euclidean", "mahalanobis" or quadratic distance, default "euclidean"
        One of hdmv's distances is fitted afresh to the data. Other metrics need all pairs.
    metric_params : None
        Give a distance its parameters instead.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    embedding_ : ndarray of shape (n, n_components)
        Kept if it takes at most a quarter of ``memory``. The largest entry of each column is
        positive.
    eigenvalues_ : ndarray of shape (n_components,)
    mean_ : ndarray of shape (d,)
    components_ : ndarray of shape (n_components, d)
        The embedding is ``(X - mean_) @ components_.T``.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric: Any = "euclidean",
        metric_params: None = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_components, self.metric, self.metric_params = n_components, metric, metric_params
        self.memory, self.nan_policy = memory, nan_policy

    def _check_parameters(self) -> None:
        check_count("n_components", self.n_components)
        if self.metric_params:
            raise ValueError("metric_params is not supported: pass a distance as the metric.")
        if self.metric not in ("euclidean", "mahalanobis"):
            check_distance(
                "Other metrics need all pairs: use scikit-learn's ClassicalMDS. Beside "
                "'euclidean' and 'mahalanobis', metric",
                self.metric,
            )

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        count = min(self.n_components, *data.shape)
        if self.metric == "euclidean":
            pca = PCA(count, memory=self.memory, nan_policy=self.nan_policy).fit(data)
            self.mean_, eigenvalues = pca.mean_, pca.singular_values_**2
            matrix = pca.components_.T * (eigenvalues > 0)
        else:
            eigenvalues, matrix = self._stretched_axes(data, count, job)
        padding = (0, self.n_components - len(eigenvalues))
        self.eigenvalues_, matrix = np.pad(eigenvalues, padding), np.pad(matrix, ((0, 0), padding))
        self._n_features_out = self.n_components
        self._embed(data, matrix, job)

    def _stretched_axes(self, data: Source, count: int, job: Job) -> tuple[np.ndarray, np.ndarray]:
        from hdmv.estimators.distances import MahalanobisDistance

        distance = MahalanobisDistance(ddof=1) if self.metric == "mahalanobis" else self.metric
        shared = {"memory": distance.memory or self.memory, "nan_policy": self.nan_policy}
        distance = clone(distance).set_params(**shared).fit(data)
        spectrum, gains = distance.spectrum_, distance.gains_.values
        if spectrum.route not in ("covariance", "gram") or distance.covariance is not None:
            raise ValueError(
                "Classical scaling needs the exact spectrum of the sample covariance. Use PCA on "
                "the output of the distance's transform instead."
            )
        self.mean_, variances = spectrum.mean, gains * spectrum.eigenvalues
        # Where the distance makes variances equal, as Mahalanobis does, the data's order stands.
        order = np.argsort(-np.round(variances / variances.max(), 9), kind="stable")[:count]
        matrix = leading_axes(spectrum, order.max() + 1, job)[:, order] * np.sqrt(gains[order])
        if spectrum.scale is not None:
            matrix /= spectrum.scale[:, None]
        return variances[order] * (spectrum.n - spectrum.ddof), matrix

    def _embed(self, data: Source, matrix: np.ndarray, job: Job) -> None:
        is_kept = 8 * data.shape[0] * self.n_components <= _EMBEDDING_SHARE * job.memory
        embedding = linear_map(self.mean_, matrix)(data if is_kept else data.streamed(), job)
        embedding = np.asarray(embedding) if is_kept else embedding
        extremes = reduce_rows(open_source(embedding), _extremes, replace(job, nan_policy="omit"))
        signs = largest_entry_signs(np.array(extremes))
        self.components_ = (matrix * signs).T
        self._embedding_ = np.multiply(embedding, signs, out=embedding) if is_kept else None

    @property
    def embedding_(self) -> np.ndarray:
        """The training rows' coordinates."""
        self._require_fitted()
        if self._embedding_ is None:
            raise AttributeError(
                "The embedding is too large for the memory budget. transform(X) gives it lazily."
            )
        return self._embedding_

    def _projection(self) -> Any:
        return linear_map(self.mean_, self.components_.T)


def _extremes(block: np.ndarray) -> list[np.ndarray]:
    columns = np.ascontiguousarray(block.T)
    return [columns.min(axis=1, initial=0), columns.max(axis=1, initial=0)]
