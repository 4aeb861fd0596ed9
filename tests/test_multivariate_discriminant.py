"""The discriminant analyses against scikit-learn and against Gaussian densities."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import in_blocks
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn import datasets
from sklearn import discriminant_analysis as reference
from sklearn.covariance import OAS
from sklearn.preprocessing import scale

import hdmv
from hdmv.multivariate import LinearDiscriminantAnalysis as LDA
from hdmv.multivariate import QuadraticDiscriminantAnalysis as QDA
from hdmv.multivariate import RegularizedDiscriminantAnalysis as RDA

WINE, DIGITS = datasets.load_wine(return_X_y=True), datasets.load_digits(return_X_y=True)
CANCER = datasets.load_breast_cancer(return_X_y=True)
each_classifier = pytest.mark.parametrize("kind", [LDA, partial(LDA, "lsqr"), QDA, RDA])


def close(ours, theirs, tolerance=1e-6):
    assert np.shape(ours) == np.shape(theirs)
    assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def fitted_in_pieces(model, X, y):
    """Fit in many small blocks, so that most blocks lack some classes."""
    budget = max(100 * X.shape[1] ** 2, 70 * len(set(y)) * X.shape[1] ** 2)
    return model.set_params(memory=budget).fit(in_blocks(X), y).set_params(memory=None)


def check_lda(ours, theirs, X, y):
    for name in ("coef_", "intercept_", "means_", "priors_", "covariance_"):
        if hasattr(theirs, name):
            close(getattr(ours, name), getattr(theirs, name))
    for method in ("decision_function", "predict_proba"):
        close(getattr(ours, method)(X), getattr(theirs, method)(X))
    assert_array_equal(ours.predict(X), theirs.predict(X))
    close(ours.score(X, y, np.arange(len(y))), theirs.score(X, y, np.arange(len(y))))
    if ours.solver != "lsqr":
        close(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
        found, expected = ours.transform(X), theirs.transform(X)
        signs = np.sign(np.sum(found * expected, axis=0)) if ours.solver == "svd" else 1
        close(found * signs, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_components": 1, "store_covariance": True},
        {"solver": "lsqr"},
        {"solver": "lsqr", "shrinkage": 0.2},
        {"solver": "eigen"},
        {"solver": "eigen", "shrinkage": 0.01},
        {"solver": "eigen", "shrinkage": "auto"},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_priors", [False, True])
@pytest.mark.parametrize("data", [WINE, CANCER], ids=["wine", "cancer"])
def test_lda(data, has_priors, options):
    X, y = data
    if has_priors:
        options = options | {"priors": softmax(np.unique(y))}
    theirs = reference.LinearDiscriminantAnalysis(**options).fit(X, y)
    check_lda(fitted_in_pieces(LDA(**options), X, y), theirs, X, y)


@pytest.mark.parametrize("data", [WINE, CANCER, DIGITS], ids=["wine", "cancer", "digits"])
def test_lda_has_scikit_learns_signs_in_any_blocks(data):
    options = {"store_covariance": True, "priors": softmax(np.unique(data[1]) / 9)}
    ours = fitted_in_pieces(LDA(**options), *data)
    theirs = reference.LinearDiscriminantAnalysis(**options).fit(*data)
    close(ours.scalings_, theirs.scalings_)
    close(ours.covariance_, theirs.covariance_)


def test_lda_has_scikit_learns_signs_with_classes_smaller_than_the_width(rng):
    y = rng.integers(0, 40, 300)
    X = rng.standard_normal((300, 20)) + rng.standard_normal((40, 20))[y]
    expected = reference.LinearDiscriminantAnalysis().fit(X, y).scalings_
    close(LDA(memory="40kB").fit(in_blocks(X), y).scalings_, expected)


@pytest.mark.parametrize("n_copied", [0, 5])
def test_lda_of_many_columns(rng, n_copied):
    y = rng.integers(0, 3, 900)
    X = rng.standard_normal((900, 270)) + 0.1 * rng.standard_normal((3, 270))[y]
    X = np.hstack([X, X[:, :n_copied]])
    check_lda(LDA().fit(X, y), reference.LinearDiscriminantAnalysis().fit(X, y), X, y)


@pytest.mark.parametrize("n_rows", [40, 1797], ids=["wide", "constant columns"])
def test_singular_lda(n_rows):
    X, y = (part[:n_rows] for part in DIGITS)
    theirs = reference.LinearDiscriminantAnalysis().fit(X, y)
    check_lda(LDA(memory="1MB").fit(X, y), theirs, *DIGITS)


def test_eigen_solver_takes_a_singular_covariance():
    close(
        LDA("eigen").fit(*DIGITS).predict_proba(DIGITS[0]),
        LDA().fit(*DIGITS).predict_proba(DIGITS[0]),
    )


@pytest.mark.parametrize("name", ["isolet", "leukemia_golub", "musk_v2", "segmentation"])
def test_lda_on_real_data(real_data, name):
    X, y = real_data(name).astype(float), real_data(name, "y")
    check_lda(LDA().fit(X, y), reference.LinearDiscriminantAnalysis().fit(X, y), X, y)


def test_reduced_rank_is_the_nearest_mean_in_few_discriminants():
    X, y = DIGITS
    model = LDA(n_components=2, reduced_rank=True).fit(X, y)
    plane = reference.LinearDiscriminantAnalysis(n_components=2).fit(X, y).transform(X)
    close(
        model.predict_proba(X),
        reference.LinearDiscriminantAnalysis().fit(plane, y).predict_proba(plane),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_param": 0.1, "priors": [0.2, 0.5, 0.3]},
        {"solver": "eigen", "shrinkage": 0.3},
        {"solver": "eigen", "shrinkage": "auto"},
    ],
    ids=str,
)
def test_qda(options):
    X, y = WINE
    ours = fitted_in_pieces(QDA(store_covariance=True, **options), X, y)
    theirs = reference.QuadraticDiscriminantAnalysis(store_covariance=True, **options).fit(X, y)
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        close(getattr(ours, method)(X), getattr(theirs, method)(X))
    close(ours.covariance_, theirs.covariance_)
    assert_allclose(ours.scalings_, theirs.scalings_, rtol=1e-6)
    close(np.abs(ours.rotations_[0][:, :3]), np.abs(theirs.rotations_[0][:, :3]))


def test_qda_on_real_data(real_data):
    X, y = real_data("musk_v2"), real_data("musk_v2", "y")
    expected = reference.QuadraticDiscriminantAnalysis().fit(X, y).decision_function(X)
    close(QDA().fit(X, y).decision_function(X), expected)


@pytest.mark.parametrize("kind", [LDA, QDA])
def test_covariance_estimator(kind):
    X, y = WINE
    options = {"solver": "eigen", "covariance_estimator": OAS()}
    expected = getattr(reference, kind.__name__)(**options).fit(X, y).predict_proba(X)
    close(kind(**options).fit(X, y).predict_proba(X), expected)
    with pytest.raises(ValueError, match="holds all the rows"):
        kind(**options, memory="50kB").fit(X, y)


def posterior(X, y, covariance_of):
    groups = [X[y == label] for label in np.unique(y)]
    densities = [
        multivariate_normal(rows.mean(axis=0), covariance_of(rows)).logpdf(X) + np.log(len(rows))
        for rows in groups
    ]
    return softmax(np.transpose(densities), axis=1)


def test_rda_follows_friedman():
    X, y = scale(WINE[0]), WINE[1]
    pooled = sum(np.cov(X[y == c].T, ddof=0) * np.sum(y == c) for c in range(3))

    def friedman(rows):
        scatter = 0.7 * len(rows) * np.cov(rows.T, ddof=0) + 0.3 * pooled
        blend = scatter / (0.7 * len(rows) + 0.3 * len(X))
        return 0.8 * blend + 0.2 * np.trace(blend) / 13 * np.eye(13)

    close(RDA(0.3, 0.2).fit(X, y).predict_proba(X), posterior(X, y, friedman))
    close(RDA(0).fit(X, y).predict_proba(X), QDA().fit(X, y).predict_proba(X))
    close(RDA(1).fit(X, y).predict_proba(X), LDA().fit(X, y).predict_proba(X))


@pytest.mark.parametrize("standardize", [False, True])
def test_a_distance_stands_in_for_the_inverse(standardize):
    X, y = scale(WINE[0]), WINE[1]
    distance = hdmv.MinimalVarianceDistance(k=3, standardize=standardize)

    def implied(rows):
        steps = distance.fit(rows).transform(rows.mean(axis=0) + np.eye(13))
        return np.linalg.inv(steps @ steps.T * 13 / np.mean(distance.distance(rows) ** 2))

    close(QDA(distance=distance).fit(X, y).predict_proba(X), posterior(X, y, implied))


@each_classifier
def test_mahalanobis_distance_changes_nothing(kind):
    for X, y in (WINE, DIGITS):
        with_distance = kind(distance=hdmv.MahalanobisDistance()).fit(X, y)
        close(with_distance.predict_proba(X), kind().fit(X, y).predict_proba(X))


@pytest.mark.parametrize(
    ("model", "least"),
    [
        (QDA(), 0.93),
        (RDA(0.05, 0.05), 0.96),
        (QDA(distance=hdmv.MinimalVarianceDistance(k=5)), 0.96),
        (QDA(distance=hdmv.SimplicialDistance(k=10)), 0.96),
    ],
    ids=str,
)
def test_singular_classes_classify_new_digits(model, least):
    X, y = DIGITS
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > least


def test_a_class_of_one_row():
    X, y = WINE[0], np.r_[9, WINE[1][1:]]
    assert QDA().fit(X, y).predict(X[:1]) == [9]


@each_classifier
def test_units_offsets_and_dependent_columns_change_nothing(kind):
    X, y = WINE
    expected = kind().fit(X, y).predict_proba(X)
    for changed in (X * np.geomspace(1e-13, 1e6, 13), X + 1e6, np.c_[X, X[:, 0] - X[:, 1]]):
        close(kind().fit(changed, y).predict_proba(changed), expected)


@each_classifier
@pytest.mark.parametrize("form", ["list", "object", "category", "dask", "zarr", "bool", "float"])
def test_labels_of_any_form(kind, form, tmp_path):
    X, codes = CANCER
    text = np.array(["bad", "benign"])[codes]
    stored = zarr.create_array(tmp_path / "y", shape=text.shape, dtype=str, chunks=(100,))
    stored[:] = text
    y, values = {
        "list": (text.tolist(), text),
        "object": (pd.Series(text), text),
        "category": (pd.Series(text, dtype="category"), text),
        "dask": (da.from_array(text.astype(object), chunks=61), text),
        "zarr": (tmp_path / "y", text),
        "bool": (codes > 0, codes > 0),
        "float": (codes * 2.0, codes * 2.0),
    }[form]
    kind().fit(in_blocks(X), y).save(tmp_path / "model")
    model = hdmv.load(tmp_path / "model")
    predicted = model.predict(in_blocks(X))
    assert isinstance(predicted, da.Array)
    assert_array_equal(predicted.compute(), np.unique(values)[kind().fit(X, codes).predict(X)])
    assert model.score(X, y) == np.mean(predicted.compute() == values)


@each_classifier
@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.r_[WINE[1][:-1], np.nan], "no label at row 177"),
        (np.array(["a", "b"] * 88 + ["a", None]), "no label at row 177"),
        (np.ma.masked_array(WINE[1], np.arange(178) == 5), "no label at row 5"),
        (WINE[0][:, 0], "continuous"),
        (np.array(["a", 1] * 89, dtype=object), "mix strings and numbers"),
        (np.zeros(178), "1 class"),
        (np.arange(178), "more than the number of classes"),
        (WINE[1][1:], "178 and 177 rows"),
        (np.eye(178, 3), "1d array"),
        (None, "requires y"),
    ],
)
def test_bad_labels(kind, y, cause):
    with pytest.raises(ValueError, match=cause):
        kind().fit(in_blocks(WINE[0]), y)


@each_classifier
def test_omitted_rows(kind):
    X, y = WINE[0].copy(), WINE[1].astype(object)
    X[0, 0], y[1] = np.nan, None
    model = kind(nan_policy="omit").fit(X, y)
    close(model.predict_proba(X[1:]), kind().fit(X[2:], y[2:]).predict_proba(X[1:]))
    assert model.predict(X)[0] is None
    assert model.fit(X, WINE[1]).predict(X)[0] == -1


@pytest.mark.filterwarnings("ignore:.*specification")
def test_lazy_predictions_of_text_can_be_written(tmp_path):
    X, y = WINE[0], pd.DataFrame({"grape": WINE[1]}).astype(str)
    with pytest.warns(UserWarning, match="column-vector"):
        model = LDA().fit(X, y)
    hdmv.write(model.predict(in_blocks(X)), tmp_path / "out")
    assert_array_equal(zarr.open_array(tmp_path / "out")[:], y["grape"])


def test_many_classes_need_one_matrix_only_in_lda(rng):
    X, y = rng.standard_normal((2000, 20)), np.arange(2000) % 200
    assert len(LDA(memory="1MB").fit(X, y).classes_) == 200
    with pytest.raises(ValueError, match="classes in 20 columns"):
        QDA(memory="2MB").fit(X, y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (LDA(shrinkage=0.1), "'svd' solver"),
        (LDA(n_components=3), "n_components"),
        (QDA(priors=[0.5, 0.5]), "3 classes"),
        (QDA(priors=[-1, 1, 1]), "non-negative"),
        (QDA(distance="cosine"), "quadratic distances"),
        (RDA(pooling=2), "pooling"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(*WINE)
