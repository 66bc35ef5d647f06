"""What a fitted Gaussian mixture can do."""

import math
from typing import Any

import numpy as np
from sklearn.base import DensityMixin

from fastml._base import Estimator, rowwise
from fastml._data.features import FLOAT32
from fastml._data.rows import Block
from fastml._ext.gaussians import evaluate
from fastml._generative import sampler
from fastml._solvers.gaussians import Gaussians, draw, weighted_gaussians
from fastml._typing import Array, Data, Seed


class MixtureDensity(DensityMixin, Estimator):
    """Reads the fitted arrays on every call, so edits to them take effect."""

    covariance_type: str
    random_state: Seed
    weights_: Array
    means_: Array
    covariances_: Array
    precisions_cholesky_: Array

    @rowwise
    def predict(self, X: Data) -> Array:
        """Find the component most likely to have produced each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to assign.

        Returns
        -------
        ndarray of shape (n_samples,)
            Component indices.
        """
        return self._evaluate(X, "argmax")

    @rowwise
    def predict_proba(self, X: Data) -> Array:
        """Find each component's responsibility for each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to assign.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            P(component | row).
        """
        return self._evaluate(X, "softmax")

    @rowwise
    def score_samples(self, X: Data) -> Array:
        """Find the mixture's log density at each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to score.

        Returns
        -------
        ndarray of shape (n_samples,)
            Log densities.
        """
        return self._evaluate(X, "log_sum_exp")

    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """Find the mean log density.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to score.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        float
            Higher is better.
        """
        log_likelihood, n_samples = self._log_likelihood(X, sample_weight)
        return log_likelihood / n_samples

    def aic(self, X: Data, sample_weight: Data = None) -> float:
        """Compute Akaike's information criterion.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        float
            Lower is better.
        """
        return -2 * self._log_likelihood(X, sample_weight)[0] + 2 * self._n_parameters()

    def bic(self, X: Data, sample_weight: Data = None) -> float:
        """Compute the Bayesian information criterion.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        float
            Lower is better.
        """
        log_likelihood, n_samples = self._log_likelihood(X, sample_weight)
        return -2 * log_likelihood + math.log(n_samples) * self._n_parameters()

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> tuple[Array, Array]:
        """Draw rows from the mixture, grouped by component.

        Parameters
        ----------
        n_samples : int, default=1
            Number of rows.
        random_state : int, RandomState, Generator or None, default=None
            By default, the estimator's own.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
            The rows.
        y : ndarray of shape (n_samples,)
            The component that each came from.
        """
        rng = sampler(self, n_samples, self.random_state if random_state is None else random_state)
        k, d = np.shape(self.means_)
        counts = rng.multinomial(n_samples, self.weights_ / np.sum(self.weights_))
        codes = np.repeat(np.arange(k), counts)
        if self.covariance_type in ("full", "tied"):
            roots = np.broadcast_to(np.linalg.cholesky(self.covariances_, upper=True), (k, d, d))
        else:
            roots = np.sqrt(self.covariances_).reshape(k, -1)
        return draw(self.means_, roots, codes, rng), codes

    def _check_fitted(self) -> None:
        if "precisions_cholesky_" not in self.__dict__:  # a mixture may be written by hand
            super()._check_fitted()

    def _whiteners(self) -> Array:
        factors = np.asarray(self.precisions_cholesky_)
        return factors.mT if self.covariance_type in ("full", "tied") else factors

    def _gaussians(self) -> Gaussians:
        form = self.covariance_type
        return weighted_gaussians(form, self.weights_, self.means_, self._whiteners())

    def _evaluate(self, X: Data, link: Any) -> Array:
        X = self._features(X)
        return evaluate(X, self._gaussians(), link, X.dtype == FLOAT32)

    def _log_likelihood(self, X: Data, sample_weight: Data) -> tuple[float, float]:
        """The sum of the log densities, and that of the weights."""
        self._check_fitted()
        rows = self._plain_rows(X, sample_weight, reset=False)
        return rows.reduce(_block_log_likelihood, self._gaussians()), rows.total_weight

    def _n_parameters(self) -> int:
        k, d = np.shape(self.means_)
        triangle = d * (d + 1) // 2
        spread = {"full": k * triangle, "tied": triangle, "diag": k * d, "spherical": k}
        return k - 1 + k * d + spread[self.covariance_type]


def _block_log_likelihood(block: Block, gaussians: Gaussians) -> float:
    densities = evaluate(block.X, gaussians, "log_sum_exp")
    return float((densities if block.weight is None else densities * block.weight).sum())
