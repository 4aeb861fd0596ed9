"""What the benchmarks share: seeded stores, measured runs and tables. Linux and macOS only."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

CORES = os.cpu_count() or 1
CHUNK_BYTES = 30_000_000
INTEGER_SPREAD = 1000
BLAS_FACTS = ("internal_api", "architecture")
REPOSITORY = Path(__file__).resolve().parent.parent

folder_option = click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path.home() / ".cache" / "hdmv-benchmarks",
    help="Where generated stores are kept between runs.",
)


@dataclass(frozen=True)
class Dataset:
    """Correlated Gaussian rows with a non-zero mean and a covariance of the given condition."""

    rows: int
    columns: int
    dtype: str = "float32"
    seed: int = 0
    condition: float = 1e3

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns:,} {self.dtype}"

    def scaled(self, factor: float) -> "Dataset":
        """The same data with `factor` times as many rows."""
        return replace(self, rows=round(self.rows * factor))


def make_store(dataset: Dataset, folder: Path) -> Path:
    """Write `dataset` to `folder` as zstd Zarr, block by block, unless it is there already."""
    rows, columns, dtype = dataset.rows, dataset.columns, np.dtype(dataset.dtype)
    path = folder / f"{rows}x{columns}-{dtype}-seed{dataset.seed}-cond{dataset.condition:g}.zarr"
    if path.exists():
        return path

    rng = np.random.default_rng(dataset.seed)
    spread = INTEGER_SPREAD if dtype.kind == "i" else 1
    deviations = spread * np.geomspace(1, dataset.condition**-0.5, columns)
    rotation = np.linalg.qr(rng.standard_normal((columns, columns))).Q
    working = np.result_type(dtype, np.float32)
    mixing = (deviations[:, None] * rotation).astype(working)
    mean = (spread * rng.uniform(-0.5, 0.5, columns)).astype(working)

    height = min(rows, max(1, CHUNK_BYTES // (columns * dtype.itemsize)))
    unfinished = path.with_suffix(".partial")
    store = zarr.create_array(
        unfinished,
        shape=(rows, columns),
        chunks=(height, columns),
        dtype=dtype,
        compressors=zarr.codecs.ZstdCodec(),
        overwrite=True,
    )

    def write_block(start: int, block_rng: np.random.Generator) -> None:
        noise = block_rng.standard_normal((min(height, rows - start), columns), dtype=working)
        block = noise @ mixing + mean
        store[start : start + height] = block.round() if dtype.kind == "i" else block

    starts = range(0, rows, height)
    with threadpool_limits(1), ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_block, starts, rng.spawn(len(starts))))
    return unfinished.rename(path)


def warm_page_cache(store: Path) -> None:
    """Read every file of `store`, so that the first tool does not pay for the disk alone."""
    for file in store.rglob("*"):
        if file.is_file():
            file.read_bytes()


@contextmanager
def scratch_store(folder: Path) -> Iterator[Path]:
    """A free path for one output, removed afterwards with no dirty pages left to slow others."""
    folder.mkdir(parents=True, exist_ok=True)
    os.sync()
    scratch = Path(tempfile.mkdtemp(prefix="output-", dir=folder))
    try:
        yield scratch / "out.zarr"
    finally:
        shutil.rmtree(scratch)
        os.sync()


@dataclass(frozen=True)
class Run:
    """One measured process. `seconds` excludes `startup`; `peak` is resident bytes."""

    seconds: float
    peak: int
    startup: float = 0.0
    value: Any = None


class RunFailed(RuntimeError):
    """The measured process ended with an error."""


def run_command(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Run:
    """Run a command from the repository root. The result's `value` is its standard output."""
    with _child_command("watch", {"command": list(command)}) as (watcher, reply_path):
        subprocess.run(
            watcher, check=True, cwd=REPOSITORY, env={**os.environ, **(environment or {})}
        )
        reply = json.loads(reply_path.read_text())
    if reply["status"] == -signal.SIGALRM:
        raise TimeoutError("stopped at its time limit")
    if reply["status"]:
        raise RunFailed(f"exit status {reply['status']}\n{reply['stderr']}".strip())
    return Run(reply["seconds"], reply["peak"], value=reply["stdout"])


def run_function(
    function: str,
    *arguments: Any,
    imports: Sequence[str] = (),
    limit: float = 0.0,
    environment: Mapping[str, str] | None = None,
) -> Run:
    """Call ``"module:name"`` in a process of its own. Arguments and result travel as JSON.

    Importing `imports` and the function's module counts as start-up. A call that outlasts
    `limit` seconds is stopped with a `TimeoutError`; 0 sets no limit.
    """
    request = {"function": function, "arguments": arguments, "imports": imports, "limit": limit}
    with _child_command("call", request) as (caller, reply_path):
        process = run_command(caller, environment)
        return Run(peak=process.peak, **json.loads(reply_path.read_text()))


@contextmanager
def _child_command(action: str, request: Mapping[str, Any]) -> Iterator[tuple[list[str], Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        reply = Path(scratch) / "reply.json"
        text = json.dumps(request, default=os.fspath)
        yield [sys.executable, "-m", "benchmarks._child", action, text, str(reply)], reply


def best_time(function: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of `repeats` calls in this process, in seconds."""
    return min(timeit.repeat(function, number=1, repeat=repeats))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print an aligned Markdown table: labels in the first column, figures in the rest."""
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    for label, *figures in (header, rule, *rows):
        cells = [label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        print("|", " | ".join(cells), "|")
    print(flush=True)


def describe_machine(*packages: str) -> str:
    """The hardware, Python, and the versions of the core libraries and installed `packages`."""
    versions = [
        f"{name} {found.version}"
        for name in ("numpy", "dask", "zarr", "numba", *packages)
        if (found := next(iter(metadata.distributions(name=name)), None))
    ]
    memory = psutil.virtual_memory().total / 1e9
    libraries = [each for each in threadpool_info() if each["user_api"] == "blas"]
    blas = " ".join(libraries[0].get(key, "") for key in BLAS_FACTS) if libraries else "BLAS"
    return (
        f"{platform.system()} {platform.machine()}, {CORES} cores, {memory:.0f} GB, "
        f"{blas}; "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )
