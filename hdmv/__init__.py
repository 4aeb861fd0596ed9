"""Whiten data larger than memory and measure distances in it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Public names load on first use, because the libraries behind them take seconds to import.
_EXPORTS = {
    "IterativeWhitening": "estimators.whitening",
    "MinimalVarianceWhitening": "estimators.whitening",
    "Moments": "kernels.moments",
    "Whitening": "estimators.whitening",
    "load": "estimators.persistence",
    "moments": "engine.covariance",
    "read": "engine.arrays",
    "save": "estimators.persistence",
    "whiten": "estimators.jobs",
    "write": "engine.arrays",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'hdmv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"hdmv.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
