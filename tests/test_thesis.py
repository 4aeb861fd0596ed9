"""Every cell of the reproduced tables agrees with the thesis, but for those named here."""

from pathlib import Path

import mpmath
import pytest

REPOSITORY = Path(__file__).parent.parent


@pytest.fixture
def thesis(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks import thesis

    return thesis


def test_table_4_1(thesis):
    assert thesis.table_4_1().differences() == {}


def test_table_4_9_but_for_its_impossible_efficiencies(thesis):
    assert thesis.table_4_9().differences() == {
        ("spectrum 1, min-var", "k = 10"): "1.00",
        ("spectrum 2, min-var", "k = 10"): "1.00",
        ("spectrum 3, min-var", "k = 7"): "1.00",
    }


def test_table_4_15(thesis, data_folder):
    table = thesis.table_4_15(data_folder)
    assert len(table.rows) == 14
    assert table.differences() == {
        ("letter", "min-var"): "0.278",
        ("satellite", "min-var"): "0.345",
        ("shuttle", "min-var"): "0.953",
        ("wine", "min-var"): "0.638",
    }


def exact_variance(constraint, gamma):
    """Solve the normal equations in powers of the eigenvalues 1 to 10, with 7 terms."""
    nodes = [mpmath.mpf(n) for n in range(1, 11)]
    weights = [(1 + gamma) * x**2 if constraint == 1 else x**2 + gamma * x**4 for x in nodes]
    hankel = [
        [mpmath.fdot(weights, [x ** (i + j) for x in nodes]) for j in range(7)] for i in range(7)
    ]
    moments = [gamma * sum(x ** (i + 2 * constraint - 1) for x in nodes) for i in range(7)]
    terms = list(mpmath.lu_solve(hankel, moments))
    return float(2 * sum(sum(c * x ** (i + 1) for i, c in enumerate(terms)) ** 2 for x in nodes))


def test_table_4_17_to_four_decimals_and_exact_arithmetic_beyond(thesis):
    for constraint, cells in enumerate(thesis.table_4_17().rows.values(), 1):
        for gamma, cell in zip((50, 100, 250, 500, 1000), cells, strict=True):
            assert cell.ours == pytest.approx(float(cell.printed), abs=5e-5)
            with mpmath.workdps(60):
                assert cell.ours == pytest.approx(exact_variance(constraint, gamma), abs=1e-10)


def test_table_5_3_is_beaten_at_every_k(thesis):
    ((before, *cells),) = thesis.table_5_3().rows.values()
    assert before.agrees
    assert " ".join(c.rounded for c in cells) == "0.122 0.089 0.071 0.061 0.055 0.052 0.050 0.048"
    assert all(cell.ours < float(cell.printed) for cell in cells)


def test_table_5_6(thesis):
    assert thesis.table_5_6().differences() == {("cross_covariance_trace", "cholesky"): "1.9368"}


def test_table_5_15_until_the_thesis_stalls(thesis):
    for cells in thesis.table_5_15().rows.values():
        assert all(cell.agrees for cell in cells[:5])
        assert [cell.rounded for cell in cells[5:]] == ["7.224", "8.224", "9.224"]


def test_the_command_skips_what_needs_data(thesis, monkeypatch, capsys):
    monkeypatch.delenv("HDMV_DATA", raising=False)
    thesis.main(["4.15", "5.6"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "Table 4.15 is skipped" in printed
    assert "1.9368 (1.9369)*" in printed
