"""Naive Bayes for counts, such as those of the words in a document."""

from typing import Any

from fastml._bayes import Link
from fastml._params import BOOLEAN
from fastml._typing import Array, Data
from fastml.naive_bayes._discrete import DiscreteNB, finite_logs, linear_scores, log_shares


class MultinomialNB(DiscreteNB):
    """Naive Bayes in which each class draws words from a distribution of its own.

    Parameters
    ----------
    alpha : float or array-like of shape (n_features,), default=1.0
        Added to every count. 1 is Laplace smoothing.
    force_alpha : bool, default=True
        If False, an `alpha` below 1e-10 is raised to that, with a warning.
    fit_prior : bool, default=True
        Whether the priors are the classes' shares of the data, rather than equal.
    class_prior : array-like of shape (n_classes,), default=None
        Priors to use whatever the data.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_count_ : ndarray of shape (n_classes,)
        The total weight of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        log P(class).
    feature_count_ : ndarray of shape (n_classes, n_features)
        The weighted sum of each column in each class.
    feature_log_prob_ : ndarray of shape (n_classes, n_features)
        log P(word | class).
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import MultinomialNB
    >>> model = MultinomialNB().fit([[3, 0, 1], [0, 2, 2]], ["spam", "ham"])
    >>> model.predict_proba([[1, 0, 0]]).round(2).tolist()
    [[0.2, 0.8]]
    """

    def _smooth(self, alpha: Array) -> Array:
        return log_shares(self.feature_count_ + alpha)

    def _scores(self, X: Data, link: Link) -> Array:
        X = self._features(X)
        weights = self._cached("weights", lambda: finite_logs(self.feature_log_prob_))
        return linear_scores(X, weights, self._bias(), link)

    def _bias(self) -> Array | None:
        return self.class_log_prior_


class ComplementNB(MultinomialNB):
    """Naive Bayes that picks the class whose rivals, taken together, explain a row worst.

    Every class's weights then rest on most of the data, which suits unbalanced classes. The
    priors play no part in the scores.

    Parameters
    ----------
    alpha : float or array-like of shape (n_features,), default=1.0
        Added to every count. 1 is Laplace smoothing.
    force_alpha : bool, default=True
        If False, an `alpha` below 1e-10 is raised to that, with a warning.
    fit_prior : bool, default=True
        Whether the priors are the classes' shares of the data, rather than equal.
    class_prior : array-like of shape (n_classes,), default=None
        Priors to use whatever the data.
    norm : bool, default=False
        Whether to scale each class's weights so that they sum to 1.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_count_ : ndarray of shape (n_classes,)
        The total weight of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        log P(class).
    feature_count_ : ndarray of shape (n_classes, n_features)
        The weighted sum of each column in each class.
    feature_all_ : ndarray of shape (n_features,)
        The same over all classes.
    feature_log_prob_ : ndarray of shape (n_classes, n_features)
        The weights: -log P(word | any other class), scaled if `norm` is set.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import ComplementNB
    >>> model = ComplementNB().fit([[3, 0, 1], [0, 2, 2]], ["spam", "ham"])
    >>> model.predict([[1, 0, 0]]).tolist()
    ['spam']
    """

    _rules = DiscreteNB._rules | {"norm": BOOLEAN}

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Data = None,
        norm: bool = False,
    ) -> None:
        super().__init__(
            alpha=alpha, force_alpha=force_alpha, fit_prior=fit_prior, class_prior=class_prior
        )
        self.norm = norm

    def _smooth(self, alpha: Array) -> Array:
        self.feature_all_ = self.feature_count_.sum(axis=0)
        elsewhere = self.feature_all_ - self.feature_count_
        elsewhere += alpha
        logs = log_shares(elsewhere)
        logs /= logs.sum(axis=1, keepdims=True) if self.norm else -1
        return logs

    def _bias(self) -> Array | None:
        return None
