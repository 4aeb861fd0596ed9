"""Time the gram route and random projection against their peers: ``python -m benchmarks.wide``."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import zarr

from benchmarks import harness

CHUNK_BYTES = 2**25


def make_store(rows: int, columns: int, by: str, compressed: bool, folder: Path) -> Path:
    """Write well-conditioned float32 data in chunks of whole rows or whole columns."""
    path = folder / f"{rows}x{columns}-{by}-{'zstd' if compressed else 'raw'}.zarr"
    if path.exists():
        return path
    length = max(1, CHUNK_BYTES // (4 * (columns if by == "rows" else rows)))
    store = zarr.create_array(
        path.with_suffix(".partial"),
        shape=(rows, columns),
        chunks=(length, columns) if by == "rows" else (rows, length),
        dtype=np.float32,
        compressors=zarr.codecs.ZstdCodec() if compressed else None,
        config={"write_empty_chunks": True},
        overwrite=True,
    )
    row_scales = np.geomspace(1, 5, rows, dtype=np.float32)[:, None]

    def write_chunk(start: int) -> None:
        span, whole = slice(start, start + length), slice(None)
        part = (span, whole) if by == "rows" else (whole, span)
        shape = [len(range(size)[piece]) for size, piece in zip(store.shape, part, strict=True)]
        values = np.random.default_rng(start).random(shape, np.float32)
        values -= 0.5
        values *= row_scales[part[0]]
        store[part] = np.add(values, 1, out=values)

    with ThreadPoolExecutor(harness.CORES) as pool:
        list(pool.map(write_chunk, range(0, rows if by == "rows" else columns, length)))
    return path.with_suffix(".partial").rename(path)


def with_dask(source: str, target: str) -> None:
    """ZCA whitening by Dask's SVD, with the centring's null direction dropped."""
    import dask.array as da
    from threadpoolctl import threadpool_limits

    data = da.from_zarr(source)
    if data.numblocks[0] > 1:
        data = data.rechunk((-1, CHUNK_BYTES // (4 * len(data))))
    with threadpool_limits(1):
        left, _, axes = da.linalg.svd(data - data.mean(axis=0), coerce_signs=False)
        white = (left[:, :-1] * np.float32(np.sqrt(len(data) - 1))) @ axes[:-1]
        output = zarr.create_array(
            target, shape=white.shape, chunks=white.chunksize, dtype="f4", compressors=None
        )
        da.store(white, output.with_config({"write_empty_chunks": True}), lock=False)


def whiteness_error(path: Path, n_probes: int = 8) -> float:
    """Estimate the largest error of the output's eigenvalues from above, with random probes."""
    output: Any = zarr.open_array(path, mode="r")
    n_rows, width = output.shape[0], output.chunks[1]
    probes = np.random.default_rng(0).standard_normal((n_probes, n_rows))
    products = np.zeros_like(probes)
    for start in range(0, output.shape[1], width):
        block = output[:, start : start + width].astype(np.float64)
        products += probes @ block @ block.T
    error = products / (n_rows - 1) - (probes - probes.mean(axis=1, keepdims=True))
    return float(np.sqrt(np.mean(np.sum(error**2, axis=1))))  # The Frobenius norm.


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Benchmarks for data with more columns than rows."""
    print(harness.describe_machine("scikit-learn"), end="\n\n")


@main.command()
@click.option("--rows", default=1000)
@click.option("--columns", default=1_000_000)
@click.option("--by", type=click.Choice(["columns", "rows"]), default="columns", help="Chunking.")
@click.option("--zstd", is_flag=True, help="Compress the input.")
@click.option("--patience", default=6.0, help="Stop Dask at this many times hdmv's time; 0 skips.")
@harness.folder_option
def whiten(rows: int, columns: int, by: str, zstd: bool, patience: float, folder: Path) -> None:
    """Run `hdmv whiten` with its defaults, start-up included, and the same job by Dask's SVD."""
    source = make_store(rows, columns, by, zstd, folder)
    harness.warm_page_cache(source)
    with harness.scratch_store(folder) as target:
        command = [sys.executable, "-m", "hdmv", "whiten", str(source), str(target), "--quiet"]
        ours = harness.run_command(command)
        error = whiteness_error(target)
    table = [["hdmv", f"{ours.seconds:.1f} s", "1 x", f"{ours.peak / 1e9:.2f} GB", f"{error:.0e}"]]
    if patience:
        limit = patience * ours.seconds
        with harness.scratch_store(folder) as target:
            try:
                peer = harness.run_function(
                    "benchmarks.wide:with_dask", source, target, limit=limit
                )
                seconds = peer.seconds + peer.startup
                figures = [f"{seconds:.1f} s", f"{seconds / ours.seconds:.1f} x"]
                figures += [f"{peer.peak / 1e9:.2f} GB", f"{whiteness_error(target):.0e}"]
            except TimeoutError:
                figures = [f"> {limit:.1f} s", f"> {patience:g} x", "", ""]
        table.append(["dask.array.linalg.svd", *figures])
    harness.print_table(("tool", "time", "time / hdmv's", "peak memory", "error"), table)
    if error > 1e-3:
        raise click.ClickException("hdmv's output was not white")


@main.command()
@click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32")
@click.option("--repeats", default=2, help="The best time counts.")
def project(dtype: str, repeats: int) -> None:
    """Project 2,000 x 100,000 values in memory to 1,000 components."""
    from sklearn.random_projection import GaussianRandomProjection, SparseRandomProjection

    from hdmv import RandomProjection

    data = np.random.default_rng(0).random((2000, 100_000), np.dtype(dtype))
    table = []
    for kind, peer in {
        "gaussian": GaussianRandomProjection,
        "sparse": SparseRandomProjection,
    }.items():
        RandomProjection(8, kind=kind).fit_transform(data[:2])  # Compiles.
        ours, theirs = (
            harness.best_time(partial(model.fit_transform, data), repeats)
            for model in (RandomProjection(1000, kind=kind), peer(1000))
        )
        table.append([kind, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f} x"])
    harness.print_table(("kind", "hdmv", "scikit-learn", "ratio"), table)


if __name__ == "__main__":
    main()
