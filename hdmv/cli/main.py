"""The entry point, which finds the commands and runs one."""

from __future__ import annotations

import atexit
import gc
import pkgutil
from collections.abc import Sequence
from importlib import import_module

import click

from hdmv import __version__
from hdmv.cli import commands
from hdmv.cli.errors import short_messages


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="hdmv")
def cli() -> None:
    """Whiten data larger than memory, and measure distances in them.

    Rows are observations and columns are variables. Try `hdmv demo` first.
    """


for _name in (module.name for module in pkgutil.iter_modules(commands.__path__)):
    cli.add_command(getattr(import_module(f"{commands.__name__}.{_name}"), _name))


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line on `args` (default: the process's). A failure raises SystemExit."""
    if args is None:
        # Full collections would walk every object of the libraries: as they load, and at exit.
        gc.set_threshold(700, 10, 10_000)
        atexit.register(gc.freeze)
    with short_messages():
        cli.main(args, prog_name="hdmv", standalone_mode=False)
