"""The options that say how to read a command's input."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import click

from hdmv.cli.options import given, option


@dataclass(frozen=True)
class ReadingOptions:
    """The options of `hdmv.read`, under the same names."""

    key: str | None = option(
        "--key",
        metavar="NAME[,NAME...]",
        help="Array to read from a group. Several of one shape are stacked as features.",
    )
    columns: str | None = option(
        "--columns",
        metavar="LIST",
        help="Columns to use, by name or position: a,b,c or 0,3,5:9.",
    )
    feature_axis: str | None = option(
        "--feature-axis",
        metavar="AXIS",
        help="Number or name of the axis that holds the features.  [default: the last]",
    )
    delimiter: str | None = option(
        "--delimiter", metavar="CHAR", help="CSV: what separates the fields, or tab or space."
    )
    decimal: str | None = option(
        "--decimal", type=click.Choice([".", ","]), help="CSV: the decimal mark."
    )
    header: bool | None = option(
        "--header/--no-header", default=None, help="CSV: whether the first row names the columns."
    )
    skip_lines: int | None = option(
        "--skip-lines", type=click.IntRange(min=0), metavar="N", help="CSV: lines above the table."
    )
    missing: str | None = option(
        "--missing", metavar="LIST", help="CSV: further texts that mean no value, such as ?,-999."
    )
    encoding: str | None = option(
        "--encoding", metavar="NAME", help="CSV: the text encoding.  [default: utf-8]"
    )

    def keywords(self) -> dict[str, Any]:
        """Give the options that were set, as keywords of `open_source`."""
        return given(**asdict(self))
