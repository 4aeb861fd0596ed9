"""Save and load fitted models."""

from __future__ import annotations

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any

import hdmv
from hdmv.estimators.base import Estimator
from hdmv.io.dask_source import stored_inputs
from hdmv.io.model_file import read_model, write_model
from hdmv.io.target import Location, check_target, staged
from hdmv.storable import STORABLE_TYPES, Storable


def save(model: Storable, path: Location, overwrite: bool = False) -> None:
    """Write a fitted model as a versioned Zarr group, which holds no pickle.

    Parameters
    ----------
    model : estimator or Moments
        A fitted hdmv estimator.
    path : path
        Where the group goes. It appears only once it is whole.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``path``. Nothing else is ever replaced.
    """
    if not isinstance(model, Storable):
        raise ValueError(f"Only hdmv's models can be saved, not a {type(model).__name__}.")
    if isinstance(model, Estimator):
        model._require_fitted()
    check_target(path, stored_inputs(model), overwrite)
    with staged(path, overwrite) as store:
        write_model(model, store)


def load(path: Location) -> Any:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path
        The model's Zarr group.

    Returns
    -------
    estimator
    """
    return read_model(Path(path).expanduser(), _find_type)


def _find_type(name: str) -> type[Storable]:
    # Types register as their modules load. The file never says which module that is.
    if name not in STORABLE_TYPES and name in hdmv.__all__:
        getattr(hdmv, name)
    for module in pkgutil.walk_packages(hdmv.__path__, "hdmv."):
        if name in STORABLE_TYPES:
            break
        if module.name.startswith(("hdmv.engine", "hdmv.estimators", "hdmv.multivariate")):
            import_module(module.name)
    if name not in STORABLE_TYPES:
        raise ValueError(f"The model holds a {name!r}, which this hdmv does not know.")
    return STORABLE_TYPES[name]
