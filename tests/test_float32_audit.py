"""The moments pass uses float32 only where the output still comes out white."""

import numpy as np
import pytest
from helpers import covariance, in_blocks, whitened, with_spectrum
from numpy.testing import assert_allclose

import hdmv
from hdmv import IterativeWhitening, Whitening

MANY = 60_000


@pytest.fixture
def benign(rng):
    """Data on which float32 arithmetic is accurate enough."""
    return rng.standard_normal((MANY, 80), dtype=np.float32)


def test_float32_is_used_only_where_it_can_be_checked(benign):
    assert whitened(benign)[0].precision_ == "float32"
    assert whitened(benign[:, :32])[0].precision_ == "float64"
    assert whitened(benign.astype(np.float64))[0].precision_ == "float64"


def test_moments_and_partial_fit_always_use_float64(benign):
    assert_allclose(hdmv.moments(benign).covariance(), covariance(benign), rtol=0, atol=1e-12)
    assert Whitening().partial_fit(benign).precision_ == "float64"


def turns_ill_conditioned(X, rng):
    X[MANY // 2 :] += 3000 * rng.standard_normal((MANY // 2, 1), dtype=np.float32)


def mean_jumps(X, rng):
    X[MANY // 2 :] += 3000


def mean_drifts(X, rng):
    X += np.linspace(0, 3000, MANY, dtype=np.float32)[:, None]


def huge_last_row(X, rng):
    X[-1] = 1e6


def huge_first_row(X, rng):
    X[0] = 1e6


def huge_cells(X, rng):
    X[rng.integers(MANY, size=10), np.arange(10)] = 1e12


def squares_overflow_late(X, rng):
    X[MANY // 2 :] *= 1e30


def squares_underflow(X, rng):
    X[:, ::2] *= 1e-22


def nearly_equal_columns(X, rng):
    X[:, 1] = X[:, 0] + 3e-4 * X[:, 1]


def very_sparse(X, rng):
    X[rng.random(X.shape) > 2e-4] = 0


def sparse_around_an_offset(X, rng):
    X[:] = np.where(rng.random(X.shape) > 1e-3, 0.1, 0.7)


def constant_until_the_end(X, rng):
    X[:-3, 7] = 14.62


def one_hot(X, rng):
    X[:, :20] = np.eye(20)[rng.integers(20, size=MANY)]
    return 79


def sorted_one_hot(X, rng):
    X[:] = np.eye(80)[np.sort(rng.integers(80, size=MANY))]
    return 79


def one_hot_but_for_a_few_rows(X, rng):
    X[:-5] = np.eye(80)[rng.integers(80, size=MANY - 5)]
    X[-5:] = 0


def duplicate_column(X, rng):
    X[:, 9] = X[:, 30]
    return 79


def few_distinct_rows(X, rng):
    X[:] = X[rng.integers(82, size=MANY)]


@pytest.mark.parametrize("wrap", [np.asarray, in_blocks])
@pytest.mark.parametrize(
    "spoil",
    [
        turns_ill_conditioned, mean_jumps, mean_drifts, huge_last_row, huge_first_row, huge_cells,
        squares_overflow_late, squares_underflow, nearly_equal_columns, very_sparse,
        sparse_around_an_offset, constant_until_the_end, one_hot, sorted_one_hot,
        one_hot_but_for_a_few_rows, duplicate_column, few_distinct_rows,
    ],
)  # fmt: skip
def test_data_hostile_to_float32_come_out_white(benign, rng, spoil, wrap):
    rank = spoil(benign, rng)
    whitened(wrap(benign), rank)


def test_late_ill_conditioning_goes_back_to_float64(benign, rng):
    turns_ill_conditioned(benign, rng)
    assert IterativeWhitening().fit(in_blocks(benign)).precision_ == "float64"


@pytest.mark.parametrize("condition", [1e2, 1e3, 1e4, 1e5, 1e6, 1e8])
def test_white_on_both_sides_of_the_choice_of_precision(benign, condition):
    mixing = with_spectrum(np.geomspace(1, 1 / condition, 80), 81)
    whitened((benign @ np.linalg.qr(mixing, mode="r") + 10).astype(np.float32))


def test_int16_recording_with_a_strong_common_signal(benign, rng):
    whitened((3 * benign + rng.uniform(-30_000, 30_000, (MANY, 1))).astype(np.int16))


def test_non_finite_value_is_located_in_the_float32_pass(benign):
    benign[MANY - 2, 33] = np.nan
    with pytest.raises(ValueError, match=r"row 59,?998\b.*column 33\b"):
        IterativeWhitening().fit(in_blocks(benign))
