"""``hdmv cluster IN OUT``."""

from __future__ import annotations

import click

from hdmv.cli.distances import DistanceOptions, add_distance, refuse_distance_options
from hdmv.cli.job import Job, compressor_option, job_command
from hdmv.cli.options import option_group
from hdmv.cli.report import Report, counted

_MOST_SIZES = 20


@click.command()
@click.argument("path", metavar="IN")
@click.argument("target", metavar="OUT")
@click.option(
    "--clusters",
    "--n-clusters",
    type=click.IntRange(min=1),
    default=8,
    metavar="COUNT",
    help="Number of clusters.  [default: 8]",
)
@click.option(
    "--starts",
    type=click.IntRange(min=1),
    metavar="COUNT",
    help="Number of k-means++ starts, on a sample.  [default: up to 10]",
)
@option_group("distance", DistanceOptions)
@click.option("--save-model", metavar="PATH", help="Keep the fitted model here.")
@click.option("--model", "saved", metavar="PATH", help="Apply this model instead of fitting one.")
@compressor_option
@job_command
def cluster(
    job: Job,
    path: str,
    target: str,
    clusters: int,
    starts: int | None,
    distance: DistanceOptions,
    save_model: str | None,
    saved: str | None,
    compressor: str | None,
) -> Report:
    """Group the rows of IN by K-means, and write their labels to the Zarr array OUT.

    The distance is Euclidean unless you give --method, --k or another distance option. Each
    cluster then has its own covariance and distance. Labels count from 0; an omitted row gets -1.
    """
    from hdmv.estimators.clustering import KMeans

    if saved is None:
        measure = None if distance.is_default else distance.build(job)
        model = job.configure(KMeans(clusters, measure, n_init=starts or "auto"))
    else:
        refuse_distance_options("--clusters", "--starts")
        model = job.load_model(saved, KMeans, "K-means model")
    source = job.open(path, targets=[target, save_model], model=saved)
    report = Report()
    report.add_array("input", path, source)
    if model_path := saved or save_model:
        report.add_model(model_path)
    with report.timed(source):
        written = job.apply(
            source, target, model, model.predict, compressor=compressor, save_model=save_model
        )
        report.add_array("output", target, written)
        if model.distance is None:
            report.add("Distance", "Euclidean", method="euclidean")
        else:
            add_distance(report, model.distance)
        _add_clusters(report, model.report(), on_input=saved is None)
    return report


def _add_clusters(report: Report, fit: dict, on_input: bool) -> None:
    report.values.update(fit if on_input else {"training": fit})
    if not on_input:
        rows = counted(fit["n_rows"], "row")
        report.add("Trained on", f"{rows}; the figures below are theirs, not this input's")
    if fit["n_omitted"]:
        report.add("Omitted", f"{counted(fit['n_omitted'], 'row')} with missing values")
    sizes = fit["sizes"]
    listed = "  ".join(f"{size:,}" for size in sizes)
    text = listed if len(sizes) <= _MOST_SIZES else f"from {min(sizes):,} to {max(sizes):,}"
    report.add("Clusters", f"{len(sizes):,}")
    report.add("Sizes", text)
    report.add("Inertia", f"{fit['inertia']:.6g}")
