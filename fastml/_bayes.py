"""Prediction for classifiers that apply Bayes' rule."""

from abc import ABC, abstractmethod
from typing import Literal

from fastml._base import Estimator, rowwise
from fastml._scoring import ClassifierMixin
from fastml._typing import Array, Data

Link = Literal["identity", "argmax", "softmax", "log_softmax"]


class BayesClassifier(ClassifierMixin, Estimator, ABC):
    """A classifier defined by the joint probability of a row and a class."""

    @abstractmethod
    def _scores(self, X: Data, link: Link) -> Array:
        """`link` of log P(row, class), for X as the user passed it; "argmax" gives indices."""

    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples,)
            The most probable class.
        """
        winners = self._scores(X, "argmax")
        return self.classes_.take(winners)

    @rowwise
    def predict_proba(self, X: Data) -> Array:
        """Apply Bayes' rule to each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            P(class | row), in the order of ``classes_``.
        """
        return self._scores(X, "softmax")

    @rowwise
    def predict_log_proba(self, X: Data) -> Array:
        """Apply Bayes' rule to each row in logarithms, which do not underflow.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            log P(class | row), in the order of ``classes_``.
        """
        return self._scores(X, "log_softmax")

    @rowwise
    def predict_joint_log_proba(self, X: Data) -> Array:
        """Score each row under each class, before normalising.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to score.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            log P(class) + log P(row | class), in the order of ``classes_``.
        """
        return self._scores(X, "identity")
