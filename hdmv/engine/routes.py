"""Choose a route from the data's shape and the memory, and run it."""

from __future__ import annotations

from hdmv.engine import covariance
from hdmv.engine.plan import Job
from hdmv.engine.spectrum import Request, Spectrum, require_rows
from hdmv.io.source import Source

ROUTES = {"covariance": covariance}


def choose_route(source: Source, job: Job, request: Request) -> str:
    """Name the route that a fit will take, or refuse it. No data are read."""
    if request.route not in ("auto", *ROUTES):
        raise ValueError(f"route must be one of auto, {', '.join(ROUTES)}, not {request.route!r}.")
    if reason := covariance.obstacle(source.shape, job):
        raise ValueError(reason)
    return "covariance"


def find_spectrum(source: Source, job: Job, request: Request) -> Spectrum:
    """Read a source and give its spectrum."""
    require_rows(source.shape[0], request.ddof)
    return ROUTES[choose_route(source, job, request)].fit(source, job, request)
