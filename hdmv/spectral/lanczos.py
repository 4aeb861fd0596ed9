"""Block Lanczos: eigenpairs and quadrature rules from products with a covariance alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from hdmv.storable import Storable

# Next to the largest eigenvalue, anything below this is the rounding of the products.
_NEGLIGIBLE = 1e-12
# Ritz values that agree this closely may stand for any number of eigenvalues.
_TIED = 1e-6


class Ritz(NamedTuple):
    """Non-zero Ritz values in falling order, with their vectors in the Lanczos basis."""

    values: np.ndarray
    coordinates: np.ndarray
    #: Column i is what the covariance adds to vector i outside the basis.
    remainders: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        """How far each value can be from an eigenvalue."""
        return np.hypot.reduce(self.remainders, axis=0, initial=0.0)


@dataclass(frozen=True, eq=False)
class Quadrature(Storable):
    """Two rules for sums over the non-zero eigenvalues that are not deflated.

    Each has a weight for every node and probe. Both are exact for low powers. For the root, the
    logarithm and their like, the Gauss rule errs to one side and the Gauss-Radau rule, which has
    a node at zero, to the other.
    """

    nodes: np.ndarray
    gauss: np.ndarray
    radau: np.ndarray

    def gauss_share(self, count: float) -> float:
        """Give the mixture of the rules that comes nearest to ``count`` non-zero eigenvalues."""
        most, least = self.gauss.sum(axis=0).mean(), self.radau.sum(axis=0).mean()
        return float(np.clip((count - least) / (most - least), 0, 1)) if most > least else 1.0

    def weights(self, gauss_share: float) -> np.ndarray:
        """Give a mixture's weights, of shape (nodes, probes)."""
        return gauss_share * self.gauss + (1 - gauss_share) * self.radau

    def errors(self, values: np.ndarray, gauss_share: float) -> tuple[float, float]:
        """Give the probes' standard error for a sum of ``values``, and its truncation bound."""
        samples = values @ self.weights(gauss_share)
        sampling = samples.std(ddof=1) / np.sqrt(len(samples))
        gap = abs((values @ (self.gauss - self.radau)).mean())
        return float(sampling), float(gap * max(gauss_share, 1 - gauss_share))


def standard_error(sampling: float, truncation: float) -> float:
    """Join the two errors of a quadrature, so that twice the result covers the bound."""
    return float(np.hypot(sampling, truncation / 2))


class Lanczos:
    """A block Krylov space, fully reorthogonalised. Vectors are rows.

    Parameters
    ----------
    product : callable
        Multiplies rows by the covariance.
    probes : ndarray of shape (b, d)
        Zero in the constant columns, and only there.
    capacity : int
        The most vectors to hold: one block more than there are steps.
    floor : ndarray of shape (d,)
        Each column's share of the eigenvalues that count as zero.
    """

    def __init__(
        self,
        product: Callable[[np.ndarray], np.ndarray],
        probes: np.ndarray,
        capacity: int,
        floor: np.ndarray,
    ) -> None:
        self.product, self.floor, self.n_probes = product, floor, len(probes)
        self.constant = np.flatnonzero(probes[0] == 0)
        self.dimension = probes.shape[1] - len(self.constant)
        capacity = min(capacity, self.dimension)
        self.basis = np.empty((capacity, probes.shape[1]))
        self.projected = np.zeros((capacity, capacity))
        #: The products of ``basis[:size]`` are known, and ``basis[size:end]`` is the next block.
        self.size = self.end = self.steps = 0
        self.start = self._extend(probes, float(np.linalg.norm(probes[0])))

    @property
    def exhausted(self) -> bool:
        """Whether the space is invariant, so that further steps would add nothing."""
        return self.size == self.end

    @property
    def is_full(self) -> bool:
        """Whether another step needs a `restart` first."""
        return min(2 * self.end - self.size, self.dimension) > len(self.basis)

    def advance(self, steps: int) -> Ritz:
        """Go on to this many steps in all, unless the space is exhausted sooner."""
        while self.steps < steps and not self.exhausted:
            self._step()
        return self._ritz()

    def _step(self) -> None:
        """Add a block, at the cost of one product."""
        block, known = slice(self.size, self.end), self.basis[: self.end]
        image = np.ascontiguousarray(self.product(self.basis[block]))
        self.projected[: self.end, block] = overlaps = known @ image.T
        image -= overlaps.T @ known
        self.size, self.steps = self.end, self.steps + 1
        coupling = self._extend(image, float(np.abs(self.projected).max()))
        self.projected[self.size : self.end, block] = coupling

    def _extend(self, rows: np.ndarray, magnitude: float) -> np.ndarray:
        """Append the directions that ``rows`` span, and give their coordinates in them."""
        frame, triangle = scipy.linalg.qr(rows.T, mode="economic", check_finite=False)
        rotation, lengths, _ = np.linalg.svd(triangle, full_matrices=False)
        count = min(int((lengths > _NEGLIGIBLE * magnitude).sum()), len(self.basis) - self.end)
        new, known = rotation[:, :count].T @ frame.T, self.basis[: self.end]
        # Normalising a short direction magnifies what rounding left of the earlier ones.
        new -= (new @ known.T) @ known
        new[:, self.constant] = 0
        added = self.basis[self.end : self.end + count]
        np.matmul(np.linalg.inv(np.linalg.cholesky(new @ new.T)), new, out=added)
        self.end += count
        return added @ rows.T

    def _ritz(self) -> Ritz:
        """Give the best eigenpairs that the space holds."""
        values, coordinates = np.linalg.eigh(self.projected[: self.size, : self.size], "U")
        is_real = values > _NEGLIGIBLE * values[-1]
        for i in np.flatnonzero(is_real & (values < self.floor.max())):
            is_real[i] = values[i] > (coordinates[:, i] @ self.basis[: self.size]) ** 2 @ self.floor
        is_real[-1] = True
        kept = np.flatnonzero(is_real)[::-1]
        coordinates = coordinates[:, kept]
        remainders = self.projected[self.size : self.end, : self.size] @ coordinates
        return Ritz(values[kept], coordinates, remainders)

    def vectors(self, ritz: Ritz, count: int) -> np.ndarray:
        """Give the leading Ritz vectors as columns, each with its largest entry positive."""
        rows = ritz.coordinates[:, :count].T @ self.basis[: self.size]
        for row in rows:
            row *= np.sign(row[np.abs(row).argmax()])
        return rows.T

    def restart(self, ritz: Ritz, count: int) -> None:
        """Shrink the space to its leading Ritz vectors. This ends its use for quadrature."""
        count, waiting = min(count, len(ritz.values)), self.end - self.size
        self.basis[:count] = ritz.coordinates[:, :count].T @ self.basis[: self.size]
        self.basis[count : count + waiting] = self.basis[self.size : self.end]
        self.projected[:] = 0
        self.projected[:count, :count] = np.diag(ritz.values[:count])
        self.size, self.end = count, count + waiting

    def n_converged(self, ritz: Ritz, tolerance: float) -> int:
        """Count the leading pairs that each stand for one eigenvalue.

        A block finds no more copies of an eigenvalue than it has probes. So a residual counts as
        small only beside the spread of that many Ritz values.
        """
        values = ritz.values
        if self.size == self.dimension:
            return len(values)
        spreads = values - np.append(values, np.zeros(self.n_probes))[self.n_probes - 1 : -1]
        converged = (ritz.residuals <= tolerance * spreads) & (spreads > _TIED * values)
        return int(np.append(converged, False).argmin())

    def quadrature(self, ritz: Ritz, n_deflated: int) -> Quadrature:
        """Give the rules for all but the leading eigenvalues."""
        values, roots = ritz.values[n_deflated:], np.sqrt(ritz.values[n_deflated:])
        probes = ritz.coordinates[: len(self.start), n_deflated:].T @ self.start
        # The Radau rule is the spectrum of the Nystrom approximation from the same products.
        factor = np.vstack([np.diag(roots), ritz.remainders[:, n_deflated:] / roots])
        axes, radau_roots, _ = np.linalg.svd(factor, full_matrices=False)
        nodes, absent = np.append(values, radau_roots**2), np.zeros_like(probes)
        gauss = np.vstack([probes**2, absent])
        radau = np.vstack([absent, (axes[: len(values)].T @ probes) ** 2])
        order = np.argsort(-nodes, kind="stable")
        return Quadrature(nodes[order], gauss[order], radau[order])
