"""Any chunking, and any split into partial_fit calls, equals one block."""

import operator
from functools import reduce

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import assert_white, correlated, covariance, random_split, with_spectrum
from numpy.testing import assert_allclose
from sklearn.base import clone

import hdmv
from hdmv import IterativeWhitening, MinimalVarianceWhitening, Whitening

MODELS = [
    IterativeWhitening(),
    MinimalVarianceWhitening(k=3),
    Whitening("pca"),
    Whitening("cholesky"),
    Whitening("zca-cor"),
]


def random_case(seed):
    """Draw a generator, data of any width, rank and dtype, and a model."""
    rng = np.random.default_rng(seed)
    columns = int(rng.choice([1, 3, 8, 33, 70]))
    rank = max(columns - int(rng.choice([0, 2])), 1)
    X = with_spectrum(
        np.geomspace(1, 1e-2, rank),
        int(rng.integers(100, 700)),
        columns=columns,
        mean=rng.choice([0, 100]),
        dtype=[np.float32, np.float64][seed % 2],
        seed=seed,
    )
    return rng, X, clone(MODELS[seed % len(MODELS)])


def assert_as_one_block(model, X, source):
    whole = clone(model).fit(X)
    actual, expected = np.asarray(model.transform(source)), whole.transform(X)
    assert model.rank_ == whole.rank_
    assert actual.dtype == expected.dtype
    assert_allclose(model.eigenvalues_, whole.eigenvalues_, rtol=1e-9)
    assert_allclose(actual, expected, rtol=0, atol=1e-4 if X.dtype == np.float32 else 1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_any_chunking(seed):
    rng, X, model = random_case(seed)
    chunks = tuple(
        random_split(rng, size, rng.integers(1, most))
        for size, most in zip(X.shape, (30, 4), strict=True)
    )
    lazy = da.from_array(X, chunks=chunks)
    assert_as_one_block(model.fit(lazy), X, lazy)


@pytest.mark.parametrize("seed", range(10))
def test_any_zarr_chunking(seed, tmp_path):
    rng, X, model = random_case(seed)
    chunks = int(rng.integers(20, len(X))), int(rng.integers(X.shape[1] // 4, X.shape[1]) + 1)
    shards = (2 * chunks[0], 2 * chunks[1]) if seed % 3 == 0 else None
    stored = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=chunks, shards=shards)
    assert_as_one_block(model.fit(stored), X, stored)


@pytest.mark.parametrize("seed", range(40))
def test_any_split_into_partial_fits(seed):
    rng, X, model = random_case(seed)
    cuts = np.unique(rng.integers(1, len(X), rng.integers(1, 12)))
    for part in np.split(X, cuts):
        model.partial_fit(da.from_array(part, chunks=40) if rng.random() < 0.3 else part)
    assert_as_one_block(model, X, X)


@pytest.mark.parametrize("seed", range(20))
def test_moments_merge_in_any_order(seed):
    rng, X, _ = random_case(seed)
    parts = np.split(X, np.unique(rng.integers(1, len(X), 8)))
    total = reduce(operator.add, (hdmv.moments(parts[i]) for i in rng.permutation(len(parts))))
    assert total.n == len(X)
    assert_allclose(total.mean, X.mean(axis=0, dtype=np.float64), atol=1e-12)
    assert_allclose(total.covariance(), covariance(X), atol=1e-12)
    assert_allclose(total.covariance(ddof=0), covariance(X) * (1 - 1 / len(X)), atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "chunks"),
    [(60, (1, 5)), (60, ((0, 0, 25, 0, 35, 0), (5,))), (60, (60, 1)), (6000, (3, 5))],
    ids=["one row", "empty", "columns", "thousands"],
)
def test_awkward_blocks(rows, chunks):
    X = correlated(rows, 5, mean=50.0)
    lazy = da.from_array(X, chunks=chunks)
    assert_as_one_block(IterativeWhitening().fit(lazy), X, lazy)


@pytest.mark.parametrize("width", [6, 2])
def test_unknown_block_sizes(rng, width, tmp_path):
    X = correlated(400, 6)
    keep = rng.random(400) < 0.6
    keep[:50] = keep[200:250] = False
    lazy = da.from_array(X, chunks=(50, width))[da.from_array(keep, chunks=50)]
    assert np.isnan(lazy.shape[0])
    assert_as_one_block(IterativeWhitening().fit(lazy), X[keep], lazy)
    hdmv.whiten(lazy, tmp_path / "z.zarr")
    assert_allclose(zarr.open_array(tmp_path / "z.zarr")[:], hdmv.whiten(X[keep]), atol=1e-9)


def test_partial_fit_one_row_at_a_time():
    X = correlated(30, 4)
    X = np.r_[X[:1], X]
    model = IterativeWhitening()
    for row in X:
        model.partial_fit(row[None])
    assert_as_one_block(model, X, X)


def test_partial_fit_takes_an_empty_batch():
    X = correlated()
    assert_as_one_block(Whitening().partial_fit(X).partial_fit(X[:0]), X, X)


def test_partial_fit_continues_a_fit_and_fit_starts_again():
    X = correlated()
    model = Whitening().fit(X[:100]).partial_fit(X[100:])
    assert_as_one_block(model, X, X)
    assert_as_one_block(model.fit(X[:50]), X[:50], X[:50])


def test_a_refused_batch_loses_nothing():
    X = correlated()
    model = Whitening().partial_fit(X[:200])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(np.r_[X[:10], np.full((1, 6), np.nan)])
    assert_as_one_block(model.partial_fit(X[200:]), X, X)


def test_column_constant_within_each_block_only():
    X = correlated(400, 4)
    X[:, 1] = np.repeat([14.62, 14.62, 3.0, 14.62], 100)
    assert_white(hdmv.whiten(da.from_array(X, chunks=(100, 4))), 4)


@pytest.mark.parametrize("chunks", [(300_001, 3), (300_001, 10), (160_000, 4)])
@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_tall_bands_of_chunks_are_shared_among_threads(tmp_path, chunks, dtype):
    X = np.random.default_rng(0).random((300_001, 10)).cumsum(axis=1)
    stored = zarr.create_array(
        tmp_path / "x.zarr", data=X.astype(dtype), chunks=chunks, compressors=None, zarr_format=2
    )
    with dask.config.set(num_workers=4):
        Z = hdmv.whiten(stored, tmp_path / "z.zarr")
        np.testing.assert_array_equal(hdmv.read(stored), X)
    assert Z.numblocks[0] > 1
    np.testing.assert_allclose(Z[::97], hdmv.whiten(X)[::97], atol=1e-9)
