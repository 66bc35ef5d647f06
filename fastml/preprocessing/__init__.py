"""Scaling and polynomial features."""

from fastml._namespace import publish
from fastml.preprocessing._min_max_scaler import MinMaxScaler
from fastml.preprocessing._polynomial import PolynomialFeatures
from fastml.preprocessing._standard_scaler import StandardScaler

__all__ = ["MinMaxScaler", "PolynomialFeatures", "StandardScaler"]
__getattr__ = publish(__name__)
