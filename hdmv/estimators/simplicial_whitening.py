"""Whitening by the square root of the simplicial distance's matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from hdmv.estimators.base import check_count
from hdmv.estimators.whitening import BaseWhitening
from hdmv.io.source import Source
from hdmv.spectral.distances import simplicial_gains
from hdmv.spectral.gains import Gains


class SimplicialWhitening(BaseWhitening):
    """Partial whitening from the simplicial distance with delta = 2 (thesis 3.5.3).

    The output's variances add up to ``k``, and none is above 1. At the rank it is white.

    Parameters
    ----------
    k : int, default 3
        The dimension of the simplices, at most the rank of the data.
    standardize, ddof, covariance, route, memory, nan_policy, random_state
        As in `hdmv.Whitening`, which also lists the attributes.
    """

    def __init__(
        self,
        k: int = 3,
        *,
        standardize: bool = False,
        ddof: int = 1,
        covariance: Any = None,
        route: str = "auto",
        memory: int | str | None = None,
        nan_policy: str = "raise",
        random_state: Any = None,
    ) -> None:
        self.k = k
        self._share(standardize, ddof, covariance, route, memory, nan_policy, random_state)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("k", self.k)

    def _open_training(self, X: Any) -> Source:
        source = super()._open_training(X)
        if self.k > source.shape[1]:
            raise ValueError(
                f"k = {self.k} is more than the rank can be: the data have {source.shape[1]} "
                "feature(s). Use a smaller k."
            )
        return source

    def _gains_for(self, eigenvalues: np.ndarray, **spectrum: Any) -> Gains:
        gains = simplicial_gains(eigenvalues, self.k, spectrum.get("multiplicities"))
        return Gains(self.k * gains.values, self.k * gains.outside).roots()
