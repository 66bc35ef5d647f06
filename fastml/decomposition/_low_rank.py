"""What PCA and factor analysis share: both fit a Gaussian with a few directions of spread."""

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._base import Estimator, rowwise
from fastml._solvers.low_rank import LowRankGaussian
from fastml._typing import Array, Data


class LowRankModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """A transformer with ``components_``, whose subclass says which Gaussian they stand for."""

    components_: Array

    def _gaussian(self) -> LowRankGaussian:
        raise NotImplementedError

    def get_covariance(self) -> Array:
        """The covariance of the features under the model.

        Returns
        -------
        ndarray of shape (n_features, n_features)
        """
        self._check_fitted()
        return self._gaussian().covariance()

    def get_precision(self) -> Array:
        """The inverse of `get_covariance`, found without inverting it.

        Returns
        -------
        ndarray of shape (n_features, n_features)
        """
        self._check_fitted()
        return self._gaussian().precision()

    @rowwise
    def score_samples(self, X: Data) -> Array:
        """The log-density of each row under the model.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        X = self._features(X)
        return self._gaussian().log_density(X)

    def score(self, X: Data, y: Data = None) -> float:
        """The mean log-density of the rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored

        Returns
        -------
        float
        """
        return float(self.score_samples(X).mean())

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
