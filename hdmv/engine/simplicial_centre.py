"""The point whose simplices have the least mean volume^delta: the simplicial median."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize

from hdmv.kernels.blas import one_blas_thread
from hdmv.kernels.volumes import Bases, feet

# For delta <= 1 the sum has a kink on each base, which is rounded off by less and less.
_SMOOTHINGS = (1e-5, 1e-10, 1e-16)
_SHAPE_ROWS = 32
_OPTIONS = {"ftol": 1e-14, "gtol": 1e-7, "maxiter": 200}


def typical_height(bases: Bases) -> float:
    """Give the root mean square height of the vertices' mean above the bases that are not flat."""
    if not bases.weights.any():
        return 0.0
    mean = bases.vertices.mean(axis=0)
    squares, _ = feet(bases, mean, bases.vertices @ mean)
    return float(np.sqrt(np.average(squares, weights=bases.weights)))


def simplicial_centre(bases: Bases, delta: float) -> np.ndarray:
    """Descend from the vertices' mean. The minimum is global for ``delta >= 1``, else local."""
    vertices, power = bases.vertices, delta / 2
    mean, width = vertices.mean(axis=0), vertices.shape[1]
    with np.errstate(divide="ignore"):
        log_weights = np.log(bases.weights)
    # The sum's curvature is about 1 / (variance + height^2) along each of the data's axes, so
    # steps are made of rows of the data and of free coordinates of the size of a height.
    shape = vertices[: _SHAPE_ROWS + 4 * bases.corners.shape[1]] - mean
    shape /= np.sqrt(len(shape))
    height = typical_height(bases)

    def place(steps: np.ndarray) -> np.ndarray:
        return mean + height * steps[:width] + steps[width:] @ shape

    def log_size(steps: np.ndarray, smoothing: float) -> tuple[float, np.ndarray]:
        point = place(steps)
        squares, shares = feet(bases, point, vertices @ point)
        squares = squares / height**2 + smoothing
        logs = power * (log_weights + np.log(squares))
        terms = np.exp(logs - logs.max())
        pulls = terms / (squares * terms.sum() * height**2)
        on_vertices = np.bincount(bases.corners.ravel(), (shares * pulls[:, None]).ravel())
        slope = pulls.sum() * point - on_vertices @ vertices
        size = (logs.max() + np.log(terms.mean())) / delta
        return size, np.concatenate([height * slope, shape @ slope])

    steps = np.zeros(width + len(shape))
    with one_blas_thread():
        for smoothing in _SMOOTHINGS if delta < 2 else _SMOOTHINGS[-1:]:
            steps = minimize(log_size, steps, (smoothing,), "L-BFGS-B", True, options=_OPTIONS).x
    return place(steps)
