"""Pictures of spectra, correlations, whitening scores and distances. They need Matplotlib."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.survey import rows_that_fit, survey
from hdmv.estimators.base import SpectralEstimator
from hdmv.estimators.inspection import Inspection, inspect, scores_by_k
from hdmv.estimators.outliers import OutlierDetector
from hdmv.estimators.whitening import BaseWhitening
from hdmv.extras import require
from hdmv.io.source import ALL
from hdmv.spectral.covariance_rules import to_correlation

require("matplotlib", "plot", "Plotting")
from matplotlib.figure import Figure  # noqa: E402

__all__ = ["correlations", "distance_histogram", "overview", "score_by_k", "spectrum"]

_MOST_COLUMNS, _MOST_NAMED, _LONGEST_NAME, _MOST_MARKED = 200, 24, 18, 60
_CORRELATION_ROWS, _HISTOGRAM_ROWS, _BINS = 2000, 100_000, 60


def spectrum(subject: Any, ax: Any = None) -> Any:
    """Draw the covariance's eigenvalues, and those that a whitening leaves.

    Parameters
    ----------
    subject : data, Inspection, or a fitted whitening or distance
        Data are inspected first, which gives a minimal-variance whitening.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    model, ax = _model(subject), ax or _new_axes()
    before, counts = model.eigenvalues_, model.spectrum_.multiplicities
    places = np.cumsum(np.ones(len(before)) if counts is None else counts)
    style = "o-" if len(before) <= _MOST_MARKED else "-"
    ax.semilogy(places, before, style, markersize=3, label="before")
    if isinstance(model, BaseWhitening):
        after = (model.gains_.values * np.sqrt(before)) ** 2
        ax.semilogy(places, after, style, markersize=3, label=_after(model))
        ax.legend()
    ax.set(title="Spectrum", xlabel="direction", ylabel="variance")
    ax.xaxis.get_major_locator().set_params(integer=True)
    return ax


def correlations(subject: Any, X: Any = None, axes: Any = None) -> Any:
    """Draw the correlations before and after a whitening, for up to 200 evenly spaced columns.

    Parameters
    ----------
    subject : data, Inspection or a fitted whitening
    X : array, Dask array, Zarr array or path, optional
        Rows, of which a sample is measured. The default is the training data's moments, which
        only the ``covariance`` route keeps.
    axes : pair of matplotlib.axes.Axes, optional

    Returns
    -------
    pair of matplotlib.axes.Axes
    """
    if not isinstance(subject, SpectralEstimator | Inspection):
        subject = inspect(subject)
    model = _model(subject)
    if not isinstance(model, BaseWhitening):
        raise ValueError(f"Correlations after need a whitening, not a {type(model).__name__}.")
    if X is None and isinstance(model.spectrum_, CovarianceSpectrum):
        covariance = model.moments_.covariance()
        matrix = model.spectrum_.matrix(model.gains_, model._request().basis)
        shown, matrix = _spaced(len(covariance)), matrix[:, _spaced(matrix.shape[1])]
        pair = covariance[np.ix_(shown, shown)], matrix.T @ covariance @ matrix
    else:
        X = subject.source if X is None and isinstance(subject, Inspection) else X
        if X is None:
            raise ValueError(f"A model on the {model.route_} route keeps no moments. Pass X.")
        rows = _sample(model, X, _CORRELATION_ROWS)
        before, after = (part[:, _spaced(part.shape[1])] for part in (rows, model.transform(rows)))
        pair = np.atleast_2d(np.cov(before.T)), np.atleast_2d(np.cov(after.T))
    axes = _new_axes(2) if axes is None else axes
    names = getattr(model, "feature_names_in_", None), model._output_names()
    widths = model.n_features_in_, len(names[1] or model.mean_)
    for i, title in enumerate(("before", _after(model))):
        image = _draw_correlations(axes[i], pair[i], widths[i], names[i] if names[1] else names[0])
        axes[i].set_title(f"Correlations {title}")
    axes[1].figure.colorbar(image, cax=axes[1].inset_axes((1.04, 0, 0.04, 1)))
    return axes


def score_by_k(subject: Any, ax: Any = None) -> Any:
    """Draw how white minimal-variance whitening makes the data, for each k.

    Parameters
    ----------
    subject : data, Inspection, or a fitted whitening or distance
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(subject, SpectralEstimator | Inspection):
        subject = inspect(subject)
    model, ax = _model(subject), ax or _new_axes()
    if isinstance(subject, Inspection):
        tables = {"as is": subject.scores, "standardised": subject.scores_standardized}
    else:
        label = "as is" if model.spectrum_.scale is None else "standardised"
        terms = 10 if model.rank_ else model._request().polynomial_terms
        tables = {label: scores_by_k(model.spectrum_, range(1, terms + 1))}
    for label, table in tables.items():
        if table:
            ax.plot(list(table), list(table.values()), "o-", markersize=4, label=label)
    if model.rank_ is not None and model.rank_ < model.n_features_in_:
        floor = 1 - model.rank_ / model.n_features_in_
        ax.axhline(floor, color="grey", linestyle="--", label="least at this rank")
    else:
        ax.set_ylim(bottom=0)
    ax.set(title="Distance from white", xlabel="k", ylabel="Wasserstein score")
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    ax.legend()
    return ax


def distance_histogram(model: Any, X: Any, ax: Any = None) -> Any:
    """Draw the rows' distances against the law that Gaussian rows would follow.

    Parameters
    ----------
    model : fitted quadratic distance or OutlierDetector
        A detector's threshold is drawn as well.
    X : array, Dask array, Zarr array or path
        Rows, of which up to 100,000 are drawn.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not (isinstance(model, OutlierDetector) or hasattr(model, "distribution")):
        raise ValueError(f"model must be a distance or a detector, not a {type(model).__name__}.")
    rows, ax = _sample(model, X, _HISTOGRAM_ROWS), ax or _new_axes()
    if isinstance(model, OutlierDetector):
        found, law, threshold = -model.score_samples(rows), model.distribution_, model.threshold_
        ax.axvline(threshold, color="black", linestyle="--", label="threshold")
    else:
        found, law, threshold = model.distance(rows), model.distribution(), 0
    # A few far rows must not squeeze all others into one bar.
    usual = np.sqrt(law.ppf([1e-4, 1 - 1e-4]))
    reach = np.clip(np.quantile(found, 0.99), usual[1], max(3 * usual[1], 2 * np.median(found)))
    low, high = min(usual[0], found.min()), 1.1 * max(reach, threshold)
    edges, n_beyond = np.linspace(low, high, _BINS + 1), np.count_nonzero(found > high)
    label = f"rows ({n_beyond:,} lie further out)" if n_beyond else "rows"
    ax.stairs(np.histogram(found, edges)[0] / len(found), edges, fill=True, alpha=0.6, label=label)
    middles = (edges[1:] + edges[:-1]) / 2
    ax.plot(middles, np.diff(law.cdf(edges**2)), color="C1", label="Gaussian law")
    ax.set(title="Distances", xlabel="distance", ylabel="share of rows")
    ax.legend()
    return ax


def overview(subject: Any) -> Figure:
    """Draw the spectrum, the score by k and the correlations, as ``hdmv inspect --plot`` does.

    Parameters
    ----------
    subject : data or Inspection

    Returns
    -------
    matplotlib.figure.Figure
        Independent of pyplot. Write it with ``savefig``.
    """
    found = subject if isinstance(subject, Inspection | SpectralEstimator) else inspect(subject)
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 4))[:, 0]
    left, right = top.subplots(1, 2)
    spectrum(found, left)
    score_by_k(found, right)
    correlations(found, axes=bottom.subplots(1, 2))
    return figure


def _model(subject: Any) -> Any:
    if isinstance(subject, SpectralEstimator):
        subject._require_fitted()
        return subject
    found = subject if isinstance(subject, Inspection) else inspect(subject)
    if found.model is None:
        raise ValueError(f"There is nothing to draw. {found.problem}")
    return found.model


def _sample(model: Any, X: Any, most: int) -> np.ndarray:
    source, job = model._open(X), model._job()
    size = max(2, min(most, rows_that_fit(source.shape[1], job) // 2))
    return survey(source, job, size)[1].read(ALL)


def _new_axes(count: int = 1) -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(1, count, figsize=(1 + 4.5 * count, 4), layout="constrained")[1]


def _after(model: Any) -> str:
    return f"after (k = {model.k})" if hasattr(model, "k") else "after"


def _spaced(width: int) -> np.ndarray:
    return np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).round().astype(int)


def _draw_correlations(ax: Any, covariance: np.ndarray, width: int, names: Any) -> Any:
    extent = (-0.5, width - 0.5, width - 0.5, -0.5)
    values = to_correlation(covariance)[0]
    image = ax.imshow(
        values, cmap="RdBu_r", vmin=-1, vmax=1, extent=extent, interpolation="nearest"
    )
    for axis, rotation in (ax.xaxis, 90), (ax.yaxis, 0):
        if names is None or width > _MOST_NAMED:
            axis.get_major_locator().set_params(integer=True)
            continue
        labels = [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 1] + "…" for n in names]
        as_text = {"parse_math": False, "usetex": False}
        axis.set_ticks(range(width), labels, rotation=rotation, fontsize=7, **as_text)
    return image
