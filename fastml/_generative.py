"""What classifiers that model P(class) and P(row | class) share: priors and sampling."""

import warnings
from abc import ABC, abstractmethod

import numpy as np

from fastml._base import Estimator
from fastml._data.targets import as_floats
from fastml._params import integer, seed_from
from fastml._typing import Array, Data, Seed

PRIORS_TOLERANCE = 1e-5  # on their sum, so that priors in float32 pass


def class_priors(priors: Data, totals: Array, *, renormalise: bool) -> Array:
    """The user's priors, or by default each class's share of the weight."""
    if priors is None:
        return totals / totals.sum()
    priors = as_floats(priors, "priors")
    if priors.shape != totals.shape:
        raise ValueError(f"Number of priors must match the number of classes, {len(totals)}.")
    if priors.min() < 0 or not priors.any():
        raise ValueError("The priors must be non-negative, and not all zero.")
    if abs(priors.sum() - 1) > PRIORS_TOLERANCE:
        if not renormalise:
            raise ValueError("The sum of the priors should be 1.")
        warnings.warn("The priors do not sum to 1, so they are rescaled.", stacklevel=2)
    return priors / priors.sum()


def sampler(model: Estimator, n_samples: int, random_state: Seed) -> np.random.Generator:
    """Check the arguments of a ``sample`` method, and make its generator."""
    model._check_fitted()
    integer(1).check("n_samples", n_samples, f"{type(model).__name__}.sample")
    return np.random.default_rng(seed_from(random_state))


class SamplingMixin(Estimator, ABC):
    @abstractmethod
    def _class_shares(self) -> Array:
        """Numbers in proportion to the classes' probabilities."""

    @abstractmethod
    def _draw(self, codes: Array, rng: np.random.Generator) -> Array:
        """One row from each of these classes."""

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Draw labelled rows from the fitted model: a class by its prior, then a row from it.

        Parameters
        ----------
        n_samples : int, default=1
            Number of rows.
        random_state : int, RandomState, Generator or None, default=None
            Pass an int to draw the same rows every time.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
            The rows.
        y : ndarray of shape (n_samples,)
            Their classes.
        """
        rng = sampler(self, n_samples, random_state)
        shares = self._class_shares()
        codes = rng.choice(len(self.classes_), n_samples, p=shares / shares.sum())
        return self._draw(codes, rng), self.classes_.take(codes)
