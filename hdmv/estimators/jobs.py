"""Whole jobs in one call: fit, apply and write."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hdmv import __version__
from hdmv.engine.arrays import identity_of, read, with_attributes
from hdmv.engine.plan import Job
from hdmv.engine.progress import announce
from hdmv.engine.writing import Writing
from hdmv.estimators.base import Estimator
from hdmv.estimators.persistence import belongs_to, load, read_stored, save_for
from hdmv.io.dask_source import DaskSource, stored_inputs
from hdmv.io.folders import Folder
from hdmv.io.model_file import write_model
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.io.staging import MODEL, Stage, staged
from hdmv.io.stores import Location, StorageOptions, default_options, redacted
from hdmv.io.target import check_apart, check_overlap, check_target
from hdmv.io.writer import Layout, Shape

# A resumed run may have other resources, as it must after running out of memory.
_RESOURCES = ("memory",)


def whiten(
    X: Any,
    out: Location | None = None,
    model: Any = None,
    overwrite: bool = False,
    *,
    resume: bool = False,
    save_model: Location | None = None,
    storage_options: StorageOptions = None,
    compressor: Any = None,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    **parameters: Any,
) -> Any:
    """Whiten data of any size, and write them to Zarr if given a target.

    Parameters
    ----------
    X : array, Dask array, Zarr array, path or URL, of shape (n, d)
        Rows are observations. To choose what is read of a store, pass `hdmv.read`'s result.
    out : path or URL, optional
        The Zarr store to write. It is checked before any data are read, and appears only once it
        is whole.
    model : estimator, path or URL, optional
        A whitening, or a saved one. A fitted model is applied as it is, and another is fitted to
        ``X`` first. The default is ``IterativeWhitening()``.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``out`` or ``save_model``.
    resume : bool, default False
        Whether to continue an interrupted run on ``out``, with its fit and its finished blocks.
        A changed source or changed settings are refused.
    save_model : path or URL, optional
        Where to save the fitted model.
    storage_options : dict, optional
        fsspec's settings for every URL among the above, such as its endpoint and credentials.
    compressor, chunks, shards : optional
        The stored layout, as in `hdmv.write`.
    **parameters
        Parameters to set on the model, such as ``nan_policy`` and ``memory``.

    Returns
    -------
    ndarray or dask.array.Array
        The whitened rows: in memory if ``X`` is and there is no ``out``, else lazy.
    """
    from hdmv.estimators.whitening import IterativeWhitening

    if isinstance(out, Estimator):
        raise ValueError("The second argument is the target's path. Give a model as model=.")
    with default_options(storage_options):
        if isinstance(model, str | os.PathLike):
            for target in filter(None, (out, save_model)):
                check_overlap(target, [model])
            model = load(model)
        model = IterativeWhitening() if model is None else model
        if not (isinstance(model, Estimator) and hasattr(model, "transform")):
            kind = type(model).__name__
            raise ValueError(f"model must be one of hdmv's whitenings, not a {kind}.")
        if parameters:
            _set_parameters(model, parameters)
        return fit_and_apply(
            X,
            out,
            model,
            model.transform,
            overwrite,
            resume=resume,
            save_model=save_model,
            compressor=compressor,
            chunks=chunks,
            shards=shards,
        )


def _set_parameters(model: Estimator, parameters: Mapping[str, Any]) -> None:
    if unknown := sorted(parameters.keys() - model.get_params().keys()):
        raise ValueError(
            f"{type(model).__name__} has no parameter {unknown[0]!r}. Choose a method as in "
            "model=hdmv.Whitening('zca'), and what to read with hdmv.read."
        )
    of_the_fit = sorted(parameters.keys() - {"memory", "nan_policy"})
    if of_the_fit and model.__sklearn_is_fitted__():
        raise ValueError(
            f"The model is fitted already, so {of_the_fit[0]} would have no effect. "
            f"Pass model.refit({of_the_fit[0]}=...) instead."
        )
    model.set_params(**parameters)


def fit_and_apply(
    X: Any,
    out: Location | None,
    model: Estimator,
    apply: Callable[[Source], Any],
    overwrite: bool = False,
    *,
    resume: bool = False,
    save_model: Location | None = None,
    storage_options: StorageOptions = None,
    settings: Mapping[str, Any] | None = None,
    **layout_options: Any,
) -> Any:
    """Check the targets, fit the model unless it is fitted, and give or write ``apply(source)``.

    ``settings`` are JSON values that decide the result, beside the model's parameters. On
    resuming, ``model`` takes the earlier run's fit. ``storage_options`` are those of the targets.
    """
    source, layout = open_source(X), Layout(**layout_options)
    targets = [target for target in (out, save_model) if target is not None]
    protected = [*source.locations(), *stored_inputs(model)] if targets else []
    for target in targets:
        # Whether a store there is the earlier run's is settled under the lock, before any work.
        check_target(target, protected, overwrite or resume, storage_options=storage_options)
    check_apart(targets)
    if out is None:
        if resume:
            raise ValueError("resume=True needs a target, where the earlier run left its work.")
        if not model.__sklearn_is_fitted__():
            model.fit(source)
        if save_model is not None:
            save_for(None, model, save_model, overwrite, storage_options)
        return apply(source)

    described = _described(model, without=_RESOURCES)
    named = {"model": described["model"], **described["parameters"], **(settings or {})}
    identity = identity_of(source, layout, **named)
    with staged(out, identity, overwrite, resume, storage_options) as stage:
        kept = None if save_model is None else Folder.at(save_model, storage_options)
        is_ours = resume and kept is not None and belongs_to(identity.stamp, kept)
        if save_model is not None:
            overwrite = stage.overwrite or is_ours
            check_target(save_model, overwrite=overwrite, storage_options=storage_options)
        is_saved = is_ours and stage.is_published  # The model is saved before the result shows.
        if not model.__sklearn_is_fitted__():
            _fit_once(model, source, stage, kept if is_saved else None)
        result = apply(source.streamed())
        record = provenance(model, source) | ({"settings": dict(settings)} if settings else {})
        nodes = with_attributes(source.to_store(result), {"hdmv": record})
        writing = Writing(stage, nodes, layout, Job.of(model.memory), source.in_memory)
        writing.write()
        if save_model is not None and not is_saved:
            save_for(identity.stamp, model, save_model, overwrite, storage_options)
        writing.commit()
    with default_options(storage_options):
        return read(out)


def _fit_once(model: Estimator, source: Source, stage: Stage, saved: Folder | None) -> None:
    """Take the earlier run's fit to the same data, or else fit and keep that for a later run."""
    data, checkpoint = stage.identity.source, stage.work / MODEL
    if data and isinstance(source, DaskSource):
        data += source.array.name  # The same stores may have been put through other operations.
    earlier = checkpoint if data and stage.journal.get("fitted") == data else saved
    if earlier is not None and _restore(model, earlier, source):
        announce("Resuming with the earlier fit.")
        return
    model.fit(source)
    # A model that needs its training rows can name a store, but would have to copy a Dask array.
    is_small = not (isinstance(source, DaskSource) and stored_inputs(model))
    if data and is_small and not stage.is_published:
        if "fitted" in stage.journal:
            stage.note(fitted=None)
        with suppress(ValueError):  # A model that holds a user's own objects cannot be stored.
            write_model(model, checkpoint.store(), standalone=False)
            stage.note(fitted=data)


def _restore(model: Estimator, folder: Folder, source: Source) -> bool:
    remotes = [file.remote[0] for file in source.files if file.remote]
    try:
        # The copy may name the source, which is opened again as it was this time.
        with default_options(remotes[0].storage_options if remotes else None):
            fitted = vars(read_stored(folder, standalone=False))
    except ValueError:  # A damaged copy costs another fit, and no more.
        return False
    for name in fitted.keys() - _RESOURCES:
        setattr(model, name, fitted[name])
    return True


def provenance(model: Estimator, source: Source) -> dict[str, Any]:
    """Describe how a result was made, for its attributes."""
    record = {
        "version": __version__,
        **_described(model),
        "source": {
            # The name alone: a result is shared more widely than its owner's folders.
            "name": source.location and os.path.basename(redacted(source.location)),
            "shape": list(map(int, source.shape)),
            "dtype": str(source.dtype),
            "options": dict(source.options),
            "notes": list(source.notes),
        },
    }
    return record | ({"fit": model.report()} if hasattr(model, "report") else {})


def _described(value: Any, without: tuple[str, ...] = ()) -> Any:
    if hasattr(value, "get_params"):
        parameters = value.get_params(deep=False).items()
        return {
            "model": type(value).__name__,
            "parameters": {n: _described(v, without) for n, v in parameters if n not in without},
        }
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, str):
        return redacted(value)
    return value if isinstance(value, bool | int | float | None) else type(value).__name__
