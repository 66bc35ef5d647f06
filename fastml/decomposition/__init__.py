"""Principal components and factor analysis."""

from fastml._namespace import publish
from fastml.decomposition._factor_analysis import FactorAnalysis
from fastml.decomposition._pca import PCA

__all__ = ["PCA", "FactorAnalysis"]
__getattr__ = publish(__name__)
