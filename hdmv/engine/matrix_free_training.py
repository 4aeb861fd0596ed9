"""The training rows that a matrix-free model multiplies by: where they are, and that they last."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from hdmv.engine.plan import size_text
from hdmv.engine.training import CHANGED, GONE, TrainingDataError, packed, unpacked
from hdmv.io.readers import open_source
from hdmv.io.source import ALL, Source
from hdmv.kernels.columns import ColumnSummary
from hdmv.storable import Storable

# Lazy data with no address are loaded whole in order to be saved, up to this size.
_LARGEST_COPY_BYTES = 2**28


class TrainingData(Storable, Source):
    """A checked reference to a source. Data with no address are saved in the model itself."""

    def __init__(self, source: Source, summary: ColumnSummary, fingerprint: str | None) -> None:
        self.source, self.shape = source, tuple(source.shape)
        self.location = None if source.in_memory else source.location
        self.options = dict(source.options) if self.location else {}
        self.recorded, self.checksum = fingerprint, str(summary.checksum)
        self.n_used = summary.n
        self.values: Any = None

    @cached_property
    def source(self) -> Source:
        """The rows, opened on first use."""
        if self.values is not None:
            return unpacked(self.values, self.shape[1])
        try:
            return open_source(self.location, **self.options)
        except (OSError, ValueError) as error:
            raise TrainingDataError.at(self.location, GONE) from error

    def read(self, rows: slice, columns: slice = ALL) -> Any:
        return self.source.read(rows, columns)

    def locations(self) -> list[str]:
        if "source" in vars(self):
            return self.source.locations()
        return super().locations()

    def verify(self, summarise: Callable[[], ColumnSummary]) -> None:
        """Refuse data that differ from the fit's. Untouched files need no reading."""
        try:
            fingerprint = self.source.fingerprint() if self.location else None
            if fingerprint is not None and fingerprint == self.recorded:
                return
            if self.location is not None:  # The same values may now be laid out differently.
                self.source = open_source(self.location, **self.options)
            found = summarise() if tuple(self.source.shape) == self.shape else None
        except (OSError, ValueError) as error:
            raise TrainingDataError.at(self.location, GONE) from error
        if found is None or (found.n, str(found.checksum)) != (self.n_used, self.checksum):
            raise TrainingDataError.at(self.location, CHANGED)
        self.recorded = fingerprint

    def _state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "source"}
        if self.location is not None or self.values is not None:
            return state
        size = self.shape[0] * self.source.row_bytes
        if not self.source.in_memory and size > _LARGEST_COPY_BYTES:
            raise ValueError(
                f"A saved matrix-free model records where its training data are, and this lazy "
                f"array of {size_text(size)} has no address. Write it with hdmv.write, and fit "
                "from that path."
            )
        return state | {"values": packed(self.source)}
