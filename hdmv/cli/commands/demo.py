"""``hdmv demo``."""

from __future__ import annotations

import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from hdmv.cli.fit_report import add_fit
from hdmv.cli.job import Job, plain_job_command
from hdmv.cli.options import option_group, refuse_options
from hdmv.cli.report import Report, format_bytes
from hdmv.cli.whitening import WhiteningOptions

DEFAULT_MEMORY = "250MB"
STORE_TO_BUDGET = 4
N_COLUMNS = 128
ROW_BYTES = 4 * N_COLUMNS
MAX_CHUNK_ROWS = 16_384
CONDITION = 1e8


@click.command()
@click.option(
    "--keep",
    type=click.Path(file_okay=False),
    metavar="FOLDER",
    help="Leave raw.zarr and white.zarr here instead of using a temporary folder.",
)
@option_group("whitening", WhiteningOptions)
@plain_job_command
def demo(job: Job, keep: str | None, whitening: WhiteningOptions) -> Report:
    """Whiten a generated store that exceeds its memory budget.

    The store is ill-conditioned float32, four times the size of --memory (250MB unless given).
    The output is then read back, to measure how white it is.
    """
    from hdmv.engine import plan
    from hdmv.engine.arrays import write
    from hdmv.kernels.blas import one_blas_thread

    refuse_options("--resume", reason="with demo, which makes new data each time")
    job = replace(job, memory=job.memory or DEFAULT_MEMORY)
    model = whitening.build(job)
    budget = plan.Job.of(job.memory).memory
    n_rows = math.ceil(STORE_TO_BUDGET * budget / ROW_BYTES)
    with nullcontext(keep) if keep else TemporaryDirectory(prefix="hdmv-demo-") as folder:
        raw, white = (str(Path(folder, name)) for name in ("raw.zarr", "white.zarr"))
        job.check_targets([raw, white])
        _check_disk(Path(folder), 2 * n_rows * ROW_BYTES)
        job.say(f"Generating {format_bytes(n_rows * ROW_BYTES)} of ill-conditioned data")
        with one_blas_thread():  # Dask supplies the threads
            write(_ill_conditioned(n_rows, job.seed), raw, overwrite=job.overwrite, memory=budget)
        source = job.open(raw, targets=[white])
        report = Report()
        report.add_array("input", raw, source)
        report.add("Memory budget", format_bytes(budget), memory=budget)
        job.say(f"Whitening on a budget of {format_bytes(budget)}")
        with report.timed(source):
            report.add_array("output", white, job.apply(source, white, model, model.transform))
            add_fit(report, model)
        job.say("Reading the output back")
        _add_measurement(report, white, job.memory)
    return report


def _check_disk(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ValueError(
            f"The demo needs {format_bytes(needed)} of disk and {folder} has {format_bytes(free)}. "
            "Give a smaller --memory, or another folder with --keep."
        )


def _ill_conditioned(n_rows: int, seed: int) -> Any:
    """Lazy rows far from the origin, whose variances span CONDITION on rotated axes."""
    import dask.array as da
    import numpy as np

    rotation, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((N_COLUMNS, N_COLUMNS)))
    spreads = np.geomspace(math.sqrt(CONDITION), 1, N_COLUMNS)
    mixing = (spreads[:, None] * rotation).astype(np.float32)
    # Small chunks, so that several of them fit any budget.
    chunk_rows = min(MAX_CHUNK_ROWS, math.ceil(n_rows / (32 * STORE_TO_BUDGET)))
    noise = da.random.default_rng(seed).random(
        (n_rows, N_COLUMNS), chunks=(chunk_rows, -1), dtype=np.float32
    )
    return noise.map_blocks(np.matmul, mixing, dtype=np.float32)


def _add_measurement(report: Report, path: str, memory: str | None) -> None:
    """Measure the written output: the other figures come from the model's spectrum."""
    import numpy as np

    from hdmv.engine.covariance import moments

    eigenvalues = np.linalg.eigvalsh(moments(path, memory=memory).covariance())
    low, high = float(eigenvalues[0]), float(eigenvalues[-1])
    error = max(1 - low, high - 1)
    text = f"every eigenvalue of the output's covariance is within {error:.2g} of 1"
    report.add("Read back", text, output_eigenvalue_range=[low, high])
