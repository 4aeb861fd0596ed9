"""``hdmv whiten IN OUT``."""

from __future__ import annotations

import click

from hdmv.cli.applying import applying_command, opened
from hdmv.cli.fit_report import add_fit
from hdmv.cli.job import Job
from hdmv.cli.report import Report
from hdmv.cli.whitening import WhiteningOptions, load_whitening


@click.command()
@applying_command("whitening", WhiteningOptions)
def whiten(
    job: Job,
    path: str,
    target: str,
    whitening: WhiteningOptions,
    save_model: str | None,
    saved: str | None,
    compressor: str | None,
) -> Report:
    """Whiten the rows of IN into the Zarr store OUT.

    IN is Zarr, HDF5, .npy, Parquet or CSV, of any size, at a path or URL. By default the output is
    white: its columns are uncorrelated, with mean 0 and variance 1, as far as the rank allows.
    """
    model = whitening.build(job) if saved is None else load_whitening(job, saved)
    source, report = opened(job, path, target, save_model, saved)
    with report.timed(source):
        written = job.apply(
            source, target, model, model.transform, compressor=compressor, save_model=save_model
        )
        report.add_array("output", target, written)
        add_fit(report, model, on_input=saved is None)
    return report
