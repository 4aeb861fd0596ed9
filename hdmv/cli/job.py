"""What every command shares: its options, its files, its progress bar and its report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from hdmv.cli.options import Callback, given, json_object, option, option_group, refuse_options
from hdmv.cli.reading import ReadingOptions
from hdmv.cli.report import Report
from hdmv.io.stores import default_options, reaching

if TYPE_CHECKING:
    from hdmv.io.source import Source

compressor_option = click.option(
    "--compressor",
    type=click.Choice(["none", "zstd", "blosc"]),
    help="Codec of the output.  [default: none]",
)


@dataclass(frozen=True)
class Job:
    """The options of every command. A new field here is a new option on all of them."""

    route: str = option(
        "--route",
        default="auto",
        metavar="ROUTE",
        show_default=True,
        help="How to find the spectrum: auto, covariance, gram, matrix-free, or the estimates "
        "projection, sample and marchenko-pastur.",
    )
    nan_policy: str | None = option(
        "--nan-policy",
        type=click.Choice(["raise", "omit"]),
        help="Stop at a NaN or infinity, or skip such rows and write NaN.  [default: raise]",
    )
    memory: str | None = option(
        "--memory",
        metavar="SIZE",
        help="Budget of this process or each worker, such as 500MB.  [default: half its RAM]",
    )
    seed: int = option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        default=0,
        metavar="SEED",
        help="Seed of anything random.  [default: 0]",
    )
    scheduler: str | None = option(
        "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster of this scheduler."
    )
    workers: int | None = option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Run on a local cluster of N processes.  [default: threads of this process]",
    )
    storage_options: Mapping[str, Any] | None = option(
        "--storage-options",
        metavar="JSON",
        callback=json_object,
        help="""fsspec's settings for URLs, such as '{"anon": true}'.""",
    )
    target_options: Mapping[str, Any] | None = option(
        "--target-storage-options",
        metavar="JSON",
        callback=json_object,
        help="The same for what is written, if they differ.",
    )
    resume: bool = option("--resume", is_flag=True, help="Continue an interrupted run.")
    overwrite: bool = option("--overwrite", is_flag=True, help="Replace targets that exist.")
    as_json: bool = option("--json", is_flag=True, help="Print the report as JSON.")
    quiet: bool = option("--quiet", "-q", is_flag=True, help="Show no progress and no text report.")
    reading: ReadingOptions | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set up what lasts as long as the command."""
        with ExitStack() as stack:
            stack.enter_context(default_options(self.storage_options))
            if self.scheduler is not None:
                refuse_options("--workers", reason="with --scheduler, whose cluster has its own")
            if self.scheduler is not None or self.workers is not None:
                from hdmv.engine.cluster import connected

                stack.enter_context(connected(self.scheduler, self.workers))
            if not self.quiet:
                from hdmv.cli.progress import show_progress

                stack.enter_context(show_progress())
            yield

    def open(self, path: str, targets: Sequence[str | None], model: str | None = None) -> Source:
        """Open the input, and check `targets` against it, a `model` being read and each other."""
        from hdmv.engine.progress import announce
        from hdmv.io.readers import open_source

        with reaching(path):
            source = open_source(path, **(self.reading.keywords() if self.reading else {}))
        for note in source.notes:
            announce(note)
        self.check_targets(targets, [source] if model is None else [source, model])
        return source

    def check_targets(self, targets: Sequence[str | None], sources: Sequence[Any] = ()) -> None:
        """Refuse, before any work, a target that cannot be written safely. None is skipped."""
        from hdmv.io.target import check_apart, check_target

        paths = [target for target in targets if target is not None]
        for path in paths:
            replaces = self.overwrite or self.resume  # `apply` finds out whose store it is.
            check_target(path, sources, replaces, storage_options=self.target_options)
        check_apart(paths)

    def apply(
        self,
        source: Source,
        target: str,
        model: Any,
        apply: Callable[[Source], Any],
        **options: Any,
    ) -> Any:
        """Fit `model` if need be, and write `apply(source)`. `options` are `fit_and_apply`'s."""
        from hdmv.estimators.jobs import fit_and_apply

        options |= {"resume": self.resume, "storage_options": self.target_options}
        return fit_and_apply(source, target, model, apply, self.overwrite, **options)

    def configure(self, estimator: Any) -> Any:
        """Set those of the shared options that an unfitted `estimator` has."""
        return _set_known(
            estimator, route=self.route, random_state=self.seed, **self._run_keywords()
        )

    def load_model(self, path: str, kind: type, noun: str) -> Any:
        """Load a model of class `kind` (a `noun`), and set the options that outlast the fit."""
        from hdmv.estimators.persistence import load

        model = load(path)
        if not isinstance(model, kind):
            raise ValueError(f"The model {path} is a {type(model).__name__}, not a {noun}.")
        return _set_known(model, **self._run_keywords())

    def save_model(self, model: Any, path: str) -> None:
        from hdmv.estimators.persistence import save

        save(model, path, self.overwrite, storage_options=self.target_options)

    def say(self, message: str) -> None:
        """Tell the user what is going on, beside the progress."""
        if not self.quiet:
            click.echo(message, err=True)

    def show(self, report: Report) -> None:
        if self.as_json:
            click.echo(report.as_json())
        elif not self.quiet:
            click.echo(report.as_text())

    def _run_keywords(self) -> dict[str, Any]:
        return given(memory=self.memory, nan_policy=self.nan_policy)


def job_command(function: Callable[..., Report]) -> Callback:
    """Give a command the shared and the reading options as `job`, as in `plain_job_command`."""

    @option_group("reading", ReadingOptions)
    @wraps(function)
    def run(job: Job, reading: ReadingOptions, **values: Any) -> Report:
        return function(job=replace(job, reading=reading), **values)

    return plain_job_command(run)


def plain_job_command(function: Callable[..., Report]) -> Callback:
    """Give a command the shared options as `job`, show its progress and print its report."""

    @option_group("job", Job)
    @wraps(function)
    def run(job: Job, **values: Any) -> None:
        with job.running():
            report = function(job=job, **values)
        job.show(report)

    return run


def _set_known(estimator: Any, **keywords: Any) -> Any:
    known = estimator.get_params(deep=False)
    return estimator.set_params(**{name: keywords[name] for name in keywords if name in known})
