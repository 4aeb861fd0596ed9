from itertools import product

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import random_split, unreadable
from scipy.spatial.distance import cdist
from sklearn import cluster, datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

import hdmv
from hdmv import KMeans, MinimalVarianceDistance


def blobs(rows=900, columns=5, centres=4):
    return datasets.make_blobs(rows, columns, centers=centres, cluster_std=3, random_state=0)


def crossing(rng, rows):
    """A thin cluster beside a round one, which Euclidean distance cuts wrongly."""
    labels = rng.integers(0, 2, rows)
    spreads = np.where(labels[:, None], [3, 0.1], [1, 1])
    return rng.standard_normal((rows, 2)) * spreads + labels[:, None] * [2, 3.5], labels


def test_equals_scikit_learn_from_the_same_start():
    X = blobs()[0]
    expected = cluster.KMeans(6, init=X[:6], n_init=1, tol=0).fit(X)
    found = KMeans(6, init=X[:6], tol=0).fit(X)
    np.testing.assert_allclose(found.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(found.labels_, expected.labels_)
    assert found.inertia_ == pytest.approx(expected.inertia_)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_labels_are_exact_where_float32_products_cannot_tell(scale, dtype, rng):
    X = rng.standard_normal((3000, 7)) + 1e5 * rng.integers(0, 2, (3000, 1))
    X = (X * scale).astype(dtype)
    model = KMeans(8, n_init=1).fit(X)
    squares = cdist(X, model.cluster_centers_, "sqeuclidean")
    np.testing.assert_array_equal(model.predict(X), squares.argmin(axis=1))
    assert model.inertia_ == pytest.approx(squares.min(axis=1).sum())


def test_a_store_larger_than_the_sample_converges_under_any_chunking(rng, tmp_path):
    X = blobs(40_000, 70, 3)[0].astype(np.float32)
    hdmv.write(X, tmp_path / "x.zarr", chunks=(3000, 40))
    expected = cluster.KMeans(3, n_init=3, tol=0, random_state=0).fit(X.astype(float))
    lazy = da.from_array(X, chunks=(random_split(rng, len(X), 9), 70))
    for data, memory in product((tmp_path / "x.zarr", lazy), (None, "50MB")):
        model = KMeans(3, memory=memory).fit(data)
        assert model.inertia_ == pytest.approx(expected.inertia_) and model.n_iter_ <= 3
        assert adjusted_rand_score(model.predict(data).compute(), expected.labels_) == 1
        np.testing.assert_array_equal(model.labels_, model.predict(X))


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8])
def test_skipping_settled_rows_equals_full_passes(dtype, rng):
    X = np.asfortranarray(200 * rng.random((70_000, 4))).astype(dtype)
    held = KMeans(12, n_init=1).fit(X)
    squares = cdist(X, held.cluster_centers_, "sqeuclidean")
    np.testing.assert_array_equal(held.labels_, squares.argmin(axis=1))
    assert held.inertia_ == pytest.approx(squares.min(axis=1).sum(), rel=1e-10)
    start = held.cluster_centers_ + 9
    held, streamed = (KMeans(12, init=start, memory=size).fit(X) for size in (None, "2MB"))
    np.testing.assert_allclose(held.cluster_centers_, streamed.cluster_centers_)


@pytest.mark.parametrize("shape", [(900, 40), (60, 700)])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_sparse_rows_cluster_as_dense_ones(shape, offset, rng):
    classes = rng.integers(0, 3, (shape[0], 1))
    X = rng.poisson(np.where(np.arange(shape[1]) % 3 == classes, 1, 0.01)).astype(float)
    X[:, 0] += offset
    expected, found = KMeans(3).fit(X), KMeans(3).fit(scipy.sparse.csr_array(X))
    assert hdmv.purity(classes[:, 0], found.labels_) > 0.99
    assert found.inertia_ == pytest.approx(expected.inertia_)
    np.testing.assert_array_equal(found.labels_, expected.labels_)
    np.testing.assert_array_equal(found.predict(scipy.sparse.csr_array(X)), found.labels_)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_many_clusters_are_all_found(layout):
    X, y = datasets.make_blobs(4000, 32, centers=100, cluster_std=3, random_state=1)
    assert hdmv.purity(y, KMeans(100).fit_predict(layout(X))) == 1
    assert hdmv.purity(y, KMeans(100, n_init=3).fit_predict(layout(X))) < 1


def test_momentum_reaches_what_lloyd_does_on_shapeless_data(rng):
    X = rng.random((30_000, 2))
    found = KMeans(5, init=X[:5], memory="300kB").fit(da.from_array(X, chunks=(10_000, 2)))
    expected = cluster.KMeans(5, init=X[:5], n_init=1, tol=0).fit(X)
    assert found.inertia_ <= expected.inertia_ * 1.0001 and found.n_iter_ < expected.n_iter_
    assert not hasattr(found, "labels_")


@pytest.mark.parametrize(
    ("name", "k", "median", "least"),
    [("iris", 4, 0.9035, 0.9), ("wine", 3, 0.9165, 0.85), ("digits", 2, 0.715, 0.6)],
)
def test_the_thesis_version_reaches_its_adjusted_rand(name, k, median, least):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    model = KMeans(y.max() + 1, MinimalVarianceDistance(k))
    found = [
        adjusted_rand_score(y, model.set_params(random_state=seed).fit_predict(X))
        for seed in range(20)
    ]
    assert np.median(found) >= median and min(found) >= least


@pytest.mark.parametrize(
    "distance",
    [
        hdmv.MahalanobisDistance(),
        hdmv.MahalanobisDistance(covariance=hdmv.covariance.OAS(), standardize=True),
        hdmv.SimplicialDistance(k=2),
        hdmv.SimplicialDistance(k=2, delta=1, n_simplices=200),
    ],
    ids=repr,
)
def test_own_covariances_find_what_euclidean_misses(distance, rng, tmp_path):
    X, y = crossing(rng, 1000)
    model = KMeans(2, distance).fit(X)
    assert hdmv.purity(y, model.labels_) > 0.97 > 0.9 > hdmv.purity(y, KMeans(2).fit_predict(X))
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(hdmv.load(tmp_path / "model").predict(X), model.labels_)


def test_own_covariances_are_refitted_on_all_rows_of_a_store(rng):
    X, y = crossing(rng, 20_000)
    lazy = da.from_array(X, chunks=(3000, 2))
    model = KMeans(2, hdmv.MahalanobisDistance(), memory="2MB").fit(lazy)
    assert sum(each.n_samples_seen_ for each in model.distances_) == len(X)
    assert hdmv.purity(y, model.predict(lazy)) > 0.97


@pytest.mark.parametrize("distance", [None, MinimalVarianceDistance()], ids=repr)
def test_omitted_rows_are_labelled_minus_one(distance):
    X = blobs()[0]
    gappy = np.insert(X, 5, np.nan, axis=0)
    with pytest.raises(ValueError, match="row 5, column 0"):
        KMeans(4, distance).fit(gappy)
    found = KMeans(4, distance, nan_policy="omit").fit_predict(gappy)
    np.testing.assert_array_equal(found, np.insert(KMeans(4, distance).fit_predict(X), 5, -1))


@pytest.mark.parametrize("distance", [None, MinimalVarianceDistance()], ids=repr)
def test_no_cluster_stays_empty_while_there_are_distinct_rows(distance):
    X = np.vstack([blobs()[0], np.full((1, 5), 1000)])
    start = np.vstack([X[:2], X[-1], np.full((2, 5), -1e6)])
    sizes = KMeans(5, distance, init=start).fit(X).cluster_sizes_
    assert sizes.min() == 1 and sizes.sum() == len(X)
    with pytest.warns(ConvergenceWarning, match="Only 2 distinct"):
        KMeans(3, distance).fit(np.repeat(np.eye(2), 10, axis=0))


@pytest.mark.parametrize(
    "options", [{"n_clusters": 0}, {"n_clusters": 101}, {"init": "far"}, {"distance": 3}]
)
def test_bad_parameters_are_refused_before_reading(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KMeans(**options).fit(unreadable((100, 3)))


def test_purity():
    assert hdmv.purity(list("xxxxxoxoooodxxddd"), [1] * 6 + [2] * 6 + [3] * 5) == 12 / 17
    with pytest.raises(ValueError, match="one length"):
        hdmv.purity([1, 2], [1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("distance", [None, MinimalVarianceDistance(2)], ids=repr)
def test_scikit_learn_checks(distance):
    check_estimator(KMeans(3, distance, n_init=2))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("memory", [None, "12MB"])
def test_small_far_groups_that_the_sample_misses_are_found(seed, memory):
    X = np.random.default_rng(0).standard_normal((600_000, 4), np.float32)
    for j in range(4):
        X[20 * j : 20 * (j + 1), j] += 1000
    model = hdmv.KMeans(5, random_state=seed, memory=memory).fit(X)
    assert sorted(model.cluster_sizes_) == [20, 20, 20, 20, len(X) - 80]
