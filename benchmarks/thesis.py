"""Reproduce tables of O'Riordan's thesis, with hdmv's values beside the printed ones.

python -m benchmarks.thesis [TABLE]...

Table 4.15 needs the ODDS data sets as odds_NAME.npz (X, and y = 1 for an outlier) in the folder
that HDMV_DATA names.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import adjusted_rand_score

import hdmv
from benchmarks import harness
from hdmv.spectral.whitening import minimal_variance_whitening


@dataclass(frozen=True)
class Cell:
    """Our value, and the thesis's as it is printed."""

    ours: float
    printed: str

    @property
    def rounded(self) -> str:
        return f"{self.ours:.{len(self.printed.partition('.')[2])}f}"

    @property
    def agrees(self) -> bool:
        return float(self.rounded) == float(self.printed)

    def __str__(self) -> str:
        return f"{self.rounded} ({self.printed}){' ' if self.agrees else '*'}"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: dict[str, list[Cell]]

    def differences(self) -> dict[tuple[str, str], str]:
        """Our value in each cell that the thesis prints otherwise, by row and column."""
        return {
            (label, column): cell.rounded
            for label, cells in self.rows.items()
            for column, cell in zip(self.columns, cells, strict=False)
            if not cell.agrees
        }


def beside(ours: Iterable[float], printed: str) -> list[Cell]:
    return [Cell(*pair) for pair in zip(ours, printed.split(), strict=True)]


def k_columns(orders: range) -> list[str]:
    return [f"k = {k}" for k in orders]


def with_eigenvalues(eigenvalues: Iterable[float]) -> np.ndarray:
    """Rows whose covariance, with ddof 0, is exactly this diagonal matrix."""
    values = np.array(list(eigenvalues), float)
    axes = np.diag(np.sqrt(values * len(values)))
    return np.vstack([axes, -axes])


def table_4_1() -> Table:
    printed = {
        1.00: ("1.055 1.013 1.002 1.000 1.000", "12.659 12.156 12.026 12.002 12.000"),
        1.01: ("1.041 1.001 0.991 0.989 0.989", "12.635 12.149 12.025 12.002 12.000"),
        1.02: ("1.028 0.990 0.980 0.978 0.978", "12.610 12.141 12.022 12.000 11.998"),
        1.05: ("0.988 0.955 0.947 0.946 0.945", "12.535 12.115 12.010 11.991 11.989"),
    }
    eigenvalues, orders, rows = np.arange(6.0, 0, -1), range(2, 7), {}
    X = with_eigenvalues(eigenvalues)
    for alpha, (scales, variances) in printed.items():
        laws = [hdmv.MinimalVarianceDistance(k, alpha).fit(X).distribution() for k in orders]
        # A least-squares residual is orthogonal to the fit, which gives away the factor.
        factors = [law.var() / 2 / (law.weights @ eigenvalues ** (alpha - 1)) for law in laws]
        rows[f"scale, alpha = {alpha:.2f}"] = beside(factors, scales)
        rows[f"variance, alpha = {alpha:.2f}"] = beside((law.var() for law in laws), variances)
    title = "Minimal-variance distances for the eigenvalues 6, 5, ..., 1"
    return Table(title, k_columns(orders), dict(sorted(rows.items())))


def table_4_9() -> Table:
    printed = {
        (10, 7, 6, 5, 4, 3, 2, 1, 1, 1): (
            "1.51 1.40 1.32 1.24 1.17 1.12 1.07 1.03 1.01 1.00",
            "1.51 1.18 1.05 1.01 1.00 1.00 1.00 1.00 1.00 0.00",
        ),
        (10, 4, 3, 2, 1, 1, 1, 1, 1, 1): (
            "2.16 1.64 1.38 1.23 1.13 1.07 1.04 1.01 1.00 1.00",
            "2.16 1.20 1.02 1.00 1.00 1.00 1.00 1.00 1.00 0.00",
        ),
        (10, 5, 3, 2, 1, 1, 1, 1, 1, 0): (
            "2.06 1.62 1.37 1.21 1.12 1.06 1.02 1.00 1.00",
            "2.06 1.22 1.03 1.00 1.00 1.00 0.99 1.00 1.00",
        ),
    }
    kinds = {"simplicial": hdmv.SimplicialDistance, "min-var": hdmv.MinimalVarianceDistance}
    rows = {}
    for number, (eigenvalues, lines) in enumerate(printed.items(), 1):
        X, orders = with_eigenvalues(eigenvalues), range(1, np.count_nonzero(eigenvalues) + 1)
        for (name, kind), line in zip(kinds.items(), lines, strict=True):
            ours = (kind(k).fit(X).distribution().efficiency() for k in orders)
            rows[f"spectrum {number}, {name}"] = beside(ours, line)
    return Table("Efficiency against Mahalanobis", k_columns(range(1, 11)), rows)


#: The printed scores, then the k of the simplicial and of the minimal-variance distance.
ODDS = {
    "lympho": ("0.287 0.633 0.814 0.814", 5, 2),
    "wbc": ("0.568 0.620 0.568 0.568", 1, 1),
    "glass": ("0.066 0.066 0.066 0.066", 1, 1),
    "cardio": ("0.554 0.547 0.627 0.627", 10, 4),
    "thyroid": ("0.123 0.580 0.491 0.558", 5, 5),
    "letter": ("-0.012 0.268 0.159 0.258", 10, 10),
    "satellite": ("0.200 0.349 0.364 0.395", 8, 8),
    "shuttle": ("0.864 0.951 0.953 0.947", 6, 6),
    "breastw": ("0.863 0.830 0.863 0.863", 1, 1),
    "arrhythmia": ("0.333 0.953 0.402 0.420", 9, 9),
    "forestcover": ("-0.010 0.077 0.384 0.507", 5, 4),
    "mammography": ("0.247 0.355 0.347 0.367", 5, 5),
    "annthyroid": ("0.035 0.318 0.297 0.305", 5, 4),
    "wine": ("0.875 0.755 0.875 1.000", 1, 4),
}


def labelling_score(model: Any, X: np.ndarray, is_outlier: np.ndarray) -> float:
    """Fit on the inliers, and flag as many of the furthest rows as there are outliers."""
    order = np.argsort(model.fit(X[~is_outlier]).distance(X), kind="stable")
    flagged = np.zeros(len(X), bool)
    flagged[order[-is_outlier.sum() :]] = True
    return adjusted_rand_score(is_outlier, flagged)


def table_4_15(folder: Path | None) -> Table:
    rows = {}
    for name, (line, simplicial_k, minimal_k) in ODDS.items():
        if folder is None or not (path := folder / f"odds_{name}.npz").exists():
            continue
        with np.load(path) as arrays:
            X, is_outlier = arrays["X"].astype(float), arrays["y"].ravel() == 1
        models = (
            hdmv.MinimalVarianceDistance(1),
            hdmv.MahalanobisDistance(),
            hdmv.SimplicialDistance(simplicial_k),
            hdmv.MinimalVarianceDistance(minimal_k),
        )
        rows[name] = beside((labelling_score(model, X, is_outlier) for model in models), line)
    columns = ["Euclidean", "Mahalanobis", "simplicial", "min-var"]
    return Table("Adjusted Rand scores of outlier labels, at the thesis's k", columns, rows)


def table_4_17() -> Table:
    printed = {
        1: "19.221395 19.603901 19.838911 19.918187 19.958004",
        2: "19.77133 19.824753 19.857155 19.86803 19.873449",
    }
    X, gammas, rows = with_eigenvalues(range(10, 0, -1)), (50, 100, 250, 500, 1000), {}
    for constraint, line in printed.items():
        models = (hdmv.MinimalVarianceDistance(7, constraint=constraint, gamma=g) for g in gammas)
        rows[f"constraint {constraint}"] = beside(
            (model.fit(X).distribution().var() for model in models), line
        )
    title = "Variance under the other constraints, for k = 7 and the eigenvalues 10, 9, ..., 1"
    return Table(title, [f"gamma = {gamma}" for gamma in gammas], rows)


def table_5_3() -> Table:
    X, orders = load_digits().data, range(3, 11)
    models = [hdmv.MinimalVarianceWhitening(k, standardize=True).fit(X) for k in orders]
    ours = [hdmv.scores.wasserstein(model.transform(X)) for model in models]
    before = models[0].report()["wasserstein_before"]
    cells = beside([before, *ours], "0.361 0.137 0.101 0.073 0.066 0.058 0.071 0.107 0.381")
    title = "Wasserstein scores after minimal-variance whitening"
    return Table(title, ["before", *k_columns(orders)], {"Digits, standardised": cells})


def table_5_6() -> Table:
    X = load_iris().data
    models = {name: hdmv.Whitening(name) for name in ("zca", "zca-cor", "cholesky")} | {
        "min-var": hdmv.MinimalVarianceWhitening(4),
        "min-var-cor": hdmv.MinimalVarianceWhitening(4, standardize=True),
    }
    printed = {
        hdmv.scores.cross_covariance_trace: "2.9829 2.8495 1.9369 2.9829 2.8495",
        hdmv.scores.cross_correlation_trace: "3.0742 3.1914 2.5331 3.0742 3.1914",
    }
    rows = {
        score.__name__: beside((score(X, m.fit_transform(X)) for m in models.values()), line)
        for score, line in printed.items()
    }
    return Table("Whitenings of Iris", list(models), rows)


def table_5_15() -> Table:
    printed = {
        1: "5.168 5.288 5.423 5.807 6.227 6.225 6.224 6.223",
        2: "5.083 5.240 5.341 5.620 6.226 6.225 6.224 6.224",
        3: "5.168 5.267 5.375 5.682 6.227 6.225 6.224 6.224",
    }
    eigenvalues, orders = np.r_[5:0:-1, 0.01 ** np.arange(1, 26)], range(2, 10)
    rows = {}
    for power, line in printed.items():
        rules = (minimal_variance_whitening(eigenvalues, k, weight_power=power) for k in orders)
        ranks = (gains.values @ np.sqrt(eigenvalues) for gains in rules)
        rows[f"weight_power = {power}"] = beside(ranks, line)
    return Table("Fuzzy rank of 5, 4, ..., 1, 0.01, ..., 0.01^25", k_columns(orders), rows)


def tables(folder: Path | None) -> dict[str, Callable[[], Table]]:
    return {
        "4.1": table_4_1,
        "4.9": table_4_9,
        "4.15": lambda: table_4_15(folder),
        "4.17": table_4_17,
        "5.3": table_5_3,
        "5.6": table_5_6,
        "5.15": table_5_15,
    }


@click.command(help=__doc__)
@click.argument("numbers", nargs=-1, type=click.Choice(list(tables(None))), metavar="[TABLE]...")
@click.option(
    "--data",
    envvar="HDMV_DATA",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of ODDS data sets.",
)
def main(numbers: tuple[str, ...], data: Path | None) -> None:
    print("Each cell is ours (the thesis's). docs/choosing.md explains those marked *.\n")
    for number in numbers or tables(data):
        table = tables(data)[number]()
        if not table.rows:
            print(f"Table {number} is skipped: set HDMV_DATA to a folder of odds_NAME.npz.\n")
            continue
        total = sum(map(len, table.rows.values()))
        agreeing = total - len(table.differences())
        print(f"Table {number}. {table.title}: {agreeing} of {total} cells agree.\n")
        lines = [
            [label, *map(str, cells), *[""] * (len(table.columns) - len(cells))]
            for label, cells in table.rows.items()
        ]
        harness.print_table(["", *table.columns], lines)


if __name__ == "__main__":
    main()
