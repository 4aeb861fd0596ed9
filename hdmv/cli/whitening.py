"""The options that choose a whitening, and the job that applies one."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import click

from hdmv.cli.job import Job
from hdmv.cli.options import given, option, refuse_options

CLASSICAL_METHODS = ("zca", "pca", "cholesky", "zca-cor", "pca-cor")
METHODS = ("iterative", "minimal-variance", "simplicial", *CLASSICAL_METHODS)
DEFAULT_STEP_TERMS = 2


@dataclass(frozen=True)
class WhiteningOptions:
    """The options that say which whitening to fit."""

    method: str | None = option(
        "--method",
        type=click.Choice(METHODS, case_sensitive=False),
        metavar="METHOD",
        help=f"One of {', '.join(METHODS)}.  [default: iterative]",
    )
    k: int | None = option(
        "--k",
        type=click.IntRange(min=1),
        metavar="K",
        help="Terms of the minimal-variance polynomial, or dimension of the simplices; either "
        "whitens only partly. Without --method, this and the next two imply minimal-variance.  "
        "[default: 5, simplicial 3]",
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
        elif method == "simplicial":
            refuse_options("--alpha", "--form", reason="with --method simplicial")
        from hdmv.estimators import simplicial_whitening, whitening

        model: Any
        if method == "minimal-variance":
            model = whitening.MinimalVarianceWhitening(**polynomial)
        elif method == "simplicial":
            model = simplicial_whitening.SimplicialWhitening(**polynomial)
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
