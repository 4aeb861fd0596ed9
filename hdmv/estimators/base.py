"""What all estimators share: opening inputs, and fitting a rule to a spectrum."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from hdmv.engine.covariance import moments_pass
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Job
from hdmv.engine.routes import choose_route, find_spectrum
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.io.columns import is_numbering, numbers
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.blas import blas_threads_for
from hdmv.kernels.moments import Moments
from hdmv.spectral.gains import Gains
from hdmv.storable import Storable

# BLAS starts no threads for so few values, so limiting them would only cost time.
_NEVER_THREADED = 2**15
#: Where each model's training data are stored, so that saving it cannot replace them. These paths
#: stay out of the model, which is shared more widely than its owner's folders.
FITTED_FROM: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse a parameter that is not a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_range(name: str, value: Any, low: float, high: float, ends: bool = True) -> None:
    """Refuse a parameter that is not a number from ``low`` to ``high``, or strictly between."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and (low <= value <= high if ends else low < value < high)):
        limits = f"from {low:g} to {high:g}" if ends else f"above {low:g} and below {high:g}"
        raise ValueError(f"{name} must be a number {limits}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse a parameter that is not one of the choices."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


class Estimator(Storable, BaseEstimator):
    """A scikit-learn estimator that reads any source, block by block, and can be saved."""

    memory: int | str | None
    nan_policy: str
    n_features_in_: int
    feature_names_in_: np.ndarray

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        tags.input_tags.sparse = True
        return tags

    def _job(self) -> Job:
        return Job.of(self.memory, self.nan_policy)

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @contextmanager
    def _fitting(self, keep: bool = False) -> Iterator[None]:
        """Forget the earlier fit, unless told to keep it. A failure brings it back."""
        before = dict(vars(self))
        for name in before:
            if name in self._derived or (name.endswith("_") and not keep):
                delattr(self, name)
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _open_training(self, X: Any) -> Source:
        """Open training data, and remember their width and column names."""
        source = open_source(X)
        if not source.shape[0]:
            require_rows(0, 0)
        self.n_features_in_ = source.shape[1]
        if source.location or source.files:
            FITTED_FROM[self] = source.locations()
        if source.columns is not None:
            self.feature_names_in_ = np.asarray(source.columns, dtype=object)
        elif source.numbered:
            self._numbered_ = True
        return source

    def _open(self, X: Any) -> Source:
        """Open further data, which must have the training data's columns."""
        self._require_fitted()
        source = open_source(X)
        if "feature_names_in_" in vars(self):
            source = source.with_columns(list(self.feature_names_in_))
        elif "_numbered_" in vars(self) and is_numbering(source.columns or ()):
            source = source.with_columns(numbers(self.n_features_in_))
        self._check_width(source, self.n_features_in_)
        return source

    def _check_width(self, source: Source, width: int) -> None:
        if source.shape[1] != width:
            raise ValueError(
                f"X has {source.shape[1]} features, but {type(self).__name__} is expecting "
                f"{width} features as input: the number of columns must match the fit."
            )

    def save(self, path: Any, overwrite: bool = False) -> None:
        """Write the fitted model to a Zarr group. See `hdmv.save`."""
        from hdmv.estimators.persistence import save

        save(self, path, overwrite)

    @classmethod
    def load(cls, path: Any) -> Self:
        """Read a saved model of this class. See `hdmv.load`."""
        from hdmv.estimators.persistence import load

        model = load(path)
        if not isinstance(model, cls):
            raise ValueError(f"{path} holds a {type(model).__name__}, not a {cls.__name__}.")
        return model


class SpectralEstimator(Estimator):
    """An estimator that is a rule from eigenvalues to gains, on whichever route suits the data.

    A subclass implements `_rule` and `_check_parameters`, and may add to `_request`.
    """

    standardize: bool
    ddof: int
    covariance: Any
    route: str
    random_state: Any
    n_omitted_: int
    #: Cached properties that `fit` evaluates, so that using a fitted model never changes it.
    _derived: ClassVar[tuple[str, ...]] = ()

    def _share(
        self,
        standardize: bool,
        ddof: int,
        covariance: Any,
        route: str,
        memory: int | str | None,
        nan_policy: str,
        random_state: Any,
    ) -> None:
        """Keep the keywords that all rules take."""
        self.standardize, self.ddof, self.covariance = standardize, ddof, covariance
        self.route, self.memory = route, memory
        self.nan_policy, self.random_state = nan_policy, random_state

    def _rule(self, spectrum: Spectrum) -> Gains:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        check_count("ddof", self.ddof, least=0)
        check_choice("standardize", self.standardize, (False, True))
        if self.covariance is None:
            return
        if not hasattr(self.covariance, "_improved"):
            raise ValueError(
                "covariance must be an estimator from hdmv.covariance, such as "
                f"hdmv.covariance.LedoitWolf(), not {self.covariance!r}."
            )
        self.covariance._check_parameters()
        check_choice("route, with a covariance estimator,", self.route, ("auto", "covariance"))

    def _request(self) -> Request:
        return Request(
            bool(self.standardize), self.ddof, self.route, self.random_state, rule=self._rule
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to data, or to what an earlier pass has kept of them.

        Parameters
        ----------
        X : array, Dask array, Zarr array, path, Moments or fitted model
            Rows are observations. With moments or another fitted model, no data are read.
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        X = copy.copy(X) if X is self else X
        with self._fitting(), ExitStack() as limits:
            if isinstance(X, Moments | Spectrum | SpectralEstimator):
                self._adopt(X)
                limits.enter_context(blas_threads_for(self.n_features_in_))
            else:
                source = self._open_training(X)
                if math.prod(source.shape) > _NEVER_THREADED:
                    limits.enter_context(blas_threads_for(min(source.shape)))
                if self.covariance is None:
                    self.spectrum_ = find_spectrum(source, self._job(), self._request())
                else:
                    self.moments_ = self._summarise(source, self._job())
                self.n_omitted_ = source.shape[0] - self.spectrum_.n
            for name in ("gains_", *self._derived):
                getattr(self, name)
        return self

    def _rebuild(self) -> None:
        """Make the fitted operators again, after a change to the spectrum's scales."""
        for name in self._derived:
            self._drop(name)
            getattr(self, name)

    def _drop(self, *names: str) -> None:
        for name in vars(self).keys() & names:
            delattr(self, name)

    def _summarise(self, source: Source, job: Job) -> Moments:
        if self.covariance is None:
            return moments_pass(source, job)
        return self.covariance._summarise(source, job, self._request().standardize)

    def _adopt(self, kept: Moments | Spectrum | SpectralEstimator) -> None:
        self.n_omitted_ = 0
        if isinstance(kept, SpectralEstimator):
            kept._require_fitted()
            self.n_omitted_ = kept.n_omitted_
            for name in vars(kept).keys() & {"feature_names_in_", "_numbered_"}:
                setattr(self, name, getattr(kept, name))
            FITTED_FROM.setdefault(self, []).extend(FITTED_FROM.get(kept, ()))
            is_estimated = kept.covariance is not None or self.covariance is not None
            kept = kept.moments_ if is_estimated else kept.spectrum_
        if isinstance(kept, Moments):
            self.moments_ = kept
        elif self.covariance is not None:
            raise ValueError("A covariance estimator needs rows or moments, not a spectrum.")
        else:
            self.spectrum_ = kept.reused(self._request())
        self.n_features_in_ = len(kept.mean)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows to the fit, on the ``covariance`` route. Any split equals one `fit`.

        The eigenproblem waits until the model is used, so a batch may be as small as one row.

        Parameters
        ----------
        X : array, Dask array, Zarr array or path
            More rows.
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        check_choice("route, for partial_fit,", self.route, ("auto", "covariance"))
        if getattr(self.covariance, "_needs_rows", False) and self._request().standardize:
            raise ValueError("LedoitWolf on standardised columns has no partial_fit. Use OAS.")
        job, is_first = self._job(), not self.__sklearn_is_fitted__()
        with self._fitting(keep=True):
            source = self._open_training(X) if is_first else self._open(X)
            choose_route(source, job, replace(self._request(), route="covariance"))
            earlier = Moments.empty(source.shape[1]) if is_first else self.moments_
            added = self._summarise(source, job)
            self.moments_ = earlier + added
            self.n_omitted_ = (0 if is_first else self.n_omitted_) + source.shape[0] - added.n
            self._drop("spectrum_", "gains_")
        return self

    def refit(self, **params: Any) -> Self:
        """Give a new model with other parameters, such as ``k``, without reading the data.

        Parameters
        ----------
        **params
            The parameters to change.

        Returns
        -------
        estimator
            A fitted model of the same class. This one is unchanged.
        """
        return clone(self).set_params(**params).fit(self)

    @cached_property
    def moments_(self) -> Moments:
        """The training data's moments, on the ``covariance`` route."""
        self._require_fitted()
        if "moments" not in dir(self.spectrum_):
            raise NoMomentsError(
                f"A model on the {self.route_} route keeps no moments, so it cannot take more "
                "rows. Fit it with route='covariance'."
            )
        return self.spectrum_.moments  # type: ignore[attr-defined]

    @cached_property
    def spectrum_(self) -> Spectrum:
        """The training data's spectrum, or that of the ``covariance`` estimate."""
        self._require_fitted()
        moments, request = self.moments_, self._request()
        if self.covariance is not None:
            moments = self.covariance._improved(moments, request.standardize)
        return CovarianceSpectrum(moments, request)

    @cached_property
    def gains_(self) -> Gains:
        """The rule's gain on each eigen-direction, and outside their span."""
        return self.spectrum_.gains(self._request())

    @property
    def mean_(self) -> np.ndarray:
        """The mean of each column."""
        return self.spectrum_.mean

    @property
    def eigenvalues_(self) -> np.ndarray:
        """The covariance's non-zero eigenvalues, in falling order."""
        return self.spectrum_.eigenvalues

    @property
    def rank_(self) -> int | None:
        """The number of non-zero eigenvalues, where the route can know it."""
        return self.spectrum_.rank

    @property
    def route_(self) -> str:
        """The route that the fit took."""
        return self.spectrum_.route

    @property
    def precision_(self) -> str:
        """The arithmetic of the products in the fit's pass: "float32" or "float64"."""
        return self.spectrum_.precision

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows that the fit used."""
        return self.spectrum_.n


class NoMomentsError(AttributeError, ValueError):
    """The model's route never forms the covariance."""
