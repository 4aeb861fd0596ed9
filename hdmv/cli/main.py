"""The entry point, which finds the commands and runs one."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from importlib import import_module

import click

from hdmv import __version__
from hdmv.cli import commands
from hdmv.cli.errors import short_messages


class CommandFolder(click.Group):
    """A group whose commands are the modules of `hdmv.cli.commands`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(import_module(f"{commands.__name__}.{cmd_name}"), cmd_name)


@click.group(
    cls=CommandFolder,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="hdmv")
def cli() -> None:
    """Whiten data larger than memory.

    Rows are observations and columns are variables. Try `hdmv demo` first.
    """


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on `args` (default: the process's). A failure raises SystemExit."""
    with short_messages():
        cli.main(args, prog_name="hdmv", standalone_mode=False)
