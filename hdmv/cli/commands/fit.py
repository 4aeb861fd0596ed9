"""``hdmv fit IN MODEL``."""

from __future__ import annotations

from dataclasses import replace

import click

from hdmv.cli.fit_report import add_fit
from hdmv.cli.job import Job, job_command
from hdmv.cli.options import option_group
from hdmv.cli.report import Report
from hdmv.cli.whitening import WhiteningOptions


@click.command()
@click.argument("path", metavar="IN")
@click.argument("target", metavar="MODEL")
@option_group("whitening", WhiteningOptions)
@job_command
def fit(job: Job, path: str, target: str, whitening: WhiteningOptions) -> Report:
    """Fit a whitening to IN and save it as MODEL.

    Apply it to any rows with the same columns by `hdmv whiten NEW OUT --model MODEL`.
    """
    model = whitening.build(job)
    job = replace(job, resume=False)  # A fit leaves nothing to continue from, so it starts again.
    source = job.open(path, targets=[target])
    report = Report()
    report.add_array("input", path, source)
    report.add_model(target)
    with report.timed(source):
        job.save_model(model.fit(source), target)
        add_fit(report, model)
    return report
