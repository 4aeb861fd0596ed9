"""The options that choose a distance, for the commands that measure one."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import click

from hdmv.cli.job import Job
from hdmv.cli.options import given, option, refuse_options
from hdmv.cli.report import Report

#: For each method: its class, and the parameters that its options set.
METHODS = {
    "minimal-variance": ("MinimalVarianceDistance", ("k", "alpha")),
    "mahalanobis": ("MahalanobisDistance", ()),
    "simplicial": ("SimplicialDistance", ("k", "delta", "n_simplices")),
    "whitening": ("WhiteningDistance", ()),
}
_PARAMETERS = ("k", "alpha", "delta", "n_simplices")


@dataclass(frozen=True)
class DistanceOptions:
    """The options that say which distance to fit."""

    method: str | None = option(
        "--method",
        type=click.Choice(list(METHODS)),
        metavar="METHOD",
        help=f"One of {', '.join(METHODS)}.  [default: minimal-variance]",
    )
    k: int | None = option(
        "--k",
        type=click.IntRange(min=1),
        metavar="K",
        help="Terms of the polynomial, or dimension of the simplices. 1 is Euclidean, and the "
        "rank of the data is Mahalanobis.  [default: 3]",
    )
    alpha: float | None = option(
        "--alpha",
        type=float,
        metavar="ALPHA",
        help="Power in the minimal-variance constraint.  [default: 1]",
    )
    delta: float | None = option(
        "--delta",
        type=float,
        metavar="DELTA",
        help="Power of the simplices' volumes; implies simplicial.  [default: 2]",
    )
    n_simplices: int | None = option(
        "--simplices",
        type=click.IntRange(min=1),
        metavar="COUNT",
        help="Simplices to sample when --delta is not 2.  [default: 10000]",
    )
    standardize: bool = option(
        "--standardize", is_flag=True, help="Scale the columns to unit variance first."
    )

    @property
    def is_default(self) -> bool:
        """Whether none of these options was given."""
        return not (self.method or self.standardize or self._parameters())

    def build(self, job: Job, **defaults: Any) -> Any:
        """Make the unfitted estimator. `defaults` are a command's own, such as `standardize`."""
        parameters = self._parameters()
        samples = "delta" in parameters or "n_simplices" in parameters
        method = self.method or ("simplicial" if samples else "minimal-variance")
        name, accepted = METHODS[method]
        unused = [_FLAGS[key] for key in _PARAMETERS if key not in accepted]
        refuse_options(*unused, reason=f"with the {method} distance")
        import hdmv

        keywords = defaults | parameters | given(standardize=self.standardize or None)
        return job.configure(getattr(hdmv, name)(**keywords))

    def _parameters(self) -> dict[str, Any]:
        return given(**{key: getattr(self, key) for key in _PARAMETERS})


_FLAGS = {each.name: each.metadata["flag"] for each in fields(DistanceOptions)}


def refuse_distance_options(*more_flags: str) -> None:
    """Refuse the options that a saved model would ignore."""
    flags = *_FLAGS.values(), "--route", "--save-model", *more_flags
    refuse_options(*flags, reason="with --model, which is already fitted")


def add_distance(report: Report, model: Any) -> None:
    """Add a line that names a distance and its parameters."""
    kind, settings = type(model).__name__, model.get_params(deep=False)
    methods = {name: (method, keys) for method, (name, keys) in METHODS.items()}
    method, keys = methods.get(kind, (kind, ()))
    shown = {key: settings[key] for key in keys}
    if shown.get("delta") == 2:
        del shown["n_simplices"]
    details = [f"{key} = {value}" for key, value in shown.items()]
    standardize = bool(settings.get("standardize"))
    text = ", ".join([method, *details, *["standardised"] * standardize])
    report.add("Distance", text, method=method, standardize=standardize, **shown)
