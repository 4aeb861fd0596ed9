"""Trace estimates against sums over exact eigenvalues."""

import numpy as np
import pytest

import hdmv
from tests.helpers import covariance, unreadable, with_spectrum

EIGENVALUES = np.arange(1.0, 241) ** -0.5
X = with_spectrum(EIGENVALUES, 250, mean=5.0)


@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (0.5, np.sqrt(EIGENVALUES).sum()),
        (2, (EIGENVALUES**2).sum()),
        (np.log, np.log(EIGENVALUES).sum()),
    ],
)
def test_errors_hold_at_their_stated_rate(function, truth):
    runs = [hdmv.estimate_trace(X, function, n_probes=12, random_state=seed) for seed in range(40)]
    assert sum(low <= truth <= high for low, high in (run.interval(0.9) for run in runs)) >= 32
    misses = np.array([(run.value - truth) / run.standard_error for run in runs])
    assert 0.5 < np.sqrt(np.mean(misses**2)) < 1.6


def test_too_few_passes_widen_the_interval():
    eigenvalues = np.geomspace(1, 1e-8, 300)
    found = hdmv.estimate_trace(with_spectrum(eigenvalues, 320), 0.25, n_probes=8, max_passes=5)
    low, high = found.interval()
    assert found.truncation_error > found.sampling_error
    assert low < (eigenvalues**0.25).sum() < high


def test_the_trace_itself_is_exact():
    found = hdmv.estimate_trace(X)
    assert float(found) == pytest.approx(np.trace(covariance(X)), rel=1e-12)
    assert found.n_passes == 1


def test_zero_eigenvalues_count():
    data = with_spectrum([3.0, 2.0, 1.0], 10, columns=100)
    found = hdmv.estimate_trace(data, np.exp)
    assert found.value == pytest.approx(97 + np.exp([3, 2, 1]).sum())
    with pytest.raises(ValueError, match="singular"):
        hdmv.estimate_trace(data, np.log)


@pytest.mark.parametrize(
    "options", [{"function": "log"}, {"n_probes": 1}, {"max_passes": 2}, {"memory": "1MB"}]
)
def test_bad_settings_are_refused_before_reading(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hdmv.estimate_trace(unreadable((1000, 1000)), **{"function": 0.5, **options})
