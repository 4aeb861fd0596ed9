"""Moments with the fourth power of the rows' lengths, which Ledoit-Wolf shrinkage needs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hdmv.kernels.jit import kernel
from hdmv.kernels.moments import Moments, block_moments
from hdmv.kernels.tiles import tiles


@dataclass(frozen=True, eq=False)
class RadialMoments(Moments):
    """Moments that merge with the sums of ``|y|^2 y`` and ``|y|^4``.

    Here ``y`` is a centred row over ``scale``, or the centred row itself if that is None.
    """

    third: np.ndarray = field(repr=False)
    fourth: float = field(repr=False)
    scale: np.ndarray | None = field(repr=False)

    def __add__(self, other: Moments) -> Moments:
        total = super().__add__(other)
        if not (isinstance(other, RadialMoments) and self.n and other.n):
            return total
        (third, fourth), (more_third, more_fourth) = (p._about(total.mean) for p in (self, other))
        return RadialMoments(
            **vars(total), third=third + more_third, fourth=fourth + more_fourth, scale=self.scale
        )

    def _about(self, centre: np.ndarray) -> tuple[np.ndarray, float]:
        scale = 1.0 if self.scale is None else self.scale
        step = (self.mean - centre) / scale
        pulled, length = self.scatter @ (step / scale) / scale, step @ step
        second = np.sum(self.scatter.diagonal() / scale**2)
        third = self.third + 2 * pulled + (second + self.n * length) * step
        crossed = 4 * step @ (self.third + pulled) + length * (2 * second + self.n * length)
        return third, float(self.fourth + crossed)


@dataclass(frozen=True, eq=False)
class RadialSummary:
    """The block function that gives `RadialMoments`."""

    scale: np.ndarray | None = None
    checks_values = True

    def __call__(self, block: np.ndarray) -> RadialMoments:
        moments, third = block_moments(block), np.zeros(block.shape[1])
        factors = np.ones(len(third)) if self.scale is None else 1 / self.scale
        fourth = sum(_add_powers(tile, moments.mean, factors, third) for _, tile in tiles(block))
        return RadialMoments(**vars(moments), third=third, fourth=fourth, scale=self.scale)


@kernel
def _add_powers(
    tile: np.ndarray, mean: np.ndarray, factors: np.ndarray, third: np.ndarray
) -> float:
    fourth, centred = 0.0, np.empty(len(mean))
    for i in range(len(tile)):
        length = 0.0
        for j in range(len(mean)):
            centred[j] = (tile[i, j] - mean[j]) * factors[j]
            length += centred[j] * centred[j]
        for j in range(len(mean)):
            third[j] += length * centred[j]
        fourth += length * length
    return fourth
