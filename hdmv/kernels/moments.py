"""Centred moments of one block, and their merge."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hdmv.dtypes import FLOAT32, FLOAT64, relative_rounding
from hdmv.kernels import narrow, rounding
from hdmv.kernels.blas import add_gram
from hdmv.kernels.jit import kernel, strict_kernel
from hdmv.kernels.tiles import centred_tiles, kernel_ready, require_finite, tiles
from hdmv.storable import Storable

_CENTRE_SAMPLE = 128


@dataclass(frozen=True, eq=False)
class Moments(Storable):
    """The count, mean and scatter of some rows. ``a + b`` gives those of both sets of rows.

    Attributes
    ----------
    n : int
        The number of rows.
    mean : ndarray of shape (d,)
        Their mean.
    scatter : ndarray of shape (d, d)
        The sum of the outer products of the centred rows.
    """

    n: int
    mean: np.ndarray
    scatter: np.ndarray = field(repr=False)
    #: The relative spacing of the stored type, and each column's verdict from `rounding`.
    spacing: float = field(repr=False)
    verdicts: np.ndarray = field(repr=False)

    @classmethod
    def empty(cls, width: int) -> Moments:
        """Give the moments of no rows."""
        return cls(0, np.zeros(width), np.zeros((width, width)), 0.0, np.zeros(width, np.uint8))

    def covariance(self, ddof: int = 1) -> np.ndarray:
        """Give the covariance matrix, which is the scatter over ``n - ddof``."""
        if self.n <= ddof:
            raise ValueError(f"A covariance with ddof={ddof} needs more than {self.n} sample(s).")
        return self.scatter / (self.n - ddof)

    def rounding_variance(self) -> np.ndarray:
        """Bound the variance that storing each column added to it."""
        spacing = np.where(self.verdicts == rounding.WAS_FLOAT32, relative_rounding(FLOAT32), 0.0)
        magnitude = np.hypot(self.mean, np.sqrt(np.diag(self.scatter) / self.n))
        return (np.maximum(spacing, self.spacing) * magnitude) ** 2 / 12

    def __add__(self, other: Moments) -> Moments:
        if not isinstance(other, Moments):
            return NotImplemented
        if len(self.mean) != len(other.mean):
            raise ValueError(
                f"Cannot merge moments of {len(self.mean)} and of {len(other.mean)} columns."
            )
        if not (self.n and other.n):
            return self if self.n else other
        n = self.n + other.n
        step = other.mean - self.mean
        return Moments(
            n,
            self.mean + step * (other.n / n),
            _merged(
                kernel_ready(self.scatter), kernel_ready(other.scatter), step, self.n * other.n / n
            ),
            max(self.spacing, other.spacing),
            np.maximum(self.verdicts, other.verdicts),
        )


def block_moments(block: np.ndarray) -> Moments:
    """Give a block's moments, in float64. Raises `NonFiniteError` on NaN or infinity."""
    n_rows, width = block.shape
    if not n_rows:
        return Moments.empty(width)
    centre, totals, gram = _rough_centre(block), np.zeros(width), np.zeros((width, width))
    if width <= narrow.MOMENTS_WIDTH:
        for _, tile in tiles(block):
            narrow.add_moments(tile, centre, totals, gram)
        require_finite(totals)
    else:
        for _, centred in centred_tiles(block, centre, FLOAT64, totals):
            add_gram(centred, gram)
    return _finish(block, centre, totals, gram)


def audited_block_moments(block: np.ndarray, probes: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Give a block's moments from float32 products, and ``probes @ (the scatter's error)``.

    The two probes also go through the data in float64, at a small share of the cost, so the
    error is measured on these very values.
    """
    n_rows, width = block.shape
    exact = np.zeros_like(probes)
    if not n_rows:
        return Moments.empty(width), exact
    centre, totals = _rough_centre(block), np.zeros(width)
    gram = np.zeros((width, width), FLOAT32)
    for _, centred in centred_tiles(block, centre, FLOAT32, totals):
        _add_probe_products(centred, probes, exact)
        add_gram(centred, gram)
    moments = _finish(block, centre, totals, gram.astype(FLOAT64))
    exact -= np.outer(probes @ totals, totals / n_rows)
    with np.errstate(invalid="ignore"):  # A float32 overflow shows as a failed audit.
        return moments, probes @ moments.scatter - exact


def _rough_centre(block: np.ndarray) -> np.ndarray:
    return _sample_mean(kernel_ready(block[:: max(1, len(block) // _CENTRE_SAMPLE)]))


def _finish(block: np.ndarray, centre: np.ndarray, totals: np.ndarray, gram: np.ndarray) -> Moments:
    n_rows = len(block)
    offset = totals / n_rows
    _recentre_and_mirror(gram, offset, float(n_rows))
    mean = centre + offset
    verdicts = np.zeros(len(mean), np.uint8)
    if block.dtype.kind == "f" and block.dtype.itemsize >= 8:
        spread = np.sqrt(gram.diagonal() / n_rows)
        columns = np.flatnonzero(np.abs(mean) > rounding.OFFSET_THAT_MATTERS * spread)
        for _, tile in tiles(block) if len(columns) else ():
            rounding.judge_columns(tile, columns, verdicts)
    return Moments(n_rows, mean, gram, relative_rounding(block.dtype), verdicts)


@strict_kernel
def _sample_mean(sample: np.ndarray) -> np.ndarray:
    # Averaging differences from the first row gives a constant column's value exactly.
    first, total = np.empty(sample.shape[1]), np.zeros(sample.shape[1])
    for j in range(len(first)):
        first[j] = sample[0, j]
    for i in range(len(sample)):
        for j in range(len(first)):
            total[j] += sample[i, j] - first[j]
    for j in range(len(first)):
        first[j] += total[j] / len(sample)
    return first


@strict_kernel
def _recentre_and_mirror(gram: np.ndarray, offset: np.ndarray, n_rows: float) -> None:
    width = len(gram)
    for corner in range(0, width, 16):  # Bands keep the transposed writes in cache.
        for k in range(corner, width):
            for j in range(corner, min(corner + 16, k + 1)):
                gram[j, k] = gram[k, j] = gram[j, k] - n_rows * (offset[j] * offset[k])
    for j in range(width):
        if gram[j, j] < 0:
            gram[j, j] = 0


@strict_kernel
def _merged(first: np.ndarray, second: np.ndarray, step: np.ndarray, weight: float) -> np.ndarray:
    total = np.empty(first.shape)
    for j in range(len(step)):
        for k in range(len(step)):
            total[j, k] = first[j, k] + second[j, k] + weight * (step[j] * step[k])
    return total


@kernel
def _add_probe_products(centred: np.ndarray, probes: np.ndarray, out: np.ndarray) -> None:
    # Four rows share each load of a probe and each update of the result.
    p, q, out_p, out_q = probes[0], probes[1], out[0], out[1]
    last, zeros = len(centred) - 1, np.zeros(len(p), centred.dtype)
    for i in range(0, len(centred), 4):
        a = centred[i]
        b = centred[i + 1] if i + 1 <= last else zeros
        c = centred[i + 2] if i + 2 <= last else zeros
        d = centred[i + 3] if i + 3 <= last else zeros
        ap = bp = cp = dp = aq = bq = cq = dq = 0.0
        for j in range(len(p)):
            ap, bp, cp, dp = ap + a[j] * p[j], bp + b[j] * p[j], cp + c[j] * p[j], dp + d[j] * p[j]
            aq, bq, cq, dq = aq + a[j] * q[j], bq + b[j] * q[j], cq + c[j] * q[j], dq + d[j] * q[j]
        for j in range(len(p)):
            to_p = ap * a[j] + bp * b[j] + cp * c[j] + dp * d[j]
            to_q = aq * a[j] + bq * b[j] + cq * c[j] + dq * d[j]
            out_p[j] += to_p
            out_q[j] += to_q
