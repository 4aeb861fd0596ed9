"""Say what a whitening found in its training data, and how white it makes them."""

from __future__ import annotations

from typing import Any

from hdmv.cli.report import Report, counted


def add_fit(report: Report, model: Any, *, on_input: bool = True) -> None:
    """Add the fitted `model` to `report`; `on_input` says that this run's input trained it."""
    fit = model.report()
    # Scores of other data are kept apart, so that no script takes them for this output's.
    report.values.update(fit if on_input else {"training": fit})
    _add_method(report, model, fit)
    if not on_input:
        rows = counted(fit["n_rows"], "row")
        report.add("Trained on", f"{rows}; the figures below are theirs, not this input's")
    add_route(report, fit)
    if fit["n_omitted"]:
        report.add("Omitted", f"{counted(fit['n_omitted'], 'row')} with missing values")
    report.add("Rank", _describe_rank(fit))
    if fit["condition_before"] is not None:
        report.add("Condition", _before_and_after(fit, "condition"))
    floor = fit["wasserstein_floor"]
    best = f" ({floor:.4g} is the lowest possible at this rank)" if floor else ""
    if fit["wasserstein_before"] is not None:
        report.add("Wasserstein", _before_and_after(fit, "wasserstein") + best)
    report.add("Result" if on_input else "Training fit", _verdict(fit))


def add_route(report: Report, fit: dict[str, Any]) -> None:
    """Add the route of a model's report and, if it only estimates, its passes and its error."""
    report.add("Route", f"{fit['route']}, in {fit['precision']}")
    if "n_deflated" not in fit:
        return
    text = (
        f"{fit['n_passes']} passes with {fit['n_probes']} probes (seed {fit['seed']}); "
        f"{counted(fit['n_deflated'], 'eigenpair')} deflated"
    )
    if "root_trace" in fit:
        share = fit["root_trace_error"] / fit["root_trace"]
        text += f"; standard error {share:.2%} in the trace of the covariance's root"
    report.add("Estimate", text)


def _add_method(report: Report, model: Any, fit: dict[str, Any]) -> None:
    settings = model.get_params()
    kind = type(model).__name__
    name = settings.get("method") or {
        "IterativeWhitening": "iterative",
        "MinimalVarianceWhitening": "minimal-variance",
        "SimplicialWhitening": "simplicial",
    }.get(kind, kind)
    polynomial = {
        key: settings[prefix + key]
        for key in ("k", "alpha", "form")
        for prefix in ("", "step__")
        if prefix + key in settings
    }
    details = [f"{key} = {value}" for key, value in polynomial.items()]
    standardize = settings["standardize"] or name.endswith("-cor")
    if standardize:
        details.append("standardised")
    if "n_iter" in fit:
        details.append(counted(fit["n_iter"], "step"))
    text = ", ".join([name, *details])
    report.add("Method", text, method=name, standardize=standardize, **polynomial)


def _describe_rank(fit: dict[str, Any]) -> str:
    if fit["rank"] is None:
        return "not known on this route"
    losses = []
    if fit["n_constant"]:
        losses.append(counted(fit["n_constant"], "constant column"))
    if fit["n_dropped"]:
        losses.append(f"{counted(fit['n_dropped'], 'eigenvalue')} counted as zero")
    text = f"{fit['rank']:,} of {fit['n_columns']:,}"
    return f"{text} ({', '.join(losses)})" if losses else text


def _before_and_after(fit: dict[str, Any], score: str) -> str:
    parts = []
    for when in ("before", "after"):
        error = fit.get(f"{score}_{when}_error")
        margin = f" (standard error {error:.2g})" if error else ""
        parts.append(f"{_figure(fit[f'{score}_{when}'])} {when}{margin}")
    return ", ".join(parts)


def _figure(value: float | None) -> str:
    # A score such as 3e-32 is rounding, and reads better as 0.
    return "unknown" if value is None else f"{round(value, 12):.4g}"


def _verdict(fit: dict[str, Any]) -> str:
    if "n_deflated" in fit:
        return "partly white, by an estimated polynomial; the exact routes can whiten fully"
    if not fit["white"]:
        return "only partly white; the default method, without --k, whitens fully"
    if fit["rank"] in (None, fit["n_columns"]):
        return "white"
    return f"white in the {counted(fit['rank'], 'direction')} that the data span"
