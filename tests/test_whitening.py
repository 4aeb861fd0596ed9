"""The whitening estimators, against their definitions and published values."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_white, correlated, covariance, unreadable, with_spectrum
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import hdmv
from hdmv import IterativeWhitening, MinimalVarianceWhitening, Whitening

METHODS = ["zca", "pca", "cholesky", "zca-cor", "pca-cor"]
FULL = [*map(Whitening, METHODS), IterativeWhitening(), IterativeWhitening(standardize=True)]
ALL = [*FULL, *(MinimalVarianceWhitening(k=3, form=form) for form in "ABCD")]
RANKS = {"nir_soil": 101, "isolet": 617, "musk_v2": 166, "segmentation": 14, "colon_alon": 61}


@pytest.fixture
def X():
    return correlated(300, 6, mean=3.0) * [1, 2, 5, 0.5, 1, 3]


@pytest.fixture
def singular():
    return with_spectrum([5, 3, 1, 0.5], 200, columns=7, mean=2.0)


def matrix_power(S, power):
    values, vectors = np.linalg.eigh(S)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] * values[kept] ** power @ vectors[:, kept].T


def matrix_of(model):
    """The W in transform(x) = (x - mean) W."""
    return model.transform(model.mean_ + np.eye(len(model.mean_)))


def by_definition(X, method):
    """Kessy, Lewin and Strimmer (2018), transposed for observations in rows."""
    scales = X.std(axis=0, ddof=1) if method.endswith("-cor") else np.ones(X.shape[1])
    S = covariance(X / scales)
    if method == "cholesky":
        return np.linalg.cholesky(np.linalg.inv(S))
    if method.startswith("zca"):
        return matrix_power(S, -0.5) / scales[:, None]
    values, vectors = np.linalg.eigh(S)
    return (vectors / np.sqrt(values))[:, ::-1] / scales[:, None]


@parametrize_with_checks([*FULL, MinimalVarianceWhitening()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", METHODS)
def test_methods_follow_their_definitions(X, method):
    actual, expected = matrix_of(Whitening(method).fit(X)), by_definition(X, method)
    if method.startswith("pca"):
        expected = expected * np.sign((actual * expected).sum(axis=0))
    assert_allclose(actual, expected, atol=1e-9)


def test_pca_equals_scikit_learn_with_its_signs(X):
    expected = PCA(whiten=True, svd_solver="full").fit_transform(X)
    assert_allclose(Whitening("pca").fit_transform(X), expected, atol=1e-9)


@pytest.mark.parametrize("model", [Whitening(), IterativeWhitening()], ids=repr)
def test_singular_data_get_the_pseudoinverse(singular, model):
    expected = matrix_power(covariance(singular), -0.5)
    assert_allclose(matrix_of(clone(model).fit(singular)), expected, atol=1e-9)


@pytest.mark.parametrize("model", FULL, ids=repr)
def test_output_is_white(X, singular, model):
    for data, rank in [(X, 6), (singular, 4), (X[:4], 3), (X[:2], 1), (X[:, :1], 1)]:
        fitted = clone(model).fit(data)
        Z = fitted.transform(data)
        reduces = getattr(model, "method", "").startswith("pca")
        assert fitted.rank_ == rank
        assert Z.shape == (len(data), rank if reduces else data.shape[1])
        assert_white(Z, rank)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_standardize_gives_the_cor_methods(X, method):
    expected = Whitening(f"{method}-cor").fit_transform(X)
    assert_allclose(Whitening(method, standardize=True).fit_transform(X), expected, atol=1e-10)


def test_fitted_attributes_are_concrete(X):
    model = Whitening().fit(da.from_array(X, chunks=(70, 6)))
    assert type(model.mean_) is type(model.eigenvalues_) is np.ndarray
    assert_allclose(model.mean_, X.mean(axis=0))
    assert_allclose(model.eigenvalues_, np.linalg.eigvalsh(covariance(X))[::-1])
    assert (model.rank_, model.route_, model.precision_) == (6, "covariance", "float64")


def test_ddof(X):
    Z = Whitening(ddof=0).fit_transform(X)
    assert_allclose(np.cov(Z.T, ddof=0), np.eye(6), atol=1e-10)


@pytest.mark.parametrize(
    ("form", "powers"), [("A", [0, 1, 2]), ("B", [0, 0.5, 1]), ("C", [1, 2]), ("D", [0.5, 1])]
)
def test_minimal_variance_is_the_matrix_polynomial(singular, form, powers):
    S = covariance(singular)
    terms = [matrix_power(S, power) if power else np.eye(7) for power in powers]
    moments = [[np.trace(a @ S @ b) for b in terms] for a in terms]
    theta = np.linalg.solve(moments, [np.trace(a @ matrix_power(S, 0.5)) for a in terms])
    model = MinimalVarianceWhitening(k=3, form=form).fit(singular)
    assert_allclose(matrix_of(model), np.tensordot(theta, terms, 1), atol=1e-9)


def test_unadjusted_polynomial_meets_the_constraint(singular):
    W = matrix_of(MinimalVarianceWhitening(k=3, adjust=False).fit(singular))
    assert np.trace(W @ matrix_power(covariance(singular), 0.5)) == pytest.approx(7)


def test_alpha_one_only_rescales(X):
    W = matrix_of(MinimalVarianceWhitening(k=4, alpha=1).fit(X))
    assert_allclose(W, W[0, 0] * np.eye(6), atol=1e-10)


def test_iteration_repeats_its_step_on_the_data(X):
    step = MinimalVarianceWhitening(k=3)
    twice = clone(step).fit_transform(clone(step).fit_transform(X))
    assert_allclose(IterativeWhitening(step, max_iter=2).fit_transform(X), twice, atol=1e-9)
    assert_white(IterativeWhitening(step).fit_transform(X))


@pytest.mark.parametrize(
    ("model", "traces"),
    [
        (Whitening("zca"), (2.9829, 3.0742)),
        (Whitening("zca-cor"), (2.8495, 3.1914)),
        # The thesis prints 1.9369, where the definition gives 1.936847.
        (Whitening("cholesky"), (1.93685, 2.5331)),
        (MinimalVarianceWhitening(k=4), (2.9829, 3.0742)),
        (MinimalVarianceWhitening(k=4, standardize=True), (2.8495, 3.1914)),
    ],
    ids=repr,
)
def test_iris_table_5_6(model, traces):
    X = load_iris().data
    Z = clone(model).fit_transform(X)
    cross = np.cov(Z.T, X.T), np.corrcoef(Z.T, X.T)
    assert_allclose([np.trace(matrix[:4, 4:]) for matrix in cross], traces, atol=5e-5)


def test_digits_scores():
    X = load_digits().data
    model = MinimalVarianceWhitening(standardize=True).fit(X)
    scores = []
    for k in range(3, 11):
        S = covariance(model.refit(k=k).transform(X))
        scores.append((64 + np.trace(S) - 2 * np.trace(matrix_power(S, 0.5))) / 64)
    assert_allclose(scores, [0.122, 0.089, 0.071, 0.061, 0.055, 0.052, 0.050, 0.048], atol=5e-4)


@pytest.mark.parametrize("name", RANKS)
def test_real_data_come_out_white_at_their_ranks(real_data, name):
    X = real_data(name)
    model = IterativeWhitening().fit(X)
    assert model.rank_ == RANKS[name]
    assert_white(model.transform(X), RANKS[name])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["nir_soil", "segmentation"])
def test_every_method_whitens_singular_real_data(real_data, name, method):
    X = real_data(name)
    assert_white(Whitening(method).fit_transform(X), RANKS[name])


def test_recording_comes_out_white(real_data):
    assert_white(hdmv.whiten(real_data("ephys_locust")), 4)


@pytest.mark.parametrize("model", ALL, ids=repr)
def test_inverse_transform(X, singular, model):
    for train, rows in [(X, X + 1), (singular, singular), (X[:4], X[:4])]:
        fitted = clone(model).fit(train)
        assert_allclose(fitted.inverse_transform(fitted.transform(rows)), rows, atol=1e-8)


def test_polynomial_inverse_restores_rows_outside_the_span(singular, rng):
    model = MinimalVarianceWhitening(k=3).fit(singular)
    rows = rng.standard_normal((5, 7))
    assert_allclose(model.inverse_transform(model.transform(rows)), rows, atol=1e-9)


def test_another_rule_reads_no_data(X):
    reads = []
    lazy = da.from_array(X, chunks=(100, 6)).map_blocks(
        lambda block: reads.append(1) or block, meta=X[:0]
    )
    first = MinimalVarianceWhitening(k=2).fit(lazy)
    moments = hdmv.moments(lazy)
    before = first.transform(X)
    reads.clear()
    expected = MinimalVarianceWhitening(k=4).fit_transform(X)
    assert_allclose(first.refit(k=4).transform(X), expected, atol=1e-10)
    for kept in (first, moments):
        for method in METHODS:
            expected = Whitening(method).fit_transform(X)
            assert_allclose(Whitening(method).fit(kept).transform(X), expected, atol=1e-9)
    first.inverse_transform(first.transform(lazy))
    assert not reads
    assert first.k == 2
    assert_array_equal(first.transform(X), before)


def test_kind_of_result_follows_the_input(X, tmp_path):
    expected = (X - X.mean(axis=0)) @ by_definition(X, "zca")
    stored = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(64, 6))
    np.save(tmp_path / "x.npy", X)
    paths = [tmp_path / "x.zarr", str(tmp_path / "x.zarr"), tmp_path / "x.npy"]
    for kind, sources in [
        (np.ndarray, [X, X.tolist()]),
        (pd.DataFrame, [pd.DataFrame(X)]),
        (da.Array, [da.from_array(X, chunks=100), stored, *paths]),
    ]:
        for source in sources:
            Z = hdmv.whiten(source)
            assert isinstance(Z, kind)
            assert_allclose(np.asarray(Z), expected, atol=1e-9)


def test_the_last_axis_of_a_cube_holds_the_variables(X):
    Z = hdmv.whiten(X[:60].reshape(5, 12, -1))
    assert_allclose(Z, hdmv.whiten(X[:60]).reshape(5, 12, -1), atol=1e-12)


def test_whiten_with_a_given_model(X):
    fitted = Whitening("pca").fit(X[:100])
    expected = fitted.transform(X)
    assert_array_equal(hdmv.whiten(X, model=fitted), expected)
    assert_allclose(hdmv.whiten(X, model=Whitening("pca")), Whitening("pca").fit_transform(X))


def test_whiten_refuses_a_parameter_that_a_fitted_model_would_ignore(X):
    with pytest.raises(ValueError, match=r"refit\(method="):
        hdmv.whiten(X, model=Whitening().fit(X), method="pca")


def test_pickle_and_pipeline():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(IterativeWhitening(), LogisticRegression()).fit(X, y)
    assert pickle.loads(pickle.dumps(pipeline)).score(X, y) > 0.9


def test_unfitted_model_is_refused(X):
    with pytest.raises(NotFittedError):
        Whitening().transform(X)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Whitening("zac"), "method"),
        (Whitening(route="fastest"), "route"),
        (Whitening(memory="plenty"), "memory"),
        (Whitening(ddof=-1), "ddof"),
        (MinimalVarianceWhitening(k=0), r"\bk\b"),
        (MinimalVarianceWhitening(k=1, form="C"), r"\bk\b"),
        (MinimalVarianceWhitening(alpha=np.nan), "alpha"),
        (MinimalVarianceWhitening(form="E"), "form"),
        (IterativeWhitening(step="zca"), "step"),
        (IterativeWhitening(MinimalVarianceWhitening(k=0)), r"\bk\b"),
    ],
    ids=repr,
)
def test_bad_parameters_are_refused_before_reading(model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(unreadable((1000, 5)))


def test_a_step_that_cannot_whiten_is_refused(X):
    with pytest.raises(ValueError, match="converge"):
        IterativeWhitening(MinimalVarianceWhitening(k=1)).fit(X)
