"""Read a ``.npy`` file."""

from __future__ import annotations

import numpy as np

from hdmv.io.source import ALL, Source


class NpySource(Source):
    """A ``.npy`` file, mapped anew for each read so that its pages leave with the block."""

    location: str

    def __init__(self, path: str) -> None:
        self.location = path
        try:
            values = self._map()
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is not a complete .npy file of numbers: {error}") from error
        self.shape, self.dtype, self.chunks = values.shape, values.dtype, (1,) * values.ndim

    def _map(self) -> np.ndarray:
        return np.lib.format.open_memmap(self.location, mode="r")

    def read(self, rows: slice, columns: slice = ALL) -> np.ndarray:
        return np.asarray(self._map()[(rows, columns)[: len(self.shape)]])
