"""The gram route, against the covariance route and the definition of white."""

import gc
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import assert_white, unreadable, whitened, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import hdmv
from hdmv import IterativeWhitening, MinimalVarianceWhitening, Whitening
from hdmv.engine import column_source, gram, gram_map, gram_training
from hdmv.engine.plan import Job
from hdmv.engine.routes import choose_route
from hdmv.io.readers import open_source

FLOATS = [np.float32, np.float64]
WHITENINGS = [
    IterativeWhitening(),
    Whitening("pca"),
    Whitening("zca-cor"),
    Whitening("pca-cor", ddof=0),
    MinimalVarianceWhitening(),
    MinimalVarianceWhitening(k=3, standardize=True),
]
DISTANCES = [
    hdmv.MahalanobisDistance(),
    hdmv.MinimalVarianceDistance(),
    hdmv.MinimalVarianceDistance(standardize=True),
]


@pytest.fixture
def by_reference(monkeypatch):
    """Treat small data as large ones: no private copy, and many blocks of columns."""
    monkeypatch.setattr(gram_training, "COPIED_BYTES", 0)
    monkeypatch.setattr(gram_map, "COPIED_BYTES", 0)
    monkeypatch.setattr(column_source, "BLOCK_BYTES", 1)
    monkeypatch.setattr(column_source, "_LARGEST_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(column_source, "_LEAST_WIDTH", 64)


@pytest.fixture(params=["copied", "referred"])
def either_way(request):
    if request.param == "referred":
        request.getfixturevalue("by_reference")


def wide(rows=30, columns=200, condition=100.0, **options):
    eigenvalues = np.geomspace(1, 1 / condition, rows - 1)
    return with_spectrum(eigenvalues, rows, columns=columns, **options)


def on(route, model=None, **settings):
    return clone(model or IterativeWhitening()).set_params(route=route, **settings)


def assert_close(found, expected, tolerance=1e-6):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(found, expected, rtol=0, atol=tolerance * np.nanmax(np.abs(expected)))


def stored(path, X, chunks, **options):
    zarr.create_array(path, shape=X.shape, dtype=X.dtype, chunks=chunks, **options)[:] = X
    return path


def awkward(rng):
    """Give rows with an offset, a repeated row and a constant column, and new rows."""
    X = wide(mean=3.0) * rng.uniform(1, 5, 200)
    X[7], X[:, 11] = X[3], 14.62
    return X, X[:9] + 0.1 * rng.standard_normal((9, 200))


@pytest.mark.parametrize("model", WHITENINGS, ids=repr)
def test_whitenings_equal_the_covariance_route(rng, either_way, model):
    X, new = awkward(rng)
    ours, theirs = on("gram", model).fit(X), on("covariance", model).fit(X)
    assert (ours.route_, ours.rank_) == ("gram", theirs.rank_)
    assert_allclose(ours.eigenvalues_, theirs.eigenvalues_, rtol=1e-9)
    for rows in (X, X[::-1], new, new[:1]):
        Z = theirs.transform(rows)
        assert_close(ours.transform(rows), Z, 1e-9)
        assert_close(ours.inverse_transform(Z), theirs.inverse_transform(Z), 1e-9)
    assert ours.transform(new[:0]).shape == theirs.transform(new[:0]).shape


@pytest.mark.parametrize("model", DISTANCES, ids=repr)
def test_distances_equal_the_covariance_route(rng, either_way, model):
    X, new = awkward(rng)
    ours, theirs = on("gram", model).fit(X), on("covariance", model).fit(X)
    for rows in (X, new, da.from_array(new, (4, 50))):
        assert_close(ours.distance(rows), theirs.distance(rows), 1e-9)
    assert_close(ours.pairwise(new, X), theirs.pairwise(new, X), 1e-8)


@pytest.mark.parametrize("name", ["colon_alon", "leukemia_golub"])
def test_real_data_against_the_svd(real_data, name):
    X = real_data(name).astype(float)
    train, new = X[:-8], X[-8:]
    model = MinimalVarianceWhitening().fit(train)
    _, singular, axes = np.linalg.svd(train - train.mean(axis=0), full_matrices=False)
    assert model.route_ == "gram"
    assert_allclose(model.eigenvalues_, singular[:-1] ** 2 / (len(train) - 1), rtol=1e-9)
    gains, axes = model.gains_, axes[:-1]
    for rows in (train, new):
        centred = rows - train.mean(axis=0)
        inside = (centred @ axes.T) * (gains.values - gains.outside) @ axes
        assert_close(model.transform(rows), inside + gains.outside * centred, 1e-9)


def test_rounding_outside_the_span_is_no_distance(rng):
    X = rng.standard_normal((30, 8)) @ rng.standard_normal((8, 200))
    X = (X * np.repeat([1e6, 1e-3], 100) * np.geomspace(1, 1e-9, 200)).astype(np.float32)
    model = hdmv.WhiteningDistance(route="gram").fit(X)
    assert np.mean(model.distance(X) ** 2) == pytest.approx(model.rank_, rel=0.1)


def test_forced_on_tall_data(rng):
    X = rng.standard_normal((80, 5)) @ rng.standard_normal((5, 5))
    assert_close(on("gram").fit(X).transform(X + 1), on("covariance").fit(X).transform(X + 1))


@pytest.mark.parametrize(
    ("chunks", "options"),
    [
        ((30, 50), {}),
        ((1, 1000), {}),
        ((7, 333), {}),
        ((30, 1000), {}),
        ((30, 1000), {"compressors": None}),
        ((5, 100), {"shards": (15, 500)}),
    ],
)
def test_any_chunking_of_a_store(tmp_path, by_reference, chunks, options):
    X = wide(columns=1000, mean=2.0)
    path = stored(tmp_path / "x.zarr", X, chunks, **options)
    model, expected = MinimalVarianceWhitening(), MinimalVarianceWhitening().fit(X)
    assert_close(hdmv.whiten(path, tmp_path / "z.zarr", model), expected.transform(X), 1e-10)
    new = np.tile(X + 1, (3, 1))
    path = stored(tmp_path / "new.zarr", new, chunks, **options)
    assert_close(model.transform(path), expected.transform(new), 1e-10)


def test_row_chunks_are_decoded_once_for_a_fit(by_reference):
    X, reads = wide(columns=1000), []
    lazy = da.from_array(X, (3, -1)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    result = IterativeWhitening().fit(lazy).transform(lazy)
    assert len(reads) == 10
    assert_white(result, 29)


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_input(rng, either_way, lazy):
    X = sparse.random_array((40, 700), density=0.02, rng=rng, format="lil")
    X[:, 5] = 1e6 + rng.standard_normal((40, 1))
    X, dense = X.tocsr(), X.toarray()
    given = da.from_array(dense, (13, 300)).map_blocks(sparse.csr_array) if lazy else X
    model, expected = (hdmv.MinimalVarianceDistance().fit(rows) for rows in (given, dense))
    assert model.route_ == "gram"
    assert_close(model.distance(given), expected.distance(dense))
    assert_close(model.distance(2 * X[:5]), expected.distance(2 * dense[:5]))
    assert_white(hdmv.whiten(given), 39)


@pytest.mark.parametrize("model", WHITENINGS[:2] + WHITENINGS[-2:], ids=repr)
def test_sparse_and_dense_rows_mix(rng, either_way, model):
    X = sparse.random_array((90, 400), density=0.02, rng=rng).toarray()
    X[:, 5], X[:, 9], X[:40, 30] = 1e6 + rng.standard_normal(90), 14.62, 1
    train, new = X[:64], X[64:]
    expected = on("covariance", model).fit(train)
    for wrap in sparse.csr_array, np.array:
        fitted = on("gram", model).fit(wrap(train))
        for rows in train, new:
            Z = expected.transform(rows)
            assert_close(fitted.transform(sparse.csr_array(rows)), Z, 1e-8)
            assert_close(fitted.transform(rows), Z, 1e-8)
            assert_close(fitted.inverse_transform(Z), expected.inverse_transform(Z), 1e-8)


@pytest.mark.parametrize("model", DISTANCES, ids=repr)
@pytest.mark.parametrize("wrap", [np.array, sparse.csr_array, partial(da.from_array, chunks=9)])
def test_distances_inside_and_outside_the_span(rng, either_way, model, wrap):
    X = sparse.random_array((90, 400), density=0.02, rng=rng).toarray()
    X[:, 5], X[:64, 9] = 1e6 + rng.standard_normal(90), 14.62
    X[70:, 5], X[64:80, 9] = 0, 14.62
    fitted = on("gram", model).fit(sparse.csr_array(X[:64]))
    expected = on("covariance", model).fit(X[:64])
    for rows in X[60:], X[64:70]:
        assert_allclose(fitted.distance(wrap(rows)), expected.distance(rows), rtol=1e-7)


def test_many_sparse_rows_stream_past_a_small_basis(rng):
    X = sparse.random_array((3000, 200), density=0.03, rng=rng, format="csr")
    found, expected = (
        hdmv.MinimalVarianceDistance(route=route).fit(X[:50]).distance(X)
        for route in ("gram", "covariance")
    )
    assert_close(found, expected, 1e-9)


def test_a_missing_value_in_a_column_that_training_left_empty(rng):
    X = sparse.random_array((40, 700), density=0.01, rng=rng, format="csr")
    new, empty = X[:3].tolil(), np.flatnonzero(X.sum(axis=0) == 0)[0]
    new[1, empty] = np.nan
    with pytest.raises(ValueError, match=rf"row 1\b.*column {empty}\b"):
        hdmv.MahalanobisDistance().fit(X).distance(new)
    found = hdmv.MahalanobisDistance(nan_policy="omit").fit(X).distance(new)
    assert_array_equal(np.isnan(found), [False, True, False])


def test_on_a_cluster(tmp_path, by_reference):
    distributed = pytest.importorskip("distributed")
    X = wide(columns=600)
    expected = MinimalVarianceWhitening().fit(X)
    path = stored(tmp_path / "x.zarr", X, (4, 600))
    with distributed.Client(n_workers=1, processes=False, dashboard_address=None):
        for given in (path, da.from_array(X, (15, 300)).persist()):
            model = MinimalVarianceWhitening().fit(given)
            assert_close(model.transform(given), expected.transform(X))
            assert_close(model.transform(X[:3] + 1), expected.transform(X[:3] + 1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("condition", "mean"), [(4, 1000), (1e8, 0)])
def test_far_from_the_origin_or_ill_conditioned(dtype, condition, mean):
    X = wide(condition=condition, mean=mean, dtype=dtype)
    model, _ = whitened(X, 29, on("gram"))
    assert_white(model.transform(X[::-1]), 29)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", ["zca", "pca", "zca-cor"])
@pytest.mark.parametrize("units", ["graded", "few large", "few small"])
def test_units_never_cost_a_direction(rng, dtype, method, units):
    units = {
        "graded": np.geomspace(1e-13, 1e6, 40),
        "few large": np.repeat([1e6, 1e-13], [3, 200]),
        "few small": np.repeat([1e6, 1, 1e-13], [15, 10, 10]),
    }[units]
    units = rng.permutation(units)
    X = ((rng.standard_normal((30, len(units))) + 1) * units).astype(dtype)
    model, Z = whitened(X, 29, Whitening(method, route="gram"))
    assert_white(model.transform(X[::-1]), 29)
    assert_allclose(model.inverse_transform(Z) / units, X / units, atol=1e-4)
    expected = Whitening(method, route="covariance").fit(X)
    assert_allclose(model.eigenvalues_, expected.eigenvalues_, rtol=1e-6)
    assert_close(Z, expected.transform(X), 1e-5)


@pytest.mark.parametrize("mean", [0, 1000])
@pytest.mark.parametrize("saved_as", FLOATS)
def test_rounding_is_not_whitened_into_signal(rng, mean, saved_as):
    X = (rng.standard_normal((30, 8)) @ rng.standard_normal((8, 300)) + mean).astype(np.float32)
    whitened(X.astype(saved_as), 8, on("gram"))
    tiny = 1e-9 * rng.standard_normal(30, dtype=np.float32)
    whitened(np.c_[X, tiny].astype(saved_as), 9, on("gram"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_spectrum_that_fades_with_no_gap(dtype):
    X = wide(100, 300, condition=1e18, dtype=dtype)
    model = on("gram").fit(X)
    assert model.rank_ == on("covariance").fit(X).rank_
    assert_white(model.transform(X), model.rank_)


@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i2", "float16", "int64"])
def test_narrow_types(rng, either_way, dtype):
    X = (rng.random((20, 600)) * 250).astype(int).astype(dtype) if dtype != "bool" else None
    X = rng.random((20, 600)) < 0.3 if X is None else X
    assert_allclose(whitened(X, 19)[1], hdmv.whiten(X.astype(float)), atol=1e-5)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e37), ("f4", 1e-33), ("f8", 1e100)])
def test_overall_scale_does_not_matter(dtype, size):
    X = wide(columns=600, mean=1.0)
    assert_allclose(hdmv.whiten((X * size).astype(dtype)), hdmv.whiten(X), atol=1e-4)


def test_constant_column_comes_out_zero(rng):
    X, _ = awkward(rng)
    for model in (IterativeWhitening(), MinimalVarianceWhitening(standardize=True)):
        assert not on("gram", model).fit_transform(X)[:, 11].any()
    with pytest.raises(ValueError, match="no variance"):
        hdmv.whiten(np.full((5, 600), 14.62))


@pytest.mark.parametrize(("condition", "precision"), [(10, "float32"), (1e6, "float64")])
def test_float32_products_only_where_they_suffice(monkeypatch, condition, precision):
    monkeypatch.setattr(gram, "_FLOAT32_WORK", 0)
    X = wide(40, 5000, condition, mean=1.0, dtype=np.float32)
    model, _ = whitened(X, 39)
    assert model.precision_ == precision
    assert_white(model.transform(X[::-1]), 39)


def test_float32_products_are_audited_on_all_columns(monkeypatch, by_reference, rng):
    monkeypatch.setattr(gram, "_FLOAT32_WORK", 0)
    X = rng.standard_normal((20, 3000), dtype=np.float32)
    X[:, -5:] *= 5000
    assert whitened(X, 19)[0].precision_ == "float64"


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_missing_values(either_way, value):
    X = wide(columns=600)
    model, holed = MinimalVarianceWhitening().fit(X), X.copy()
    holed[17, 444] = value
    for use in (IterativeWhitening().fit, model.transform, model.inverse_transform):
        with pytest.raises(ValueError, match=r"row 17\b.*column 444\b"):
            use(holed)
    omitting = MinimalVarianceWhitening(nan_policy="omit").fit(holed)
    Z = omitting.transform(holed)
    assert omitting.n_omitted_ == 1
    assert np.isnan(Z[17]).all()
    expected = MinimalVarianceWhitening().fit_transform(np.delete(X, 17, axis=0))
    assert_close(np.delete(Z, 17, axis=0), expected)


def test_masked_integers_are_missing(tmp_path, either_way, rng):
    X = np.ma.masked_array(rng.integers(0, 99, (20, 600), dtype=np.int16), mask=False)
    X[3, 500] = np.ma.masked
    with pytest.raises(ValueError, match=r"row 3\b.*column 500\b"):
        hdmv.whiten(X)
    IterativeWhitening(nan_policy="omit").fit(X).save(tmp_path / "model")
    assert_white(np.delete(hdmv.load(tmp_path / "model").transform(X), 3, axis=0), 18)


def test_small_training_data_may_change_afterwards(tmp_path):
    X = wide(columns=600)
    new, path = X[:4] + 1, stored(tmp_path / "x.zarr", X, (30, 100))
    models = [IterativeWhitening().fit(given) for given in (X, path)]
    expected = models[0].transform(new)
    X[:] = 0
    shutil.rmtree(path)
    for model in models:
        assert_close(model.transform(new), expected, 1e-12)


def test_large_training_data_are_checked(tmp_path, by_reference):
    X = wide(columns=600)
    new, path = X[:4] + 1, stored(tmp_path / "x.zarr", X, (30, 100))
    in_memory, on_disk = IterativeWhitening().fit(X), IterativeWhitening().fit(path)
    X[[2, 5], 77] = X[[5, 2], 77]
    zarr.open_array(path)[:] = X
    for model in (in_memory, on_disk):
        for use in (model.transform, model.partial_fit, lambda _, m=model: m.save(tmp_path / "m")):
            with pytest.raises(ValueError, match="changed since the fit"):
                use(new)
    shutil.rmtree(path)
    with pytest.raises(ValueError, match=r"x\.zarr are gone"):
        on_disk.transform(new)


@pytest.mark.parametrize("form", ["array", "store", "sparse", "dask"])
@pytest.mark.parametrize("model", [Whitening("pca"), MinimalVarianceWhitening()], ids=repr)
def test_saved_model_stands_alone(tmp_path, either_way, form, model):
    X = wide(columns=600)
    path = stored(tmp_path / "x.zarr", X, (4, 600))
    given = {"array": X, "store": path, "sparse": sparse.csr_array(X), "dask": da.from_zarr(path)}
    model = clone(model).fit(given[form])
    expected = model.transform(X[:4] + 1)
    assert_array_equal(pickle.loads(pickle.dumps(model)).transform(X[:4] + 1), expected)
    model.save(tmp_path / "model")
    shutil.rmtree(path)
    loaded = hdmv.load(tmp_path / "model")
    assert loaded.route_ == "gram"
    assert_close(loaded.transform(X[:4] + 1), expected, 1e-12)


def test_what_needs_the_covariance_still_works(rng):
    X = wide(columns=520) * rng.uniform(1, 3, 520)
    model = Whitening().fit(X[:20])
    assert model.route_ == "gram"
    assert model.refit(ddof=0).spectrum_.factors is model.spectrum_.factors
    for change in ({"standardize": True}, {"method": "cholesky"}, {"ddof": 0}):
        expected = Whitening(route="covariance", **change).fit(X[:20])
        assert_close(model.refit(**change).transform(X), expected.transform(X))
    assert_close(model.partial_fit(X[20:]).transform(X), Whitening().fit_transform(X))
    with pytest.raises(ValueError, match="memory="):
        Whitening(memory="20MB").fit(X).partial_fit(X)


def test_threads_share_a_model(by_reference):
    X = wide(columns=600)
    model = IterativeWhitening().fit(da.from_array(X, (5, -1)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.transform, np.split(X, 6)))
    assert_white(np.concatenate(results), 29)


def test_fit_and_save_hold_no_copy_of_the_data(tmp_path, rng):
    X = rng.random((200, 150_000), dtype=np.float32)
    IterativeWhitening().fit(X[:, :600]).save(tmp_path / "warm")
    gc.collect()
    tracemalloc.start()
    try:
        IterativeWhitening(memory="80MB").fit(X).save(tmp_path / "model")
        hdmv.load(tmp_path / "model").transform(X[:2])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80e6


@pytest.mark.parametrize(
    ("shape", "model", "route"),
    [
        ((10**6, 1000), Whitening(), "covariance"),
        ((50, 90), Whitening(), "covariance"),
        ((62, 2000), Whitening(), "gram"),
        ((62, 2000), Whitening("cholesky"), "covariance"),
        ((1000, 10**6), MinimalVarianceWhitening(), "gram"),
        ((30_000, 30_000), MinimalVarianceWhitening(), "matrix-free"),
    ],
)
def test_route_follows_the_shape(shape, model, route):
    assert choose_route(open_source(unreadable(shape)), Job.of("1GB"), model._request()) == route


@pytest.mark.parametrize(
    ("shape", "route"), [((10**6, 9000), "covariance"), ((9000, 10**5), "matrix-free")]
)
def test_sparse_data_are_estimated_only_where_that_is_quicker(shape, route):
    X = sparse.random_array(shape, density=3e-5, format="csr", dtype=np.float32, rng=0)
    request = MinimalVarianceWhitening()._request()
    assert choose_route(open_source(X), Job.of("12GB"), request) == route


@pytest.mark.parametrize(
    ("shape", "model", "way_out"),
    [
        ((1000, 10**6), Whitening(route="covariance"), "route='gram'"),
        ((1000, 10**6), Whitening("cholesky"), "method='zca'"),
        ((62, 2000), Whitening("cholesky", route="gram"), "route='covariance'"),
        ((10**6, 100), Whitening(route="gram"), "route='covariance'"),
        ((5000, 10**6), IterativeWhitening(), r"memory='2.1GB'.*MinimalVarianceWhitening"),
        ((10**5, 10**5), IterativeWhitening(), "MinimalVarianceWhitening"),
        ((10**5, 10**5), MinimalVarianceWhitening(form="B"), "form A or C"),
        ((62, 2000), IterativeWhitening(route="matrix-free"), "route='gram'"),
    ],
)
def test_refusals_come_before_reading_and_name_the_way_out(shape, model, way_out):
    with pytest.raises(ValueError, match=way_out):
        model.set_params(memory="1GB").fit(unreadable(shape))
