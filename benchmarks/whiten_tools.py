"""Each tool's way to whiten a Zarr store into an uncompressed float32 one.

A tool imports its libraries when called, and names them in `TOOLS` so that they are loaded
before its clock starts.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

CORES = os.cpu_count() or 1


def with_hdmv(source: str, target: str) -> None:
    import hdmv

    hdmv.whiten(source, target)


def with_dask(source: str, target: str) -> None:
    import dask
    import dask.array as da

    data = da.from_zarr(source)
    # Dask's advice: its own threads, and one BLAS thread in each.
    with threadpool_limits(1):
        mean, covariance = dask.compute(data.mean(axis=0), da.cov(data, rowvar=False))
        white = (data - mean.astype(np.float32)) @ _whitener(covariance)
        da.store(white, _create_like(source, target), lock=False)


def with_sklearn(source: str, target: str) -> None:
    from sklearn.decomposition import PCA

    data = _read(zarr.open_array(source, mode="r"), slice(None))
    model = PCA(whiten=True, svd_solver="covariance_eigh", copy=False)
    _create_like(source, target)[:] = model.fit_transform(data)


def with_intelex(source: str, target: str) -> None:
    from sklearnex.covariance import IncrementalEmpiricalCovariance

    data, output = zarr.open_array(source, mode="r"), _create_like(source, target)
    model = IncrementalEmpiricalCovariance()
    for rows in _batches(data):
        model.partial_fit(_read(data, rows), check_input=False)
    mean, whitener = model.location_.astype(np.float32), _whitener(model.covariance_)
    for rows in _batches(data):
        batch = _read(data, rows)
        batch -= mean
        output[rows] = batch @ whitener


def with_incremental_pca(source: str, target: str) -> None:
    from sklearn.decomposition import IncrementalPCA

    data, output = zarr.open_array(source, mode="r"), _create_like(source, target)
    model = IncrementalPCA(whiten=True, copy=False)
    for rows in _batches(data, chunks=1):
        model.partial_fit(_read(data, rows), check_input=False)
    for rows in _batches(data):
        output[rows] = model.transform(_read(data, rows))


def with_dask_ml(source: str, target: str) -> None:
    import dask.array as da
    from dask_ml.decomposition import PCA

    data = da.from_zarr(source).astype(np.float32)
    with threadpool_limits(1):
        model = PCA(whiten=True, svd_solver="full").fit(data)
        da.store(model.transform(data).astype(np.float32), _create_like(source, target), lock=False)


def floor(source: str, target: str) -> None:
    """Only two decodes, a float32 SYRK and GEMM, and one write, on all cores.

    Buffers are reused, and Zarr and the page cache are bypassed. Nothing is centred, checked or
    solved, so the output is not white.
    """
    from numcodecs import Zstd

    from hdmv.buffers import block_buffer
    from hdmv.io.direct import WAITING_THREADS, write_file

    data = zarr.open_array(source, mode="r")
    height, columns = data.chunks
    matrix = np.eye(columns, dtype=np.float32)
    waiting = {writing: iter(range(data.nchunks)) for writing in (False, True)}
    Path(target).mkdir()

    def work(writing: bool) -> None:
        decoded = np.empty(data.chunks, data.dtype)
        floats = decoded if data.dtype == np.float32 else np.empty(data.chunks, np.float32)
        product = block_buffer(data.chunks, np.float32)
        for index in waiting[writing]:
            Zstd().decode(np.memmap(f"{source}/c/{index}/0", mode="r"), out=decoded)
            if floats is not decoded:
                floats[:] = decoded
            block = floats[: data.shape[0] - index * height]
            if writing:
                np.matmul(block, matrix, out=product[: len(block)])
                write_file(Path(target, str(index)), product[: len(block)])
            else:
                np.matmul(block.T, block)  # NumPy calls SYRK for this pattern.

    with threadpool_limits(1), ThreadPoolExecutor(CORES + WAITING_THREADS) as pool:
        list(pool.map(work, [False] * CORES))
        list(pool.map(work, [True] * (CORES + WAITING_THREADS)))


def _batches(data: Any, chunks: int = CORES) -> list[slice]:
    """Row ranges of one chunk per core, which Zarr decodes and writes side by side."""
    height = chunks * data.chunks[0]
    return [slice(start, start + height) for start in range(0, data.shape[0], height)]


def _read(data: Any, rows: slice) -> np.ndarray:
    # scikit-learn would turn integers into float64, at twice the cost.
    return data[rows].astype(np.float32, copy=False)


def _whitener(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance.astype(np.float64))
    return ((vectors / np.sqrt(values)) @ vectors.T).astype(np.float32)


def _create_like(source: str, target: str) -> Any:
    data = zarr.open_array(source, mode="r")
    return zarr.create_array(
        target,
        shape=data.shape,
        chunks=data.chunks,
        dtype=np.float32,
        compressors=None,
        # Spares every peer a comparison of each chunk with the fill value.
        config={"write_empty_chunks": True},
    )


class Tool(NamedTuple):
    label: str
    function: str
    imports: tuple[str, ...]


TOOLS = {
    "hdmv": Tool("hdmv", "with_hdmv", ("hdmv.estimators.jobs", "dask.array")),
    "floor": Tool("floor", "floor", ("numcodecs", "hdmv.io.direct")),
    "dask": Tool("Dask recipe", "with_dask", ("dask.array",)),
    "sklearn": Tool("scikit-learn, all in memory", "with_sklearn", ("sklearn.decomposition",)),
    "intelex": Tool("scikit-learn-intelex loop", "with_intelex", ("sklearnex.covariance",)),
    "incremental": Tool("IncrementalPCA", "with_incremental_pca", ("sklearn.decomposition",)),
    "dask-ml": Tool("dask-ml PCA", "with_dask_ml", ("dask.array", "dask_ml.decomposition")),
}
