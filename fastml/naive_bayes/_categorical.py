"""Naive Bayes for features that each take one of a few values."""

import numpy as np
from sklearn.utils import Tags

from fastml._bayes import Link
from fastml._data.rows import Block, Rows
from fastml._ext.counts import count_categories, highest_codes, score_categories
from fastml._memory import require_memory
from fastml._params import ARRAY_LIKE, NON_NEGATIVE, NONE, integer
from fastml._typing import Array, Data
from fastml.naive_bayes._discrete import DiscreteNB, finite_logs, log_shares

TABLE_COPIES = 5  # the counts, their logs, and the forms of both that the kernels use


class CategoricalNB(DiscreteNB):
    """Naive Bayes in which each class rolls a die of its own for each feature.

    X holds codes 0, 1, 2, ..., as from ``OrdinalEncoder``; fractions are dropped. When
    predicting, a code above all that the feature had in training counts as no evidence.

    Parameters
    ----------
    alpha : float, default=1.0
        Added to every count. 1 is Laplace smoothing.
    force_alpha : bool, default=True
        If False, an `alpha` below 1e-10 is raised to that, with a warning.
    fit_prior : bool, default=True
        Whether the priors are the classes' shares of the data, rather than equal.
    class_prior : array-like of shape (n_classes,), default=None
        Priors to use whatever the data.
    min_categories : int or array-like of shape (n_features,), default=None
        The least number of categories to allow for, in all features or in each.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_count_ : ndarray of shape (n_classes,)
        The total weight of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        log P(class).
    category_count_ : list of ndarray of shape (n_classes, n_categories)
        For each feature, the weight of the rows of each class in each category.
    feature_log_prob_ : list of ndarray of shape (n_classes, n_categories)
        For each feature, log P(category | class).
    n_categories_ : ndarray of shape (n_features,)
        Each feature's number of categories.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import CategoricalNB
    >>> model = CategoricalNB().fit([[0, 2], [0, 1], [1, 0], [1, 0]], ["a", "a", "b", "b"])
    >>> model.predict([[0, 1], [1, 0]]).tolist()
    ['a', 'b']
    """

    _rules = DiscreteNB._rules | {
        "alpha": NON_NEGATIVE,
        "min_categories": NONE | integer(1) | ARRAY_LIKE,
    }
    _accepts_sparse = False

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Data = None,
        min_categories: Data = None,
    ) -> None:
        super().__init__(
            alpha=alpha, force_alpha=force_alpha, fit_prior=fit_prior, class_prior=class_prior
        )
        self.min_categories = min_categories

    def _count(self, rows: Rows, resume: bool) -> None:
        n_classes = len(self.classes_)
        sizes = np.maximum(rows.reduce(_highest_codes, merge=_higher) // 1 + 1, self._least())
        if resume:
            sizes = np.maximum(sizes, self.n_categories_)
        require_memory(
            8 * TABLE_COPIES * n_classes * sizes.sum(),
            f"Counting {sizes.sum():.4g} categories in {n_classes} classes",
            "Number each feature's categories from 0, as OrdinalEncoder does.",
        )
        self.n_categories_: Array = sizes.astype(np.int64)
        table = rows.reduce(_category_counts, n_classes, self.n_categories_)
        ends = np.cumsum(self.n_categories_ + 1).tolist()
        counts = [table[:, start : end - 1] for start, end in zip([0, *ends], ends)]
        for new, earlier in zip(counts, self.category_count_ if resume else []):
            new[:, : earlier.shape[1]] += earlier
        self.category_count_: list[Array] = counts

    def _least(self) -> Array:
        least = np.asarray(1 if self.min_categories is None else self.min_categories)
        if least.dtype.kind not in "iu" or least.shape not in ((), (self.n_features_in_,)):
            raise ValueError(
                f"min_categories must be an integer, or {self.n_features_in_} of them: one for "
                "each feature."
            )
        return least

    def _smooth(self, alpha: Array) -> list[Array]:
        return [log_shares(counts + alpha) for counts in self.category_count_]

    def _scores(self, X: Data, link: Link) -> Array:
        X = self._features(X)
        return score_categories(X, *self._cached("table", self._table), link)

    def _table(self) -> tuple[Array, Array, Array]:
        """The sizes, the log probabilities of each slot, and the priors."""
        no_evidence = np.zeros((len(self.classes_), 1))
        slots = np.hstack([part for logs in self.feature_log_prob_ for part in (logs, no_evidence)])
        sizes = np.array([np.shape(logs)[1] for logs in self.feature_log_prob_])
        return sizes, finite_logs(slots).T, np.array(self.class_log_prior_, np.float64)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        return tags


def _highest_codes(block: Block) -> Array:
    return highest_codes(block.X, block.weight)


def _higher(left: Array, right: Array) -> Array:
    return np.maximum(left, right)


def _category_counts(block: Block, n_classes: int, sizes: Array) -> Array:
    return count_categories(block.X, block.y, block.weight, n_classes, sizes)
