"""Time the classical tools against their peers: ``python -m benchmarks.multivariate PART``."""

import signal
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask.array as da
import numpy as np
import zarr
from sklearn import covariance, cross_decomposition, decomposition, discriminant_analysis, manifold
from sklearn.preprocessing import QuantileTransformer

from benchmarks import harness
from hdmv import multivariate as mv
from hdmv.kernels.blas import one_blas_thread

COLUMNS, FACTORS, CLASSES = 100, 10, 10
BLOCK_ROWS, PAIRWISE_ROWS = 50_000, 3000
STORE_BUDGET = "500MB"
HEADER = ("tool", "hdmv", "fastest peer", "its time", "ratio")
Fit = Callable[[], Any]


def labelled_block(seed: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Positive rows of heavy-tailed factors, class means and noise, and their labels."""
    model, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    loadings = model.standard_normal((FACTORS, COLUMNS)) * np.geomspace(0.5, 0.1, FACTORS)[:, None]
    means = 30 + 0.1 * model.standard_normal((CLASSES, COLUMNS))
    labels = rng.integers(0, CLASSES, n_rows)
    noise = rng.standard_normal((n_rows, COLUMNS))
    return rng.laplace(size=(n_rows, FACTORS)) @ loadings + means[labels] + noise, labels


def seconds_within(fit: Fit, limit: float) -> float:
    """The time of one call, or infinity if it was stopped at `limit`."""

    def stop(*_: Any) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, limit)
    start = time.perf_counter()
    try:
        fit()
        return time.perf_counter() - start
    except TimeoutError:
        return np.inf
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def table_row(tool: str, ours: float, peer: str, theirs: float, limit: float) -> list[str]:
    sign, theirs = ("> ", limit) if theirs == np.inf else ("", theirs)
    return [tool, f"{ours:.3g} s", peer, f"{sign}{theirs:.3g} s", f"{sign}{theirs / ours:.1f} x"]


def contests(X: np.ndarray, y: np.ndarray) -> dict[str, tuple[Fit, dict[str, Fit], float]]:
    """Each tool's fit, its peers' (the likely fastest first), and the ratio at which they stop."""
    halves = [np.ascontiguousarray(half) for half in np.hsplit(X, 2)]

    def fit(model: Any, *data: np.ndarray) -> Fit:
        return partial(model.fit, *(data or (X, y)))

    def solvers(kind: Any, option: str, names: Sequence[str], **options: Any) -> dict[str, Fit]:
        return {f"scikit-learn, {name}": fit(kind(**options, **{option: name})) for name in names}

    def normal_scores() -> None:
        np.corrcoef(QuantileTransformer(output_distribution="normal").fit_transform(X).T)

    def residual_svd() -> None:
        expected = np.outer(X.sum(axis=1), X.sum(axis=0) / X.sum())
        decomposition.TruncatedSVD(2).fit((X - expected) / np.sqrt(expected))

    linear = discriminant_analysis.LinearDiscriminantAnalysis
    quadratic = discriminant_analysis.QuadraticDiscriminantAnalysis
    factors = {"n_components": FACTORS, "random_state": 0}
    return {
        "PCA": (
            fit(mv.PCA(FACTORS)),
            solvers(decomposition.PCA, "svd_solver", ["covariance_eigh", "randomized"], **factors),
            10,
        ),
        "FactorAnalysis": (
            fit(mv.FactorAnalysis(FACTORS)),
            solvers(
                decomposition.FactorAnalysis, "svd_method", ["randomized", "lapack"], **factors
            ),
            25,
        ),
        "GraphicalLasso": (
            fit(mv.GraphicalLasso(0.2)),
            {"scikit-learn": fit(covariance.GraphicalLasso(0.2))},
            10,
        ),
        "CCA": (
            fit(mv.CCA(), *halves),
            {"scikit-learn": fit(cross_decomposition.CCA(), *halves)},
            75,
        ),
        "LinearDiscriminantAnalysis": (
            fit(mv.LinearDiscriminantAnalysis()),
            solvers(linear, "solver", ["lsqr", "eigen", "svd"]),
            20,
        ),
        "QuadraticDiscriminantAnalysis": (
            fit(mv.QuadraticDiscriminantAnalysis()),
            solvers(quadratic, "solver", ["eigen", "svd"]),
            20,
        ),
        "RegularizedDiscriminantAnalysis": (
            fit(mv.RegularizedDiscriminantAnalysis(shrinkage=0.1)),
            {"scikit-learn, shrunk QDA": fit(quadratic(solver="eigen", shrinkage=0.1))},
            20,
        ),
        "FastICA": (
            fit(mv.FastICA(**factors)),
            solvers(decomposition.FastICA, "whiten_solver", ["eigh", "svd"], **factors),
            10,
        ),
        "CorrespondenceAnalysis": (
            fit(mv.CorrespondenceAnalysis()),
            {"randomised SVD of residuals": residual_svd},
            10,
        ),
        "GaussianCopula": (fit(mv.GaussianCopula()), {"QuantileTransformer": normal_scores}, 3),
        "ClassicalMDS": (
            fit(mv.ClassicalMDS(), X[:PAIRWISE_ROWS]),
            {"scikit-learn": fit(manifold.ClassicalMDS(), X[:PAIRWISE_ROWS])},
            100,
        ),
    }


@click.group()
def main() -> None:
    """Benchmarks of hdmv.multivariate."""
    print(harness.describe_machine("scikit-learn", "dask-ml"), end="\n\n")


tools_argument = click.argument("tools", nargs=-1, type=click.Choice(mv.__all__))


@main.command("in-memory")
@tools_argument
@click.option("--rows", type=click.IntRange(BLOCK_ROWS), default=1_000_000)
def in_memory(tools: Sequence[str], rows: int) -> None:
    """Fit float64 rows of 100 columns. Any fit under two seconds gets the best of three."""
    warnings.simplefilter("ignore")
    X, y = np.empty((rows, COLUMNS)), np.empty(rows, int)
    for start in range(0, rows, BLOCK_ROWS):
        part = slice(start, start + BLOCK_ROWS)
        X[part], y[part] = labelled_block(start, len(y[part]))
    table = []
    for tool, (fit, peers, patience) in contests(X, y).items():
        if tools and tool not in tools:
            continue
        ours = harness.best_time(fit)
        times: dict[str, float] = {}
        for name, peer in peers.items():
            limit = min([patience * ours, *times.values()])
            times[name] = seconds_within(peer, limit)
            if times[name] < 2:
                times[name] = min(times[name], harness.best_time(peer, 2))
        best = min(times, key=times.__getitem__)
        table.append(table_row(tool, ours, best, times[best], patience * ours))
    harness.print_table(HEADER, table)


def pca_of_store(tool: str, store: str) -> list[float]:
    """Fit ten components of a store, and give their variances."""
    if tool == "hdmv":
        model = mv.PCA(FACTORS).fit(store)
    elif tool == "IncrementalPCA":
        data, model = zarr.open_array(store, mode="r"), decomposition.IncrementalPCA(FACTORS)
        for start in range(0, data.shape[0], data.chunks[0]):
            model.partial_fit(data[start : start + data.chunks[0]], check_input=False)
    else:
        from dask_ml.decomposition import PCA

        with one_blas_thread():
            model = PCA(FACTORS, svd_solver=tool.split()[-1]).fit(da.from_zarr(store))
    return np.asarray(model.explained_variance_).tolist()


@main.command()
@click.option("--rows", type=click.IntRange(1000), default=600_000)
@click.option("--columns", type=click.IntRange(FACTORS + 1), default=768)
@click.option("--patience", type=click.FloatRange(1), default=6.0, help="When to stop a peer.")
@harness.folder_option
def store(rows: int, columns: int, patience: float, folder: Path) -> None:
    """Fit PCA to a zstd store of float32, each tool in its own process."""
    path = harness.make_store(harness.Dataset(rows, columns), folder)
    harness.warm_page_cache(path)
    run = partial(harness.run_function, "benchmarks.multivariate:pca_of_store")
    warm = ["hdmv.multivariate.pca", "hdmv.io.zarr_source"]
    ours = min((run("hdmv", path, imports=warm) for _ in range(2)), key=lambda one: one.seconds)
    table, limit = [], patience * ours.seconds
    for peer in ("IncrementalPCA", "dask-ml, full", "dask-ml, randomized"):
        try:
            theirs = run(peer, path, imports=["dask_ml.decomposition"], limit=limit)
            seconds = theirs.seconds
            difference = f"{np.abs(np.divide(theirs.value, ours.value) - 1).max():.0e}"
        except TimeoutError:
            seconds, difference = np.inf, ""
        table.append([*table_row("PCA", ours.seconds, peer, seconds, limit), difference])
    harness.print_table(("tool", "hdmv", "peer", *HEADER[3:], "variances differ by"), table)


def fit_store(tool: str, path: str) -> None:
    """Fit one tool to the large store."""
    options = {
        "FactorAnalysis": {"n_components": FACTORS},
        "FastICA": {"n_components": FACTORS, "random_state": 0},
        "GraphicalLasso": {"alpha": 0.2},
    }
    model = getattr(mv, tool)(**options.get(tool, {}), memory=STORE_BUDGET)
    if tool == "CCA":
        model.fit(*(da.from_zarr(f"{path}/X")[:, half] for half in np.s_[:50, 50:]))
    else:
        model.fit(f"{path}/X", f"{path}/y")


@main.command()
@tools_argument
@harness.folder_option
def memory(tools: Sequence[str], folder: Path) -> None:
    """Measure each tool's peak memory on an uncompressed store of 4 GB."""
    path, rows = folder / "labelled-4GB.zarr", 10_000_000
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        create = zarr.open_group(unfinished, mode="w").create_array
        X = create(
            "X", shape=(rows, COLUMNS), chunks=(BLOCK_ROWS, COLUMNS), dtype="f4", compressors=None
        )
        y = create("y", shape=(rows,), chunks=(3 * BLOCK_ROWS,), dtype="i1")
        for start in range(0, rows, BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            X[part], y[part] = labelled_block(start, BLOCK_ROWS)
        unfinished.rename(path)
    table = []
    for tool in tools or mv.__all__:
        run = harness.run_function("benchmarks.multivariate:fit_store", tool, path)
        table.append([tool, f"{run.peak / 1e9:.2f} GB"])
    harness.print_table(("tool", "peak memory"), table)


if __name__ == "__main__":
    main()
