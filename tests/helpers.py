"""Checks and data makers shared by the tests."""

import dask.array as da
import numpy as np

import hdmv


def covariance(X):
    return np.atleast_2d(np.cov(np.asarray(X, dtype=np.float64), rowvar=False))


def assert_white(Z, rank=None):
    """Check that the covariance of `Z` has `rank` eigenvalues of 1 and the rest 0, and its mean.

    The tolerance is 1e-6, or 1e-3 for float32. The default rank is the number of columns.
    """
    Z = np.asarray(Z)
    assert np.isfinite(Z).all(), "the output is not finite"
    tolerance = 1e-3 if Z.dtype == np.float32 else 1e-6
    rank = Z.shape[1] if rank is None else rank
    mean = Z.mean(axis=0, dtype=np.float64)
    centred = Z - mean
    products = centred.T @ centred if len(Z) >= Z.shape[1] else centred @ centred.T
    eigenvalues = np.linalg.eigvalsh(products / (len(Z) - 1))[::-1]
    assert rank <= len(eigenvalues), f"shape {Z.shape} cannot have rank {rank}"
    error = np.abs(eigenvalues - (np.arange(len(eigenvalues)) < rank)).max()
    assert error <= tolerance, f"off white at rank {rank} by {error:.3g}"
    assert np.abs(mean).max() <= tolerance, f"off centre by {np.abs(mean).max():.3g}"


def with_spectrum(eigenvalues, rows=500, *, columns=None, mean=0.0, dtype=np.float64, seed=0):
    """Make rotated data whose sample covariance has these non-zero eigenvalues exactly.

    With more `columns` than eigenvalues the data are singular.
    """
    rng = np.random.default_rng(seed)
    rank = len(eigenvalues)
    noise = rng.standard_normal((rows, rank))
    scores = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(rows - 1)
    directions = np.linalg.qr(rng.standard_normal((columns or rank, rank)))[0]
    return ((scores * np.sqrt(eigenvalues)) @ directions.T + mean).astype(dtype)


def correlated(rows=500, columns=6, *, condition=100.0, **options):
    """Make full-rank data with eigenvalues spaced evenly in logarithm from 1 to 1 / condition."""
    return with_spectrum(np.geomspace(1, 1 / condition, columns), rows, **options)


def random_split(rng, total, parts):
    """Return `parts` sizes that add up to `total`. Some may be 0."""
    cuts = np.sort(rng.integers(0, total + 1, parts - 1))
    return tuple(np.diff(cuts, prepend=0, append=total).tolist())


def files_in(folder):
    """Map each file under `folder` to its bytes, to show that nothing has changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unreadable(shape, dtype=np.float64):
    """Make a lazy array that fails the test if any of it is read."""

    def fail(block):
        raise AssertionError("the data were read")

    return da.zeros(shape, dtype=dtype).map_blocks(fail, meta=np.empty((0,) * len(shape), dtype))


def whitened(X, rank=None, model=None):
    """Fit, check the rank and that the output is white, and return the model and its output."""
    rank = X.shape[1] if rank is None else rank
    model = (model or hdmv.IterativeWhitening()).fit(X)
    Z = np.asarray(model.transform(X))
    assert model.rank_ == rank
    assert_white(Z, rank)
    return model, Z


def in_blocks(X):
    return da.from_array(X, chunks=(max(len(X) // 7, 1), -1))
