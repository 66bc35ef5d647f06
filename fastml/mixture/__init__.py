"""Gaussian mixtures."""

from fastml._namespace import publish
from fastml.mixture._gaussian_mixture import GaussianMixture

__all__ = ["GaussianMixture"]
__getattr__ = publish(__name__)
