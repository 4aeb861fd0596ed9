"""FastICA on blocks: our whitening, then one pass for each fixed-point step."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from hdmv.dtypes import FLOAT64, output_dtype
from hdmv.engine.blocks import reduce_rows
from hdmv.engine.linear import float32_suffices
from hdmv.engine.plan import Job
from hdmv.engine.routes import find_spectrum
from hdmv.engine.spectrum import Request, require_rows
from hdmv.estimators.base import check_choice, check_count, check_range
from hdmv.io.source import ArraySource, Source
from hdmv.kernels.tiles import centred_tiles
from hdmv.multivariate.base import Transformer, linear_map
from hdmv.multivariate.leading import leading_whitener
from hdmv.multivariate.rows import add_each

# White scores are kept between the steps if they take at most this share of the memory. Those of
# stored data have a fixed limit too, so that memory does not grow with the store.
_CACHE_SHARE, _LARGEST_CACHE_OF_A_STORE = 1 / 8, 200e6
# Up to this many white scores, planning a pass costs as much as its arithmetic.
_TINY_VALUES = 2**16

Contrast = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Step = Callable[[np.ndarray], np.ndarray]


class FastICA(Transformer):
    """Independent component analysis. It reads the data once, and then once for each step.

    Parameters
    ----------
    n_components : int, optional
        The number of sources. The default, and the most, is the rank of the data.
    algorithm : {"parallel", "deflation"}, default "parallel"
        "deflation" finds one source at a time, and so takes more passes.
    whiten : "unit-variance", "arbitrary-variance" or False, default "unit-variance"
        The scale of the sources. False says that the data are white already.
    fun : {"logcosh", "exp", "cube"} or callable, default "logcosh"
        The contrast. A callable gets some rows' sources, of shape (n_components, n), and gives
        the contrast's derivative there and the mean of its second derivative along each row.
    fun_args : dict, optional
        Keywords for ``fun``. "logcosh" takes ``alpha``, from 1 to 2.
    max_iter : int, default 200
    tol : float, default 1e-4
    w_init : array of shape (n_components, n_components), optional
        The first unmixing matrix. The default is drawn with ``random_state``.
    whiten_solver : {"svd", "eigh"}, default "svd"
        Accepted as in scikit-learn. Both use hdmv's whitening.
    random_state : int, optional
    memory, nan_policy
        As in `hdmv.Whitening`.

    Attributes
    ----------
    components_, whitening_ : ndarray of shape (n_components, d)
    mixing_ : ndarray of shape (d, n_components)
    mean_ : ndarray of shape (d,)
    n_iter_ : int
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        algorithm: str = "parallel",
        whiten: str | bool = "unit-variance",
        fun: Any = "logcosh",
        fun_args: dict[str, Any] | None = None,
        max_iter: int = 200,
        tol: float = 1e-4,
        w_init: Any = None,
        whiten_solver: str = "svd",
        random_state: Any = None,
        memory: int | str | None = None,
        nan_policy: str = "raise",
    ) -> None:
        self.n_components, self.algorithm, self.whiten = n_components, algorithm, whiten
        self.fun, self.fun_args, self.max_iter, self.tol = fun, fun_args, max_iter, tol
        self.w_init, self.whiten_solver, self.random_state = w_init, whiten_solver, random_state
        self.memory, self.nan_policy = memory, nan_policy

    def _check_parameters(self) -> None:
        if self.n_components is not None:
            check_count("n_components", self.n_components)
        check_choice("algorithm", self.algorithm, ("parallel", "deflation"))
        check_choice("whiten", self.whiten, ("unit-variance", "arbitrary-variance", False))
        check_choice("whiten_solver", self.whiten_solver, ("svd", "eigh"))
        check_count("max_iter", self.max_iter)
        check_range("tol", self.tol, 0, np.inf)
        if not callable(self.fun):
            check_choice("fun", self.fun, _CONTRASTS)
            check_range("alpha", (self.fun_args or {}).get("alpha", 1), 1, 2)

    def _fit(self, data: Source, y: Any, job: Job) -> None:
        require_rows(data.shape[0], 1)
        if not self.whiten:
            if self.n_components is not None:
                warnings.warn("Ignoring n_components with whiten=False.", stacklevel=3)
            width = data.shape[1]
            self.components_ = self._unmixing(data, np.zeros(width), np.eye(width), FLOAT64, job)
            self.mixing_, self._n_features_out = self.components_.T, width
            return
        spectrum: Any = find_spectrum(data, job, Request(ddof=0))
        count = self._n_features_out = min(self.n_components or spectrum.rank, spectrum.rank)
        if count < (self.n_components or 0):
            warnings.warn(f"n_components is too large: the data's rank is {count}.", stacklevel=3)
        whitener, loadings = leading_whitener(spectrum, count, job)
        is_tame = spectrum.route == "covariance" and float32_suffices(whitener, spectrum.spreads, 1)
        signs = np.where(whitener[0] < 0, -1, 1)  # scikit-learn's, so that a seed means the same.
        whitener, loadings = whitener * signs, loadings * signs
        dtype = output_dtype(data.dtype) if is_tame else FLOAT64
        unmixing = self._unmixing(data, spectrum.mean, whitener, dtype, job)
        scale = 1 if self.whiten == "unit-variance" else np.sqrt(spectrum.n)
        self.mean_, self.whitening_ = spectrum.mean, whitener.T / np.sqrt(spectrum.n)
        self.components_ = unmixing @ whitener.T / scale
        self.mixing_ = loadings @ unmixing.T * scale

    def _unmixing(
        self, data: Source, centre: np.ndarray, whitener: np.ndarray, dtype: np.dtype, job: Job
    ) -> np.ndarray:
        """Find the rotation from white scores to sources."""
        count, start = whitener.shape[1], self.w_init
        if start is None:
            start = check_random_state(self.random_state).normal(size=(count, count))
        if np.shape(start) != (count, count):
            raise ValueError(f"w_init must have shape {(count, count)}, not {np.shape(start)}.")
        contrast = partial(_CONTRASTS.get(self.fun, self.fun), **(self.fun_args or {}))
        step = _step(data, centre, whitener, dtype, contrast, job)
        start = np.array(start, dtype=float)
        if self.algorithm == "parallel":
            found, self.n_iter_ = self._iterate(step, start, np.empty((0, count)))
            return found
        found, self.n_iter_ = np.empty((0, count)), 0
        for row in start:
            row, n_steps = self._iterate(step, row[None], found)
            found, self.n_iter_ = np.vstack([found, row]), max(self.n_iter_, n_steps)
        return found

    def _iterate(self, step: Step, start: np.ndarray, earlier: np.ndarray) -> tuple[Any, int]:
        """Run the fixed point, keeping the rows orthonormal and orthogonal to earlier ones."""
        rows = _orthonormal(start)
        for n_steps in range(1, self.max_iter + 1):
            previous, rows = rows, step(rows)
            rows = _orthonormal(rows - rows @ earlier.T @ earlier)
            if np.abs(np.abs(np.vecdot(rows, previous)) - 1).max() < self.tol:
                return rows, n_steps
        message = f"FastICA did not converge in {self.max_iter} steps. Raise tol or max_iter."
        warnings.warn(message, ConvergenceWarning, stacklevel=5)
        return rows, self.max_iter

    def _centre(self) -> np.ndarray:
        return getattr(self, "mean_", np.zeros(self.n_features_in_))

    def _projection(self) -> Any:
        return linear_map(self._centre(), self.components_.T)

    def transform(self, X: Any, copy: bool = True) -> Any:
        """Give the sources of rows. The result is lazy if ``X`` is, and ``X`` is never changed."""
        return self._components(X)

    def inverse_transform(self, X: Any, copy: bool = True) -> Any:
        """Mix sources back into the data's units. The result is lazy if ``X`` is."""
        self._require_fitted()
        names = getattr(self, "feature_names_in_", None)
        return self._rebuilt(X, self.mixing_.T, self._centre(), names)


def _step(
    data: Source,
    centre: np.ndarray,
    whitener: np.ndarray,
    dtype: np.dtype,
    contrast: Contrast,
    job: Job,
) -> Step:
    """Make the fixed-point step, on white scores that are kept if that saves work."""
    (n_rows, width), count = data.shape, whitener.shape[1]
    room = min(_CACHE_SHARE * job.memory, np.inf if data.in_memory else _LARGEST_CACHE_OF_A_STORE)
    is_tiny = n_rows * count <= _TINY_VALUES
    saves_work = is_tiny or count < width or not data.in_memory
    if saves_work and dtype == output_dtype(data.dtype) and n_rows * count * dtype.itemsize <= room:
        white = np.asarray(linear_map(centre, whitener)(data, job))
        if is_tiny and np.isfinite(white).all():
            return partial(_step_at_once, np.ascontiguousarray(white.T), contrast)
        data, centre, whitener = ArraySource(white), np.zeros(count), np.eye(count)

    def step(rows: np.ndarray) -> np.ndarray:
        function = _StepSums(centre, (rows @ whitener.T).astype(dtype), contrast)
        n_used, products, slopes = reduce_rows(
            data, function, job, merge=add_each, label="Unmixing"
        )
        require_rows(n_used, 1)
        return (products @ whitener - slopes[:, None] * rows) / n_used

    return step


def _step_at_once(white: np.ndarray, contrast: Contrast, rows: np.ndarray) -> np.ndarray:
    values, slopes = contrast(rows.astype(white.dtype) @ white)
    return values @ white.T / white.shape[1] - _by_source(slopes, len(rows))[:, None] * rows


def _by_source(slopes: Any, count: int) -> np.ndarray:
    """Average a contrast's second derivatives, which a user's function may give for each row."""
    return slopes if np.shape(slopes) == (count,) else np.reshape(slopes, (count, -1)).mean(axis=1)


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(rows, full_matrices=False)
    return left @ right


@dataclass(frozen=True, eq=False)
class _StepSums:
    """Gives a block's count, and its sums of ``g(source) * row`` and of ``g'(source)``."""

    centre: np.ndarray
    unmixing: np.ndarray
    contrast: Contrast
    checks_values = True

    def __call__(self, block: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        products, slopes = np.zeros(self.unmixing.shape), np.zeros(len(self.unmixing))
        for _, centred in centred_tiles(block, self.centre, self.unmixing.dtype):
            values, mean_slopes = self.contrast(self.unmixing @ centred.T)
            products += values @ centred
            slopes += len(centred) * _by_source(mean_slopes, len(slopes))
        return len(block), products, slopes


def _logcosh(sources: np.ndarray, alpha: float = 1.0, **_: Any) -> tuple[np.ndarray, np.ndarray]:
    if alpha != 1:
        sources *= alpha
    values = np.tanh(sources, out=sources)
    return values, alpha * (1 - np.vecdot(values, values) / values.shape[1])


def _exp(sources: np.ndarray, **_: Any) -> tuple[np.ndarray, np.ndarray]:
    bell = np.exp(-0.5 * sources**2)
    values = sources * bell
    return values, (bell.sum(axis=1) - np.vecdot(sources, values)) / values.shape[1]


def _cube(sources: np.ndarray, **_: Any) -> tuple[np.ndarray, np.ndarray]:
    squares = sources**2
    return squares * sources, 3 * squares.mean(axis=1)


_CONTRASTS: dict[Any, Any] = {"logcosh": _logcosh, "exp": _exp, "cube": _cube}
