"""Save and load fitted models."""

from __future__ import annotations

import pkgutil
from importlib import import_module
from typing import Any

import zarr

import hdmv
from hdmv.estimators.base import FITTED_FROM, Estimator
from hdmv.io.dask_source import stored_inputs
from hdmv.io.folders import Folder, LocalFolder
from hdmv.io.model_file import read_model, write_model
from hdmv.io.staging import Identity, staged
from hdmv.io.stores import Location, StorageOptions, default_options, is_url, reaching, redacted
from hdmv.io.target import JOURNAL, STAMP, check_target, stamp_of, work_folder
from hdmv.storable import STORABLE_TYPES, Storable


def save(
    model: Storable,
    path: Location,
    overwrite: bool = False,
    *,
    storage_options: StorageOptions = None,
) -> None:
    """Write a fitted model as a versioned Zarr group, which holds no pickle.

    Parameters
    ----------
    model : estimator or Moments
        A fitted hdmv estimator.
    path : path or URL
        Where the group goes. It appears only once it is whole.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``path``. Nothing else is ever replaced.
    storage_options : dict, optional
        fsspec's settings for a URL, such as its endpoint and credentials.
    """
    save_for(None, model, path, overwrite, storage_options)


def save_for(
    stamp: str | None,
    model: Storable,
    path: Location,
    overwrite: bool,
    storage_options: StorageOptions,
) -> None:
    """Save a model, as part of the job with this stamp if there is one."""
    if not isinstance(model, Storable):
        raise ValueError(f"Only hdmv's models can be saved, not a {type(model).__name__}.")
    protected = stored_inputs(model)
    if isinstance(model, Estimator):
        model._require_fitted()
        protected += FITTED_FROM.get(model, [])
    check_target(path, protected, overwrite, storage_options=storage_options)
    with staged(path, Identity(stamp), overwrite, storage_options=storage_options) as stage:
        write_model(model, stage.draft())
        if stamp is not None:
            zarr.open_group(stage.draft()).attrs["hdmv"] = {STAMP: stamp}
        stage.commit_draft()


def belongs_to(stamp: str, folder: Folder) -> bool:
    """Say whether the job with this stamp has saved its model here, or has begun to."""
    return stamp in (stamp_of(folder), work_folder(folder).read_json(JOURNAL).get("source"))


def load(path: Location, *, storage_options: StorageOptions = None) -> Any:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path or URL
        The model's Zarr group.
    storage_options : dict, optional
        fsspec's settings for a URL, such as its endpoint and credentials.

    Returns
    -------
    estimator
    """
    with default_options(storage_options), reaching(path):
        try:
            return read_stored(Folder.at(path))
        except ValueError as error:
            if not is_url(path):
                raise
            raise ValueError(redacted(f"Cannot load {path}: {error}")) from None


def read_stored(folder: Folder, standalone: bool = True) -> Any:
    """Read the model in a folder. Unless ``standalone``, it may name stored data."""
    store = folder.path if isinstance(folder, LocalFolder) else folder.store()
    return read_model(store, _find_type, standalone)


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
        raise ValueError(f"it holds a {name!r}, which this hdmv does not know")
    return STORABLE_TYPES[name]
