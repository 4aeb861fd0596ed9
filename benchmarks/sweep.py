"""Time every feature through every interface beside its peers: ``python -m benchmarks.sweep``.

A peer gets the same input as hdmv and may load it whole. Through the command line each side is a
process of its own that writes Zarr, and its start-up counts.
"""

import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import zarr

from benchmarks import harness
from benchmarks.sweep_features import CLUSTERS, FEATURES, LAZY_PEER, NARROW, Task

DTYPES = ("float32", "float64", "int16")
DOORS = ("NumPy", "Dask", "path", "path, column chunks", "command")
HEADER = ("cell", "first call", "hdmv", "fastest right peer", "its time", "its time / hdmv's")
# Idle BLAS and OpenMP threads spin for about this long, which would slow whoever came next.
SETTLE_SECONDS = 0.2


@lru_cache(maxsize=3)
def make_data(shape: str, dtype: str, seed: int) -> tuple[Any, np.ndarray]:
    """Rows of a shape drawn from the seed, in overlapping, correlated, heavy-tailed classes."""
    rng = np.random.default_rng([seed, len(shape), ord(shape[1])])
    ranges = {
        "tiny": ((200, 600), (8, 30)),
        "tall": ((300_000, 600_000), (12, 48)),
        "wide": ((100, 300), (20_000, 50_000)),
        "sparse": ((20_000, 50_000), (300, 600)),
    }
    n, d = (int(rng.integers(*bounds)) for bounds in ranges[shape])
    y = rng.integers(CLUSTERS, size=n)
    X = rng.laplace(size=(n, d)) + rng.standard_normal((CLUSTERS, d))[y]
    X += 0.6 * np.roll(X, 1, axis=1)
    X = (X * (100 if dtype == "int16" else 1)).astype(dtype)
    if shape == "sparse":
        from scipy.sparse import csr_array

        X = csr_array(X * (rng.random(X.shape) < 0.02))
    return X, y


def in_memory(data: Any) -> Any:
    if isinstance(data, str):
        return zarr.open_array(data, mode="r")[...]
    return data.compute() if hasattr(data, "dask") else data


def peer_command(feature: str, peer: str, source: str, target: str) -> None:
    result = FEATURES[feature].peers[peer](in_memory(source), np.empty(0))
    zarr.create_array(target, data=np.asarray(result), compressors=None)


@dataclass(frozen=True)
class Cell:
    feature: str
    shape: str
    dtype: str
    door: str

    def runners(self, seed: int, folder: Path) -> dict[str, Callable[[], Any]]:
        """One call for hdmv and one for each peer, each giving its result in memory."""
        feature = FEATURES[self.feature]
        X, y = make_data(self.shape, self.dtype, seed)
        name = f"{self.shape}-{self.dtype}-{len(self.door)}-{feature.counts}.zarr"
        data = self._behind_door(abs(X) if feature.counts else X, folder / name)
        eager = {name: task for name, task in feature.peers.items() if name != LAZY_PEER}
        if self.shape == "wide" and self.feature != "K-means":
            eager.pop("intelex", None)  # Its PCA forms the d x d matrix, of many gigabytes.
        if self.door == "command":
            tools = ("hdmv", *eager)
            return {tool: partial(self._process, tool, data, folder) for tool in tools}

        def peer(task: Task) -> Any:
            return task(in_memory(data), y)

        peers = {name: partial(peer, task) for name, task in eager.items()}
        if self.door == "Dask" and self.shape in NARROW and LAZY_PEER in feature.peers:
            peers[LAZY_PEER] = lambda: in_memory(feature.peers[LAZY_PEER](data, y))
        return {"hdmv": lambda: in_memory(feature.ours(data, y)), **peers}

    def _behind_door(self, X: Any, path: Path) -> Any:
        n, d = X.shape
        chunks = (n, -(-d // 12)) if "column" in self.door else (max(1, min(n, 2**21 // d)), d)
        if self.door == "Dask":
            import dask.array as da

            return da.from_array(X, chunks=chunks, name=False, asarray=False)
        if self.door == "NumPy":
            return X
        if not path.exists():
            zarr.create_array(path, data=X, chunks=chunks)
        return str(path)

    def _process(self, tool: str, source: str, folder: Path) -> np.ndarray:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            target = f"{scratch}/out.zarr"
            if tool == "hdmv":
                command = FEATURES[self.feature].command
                harness.run_command([sys.executable, "-m", "hdmv", *command, source, target])
            else:
                arguments = (self.feature, tool, source, target)
                harness.run_function("benchmarks.sweep:peer_command", *arguments)
            return in_memory(target)


def cells(features: list[str], doors: list[str], seed: int, every: bool) -> Iterator[Cell]:
    """Each feature on each shape through each door: in every dtype, or in one drawn for it."""
    rng = np.random.default_rng(seed)
    for name in features:
        feature = FEATURES[name]
        for shape, door in product(feature.shapes, doors):
            if door == "command" and not feature.command:
                continue
            if shape != "sparse" or door in ("NumPy", "Dask"):
                for dtype in DTYPES if every else [DTYPES[rng.integers(3)]]:
                    yield Cell(name, shape, dtype, door)


def timed(call: Callable[[], Any], enough: float) -> tuple[Any, float, float]:
    """A call's result, its first time and its best. One slower than `enough` is not repeated."""
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    result = call()
    first = time.perf_counter() - start
    if first > enough:
        return result, first, first
    return result, first, harness.best_time(call, int(np.clip(0.2 / first, 2, 30)))


def measure(cell: Cell, seed: int, folder: Path) -> tuple[float, list[str]]:
    feature, X = FEATURES[cell.feature], make_data(cell.shape, cell.dtype, seed)[0]
    is_right, loss = feature.is_right or (lambda _: True), feature.loss or (lambda *_: 0.0)
    runners = cell.runners(seed, folder)
    result, first, ours = timed(runners.pop("hdmv"), np.inf)
    if not is_right(result):
        raise click.ClickException(f"hdmv's result is wrong in {cell}")
    times, most_loss = {}, 1.01 * loss(X, result)
    for name, call in runners.items():
        try:
            # The allowance lets a peer import its library before it is timed again.
            result, _, seconds = timed(call, 3 * ours + 2)
        except Exception as error:
            click.echo(f"  {name} cannot do it: {str(error).strip()[-70:]!r}", err=True)
            continue
        if is_right(result) and loss(X, result) <= most_loss:
            times[name] = seconds
    n, d = X.shape
    label = f"{cell.feature}, {cell.shape} {n:,} x {d:,} {cell.dtype}, {cell.door}"
    row = [label, f"{1e3 * first:.1f} ms", f"{1e3 * ours:.2f} ms"]
    if not times:
        return np.inf, [*row, "none", "", ""]
    best = min(times, key=times.__getitem__)
    ratio = times[best] / ours
    return ratio, [*row, best, f"{1e3 * times[best]:.2f} ms", f"{ratio:.2f} x"]


@click.command(context_settings={"show_default": True})
@click.option("--feature", "features", type=click.Choice(list(FEATURES)), multiple=True)
@click.option("--door", "doors", type=click.Choice(DOORS), multiple=True)
@click.option("--shape", "shapes", multiple=True, help="tiny, tall, wide or sparse.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Draws the shapes and dtypes.")
@click.option("--every-dtype", is_flag=True, help="Run each cell in all three dtypes.")
@click.option("--cold", is_flag=True, help="Start with no compiled kernels: see 'first call'.")
def main(
    features: list[str],
    doors: list[str],
    shapes: list[str],
    seed: int,
    every_dtype: bool,
    cold: bool,
) -> None:
    """Print one row for each cell, the worst ratio first."""
    print(harness.describe_machine("scikit-learn", "scikit-learn-intelex", "faiss-cpu"), end="\n\n")
    warnings.simplefilter("ignore")
    chosen = cells(features or list(FEATURES), doors or list(DOORS), seed, every_dtype)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        if cold:
            os.environ["NUMBA_CACHE_DIR"] = scratch
        for cell in sorted(chosen, key=lambda cell: (cell.shape, cell.dtype)):
            if not shapes or cell.shape in shapes:
                results[cell] = measure(cell, seed, Path(scratch))
                click.echo(" | ".join(results[cell][1]), err=True)
    harness.print_table(HEADER, [row for _, row in sorted(results.values())])
    groups = defaultdict(list)
    for cell, (ratio, _) in results.items():
        groups[cell.shape, cell.door].append(ratio)
    summary = [
        [", ".join(group), str(len(each)), str(sum(r < 1 for r in each)), f"{median(each):.2f} x"]
        for group, each in sorted(groups.items())
    ]
    harness.print_table(("input", "cells", "slower than a peer", "median ratio"), summary)


if __name__ == "__main__":
    main()
