"""Inputs that break other tools, whitened with default settings."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from helpers import assert_white, correlated, in_blocks, unreadable, whitened, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal

import hdmv
from hdmv import IterativeWhitening, MinimalVarianceWhitening, Whitening

METHODS = ["zca", "pca", "cholesky", "zca-cor", "pca-cor"]
FLOATS = [np.float32, np.float64]
# Narrow and wide blocks go through different kernels.
widths = pytest.mark.parametrize("columns", [6, 80, 201])


@widths
@pytest.mark.parametrize("mean", [1e3, 1e5])
def test_float32_far_from_the_origin(columns, mean):
    whitened(correlated(5000, columns, condition=4, mean=mean, dtype=np.float32))


@pytest.mark.parametrize(("mean", "spread"), [(1e8, 1), (1.7e9, 1), (1, 1e-8), (1000, 1e-5)])
def test_float64_column_near_a_round_number_is_kept(rng, mean, spread):
    whitened(rng.standard_normal((3000, 3)) * [1, 1, spread] + [0, 0, mean])


@widths
def test_float64_far_from_the_origin(columns):
    whitened(in_blocks(correlated(5000, columns, condition=4, mean=1e9)))


@widths
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", METHODS)
def test_condition_1e8(columns, dtype, method):
    X = correlated(3000, columns, condition=1e8, dtype=dtype)
    whitened(X)
    whitened(X, model=Whitening(method))


@widths
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", ">i2", "float16", "int32", "uint64"]
)
def test_whole_range_of_each_dtype(rng, columns, dtype):
    dtype = np.dtype(dtype)
    uniform = rng.random((3000, columns))
    if dtype.kind == "b":
        X = uniform < 0.3
    else:
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        X = (uniform * (float(limits.max) - float(limits.min)) + float(limits.min)).astype(dtype)
    _, Z = whitened(X)
    assert Z.dtype == (np.float32 if dtype.itemsize <= 2 else np.float64)
    assert_allclose(Z, hdmv.whiten(X.astype(np.float64)), atol=1e-4)


@widths
def test_correlated_float16_keeps_its_rank(columns):
    X = correlated(3000, columns, condition=1e4, dtype=np.float16)
    assert_allclose(whitened(X)[1], hdmv.whiten(X.astype(np.float64)), atol=1e-3)


@pytest.mark.parametrize("factor", [1e-8, 1e8, 1e-100, 1e100])
@pytest.mark.parametrize("model", [IterativeWhitening(), MinimalVarianceWhitening()], ids=repr)
@pytest.mark.parametrize("columns", [8, 11])
def test_overall_scale_does_not_matter(factor, model, columns):
    X = with_spectrum(np.geomspace(1, 1e-3, 8), columns=columns, mean=1.0)
    assert_allclose(model.fit_transform(X * factor), model.fit_transform(X), atol=1e-8)


@widths
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", METHODS)
def test_units_never_cost_a_variable(rng, columns, dtype, method):
    units = rng.permutation(np.geomspace(1e-13, 1e6, columns))
    X = (correlated(2000, columns, mean=1.0) * units).astype(dtype)
    whitened(X)
    model, Z = whitened(X, model=Whitening(method))
    assert_allclose(model.inverse_transform(Z) / units, X / units, atol=1e-4)


def dependent_float32(rng, columns, mean):
    free = rng.standard_normal((2000, columns - 2)) + mean
    return np.c_[free, free[:, 0] + free[:, 1], free @ rng.random(columns - 2)].astype(np.float32)


@widths
@pytest.mark.parametrize("mean", [0, 100, 1000])
@pytest.mark.parametrize("saved_as", ["float32", "float64", "%.9g", "%.18e", "shortest"])
def test_rounding_is_not_whitened_into_signal(rng, columns, mean, saved_as):
    X = dependent_float32(rng, columns, mean)
    if saved_as == "shortest":
        X = X.astype(str).astype(np.float64)
    elif saved_as.startswith("%"):
        X = np.char.mod(saved_as, X).astype(np.float64)
    else:
        X = X.astype(saved_as)
    whitened(X, columns - 2)


@widths
@pytest.mark.parametrize("method", METHODS)
def test_dependent_float32_columns_beside_a_tiny_one(rng, columns, method):
    tiny = 1e-9 * rng.standard_normal(2000, dtype=np.float32)
    whitened(np.c_[dependent_float32(rng, columns, 0), tiny], columns - 1, Whitening(method))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("method", METHODS)
def test_spectrum_that_fades_with_no_gap(dtype, method):
    X = correlated(1000, 120, condition=1e18, dtype=dtype)
    model = Whitening(method).fit(X)
    assert 55 < model.rank_ < 75
    assert_white(model.transform(X), model.rank_)


@pytest.mark.parametrize("name", ["nir_soil", "segmentation"])
def test_singular_real_data_are_inverted(real_data, name):
    X = real_data(name)
    model = IterativeWhitening().fit(X)
    error = model.inverse_transform(model.transform(X)) - X
    # The directions that count as zero hold under 1e-10 of the variance each.
    assert (np.sqrt((error**2).mean(axis=0)) <= 1e-3 * X.std(axis=0)).all()


@widths
@pytest.mark.parametrize("size", [1e37, 1e-36])
def test_float32_at_the_ends_of_its_range(columns, size):
    X = (correlated(2000, columns, mean=5.0) * size).astype(np.float32)
    model, Z = whitened(X)
    assert_allclose(model.inverse_transform(Z).astype(float) / size, X / size, atol=1e-4)


@widths
def test_float32_whose_centring_overflows(rng, columns):
    whitened(np.where(rng.random((2000, columns)) < 0.9, 3e38, -3e38).astype(np.float32))


def test_row_counts_past_two_to_the_31():
    X = correlated(100, 4, mean=7.0)
    total = hdmv.moments(X)
    for _ in range(30):
        total = total + total
    total = total + hdmv.moments(X)
    assert total.n == 100 * (2**30 + 1)
    assert_allclose(total.covariance(), np.cov(X.T, ddof=0), rtol=1e-9)
    assert_allclose(Whitening().fit(total).transform(X), Whitening(ddof=0).fit_transform(X), 1e-6)


@widths
@pytest.mark.parametrize("dtype", FLOATS)
def test_threads_share_a_model(columns, dtype):
    X = correlated(40_000, columns, dtype=dtype)
    model = IterativeWhitening().fit(X)
    parts = np.array_split(X, 16)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model.transform, parts))
    for part, result in zip(parts, results, strict=True):
        assert_array_equal(result, model.transform(part))


@pytest.mark.parametrize("wrap", [np.asanyarray, lambda X: da.from_array(X, 64, asarray=False)])
@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_masked_values_are_missing(wrap, dtype):
    X = np.ma.masked_array((correlated() * 100).astype(dtype), mask=False)
    model, _ = whitened(wrap(X))
    X[137, 4] = np.ma.masked
    for use in (IterativeWhitening().fit, lambda X: np.asarray(model.transform(X))):
        with pytest.raises(ValueError, match=r"row 137\b.*column 4\b"):
            use(wrap(X))


@widths
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrap", [np.asarray, in_blocks])
@pytest.mark.parametrize("method", ["zca", "zca-cor", "cholesky"])
def test_constant_column_comes_out_zero(columns, dtype, wrap, method):
    X = correlated(1003, columns, dtype=dtype)
    X[:, 2] = 14.62
    for model in (IterativeWhitening(), Whitening(method)):
        _, Z = whitened(wrap(X), columns - 1, model)
        assert not Z[:, 2].any()
    assert not np.asarray(MinimalVarianceWhitening().fit_transform(wrap(X)))[:, 2].any()


def test_three_points_on_a_line():
    Z = Whitening(ddof=0).fit_transform([[1, 2], [3, 4], [5, 6]])
    assert_allclose((Z**2).sum(axis=1), [1.5, 0, 1.5], atol=1e-12)


@widths
@pytest.mark.parametrize("layout", ["read-only", "strided", "reversed", "fortran", "mapped"])
def test_arrays_are_neither_changed_nor_copied_whole(rng, tmp_path, columns, layout):
    X = rng.random((16_000_000 // columns, columns), dtype=np.float32)
    if layout == "strided":
        X = np.repeat(X, 2, axis=1)[:, ::2]
    elif layout == "reversed":
        X = X[::-1]
    elif layout == "fortran":
        X = np.asfortranarray(X)
    elif layout == "mapped":
        np.save(tmp_path / "x.npy", X)
        X = np.load(tmp_path / "x.npy", mmap_mode="r+")
    X.flags.writeable = layout != "read-only"
    original = np.array(X, order="C")
    expected = hdmv.whiten(original)
    hdmv.whiten(X[:1000])  # Compiling allocates too.
    tracemalloc.start()
    try:
        model = IterativeWhitening().fit(X)
        peak_of_fit = tracemalloc.get_traced_memory()[1]
        Z = model.transform(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_of_fit < 0.9 * X.nbytes
    assert peak < 1.9 * X.nbytes
    assert np.array_equal(X, original)
    assert np.abs(Z - expected).max() < 1e-3


@widths
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
@pytest.mark.parametrize("wrap", [np.asarray, in_blocks, lambda X: da.from_array(X, (900, 4))])
def test_non_finite_value_is_located(columns, value, dtype, wrap):
    X = correlated(3000, columns, dtype=dtype)
    model = IterativeWhitening().fit(X)
    X[2717, 5] = value
    for use in (IterativeWhitening().fit, hdmv.moments, lambda X: np.asarray(model.transform(X))):
        with pytest.raises(ValueError, match=r"row 2,?717\b.*column 5\b"):
            use(wrap(X))


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (np.empty((0, 3)), "no rows|0 (rows|sample)"),
        (np.empty((5, 0)), "no columns|0 (columns|feature)"),
        (np.array([[1.0, 2, 3]]), "(one|1) (row|sample)"),
        (np.full((50, 3), 14.62), "variance|constant"),
        (np.arange(9.0), "dimension|2-?D"),
        (np.eye(3) * 1j, "complex"),
        (np.array([["a", "b"], ["c", "d"]]), "dtype|string|text"),
        (np.arange(6).reshape(3, 2).astype("datetime64[s]"), "datetime"),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_unusable_data_name_the_cause(X, cause, wrap):
    with pytest.raises(ValueError, match=f"(?i){cause}"):
        hdmv.whiten(wrap(X))


@pytest.mark.parametrize("use", ["transform", "inverse_transform", "partial_fit"])
def test_wrong_width_names_both_widths(use):
    model = Whitening().fit(correlated(columns=6))
    with pytest.raises(ValueError, match=r"(?=.*\b5\b)(?=.*\b6\b)"):
        getattr(model, use)(unreadable((100, 5)))


def test_too_wide_for_the_budget_is_refused_before_reading():
    with pytest.raises(ValueError, match=r"(?s)(?=.*\d ?[GM]i?B)(?=.*memory)"):
        Whitening(route="covariance", memory="100MB").fit(unreadable((100_000, 10_000)))


def test_too_wide_for_lapack_is_refused_before_reading():
    with pytest.raises(ValueError, match=r"32,?76[67]"):
        Whitening(route="covariance", memory="1000GB").fit(unreadable((100_000, 32_768)))
