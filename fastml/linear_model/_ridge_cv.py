"""Ridge regression with the penalty chosen by cross-validation."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from fastml._base import fitting
from fastml._data.rows import Block, MemoryRows
from fastml._data.targets import as_floats
from fastml._params import ARRAY_LIKE, BOOLEAN, CALLABLE, CV, NONE, POSITIVE, instance_of, one_of
from fastml._scoring import RegressorMixin
from fastml._solvers.least_squares.leave_one_out.errors import leave_one_out
from fastml._solvers.least_squares.problem import LeastSquares
from fastml._typing import Array, Data
from fastml.linear_model._least_squares import SumOfSquaresRegressor
from fastml.linear_model._regressor import target_shape
from fastml.linear_model._ridge import Ridge


class RidgeCV(SumOfSquaresRegressor):
    """:class:`Ridge` with `alpha` chosen by cross-validation, by default leave-one-out.

    Leave-one-out is exact, and costs about two fits however many alphas there are. It leaves
    out a row with all of its weight.

    Parameters
    ----------
    alphas : array-like of shape (n_alphas,), default=(0.1, 1.0, 10.0)
        The penalties to try. Leave-one-out needs them positive.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    scoring : str or callable, default=None
        A scorer. None is the negative mean squared error for leave-one-out, and R² for folds.
    cv : int, splitter or iterable, default=None
        The folds, or None for leave-one-out.
    store_cv_results : bool, default=False
        Whether leave-one-out keeps ``cv_results_``.
    alpha_per_target : bool, default=False
        Whether leave-one-out chooses a penalty for each target.
    gcv_mode : {"auto", "svd", "eigen"}, default=None
        Accepted as in scikit-learn. The fastest accurate route is taken.

    Attributes
    ----------
    alpha_ : float or ndarray of shape (n_targets,)
        The chosen penalty.
    best_score_ : float or ndarray of shape (n_targets,)
        Its score.
    cv_results_ : ndarray of shape (n_samples, n_alphas) or (n_samples, n_targets, n_alphas)
        Each left-out row's weighted squared error or, with `scoring`, its prediction.
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept, or 0.0 if none is fitted.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import RidgeCV
    >>> RidgeCV().fit([[1], [2], [3], [4], [5]], [10, 20, 28, 42, 50]).alpha_
    0.1
    """

    _rules = {
        "alphas": ARRAY_LIKE | POSITIVE,
        "fit_intercept": BOOLEAN,
        "scoring": NONE | instance_of(str) | CALLABLE,
        "cv": CV,
        "gcv_mode": NONE | one_of("auto", "svd", "eigen"),
        "store_cv_results": BOOLEAN,
        "alpha_per_target": BOOLEAN,
    }

    def __init__(
        self,
        alphas: Data = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None, groups: Data = None) -> Self:
        """Choose the penalty, then fit on all rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight, in fitting and in scoring.
        groups : array-like of shape (n_samples,), default=None
            Passed to the splitter.

        Returns
        -------
        self
            The fitted estimator.
        """
        alphas = self._candidates()
        rows = self._regression_rows(X, y, sample_weight, multi_output=True)
        shape = target_shape(rows)
        problem = LeastSquares(rows, math.prod(shape), self.fit_intercept)
        self.__dict__.pop("cv_results_", None)
        if self.cv is None:
            scores = self._leave_one_out_scores(problem, alphas)
        else:
            block = rows.local("RidgeCV with folds", "Use cv=None")
            scores = self._fold_scores(block, groups, problem.n_targets, alphas)[None]
        if np.isnan(scores).all(axis=1).any():
            raise ValueError("Every alpha scored NaN. The folds may be too small for the scorer.")
        best = np.nanargmax(scores, axis=1)
        alpha, score = alphas[best], np.nanmax(scores, axis=1)
        self.alpha_, self.best_score_ = (
            (alpha, score) if len(best) > 1 else (alpha.item(), score.item())
        )
        solution = problem.solve(self._alphas(problem.n_targets))
        self.__dict__.update(self._attributes(solution, shape, rows.dtype))
        return self

    def _candidates(self) -> Array:
        alphas = as_floats(self.alphas, "alphas").ravel()
        if not alphas.size or alphas.min() < 0 or (self.cv is None and alphas.min() == 0):
            raise ValueError(f"alphas must be positive, or zero with folds. Got {self.alphas!r}.")
        if self.cv is not None and (self.store_cv_results or self.alpha_per_target):
            raise ValueError("store_cv_results and alpha_per_target need leave-one-out: cv=None.")
        return alphas

    def _alphas(self, n_targets: int) -> Array:
        return np.zeros(n_targets) + self.alpha_

    def _leave_one_out_scores(self, problem: LeastSquares, alphas: Array) -> Array:
        """Of shape (n_targets, n_alphas) if each target chooses, and otherwise (1, n_alphas)."""
        n_rows = problem.rows.count_weighted()
        if n_rows < 2:
            raise ValueError("Leave-one-out needs two rows that have weight, but got 1 sample.")
        if self.scoring is None and not self.store_cv_results:
            squares = leave_one_out(problem, alphas, each_row=False)
        else:
            block, errors = problem.block, leave_one_out(problem, alphas, each_row=True)
            if self.scoring is not None:
                return self._score_predictions(block, block.y.reshape(len(errors), -1, 1) - errors)
            errors *= errors if block.weight is None else errors * block.weight[:, None, None]
            self._store(errors, block)
            squares = errors.sum(axis=0)
        return (squares if self.alpha_per_target else squares.mean(axis=0, keepdims=True)) / -n_rows

    def _score_predictions(self, block: Block, predictions: Array) -> Array:
        self._store(predictions, block)
        scorer, echo = check_scoring(self, self.scoring), _Echo()
        if self.alpha_per_target:
            pairs = zip(predictions.transpose(1, 0, 2), block.y.reshape(block.n_rows, -1).T)
        else:
            pairs = zip([predictions.reshape(*block.y.shape, -1)], [block.y])
        return np.array(
            [
                [
                    _score(scorer, echo, Block(one, y, block.weight))
                    for one in np.moveaxis(each, -1, 0)
                ]
                for each, y in pairs
            ]
        )

    def _store(self, results: Array, block: Block) -> None:
        if self.store_cv_results:
            self.cv_results_ = results.reshape(*block.y.shape, -1).astype(block.X.dtype, copy=False)

    def _fold_scores(self, block: Block, groups: Data, n_targets: int, alphas: Array) -> Array:
        """The mean score of each alpha. All of them share a fold's passes."""
        model, scores = Ridge(fit_intercept=self.fit_intercept), []
        model.n_features_in_ = self.n_features_in_
        scorer = check_scoring(model, self.scoring)
        for train, test in check_cv(self.cv).split(block.X, block.y, groups):
            rows, held_out = MemoryRows(block.select(train)), block.select(test)
            if not (rows.total_weight and held_out.n_rows):
                raise ValueError("A fold has no rows to test on, or no weight to train on.")
            problem = LeastSquares(rows, n_targets, self.fit_intercept)
            for alpha in alphas:
                solution = problem.solve(np.full(n_targets, alpha))
                model.__dict__.update(self._attributes(solution, block.y.shape[1:], np.float64))
                scores.append(_score(scorer, model.set_params(alpha=alpha), held_out))
        if not scores:
            raise ValueError("cv gave no folds.")
        return np.reshape(scores, (-1, len(alphas))).mean(axis=0)


class _Echo(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that already exist."""

    def predict(self, X: Array) -> Array:
        return X


def _score(scorer: Any, model: Any, block: Block) -> float:
    weights = {} if block.weight is None else {"sample_weight": block.weight}
    return float(scorer(model, block.X, block.y, **weights))
