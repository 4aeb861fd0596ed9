"""How a whitening scales with the data and the workers: ``python -m benchmarks.scaling``."""

import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import zarr

from benchmarks import harness

CHUNK_BYTES = 2**24
DISTINCT_CHUNKS = 8
NARROW, WIDE = 128, 768
IMPORTS = ("hdmv.estimators.jobs", "hdmv.estimators.whitening", "dask.array")
MODEL_WORKERS = 100


def empty_store(path, gigabytes, columns):
    height = CHUNK_BYTES // (4 * columns)
    shape = (height * round(gigabytes * 1e9 / CHUNK_BYTES), columns)
    return zarr.create_array(
        path, shape=shape, chunks=(height, columns), dtype="float32", compressors=None
    )


def linked_store(folder, gigabytes, columns):
    """Make a store whose chunks are hard links to a few, so that no disk is timed in reading."""
    path = folder / f"linked-{gigabytes}GB-{columns}.zarr"
    store = empty_store(path, gigabytes, columns)
    shape = (DISTINCT_CHUNKS * store.chunks[0], columns)
    store[: shape[0]] = np.random.default_rng(0).random(shape, np.float32)
    for i in range(DISTINCT_CHUNKS, store.nchunks):
        (path / f"c/{i}").mkdir()
        os.link(path / f"c/{i % DISTINCT_CHUNKS}/0", path / f"c/{i}/0")
    return path


def whiten(source, target):
    import hdmv

    hdmv.whiten(source, target)


def write_alone(gigabytes, target):
    """Write as many files as a whitening does, in the same way, and compute nothing."""
    from concurrent.futures import ThreadPoolExecutor

    from hdmv.buffers import block_buffer
    from hdmv.io.direct import write_file

    block = block_buffer((CHUNK_BYTES,), np.uint8)
    block[:] = np.random.default_rng(0).integers(256, size=CHUNK_BYTES, dtype=np.uint8)
    os.mkdir(target)
    paths = [Path(target, str(i)) for i in range(round(gigabytes * 1e9 / CHUNK_BYTES))]
    with ThreadPoolExecutor(harness.CORES) as pool:
        list(pool.map(lambda path: write_file(path, block), paths))


def measure_size(folder):
    sources = {size: linked_store(folder, size, NARROW) for size in (0.2, 2, 20)}
    with harness.scratch_store(folder) as target:  # Compiles the kernels.
        harness.run_function("benchmarks.scaling:whiten", sources.pop(0.2), target)
    for name, imports in (("whiten", IMPORTS), ("write_alone", ())):
        runs = []
        for size, source in sources.items():
            with harness.scratch_store(folder) as target:
                given = source if name == "whiten" else size
                function = f"benchmarks.scaling:{name}"
                runs.append(harness.run_function(function, given, target, imports=imports))
        small, large = runs
        rows = [
            [f"{size} GB", f"{run.seconds:.1f} s", f"{run.peak / 1e6:.0f} MB"]
            for size, run in zip(sources, runs, strict=True)
        ]
        ratios = [f"{large.seconds / small.seconds:.1f} x", f"{large.peak / small.peak:.2f} x"]
        harness.print_table([name, "time", "peak memory"], [*rows, ["ratio", *ratios]])


def measure_workers(folder):
    from distributed import Client

    from hdmv.engine.cluster import local_cluster

    warm, source = (linked_store(folder, size, WIDE) for size in (0.15, 4))
    seconds = {}
    with local_cluster(2, threads_per_worker=1) as cluster, Client(cluster) as client:
        whiten(warm, folder / "warm.zarr")
        for count in (2, 1):
            cluster.scale(count)
            while len(client.nthreads()) != count:
                time.sleep(0.1)
            times = []
            for _ in range(2):
                with harness.scratch_store(folder) as target:
                    times.append(harness.best_time(lambda: whiten(source, target), repeats=1))
            seconds[count] = min(times)
    rows = [[str(n), f"{seconds[n]:.1f} s", f"{seconds[1] / seconds[n]:.2f} x"] for n in (1, 2)]
    harness.print_table(["workers", "time", "speed"], rows)


class Submitted(Exception):
    """Stops a job once its graph has reached the scheduler."""


def graph_of(job):
    """Give the graph that a job hands to the scheduler, and the seconds until then."""
    import dask

    found, start = [], time.perf_counter()

    def get(graph, *_, **__):
        found.extend([graph, time.perf_counter() - start])
        raise Submitted

    with dask.config.set(scheduler=get), suppress(Submitted):
        job()
    return found


def measure_graph(folder):
    import hdmv

    source = folder / "10TB.zarr"
    empty_store(source, 10_000, WIDE)
    model = hdmv.Whitening().fit(np.random.default_rng(0).random((4 * WIDE, WIDE), np.float32))
    jobs = {
        "fit": lambda: hdmv.moments(source),
        "write": lambda: hdmv.whiten(source, folder / "out.zarr", model),
    }
    rows, tasks = [], {}
    for name, job in jobs.items():
        graph, seconds = graph_of(job)
        tasks[name], size = len(graph), len(pickle.dumps(graph))
        rows.append([name, f"{len(graph):,}", f"{seconds:.1f} s", f"{size / 1e6:.0f} MB"])
    harness.print_table(["10 TB", "tasks", "built in", "pickled"], rows)
    sums, matrices = tasks["fit"] // 2 * 8 * WIDE**2, MODEL_WORKERS * 4 * WIDE**2
    print(
        f"Modelled traffic between {MODEL_WORKERS} workers: at most {sums / 1e9:.0f} GB of "
        f"partial sums, and {matrices / 1e6:.0f} MB of matrices."
    )


PARTS = {"size": measure_size, "workers": measure_workers, "graph": measure_graph}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@harness.folder_option
def main(parts, folder):
    """Measure PARTS, or all of them. `size` needs 21 GB of free disk."""
    print(harness.describe_machine("distributed"), end="\n\n", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        with TemporaryDirectory(dir=folder) as scratch:
            PARTS[part](Path(scratch))


if __name__ == "__main__":
    main()
