"""Centred products of each column of one block with the same column of another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hdmv.kernels.jit import strict_kernel
from hdmv.kernels.tiles import tile_rows, tiles


@dataclass(frozen=True, eq=False)
class PairedMoments:
    """Sums about the means, one for each column. ``a + b`` gives those of both sets of rows."""

    n: int
    first_mean: np.ndarray
    second_mean: np.ndarray
    first_squares: np.ndarray
    products: np.ndarray

    def covariances(self) -> np.ndarray:
        """Give the covariance of each pair of columns, with ddof 1."""
        return self.products / (self.n - 1)

    def __add__(self, other: PairedMoments) -> PairedMoments:
        if not (self.n and other.n):
            return self if self.n else other
        n = self.n + other.n
        first, second = other.first_mean - self.first_mean, other.second_mean - self.second_mean
        share = other.n / n
        return PairedMoments(
            n,
            self.first_mean + first * share,
            self.second_mean + second * share,
            self.first_squares + other.first_squares + first * first * (self.n * share),
            self.products + other.products + first * second * (self.n * share),
        )


def paired_moments(first: np.ndarray, second: np.ndarray) -> PairedMoments:
    """Summarise two finite blocks of the same shape, in float64."""
    sums, size, seen = np.zeros((4, first.shape[1])), tile_rows(first), 0
    for (_, left), (_, right) in zip(tiles(first, size), tiles(second, size), strict=True):
        _welford(left, right, seen, sums)
        seen += len(left)
    return PairedMoments(seen, *sums)


@strict_kernel
def _welford(left: np.ndarray, right: np.ndarray, seen: int, sums: np.ndarray) -> None:
    left_mean, right_mean, squares, products = sums[0], sums[1], sums[2], sums[3]
    for i in range(len(left)):
        share = 1.0 / (seen + i + 1)
        for j in range(left.shape[1]):
            step = left[i, j] - left_mean[j]
            left_mean[j] += step * share
            right_mean[j] += (right[i, j] - right_mean[j]) * share
            squares[j] += step * (left[i, j] - left_mean[j])
            products[j] += step * (right[i, j] - right_mean[j])
