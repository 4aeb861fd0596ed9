"""The fuzzy minimal-variance rank."""

from __future__ import annotations

from typing import Any

from hdmv.estimators.base import check_count
from hdmv.estimators.whitening import BaseWhitening, IterativeWhitening, MinimalVarianceWhitening
from hdmv.spectral.scores import fuzzy_rank


def estimate_rank(X: Any, k: int = 5, iterations: int = 1, **options: Any) -> float:
    """Estimate the rank with no threshold: small eigenvalues count in part (thesis 5.5).

    The estimate is the total variance after minimal-variance whitening. It never exceeds the
    numerical rank, and it rises towards that with ``k`` and with ``iterations``.

    Parameters
    ----------
    X : array, Dask array, Zarr array, path, Moments or fitted model
        Rows are observations. With moments or a fitted model, no data are read.
    k : int, default 5
        The terms of the whitening polynomial.
    iterations : int, default 1
        How often the whitening is applied to its own output.
    **options
        ``standardize``, ``route``, ``memory``, ``nan_policy`` and ``random_state``, as in
        `hdmv.Whitening`.

    Returns
    -------
    float
    """
    check_count("iterations", iterations)
    model: BaseWhitening = MinimalVarianceWhitening(k, **options)
    if iterations > 1:
        model = IterativeWhitening(MinimalVarianceWhitening(k), max_iter=iterations, **options)
    spectrum = model.fit(X).spectrum_
    # The rule's own gains: a route may whiten its leading directions better than the polynomial.
    return fuzzy_rank(spectrum.eigenvalues, model._rule(spectrum).values, spectrum.multiplicities)
