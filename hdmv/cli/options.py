"""Groups of options, declared as dataclasses and handed to a command as one argument."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field, fields
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource

Callback = Callable[..., Any]


def option(flag: str, **attributes: Any) -> Any:
    """Declare a dataclass field that the option `flag` fills; `attributes` are Click's."""
    return field(metadata={"flag": flag, "attributes": attributes})


def option_group(name: str, group: type[Any]) -> Callable[[Callback], Callback]:
    """Add the options of the dataclass `group` to a command, which gets them as `name`."""

    def decorate(function: Callback) -> Callback:
        @wraps(function)
        def gather(**values: Any) -> Any:
            chosen = group(**{each.name: values.pop(each.name) for each in fields(group)})
            return function(**values, **{name: chosen})

        for each in reversed(fields(group)):
            click.option(each.metadata["flag"], each.name, **each.metadata["attributes"])(gather)
        return gather

    return decorate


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
