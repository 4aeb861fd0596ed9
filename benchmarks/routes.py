"""The routes and shortcuts side by side, the largest jobs, and sparse input against its peers."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import zarr
from scipy import sparse

import hdmv
from benchmarks.harness import best_time, describe_machine, folder_option, print_table, run_function
from hdmv.engine.progress import watch
from hdmv.engine.routes import ROUTES
from hdmv.spectral.scores import wasserstein

IMPORTS = ("hdmv.estimators.whitening", "hdmv.engine.matrix_free_shortcuts", "dask.array")
ROWS_APPLIED = 200


def power_law(rows: int, columns: int, power: float) -> np.ndarray:
    """Gaussian rows in a random frame, whose j-th variance is ``j ** -power``."""
    rng = np.random.default_rng(0)
    rank = min(rows, columns)
    frame = np.linalg.qr(rng.standard_normal((columns, rank))).Q
    scores = rng.standard_normal((rows, rank)) * np.arange(1, rank + 1) ** (-power / 2)
    return (scores @ frame.T).astype(np.float32)


def word_counts(rows: int, columns: int, per_row: int) -> Any:
    """Rows with `per_row` entries each, in columns of which the first are the most common."""
    rng = np.random.default_rng(0)
    edges = np.arange(per_row + 1) * 2 + (
        np.linspace(0, 1, per_row + 1) ** 3 * (columns - 2 * per_row)
    ).astype(np.int32)
    places = rng.integers(edges[:-1], edges[1:], (rows, per_row), np.int32)
    values = rng.standard_exponential(places.size, np.float32)
    starts = np.arange(0, places.size + 1, per_row, dtype=np.int32)
    return sparse.csr_array((values, places.ravel(), starts), shape=(rows, columns))


def score(white: np.ndarray) -> float:
    """The Wasserstein score of centred output, from its own covariance."""
    white = white.astype(np.float64)
    products = white @ white.T if len(white) < white.shape[1] else white.T @ white
    return wasserstein(np.linalg.eigvalsh(products).clip(0) / (len(white) - 1), white.shape[1])


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def fit_and_apply(path: str, route: str) -> dict[str, float]:
    """Fit a store, and whiten a few rows."""
    model, finished = hdmv.MinimalVarianceWhitening(route=route), []
    with watch(lambda label, done, total: finished.append(done == total)):
        _, fitting = timed(lambda: model.fit(path))
    rows = hdmv.read(path)[:ROWS_APPLIED].compute()
    _, applying = timed(lambda: model.transform(rows))
    model.save(f"{path}.model", overwrite=True)
    return {"passes": sum(finished), "fit": fitting, "apply": applying}


def large_sparse() -> str:
    X, times = word_counts(200_000, 200_000, 100), []
    for model, use in (
        (hdmv.MinimalVarianceWhitening(k=5), "transform"),
        (hdmv.MinimalVarianceDistance(), "distance"),
    ):
        _, fitting = timed(lambda: model.fit(X))  # noqa: B023
        result, using = timed(lambda: getattr(model, use)(X[:ROWS_APPLIED]))  # noqa: B023
        assert np.isfinite(result).all() and model.route_ == "matrix-free"
        times.append(f"fit {fitting:.1f} s, {use} {using:.1f} s")
    return "; ".join(times)


def large_dense(path: str) -> str:
    model = hdmv.MinimalVarianceWhitening(k=5)
    _, fitting = timed(lambda: model.fit(path))
    return f"fit {fitting:.1f} s on {model.route_}"


@click.group()
def main() -> None:
    print(describe_machine("scipy", "scikit-learn"), end="\n\n")


@main.command()
@folder_option
@click.option("--score/--no-score", "scores", default=True, help="Whiten all rows, to score them.")
def table(folder: Path, scores: bool) -> None:
    """Every route on one 2,000 x 3,000 float32 store with a power-law spectrum, at k = 5."""
    path, lines = folder / "power-law-2000x3000.zarr", []
    if not path.exists():
        zarr.create_array(path, data=power_law(2000, 3000, 1), chunks=(250, 3000), compressors=None)
    for route in ROUTES:
        run = run_function("benchmarks.routes:fit_and_apply", path, route, imports=IMPORTS)
        line = [route, str(run.value["passes"]), f"{run.peak / 1e6:,.0f} MB"]
        line += [f"{run.value[step]:.2f} s" for step in ("fit", "apply")]
        if scores:
            white = hdmv.load(f"{path}.model").transform(zarr.open_array(path)[:])
        lines.append([*line, f"{score(white):.3f}" if scores else ""])
    print_table(["route", "passes", "peak", "fit", f"{ROWS_APPLIED} rows", "Wasserstein"], lines)


@main.command()
@click.option("--data", type=click.Path(path_type=Path), envvar="HDMV_DATA")
@click.option("--seeds", default=10)
def accuracy(data: Path | None, seeds: int) -> None:
    """The Wasserstein score of the output at k = 5: exact, and matrix-free over seeds."""
    sets = {f"power {power:g}": power_law(800, 600, power) for power in (0.5, 1, 2)}
    if data:
        sets["isolet"] = np.load(data / "isolet.npz")["X"]
        sets["basehock_bow"] = sparse.csr_array(np.load(data / "basehock_bow.npz")["X"])
    lines = []
    for name, X in sets.items():
        exact = hdmv.MinimalVarianceWhitening().fit(X).report()["wasserstein_after"]
        model = hdmv.MinimalVarianceWhitening(route="matrix-free")
        found = [score(model.set_params(random_state=s).fit_transform(X)) for s in range(seeds)]
        lines.append([name, *(f"{value:.3f}" for value in (exact, min(found), max(found)))])
    print_table(["data", "exact", "best seed", "worst seed"], lines)


@main.command()
@folder_option
@click.argument("kind", type=click.Choice(["sparse", "dense"]))
def large(folder: Path, kind: str) -> None:
    """Peak memory on a sparse 200,000 x 200,000 matrix or a dense 30,000 x 30,000 store."""
    path, size, height = folder / "30000x30000.zarr", 30_000, 250
    if kind == "dense" and not path.exists():
        rng = np.random.default_rng(0)
        store = zarr.create_array(
            path, shape=(size, size), chunks=(height, size), dtype="f4", compressors=None
        )
        spreads = np.arange(1, size + 1, dtype=np.float32) ** -0.25
        for start in range(0, size, height):
            store[start : start + height] = rng.random((height, size), np.float32) * spreads
    arguments = [path] * (kind == "dense")
    run = run_function(f"benchmarks.routes:large_{kind}", *arguments, imports=IMPORTS)
    print(f"{run.value}; peak {run.peak / 1e6:,.0f} MB")


@main.command("sparse")
def sparse_peers() -> None:
    """The covariance route on sparse 200,000 x 1,000 counts, against SciPy and scikit-learn."""
    from sklearn.decomposition import PCA

    X = word_counts(200_000, 1000, 30)
    whitening, distance = hdmv.Whitening("pca").fit(X), hdmv.MahalanobisDistance().fit(X)
    peer, part = PCA(whiten=True, svd_solver="covariance_eigh").fit(X), X[:50_000]
    jobs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "covariance": (lambda: hdmv.moments(X), lambda: (X.T @ X).toarray()),
        "fit": (lambda: whitening.fit(X), lambda: peer.fit(X)),
        "transform": (lambda: whitening.transform(part), lambda: peer.transform(part)),
        "distance": (
            lambda: distance.distance(part),
            lambda: np.linalg.norm(peer.transform(part), axis=1),
        ),
    }
    times = {name: [best_time(tool) for tool in tools] for name, tools in jobs.items()}
    print_table(
        ["job", "hdmv", "peer", "ratio"],
        [[name, f"{a:.3f} s", f"{b:.3f} s", f"{b / a:.1f} x"] for name, (a, b) in times.items()],
    )


@main.command()
@click.option("--seeds", default=100)
def trace(seeds: int) -> None:
    """How often the 95% interval of a trace estimate holds the truth."""
    X = power_law(700, 600, 1)
    eigenvalues, lines = np.linalg.eigvalsh(np.cov(X, rowvar=False)), []
    for function in np.sqrt, np.square:
        truth = function(eigenvalues).sum()
        runs = [hdmv.estimate_trace(X, function, random_state=seed) for seed in range(seeds)]
        held = np.mean([low <= truth <= high for low, high in (run.interval() for run in runs)])
        near = np.mean([abs(run.value - truth) <= 2 * run.standard_error for run in runs])
        lines.append([function.__name__, f"{held:.1%}", f"{near:.1%}"])
    print_table(["function", "in the interval", "within 2 standard errors"], lines)


if __name__ == "__main__":
    main()
