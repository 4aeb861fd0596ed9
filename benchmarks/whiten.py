"""Time whitening from zstd Zarr to uncompressed Zarr: ``python -m benchmarks.whiten``."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import zarr

from benchmarks import chart, harness
from benchmarks.harness import Dataset, Run
from benchmarks.whiten_tools import TOOLS

SHAPES = ("wide", "narrow", "int16", "float32")
CHARTED = ("hdmv", "dask", "sklearn", "intelex")
DRAWN_BYTES = 1e9
WHITE_TOLERANCE = 1e-3
CHECK_VALUES = 8_000_000
HEADER = ("tool", "time", "time / hdmv's", "start-up", "peak memory", "error", "white")


def datasets(seed: int) -> dict[str, Dataset]:
    """Two fixed shapes, and two of about 1 GB whose widths are drawn from `seed`."""
    rng = np.random.default_rng(seed)

    def draw(dtype: str, narrowest: int, widest: int) -> Dataset:
        columns = round(narrowest * (widest / narrowest) ** rng.random())
        return Dataset(int(DRAWN_BYTES / columns / np.dtype(dtype).itemsize), columns, dtype, seed)

    return {
        "wide": Dataset(600_000, 768),
        "narrow": Dataset(12_000_000, 32),
        "int16": draw("int16", 16, 400),
        "float32": draw("float32", 48, 640),
    }


def whiteness_error(path: Path, dataset: Dataset) -> float:
    """The largest departure of a mean from 0 or a covariance eigenvalue from 1, in float64."""
    output: Any = zarr.open_array(path, mode="r")
    found = (output.shape, output.dtype, output.compressors)
    if found != ((dataset.rows, dataset.columns), np.float32, ()):
        raise harness.RunFailed(f"wrong shape, dtype or codec in the output: {found}")
    total, products = np.zeros(dataset.columns), np.zeros((dataset.columns, dataset.columns))
    height = output.chunks[0] * max(1, CHECK_VALUES // (output.chunks[0] * dataset.columns))
    for start in range(0, dataset.rows, height):
        block = output[start : start + height].astype(np.float64)
        total += np.ones(len(block)) @ block
        products += block.T @ block
    if not np.isfinite(products).all():
        return np.inf
    mean = total / dataset.rows
    covariance = (products - np.outer(total, mean)) / (dataset.rows - 1)
    return max(np.abs(np.linalg.eigvalsh(covariance) - 1).max(), np.abs(mean).max())


@dataclass(frozen=True)
class Contest:
    """One dataset, and the conditions under which every tool meets it."""

    dataset: Dataset
    folder: Path
    numba_cache: str

    def run(self, name: str, limit: float = 0.0, check: bool = False) -> Run:
        """One run of a tool. With `check`, its `value` is the whiteness error."""
        source = harness.make_store(self.dataset, self.folder)
        harness.warm_page_cache(source)
        with harness.scratch_store(self.folder) as target:
            run = harness.run_function(
                f"benchmarks.whiten_tools:{TOOLS[name].function}",
                source,
                target,
                imports=TOOLS[name].imports,
                limit=limit,
                environment={"NUMBA_CACHE_DIR": self.numba_cache},
            )
            return replace(run, value=whiteness_error(target, self.dataset)) if check else run

    def best(self, name: str, repeats: int, limit: float) -> Run:
        """The shortest time and the highest peak of the runs that end within `limit`."""
        runs: list[Run] = []
        for _ in range(repeats):
            try:
                runs.append(self.run(name, limit, check=name != "floor" and not runs))
            except TimeoutError:
                continue
        if not runs:
            raise TimeoutError
        fastest = min(runs, key=lambda run: run.seconds)
        return replace(fastest, peak=max(run.peak for run in runs), value=runs[0].value)


def table_row(label: str, run: Run, ours: Run | None) -> list[str]:
    checked = run.value is not None
    return [
        label,
        f"{run.seconds:.2f} s",
        f"{run.seconds / ours.seconds:.2f} x" if ours else "",
        f"{run.startup:.2f} s",
        f"{run.peak / 1e9:.2f} GB",
        f"{run.value:.0e}" if checked else "",
        ("yes" if run.value <= WHITE_TOLERANCE else "NO") if checked else "",
    ]


def compare(
    contest: Contest, tools: list[str], repeats: int, patience: float
) -> tuple[dict[str, Run], bool]:
    """Print one dataset's table. Give the runs, and whether all worked and hdmv's was white."""
    print(f"### {contest.dataset}\n", flush=True)
    runs: dict[str, Run] = {}
    rows, sound = [], True
    for name in tools:
        label = TOOLS[name].label
        limit = patience * runs["hdmv"].seconds if "hdmv" in runs and name != "floor" else 0.0
        try:
            first = contest.run(name) if name == "hdmv" else None
            runs[name] = contest.best(name, repeats, limit)
        except TimeoutError:
            rows.append([label, f"> {limit:.2f} s", f"> {patience:g} x", "", "", "", ""])
        except harness.RunFailed as error:
            click.echo(f"{label} failed: {error}", err=True)
            rows.append([label, "failed", "", "", "", "", ""])
            sound = False
        else:
            rows.append(table_row(label, runs[name], runs.get("hdmv")))
            if first:
                rows.append(table_row("hdmv, first call (compiles)", first, runs[name]))
                sound &= runs[name].value <= WHITE_TOLERANCE
    harness.print_table(HEADER, rows)
    if {"hdmv", "floor"} <= runs.keys():
        distance = runs["hdmv"].seconds / runs["floor"].seconds
        print(f"hdmv takes {distance:.2f} times as long as the floor.\n", flush=True)
    return runs, sound


def subset_option(flag: str, choices: tuple[str, ...]) -> Callable[..., Any]:
    """An option that takes some of `choices`, separated by commas, and keeps their order."""

    def parse(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
        chosen = {click.Choice(choices)(name, parameter, context) for name in text.split(",")}
        return [name for name in choices if name in chosen]

    return click.option(flag, default=",".join(choices), callback=parse, help="Comma-separated.")


@click.command(context_settings={"show_default": True})
@subset_option("--shapes", SHAPES)
@subset_option("--tools", tuple(TOOLS))
@click.option("--scale", type=click.FloatRange(0.002), default=1.0, help="Multiplies the rows.")
@click.option("--repeats", type=click.IntRange(1), default=1, help="The best time counts.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Draws the last two shapes.")
@click.option(
    "--patience",
    type=click.FloatRange(0),
    default=6.0,
    help="Stop a peer once it has run this many times as long as hdmv. 0 waits.",
)
@click.option("--chart", "chart_path", type=click.Path(path_type=Path), help="Draw the times here.")
@harness.folder_option
def main(
    shapes: list[str],
    tools: list[str],
    scale: float,
    repeats: int,
    seed: int,
    patience: float,
    chart_path: Path | None,
    folder: Path,
) -> None:
    """Whiten zstd Zarr to uncompressed Zarr with hdmv and its peers, each in its own process."""
    print(harness.describe_machine("scikit-learn", "scikit-learn-intelex", "dask-ml"), end="\n\n")
    sound, panels = True, {}
    for shape in shapes:
        with tempfile.TemporaryDirectory() as empty_cache:
            contest = Contest(datasets(seed)[shape].scaled(scale), folder, empty_cache)
            runs, worked = compare(contest, tools, repeats, patience)
        sound &= worked
        panels[str(contest.dataset)] = {TOOLS[n].label: runs[n] for n in runs if n in CHARTED}
    if chart_path:
        chart.draw(panels, WHITE_TOLERANCE, chart_path)
    if not sound:
        raise click.ClickException("a tool failed, or hdmv's output was not white")


if __name__ == "__main__":
    main()
