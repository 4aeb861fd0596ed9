"""The Gaussian copula: any marginals, joined by the correlation of their normal scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.estimators.base import check_count
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments, block_moments
from hdmv.multivariate.base import Tool, require_covariance, require_memory, restored
from hdmv.multivariate.gaussian import mean_score, row_scores
from hdmv.multivariate.marginals import Marginals, find_marginals
from hdmv.spectral.decompose import RANK_TOLERANCE


class GaussianCopula(OneToOneFeatureMixin, TransformerMixin, Tool):
    """A Gaussian copula with empirical marginals, in three passes.

    Parameters
    ----------
    n_quantiles : int, default 1000
        The most knots in a marginal. Its error falls in proportion, and is 0 for data with no
        more rows than this.
    random_state : int, optional
        The seed of `sample`, and of the rows that place the knots, which otherwise use 0.
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    correlation_ : ndarray of shape (d, d)
        The correlation of the normal scores.
    marginal_error_ : ndarray of shape (d,)
        A bound, counted on the training data, on how far any value's level is from its exact
        ``rank / (n + 1)``. Ties share their mean rank.
    """

    def __init__(
        self,
        n_quantiles: int = 1000,
        *,
        random_state: Any = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_quantiles, self.random_state = n_quantiles, random_state
        self.memory, self.nan_policy = memory, nan_policy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _check_parameters(self) -> None:
        check_count("n_quantiles", self.n_quantiles, least=2)

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        require_covariance(data.shape, job)
        width, seed = data.shape[1], self.random_state or 0
        self.marginals_ = find_marginals(data, job, int(self.n_quantiles), seed)
        self.marginal_error_ = self.marginals_.errors
        footprint = Footprint(per_row=8 * width, per_task=24 * width**2)
        function = _ScoreMoments(self.marginals_)
        scatter = reduce_rows(data, function, job, footprint=footprint, label="Fitting").scatter
        norms = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1))
        self.correlation_ = scatter / np.outer(norms, norms)
        np.fill_diagonal(self.correlation_, 1)

    def _mapped(self, source: Source, function: Any) -> Any:
        dtype = output_dtype(source.dtype)
        return restored(source, map_rows(source, function, self._job(), source.shape[1:], dtype))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit to ``X`` and give its normal scores. See `fit` and `transform`."""
        source = open_source(X)
        return self.fit(source)._mapped(source, self.marginals_.to_scores)

    def transform(self, X: Any) -> Any:
        """Give each value's normal score. Those beyond the training range get its ends' scores.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of shape (n, d)
            In memory if ``X`` is, else lazy.
        """
        return self._mapped(self._open(X), self.marginals_.to_scores)

    def inverse_transform(self, X: Any) -> Any:
        """Map normal scores back to the data's units. The result is lazy if ``X`` is."""
        return self._mapped(self._open(X), self.marginals_.to_values)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw rows with the fitted marginals and dependence.

        Parameters
        ----------
        n_samples : int, default 1
        random_state : int or numpy.random.Generator, optional
            The default is the model's.

        Returns
        -------
        ndarray of shape (n_samples, d)
            Values within the training range. A column of whole numbers stays whole.
        """
        self._require_fitted()
        check_count("n_samples", n_samples)
        n_bytes = 24 * int(n_samples) * self.n_features_in_
        require_memory("The sample", n_bytes, self._job(), ", or draw it in parts")
        seed = self.random_state if random_state is None else random_state
        origin, rng = np.zeros(self.n_features_in_), np.random.default_rng(seed)
        scores = rng.multivariate_normal(origin, self.correlation_, n_samples, method="eigh")
        return self._mapped(open_source(scores), self.marginals_.to_values)

    def _log_density(self) -> _LogDensity:
        self._require_fitted()
        values, axes = np.linalg.eigh(self.correlation_)
        if values[0] <= RANK_TOLERANCE * values[-1]:
            raise np.linalg.LinAlgError(
                "The correlation is singular, so the copula has no density."
            )
        return _LogDensity(self.marginals_, values, axes)

    def score_samples(self, X: Any) -> Any:
        """Give the copula's log-density at each row: 0 everywhere for independent columns."""
        return row_scores(self, X, self._log_density())

    def score(self, X: Any, y: Any = None) -> float:
        """Give the mean of `score_samples`."""
        return mean_score(self, X, self._log_density())


def _normal_scores(marginals: Marginals, block: np.ndarray) -> np.ndarray:
    scores = block_buffer(block.shape, FLOAT64)
    marginals.to_scores(block, scores)
    return scores


@dataclass(frozen=True, eq=False)
class _ScoreMoments:
    marginals: Marginals

    def __call__(self, block: np.ndarray) -> Moments:
        return block_moments(_normal_scores(self.marginals, block))


@dataclass(frozen=True, eq=False)
class _LogDensity:
    marginals: Marginals
    values: np.ndarray
    axes: np.ndarray

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        squares = np.square(_normal_scores(self.marginals, block) @ self.axes)
        out[:] = (squares @ (1 - 1 / self.values) - np.log(self.values).sum()) / 2
