"""The quadratic distances, through the public interface."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.covariance import EmpiricalCovariance
from sklearn.utils.estimator_checks import check_estimator

import hdmv
from hdmv import MahalanobisDistance, MinimalVarianceDistance, WhiteningDistance
from hdmv.cli.main import main
from tests.helpers import correlated, in_blocks, random_split, unreadable, with_spectrum

MODELS = [
    MahalanobisDistance(),
    MinimalVarianceDistance(),
    MinimalVarianceDistance(4, 1.05, correct_bias=True, standardize=True),
    WhiteningDistance(),
    WhiteningDistance(hdmv.MinimalVarianceWhitening(k=3)),
]


@pytest.fixture(params=MODELS, ids=repr)
def model(request):
    return clone(request.param)


def mahalanobis(X, Y=None):
    X, Y = np.asarray(X, float), np.asarray(X if Y is None else Y, float)
    return np.sqrt(EmpiricalCovariance().fit(X).mahalanobis(Y))


@pytest.mark.parametrize("width", [1, 2, 5, 11, 20, 21, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mahalanobis_matches_scikit_learn(width, dtype):
    X = correlated(1500, width, mean=1000, dtype=dtype)
    found = MahalanobisDistance().fit(X).distance(X)
    assert found.dtype == dtype
    assert_allclose(found, mahalanobis(X), rtol=1e-5 if dtype == np.float32 else 1e-7)


@pytest.mark.parametrize("rank", [3, 25])
def test_the_pseudoinverse_ignores_what_leaves_the_span(rank, rng):
    X, Y = with_spectrum(np.geomspace(9, 1, rank), columns=30), rng.standard_normal((20, 30))
    inverse = np.linalg.pinv(np.cov(X.T, ddof=0), rtol=1e-10)
    expected = cdist(Y, X.mean(axis=0)[None], "mahalanobis", VI=inverse)[:, 0]
    assert_allclose(MahalanobisDistance().fit(X).distance(Y), expected)


def test_three_points_on_a_line():
    X = [[1, 2], [3, 4], [5, 6]]
    assert_allclose(MahalanobisDistance().fit(X).distance(X) ** 2, [1.5, 0, 1.5], atol=1e-12)


@pytest.mark.parametrize(("rows", "width"), [(200, 8), (200, 40), (12, 60)])
def test_minimal_variance_is_the_matrix_polynomial(rows, width, rng):
    X, Y = with_spectrum([6, 5, 4, 2, 1], rows, columns=width), rng.standard_normal((9, width))
    S = np.cov(X.T, ddof=0)
    powers = [np.linalg.matrix_power(S, j) for j in range(7)]
    traces = np.array([np.trace(power) for power in powers])
    theta = np.linalg.solve([traces[2:5], traces[3:6], traces[4:7]], traces[1:4])
    A = np.tensordot(theta, powers[:3], 1) * 5 / (theta @ traces[1:4])
    model = MinimalVarianceDistance(k=3).fit(X)
    assert_allclose(model.pairwise(Y, X), cdist(Y, X, "mahalanobis", VI=A))
    assert_allclose(model.distance(Y), cdist(Y, X.mean(axis=0)[None], "mahalanobis", VI=A)[:, 0])


@pytest.mark.parametrize("whitening", [hdmv.MinimalVarianceWhitening(3), hdmv.Whitening("pca-cor")])
def test_a_squared_whitening_is_the_length_of_its_output(whitening, rng):
    X, Y = with_spectrum([6, 5, 4, 2, 1], columns=7), rng.standard_normal((9, 7))
    expected = np.linalg.norm(clone(whitening).fit(X).transform(Y), axis=1)
    assert_allclose(WhiteningDistance(whitening, ddof=1).fit(X).distance(Y), expected)
    assert not hasattr(whitening, "n_features_in_")


def test_iterated_whitening_takes_its_largest_gain_outside():
    X = np.column_stack([with_spectrum([9, 4]), np.zeros(500)])
    assert WhiteningDistance(ddof=1).fit(X).distance([[0, 0, 6]]) == pytest.approx(3)


def test_the_three_views_agree(model, rng):
    X, Y = with_spectrum([9, 5, 3, 1, 0.1], columns=24, mean=3), rng.standard_normal((40, 24))
    model.fit(X)
    assert_allclose(np.linalg.norm(model.transform(Y), axis=1), model.distance(Y))
    assert_allclose(model.pairwise(Y, model.mean_[None])[:, 0], model.distance(Y))
    assert_allclose(model.pairwise(Y, X), cdist(model.transform(Y), model.transform(X)))


def test_the_distribution_fits_gaussian_rows(model, rng):
    X = rng.standard_normal((20_000, 6)) * [9, 5, 3, 2, 1, 0.5]
    squares, law = model.fit(X).distance(X) ** 2, model.distribution()
    assert squares.mean() == pytest.approx(law.mean())
    assert stats.kstest(squares[:2000], law.cdf).pvalue > 0.001
    assert model.efficiency() == pytest.approx(3 * squares.var() / squares.mean() ** 2, rel=0.06)


@pytest.mark.parametrize("lazy", [False, True])
def test_pairwise_keeps_near_and_equal_points(lazy, rng):
    X = correlated(300, 30, mean=100)
    model = MahalanobisDistance().fit(X)
    near = X + np.geomspace(1e-13, 1, 300)[:, None] * rng.standard_normal(X.shape)
    steps = np.linalg.solve(np.linalg.cholesky(np.cov(X.T, ddof=0)), (near - X).T)
    A = in_blocks(X) if lazy else X
    found = np.asarray(model.pairwise(A, near)).diagonal()
    assert_allclose(found, np.linalg.norm(steps, axis=0), rtol=1e-9)
    twice = np.asarray(model.pairwise(A, np.vstack([X[::-1], X])))
    assert np.count_nonzero(twice == 0) == 600
    assert not twice[:, 300:].diagonal().any()


def test_pairwise_tells_neighbouring_float32_rows_apart():
    X = correlated(200, 30, dtype=np.float32)
    near, model = np.nextafter(X, np.float32(9)), MahalanobisDistance().fit(X)
    expected = cdist(X, near, "mahalanobis", VI=np.linalg.inv(np.cov(X.T, ddof=0)))
    assert_allclose(model.pairwise(X, near), expected, rtol=1e-5)


def test_pairwise_is_lazy_and_has_bounded_blocks():
    model = MahalanobisDistance().fit(correlated())
    result = model.pairwise(unreadable((50_000, 6)))
    assert result.shape == (50_000, 50_000)
    assert np.prod(result.chunksize) <= 2**22
    assert isinstance(model.pairwise(correlated(), unreadable((9, 6))), da.Array)


def test_pairwise_of_one_array_is_exactly_symmetric(rng):
    X = rng.standard_normal((2111, 130))
    found = hdmv.MinimalVarianceDistance().fit(X).pairwise(X)
    assert_array_equal(found, found.T)


def test_pairwise_across_tiles_and_of_nothing():
    X = correlated(1300, 3)
    model = MinimalVarianceDistance().fit(X)
    assert_allclose(model.pairwise(X), cdist(*[model.transform(X)] * 2), atol=1e-12)
    assert model.pairwise(X[:0], X).shape == (0, 1300)
    assert model.pairwise(X, X[:0]).shape == (1300, 0)
    assert model.distance(X[:0]).shape == (0,)


@pytest.mark.parametrize("width", [5, 30])
def test_any_blocks_and_sparse_rows_give_the_same(width, rng):
    X = correlated(300, width) * (rng.random((300, width)) < 0.5)
    expected = MinimalVarianceDistance().fit(X)
    blocks = da.from_array(X, chunks=(random_split(rng, 300, 20), 3))
    for data in (blocks, sparse.csr_array(X), np.asfortranarray(X)):
        model = MinimalVarianceDistance().fit(data)
        assert_allclose(model.distance(data), expected.distance(X))
        assert_allclose(model.pairwise(data), expected.pairwise(X))


@pytest.mark.parametrize("width", [6, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_numbers_keep_their_distances(width, dtype, rng):
    X = correlated(2000, width, condition=1e8, dtype=dtype)
    assert_allclose(MahalanobisDistance().fit(X).distance(X), mahalanobis(X), rtol=1e-4)
    X = correlated(2000, width, dtype=dtype)
    for units in (1e-8, 1e8, 1e37, np.geomspace(1e-13, 1e6, width)):
        scaled = (X * np.float64(units)).astype(dtype)
        assert_allclose(MahalanobisDistance().fit(scaled).distance(scaled), mahalanobis(X), 1e-4)


@pytest.mark.parametrize("dtype", [np.int16, np.uint8, np.bool_, np.float16, np.int64])
@pytest.mark.parametrize("width", [4, 30])
def test_narrow_types_do_not_overflow(dtype, width, rng):
    X = rng.integers(-(2**15), 2**15, (500, width))
    X = X > 0 if dtype is np.bool_ else X.astype(dtype)
    assert_allclose(MahalanobisDistance().fit(X).distance(X), mahalanobis(X), rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [4, 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_furthest_values_stay_finite_and_far(model, width, dtype):
    X = correlated(500, width, dtype=dtype) / 1000
    Y = np.outer(
        [1, 1e-6, 1e-20], np.resize([1, -1], width) * (3e38 if dtype is np.float32 else 1e300)
    )
    Y = Y.astype(dtype)
    for found in (model.fit(X).distance(Y), model.pairwise(Y, X[:3])[:, 0]):
        assert np.isfinite(found).all()
        assert found[0] >= found[1] >= found[2] > 1e18
    assert not model.pairwise(Y).diagonal().any()


def test_duplicate_rows_and_constant_columns(model):
    X = np.column_stack([np.repeat(correlated(8, 5), 20, axis=0), np.full(160, 14.62)])
    found = model.fit(X).distance(X)
    assert_allclose(found, np.repeat(found[::20], 20))
    assert 0 < found.min() <= found.max() < 10
    moved = X[:1] + np.eye(6)[5] * 100
    assert (model.distance(moved)[0] > 50) == (not isinstance(model, MahalanobisDistance))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sharp", [MinimalVarianceDistance(k=5), WhiteningDistance()], ids=repr)
def test_rounding_outside_the_span_is_not_distance(sharp, dtype, rng):
    free = rng.standard_normal((3000, 5)) * [1e6, 1e3, 1, 1e-5, 1e-13]
    X = np.column_stack([free, free[:, 0] + free[:, 1]]).astype(dtype)
    model = clone(sharp).fit(X)
    assert np.mean(model.distance(X) ** 2) == pytest.approx(5, rel=0.02)
    assert model.distance(X[:1] + np.eye(6)[5] * 100)[0] > 100


def test_a_far_point_on_the_strongest_axis_is_far():
    X = with_spectrum(np.repeat([8.0, 4, 1], [1, 100, 100]))
    model = MinimalVarianceDistance(k=2).fit(X)
    strongest = np.linalg.eigh(np.cov(X.T))[1][:, -1]
    assert model.distance([300 * strongest])[0] > model.distance(X).max()


def test_more_columns_than_rows(model, real_data):
    X = real_data("leukemia_golub")
    model.fit(X[:60])
    found, far = model.distance(X), model.distance(model.mean_ + 50 * (X[:5] - model.mean_))
    assert np.isfinite(found).all()
    assert 0 < found.min() <= found.max() < far.min()
    if isinstance(model, MahalanobisDistance):
        assert_allclose(found[:60] ** 2, 59)
    assert not model.pairwise(X[:9], X).diagonal().any()


@pytest.mark.parametrize("width", [4, 30])
def test_missing_values(width):
    X = correlated(100, width)
    model = MahalanobisDistance().fit(X)
    holed = X.copy()
    holed[7, 2] = np.inf
    for call in (model.distance, model.pairwise, lambda B: model.pairwise(X, B)):
        with pytest.raises(ValueError, match="row 7, column 2"):
            call(holed)
    model.set_params(nan_policy="omit")
    missing = np.arange(100) == 7
    assert_allclose(model.distance(holed), np.where(missing, np.nan, model.distance(X)))
    assert_array_equal(np.isnan(model.pairwise(holed)), missing | missing[:, None])
    masked = np.ma.masked_array(X.astype(np.float32), np.isinf(holed))
    assert_array_equal(np.isnan(model.pairwise(in_blocks(masked))), missing | missing[:, None])


def test_kept_fits_give_the_same(model, tmp_path):
    X = with_spectrum([9, 5, 3, 1], columns=6)
    expected = model.fit(X).distance(X + 1)
    model.save(tmp_path / "model.zarr")
    batches = clone(model).partial_fit(X[:100])
    batches.distance(X)
    twins = [
        hdmv.load(tmp_path / "model.zarr"),
        pickle.loads(pickle.dumps(model)),
        clone(model).fit(hdmv.moments(X)),
        clone(model).fit(hdmv.Whitening().fit(X)),
        batches.partial_fit(X[100:]),
    ]
    for twin in twins:
        assert_allclose(twin.distance(X + 1), expected)


def test_threads_share_a_model():
    X = correlated(5000, 40)
    model = MahalanobisDistance().fit(X)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(model.distance, [X] * 8)), [model.distance(X)] * 8)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (MinimalVarianceDistance(k=0), r"\bk\b"),
        (MinimalVarianceDistance(k=2.5), r"\bk\b"),
        (MinimalVarianceDistance(alpha=2), "alpha"),
        (MinimalVarianceDistance(alpha=1.1, constraint=1), "alpha"),
        (MinimalVarianceDistance(constraint=3), "constraint"),
        (MinimalVarianceDistance(constraint=2, gamma=0), "gamma"),
        (WhiteningDistance("zca"), "whitening"),
        (WhiteningDistance(hdmv.Whitening("none")), "method"),
        (hdmv.SimplicialWhitening(k=6), "rank"),
        (hdmv.IterativeWhitening(hdmv.MinimalVarianceWhitening(k=1)), "converge"),
    ],
    ids=repr,
)
def test_bad_parameters_are_refused_before_reading(bad, cause):
    with pytest.raises(ValueError, match=cause):
        bad.fit(unreadable((1000, 5)))


@pytest.mark.parametrize(
    "estimator",
    [MinimalVarianceDistance(), hdmv.MinimalVarianceScaler(), hdmv.SimplicialWhitening(k=1)],
    ids=repr,
)
def test_scikit_learn_conventions(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert [each["check_name"] for each in results if each["status"] == "failed"] == []


def test_the_command_fits_saves_and_applies(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X = correlated()
    np.save("in.npy", X)
    np.save("new.npy", X[:9] + 1)

    def run(line):
        main([*line.split(), "--json"])
        return json.loads(capsys.readouterr().out), zarr.open_array(line.split()[2])[:]

    report, found = run("distance in.npy a.zarr --method mahalanobis --save-model m.zarr")
    assert (report["method"], report["rank"]) == ("mahalanobis", 6)
    assert_allclose(found, mahalanobis(X))
    report, found = run("distance new.npy b.zarr --model m.zarr")
    assert report["training"]["n_rows"] == 500
    assert_allclose(found, mahalanobis(X, X[:9] + 1))
    assert_allclose(run("distance in.npy c.zarr --k 6")[1], mahalanobis(X))
    assert_allclose(run("distance in.npy d.zarr --k 6 --delta 2")[1], mahalanobis(X) / np.sqrt(6))
    report, found = run("distance in.npy e.zarr --delta 1 --simplices 200")
    assert report["n_simplices"] == 200
    assert found.mean() == pytest.approx(1, rel=0.05)
    assert run("whiten in.npy f.zarr --method simplicial --k 6")[0]["white"]

    for options in ("--method mahalanobis --k 2", "--delta 1 --alpha 1", "--model m.zarr --k 2"):
        with pytest.raises(SystemExit):
            run(f"distance in.npy refused.zarr {options}")
        assert "cannot be used" in capsys.readouterr().err
