"""Say what is wrong with some data, and what whitening them would take and give."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from hdmv.engine import gram
from hdmv.engine.covariance import _MATRICES_IN_A_FIT
from hdmv.engine.covariance_spectrum import CovarianceSpectrum
from hdmv.engine.plan import Footprint, Job, plan_rows, size_text
from hdmv.engine.routes import choose_route
from hdmv.engine.spectrum import Request, require_rows
from hdmv.engine.stock import take_stock
from hdmv.estimators.base import check_count
from hdmv.estimators.whitening import MinimalVarianceWhitening
from hdmv.io.readers import open_source
from hdmv.io.source import Source
from hdmv.kernels.extent import Extent
from hdmv.kernels.moments import Moments
from hdmv.spectral import scores
from hdmv.spectral.dependence import dependent_columns

# A Wasserstein score this near to 0, within the data's span, counts as nearly white.
_NEARLY_WHITE = 0.02
_MATRIX_FREE_TERMS = 5
_MANY_UNITS, _FEW_ROWS_PER_COLUMN = 1e3, 10
_MOST_NAMES = 6


@dataclass(eq=False, repr=False)
class Inspection:
    """What `hdmv.inspect` found. Print it, or take `to_dict`.

    Columns go by their names, or else by their numbers from 0. A fact that could not be found is
    None, and ``problem`` may say why.

    Attributes
    ----------
    shape, chunks : tuple of int
        ``chunks`` is None for data that can be read in any parts.
    dtype : str
    n_complete : int
        The rows without NaN or infinity. All facts below ``infinite`` are theirs.
    missing, infinite : dict
        The count of such values in each column that has any.
    constant : list
    dependent : dict
        Columns that could be dropped at no loss, each with the columns that determine it. None
        where there are too few rows to tell.
    rank : int
    condition, condition_standardized : float
        The ratio of the covariance's extreme non-zero eigenvalues, and that of the correlations.
    route : str
    memory_needed, memory_budget : int
        About the most bytes that whitening would hold beside the libraries, and the budget.
    scores, scores_standardized : dict
        The Wasserstein score after minimal-variance whitening, for each k.
    score_before, score_floor : float
        The score of the data as they are, and that of white data of their rank.
    recommended_k : int
        The least k that scores under 0.02 within the data's span.
    recommendation : list of str
    model : MinimalVarianceWhitening
        Fitted with the recommended k, or else the largest tried.
    """

    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...] | None
    memory_budget: int
    n_complete: int = 0
    missing: dict[Any, int] = field(default_factory=dict)
    infinite: dict[Any, int] = field(default_factory=dict)
    constant: list[Any] = field(default_factory=list)
    dependent: dict[Any, list[Any]] | None = None
    rank: int | None = None
    condition: float | None = None
    condition_standardized: float | None = None
    route: str | None = None
    memory_needed: int | None = None
    scores: dict[int, float] = field(default_factory=dict)
    scores_standardized: dict[int, float] = field(default_factory=dict)
    score_before: float | None = None
    score_floor: float | None = None
    recommended_k: int | None = None
    recommendation: list[str] = field(default_factory=list)
    problem: str | None = None
    model: Any = None
    source: Any = None

    def to_dict(self) -> dict[str, Any]:
        """Give the facts, as values that JSON can hold."""
        names = [each.name for each in fields(self) if each.name not in ("model", "source")]
        return {name: getattr(self, name) for name in names}

    def lines(self) -> list[tuple[str, str]]:
        """Give the report, as labels and their texts."""
        n_rows, width = self.shape
        lines = [("Chunks", " x ".join(f"{n:,}" for n in self.chunks))] if self.chunks else []
        lines.append(("Missing", _counts(self.missing)))
        if self.infinite:
            lines.append(("Infinite", _counts(self.infinite)))
        if self.n_complete < n_rows:
            lines.append(("Complete", f"{self.n_complete:,} of {n_rows:,} rows"))
        if self.n_complete > 1:
            lines.append(("Constant", _listed(self.constant)))
        if self.model is not None:
            lines += self._dependence()
            rank = "not known" if self.rank is None else f"{self.rank:,} of {width:,}"
            lines.append(("Rank", rank))
        if self.condition is not None:
            other = self.condition_standardized
            lines.append(("Condition", f"{self.condition:.3g}" + _aside(other, "standardised")))
        if self.route is not None:
            needed, budget = size_text(self.memory_needed or 0), size_text(self.memory_budget)
            lines.append(("Route", f"{self.route}, in up to {needed} of the {budget} allowed"))
        lines += self._score_table()
        lines += [("Problem", self.problem)] if self.problem else []
        return lines + [("" if i else "Advice", text) for i, text in enumerate(self.recommendation)]

    def _dependence(self) -> list[tuple[str, str]]:
        if self.dependent is None:
            few = self.n_complete <= self.shape[1]
            return [("Dependent", "too few rows to tell" if few else "not known on this route")]
        texts = [
            f"{column_text(one)} on {_listed(others)}" for one, others in self.dependent.items()
        ]
        if len(texts) > _MOST_NAMES:
            texts[_MOST_NAMES - 1 :] = [f"and {len(texts) - _MOST_NAMES + 1:,} more columns"]
        return [("" if i else "Dependent", text) for i, text in enumerate(texts or ["none"])]

    def _score_table(self) -> list[tuple[str, str]]:
        if not self.scores:
            return []
        floor = "0 is white" if not self.score_floor else f"{self.score_floor:.3f} is the least"
        rows = [("Whiteness", f"Wasserstein score {self.score_before:.3g} now ({floor}), and then")]
        rows.append(("  with k", " ".join(f"{k:>5}" for k in self.scores)))
        for label, table in ("  as is", self.scores), ("  standardised", self.scores_standardized):
            rows += [(label, " ".join(f"{s:5.3f}" for s in table.values()))] if table else []
        return rows

    def __repr__(self) -> str:
        lines = [("Data", f"{self.shape[0]:,} x {self.shape[1]:,} {self.dtype}"), *self.lines()]
        width = max(len(label) for label, _ in lines)
        return "\n".join(f"{label.ljust(width)}  {text}" for label, text in lines)


def inspect(
    X: Any,
    *,
    max_k: int = 10,
    route: str = "auto",
    memory: int | str | None = None,
    nan_policy: str = "omit",
    random_state: Any = None,
) -> Inspection:
    """Report on data of any size: their faults, their rank, and how to whiten them.

    On the ``covariance`` route this is one pass.

    Parameters
    ----------
    X : array, Dask array, Zarr array or path, of shape (n, d)
        Rows are observations.
    max_k : int, default 10
        Minimal-variance whitening is scored for each k up to this. An estimating route scores
        k = 5 alone.
    route, memory, random_state
        As in `hdmv.Whitening`.
    nan_policy : {"omit", "raise"}, default "omit"
        By default NaN and infinity are counted, and the other rows are inspected.

    Returns
    -------
    Inspection
    """
    check_count("max_k", max_k)
    source, job = open_source(X), Job.of(memory, nan_policy)
    if not source.shape[0]:
        require_rows(0, 0)
    chunks = None if source.in_memory or max(source.chunks) == 1 else tuple(map(int, source.chunks))
    found = Inspection(tuple(map(int, source.shape)), str(source.dtype), chunks, job.memory)
    found.source, names = source, list(source.columns or range(source.shape[1]))
    try:
        found.route = _route(source, job, route)
        found.memory_needed = _memory_needed(source, job, found.route)
    except ValueError as error:
        if route != "auto":
            raise
        found.route, found.problem = None, str(error)

    stock = take_stock(source, job, with_moments=found.route == "covariance" and not source.sparse)
    found.n_complete = stock.complete.n
    found.missing = {names[j]: int(stock.missing[j]) for j in np.flatnonzero(stock.missing)}
    found.infinite = {names[j]: int(stock.infinite[j]) for j in np.flatnonzero(stock.infinite)}
    if found.n_complete > 1:
        found.constant = [names[j] for j in np.flatnonzero(_constant(stock.complete))]
    if found.route is not None:
        terms = max_k if found.route in ("covariance", "gram") else _MATRIX_FREE_TERMS
        policy = "omit" if found.n_complete < source.shape[0] else "raise"
        model = MinimalVarianceWhitening(
            terms, route=found.route, memory=memory, nan_policy=policy, random_state=random_state
        )
        try:
            require_rows(found.n_complete, 1)
            model.fit(stock.complete if isinstance(stock.complete, Moments) else source)
        except ValueError as error:
            found.problem = str(error)
        else:
            _add_spectrum(found, model, names)
    found.recommendation = [
        line for text in _advice(found, names) for line in textwrap.wrap(text, 80)
    ]
    return found


def _route(source: Source, job: Job, route: str) -> str:
    """Name the route of the default whitening, or of a polynomial one if only that can run."""
    try:
        return choose_route(source, job, Request(route=route))
    except ValueError:
        return choose_route(source, job, Request(route=route, polynomial_terms=_MATRIX_FREE_TERMS))


def _memory_needed(source: Source, job: Job, route: str) -> int:
    if route not in ("covariance", "gram"):
        return job.memory  # These routes use what there is, to save passes.
    fitting = (
        gram.memory_needed(source.shape)
        if route == "gram"
        else _MATRICES_IN_A_FIT * 8 * source.shape[1] ** 2
    )
    row_bytes = 2 * source.row_bytes + 8 * source.shape[1]
    plan = plan_rows(source, job, Footprint(per_row=8 * source.shape[1]))
    decoding = 2 * min(source.chunks[0], source.shape[0]) * source.chunks[1] * source.dtype.itemsize
    return int(min(job.memory, fitting + plan.threads * (plan.rows * row_bytes + decoding)))


def _constant(summary: Moments | Extent) -> np.ndarray:
    if isinstance(summary, Extent):
        return summary.low == summary.high
    return summary.scatter.diagonal() / (summary.n - 1) <= summary.rounding_variance()


def scores_by_k(spectrum: Any, terms: Any) -> dict[int, float]:
    """Give the Wasserstein score that minimal-variance whitening reaches, for each k."""
    eigenvalues, counts, width = spectrum.eigenvalues, spectrum.multiplicities, len(spectrum.mean)
    table = {}
    for k in terms:
        gains = MinimalVarianceWhitening(k)._rule(spectrum)
        table[k] = scores.wasserstein((gains.values * np.sqrt(eigenvalues)) ** 2, width, counts)
    return table


def _add_spectrum(found: Inspection, model: MinimalVarianceWhitening, names: list[Any]) -> None:
    spectrum, fit = model.spectrum_, model.report()
    found.model, found.rank = model, fit["rank"]
    found.score_before, found.score_floor = fit["wasserstein_before"], fit["wasserstein_floor"]
    if found.rank is None:
        found.scores = {model.k: fit["wasserstein_after"]}
        return
    found.condition = fit["condition_before"]
    found.scores = scores_by_k(spectrum, range(1, model.k + 1))
    if k := _least_k(found, found.scores):
        found.recommended_k, found.model = k, model.refit(k=k)
    if isinstance(spectrum, CovarianceSpectrum):
        standard = spectrum.reused(Request(standardize=True))
        found.condition_standardized = scores.condition_number(standard.eigenvalues)
        found.scores_standardized = scores_by_k(standard, found.scores)
        varying = np.flatnonzero(spectrum.parts.varying)
        if spectrum.rank == len(varying) or spectrum.rank < spectrum.n - 1:
            found.dependent = {
                names[varying[one]]: [names[j] for j in varying[others]]
                for one, others in dependent_columns(spectrum.parts.loadings[:, varying]).items()
            }
    if isinstance(names[0], str):
        found.model.feature_names_in_ = np.asarray(names, dtype=object)


def _least_k(found: Inspection, table: dict[int, float]) -> int | None:
    floor = found.score_floor or 0.0
    return next((k for k in table if table[k] <= floor + _NEARLY_WHITE * (1 - floor)), None)


def _advice(found: Inspection, names: list[Any]) -> list[str]:
    (n_rows, width), advice = found.shape, []
    gaps = {name: found.missing.get(name, 0) + n for name, n in found.infinite.items()}
    if sparse := [name for name, n in (found.missing | gaps).items() if 2 * n > n_rows]:
        advice.append(f"Most values of {_listed(sparse)} are missing: leave out with --columns.")
    if found.model is None:
        return advice
    command = "hdmv whiten IN OUT" + " --nan-policy omit" * (found.n_complete < n_rows)
    if found.rank is None:
        return [
            *advice,
            f"Run `{command} --k {found.model.k} --route {found.route}`, which gets partly white.",
        ]
    advice.append(f"Run `{command}` for white output.")
    if found.n_complete < _FEW_ROWS_PER_COLUMN * (width - len(found.constant)):
        advice.append(
            "With so few rows for each column, new rows will come out less white than these. "
            "If you have new rows, prefer a small --k, or a shrunk covariance."
        )
    if found.recommended_k is not None:
        advice.append(f"--k {found.recommended_k} is the least k that comes nearly as white.")
    elif k := _least_k(found, found.scores_standardized):
        advice.append(f"--standardize --k {k} is the least k that comes nearly as white.")
    else:
        advice.append(f"No k up to {max(found.scores)} comes near white.")
    if (found.condition or 0) > _MANY_UNITS * (found.condition_standardized or np.inf):
        spreads = found.model.spectrum_.spreads
        ends = np.where(spreads > 0, spreads, np.inf).argmin(), spreads.argmax()
        least, most = (f"{spreads[j]:.2g} in {column_text(names[j])}" for j in ends)
        advice.append(
            f"The spreads run from {least} to {most}. If that is for their units, use "
            "--standardize with any --k. If the least is noise, leave it out."
        )
    return advice


def column_text(column: Any) -> str:
    """Write a column's name or number for a report."""
    # The quoted form shows a line break or an escape code in a name, and never obeys it.
    return repr(column) if isinstance(column, str) else f"column {column}"


def _listed(columns: list[Any], counts: dict[Any, int] | None = None) -> str:
    shown = [
        column_text(c) + (f" ({counts[c]:,})" if counts else "") for c in columns[:_MOST_NAMES]
    ]
    more = f" and {len(columns) - len(shown):,} more" if len(columns) > len(shown) else ""
    return ", ".join(shown) + more or "none"


def _counts(counts: dict[Any, int]) -> str:
    if not counts:
        return "none"
    worst_first = sorted(counts, key=lambda column: -counts[column])
    return f"{sum(counts.values()):,} in all: {_listed(worst_first, counts)}"


def _aside(value: float | None, label: str) -> str:
    return "" if value is None else f" ({value:.3g} {label})"
