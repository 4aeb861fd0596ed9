"""What the discriminant analyses share: priors, stand-in distances, and predictions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, clone

from hdmv.buffers import block_buffer
from hdmv.dtypes import FLOAT64
from hdmv.engine.blocks import map_rows, reduce_rows
from hdmv.engine.plan import Footprint
from hdmv.kernels.jit import strict_kernel
from hdmv.kernels.moments import Moments
from hdmv.multivariate.base import Tool, restored
from hdmv.multivariate.labels import classes_of, open_labels
from hdmv.multivariate.rows import open_weights
from hdmv.multivariate.shrinkage import require_classes
from hdmv.spectral.gains import Gains

BlockFunction = Callable[[np.ndarray, np.ndarray], None]


def check_distance(name: str, distance: Any) -> None:
    """Refuse anything but one of hdmv's quadratic distances."""
    from hdmv.estimators.distances import QuadraticDistance

    if not isinstance(distance, QuadraticDistance):
        raise ValueError(
            f"{name} must be one of hdmv's quadratic distances, such as "
            f"MinimalVarianceDistance(), not {distance!r}."
        )
    distance._check_parameters()


def stand_in(distance: Any, moments: Moments) -> tuple[np.ndarray, float | None]:
    """Give a root of a distance's matrix, and the log-determinant of its inverse if it has one.

    The matrix is scaled as an inverse covariance is: the mean squared distance is the rank.
    """
    fitted = clone(distance).fit(moments)
    spectrum, gains = fitted.spectrum_, fitted.gains_
    factor = spectrum.rank / (gains.values @ spectrum.eigenvalues * (1 - spectrum.ddof / moments.n))
    roots = Gains(np.sqrt(factor * gains.values), float(np.sqrt(factor * gains.outside)))
    stretches = np.append(roots.values, [roots.outside] * (len(moments.mean) - spectrum.rank))
    if not stretches.all():
        return spectrum.matrix(roots), None
    units = 0 if spectrum.scale is None else np.log(spectrum.scale).sum()
    return spectrum.matrix(roots), float(2 * (units - np.log(stretches).sum()))


class Discriminant(ClassifierMixin, Tool):
    """A classifier by Gaussian scores. A subclass implements `_scores`."""

    priors: Any
    distance: Any

    def _check_parameters(self) -> None:
        if self.distance is not None:
            check_distance("distance", self.distance)
        if self.priors is not None:
            priors = np.asarray(self.priors, dtype=float)
            if priors.ndim != 1 or not (priors >= 0).all() or not 0 < priors.sum() < np.inf:
                raise ValueError(f"priors must be non-negative numbers, not {self.priors!r}.")

    def _scores(self) -> BlockFunction:
        """Give the block function for the log-posteriors, up to a constant in each row."""
        raise NotImplementedError

    def _keep_classes(self, classes: np.ndarray, counts: np.ndarray, means: np.ndarray) -> None:
        require_classes(classes)
        if counts.sum() == len(classes):
            raise ValueError("The number of samples must be more than the number of classes.")
        priors = counts / counts.sum() if self.priors is None else np.array(self.priors, float)
        if len(priors) != len(classes):
            raise ValueError(f"priors has {len(priors)} entries, but y has {len(classes)} classes.")
        if abs(priors.sum() - 1) > 1e-5:
            warnings.warn("The priors do not sum to 1, so they are rescaled.", stacklevel=4)
            priors /= priors.sum()
        self.classes_, self.class_counts_ = classes, counts
        self.means_, self.priors_ = means, priors

    def _log_priors(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.priors_)

    def _footprint(self) -> Footprint:
        return Footprint(per_row=32 * len(self.classes_))

    def _answer(self, X: Any, finish: Any, per_class: bool, scores: Any = None) -> Any:
        source = self._open(X)
        function = _Finished(scores or self._scores(), len(self.classes_), finish)
        shape = self.classes_.shape if per_class else ()
        result = map_rows(
            source, function, self._job(), shape, FLOAT64, footprint=self._footprint()
        )
        return restored(source, result, map(str, self.classes_) if per_class else None)

    def decision_function(self, X: Any) -> Any:
        """Give each class's score, or for two classes the log-odds of the second."""
        self._require_fitted()
        if len(self.classes_) == 2:
            return self._answer(X, _log_odds, per_class=False)
        return self._answer(X, np.asarray, per_class=True)

    def predict_proba(self, X: Any) -> Any:
        """Give each class's posterior probability, of shape (n, n_classes)."""
        return self._answer(X, _probabilities, per_class=True)

    def predict_log_proba(self, X: Any) -> Any:
        """Give the logarithm of `predict_proba`, without its underflow."""
        return self._answer(X, _log_probabilities, per_class=True)

    def predict(self, X: Any) -> Any:
        """Give each row's most probable class.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path, of shape (n, d)

        Returns
        -------
        ndarray or dask.array.Array of shape (n,)
            In memory if ``X`` is, else lazy. With ``nan_policy="omit"`` an incomplete row gets
            NaN, None, "" or a negative integer that is no class, to suit the labels' type.
        """
        source, classes = self._open(X), self.classes_
        if source.lazy and classes.dtype == object:
            classes = np.array(classes.tolist())  # Zarr cannot store objects.
        missing = {"f": np.nan, "U": "", "S": b""}.get(classes.dtype.kind)
        if self.nan_policy == "omit" and classes.dtype.kind in "biu":
            classes = classes.astype(np.int64)
            missing = min(classes[0], 0) - 1
        function = _Finished(self._scores(), len(classes), _MostProbable(classes))
        labels = map_rows(
            source,
            function,
            self._job(),
            (),
            classes.dtype,
            footprint=self._footprint(),
            missing=missing,
        )
        return restored(source, labels)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the share of rows that `predict` gets right, in one pass."""
        source, job = self._open(X), self._job()
        along = [*open_labels(y), *open_weights(sample_weight)]
        function = _Hits(self._scores(), self.classes_, job.nan_policy)
        hits, total = reduce_rows(source, function, job, along=along, footprint=self._footprint())
        if not total:
            raise ValueError("There are no complete rows (0 samples) to score.")
        return float(hits / total)


@dataclass(frozen=True, eq=False)
class _Finished:
    scores: BlockFunction
    n_classes: int
    finish: Callable[[np.ndarray], np.ndarray]
    checks_values = True

    def __call__(self, block: np.ndarray, out: np.ndarray) -> None:
        scores = block_buffer((len(block), self.n_classes), FLOAT64)
        self.scores(block, scores)
        out[:] = self.finish(scores)


@dataclass(frozen=True, eq=False)
class _MostProbable:
    classes: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return self.classes.take(_subtract_largest(scores))


def _log_odds(scores: np.ndarray) -> np.ndarray:
    return scores[:, 1] - scores[:, 0]


def _probabilities(scores: np.ndarray) -> np.ndarray:
    _subtract_largest(scores)
    _divide_by_sums(np.exp(scores, out=scores))
    return scores


# NumPy's reductions along a few classes cost several times as much as the scores themselves.
@strict_kernel
def _subtract_largest(scores: np.ndarray) -> np.ndarray:
    """Take each row's largest entry from the row, and give where it was."""
    places = np.empty(len(scores), np.intp)
    for i in range(len(scores)):
        place, largest = 0, scores[i, 0]
        for j in range(1, scores.shape[1]):
            place += (j - place) * (scores[i, j] > largest)
            largest = max(largest, scores[i, j])
        for j in range(scores.shape[1]):
            scores[i, j] -= largest
        places[i] = place
    return places


@strict_kernel
def _divide_by_sums(rows: np.ndarray) -> None:
    for i in range(len(rows)):
        total = 0.0
        for j in range(rows.shape[1]):
            total += rows[i, j]
        for j in range(rows.shape[1]):
            rows[i, j] /= total


def _log_probabilities(scores: np.ndarray) -> np.ndarray:
    return log_softmax(scores, axis=1)


@dataclass(frozen=True, eq=False)
class _Hits:
    scores: BlockFunction
    classes: np.ndarray
    nan_policy: str
    checks_values = True

    def __call__(
        self, block: np.ndarray, labels: np.ndarray, numbers: np.ndarray, weights: Any = None
    ) -> np.ndarray:
        labelled, classes, codes = classes_of(labels, numbers, self.nan_policy)
        if len(classes) and isinstance(classes[0], str) != isinstance(self.classes[0], str):
            raise ValueError("y and the fitted classes mix strings and numbers or bytes.")
        weights = (np.ones(len(block)) if weights is None else weights)[labelled]
        scores = np.empty((len(codes), len(self.classes)))
        self.scores(block[labelled], scores)
        hits = _MostProbable(self.classes)(scores) == classes[codes]
        return np.array([weights[hits].sum(), weights.sum()], float)
