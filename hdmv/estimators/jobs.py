"""Whole jobs in one call: fit, apply and write."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from hdmv import __version__
from hdmv.engine.arrays import read, write
from hdmv.estimators.base import Estimator
from hdmv.estimators.persistence import load
from hdmv.estimators.whitening import IterativeWhitening
from hdmv.io.dask_source import stored_inputs
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.io.target import Location, check_target
from hdmv.io.writer import Layout


def whiten(
    X: Any, out: Location | None = None, model: Any = None, overwrite: bool = False, **layout: Any
) -> Any:
    """Whiten data of any size, and write them to Zarr if given a target.

    Parameters
    ----------
    X : array, Dask array, Zarr array or path, of shape (n, d)
        Rows are observations.
    out : path, optional
        The Zarr array to write. It is checked before any data are read.
    model : estimator or path, optional
        A whitening, or the path of a saved one. A fitted model is applied as it is, and another
        is fitted to ``X`` first. The default is ``IterativeWhitening()``.
    overwrite : bool, default False
        Whether to replace a Zarr store at ``out``.
    **layout
        ``compressor``, ``chunks`` and ``shards``, as in `hdmv.write`.

    Returns
    -------
    ndarray or dask.array.Array
        The whitened rows: in memory if ``X`` is and there is no ``out``, else lazy.
    """
    protected = [model] if isinstance(model, str | os.PathLike) else []
    model = load(model) if protected else IterativeWhitening() if model is None else model
    if not (isinstance(model, Estimator) and hasattr(model, "transform")):
        raise ValueError(f"model must be one of hdmv's whitenings, not a {type(model).__name__}.")
    if out is not None:
        check_target(out, protected, overwrite)
    return fit_and_apply(X, out, model, model.transform, overwrite, **layout)


def fit_and_apply(
    X: Any,
    out: Location | None,
    model: Estimator,
    apply: Callable[[Source], Any],
    overwrite: bool = False,
    **layout: Any,
) -> Any:
    """Check the target, fit the model unless it is fitted, and give or write ``apply(source)``."""
    source = open_source(X)
    Layout(**layout)
    if out is not None:
        check_target(out, [source, *stored_inputs(model)], overwrite)
    if not model.__sklearn_is_fitted__():
        model.fit(source)
    if out is None:
        return apply(source)
    attributes = {"hdmv": provenance(model, source)}
    result = apply(source.streamed())
    write(result, out, overwrite, attributes=attributes, memory=model.memory, **layout)
    return read(out)


def provenance(model: Estimator, source: Source) -> dict[str, Any]:
    """Describe how a result was made, for its attributes."""
    record = {
        "version": __version__,
        **_described(model),
        "source": {
            # The name alone: a result is shared more widely than its owner's folders.
            "name": source.location and os.path.basename(source.location),
            "shape": list(source.shape),
            "dtype": str(source.dtype),
        },
    }
    return record | ({"fit": model.report()} if hasattr(model, "report") else {})


def _described(value: Any) -> Any:
    if isinstance(value, Estimator):
        parameters = value.get_params(deep=False)
        return {
            "model": type(value).__name__,
            "parameters": {name: _described(entry) for name, entry in parameters.items()},
        }
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
