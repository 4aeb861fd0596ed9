"""``hdmv project IN OUT``."""

from __future__ import annotations

from typing import Any

import click

from hdmv.cli.job import Job, compressor_option, job_command
from hdmv.cli.options import refuse_options
from hdmv.cli.report import Report


@click.command()
@click.argument("path", metavar="IN")
@click.argument("target", metavar="OUT")
@click.option("--components", type=click.IntRange(min=1), metavar="P", help="Columns of OUT.")
@click.option(
    "--eps",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="E",
    help="Take as many columns as keep squared distances within this share.",
)
@click.option(
    "--kind",
    type=click.Choice(["gaussian", "sparse", "sample"]),
    default="gaussian",
    show_default=True,
    help="A Gaussian matrix, a faster sparse one, or a sample of the columns.",
)
@click.option("--save-model", metavar="PATH", help="Keep the projection here.")
@click.option("--model", "saved", metavar="PATH", help="Apply this projection, not a new one.")
@compressor_option
@job_command
def project(
    job: Job,
    path: str,
    target: str,
    components: int | None,
    eps: float | None,
    kind: str,
    save_model: str | None,
    saved: str | None,
    compressor: str | None,
) -> Report:
    """Project the rows of IN to fewer columns, in the Zarr store OUT.

    Give --components or --eps. The same --seed, kind and size give the same projection.
    """
    refuse_options("--route", reason="here: a projection needs no spectrum")
    model = _build(job, components, eps, kind) if saved is None else _load(job, saved)
    source = job.open(path, targets=[target, save_model], model=saved)
    report = Report()
    report.add_array("input", path, source)
    if model_path := saved or save_model:
        report.add_model(model_path)
    with report.timed(source):
        written = job.apply(
            source, target, model, model.transform, compressor=compressor, save_model=save_model
        )
        report.add_array("output", target, written)
        _add_method(report, model)
    return report


def _build(job: Job, components: int | None, eps: float | None, kind: str) -> Any:
    if (components is None) == (eps is None):
        raise click.UsageError("Give one of --components and --eps.", click.get_current_context())
    from hdmv.estimators.reduction import RandomProjection, VariableSampler

    if components is None:
        if kind == "sample":
            refuse_options("--eps", reason="with --kind sample, which bounds no distances")
        return job.configure(RandomProjection(kind=kind).set_params(eps=eps))
    if kind == "sample":
        return job.configure(VariableSampler(components))
    return job.configure(RandomProjection(components, kind=kind))


def _load(job: Job, path: str) -> Any:
    flags = "--components", "--eps", "--kind", "--seed", "--save-model"
    refuse_options(*flags, reason="with --model, which is already drawn")
    from hdmv.estimators.reduction import BaseReduction

    return job.load_model(path, BaseReduction, "projection")


def _add_method(report: Report, model: Any) -> None:
    kind, width = getattr(model, "kind", "sample"), model.n_components_
    text = f"{kind}, {model.n_features_in_:,} columns to {width:,}"
    report.add("Method", text, kind=kind, n_components=width)
    if model.n_components == "auto":
        text = f"squared distances kept within {100 * model.eps:g}%, with high probability"
        report.add("Result", text, eps=model.eps)
    if kind == "sample":
        report.values["columns"] = model.columns_.tolist()
