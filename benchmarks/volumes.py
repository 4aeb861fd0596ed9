"""Sampled simplicial distances against batched NumPy determinants over the same simplices.

python -m benchmarks.volumes speed
python -m benchmarks.volumes memory
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import zarr
from threadpoolctl import threadpool_limits

import hdmv
from benchmarks import harness

WIDTHS = (10, 100, 1000)
PEER_BATCH_BYTES = 2**18


def determinant_means(
    points: np.ndarray, bases: np.ndarray, delta: float, threads: int = 1
) -> np.ndarray:
    """Mean volume^delta by Gram determinants, in cache-sized batches."""
    size = max(64, PEER_BATCH_BYTES // bases[0].nbytes)

    def mean(point: np.ndarray) -> float:
        total = 0.0
        for start in range(0, len(bases), size):
            edges = bases[start : start + size] - point
            total += np.sum(np.abs(np.linalg.det(edges @ edges.mT)) ** (delta / 2))
        return total / len(bases)

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        return np.array(list(pool.map(mean, points)))


def compare(width: int, rows: int, peer_rows: int, model: hdmv.SimplicialDistance) -> list[str]:
    """Time both on one shape. The peer, on one core or all, scores only `peer_rows` rows."""
    X = np.random.default_rng(0).standard_normal((rows, width)) * np.geomspace(1, 0.03, width)
    powers = model.fit(X).distance(X[:peer_rows]) ** model.delta
    ours = harness.best_time(lambda: model.fit(X).distance(X), repeats=1)

    bases = model.volumes_.vertices[model.volumes_.corners]
    peer = partial(determinant_means, X[:peer_rows], bases, model.delta)
    fastest = min(harness.best_time(partial(peer, n), repeats=1) for n in {1, harness.CORES})
    theirs = fastest * rows / peer_rows
    excess = peer(harness.CORES) - determinant_means(model.centre_[None], bases, model.delta)
    error = np.abs(excess / excess.mean() - powers / powers.mean()).max()
    cells = f"{ours:.3f} s", f"{theirs:.1f} s", f"{theirs / ours:.0f} x", f"{error:.0e}"
    return [f"{rows:,} x {width:,}, k = {model.k}", *cells]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rows", default=5000, show_default=True)
@click.option("--peer-rows", default=10, show_default=True, help="Rows that NumPy really scores.")
@click.option("--simplices", default=10_000, show_default=True)
@click.option("--delta", default=1.0, show_default=True)
@click.option("--k", "orders", type=int, multiple=True, default=(3, 7), show_default=True)
def speed(rows: int, peer_rows: int, simplices: int, delta: float, orders: tuple[int, ...]) -> None:
    """Time `fit` and `distance` together. NumPy is spared the search for the centre."""
    print(harness.describe_machine(), f"{simplices:,} simplices, delta = {delta:g}", "", sep="\n")
    models = [hdmv.SimplicialDistance(k, delta, simplices, method="volumes") for k in orders]
    table = [compare(width, rows, min(rows, peer_rows), m) for m in models for width in WIDTHS]
    harness.print_table(["Data", "hdmv", "NumPy", "Speed-up", "Difference"], table)


@main.command()
@harness.folder_option
@click.option("--simplices", default=200, show_default=True)
@click.option("--columns", default=100, show_default=True)
def memory(folder: Path, simplices: int, columns: int) -> None:
    """Measure the peak memory of `hdmv distance --delta 1` on a store of 4 GB."""
    dataset = harness.Dataset(10**9 // columns, columns)
    store = harness.make_store(dataset, folder)
    with harness.scratch_store(folder) as target:
        options = ["--delta", "1", "--simplices", str(simplices), "--memory", "1GB"]
        command = [sys.executable, "-m", "hdmv", "distance", str(store), str(target), *options]
        run = harness.run_command(command)
        mean = zarr.open_array(target)[:].mean(dtype=np.float64)
    print(harness.describe_machine(), run.value, sep="\n")
    cells = [str(dataset), f"{run.seconds:.1f} s", f"{run.peak / 1e9:.2f} GB", f"{mean:.4f}"]
    harness.print_table(["Store", "Time", "Peak memory", "Mean distance"], [cells])


if __name__ == "__main__":
    main()
