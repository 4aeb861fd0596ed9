"""Time Mahalanobis distances against scikit-learn: ``python -m benchmarks.mahalanobis``."""

import sys
from functools import partial
from pathlib import Path
from timeit import default_timer

import click
import numpy as np
from sklearn.covariance import EmpiricalCovariance

import hdmv
from benchmarks import harness
from benchmarks.harness import Dataset

DATASETS = (
    Dataset(4_000_000, 4, "float64"),
    Dataset(4_000_000, 10, "float64"),
    Dataset(2_000_000, 32, "float32"),
    Dataset(2_000_000, 32, "float64"),
    Dataset(200_000, 128, "float64"),
    Dataset(150_000, 200, "float64"),
    Dataset(100_000, 300, "float32"),
    Dataset(100_000, 300, "float64"),
)
LARGE = Dataset(10_000_000, 100)
HEADER = ("rows in memory", "hdmv", "scikit-learn", "NumPy", "times hdmv's", "error")


def make_rows(dataset: Dataset) -> np.ndarray:
    rng = np.random.default_rng(dataset.seed)
    deviations = np.geomspace(1, dataset.condition**-0.5, dataset.columns)
    mixing = deviations[:, None] * np.linalg.qr(rng.standard_normal((dataset.columns,) * 2)).Q
    noise = rng.standard_normal((dataset.rows, dataset.columns), dtype=np.float32)
    return noise @ mixing.astype(dataset.dtype)


def with_hdmv(X: np.ndarray) -> np.ndarray:
    return hdmv.MahalanobisDistance().fit(X).distance(X)


def with_numpy(X: np.ndarray) -> np.ndarray:
    """The fastest plain recipe, in the data's own precision."""
    centred = X - X.mean(axis=0)
    scores = centred @ np.linalg.inv(np.linalg.cholesky(centred.T @ centred / len(X))).T
    return np.sqrt(np.einsum("ij,ij->i", scores, scores))


def table_row(dataset: Dataset) -> list[str]:
    X = make_rows(dataset)
    found = with_hdmv(X)
    ours, plain = (harness.best_time(partial(tool, X)) for tool in (with_hdmv, with_numpy))
    start = default_timer()
    EmpiricalCovariance().fit(X).mahalanobis(X)
    peer = default_timer() - start
    error = np.abs(found / with_numpy(X.astype(np.float64, copy=False)) - 1).max()
    times = [f"{seconds:.3f} s" for seconds in (ours, peer, plain)]
    return [str(dataset), *times, f"{peer / ours:.1f} x, {plain / ours:.1f} x", f"{error:.0e}"]


def peak_memory(folder: Path) -> str:
    """Score a 4 GB store with the command line's defaults, and give the time and the peak."""
    source = harness.make_store(LARGE, folder)
    with harness.scratch_store(folder) as target:
        command = [sys.executable, "-m", "hdmv", "distance", str(source), str(target)]
        run = harness.run_command([*command, "--method", "simplicial", "--delta", "2"])
    return f"hdmv distance on {LARGE}: {run.seconds:.1f} s, peak memory {run.peak / 1e9:.2f} GB"


@click.command()
@click.option("--large", is_flag=True, help="Measure the memory on a 4 GB store instead.")
@harness.folder_option
@click.option("--scale", type=click.FloatRange(0.02), default=1.0, help="Multiplies the rows.")
def main(scale: float, large: bool, folder: Path) -> None:
    """Fit and score rows in memory. The error is the largest relative one, against float64."""
    print(harness.describe_machine("scikit-learn"), end="\n\n")
    if large:
        print(peak_memory(folder))
    else:
        harness.print_table(HEADER, [table_row(dataset.scaled(scale)) for dataset in DATASETS])


if __name__ == "__main__":
    main()
