"""What every route gives: eigenvalues, and the means to apply gains to rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from hdmv.engine.plan import Job
from hdmv.io.source import Source
from hdmv.spectral.gains import Gains
from hdmv.storable import Storable


@dataclass(frozen=True)
class Request:
    """What an estimator asks of a route."""

    standardize: bool = False
    ddof: int = 1
    route: str = "auto"
    random_state: Any = None
    #: "zca" keeps the data's axes, "pca" gives scores, "cholesky" a triangular map.
    basis: str = "zca"
    #: The number of terms if the rule is a true polynomial, which needs no exact spectrum.
    polynomial_terms: int | None = None
    #: Whether the rule aims at the inverse square root, which a route may give to exact pairs.
    whitens: bool = False
    #: The rule itself, for routes that must try it while they fit.
    rule: Callable[[Spectrum], Gains] | None = None


class Operator(Protocol):
    """A fitted function of rows."""

    def __call__(self, source: Source, job: Job) -> Any:
        """Apply it to all rows. The result is lazy if the source is."""


class Spectrum(Storable):
    """The spectrum of some data. Rules read its eigenvalues and hand back gains.

    Attributes
    ----------
    n : int
        The number of rows that were used.
    mean : ndarray of shape (d,)
    scale : ndarray of shape (d,) or None
        What the centred columns are divided by, if they are standardised.
    ddof : int
    eigenvalues : ndarray
        The non-zero eigenvalues in falling order, or quadrature nodes that stand for them.
    multiplicities : ndarray or None
        The weights of quadrature nodes.
    rank : int or None
        None where the route cannot know it.
    precision : str
        The arithmetic of the products in the pass over the data.
    """

    route: ClassVar[str]
    n: int
    mean: np.ndarray
    scale: np.ndarray | None
    ddof: int
    eigenvalues: np.ndarray
    multiplicities: np.ndarray | None = None
    rank: int | None
    precision: str

    def gains(self, request: Request) -> Gains:
        """Apply a request's rule to this spectrum."""
        assert request.rule is not None
        return request.rule(self)

    def operator(self, gains: Gains, basis: str = "zca") -> Operator:
        """Give the map that centres rows and multiplies each eigen-direction by its gain."""
        raise NotImplementedError

    def inverse(self, gains: Gains, basis: str = "zca") -> Operator:
        """Give the map that undoes `operator` for rows in the data's span."""
        raise NotImplementedError

    def quadratic_form(self, gains: Gains) -> Operator:
        """Give the map from a row to its squared distance, in float64, for a distance's gains."""
        raise NotImplementedError

    def embedding(self, gains: Gains) -> Operator:
        """Give a map under which Euclidean distance is the distance with these gains."""
        return self.operator(gains.roots())

    def outside_variance(self) -> float:
        """Estimate the variance that the training rows have in the directions counted as zero."""
        return 0.0

    def reused(self, request: Request) -> Spectrum:
        """Give the spectrum that another request needs, without reading the data."""
        if (request.standardize, request.ddof) != (self.scale is not None, self.ddof):
            raise ValueError(
                f"The {self.route} route must read the data again to change standardize or ddof."
            )
        return self

    def facts(self) -> dict[str, Any]:
        """Give this route's own lines for a report."""
        return {}


def require_rows(n_rows: int, ddof: int) -> None:
    """Refuse data with too few rows for a covariance."""
    if not n_rows:
        raise ValueError("The data have no rows (0 samples), or none without missing values.")
    if n_rows <= max(1, ddof):
        raise ValueError(
            f"The data have only {n_rows} sample{'s' * (n_rows > 1)} (complete rows), and a "
            f"covariance needs at least {max(1, ddof) + 1} rows."
        )
