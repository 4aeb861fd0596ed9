"""The ``matrix-free`` route's spectrum: a few eigenpairs, and quadrature nodes for the rest."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.polynomial import Chebyshev

from hdmv.engine.matrix_free_apply import PolynomialOperator
from hdmv.engine.matrix_free_covariance import ImplicitCovariance
from hdmv.engine.plan import Job
from hdmv.engine.routes import needs_polynomial
from hdmv.engine.spectrum import Operator, Request, Spectrum
from hdmv.io.source import Source
from hdmv.spectral.dips import dips, lifted
from hdmv.spectral.gains import Gains, Recurrence
from hdmv.spectral.lanczos import Quadrature, standard_error

# The root or reciprocal of a polynomial is expanded to this accuracy, in at most so many terms.
_SERIES_TOLERANCE, _LONGEST_SERIES = 1e-9, 400


class MatrixFreeSpectrum(Spectrum):
    """An estimated spectrum, whose gains are applied by passes over the training data.

    Attributes
    ----------
    vectors : ndarray of shape (d, m)
        The deflated Ritz vectors. Their values are ``eigenvalues[:m]``.
    top : float
        A bound on the other eigenvalues.
    quadrature : Quadrature or None
        The other nodes' weights for each probe. A shortcut has none.
    most_terms : int
        The longest polynomial that these nodes can fit.
    """

    route = "matrix-free"
    multiplicities: np.ndarray
    rank = None
    precision = "float64"

    def __init__(
        self,
        covariance: ImplicitCovariance,
        deflated: tuple[np.ndarray, np.ndarray],
        rest: Quadrature | tuple[np.ndarray, np.ndarray],
        top: float,
        most_terms: int,
        record: dict[str, Any],
    ) -> None:
        self.covariance, self.top, self.most_terms = covariance, top, most_terms
        self.n, self.mean, self.ddof = covariance.n, covariance.mean, covariance.ddof
        self.scale, self.total_variance = covariance.scale, covariance.total_variance
        self.record = record
        values, self.vectors = deflated
        self.quadrature = rest if isinstance(rest, Quadrature) else None
        if isinstance(rest, Quadrature):
            self.gauss_share = rest.gauss_share(covariance.largest_rank - len(values))
            rest = rest.nodes, rest.weights(self.gauss_share).mean(axis=1)
        nodes, weights = rest
        in_use = weights > 0
        nodes = np.minimum(nodes, values.min(initial=np.inf))
        self.eigenvalues = np.append(values, nodes[in_use])
        self.multiplicities = np.append(np.ones(len(values)), weights[in_use])

    @property
    def n_deflated(self) -> int:
        """The number of eigenpairs that are treated exactly."""
        return self.vectors.shape[1]

    @property
    def spreads(self) -> np.ndarray:
        """The columns' standard deviations, which are 0 for constant ones."""
        return np.sqrt(self.covariance.variances)

    def reused(self, request: Request) -> Spectrum:
        if request.polynomial_terms is None:
            raise ValueError(needs_polynomial(self.route))
        if request.polynomial_terms > self.most_terms:
            raise ValueError(
                f"This {self.route} fit can give up to k={self.most_terms}. For "
                f"k={request.polynomial_terms}, fit to the data again."
            )
        return super().reused(request)

    def gains(self, request: Request) -> Gains:
        """Apply the rule, and damp its polynomial's highest terms where it dips."""
        gains = self.unchecked_gains(request)
        if not self.dips(gains):
            return gains
        m = self.n_deflated
        nodes = self.eigenvalues[m:]
        damped = lifted(self._polynomial(gains), nodes, self.multiplicities[m:], self.top)
        values = np.append(gains.values[:m], damped.evaluate(nodes))
        return Gains(values, float(damped.evaluate(0.0)), damped)

    def unchecked_gains(self, request: Request) -> Gains:
        """Apply the rule. A whitening is exact on the deflated pairs, and fitted to the rest.

        A distance is fitted to all the nodes, so that it is the same distance on every route.
        """
        assert request.rule is not None
        m, fitted_to = self.n_deflated, self
        if request.whitens and m < len(self.eigenvalues):
            fitted_to = copy.copy(self)
            fitted_to.eigenvalues = self.eigenvalues[m:]
            fitted_to.multiplicities = self.multiplicities[m:]
        gains = request.rule(fitted_to)
        if not request.whitens:
            return gains
        rest = gains.values if fitted_to is not self else np.empty(0)
        return replace(gains, values=np.append(self.eigenvalues[:m] ** -0.5, rest))

    def dips(self, gains: Gains) -> bool:
        """Say whether the polynomial needs a repair of its sign where there are no vectors."""
        nodes = self.eigenvalues[self.n_deflated :]
        if not len(nodes):
            return False
        return dips(
            self._polynomial(gains), nodes, self.multiplicities[self.n_deflated :], self.top
        )

    def _polynomial(self, gains: Gains) -> Recurrence:
        if gains.recurrence is None:
            raise ValueError(needs_polynomial(self.route))
        return gains.recurrence

    def operator(self, gains: Gains, basis: str = "zca") -> Operator:
        return self._operator(gains, "forward")

    def quadratic_form(self, gains: Gains) -> Operator:
        return self._operator(gains, "form")

    def embedding(self, gains: Gains) -> Operator:
        return _Deferred(self, gains)

    def inverse(self, gains: Gains, basis: str = "zca") -> Operator:
        if not gains.outside:
            raise ValueError(
                f"The {self.route} route cannot undo a polynomial with no constant term. "
                "Use form A."
            )
        return self._operator(gains, "backward", np.reciprocal)

    def _operator(
        self,
        gains: Gains,
        kind: Literal["forward", "backward", "form"],
        function: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> PolynomialOperator:
        """Make the operator of the gains, or of a function of them."""
        m, convert = self.n_deflated, function or np.asarray
        if m == len(self.eigenvalues):
            series = convert(np.array([gains.outside]))
        else:
            polynomial = self._polynomial(gains)
            degree = len(polynomial.coefficients) - 1 + polynomial.lowest_power
            series = Chebyshev.interpolate(
                lambda points: convert(polynomial.evaluate(points)),
                _LONGEST_SERIES if function else degree,
                [0, self.top],
            ).coef
            if function:
                series = self._shortened(series)
        exact = convert(gains.values[:m])
        return PolynomialOperator(
            self.covariance, self.scale, self.vectors, exact, series, self.top, kind
        )

    def _shortened(self, series: np.ndarray) -> np.ndarray:
        length = np.flatnonzero(np.abs(series) > _SERIES_TOLERANCE * abs(series[0]))[-1] + 1
        if length >= _LONGEST_SERIES:
            raise ValueError(
                f"This polynomial comes too close to 0 for the {self.route} route to take its "
                "root or inverse. Lower k, or use the covariance or gram route."
            )
        return series[:length]

    def facts(self) -> dict[str, Any]:
        constant = len(self.mean) - self.covariance.n_varying
        found = self.record | {"n_deflated": self.n_deflated, "n_constant": constant}
        if self.quadrature is None:
            return found
        # Every fit rests on such sums, and this one's error shows how well the probes did.
        nodes, total = self.quadrature.nodes, self.multiplicities @ np.sqrt(self.eigenvalues)
        error = standard_error(*self.quadrature.errors(np.sqrt(nodes), self.gauss_share))
        return found | {"root_trace": float(total), "root_trace_error": error}

    def errors(self, gains: Gains) -> dict[str, Any]:
        """Give the Wasserstein scores' standard errors, and blank what nodes cannot tell."""
        if self.n_deflated == len(self.eigenvalues):
            return {"wasserstein_before_error": 0.0, "wasserstein_after_error": 0.0}
        found: dict[str, Any] = dict.fromkeys(("condition_before", "condition_after"))
        if self.quadrature is None:
            return found | dict.fromkeys(("wasserstein_before", "wasserstein_after"))
        nodes = self.quadrature.nodes
        for when, factors in ("before", 1), ("after", self._polynomial(gains).evaluate(nodes)):
            spreads = np.abs(np.sqrt(nodes) * factors)
            terms = spreads * (spreads - 2) / len(self.mean)
            errors = self.quadrature.errors(terms, self.gauss_share)
            found[f"wasserstein_{when}_error"] = standard_error(*errors)
        return found


class _Deferred:
    """The embedding of a distance, which is expanded, or refused, only once it is used."""

    def __init__(self, spectrum: MatrixFreeSpectrum, gains: Gains) -> None:
        self.spectrum, self.gains = spectrum, gains

    def __call__(self, source: Source, job: Job) -> Any:
        return self.spectrum._operator(self.gains, "forward", np.sqrt)(source, job)
