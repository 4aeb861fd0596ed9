"""Import the libraries that only some features need."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a library of an extra, or give a command that installs it from any folder."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}: pip install {package}, or in hdmv's clone, "
            f'pip install ".[{extra}]"'
        ) from error
