"""``hdmv cluster IN OUT``."""

from __future__ import annotations

import click

from hdmv.cli.applying import applying_command, opened, reword
from hdmv.cli.distances import METHODS, DistanceOptions, add_distance, refuse_distance_options
from hdmv.cli.job import Job
from hdmv.cli.report import Report, counted

_MOST_SIZES = 20


@click.command()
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
@applying_command("distance", DistanceOptions)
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
    """Group the rows of IN by K-means.

    The distance is Euclidean unless you give --method, --k or another distance option. Each
    cluster then has its own covariance and distance. The Zarr array OUT gets the labels,
    which count from 0; an omitted row gets -1.
    """
    from hdmv.estimators.clustering import KMeans

    if saved is None:
        measure = None if distance.is_default else distance.build(job)
        model = job.configure(KMeans(clusters, measure, n_init=starts or "auto"))
    else:
        refuse_distance_options("--clusters", "--starts")
        model = job.load_model(saved, KMeans, "K-means model")
    source, report = opened(job, path, target, save_model, saved)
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


reword(cluster, method=f"One of {', '.join(METHODS)}.  [default: Euclidean]")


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
    if report.values["method"] == "euclidean":  # Under their own distances, rows average 1.
        report.add("Inertia", f"{fit['inertia']:.6g}")
