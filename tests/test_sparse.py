"""Sparse input gives what the same values give when dense."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import hdmv
from hdmv.kernels.sparse_form import SparseForm
from tests.helpers import assert_white


def mixed(rows=600, columns=40, dtype=np.float64, density=0.05):
    """Mostly empty columns, with a half-filled one, one far from zero and a constant one."""
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 9, (rows, columns)) * (rng.random((rows, columns)) < density)
    X[:, 3] = rng.uniform(1, 9, rows) * (rng.random(rows) < 0.5)
    X[:, 7] = rng.standard_normal(rows) * 3 + (1e7 if dtype == np.float64 else 1000)
    X[:, 9] = 14.62
    return X.astype(dtype)


def in_sparse_blocks(X):
    return da.from_array(X, chunks=(97, 16)).map_blocks(sparse.csr_array)


@pytest.mark.parametrize(
    "wrap", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, in_sparse_blocks]
)
def test_moments_equal_numpy(wrap):
    X = mixed()
    found, expected = hdmv.moments(wrap(X)), np.cov(X, rowvar=False)
    np.testing.assert_allclose(found.mean, X.mean(axis=0), rtol=1e-13)
    np.testing.assert_allclose(found.covariance(), expected, atol=1e-9)
    assert not found.scatter[9].any()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16, np.int64])
def test_whitening_equals_dense(dtype):
    X = mixed(dtype=dtype)
    Z = hdmv.Whitening().fit_transform(sparse.csr_array(X))
    assert_white(Z, rank=39)
    assert not Z[:, 9].any()
    np.testing.assert_allclose(Z, hdmv.Whitening().fit_transform(X), atol=1e-4)


def test_booleans_count_as_numbers(rng):
    X = rng.random((300, 20)) < 0.1
    found = hdmv.moments(sparse.csr_array(X)).covariance()
    np.testing.assert_allclose(found, np.cov(X, rowvar=False), atol=1e-14)


def test_repeated_and_unsorted_entries_are_summed_and_left_alone(rng):
    columns, values = rng.integers(0, 60, 800), rng.random(800)
    X = sparse.csr_array((values.copy(), columns.copy(), np.arange(0, 801, 4)), shape=(200, 60))
    expected = np.cov(X.toarray(), rowvar=False)
    np.testing.assert_allclose(hdmv.moments(X).covariance(), expected, atol=1e-14)
    assert np.array_equal(X.data, values) and np.array_equal(X.indices, columns)


@pytest.mark.parametrize("route", ["covariance", "matrix-free"])
def test_a_missing_value_is_named_or_omitted(route):
    X = mixed()
    X[411, 20] = np.nan
    model = hdmv.MinimalVarianceWhitening(route=route)
    with pytest.raises(ValueError, match="row 411, column 20"):
        model.fit(sparse.csr_array(X))
    Z = model.set_params(nan_policy="omit").fit_transform(sparse.csr_array(X))
    assert np.isnan(Z[411]).all()
    complete = np.delete(X, 411, axis=0)
    np.testing.assert_allclose(np.delete(Z, 411, axis=0), model.fit_transform(complete), atol=1e-6)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_squared_lengths_do_not_cancel(rng, offset):
    X = sparse.random_array((500, 100), density=0.04, rng=rng).toarray()
    X[:, 5] += offset
    centre, factor, out = X.mean(axis=0), rng.standard_normal((100, 100)), np.empty(500)
    SparseForm(centre, factor)(sparse.csr_array(X), out)
    np.testing.assert_allclose(out, (((X - centre) @ factor) ** 2).sum(axis=1), rtol=1e-9)


def test_distances_equal_dense():
    X = mixed(columns=80)
    model = hdmv.MahalanobisDistance().fit(sparse.csr_array(X))
    expected = hdmv.MahalanobisDistance().fit(X).distance(X)
    np.testing.assert_allclose(model.distance(sparse.csr_array(X)), expected, rtol=1e-7)
