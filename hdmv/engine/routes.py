"""Choose a route from the data's shape, their sparsity and the memory, and run it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from hdmv.engine import covariance
from hdmv.engine.plan import Job
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.io.source import Source

#: The module of each route. Each has ``obstacle`` and ``fit``.
ROUTES = {
    "covariance": "covariance",
    "gram": "gram",
    "matrix-free": "matrix_free",
    "projection": "matrix_free_shortcuts",
    "sample": "matrix_free_shortcuts",
    "marchenko-pastur": "matrix_free_shortcuts",
}
_EXACT = ("covariance", "gram")
# Up to this width the covariance is quick, and its model needs no training data.
_QUICK_WIDTH = 96
# An eigenproblem of a larger order takes minutes.
_SLOW_ORDER = 8000
# One stored entry, for one row and one term, costs as much as this part of the order cubed.
_SPARSE_COST = 4
_POLYNOMIALS = (
    "a polynomial method, which only estimates: MinimalVarianceWhitening (--method "
    "minimal-variance) with form A or C, or MinimalVarianceDistance"
)


def choose_route(source: Source, job: Job, request: Request) -> str:
    """Name the route that a fit will take, or refuse it. No data are read."""
    if request.route not in ("auto", *ROUTES):
        raise ValueError(f"route must be one of auto, {', '.join(ROUTES)}, not {request.route!r}.")
    preferred = _preferences(source, request)
    candidates = preferred if request.route == "auto" else [request.route]
    for route in candidates:
        if not _obstacle(route, source, job, request):
            return route
    is_free = request.route == "auto" and "matrix-free" in candidates
    reason = _obstacle("matrix-free" if is_free else candidates[0], source, job, request)
    for route in preferred:
        if not _obstacle(route, source, job, request):
            kind = "exact" if route in _EXACT else "an estimate"
            raise ValueError(f"{reason} These data can take route='{route}', which is {kind}.")
    if request.basis == "cholesky" and not _obstacle("gram", source, job, Request()):
        raise ValueError(f"{reason} Cholesky needs that matrix, and method='zca' does not.")
    if request.polynomial_terms is None and request.route in ("auto", *_EXACT):
        raise ValueError(f"{reason} Data of this size can take {_POLYNOMIALS}.")
    raise ValueError(reason)


def find_spectrum(source: Source, job: Job, request: Request) -> Spectrum:
    """Read a source and give its spectrum."""
    require_rows(source.shape[0], request.ddof)
    return _module(choose_route(source, job, request)).fit(source, job, request)


def needs_polynomial(route: str) -> str:
    """Say that an estimating route cannot run a method."""
    return f"The {route} route cannot give this method's exact result. It takes {_POLYNOMIALS}."


def _module(route: str) -> Any:
    return import_module(f"hdmv.engine.{ROUTES[route]}")


def _preferences(source: Source, request: Request) -> list[str]:
    """List the routes that could serve a request, the best first."""
    n_rows, width = source.shape
    routes = ["covariance"]
    if width > n_rows and request.basis != "cholesky":
        routes.insert(0 if width > _QUICK_WIDTH else 1, "gram")
    if request.polynomial_terms is not None:
        # The estimate must win even if the model is then applied to all of its training rows.
        order = min(n_rows, width)
        applying = _SPARSE_COST * request.polynomial_terms * n_rows * source.n_stored
        is_slow = source.sparse and order > _SLOW_ORDER and order**3 > applying
        routes.insert(0 if is_slow else len(routes), "matrix-free")
    return routes


def _obstacle(route: str, source: Source, job: Job, request: Request) -> str | None:
    if route == "covariance":
        return covariance.obstacle(source.shape, job)
    if route == "gram":
        if request.basis == "cholesky":
            return "The gram route never forms the d x d matrix that Cholesky whitening factors."
        return _module(route).obstacle(source.shape, job)
    if request.polynomial_terms is None:
        return needs_polynomial(route)
    return _module(route).obstacle(source.shape, job, request)
