"""Whiten a Zarr store, keep the model, and apply it to new rows."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hdmv

rng = np.random.default_rng(0)
mixing = rng.standard_normal((40, 40)) * np.geomspace(1, 100, 40)


def draw(n_rows):
    """Stand in for your data: correlated float32 columns, far from the origin."""
    return (rng.standard_normal((n_rows, 40)) @ mixing + 1000).astype(np.float32)


with TemporaryDirectory() as folder:
    raw, white, saved = (Path(folder, name) for name in ("raw.zarr", "white.zarr", "model.zarr"))
    hdmv.write(draw(200_000), raw)

    model = hdmv.IterativeWhitening(memory="200MB")
    hdmv.whiten(raw, white, model)
    hdmv.save(model, saved)

    error = np.abs(hdmv.moments(white).covariance() - np.eye(40)).max()
    print(f"Rank {model.rank_}; the output's covariance is within {error:.0e} of the identity.")
    assert error < 1e-3

    queries = draw(5)
    loaded = hdmv.load(saved)
    whitened = loaded.transform(queries)
    print("Lengths of five new rows, near sqrt(40):", np.linalg.norm(whitened, axis=1).round(1))
    np.testing.assert_allclose(loaded.inverse_transform(whitened), queries, atol=0.01)
