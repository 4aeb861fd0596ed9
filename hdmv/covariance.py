"""Covariance and precision estimators for data of any size (thesis 2.5).

Pass one as ``covariance=`` to any whitening or quadratic distance.
"""

from hdmv.estimators.covariance import (
    OAS,
    BandedCovariance,
    BandedPrecision,
    EmpiricalCovariance,
    LedoitWolf,
    ShrunkCovariance,
    SparsePrecision,
    TaperedCovariance,
    ThresholdedCovariance,
)

__all__ = [
    "OAS",
    "BandedCovariance",
    "BandedPrecision",
    "EmpiricalCovariance",
    "LedoitWolf",
    "ShrunkCovariance",
    "SparsePrecision",
    "TaperedCovariance",
    "ThresholdedCovariance",
]
