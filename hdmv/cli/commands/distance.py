"""``hdmv distance IN OUT``."""

from __future__ import annotations

from typing import Any

import click

from hdmv.cli.applying import applying_command, opened
from hdmv.cli.distances import DistanceOptions, add_distance, refuse_distance_options
from hdmv.cli.fit_report import _describe_rank, add_route
from hdmv.cli.job import Job
from hdmv.cli.report import Report, counted


@click.command()
@applying_command("distance", DistanceOptions)
def distance(
    job: Job,
    path: str,
    target: str,
    distance: DistanceOptions,
    save_model: str | None,
    saved: str | None,
    compressor: str | None,
) -> Report:
    """Measure how far each row of IN is from the data's centre.

    The Zarr store OUT gets one distance for each row: the distance itself, not its square. With
    --model, the centre and the spread are those of the model's training data.
    """
    model = distance.build(job) if saved is None else _load(job, saved)
    source, report = opened(job, path, target, save_model, saved)
    with report.timed(source):
        written = job.apply(
            source, target, model, model.distance, compressor=compressor, save_model=save_model
        )
        report.add_array("output", target, written)
        add_distance(report, model)
        _add_fit(report, model.report(), on_input=saved is None)
    return report


def _load(job: Job, path: str) -> Any:
    refuse_distance_options()
    from hdmv.estimators.distances import QuadraticDistance

    return job.load_model(path, QuadraticDistance, "distance")


def _add_fit(report: Report, fit: dict[str, Any], on_input: bool) -> None:
    report.values.update(fit if on_input else {"training": fit})
    if not on_input:
        report.add("Trained on", counted(fit["n_rows"], "row"))
    add_route(report, fit)
    if fit["n_omitted"]:
        report.add("Omitted", f"{counted(fit['n_omitted'], 'training row')} with missing values")
    if "n_simplices" in fit:
        error = f" sampled, with a typical error of {100 * (fit['sampling_error'] or 0):.2g}%"
        report.add("Simplices", f"{fit['n_simplices']:,}{error if fit['sampled'] else ' (all)'}")
        return
    report.add("Rank", _describe_rank(fit))
    if not fit["sees_outside"] and fit["rank"] != fit["n_columns"]:
        report.add("Note", "what lies outside the training data's span adds no distance")
    ratio = f"{fit['efficiency']:.4g} (variance over Mahalanobis's; 1 is the least)"
    report.add("Efficiency", ratio)
