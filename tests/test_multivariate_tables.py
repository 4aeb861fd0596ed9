"""Correspondence analysis and the Gaussian copula against their definitions."""

import numpy as np
import pytest
from helpers import in_blocks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import datasets

from hdmv.multivariate import CorrespondenceAnalysis, GaussianCopula

# Greenacre's staff groups by smoking category.
SMOKERS = np.array([[4, 2, 3, 2], [4, 3, 7, 4], [25, 10, 12, 4], [18, 24, 33, 13], [10, 6, 7, 2]])


def check_against_the_svd(model, given, table):
    shares, count = table / table.sum(), model.n_components
    rows, columns = shares.sum(axis=1), shares.sum(axis=0)
    expected = np.outer(rows, columns)
    left, values, right = np.linalg.svd((shares - expected) / expected**0.5, full_matrices=False)
    scale = values[:count] * np.sign(np.sum(right[:count] * model.components_, axis=1))
    assert_allclose(model.eigenvalues_, values[:count] ** 2, rtol=1e-6)
    assert_allclose(model.total_inertia_, np.sum(values**2), rtol=1e-6)
    assert_allclose(
        model.transform(given), left[:, :count] * scale / rows[:, None] ** 0.5, atol=1e-6
    )
    coordinates = right[:count].T * scale / columns[:, None] ** 0.5
    assert_allclose(model.column_coordinates_, coordinates, atol=1e-6)


def test_published_inertias():
    model = CorrespondenceAnalysis(3).fit(SMOKERS)
    assert_allclose(model.eigenvalues_, [0.074759, 0.010017, 0.000414], atol=5e-7)
    assert_allclose(model.total_inertia_ * 193, stats.chi2_contingency(SMOKERS).statistic)
    assert_allclose(model.percentage_of_variance_.sum(), 100)


@pytest.mark.parametrize("wrap", [np.asarray, in_blocks, sparse.csr_array, sparse.coo_matrix])
@pytest.mark.parametrize("memory", [None, "300kB"], ids=["direct", "iterative"])
def test_correspondence_analysis(wrap, memory):
    table = datasets.load_digits().data[:200]
    table = table[:, table.any(axis=0)]
    model = CorrespondenceAnalysis(3, memory=memory).fit(wrap(table))
    check_against_the_svd(model, wrap(table), table)


def test_word_counts(real_data):
    table = real_data("basehock_bow")[::5].astype(np.int64)
    table = table[:, table.any(axis=0)]
    given = sparse.csr_array(table)
    check_against_the_svd(CorrespondenceAnalysis(4).fit(given), given, table)


def test_empty_rows_and_columns_and_spare_axes():
    padded = np.pad(SMOKERS, 1)
    model, plain = CorrespondenceAnalysis(7).fit(padded), CorrespondenceAnalysis(3).fit(SMOKERS)
    expected = np.pad(plain.transform(SMOKERS), ((1, 1), (0, 4)))
    assert_allclose(model.transform(padded), expected, atol=1e-9)


def test_narrow_counts_do_not_overflow():
    table = (SMOKERS * 7).astype(np.uint8)
    for given in (table, sparse.csr_array(table)):
        check_against_the_svd(CorrespondenceAnalysis().fit(given), given, SMOKERS)


@pytest.mark.parametrize("wrap", [in_blocks, sparse.csr_array])
def test_negative_counts_are_named(wrap):
    table = SMOKERS.copy()
    table[3, 1] = -2
    for method in (CorrespondenceAnalysis().fit, CorrespondenceAnalysis().fit(SMOKERS).transform):
        with pytest.raises(ValueError, match="row 3, column 1 is -2"):
            np.asarray(method(wrap(table)))
    with pytest.raises(ValueError, match="no counts"):
        CorrespondenceAnalysis().fit(wrap(0 * table))


def levels(X):
    return stats.rankdata(X, axis=0) / (len(X) + 1)


def test_copula_of_few_rows_is_exact():
    X = datasets.load_breast_cancer().data
    model, scores = GaussianCopula().fit(in_blocks(X)), stats.norm.ppf(levels(X))
    assert not model.marginal_error_.any()
    assert_allclose(model.transform(X), scores, atol=1e-9)
    assert_allclose(model.correlation_, np.corrcoef(scores.T), atol=1e-9)
    assert_allclose(model.inverse_transform(scores), X, atol=1e-7)
    joint = stats.multivariate_normal(cov=model.correlation_).logpdf(scores)
    assert_allclose(model.score_samples(X), joint - stats.norm.logpdf(scores).sum(axis=1))


CORRELATION = 0.6 ** np.abs(np.subtract.outer(range(4), range(4)))


@pytest.fixture
def skewed(rng):
    """Heavy tails, a long tail, a spike at 0 and counts, sorted by the first column."""
    u = stats.norm.cdf(rng.multivariate_normal(np.zeros(4), CORRELATION, 60_000)).T
    spiked, counts = np.maximum(u[2] - 0.4, 0), np.floor(-3 * np.log(1 - u[3]))
    return np.c_[stats.cauchy.ppf(u[0]), stats.lognorm.ppf(u[1], 2), spiked, counts][u[0].argsort()]


def check_stated_error(X):
    model = GaussianCopula().fit(in_blocks(X))
    errors = np.abs(stats.norm.cdf(model.transform(X)) - levels(X)).max(axis=0)
    assert (errors <= model.marginal_error_ + 1e-12).all()
    assert model.marginal_error_.max() < 0.004
    assert_allclose(model.correlation_, np.corrcoef(stats.norm.ppf(levels(X)).T), atol=1e-3)


def test_the_stated_error_holds(skewed):
    check_stated_error(skewed)


def test_the_stated_error_holds_on_real_data(real_data):
    check_stated_error(real_data("odds_forestcover")[:80_000].astype(float))


def test_samples_have_the_marginals_and_the_dependence(skewed):
    model = GaussianCopula().fit(skewed)
    drawn = model.sample(20_000, random_state=1)
    assert_array_equal(drawn[:5], model.sample(5, random_state=1))
    assert_array_equal(drawn[:5], model.set_params(random_state=1).sample(5))
    assert stats.ks_2samp(drawn, skewed, method="asymp").statistic.max() < 0.015
    assert abs(np.corrcoef(stats.norm.ppf(levels(drawn)).T)[0, 1] - 0.6) < 0.02
    assert abs(np.mean(drawn[:, 2] == 0) - 0.4) < 0.015
    assert_array_equal(drawn[:, 3], drawn[:, 3].round())


def test_constant_and_duplicate_columns(rng):
    column = rng.standard_normal(200)
    model = GaussianCopula().fit(np.c_[column, np.full(200, 14.62), np.exp(column)])
    assert_allclose(model.correlation_, [[1, 0, 1], [0, 1, 0], [1, 0, 1]], atol=1e-12)
    assert_array_equal(model.sample(9)[:, 1], 14.62)
    assert np.isfinite(model.transform([[-1e300, 0, 1e300]])).all()
