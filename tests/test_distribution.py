import pickle

import dask.array as da
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from hdmv import DistanceDistribution

pytestmark = pytest.mark.filterwarnings("error")
TAILS = np.array([0.5, 0.3, 1e-2, 1e-8, 1e-30, 1e-100])


@pytest.mark.parametrize("freedom", [1, 2, 2.5, 7, 300, 5000, 200_000])
@pytest.mark.parametrize("weight", [1e-30, 3.0])
def test_equal_weights_give_chi_square(freedom, weight):
    law, peer = DistanceDistribution([weight], [freedom]), stats.chi2(freedom, scale=weight)
    x = np.concatenate([peer.ppf(TAILS), peer.isf(TAILS)])
    for name in ("pdf", "cdf", "sf"):
        assert_allclose(getattr(law, name)(x), getattr(peer, name)(x), rtol=1e-8)
    assert_allclose(np.concatenate([law.ppf(TAILS), law.isf(TAILS)]), x, rtol=1e-8)
    assert_allclose(law.stats("mvsk"), peer.stats("mvsk"))
    assert_allclose(
        [law.moment(3), law.std(), law.median(), *law.interval(0.9), law.efficiency()],
        [peer.moment(3), peer.std(), peer.median(), *peer.interval(0.9), 1],
    )


def partial_fractions(weights, x):
    """The exact upper tail when each distinct weight has two degrees of freedom."""
    weights = [mpmath.mpf(w) for w in weights]
    return sum(
        mpmath.exp(-x / (2 * w)) * mpmath.fprod(w / (w - v) for v in weights if v != w)
        for w in weights
    )


@pytest.mark.parametrize(
    "weights",
    [[1, 1e-12], [1, 1 - 1e-9], np.geomspace(1, 1e-12, 25), [1, *np.linspace(1e-3, 2e-3, 40)]],
)
def test_both_tails_match_the_exact_sum(weights):
    law = DistanceDistribution(np.repeat(weights, 2))
    with mpmath.workdps(250):
        upper = [float(partial_fractions(weights, x)) for x in law.isf(TAILS)]
        lower = [float(1 - partial_fractions(weights, x)) for x in law.ppf(TAILS)]
    assert_allclose([upper, lower], [TAILS, TAILS], rtol=1e-8)


@pytest.mark.parametrize("largest", [0.05, 1])
def test_one_weight_above_thousands_matches_a_convolution(largest):
    law = DistanceDistribution([1, 1e-3], [largest, 3000])
    bulk = stats.chi2(3000, scale=1e-3)
    for x in (3.6, 4, 10, 40, 400):
        tail, _ = integrate.quad(
            lambda y, x=x: bulk.pdf(y) * special.chdtrc(largest, max(x - y, 0)), 2.3, 3.7, epsabs=0
        )
        assert law.sf(x) == pytest.approx(tail, rel=1e-6, abs=0)


def test_thousands_of_distinct_weights_match_imhof(rng):
    weights = rng.pareto(2, 3000)
    law = DistanceDistribution(weights)

    def imhof(u, x):
        angle = np.arctan(weights * u).sum() / 2 - x * u / 2
        return np.sin(angle) / u * np.exp(-np.log1p((weights * u) ** 2).sum() / 4)

    for tail in (0.9, 1e-2, 1e-8):
        area, _ = integrate.quad(imhof, 0, 0.5, (law.isf(tail),), epsabs=1e-13, epsrel=1e-13)
        assert 0.5 + area / np.pi == pytest.approx(tail, rel=1e-4, abs=0)


def test_logarithms_go_past_the_smallest_float():
    law, x = DistanceDistribution([1, 1]), np.array([1e4, 1e12, 1e100, 1e305])
    assert_allclose(law.logsf(x), -x / 2)
    assert_allclose(law.logcdf(1 / x), np.log(-np.expm1(-0.5 / x)))


@pytest.mark.parametrize("size", [1, 5, 200])
def test_many_points_at_once_equal_one_at_a_time(rng, size):
    law = DistanceDistribution(rng.lognormal(0, 3, size))
    x = np.sort(law.mean() * rng.lognormal(0, 2, 20_000))
    for function in (law.logsf, law.logcdf, law.logpdf):
        assert_allclose(function(x)[::1000], function(x[::1000]), rtol=1e-9, atol=1e-9)
    assert_allclose(law.sf(np.full(100, x[9000])), law.sf(x[9000]))


def test_edges_and_shapes_follow_scipy():
    x = np.array([[-1, 0], [np.inf, np.nan]])
    q = [-0.1, 0, 1, 1.1, np.nan]
    for freedom in (1, 2, 3):
        law, peer = DistanceDistribution(np.ones(freedom)), stats.chi2(freedom)
        assert_array_equal([law.cdf(x), law.sf(x)], [peer.cdf(x), peer.sf(x)])
        assert_allclose(law.pdf(x[0]), peer.pdf(x[0]))
        assert_array_equal([law.ppf(q), law.isf(q)], [peer.ppf(q), peer.isf(q)])
    assert isinstance(law.sf(1), float)
    assert law.sf([]).shape == (0,)


def test_lazy_input_and_pickling():
    law, x = pickle.loads(pickle.dumps(DistanceDistribution([3, 1, 0]))), np.arange(30.0)
    lazy = law.sf(da.from_array(x, chunks=7))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), law.sf(x))


def test_draws_follow_the_law():
    law = DistanceDistribution([5, 1, 0.1], [1, 2.5, 30])
    assert stats.kstest(law.rvs(20_000, random_state=0), law.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    "arguments", [([],), ([0],), ([1, -1],), ([np.nan],), ([[1]],), ([1], [1, 2]), ([1], [-1])]
)
def test_bad_weights_are_refused(arguments):
    with pytest.raises(ValueError, match=r"weights|multiplicities"):
        DistanceDistribution(*arguments)
