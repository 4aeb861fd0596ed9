"""``hdmv outliers IN OUT``."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from hdmv.cli.applying import applying_command, opened, reword
from hdmv.cli.distances import DistanceOptions, add_distance, refuse_distance_options
from hdmv.cli.job import Job
from hdmv.cli.options import given, refuse_options
from hdmv.cli.report import Report, counted

if TYPE_CHECKING:
    from hdmv.io.source import Source

_COLUMNS = {
    "columns": ["score", "flag"],
    "score": "the row's distance: higher is more outlying",
    "flag": "1 for an outlier, else 0; both are NaN for an omitted row",
}
_SHARE = click.FloatRange(0, 0.5)


@click.command()
@click.option("--contamination", type=_SHARE, metavar="SHARE", help="Flag this share of the rows.")
@click.option(
    "--false-alarm-rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="RATE",
    help="Flag what Gaussian data would exceed this often.  [default: 0.01]",
)
@click.option(
    "--trim",
    type=_SHARE,
    metavar="SHARE",
    help="Share of furthest rows left out of the fit; 0 for clean data.  [default: 0.25]",
)
@click.option(
    "--top",
    type=click.IntRange(0, 1000),
    default=10,
    metavar="COUNT",
    help="Number of worst rows to list.  [default: 10]",
)
@applying_command("distance", DistanceOptions)
def outliers(
    job: Job,
    path: str,
    target: str,
    top: int,
    distance: DistanceOptions,
    save_model: str | None,
    saved: str | None,
    compressor: str | None,
    **settings: float | None,
) -> Report:
    """Score and flag the rows of IN, and list the worst.

    OUT is a Zarr array with two columns: the row's distance from the bulk of the data, and 1 if it
    is an outlier, else 0. The columns of IN are always standardised, so their units do not matter.
    To learn from clean data alone, run on them with --trim 0 --save-model, then use --model.
    """
    from hdmv.estimators.outliers import OutlierDetector

    if saved is None:
        if settings["contamination"] is not None:
            refuse_options("--false-alarm-rate", reason="with --contamination: choose one")
        measure = distance.build(job, standardize=True)
        model = job.configure(OutlierDetector(measure, **given(**settings)))
    else:
        refuse_distance_options("--contamination", "--false-alarm-rate", "--trim")
        model = job.load_model(saved, OutlierDetector, "detector of outliers")
    source, report = opened(job, path, target, save_model, saved)
    with report.timed(source):
        options = {"compressor": compressor, "save_model": save_model, "settings": _COLUMNS}
        written = job.apply(source, target, model, partial(_score_and_flag, model), **options)
        report.add_array("output", target, written)
        _add_fit(report, model)
        _add_findings(report, model, source, written, top)
    return report


reword(outliers, standardize="Changes nothing here: the columns are always standardised.")


def _score_and_flag(model: Any, source: Source) -> Any:
    from hdmv.estimators.ranking import score_table

    source = model._open(source)
    table = score_table(model._distances(source), model.threshold_, source.dtype)
    return source.restore(table, _COLUMNS["columns"])


def _add_fit(report: Report, model: Any) -> None:
    add_distance(report, model.distance_)
    rounds, trim = counted(model.n_iter_, "round"), model.trim
    trimmed = f"the nearest {100 - 100 * trim:g}% of " if trim else ""
    rows = counted(model.n_samples_seen_, "row")
    report.add("Fitted to", trimmed + rows + f", in {rounds}" * bool(trim), training=model.report())
    if model.contamination is None:
        reason = f"which {100 * model.false_alarm_rate:g}% of Gaussian rows would exceed"
    else:
        reason = f"which {100 * model.contamination:g}% of those rows exceed"
    report.add("Threshold", f"{model.threshold_:.4g}, {reason}", threshold=model.threshold_)


def _add_findings(report: Report, model: Any, source: Source, written: Any, top: int) -> None:
    from hdmv.estimators.ranking import drivers, rank_rows

    ranking = rank_rows(written, source, top, model._job())
    if n_omitted := source.shape[0] - ranking.n_rows:
        report.add("Omitted", f"{counted(n_omitted, 'row')} with missing values")
    share = ranking.n_flagged / max(1, ranking.n_rows)
    counts = {"n_rows": ranking.n_rows, "n_flagged": ranking.n_flagged, "n_omitted": n_omitted}
    report.add("Flagged", f"{counted(ranking.n_flagged, 'row')} ({share:.2%})", **counts)
    worst = report.values["worst"] = drivers(model, source, ranking)
    if not worst:
        return
    heading = "position" if "position" in worst[0] else "row"
    width = max(len(heading), *(len(str(entry[heading])) for entry in worst))
    report.add("Worst", f"{heading:>{width}}  {'score':>9}  driven by (value, share)")
    for entry in worst:
        causes = ", ".join(map(_cause, entry["drivers"]))
        report.add("", f"{entry[heading]!s:>{width}}  {entry['score']:>9.4g}  {causes}")


def _cause(driver: dict[str, Any]) -> str:
    from hdmv.estimators.inspection import column_text

    return f"{column_text(driver['column'])} ({driver['value']:.4g}, {driver['share']:.0%})"
