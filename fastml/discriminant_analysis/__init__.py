"""Classifiers that model each class as a Gaussian."""

from fastml._namespace import publish
from fastml.discriminant_analysis._linear import LinearDiscriminantAnalysis
from fastml.discriminant_analysis._quadratic import QuadraticDiscriminantAnalysis

__all__ = ["LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis"]
__getattr__ = publish(__name__)
