"""Whiten and group a store on a Dask cluster. This needs the ``cluster`` extra."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from distributed import Client

import hdmv


def main():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 3, 200_000)
    rows = 3 * rng.standard_normal((3, 16))[groups] + rng.standard_normal((len(groups), 16))

    # For a cluster of your own, use Client(address), and paths or URLs that its workers can reach.
    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with TemporaryDirectory() as folder, Client(**local, dashboard_address="127.0.0.1:0"):
        raw = Path(folder, "raw.zarr")
        hdmv.write(rows, raw, chunks=(25_000, 16))

        # While a client is active, stores are read and written by its workers.
        white = hdmv.whiten(raw, Path(folder, "white.zarr"))
        error = np.abs(hdmv.moments(white).covariance() - np.eye(16)).max()
        purity = hdmv.purity(groups, hdmv.KMeans(3).fit_predict(raw))

    print(f"The output is within {error:.0e} of white, and the clusters' purity is {purity:.3f}.")
    assert error < 1e-6 and purity > 0.99


# Each worker process imports this file, and must not start a cluster of its own.
if __name__ == "__main__":
    main()
