"""The distance rules, against the thesis's values and exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hdmv import DistanceDistribution
from hdmv.spectral.distances import minimal_variance_gains, simplicial_gains, squared_gains
from hdmv.spectral.scores import fuzzy_rank
from hdmv.spectral.whitening import check_converges, minimal_variance_whitening

pytestmark = pytest.mark.filterwarnings("error")
SIX, TEN = np.arange(6.0, 0, -1), np.arange(10.0, 0, -1)
TABLE_4_9 = np.array([10.0, 7, 6, 5, 4, 3, 2, 1, 1, 1])


def variance(gains, eigenvalues):
    return 2 * np.sum((gains.values * eigenvalues) ** 2)


def random_spectra(count):
    """Spread, clustered and tied eigenvalues, in any unit, with condition up to 1e12."""
    rng = np.random.default_rng(1)
    for _ in range(count):
        size, digits = rng.integers(2, 60), rng.uniform(0, 12)
        exponents = digits * rng.random(size) ** rng.choice([0.2, 1, 5])
        repeats = rng.choice([1, 1, 1, 30], size)
        jitter = 1 + rng.choice([0, 1e-15, 1e-3]) * rng.random(repeats.sum())
        values = np.repeat(10 ** (exponents + rng.uniform(-12, 6)), repeats) * jitter
        yield np.sort(values)[::-1]


def exact_symmetric(values, order):
    sums = [Fraction(1)] + [Fraction(0)] * order
    for value in map(Fraction, values):
        for j in range(order, 0, -1):
            sums[j] += value * sums[j - 1]
    return sums


def exact_minimal_variance(eigenvalues, k):
    """Solve the thesis's Hankel system (alpha = 1) in rationals. The last value is at 0."""
    nodes = [Fraction(value) for value in eigenvalues]
    traces = [sum(node**power for node in nodes) for power in range(2 * k + 1)]
    rows = [[*traces[i + 2 : i + 2 + k], traces[i + 1]] for i in range(k)]
    for i in range(k):
        rows[i] = [entry / rows[i][i] for entry in rows[i]]
        for j in set(range(k)) - {i}:
            rows[j] = [a - rows[j][i] * b for a, b in zip(rows[j], rows[i], strict=True)]
    scale = len(nodes) / sum(row[-1] * traces[i + 1] for i, row in enumerate(rows))
    values = [scale * sum(row[-1] * x**i for i, row in enumerate(rows)) for x in [*nodes, 0]]
    return np.array(values, dtype=float)


@pytest.mark.parametrize(
    ("alpha", "expected"),
    [(1, [12.659, 12.156, 12.026, 12.002, 12]), (1.05, [12.535, 12.115, 12.010, 11.991, 11.989])],
)
def test_variances_of_table_4_1(alpha, expected):
    found = [variance(minimal_variance_gains(SIX, k, alpha), SIX) for k in range(2, 7)]
    assert_allclose(found, expected, atol=5e-4)


def test_scales_of_table_4_1():
    for k, expected in zip(range(2, 7), [1.055, 1.013, 1.002, 1, 1], strict=True):
        plain = np.polynomial.Polynomial.fit(SIX, 1 / SIX, k - 1, w=SIX)(SIX)
        assert_allclose(minimal_variance_gains(SIX, k).values / plain, expected, atol=5e-4)


def test_gain_outside_the_span():
    gains = minimal_variance_gains(SIX[1:], 5)
    assert_allclose(gains.values, 1 / SIX[1:])
    assert gains.outside == pytest.approx(2.2833, abs=5e-5)
    assert minimal_variance_gains(SIX[1:], 5, 1.05).outside == pytest.approx(2.116, abs=5e-4)


def test_bias_correction_of_tables_4_3_and_4_4():
    gains = minimal_variance_gains(SIX, 6, 1.05, correct_bias=True)
    assert_allclose(gains.values * SIX, 0.943, atol=5e-4)
    assert variance(gains, SIX) == pytest.approx(10.661, abs=5e-4)
    assert gains.recurrence is None


@pytest.mark.parametrize(
    ("constraint", "gamma", "expected"),
    [(1, 50, 19.2214), (2, 50, 19.7714), (1, 1000, 19.9580), (2, 1000, 19.8734)],
)
def test_other_constraints_of_table_4_17(constraint, gamma, expected):
    gains = minimal_variance_gains(TEN, 7, constraint=constraint, gamma=gamma)
    assert variance(gains, TEN) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (minimal_variance_gains, [1.512, 1.176, 1.049, 1.010, 1.002]),
        (simplicial_gains, [1.512, 1.404, 1.316, 1.240, 1.173]),
    ],
)
def test_efficiencies_of_table_4_9(rule, expected):
    laws = [DistanceDistribution(rule(TABLE_4_9, k).values * TABLE_4_9) for k in range(1, 6)]
    assert_allclose([law.efficiency() for law in laws], expected, atol=5.1e-4)


def test_fuzzy_rank():
    eigenvalues = np.concatenate([SIX[1:], 0.01 ** np.arange(1, 26)])
    whitenings = [minimal_variance_whitening(eigenvalues, k) for k in range(2, 7)]
    found = [fuzzy_rank(eigenvalues, gains.values) for gains in whitenings]
    assert_allclose(found, [5.168, 5.288, 5.423, 5.807, 6.227], atol=5e-4)


@pytest.mark.parametrize("k", [1, 2, 5, 12, 20, 30])
def test_minimal_variance_gains_match_exact_arithmetic(k):
    eigenvalues = np.unique(np.geomspace(1, 4000, 45).round())[::-1]
    gains, exact = minimal_variance_gains(eigenvalues, k), exact_minimal_variance(eigenvalues, k)
    assert_allclose(np.append(gains.values, gains.outside), exact, rtol=1e-9)


@pytest.mark.parametrize("k", [1, 2, 7, 30, 32])
@pytest.mark.parametrize("condition", [10, 1e12])
def test_simplicial_gains_match_exact_arithmetic(k, condition):
    eigenvalues = np.geomspace(condition, 1, 32) / 1000
    sums = exact_symmetric(eigenvalues, k)
    others = [exact_symmetric(np.delete(eigenvalues, j), k - 1)[-1] for j in range(32)]
    expected = [float(each / (k * sums[k])) for each in [*others, sums[k - 1]]]
    gains = simplicial_gains(eigenvalues, k)
    assert_allclose(np.append(gains.values, gains.outside), expected, rtol=1e-12)


def test_simplicial_gains_at_k_in_the_hundreds():
    spread = np.geomspace(1e20, 1e8, 700)
    assert_allclose(simplicial_gains(spread, 700).values, 1 / (700 * spread), rtol=1e-9)
    flat = simplicial_gains(np.full(3000, 1e-9), 900)
    assert_allclose(flat.values, 1e9 / 3000, rtol=1e-9)
    assert flat.outside == pytest.approx(1e9 / (3000 - 899))
    gains = simplicial_gains(spread, 400)
    assert (np.diff([0, *gains.values, gains.outside]) > 0).all()
    assert gains.values @ spread == pytest.approx(1)


def test_simplicial_k_above_the_rank_names_it():
    with pytest.raises(ValueError, match="rank of the data, 6"):
        simplicial_gains(SIX, 7)


@pytest.mark.parametrize("rule", [minimal_variance_gains, simplicial_gains])
def test_whole_multiplicities_are_repeats(rule):
    counts = np.array([1, 1, 2, 7, 30, 4])
    gains, repeated = rule(SIX, 4, multiplicities=counts * 1.0), rule(np.repeat(SIX, counts), 4)
    assert_allclose(np.repeat(gains.values, counts), repeated.values)
    assert_allclose(gains.recurrence.evaluate([*SIX, 0]), [*gains.values, repeated.outside])


@pytest.mark.parametrize("k", [2, 5, 10])
def test_simplicial_gains_from_a_quadrature(k):
    # Gauss-Legendre nodes stand for 2000 evenly spaced eigenvalues, below two exact ones.
    nodes, weights = np.polynomial.legendre.leggauss(9)
    nodes, weights = np.append([900, 200], 1 - nodes), np.append([1, 1], 1000 * weights)
    eigenvalues = np.append([900, 200], np.arange(1999.5, 0, -1) / 1000)
    gains, exact = simplicial_gains(nodes, k, weights), simplicial_gains(eigenvalues, k)
    assert_allclose(gains.values[:2], exact.values[:2], rtol=1e-4)
    assert_allclose(gains.recurrence.evaluate(eigenvalues[2:]), exact.values[2:], rtol=1e-4)
    assert_allclose(gains.recurrence.evaluate(nodes[2:]), gains.values[2:], rtol=1e-4)


@pytest.mark.parametrize("form", "AC")
def test_a_squared_whitening_keeps_a_recurrence(form):
    whitening, points = minimal_variance_whitening(TEN, 4, form=form), np.linspace(0, 10, 23)
    squared = squared_gains(whitening, TEN).recurrence.evaluate(points)
    assert_allclose(squared, whitening.recurrence.evaluate(points) ** 2, atol=1e-10)


def test_a_negative_polynomial_is_repaired():
    eigenvalues = np.repeat([8.0, 4, 1], [1, 100, 100])
    gains = minimal_variance_gains(eigenvalues, 2)
    polynomial = gains.recurrence.evaluate(eigenvalues)
    assert polynomial[0] < 0
    assert gains.values[0] == pytest.approx(0.1 / 8)
    assert_allclose(gains.values[1:], polynomial[1:])


@pytest.mark.parametrize("k", [1, 2, 3, 8, 25, 100])
def test_no_direction_is_overlooked(k):
    for eigenvalues in random_spectra(25):
        simplicial = simplicial_gains(eigenvalues, min(k, len(eigenvalues)))
        for gains in (minimal_variance_gains(eigenvalues, k), simplicial):
            # A step of one deviation counts a tenth as much, at least, as along any weaker axis.
            weights = (gains.values * eigenvalues)[::-1]
            assert (weights >= 0.0999 * np.minimum(np.maximum.accumulate(weights), 1)).all()
            assert weights.min() > 0
            # The pseudoinverse's limit bounds the gain outside the span.
            assert 0.999 * gains.values[-1] <= gains.outside <= 1.001 * np.sum(1 / eigenvalues) * k


@pytest.mark.parametrize(
    "options",
    [{"alpha": 0.2}, {"alpha": 1.6, "correct_bias": True}, {"constraint": 1}, {"constraint": 2}],
    ids=str,
)
def test_every_variant_is_positive_and_finite(options):
    for k, eigenvalues in enumerate(random_spectra(30), start=1):
        gains = minimal_variance_gains(eigenvalues, k % 12 + 1, **options)
        everywhere = np.append(gains.values, gains.outside)
        assert np.isfinite(everywhere).all()
        assert everywhere.min() > 0


@pytest.mark.parametrize("step", [(1, 0.5, "A"), (2, 0.5, "C"), (2, 0.5, "D"), (4, 1, "B")])
def test_hopeless_steps_are_known_without_data(step):
    with pytest.raises(ValueError, match="does not converge"):
        check_converges(*step)
