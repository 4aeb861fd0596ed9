"""What the estimators that hold a distance share: copying it, fitting it and applying it."""

from __future__ import annotations

import copy
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

from hdmv.engine.blocks import map_rows
from hdmv.engine.linear import QuadraticOperator
from hdmv.engine.plan import Footprint, Job
from hdmv.estimators.base import SpectralEstimator
from hdmv.estimators.distances import QuadraticDistance
from hdmv.io.source import Source
from hdmv.kernels.moments import Moments


def fixed_seed(random_state: Any) -> int:
    """Turn a seed, a generator or None into one number. None means 0, so fits repeat."""
    if random_state is None or isinstance(random_state, Integral):
        return int(random_state or 0)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def unfitted_copy(distance: Any, owner: Any) -> Any:
    """Check a distance, and copy it with the shared options of the estimator that holds it."""
    if not (isinstance(distance, SpectralEstimator) and hasattr(distance, "distance")):
        raise ValueError(
            "distance must be one of hdmv's distances, such as hdmv.MahalanobisDistance(), "
            f"not {distance!r}."
        )
    template = clone(distance).set_params(nan_policy=owner.nan_policy)
    template.memory = distance.memory if owner.memory is None else owner.memory
    if distance.random_state is None:
        template.random_state = fixed_seed(owner.random_state)
    template._check_parameters()
    return template


def is_quadratic(model: Any) -> bool:
    """Say whether a fitted distance has a spectrum and gains."""
    return isinstance(model, QuadraticDistance) and getattr(model, "is_quadratic", True)


def fits_moments(model: Any) -> bool:
    """Say whether a fitted distance could have been fitted to `Moments` as well."""
    return (
        is_quadratic(model)
        and model.route_ == "covariance"
        and not getattr(model.covariance, "_needs_rows", False)
    )


def fit_to_part(template: Any, part: Source | Moments, spreads: np.ndarray) -> Any:
    """Fit a copy of a distance to a part of some data, whose columns have the given spreads.

    A column that is constant in the part is standardised by its spread in the whole.
    """
    model = copy.copy(template).fit(part)
    if is_quadratic(model) and model.spectrum_.scale is not None:
        constant = _constant_columns(model.spectrum_)
        if constant.any():
            model.spectrum_.scale[constant] = spreads[constant]
            model._rebuild()
    return model


def squared_distances(model: Any, source: Source, job: Job) -> Any:
    """Give each row's squared distance, flat, and lazy if the source is."""
    if not is_quadratic(model):
        model = copy.copy(model).set_params(memory=job.memory, nan_policy=job.nan_policy)
        return model._squares(source)
    if not isinstance(model._form, QuadraticOperator):
        return model._form(source, job)
    # Always in float64, so that a row's side of a threshold does not depend on its dtype.
    form = model._form.exact
    return map_rows(source, form, job, (), float, footprint=Footprint(shared=form.factor.nbytes))


def tile_height(width: int) -> int:
    """Give a number of rows that stay in cache, yet repay merging their moments."""
    return max(2**18 // width, min(4 * width, 2**20 // width), 1)


def _constant_columns(spectrum: Any) -> np.ndarray:
    if spectrum.route == "gram":
        return spectrum.factors.view.weights == 0
    return spectrum.spreads == 0
