"""What the commands share that fit a model to IN, or load one, and write OUT."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from hdmv.cli.job import Job, compressor_option, job_command
from hdmv.cli.options import Callback, option_group
from hdmv.cli.report import Report


def applying_command(name: str, group: type[Any]) -> Callable[[Callback], Callback]:
    """Give a command IN, OUT, the options of `group` as `name`, and those for model files."""
    decorators: list[Callable[[Callback], Callback]] = [
        click.argument("path", metavar="IN"),
        click.argument("target", metavar="OUT"),
        option_group(name, group),
        click.option("--save-model", metavar="PATH", help="Keep the fitted model here."),
        click.option(
            "--model", "saved", metavar="PATH", help="Apply this model instead of fitting one."
        ),
        compressor_option,
        job_command,
    ]

    def decorate(function: Callback) -> Callback:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def opened(
    job: Job, path: str, target: str, save_model: str | None, saved: str | None
) -> tuple[Any, Report]:
    """Open IN, check the targets, and begin the report."""
    source, report = job.open(path, targets=[target, save_model], model=saved), Report()
    report.add_array("input", path, source)
    if model_path := saved or save_model:
        report.add_model(model_path)
    return source, report


def reword(command: click.Command, **helps: str) -> None:
    """Replace the help of shared options that mean something else in this command."""
    for parameter in command.params:
        if isinstance(parameter, click.Option) and parameter.name in helps:
            parameter.help = helps[parameter.name]
