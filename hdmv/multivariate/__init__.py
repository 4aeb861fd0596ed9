"""The classical multivariate tools, with scikit-learn's interfaces, on data of any size."""

from __future__ import annotations

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "CCA": "cca",
    "ClassicalMDS": "mds",
    "CorrespondenceAnalysis": "correspondence",
    "FactorAnalysis": "factor_analysis",
    "FastICA": "ica",
    "GaussianCopula": "copula",
    "GraphicalLasso": "graphical_lasso",
    "LinearDiscriminantAnalysis": "lda",
    "PCA": "pca",
    "QuadraticDiscriminantAnalysis": "qda",
    "RegularizedDiscriminantAnalysis": "qda",
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
