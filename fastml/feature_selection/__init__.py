"""Scores and filters for columns."""

from fastml._namespace import publish
from fastml.feature_selection._scores import chi2, f_classif, f_regression
from fastml.feature_selection._variance_threshold import VarianceThreshold

__all__ = ["VarianceThreshold", "chi2", "f_classif", "f_regression"]
__getattr__ = publish(__name__)
