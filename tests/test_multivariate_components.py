"""PCA, factor analysis, the graphical lasso, CCA, ICA and scaling against their references."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import correlated, in_blocks, with_spectrum
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn import covariance, cross_decomposition, datasets, decomposition, manifold
from sklearn.preprocessing import scale

import hdmv
from hdmv import multivariate as mv

WINE, CANCER = datasets.load_wine().data, datasets.load_breast_cancer().data
DIGITS = datasets.load_digits().data
PCA_ATTRIBUTES = (
    "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_ "
    "noise_variance_ n_components_ n_samples_"
)


def close(ours, theirs, tolerance=1e-6):
    assert np.shape(ours) == np.shape(theirs)
    assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=1e-30))


def agree(ours, theirs, attributes, tolerance=1e-6):
    for name in attributes.split():
        close(getattr(ours, name), getattr(theirs, name), tolerance)


def aligned(ours, theirs):
    return ours * np.sign(np.sum(ours * theirs, axis=0))


@pytest.mark.parametrize("n_components", [None, 0, 3, 0.9999, "mle"])
@pytest.mark.parametrize("X", [WINE, scale(CANCER) + 1], ids=["wine", "cancer"])
def test_pca(X, n_components):
    ours = mv.PCA(n_components).fit(in_blocks(X))
    theirs = decomposition.PCA(n_components, svd_solver="full").fit(X)
    agree(ours, theirs, PCA_ATTRIBUTES)
    for method in ("transform", "score_samples", "score"):
        close(getattr(ours, method)(X), getattr(theirs, method)(X))
    close(ours.get_covariance(), theirs.get_covariance())
    close(ours.get_precision(), theirs.get_precision())


def test_minka_finds_a_planted_dimension(rng):
    for rank in (1, 4, 9):
        X = rng.standard_normal((90, rank)) @ rng.standard_normal((rank, 14))
        X += rng.standard_normal(X.shape)
        assert mv.PCA("mle").fit(X).n_components_ == decomposition.PCA("mle").fit(X).n_components_


def test_whitened_pca_inverts_and_keeps_its_model():
    ours, theirs = mv.PCA(4, whiten=True).fit(WINE), decomposition.PCA(4, whiten=True).fit(WINE)
    scores = ours.transform(WINE)
    close(scores, theirs.transform(WINE))
    close(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    close(ours.get_covariance(), decomposition.PCA(4).fit(WINE).get_covariance())


@pytest.mark.parametrize("route", ["covariance", "gram", "matrix-free"])
@pytest.mark.parametrize("wrap", [in_blocks, sparse.csr_array])
def test_pca_routes(route, wrap, tmp_path):
    X = DIGITS[:50]
    mv.PCA(5, route=route).fit(wrap(X)).save(tmp_path / "model")
    ours, theirs = hdmv.load(tmp_path / "model"), decomposition.PCA(5).fit(X)
    assert ours.route_ == route
    agree(ours, theirs, PCA_ATTRIBUTES)
    close(ours.transform(wrap(DIGITS)), theirs.transform(DIGITS))


@pytest.mark.parametrize("name", ["colon_alon", "musk_v2", "nir_soil", "odds_shuttle"])
def test_pca_on_real_data(real_data, name):
    X = real_data(name).astype(float)
    agree(mv.PCA(8).fit(X), decomposition.PCA(8, svd_solver="full").fit(X), PCA_ATTRIBUTES)


@pytest.mark.parametrize("shape", [(700, 320), (310, 1100), (60, 600)])
def test_few_components_of_many_columns(shape, rng):
    X = (rng.standard_normal(shape) * np.geomspace(2, 1, shape[1]) + 1000).astype(np.float32)
    theirs = decomposition.PCA(4, svd_solver="full").fit(X.astype(float))
    agree(mv.PCA(4).fit(X), theirs, PCA_ATTRIBUTES)
    X[7, 300] = np.inf
    with pytest.raises(ValueError, match="row 7, column 300"):
        mv.PCA(4).fit(X)


@pytest.mark.parametrize(
    "eigenvalues", [np.r_[[9.0] * 5, np.linspace(8.9, 1, 315)], np.ones(320)], ids=["five", "all"]
)
def test_few_components_miss_no_repeated_eigenvalue(eigenvalues):
    model = mv.PCA(6).fit(with_spectrum(eigenvalues, rows=400))
    close(model.explained_variance_, eigenvalues[:6])


@pytest.mark.parametrize("shape", [(400, 60), (60, 600)])
def test_few_components_do_not_count_rounding_as_variance(shape):
    X = with_spectrum([4.0, 1.0], shape[0], columns=shape[1], mean=1000.0, dtype=np.float32)
    model = mv.PCA(4).fit(X)
    close(model.explained_variance_[:2], [4, 1], 1e-4)
    assert not model.explained_variance_[2:].any()


def test_pca_beyond_the_rank():
    model = mv.PCA(whiten=True).fit(DIGITS)
    close(model.components_ @ model.components_.T, np.eye(64))
    close(model.transform(DIGITS).var(axis=0, ddof=1), np.arange(64) < 61)
    close(model.inverse_transform(model.transform(DIGITS)), DIGITS)
    with pytest.raises(ValueError, match="singular"):
        model.score(DIGITS)


def test_pca_of_float32_far_from_the_origin():
    X = correlated(3000, 8, mean=1000.0, dtype=np.float32)
    scores = mv.PCA(whiten=True).fit_transform(X)
    assert scores.dtype == np.float32
    close(np.cov(scores.T), np.eye(8), 1e-4)


@pytest.mark.parametrize("tool", [mv.PCA(3), mv.FactorAnalysis(2), mv.GraphicalLasso(0.1)])
def test_moments_stand_in_for_the_data(tool):
    X = scale(WINE)
    expected = tool.fit(X).get_precision()
    close(tool.fit(hdmv.moments(X[:70]) + hdmv.moments(X[70:])).get_precision(), expected)


@pytest.mark.parametrize("rotation", [None, "varimax", "quartimax"])
@pytest.mark.parametrize(
    "X",
    [WINE, scale(CANCER) + 1, DIGITS[:400], DIGITS[:40]],
    ids=["wine", "cancer", "digits", "wide"],
)
def test_factor_analysis(X, rotation):
    ours = mv.FactorAnalysis(3, rotation=rotation).fit(in_blocks(X))
    theirs = decomposition.FactorAnalysis(3, rotation=rotation, svd_method="lapack").fit(X)
    agree(ours, theirs, "noise_variance_ mean_ n_iter_")
    close(ours.loglike_, theirs.loglike_, 1e-5)
    close(aligned(ours.components_.T, theirs.components_.T), theirs.components_.T)
    close(aligned(ours.transform(X), theirs.transform(X)), theirs.transform(X))
    close(ours.score_samples(X), theirs.score_samples(X))
    close(ours.get_precision(), theirs.get_precision())


def test_factors_have_scikit_learns_signs():
    ours, theirs = (m.FactorAnalysis(4).fit(scale(WINE)) for m in (mv, decomposition))
    agree(ours, theirs, "components_")


def test_factor_likelihood_is_the_gaussian_density():
    X = scale(WINE)
    model = mv.FactorAnalysis(2).fit(X)
    close(
        model.score_samples(X), multivariate_normal(model.mean_, model.get_covariance()).logpdf(X)
    )


def test_factors_of_tiny_units():
    start = np.full(13, 1e-16)
    tiny = mv.FactorAnalysis(2, noise_variance_init=start).fit(scale(WINE) * 1e-8)
    close(tiny.components_ * 1e8, mv.FactorAnalysis(2).fit(scale(WINE)).components_)


@pytest.mark.parametrize("options", [{}, {"mode": "lars"}, {"assume_centered": True}])
def test_graphical_lasso(options):
    X = scale(WINE) + 0.3
    ours = mv.GraphicalLasso(0.2, **options).fit(in_blocks(X))
    theirs = covariance.GraphicalLasso(0.2, **options).fit(X)
    agree(ours, theirs, "location_ covariance_ precision_ n_iter_")
    close(ours.mahalanobis(X), theirs.mahalanobis(X))
    close(ours.score(X[::2]), theirs.score(X[::2]))
    close(ours.error_norm(np.eye(13)), theirs.error_norm(np.eye(13)))


def test_graphical_lasso_of_a_given_covariance():
    model = mv.GraphicalLasso(0.2, covariance="precomputed").fit(np.corrcoef(WINE.T))
    close(model.precision_, covariance.GraphicalLasso(0.2).fit(scale(WINE)).precision_)
    with pytest.raises(ValueError, match="Column 0 is constant"):
        mv.GraphicalLasso().fit(DIGITS)


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize(
    ("X", "y"), [(WINE[:, :7], WINE[:, 7:]), (DIGITS[:400, :32], DIGITS[:400, 32:])], ids="wd"
)
def test_cca(X, y, scaled):
    ours = mv.CCA(3, scale=scaled).fit(in_blocks(X), da.from_array(y, chunks=(50, 2)))
    theirs = cross_decomposition.CCA(3, scale=scaled, tol=1e-20, max_iter=5000).fit(X, y)
    names = [f"{side}_{part}_" for side in "xy" for part in ("weights", "loadings", "rotations")]
    agree(ours, theirs, " ".join(names) + " coef_ intercept_")
    scores = theirs.transform(X, y)
    close(ours.transform(X, y), scores)
    close(np.hstack(ours.inverse_transform(*scores)), np.hstack(theirs.inverse_transform(*scores)))
    close(ours.predict(X), theirs.predict(X))
    close(ours.score(X, y, X[:, 3]), theirs.score(X, y, X[:, 3]))


def test_canonical_correlations_in_any_units():
    X, y = CANCER[:, :10], CANCER[:, 20:]
    model = mv.CCA(10).fit(X * np.geomspace(1e-9, 1e6, 10), y)
    reference = pytest.importorskip("statsmodels.multivariate.cancorr").CanCorr(y, X)
    close(model.correlations_, reference.cancorr)


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("width", [50, 600])
def test_cca_of_wide_data_breaks_its_ties_as_scikit_learn(width, scaled, rng):
    X, y = rng.standard_normal((30, width)) * rng.uniform(1, 9, width), rng.standard_normal((30, 4))
    X[:, 3] = 2
    ours = mv.CCA(1, scale=scaled).fit(in_blocks(X), y)
    theirs = cross_decomposition.CCA(1, scale=scaled).fit(X, y)
    agree(ours, theirs, "x_weights_ y_weights_ x_loadings_ y_loadings_ x_rotations_ coef_")
    x_scores, y_scores = mv.CCA(3, scale=scaled).fit_transform(X, y)
    close(np.corrcoef(x_scores.T, y_scores.T)[:3, 3:], np.eye(3))
    close(mv.CCA(3, scale=scaled).fit_transform(X[::-1], y[::-1])[0][::-1], x_scores)


def test_cca_matches_targets_by_name():
    X, y = WINE[:, :7], pd.DataFrame(WINE[:, 7:], columns=list("abcdef"))
    model = mv.CCA().fit(X, y)
    close(model.transform(X, y[list("fedcba")]), model.transform(X, y))


def test_cca_of_one_stored_target(tmp_path):
    X, y = WINE[:, 1:], WINE[:, 0]
    zarr.create_array(tmp_path / "y", data=y, chunks=(33,))
    expected = cross_decomposition.CCA(1).fit(X, y).predict(X)
    close(mv.CCA(1).fit(X, tmp_path / "y").predict(X), expected)


def test_cca_refuses_bad_targets():
    X, y = WINE[:, :7], WINE[:, 7:].copy()
    with pytest.raises(ValueError, match="178 and 177 rows"):
        mv.CCA().fit(X, y[1:])
    y[100, 3] = np.nan
    with pytest.raises(ValueError, match=r"In y.*row 100, column 3"):
        mv.CCA().fit(in_blocks(X), y)
    complete = mv.CCA().fit(np.delete(X, 100, 0), np.delete(y, 100, 0))
    close(mv.CCA(nan_policy="omit").fit(X, y).coef_, complete.coef_)


@pytest.fixture
def mixture(rng):
    time = np.linspace(0, 90, 5000)
    sources = np.c_[np.sin(2 * time), np.sign(np.sin(3.1 * time)), rng.laplace(size=5000)]
    return sources, sources @ rng.standard_normal((3, 5)) + 50


@pytest.mark.parametrize("algorithm", ["parallel", "deflation"])
@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube", lambda x: (x**3, 3 * x**2)])
def test_ica_recovers_known_sources(mixture, algorithm, fun):
    sources, X = mixture
    model = mv.FastICA(algorithm=algorithm, fun=fun, random_state=0).fit(X.astype(np.float32))
    found = model.transform(X)
    assert found.shape == sources.shape
    assert np.abs(np.corrcoef(found.T, sources.T)[:3, 3:]).max(axis=0).min() > 0.99
    close(model.inverse_transform(found), X)


@pytest.mark.parametrize(
    "options",
    [
        {"fun_args": {"alpha": 1.5}},
        {"algorithm": "deflation", "fun": "exp"},
        {"whiten": "arbitrary-variance", "fun": "cube"},
    ],
)
def test_ica_follows_scikit_learn_from_the_same_seed(options):
    X = scale(CANCER) + 1
    ours = mv.FastICA(4, random_state=1, **options).fit(in_blocks(X))
    theirs = decomposition.FastICA(4, random_state=1, **options).fit(X)
    agree(ours, theirs, "components_ mixing_ whitening_ n_iter_")


def test_ica_of_white_data(mixture):
    white = hdmv.Whitening("pca").fit_transform(mixture[1])
    ours, theirs = (m.FastICA(whiten=False, random_state=0).fit(white) for m in (mv, decomposition))
    agree(ours, theirs, "components_ mixing_")


def test_ica_on_a_recording(real_data):
    X = real_data("ephys_locust")[:60_000].astype(float)
    ours, theirs = (m.FastICA(random_state=0).fit(X) for m in (mv, decomposition))
    agree(ours, theirs, "components_ mixing_")


@pytest.mark.parametrize(
    "metric",
    [
        "euclidean",
        hdmv.MinimalVarianceDistance(k=2, standardize=True),
        hdmv.SimplicialDistance(k=2),
    ],
    ids=["euclidean", "minimal-variance", "simplicial"],
)
def test_classical_scaling_equals_that_of_all_pairs(metric):
    X = WINE
    pairs = cdist(X, X) if metric == "euclidean" else metric.fit(X).pairwise(X, X)
    theirs = manifold.ClassicalMDS(3, metric="precomputed").fit((pairs + pairs.T) / 2)
    ours = mv.ClassicalMDS(3, metric=metric).fit(in_blocks(X))
    agree(ours, theirs, "embedding_ eigenvalues_")
    close(ours.transform(X), theirs.embedding_)


def test_scaling_of_wide_data_keeps_their_distances():
    X = with_spectrum(np.arange(1.0, 9), rows=20, columns=600)
    embedding = mv.ClassicalMDS(8, metric="mahalanobis").fit_transform(X)
    expected = hdmv.MahalanobisDistance(ddof=1).fit(X).pairwise(X, X)
    close(cdist(embedding, embedding), expected)


def test_a_large_embedding_stays_lazy():
    X = correlated(20_000, 3)
    model = mv.ClassicalMDS(memory="500kB")
    close(model.fit_transform(in_blocks(X)).compute(), mv.ClassicalMDS().fit(X).embedding_)
    with pytest.raises(AttributeError, match="transform"):
        _ = model.embedding_


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        (mv.PCA(14), "between 0 and"),
        (mv.PCA(1.5), "n_components"),
        (mv.PCA(0.9, route="matrix-free"), "whole number"),
        (mv.FactorAnalysis(noise_variance_init=[1, 2]), "13 positive"),
        (mv.FastICA(2, w_init=np.eye(3)), "w_init"),
        (mv.ClassicalMDS(metric="precomputed"), "all pairs"),
        (mv.ClassicalMDS(metric=hdmv.SimplicialDistance(delta=1)), "quadratic"),
        (mv.CCA(14), "at most 13"),
    ],
)
def test_refusals(tool, cause):
    with pytest.raises(ValueError, match=cause):
        tool.fit(WINE, WINE)
