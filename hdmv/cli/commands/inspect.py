"""``hdmv inspect IN``."""

from __future__ import annotations

from pathlib import Path

import click

from hdmv.cli.applying import reword
from hdmv.cli.job import Job, job_command
from hdmv.cli.report import Report

_PICTURE_TYPES = (".png", ".svg", ".pdf")


@click.command()
@click.argument("path", metavar="IN")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Draw the spectrum, the correlations and the scores into this PNG, SVG or PDF file.",
)
@click.option(
    "--max-k",
    type=click.IntRange(1, 100),
    default=10,
    metavar="K",
    help="Score minimal-variance whitening for each k up to this.  [default: 10]",
)
@job_command
def inspect(job: Job, path: str, plot: Path | None, max_k: int) -> Report:
    """Say what is wrong with IN, and how to whiten it.

    The report has the missing values, the constant and dependent columns, the rank, the route and
    memory that a run would take, and how white each k would get. Unless --nan-policy is raise,
    rows with missing values are counted and set aside.
    """
    source = job.open(path, targets=[])
    if plot is not None:
        _check_picture(plot, job.overwrite)
        from hdmv import plots
    from hdmv.estimators import inspection

    report = Report()
    report.add_array("input", path, source)
    with report.timed(source):
        found = inspection.inspect(
            source,
            max_k=max_k,
            route=job.route,
            memory=job.memory,
            nan_policy=job.nan_policy or "omit",
            random_state=job.seed,
        )
        report.lines += found.lines()
        report.values.update(found.to_dict())
        if plot is not None and found.model is None:
            report.add("Plot", "none, as there is no spectrum to draw", plot=None)
        elif plot is not None:
            plots.overview(found).savefig(plot)
            report.add("Plot", click.format_filename(plot), plot=str(plot))
    return report


reword(inspect, nan_policy="Stop at a NaN or infinity, or count such rows.  [default: omit]")


def _check_picture(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _PICTURE_TYPES:
        raise ValueError(f"The name given to --plot must end in {', '.join(_PICTURE_TYPES)}.")
    if not path.parent.is_dir():
        raise ValueError(f"The folder {path.parent} for --plot does not exist.")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Replace it with --overwrite.")
