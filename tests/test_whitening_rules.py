"""The rules from eigenvalues to gains, against the thesis's own systems in high precision."""

from functools import cache, partial

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_iris

from hdmv.spectral.gains import Gains
from hdmv.spectral.polynomial import fit_polynomial
from hdmv.spectral.scores import condition_number, moment_condition, wasserstein
from hdmv.spectral.whitening import full_whitening, iterate_whitening, minimal_variance_whitening

SPECTRA = {
    "linear": np.arange(14.0, 0, -1),
    "power law": np.arange(1.0, 41) ** -2,
    "isolated": np.r_[1e7, np.linspace(3, 0.01, 30)],
    "ties": np.repeat(np.arange(14.0, 0, -1), 3),
    "condition 1e12": np.geomspace(1e6, 1e-6, 25),
    "condition 1e60": np.geomspace(1e30, 1e-30, 14),
    "two groups": np.r_[3.0, 2.0, 1.0, np.linspace(9e-50, 1e-50, 12)],
}
two_terms = partial(minimal_variance_whitening, k=2)


def falling(values):
    return np.sort(values)[::-1]


def solve_thesis(eigenvalues, k, alpha=0.5, form="A", adjust=True, weight_power=1, dimension=None):
    """Theorem 4, Table 5.17 and (5.8): the signed polynomial at the eigenvalues and at 0."""
    with mp.workdps(1500):
        nodes = [mp.mpf(value) for value in eigenvalues]
        half, alpha = mp.mpf(0.5), mp.mpf(alpha)
        powers = [i * (half if form in "BD" else 1) for i in range(form in "CD", k)]
        trace = cache(lambda power: mp.fsum(t**power for t in nodes))
        moments = mp.matrix([[trace(a + b + 1) for b in powers] for a in powers])
        constraint = mp.matrix([trace(a + alpha) for a in powers])
        theta = mp.lu_solve(moments, constraint)
        required = dimension if dimension and alpha == half else trace(alpha - half)
        theta *= required / mp.fdot(theta, constraint)
        values = [mp.fdot(theta, [t**a for a in powers]) for t in [*nodes, mp.mpf(0)]]
        factor = 1
        if adjust:
            weighted = [t**weight_power * p for t, p in zip(nodes, values, strict=False)]
            factor = mp.fdot(weighted, [t**-half for t in nodes]) / mp.fdot(weighted, values[:-1])
        values = np.array([float(factor * value) for value in values])
    return values[:-1], values[-1]


def assert_matches_thesis(eigenvalues, k, **options):
    gains = minimal_variance_whitening(eigenvalues, k, **options)
    values, at_zero = solve_thesis(eigenvalues, k, **options)
    roots = np.sqrt(eigenvalues)
    assert_allclose(gains.values * roots, np.abs(values) * roots, rtol=1e-9, atol=1e-11)
    assert gains.outside == pytest.approx(abs(at_zero), rel=1e-7, abs=0)


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("form", "ABCD")
@pytest.mark.parametrize("k", [2, 3, 6, 10])
def test_every_form_solves_the_thesis_system(name, form, k):
    assert_matches_thesis(SPECTRA[name], k, form=form)


def test_high_degree():
    assert_matches_thesis(SPECTRA["power law"], 30)


@pytest.mark.parametrize("k", [1, 2, 5])
@pytest.mark.parametrize("alpha", [0.25, 0.5, 0.75, 1.5])
@pytest.mark.parametrize(
    "scaling", [{}, {"weight_power": 2}, {"adjust": False}, {"adjust": False, "dimension": 50}]
)
def test_alpha_constraint_and_adjustment(k, alpha, scaling):
    assert_matches_thesis(7 * SPECTRA["power law"][:15], k, alpha=alpha, **scaling)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
@pytest.mark.parametrize("k", [2, 5])
@pytest.mark.parametrize("form", "ABCD")
def test_units_do_not_matter(unit, k, form):
    eigenvalues = SPECTRA["condition 1e12"]
    plain = minimal_variance_whitening(eigenvalues, k, form=form)
    scaled = minimal_variance_whitening(eigenvalues * unit, k, form=form)
    assert_allclose(scaled.values * np.sqrt(unit), plain.values, rtol=1e-9)
    assert scaled.outside * np.sqrt(unit) == pytest.approx(plain.outside)


@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("adjust", [True, False])
def test_multiplicities_equal_repeats(k, adjust):
    nodes, counts = np.array([9.0, 5, 3, 2, 0.1]), np.array([1, 4, 2, 7, 3])
    counted = minimal_variance_whitening(nodes, k, adjust=adjust, multiplicities=counts)
    repeated = minimal_variance_whitening(np.repeat(nodes, counts), k, adjust=adjust)
    assert_allclose(np.repeat(counted.values, counts), repeated.values)
    assert counted.outside == pytest.approx(repeated.outside)


@pytest.mark.parametrize(
    "eigenvalues", [[4.0], [4.0, 4.0], [5.0, 5, 2, 2, 1], [1.0, 1e-30, 1e-60], [1.0, 1, 1e-60]]
)
@pytest.mark.parametrize("form", "ABCD")
def test_enough_terms_give_full_whitening(eigenvalues, form):
    eigenvalues = np.array(eigenvalues)
    gains = minimal_variance_whitening(eigenvalues, 10**9, form=form)
    assert_allclose(gains.values, full_whitening(eigenvalues).values, rtol=1e-12)


@pytest.mark.parametrize("k", [2, 8])
def test_ties_split_by_rounding_leave_the_outside_gain_alone(k):
    gains = minimal_variance_whitening(4 + np.arange(9.0, 0, -1) * 2.0**-50, k)
    assert gains.outside == pytest.approx(0.5)


@pytest.mark.parametrize("largest", [1e6, 1e60])
def test_a_tight_cluster_beside_an_outlier_stops_the_fit(rng, largest):
    eigenvalues = falling(np.r_[largest, 1 + 1e-9 * rng.random(20_000)])
    gains = minimal_variance_whitening(eigenvalues, 100)
    assert_allclose(gains.values**2 * eigenvalues, 1, rtol=1e-10)
    assert gains.outside == pytest.approx(1.5, abs=1e-3)


@pytest.mark.parametrize("k", [2, 5, 20])
def test_alpha_one_is_a_multiple_of_the_identity(k):
    gains = minimal_variance_whitening(SPECTRA["power law"], k, alpha=1)
    assert_allclose(gains.values, gains.outside)


@pytest.mark.parametrize(("k", "form"), [(1, "A"), (2, "A"), (6, "A"), (2, "C"), (6, "C")])
def test_recurrence_is_the_signed_polynomial(k, form):
    eigenvalues = 1e9 * SPECTRA["power law"]
    recurrence = minimal_variance_whitening(eigenvalues, k, form=form).recurrence
    values, at_zero = solve_thesis(eigenvalues, k, form=form)
    assert_allclose(recurrence.evaluate(eigenvalues), values, rtol=1e-7)
    assert recurrence.evaluate(0.0) == pytest.approx(at_zero)


@pytest.mark.parametrize("form", "BD")
def test_square_root_forms_have_no_recurrence(form):
    assert minimal_variance_whitening(SPECTRA["linear"], 3, form=form).recurrence is None


def test_negative_polynomial_gives_positive_gains():
    eigenvalues = np.r_[8.0, np.full(1000, 2.0), np.full(1000, 1.0)]
    gains = two_terms(eigenvalues)
    assert gains.recurrence.evaluate(8.0) < 0
    assert_allclose(gains.values, np.abs(gains.recurrence.evaluate(eigenvalues)))


def test_fit_serves_the_distance_rule():
    nodes = np.arange(1.0, 6)
    fit = fit_polynomial(nodes, 1 / nodes, nodes**2, 5)
    assert_allclose(fit.values, 1 / nodes)
    assert fit.at_zero == pytest.approx(2.2833, abs=5e-5)


@pytest.mark.parametrize("name", SPECTRA)
def test_score_never_rises_with_k(name):
    eigenvalues = SPECTRA[name]
    outputs = [minimal_variance_whitening(eigenvalues, k).values ** 2 for k in range(1, 45)]
    scores = [wasserstein(squares * eigenvalues, len(eigenvalues)) for squares in outputs]
    assert np.diff(scores).max() < 1e-12
    assert scores[-1] < 1e-20


def test_iris_cross_covariance_trace():
    eigenvalues = falling(np.linalg.eigvalsh(np.cov(load_iris().data.T)))
    trace = minimal_variance_whitening(eigenvalues, 4).values @ eigenvalues
    assert trace == pytest.approx(2.9829, abs=5e-5)


def test_digits_scores():
    X = load_digits().data
    eigenvalues = falling(np.linalg.eigvalsh(np.corrcoef(X[:, X.std(axis=0) > 0].T)))
    outputs = [minimal_variance_whitening(eigenvalues, k).values ** 2 for k in range(3, 11)]
    scores = [wasserstein(squares * eigenvalues, 64) for squares in outputs]
    assert_allclose(scores, [0.122, 0.089, 0.071, 0.061, 0.055, 0.052, 0.050, 0.048], atol=5e-4)


def test_fuzzy_rank():
    eigenvalues = np.r_[5.0, 4, 3, 2, 1, 0.01 ** np.arange(1, 26)]
    outputs = [minimal_variance_whitening(eigenvalues, k).values ** 2 for k in range(2, 7)]
    # For a least-squares fit, the sum of p sqrt(L) equals that of p^2 L, which needs no sign.
    assert_allclose(np.array(outputs) @ eigenvalues, [5.168, 5.288, 5.423, 5.807, 6.227], atol=5e-4)


def assert_ends_white(eigenvalues, step=two_terms):
    gains, steps = iterate_whitening(eigenvalues, step)
    assert_allclose(gains.values**2 * eigenvalues, 1, rtol=0, atol=1.01e-12)
    assert gains.outside == 0
    return steps


@pytest.mark.parametrize("digits", [1e-9, 1, 12, 40, 60])
def test_iteration_ends_white_on_random_spectra(rng, digits):
    for _ in range(40):
        exponents = digits * rng.random(rng.integers(1, 300)) ** rng.choice([0.1, 1, 10])
        assert_ends_white(falling(10 ** (exponents + rng.uniform(-150, 90))))


@pytest.mark.parametrize("eigenvalues", [[3.0], [3.0, 3.0], [1e20, 1e20, 1e-20], [1e150, 1e90]])
def test_two_distinct_eigenvalues_take_one_step(eigenvalues):
    assert assert_ends_white(np.array(eigenvalues)) == 1


@pytest.mark.parametrize("options", [{"k": 5}, {"k": 2, "form": "B"}, {"k": 3, "alpha": 0.8}])
@pytest.mark.parametrize("name", SPECTRA)
def test_other_steps_end_white(options, name):
    assert_ends_white(SPECTRA[name], partial(minimal_variance_whitening, **options))


def test_iteration_survives_a_root_at_an_eigenvalue():
    def step(variances):
        return Gains(4 - variances) if variances[0] == 4 else two_terms(variances)

    assert_ends_white(np.array([4.0, 3.0, 1.0, 0.5]), step)


def test_max_iter_returns_the_product_of_the_steps():
    eigenvalues = SPECTRA["power law"]
    expected = np.ones_like(eigenvalues)
    for _ in range(3):
        expected *= np.abs(solve_thesis(expected**2 * eigenvalues, 2)[0])
    gains, steps = iterate_whitening(eigenvalues, two_terms, max_iter=3)
    assert steps == 3
    assert_allclose(gains.values, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [{"k": 1}, {"k": 3, "alpha": 1}, {"k": 2, "alpha": 2}, {"k": 2, "form": "C"},
     {"k": 3, "form": "D"}, {"k": 2, "adjust": False, "dimension": 99}],
)  # fmt: skip
def test_a_step_that_cannot_converge(options):
    step = partial(minimal_variance_whitening, **options)
    with pytest.raises(ValueError, match="does not converge"):
        iterate_whitening(SPECTRA["power law"], step)
    gains, steps = iterate_whitening(SPECTRA["power law"], step, max_iter=20)
    assert steps == 20
    assert np.isfinite(gains.values).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("k", 0), ("k", 2.5), ("k", True), ("k", "3"), ("alpha", np.nan), ("alpha", 0),
     ("alpha", None), ("form", "E"), ("weight_power", np.inf)],
)  # fmt: skip
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        minimal_variance_whitening(SPECTRA["linear"], **{"k": 3, name: value})


@pytest.mark.parametrize(("name", "value"), [("tol", -1), ("max_iter", 0), ("max_iter", 1.5)])
def test_bad_iteration_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        iterate_whitening(SPECTRA["linear"], two_terms, **{name: value})


def test_scores_follow_their_definitions():
    nodes, counts = np.array([9.0, 4.0, 0.25]), np.array([2, 1, 3])
    repeated = np.repeat(nodes, counts)
    score = (8 + repeated.sum() - 2 * np.sqrt(repeated).sum()) / 8
    assert wasserstein(repeated, 8) == pytest.approx(score)
    assert wasserstein(nodes, 8, counts) == pytest.approx(score)
    first, second, third = ((repeated**power).sum() for power in (1, 2, 3))
    for unit in (1e-150, 1, 1e150):
        assert moment_condition(nodes * unit, counts) == pytest.approx(
            first * third / second**2 - 1
        )
    assert moment_condition(np.array([3.0, 3.0, 0.0])) == 0
    assert condition_number(nodes) == 36
    assert condition_number(np.array([1.0, 0.0])) == np.inf
