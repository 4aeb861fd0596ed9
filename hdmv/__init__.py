"""Whiten data larger than memory and measure distances in it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Public names load on first use, because the libraries behind them take seconds to import.
_EXPORTS = {
    "DistanceDistribution": "spectral.distribution",
    "IterativeWhitening": "estimators.whitening",
    "KMeans": "estimators.clustering",
    "MahalanobisDistance": "estimators.distances",
    "MinimalVarianceDistance": "estimators.distances",
    "MinimalVarianceScaler": "estimators.scaling",
    "MinimalVarianceWhitening": "estimators.whitening",
    "Moments": "kernels.moments",
    "OutlierDetector": "estimators.outliers",
    "RandomProjection": "estimators.reduction",
    "SimplicialDistance": "estimators.simplicial",
    "SimplicialWhitening": "estimators.simplicial_whitening",
    "VariableSampler": "estimators.reduction",
    "Whitening": "estimators.whitening",
    "WhiteningDistance": "estimators.distances",
    "estimate_rank": "estimators.rank",
    "estimate_trace": "engine.trace",
    "inspect": "estimators.inspection",
    "load": "estimators.persistence",
    "moments": "engine.covariance",
    "purity": "estimators.clustering",
    "read": "engine.arrays",
    "save": "estimators.persistence",
    "whiten": "estimators.jobs",
    "write": "engine.arrays",
}
_MODULES = ("covariance", "multivariate", "plots", "scores")

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"hdmv.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'hdmv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"hdmv.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
