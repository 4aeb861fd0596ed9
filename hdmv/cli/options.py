"""Groups of options, declared as dataclasses and handed to a command as one argument."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import field, fields
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource

Callback = Callable[..., Any]


def option(flag: str, *aliases: str, **attributes: Any) -> Any:
    """Declare a dataclass field that the option `flag` fills; `attributes` are Click's."""
    return field(metadata={"flag": flag, "aliases": aliases, "attributes": attributes})


def option_group(name: str, group: type[Any]) -> Callable[[Callback], Callback]:
    """Add the options of the dataclass `group` to a command, which gets them as `name`."""
    options = [each for each in fields(group) if "flag" in each.metadata]

    def decorate(function: Callback) -> Callback:
        @wraps(function)
        def gather(**values: Any) -> Any:
            chosen = group(**{each.name: values.pop(each.name) for each in options})
            return function(**values, **{name: chosen})

        for each in reversed(options):
            flags = (each.metadata["flag"], *each.metadata["aliases"])
            click.option(*flags, each.name, **each.metadata["attributes"])(gather)
        return gather

    return decorate


def json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    """Parse an option's JSON object. An error never repeats it, since it may hold a secret."""
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter("""it must be a JSON object, such as '{"anon": true}'.""")


def refuse_options(*flags: str, reason: str) -> None:
    """Raise a usage error if the running command was given any of `flags`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        typed = context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
        if typed and parameter.opts[0] in flags:
            raise click.UsageError(f"{parameter.opts[0]} cannot be used {reason}.", context)


def given(**keywords: Any) -> dict[str, Any]:
    """Drop the keywords that are None, so that the library's own defaults apply."""
    return {name: value for name, value in keywords.items() if value is not None}
