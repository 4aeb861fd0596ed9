"""The classes' covariances under scikit-learn's ``shrinkage`` and ``covariance_estimator``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from hdmv.engine.blocks import reduce_rows
from hdmv.engine.plan import Footprint, Job
from hdmv.estimators.base import check_range
from hdmv.io.source import Source
from hdmv.kernels.moments import block_moments
from hdmv.multivariate.base import UnsupportedError
from hdmv.multivariate.class_moments import ClassMoments, class_moments, class_rows
from hdmv.multivariate.labels import encode


def check_shrinkage(solver: str, shrinkage: Any, estimator: Any) -> None:
    """Refuse what scikit-learn refuses."""
    if shrinkage not in (None, "auto"):
        check_range("shrinkage, unless None or 'auto',", shrinkage, 0, 1)
    if solver == "svd" and (shrinkage is not None or estimator is not None):
        raise UnsupportedError(
            "shrinkage and covariance_estimator are not supported with the 'svd' solver. Use "
            "solver='eigen'."
        )
    if shrinkage and estimator is not None:
        raise ValueError("Only one of covariance_estimator and shrinkage can be set.")


def shrunk(covariance: np.ndarray, amount: float | None) -> np.ndarray:
    """Move a covariance towards the multiple of the identity that has the same trace."""
    if not amount:
        return covariance
    target = np.eye(len(covariance)) * covariance.diagonal().mean()
    return (1 - amount) * covariance + amount * target


def class_covariances(
    source: Source, labels: list[Source], job: Job, shrinkage: Any, estimator: Any
) -> tuple[ClassMoments, list[np.ndarray], np.ndarray]:
    """Give the moments of the classes, the covariance of each, and that of all the rows."""
    if estimator is not None:
        reason, advice = "A covariance_estimator", ", or use shrinkage, which streams"
        classes, groups = class_rows(source, labels, job, reason, advice)
        found = ClassMoments(classes, [block_moments(rows) for rows in groups])
        require_classes(classes)
        estimates = [_estimated(estimator, rows) for rows in (*groups, np.concatenate(groups))]
        return found, estimates[:-1], estimates[-1]
    found = class_moments(source, labels, job)
    require_classes(found.classes)
    parts = [*found.moments, found.total()]
    samples = [part.covariance(ddof=0) for part in parts]
    if shrinkage != "auto":
        estimates = [shrunk(sample, shrinkage) for sample in samples]
    else:
        spreads = np.sqrt([sample.diagonal() for sample in samples])
        scales, means = np.where(spreads > 0, spreads, 1), np.array([p.mean for p in parts])
        function = _FourthPowers(found.classes, means, scales, job.nan_policy)
        footprint = Footprint(per_row=24 * source.shape[1])
        sums = reduce_rows(source, function, job, along=labels, footprint=footprint)
        estimates = list(map(_ledoit_wolf, samples, scales, sums, (part.n for part in parts)))
    return found, estimates[:-1], estimates[-1]


def require_classes(classes: np.ndarray) -> None:
    """Refuse labels with nothing to tell apart."""
    if len(classes) < 2:
        raise ValueError(
            f"The complete rows have {len(classes)} class{'es' * (not len(classes))}, and a "
            "discriminant analysis needs at least 2."
        )


def _estimated(estimator: Any, rows: np.ndarray) -> np.ndarray:
    fitted = clone(estimator).fit(rows)
    if not hasattr(fitted, "covariance_"):
        raise ValueError(f"{type(estimator).__name__} does not have a covariance_ attribute.")
    return fitted.covariance_


def _ledoit_wolf(sample: np.ndarray, scale: np.ndarray, fourth: float, n_rows: int) -> np.ndarray:
    """Shrink the correlations by their sampling variance over their distance from the target."""
    units = np.outer(scale, scale)
    correlation = sample / units
    variance = (fourth / n_rows - np.sum(correlation**2)) / n_rows
    distance = np.sum((correlation - shrunk(correlation, 1)) ** 2)
    return shrunk(correlation, min(variance / distance, 1) if distance else 0) * units


@dataclass(frozen=True, eq=False)
class _FourthPowers:
    """Sums the standardised rows' lengths to the fourth: by class, then for all the rows."""

    classes: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    nan_policy: str

    def __call__(self, block: np.ndarray, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        block, classes, codes = encode(block, labels, numbers, self.nan_policy)
        places = np.searchsorted(self.classes, classes)[codes]
        by_class = np.bincount(places, self._powers(block, places), len(self.classes))
        return np.append(by_class, self._powers(block, -1).sum())

    def _powers(self, block: np.ndarray, places: Any) -> np.ndarray:
        standardised = block - self.means[places]
        standardised /= self.scales[places]
        return np.vecdot(standardised, standardised) ** 2
