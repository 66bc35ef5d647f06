"""Plots that scikit-learn lacks, in its ``Display`` convention. They need matplotlib."""

from fastml._namespace import publish
from fastml.plot._components import ExplainedVarianceDisplay, FactorLoadingsDisplay
from fastml.plot._plane import ClusterDisplay, SVMBoundaryDisplay
from fastml.plot._training import (
    LossCurveDisplay,
    MarginViolationsDisplay,
    RegularizationPathDisplay,
)

__all__ = [
    "ClusterDisplay",
    "ExplainedVarianceDisplay",
    "FactorLoadingsDisplay",
    "LossCurveDisplay",
    "MarginViolationsDisplay",
    "RegularizationPathDisplay",
    "SVMBoundaryDisplay",
]
__getattr__ = publish(__name__)
