"""Outlier detection, K-means and ``inspect`` against their peers.

python -m benchmarks.answers outliers | kmeans | memory
"""

import os
import signal
import sys
import time
import warnings
from pathlib import Path

import click
import numpy as np
import zarr

from benchmarks import harness

KMEANS_ROWS, KMEANS_COLUMNS, CLUSTERS = 2_000_000, 32, 10


@click.group()
def main() -> None:
    """Run one of the benchmarks."""


def _ours(X: np.ndarray) -> np.ndarray:
    import hdmv

    return -hdmv.OutlierDetector().fit(X).score_samples(X)


def _forest(X: np.ndarray) -> np.ndarray:
    from sklearn.ensemble import IsolationForest

    return -IsolationForest(random_state=0, n_jobs=-1).fit(X).score_samples(X)


def _min_cov_det(X: np.ndarray) -> np.ndarray:
    from sklearn.covariance import MinCovDet

    return MinCovDet(random_state=0).fit(X.astype(float)).dist_


def _ecod(X: np.ndarray) -> np.ndarray:
    from pyod.models.ecod import ECOD

    return ECOD().fit(X.astype(float)).decision_scores_


_DETECTORS = {"hdmv": _ours, "IsolationForest": _forest, "ECOD": _ecod, "MinCovDet": _min_cov_det}


@main.command()
@click.option("--limit", default=0.0, help="Stop MinCovDet on a set after this many seconds.")
def outliers(limit: float) -> None:
    """ROC AUC and seconds on the ODDS sets in $HDMV_DATA."""
    paths = sorted(Path(os.environ.get("HDMV_DATA", "")).glob("odds_*.npz"))
    if not paths:
        raise click.ClickException("Set HDMV_DATA to the folder of the odds_*.npz sets.")

    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    for detect in _DETECTORS.values():  # Imports are not timed.
        detect(np.random.default_rng(0).standard_normal((100, 3)))
    for path in paths:  # Nor is compiling our kernels.
        _ours(np.load(path)["X"])
    areas, seconds = np.full((2, len(paths), len(_DETECTORS)), np.nan)
    for i, path in enumerate(paths):
        with np.load(path) as arrays:
            X, y = arrays["X"], arrays["y"]
        for j, (tool, detect) in enumerate(_DETECTORS.items()):
            signal.setitimer(signal.ITIMER_REAL, limit if tool == "MinCovDet" else 0)
            areas[i, j], seconds[i, j] = _timed_area(detect, X, y)
            signal.setitimer(signal.ITIMER_REAL, 0)

    def cells(values: np.ndarray) -> list[str]:
        return ["stopped" if np.isnan(value) else f"{value:.3f}" for value in values]

    rows = [[path.stem[5:], *cells(row)] for path, row in zip(paths, areas, strict=True)]
    rows += [["mean ROC AUC", *cells(areas.mean(axis=0))], ["seconds", *cells(seconds.sum(axis=0))]]
    print(harness.describe_machine("scikit-learn", "pyod"), end="\n\n")
    harness.print_table(["set", *_DETECTORS], rows)
    bound = "more than " * bool(np.isnan(areas[:, -1]).any())
    print(f"MinCovDet takes {bound}{seconds[:, -1].sum() / seconds[:, 0].sum():.0f} times as long.")
    X = np.load(paths[0].with_name("odds_forestcover.npz"))["X"]
    ours, forest = (harness.best_time(lambda f=f: f(X)) for f in (_ours, _forest))
    print(f"forestcover: {ours:.3f} s; IsolationForest takes {forest / ours:.1f} times as long.")


def _timed_area(detect: object, X: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    from sklearn.metrics import roc_auc_score

    start = time.perf_counter()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scores = detect(X)
    except TimeoutError:
        return np.nan, time.perf_counter() - start
    seconds = time.perf_counter() - start
    return roc_auc_score(y, scores), seconds


def _blob_store(folder: Path, rows: int, columns: int, spread: float) -> Path:
    """Write round clusters whose centres have the given spread, uncompressed."""
    path = folder / f"blobs-{rows}x{columns}-spread{spread:g}.zarr"
    if not path.exists():
        rng, height = np.random.default_rng(0), harness.CHUNK_BYTES // (4 * columns)
        centres = (spread * rng.standard_normal((CLUSTERS, columns))).astype(np.float32)
        layout = {"shape": (rows, columns), "chunks": (height, columns), "dtype": "float32"}
        unfinished = path.with_suffix(".partial")
        store = zarr.create_array(unfinished, **layout, compressors=None, overwrite=True)
        for start in range(0, rows, height):
            labels = rng.integers(0, CLUSTERS, min(height, rows - start))
            noise = rng.standard_normal((len(labels), columns), np.float32)
            store[start : start + height] = centres[labels] + noise
        unfinished.rename(path)
    return path


def hdmv_centres(path: str) -> list:
    import hdmv

    return hdmv.KMeans(CLUSTERS).fit(path).cluster_centers_.tolist()


def dask_ml_centres(path: str) -> list:
    import dask.array as da
    from dask_ml.cluster import KMeans

    return KMeans(CLUSTERS, random_state=0).fit(da.from_zarr(path)).cluster_centers_.tolist()


def _inertia(path: Path, centres: list) -> float:
    from scipy.spatial.distance import cdist

    store = zarr.open_array(path, mode="r")
    blocks = (store.blocks[i] for i in range(store.cdata_shape[0]))
    return sum(cdist(block, centres, "sqeuclidean").min(axis=1).sum() for block in blocks)


@main.command()
@harness.folder_option
@click.option("--spread", "spreads", type=float, multiple=True, default=(3.0, 0.5))
@click.option("--rows", default=KMEANS_ROWS)
def kmeans(folder: Path, spreads: tuple[float, ...], rows: int) -> None:
    """Euclidean K-means on a store, against dask-ml. Clusters overlap at a spread of 0.5."""
    table = []
    for spread in spreads:
        path = _blob_store(folder, rows, KMEANS_COLUMNS, spread)
        harness.warm_page_cache(path)
        hdmv_centres(str(path))  # Compiling our kernels is not timed.
        tools = (
            ("hdmv_centres", "hdmv.estimators.clustering"),
            ("dask_ml_centres", "dask_ml.cluster"),
        )
        ours, theirs = (
            harness.run_function(f"benchmarks.answers:{name}", path, imports=[module])
            for name, module in tools
        )
        excess = _inertia(path, ours.value) / _inertia(path, theirs.value) - 1
        times = (
            f"{ours.seconds:.2f}",
            f"{theirs.seconds:.2f}",
            f"{theirs.seconds / ours.seconds:.1f}",
        )
        table.append([f"{rows:,} x {KMEANS_COLUMNS}, spread {spread:g}", *times, f"{excess:+.5%}"])
    print(harness.describe_machine("dask-ml"), end="\n\n")
    harness.print_table(["data", "hdmv s", "dask-ml s", "ratio", "our inertia"], table)


@main.command()
@harness.folder_option
@click.option("--columns", default=64)
@click.option("--store", type=click.Path(exists=True), help="Use this, and generate nothing.")
def memory(folder: Path, columns: int, store: str | None) -> None:
    """Peak memory of the three commands, with default options, on a 4 GB store."""
    path = str(store or _blob_store(folder, 10**9 // columns, columns, 3.0))
    table = []
    for name, *options in (
        ["inspect"],
        ["outliers", "--contamination", "0.01"],
        ["cluster", "--clusters", str(CLUSTERS)],
        ["cluster", "--clusters", str(CLUSTERS), "--k", "2"],
    ):
        with harness.scratch_store(folder) as target:
            paths = [path] if name == "inspect" else [path, str(target)]
            run = harness.run_command([sys.executable, "-m", "hdmv", name, *paths, *options])
        table.append([" ".join([name, *options]), f"{run.peak / 1e6:.0f}", f"{run.seconds:.1f}"])
    print(harness.describe_machine(), end="\n\n")
    harness.print_table(["command", "peak MB", "seconds"], table)


if __name__ == "__main__":
    main()
