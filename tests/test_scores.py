"""The thesis's scores, the fuzzy rank, the scaler and simplicial whitening."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_digits, load_iris
from sklearn.preprocessing import scale

import hdmv
from hdmv import scores
from tests.helpers import assert_white, correlated, covariance, in_blocks, with_spectrum


@pytest.mark.parametrize("wrap", [np.asarray, in_blocks, hdmv.moments])
@pytest.mark.parametrize("shape", [(300, 7), (9, 80)])
def test_scores_match_their_definitions(wrap, shape, rng):
    Z = rng.standard_normal(shape) * rng.uniform(0.5, 2, shape[1]) + 1000
    S, width = covariance(Z), shape[1]
    roots = np.sqrt(np.linalg.eigvalsh(S).clip(0))
    assert scores.wasserstein(wrap(Z)) == pytest.approx(1 + (S.trace() - 2 * roots.sum()) / width)
    assert scores.off_diagonal_squares(wrap(Z)) == pytest.approx((S**2).sum() - (S**2).trace())
    expected = S.trace() * (S @ S @ S).trace() / (S @ S).trace() ** 2 - 1
    assert scores.moment_condition(wrap(Z)) == pytest.approx(expected)


def test_standardised_digits():
    X = scale(load_digits().data)
    assert np.sqrt(scores.off_diagonal_squares(X)) == pytest.approx(11.09, abs=0.01)
    whitened = hdmv.MinimalVarianceWhitening(k=4).fit_transform(X)
    assert scores.wasserstein(whitened) == pytest.approx(0.089, abs=5e-4)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (hdmv.MinimalVarianceWhitening(k=4), [2.9829, 3.0742]),
        (hdmv.Whitening("zca-cor"), [2.8495, 3.1914]),
        (hdmv.Whitening("cholesky"), [1.9369, 2.5331]),
    ],
    ids=repr,
)
def test_traces_of_table_5_6(model, expected):
    X = load_iris().data
    Z = model.fit_transform(in_blocks(X))
    found = scores.cross_covariance_trace(X, Z), scores.cross_correlation_trace(in_blocks(X), Z)
    assert_allclose(found, expected, atol=1e-4)


def test_traces_with_constant_columns_and_missing_values():
    X = np.column_stack([correlated(mean=1e6), np.full(500, 14.62)])
    Z = scale(X - X[0]) * np.sqrt(499 / 500)
    assert scores.cross_correlation_trace(X, Z) == pytest.approx(6)
    expected = scores.cross_covariance_trace(X[:-2], Z[:-2])
    Z[498, 1] = np.nan
    with pytest.raises(ValueError, match="row 498, column 1"):
        scores.cross_covariance_trace(in_blocks(X), Z)
    X[499, 0] = np.nan
    assert scores.cross_covariance_trace(X, Z, nan_policy="omit") == pytest.approx(expected)
    with pytest.raises(ValueError, match="same shape"):
        scores.cross_covariance_trace(X, Z[:, :3])


def test_relative_contrast():
    distances = pdist(correlated(40))
    expected = np.ptp(distances) / distances.min()
    for given in (distances, squareform(distances), in_blocks(squareform(distances))):
        assert scores.relative_contrast(given) == pytest.approx(expected)
    assert scores.relative_contrast([2, np.nan, 3], nan_policy="omit") == 0.5
    for bad in ([2, np.nan], [0, 0], [-1, 2], []):
        with pytest.raises(ValueError, match=r"[Dd]istances"):
            scores.relative_contrast(bad)


def test_fuzzy_rank_rises_to_the_rank():
    X = with_spectrum([5, 4, 3, 2, 1, 1e-2, 1e-4, 1e-6, 1e-8], columns=12)
    moments = hdmv.moments(X)
    plain = [hdmv.estimate_rank(moments, k) for k in range(2, 7)]
    assert_allclose(plain, [5.168, 5.288, 5.423, 5.807, 6.227], atol=1e-3)
    iterated = [hdmv.estimate_rank(in_blocks(X), 3, count) for count in (1, 2, 4, 30)]
    assert iterated == sorted(iterated)
    assert iterated[-1] == pytest.approx(9)
    once = hdmv.MinimalVarianceWhitening(3).fit_transform(X)
    assert iterated[1] == pytest.approx(hdmv.estimate_rank(once, 3))
    with pytest.raises(ValueError, match="iterations"):
        hdmv.estimate_rank(X, iterations=0)


@pytest.mark.parametrize("route", ["covariance", "gram"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("width", [5, 40])
def test_the_scaler_divides_by_the_whitening_diagonal(route, standardize, width):
    X = with_spectrum([9, 5, 3, 2, 1], 30, columns=width, mean=4)
    whitening = hdmv.MinimalVarianceWhitening(3, standardize=standardize, route="covariance").fit(X)
    diagonal = whitening.transform(np.eye(width) + X.mean(axis=0)).diagonal()
    spreads = X.std(axis=0, ddof=1) if standardize else 1
    scaler = hdmv.MinimalVarianceScaler(3, standardize=standardize, route=route).fit(X)
    scaled = scaler.transform(in_blocks(X))
    assert_allclose(scaled, (X - X.mean(axis=0)) / spreads / (diagonal * spreads))
    assert_allclose(scaler.inverse_transform(scaled), X)


def test_simplicial_whitening():
    X = correlated(columns=5)
    S = covariance(X)
    matrix = (S.trace() * np.eye(5) - S) / ((S.trace() ** 2 - (S @ S).trace()) / 2)
    assert_allclose(hdmv.SimplicialWhitening(k=2).fit_transform(X), X @ sqrtm(matrix), atol=1e-9)
    singular = with_spectrum([5, 3, 1], columns=6)
    assert_white(hdmv.SimplicialWhitening(k=3).fit_transform(singular), rank=3)
    with pytest.raises(ValueError, match="rank of the data, 3"):
        hdmv.SimplicialWhitening(k=4).fit(singular)
