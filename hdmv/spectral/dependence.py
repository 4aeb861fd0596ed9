"""Find the columns that are combinations of others."""

from __future__ import annotations

import numpy as np
from scipy.linalg import qr, solve_triangular

# Beside the largest coefficient in standard units, a smaller one is rounding.
_NEGLIGIBLE = 1e-4
_TILT = 1e-3


def dependent_columns(loadings: np.ndarray) -> dict[int, list[int]]:
    """Map columns that could be dropped at no loss to the columns that determine each.

    ``loadings`` (rank x d) turn white scores into the columns, none of which is constant.
    """
    rank, width = loadings.shape
    if rank == width:
        return {}
    units = loadings / np.linalg.norm(loadings, axis=0)
    # Pivoting finds a sound basis. The tilt favours early columns, as derived ones come last.
    order = qr(units * np.geomspace(1, _TILT, width), mode="r", pivoting=True)[1]
    triangle = qr(units[:, order], mode="r")[0]
    sizes = np.abs(solve_triangular(triangle[:, :rank], triangle[:, rank:]))
    found: dict[int, list[int]] = {}
    for column, size in zip(order[rank:], sizes.T, strict=True):
        found[int(column)] = sorted(order[:rank][size > _NEGLIGIBLE * size.max()].tolist())
    return dict(sorted(found.items()))
