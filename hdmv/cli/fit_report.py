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
    report.add("Route", f"{fit['route']}, in {fit['precision']}")
    if fit["n_omitted"]:
        report.add("Omitted", f"{counted(fit['n_omitted'], 'row')} with missing values")
    report.add("Rank", _describe_rank(fit))
    report.add("Condition", _before_and_after(fit, "condition"))
    floor = fit["wasserstein_floor"]
    best = f" ({floor:.4g} is the lowest possible at this rank)" if floor else ""
    report.add("Wasserstein", _before_and_after(fit, "wasserstein") + best)
    report.add("Result" if on_input else "Training fit", _verdict(fit))


def _add_method(report: Report, model: Any, fit: dict[str, Any]) -> None:
    settings = model.get_params()
    kind = type(model).__name__
    name = settings.get("method") or {
        "IterativeWhitening": "iterative",
        "MinimalVarianceWhitening": "minimal-variance",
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
    before, after = (fit[f"{score}_{when}"] for when in ("before", "after"))
    return f"{_figure(before)} before, {_figure(after)} after"


def _figure(value: float | None) -> str:
    # A score such as 3e-32 is rounding, and reads better as 0.
    return "unknown" if value is None else f"{round(value, 12):.4g}"


def _verdict(fit: dict[str, Any]) -> str:
    if not fit["white"]:
        return "only partly white; the default method, without --k, whitens fully"
    if fit["rank"] in (None, fit["n_columns"]):
        return "white"
    return f"white in the {counted(fit['rank'], 'direction')} that the data span"
