"""What the scalers share."""

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._base import Estimator
from fastml._data.features import as_features
from fastml._typing import Array, Data, Matrix


class Scaler(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """A map of each column by itself, which ignores NaN when fitting and passes it through."""

    def _scaled_features(self, X: Data) -> Matrix:
        """X for ``inverse_transform``, which need not have the names seen in ``fit``."""
        self._check_fitted()
        X = as_features(X, sparse=self._accepts_sparse)
        if X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return X

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def safe_divisor(spread: Array, level: Array) -> Array:
    """The spread, or 1 for a column whose values differ by no more than their last bit."""
    return np.where(spread <= np.finfo(np.float64).eps * np.abs(level), 1.0, spread)
