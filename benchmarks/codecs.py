"""What compressing whitened floats saves and costs: ``python -m benchmarks.codecs``."""

from pathlib import Path
from typing import Any

import click
import numpy as np
import zarr
from zarr.codecs import BloscCodec, ZstdCodec

from benchmarks import harness

COLUMNS = 256
CODECS = {
    "none": None,
    "zstd": ZstdCodec(),
    "blosc-lz4": BloscCodec(cname="lz4", shuffle="shuffle"),
}


def whitened_rows(rows: int, dtype: str, folder: Path) -> tuple[np.ndarray, tuple[int, ...]]:
    """Benchmark data after whitening, and the chunk shape of its store."""
    source = zarr.open_array(harness.make_store(harness.Dataset(rows, COLUMNS, dtype), folder))
    data = np.asarray(source[:], dtype=np.float64)
    data -= data.mean(axis=0)
    values, vectors = np.linalg.eigh(data.T @ data / (rows - 1))
    return (data @ (vectors / np.sqrt(values))).astype(dtype), source.chunks


def measure(
    white: np.ndarray, chunks: tuple[int, ...], codec: Any, folder: Path
) -> tuple[int, float, float]:
    """Stored bytes, and seconds to write and to read, for one fresh store."""
    with harness.scratch_store(folder) as path:
        store = zarr.create_array(
            path,
            shape=white.shape,
            chunks=chunks,
            dtype=white.dtype,
            compressors=codec,
            config={"write_empty_chunks": True},
        )
        write = harness.best_time(lambda: store.set_basic_selection(..., white), repeats=1)
        read = harness.best_time(lambda: store[...], repeats=1)
        return store.nbytes_stored(), write, read


@click.command(context_settings={"show_default": True})
@click.option("--chunks", type=click.IntRange(1), default=16, help="Chunks of 30 MB to write.")
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32")
@click.option("--repeats", type=click.IntRange(1), default=3, help="The best time counts.")
@harness.folder_option
def main(chunks: int, dtype: str, repeats: int, folder: Path) -> None:
    """Write and read whitened data through Zarr with each codec, in the page cache."""
    # Whole chunks only: the padding of a last, partial one would flatter the compressors.
    rows = chunks * (harness.CHUNK_BYTES // (COLUMNS * np.dtype(dtype).itemsize))
    white, chunk_shape = whitened_rows(rows, dtype, folder)
    print(harness.describe_machine("numcodecs"), end="\n\n")
    print(f"### {rows:,} x {COLUMNS} whitened {dtype}, {white.nbytes / 1e6:.0f} MB\n")
    table = []
    for name, codec in CODECS.items():
        trials = [measure(white, chunk_shape, codec, folder) for _ in range(repeats)]
        size, write, read = np.min(trials, axis=0)
        table.append([name, f"{size / white.nbytes:.1%}", f"{write:.2f} s", f"{read:.2f} s"])
    harness.print_table(("codec", "size", "write", "read"), table)


if __name__ == "__main__":
    main()
