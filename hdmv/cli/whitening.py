"""The options that choose a whitening, and the job that applies one."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from hdmv.cli.fit_report import add_fit
from hdmv.cli.job import Job
from hdmv.cli.options import given, option, refuse_options
from hdmv.cli.report import Report

if TYPE_CHECKING:
    from hdmv.io.source import Source

CLASSICAL_METHODS = ("zca", "pca", "cholesky", "zca-cor", "pca-cor")
METHODS = ("iterative", "minimal-variance", *CLASSICAL_METHODS)
DEFAULT_STEP_TERMS = 2


@dataclass(frozen=True)
class WhiteningOptions:
    """The options that say which whitening to fit."""

    method: str | None = option(
        "--method",
        type=click.Choice(METHODS),
        metavar="METHOD",
        help=f"One of {', '.join(METHODS)}.  [default: iterative]",
    )
    k: int | None = option(
        "--k",
        type=click.IntRange(min=1),
        metavar="K",
        help="Terms of the minimal-variance polynomial, which whitens only partly. Without "
        "--method, this and the next two imply minimal-variance.  [default: 5]",
    )
    alpha: float | None = option(
        "--alpha", type=float, metavar="ALPHA", help="Power in its constraint.  [default: 0.5]"
    )
    form: str | None = option(
        "--form",
        type=click.Choice(["A", "B", "C", "D"]),
        help="Form of the polynomial.  [default: A]",
    )
    standardize: bool = option(
        "--standardize", is_flag=True, help="Scale the columns to unit variance first."
    )

    def build(self, job: Job) -> Any:
        """Make the unfitted estimator."""
        polynomial = given(k=self.k, alpha=self.alpha, form=self.form)
        method = self.method or ("minimal-variance" if polynomial else "iterative")
        if method in CLASSICAL_METHODS:
            refuse_options(
                "--k", "--alpha", "--form", reason=f"with --method {method}: it has no polynomial"
            )
        from hdmv.estimators import whitening

        model: Any
        if method == "minimal-variance":
            model = whitening.MinimalVarianceWhitening(**polynomial)
        elif method == "iterative":
            step = whitening.MinimalVarianceWhitening(**{"k": DEFAULT_STEP_TERMS, **polynomial})
            model = whitening.IterativeWhitening(step if polynomial else None)
        else:
            model = whitening.Whitening(method)
        return job.configure(model.set_params(standardize=self.standardize))


def load_whitening(job: Job, path: str) -> Any:
    """Load a saved whitening, and refuse the options that it would ignore."""
    flags = [each.metadata["flag"] for each in fields(WhiteningOptions)]
    refuse_options(
        *flags, "--route", "--save-model", reason="with --model, which is already fitted"
    )
    from hdmv.estimators.whitening import BaseWhitening

    return job.load_model(path, BaseWhitening, "whitening")


def whiten_source(
    job: Job,
    report: Report,
    source: Source,
    target: str,
    model: Any,
    *,
    compressor: str | None = None,
    fitting: bool = True,
) -> None:
    """Whiten `source` into `target`, fitting `model` if need be, and add the result to `report`."""
    from hdmv.estimators.jobs import whiten

    with report.timed(source):
        written = whiten(source, target, model, job.overwrite, compressor=compressor)
        report.add_array("output", target, written)
        add_fit(report, model, on_input=fitting)
