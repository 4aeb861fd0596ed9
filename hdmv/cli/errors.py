"""Turn failures and warnings into a line or two on stderr."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import click

from hdmv.io.stores import is_storage_error, redacted

INTERRUPTED = 130  # what a shell reports for SIGINT

# The library names a way out as Python spells it, such as route="gram" or overwrite=True.
_KEYWORD = re.compile(
    r"(?<![\w/.-])(overwrite|resume|standardize|memory|route|nan_policy|compressor|method|form"
    r"""|columns|decimal)=(?:True\b|(["'])([\w.,: -]+)\2)"""
)
# Left by a message that gave both spellings.
_REPEATED_FLAG = re.compile(r"(--[\w -]+) \(\1\)| \([a-z_]+=(?: True or False)?\)")


@contextmanager
def short_messages() -> Iterator[None]:
    """Exit with a short message on what a user can put right. Bugs keep their traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        raise SystemExit(error.exit_code) from None
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "hdmv"
        message = error.format_message()
        hint = "Put a pattern such as '*.npy' in quotes. " * ("extra argument" in message)
        _fail(f"{message}\n{hint}See `{command} --help`.", error.exit_code)
    except (click.Abort, KeyboardInterrupt) as error:
        _fail("Interrupted." + _advice(error.__cause__ or error), INTERRUPTED)
    except MemoryError as error:
        _fail("Out of memory. Give a smaller budget with --memory." + _advice(error))
    except Exception as error:
        if not (isinstance(error, ValueError | OSError | ImportError) or is_storage_error(error)):
            raise
        _fail(_as_options(str(error)) + _advice(error))


def _advice(error: BaseException) -> str:
    return "".join(f"\n{_as_options(note)}" for note in getattr(error, "__notes__", ()))


def _fail(message: str, status: int = 1) -> NoReturn:
    if os.environ.get("HDMV_TRACEBACK"):
        raise
    click.echo(f"Error: {redacted(message)}", err=True)
    raise SystemExit(status) from None


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {redacted(_as_options(str(message)))}", err=True)


def _as_options(message: str) -> str:
    """Put a library message on one line, with its keywords spelled as options."""

    def spell(keyword: re.Match[str]) -> str:
        flag = "--" + keyword[1].replace("_", "-")
        return f"{flag} {keyword[3]}" if keyword[3] else flag

    spelled = _KEYWORD.sub(spell, " ".join(message.splitlines()))
    return _REPEATED_FLAG.sub(r"\1", spelled)
