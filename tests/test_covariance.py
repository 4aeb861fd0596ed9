import dask.array as da
import numpy as np
import pytest
from helpers import correlated, random_split
from scipy.spatial.distance import cdist
from sklearn import covariance as peer
from sklearn.utils.estimator_checks import check_estimator

import hdmv
from hdmv import covariance as ours

ESTIMATORS = [getattr(ours, name)() for name in ours.__all__]


@pytest.mark.parametrize("name", ["LedoitWolf", "OAS", "ShrunkCovariance", "EmpiricalCovariance"])
@pytest.mark.parametrize("shape", [(300, 7), (25, 60), (50, 1)])
def test_equals_scikit_learn_under_any_chunking(name, shape, rng):
    X = rng.standard_t(5, shape) * rng.uniform(0.5, 3, shape[1]) + 1000
    X[: len(X) // 2] += 2
    expected = getattr(peer, name)().fit(X)
    chunks = random_split(rng, shape[0], 9), random_split(rng, shape[1], 2)
    # A small budget keeps the engine from joining the chunks.
    for data, memory in (X, None), (da.from_array(X, chunks=chunks), 96 * shape[1] ** 2 + 300):
        found = getattr(ours, name)(memory=memory).fit(data)
        np.testing.assert_allclose(found.covariance_, expected.covariance_, rtol=1e-8, atol=1e-11)
        np.testing.assert_allclose(found.precision_, expected.precision_, rtol=1e-6, atol=1e-8)
        assert getattr(found, "shrinkage_", 0) == pytest.approx(getattr(expected, "shrinkage_", 0))


def test_banding_tapering_and_thresholding_follow_their_definitions():
    X = correlated(200, 9)
    S, gap = np.cov(X.T, ddof=0), np.abs(np.subtract.outer(range(9), range(9)))
    taper = np.select([gap <= 2, gap < 4], [1, 2 - gap / 2], 0)
    cases = [
        (ours.BandedCovariance(2), S * (gap <= 2)),
        (ours.TaperedCovariance(4), S * taper),
        (ours.ThresholdedCovariance(0.05), S * ((np.abs(S) >= 0.05) | (gap == 0))),
        (ours.ThresholdedCovariance(0.05, soft=True), S - S.clip(-0.05, 0.05) * (gap > 0)),
    ]
    for estimator, expected in cases:
        found = estimator.set_params(repair="none").fit(X).covariance_
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_default_threshold_keeps_the_one_true_correlation_in_any_units(rng):
    X = rng.standard_normal((2000, 30))
    X[:, 1] += X[:, 0]
    found = ours.ThresholdedCovariance().fit(X * np.geomspace(1e-6, 1e6, 30)).covariance_
    assert np.argwhere(np.triu(found, 1)).tolist() == [[0, 1]]


def test_an_indefinite_estimate_is_repaired_or_refused(rng):
    X = rng.standard_normal((300, 1)) + 0.1 * rng.standard_normal((300, 6))
    raw, shrunk, clipped = (
        ours.BandedCovariance(1, repair=repair).fit(X) for repair in ("none", "shrink", "clip")
    )
    assert raw.indefinite_ and np.linalg.eigvalsh(raw.covariance_)[0] < -0.1
    assert np.linalg.eigvalsh(shrunk.covariance_)[0] > 0.1
    assert np.array_equal(shrunk.covariance_ == 0, raw.covariance_ == 0)
    np.testing.assert_allclose(shrunk.covariance_.diagonal(), X.var(axis=0))
    assert np.linalg.eigvalsh(clipped.covariance_)[0] == pytest.approx(0, abs=1e-12)
    with pytest.raises(ValueError, match="not positive semi-definite"):
        hdmv.Whitening(covariance=raw).fit(X)


def test_banded_precision_is_banded_and_matches_the_sample_inside_the_band():
    X = correlated(200, 8)
    found, band = ours.BandedPrecision(2).fit(X), np.abs(np.subtract.outer(range(8), range(8))) <= 2
    assert not found.precision_[~band].any()
    np.testing.assert_allclose(found.covariance_[band], np.cov(X.T, ddof=0)[band])


def test_graphical_lasso_equals_scikit_learn_in_standard_units():
    X = correlated(200, 6, condition=10)
    expected = peer.GraphicalLasso(0.1).fit(X / X.std(axis=0)).precision_
    found = ours.SparsePrecision(0.1).fit(X).precision_ * np.outer(X.std(axis=0), X.std(axis=0))
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_distance_uses_the_estimate(standardize, rng):
    X = rng.standard_normal((20, 3)) @ rng.standard_normal((3, 30)) + rng.random((20, 30))
    Z = X / X.std(axis=0) if standardize else X
    expected = cdist(Z, [Z.mean(axis=0)], "mahalanobis", VI=peer.LedoitWolf().fit(Z).precision_)
    model = hdmv.MahalanobisDistance(covariance=ours.LedoitWolf(), standardize=standardize)
    np.testing.assert_allclose(model.fit(X).distance(X), expected[:, 0], rtol=1e-8)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_a_whitening_whitens_the_estimate_by_batches_and_after_loading(estimator, tmp_path):
    X = correlated(60, 5, mean=3, condition=10)
    model = hdmv.Whitening(ddof=0, covariance=estimator)
    for batch in np.array_split(X, 4):
        model.partial_fit(batch)
    model.save(tmp_path / "model")
    matrix = hdmv.load(tmp_path / "model").transform(X.mean(axis=0) + np.eye(5))
    estimate = type(estimator)().fit(X).covariance_
    np.testing.assert_allclose(matrix.T @ estimate @ matrix, np.eye(5), atol=1e-8)


def test_report_and_refit_go_back_to_the_sample_covariance():
    X = correlated(30, 5)
    model = hdmv.Whitening(covariance=ours.OAS()).fit(X)
    assert not model.report()["white"]
    condition = np.linalg.cond(np.cov(model.transform(X).T))
    assert model.report()["condition_after"] == pytest.approx(condition)
    np.testing.assert_allclose(model.refit(covariance=None).transform(X), hdmv.whiten(X))


def test_misuse_names_its_cause():
    X = correlated()
    with pytest.raises(ValueError, match=r"from hdmv\.covariance"):
        hdmv.Whitening(covariance=peer.OAS()).fit(X)
    with pytest.raises(ValueError, match="fourth moments"):
        ours.LedoitWolf().fit(hdmv.moments(X))
    with pytest.raises(ValueError, match="route"):
        hdmv.Whitening(covariance=ours.OAS(), route="gram").fit(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [ours.LedoitWolf(), ours.BandedCovariance()], ids=repr)
def test_scikit_learn_checks(estimator):
    check_estimator(estimator)
