"""Linear support vector machines."""

from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._data.rows import Rows
from fastml._data.targets import with_class_weight
from fastml._iterative import IterativeEstimator
from fastml._linear import LinearClassifier, LinearRegressor, SparsifiableMixin
from fastml._params import (
    BOOLEAN,
    CLASS_WEIGHT,
    NON_NEGATIVE,
    POSITIVE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
)
from fastml._solvers.linear_svm import fit_linear_svm
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._typing import Data, Seed
from fastml.linear_model._objective import ObjectiveMixin
from fastml.svm._margins import MarginsMixin


class _LinearSVM(ObjectiveMixin, IterativeEstimator):
    _rules = {
        "dual": BOOLEAN | one_of("auto"),
        "tol": POSITIVE,
        "C": POSITIVE,
        "fit_intercept": BOOLEAN,
        "intercept_scaling": POSITIVE,
        "verbose": VERBOSE,
        "random_state": RANDOM_STATE,
        "max_iter": integer(0),
    }

    tol: float
    fit_intercept: bool
    max_iter: int

    def _solve(self, rows: Rows, n_scores: int, X: Data, y: Data) -> Self:
        def solve(progress: Progress) -> LinearFit:
            self.loss_curve_ = progress.losses
            return fit_linear_svm(
                rows,
                self._objective(),
                n_scores,
                fit_intercept=self.fit_intercept,
                tol=self.tol,
                max_iter=self.max_iter,
                progress=progress,
            )

        fit = self._iterate(solve, self._attributes, X, y)
        self.__dict__.update(self._attributes(fit))
        return self

    def _attributes(self, fit: LinearFit) -> dict[str, Any]:
        coef = np.ascontiguousarray(fit.coef)
        return {"coef_": coef, "intercept_": fit.intercept, "n_iter_": fit.n_iter}


class LinearSVC(MarginsMixin, SparsifiableMixin, LinearClassifier, _LinearSVM):
    """A linear support vector classifier.

    It minimises ``½‖w‖² + C * Σ loss``, or ``‖w‖₁ + C * Σ loss``, for each class against the rest.
    The intercept is free, so shifting X changes nothing else, and columns need no scaling.

    Parameters
    ----------
    penalty : {"l2", "l1"}, default="l2"
        "l1" sets some weights to zero.
    loss : {"squared_hinge", "hinge"}, default="squared_hinge"
        ``max(0, 1 - margin)``, squared or not.
    dual : "auto" or bool, default="auto"
        Ignored: the fastest method is chosen.
    tol : float, default=1e-4
        How far the objective may lie above the optimum, relatively: ``tol`` for the hinge, and
        ``tol / 100`` for its square.
    C : float, default=1.0
        Cost of the loss. A lower one gives a wider margin.
    multi_class : {"ovr"}, default="ovr"
        One class against the rest. "crammer_singer" is not available.
    fit_intercept : bool, default=True
        Whether to learn an intercept.
    intercept_scaling : float, default=1
        Ignored: the intercept is not penalised.
    class_weight : dict or "balanced", default=None
        Multiplies C for each class's rows. "balanced" gives all classes the same total.
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, default=None
        Ignored: the same data always gives the same fit.
    max_iter : int, default=1000
        Most iterations. Each ends with a test of optimality on all rows.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_iter_ : int
        Iterations that the slowest class took.
    loss_curve_ : list of float
        The objective after each iteration, running on through classes that are solved in turn.
    n_features_in_ : int
        Number of columns in X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string names.

    Examples
    --------
    >>> from fastml import LinearSVC
    >>> years = [[2001], [2002], [2004], [2005]]
    >>> model = LinearSVC(loss="hinge").fit(years, [0, 0, 1, 1])
    >>> model.decision_function([[2002], [2004]]).round(2)
    array([-1.,  1.])
    """

    _rules = _LinearSVM._rules | {
        "penalty": one_of("l2", "l1"),
        "loss": one_of("squared_hinge", "hinge"),
        "multi_class": one_of("ovr"),
        "class_weight": CLASS_WEIGHT,
    }

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: str | bool = "auto",
        tol: float = 1e-4,
        C: float = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: dict[Any, float] | str | None = None,
        verbose: int = 0,
        random_state: Seed = None,
        max_iter: int = 1000,
    ) -> None:
        self.penalty = penalty
        self.loss = loss
        self.dual = dual
        self.tol = tol
        self.C = C
        self.multi_class = multi_class
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Find the optimum.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Multiplies C for each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._labelled_rows(X, y, sample_weight)
        self._require_two_classes()
        rows = with_class_weight(rows, self.class_weight, self.classes_)
        return self._solve(rows, len(self.classes_) if len(self.classes_) > 2 else 1, X, y)

    def _objective(self) -> Objective:
        penalty = Penalty(l1=1.0) if self.penalty == "l1" else Penalty(l2=1.0)
        return Objective(Loss(self.loss), penalty, self.C)


class LinearSVR(LinearRegressor, _LinearSVM):
    """Linear support vector regression.

    It minimises ``½‖w‖² + C * Σ loss``. The intercept is free, so shifting X or y changes nothing
    else, and columns need no scaling.

    Parameters
    ----------
    epsilon : float, default=0.0
        Errors up to this size cost nothing.
    tol : float, default=1e-4
        How far the objective may lie above the optimum, relatively: ``tol`` for the plain loss,
        and ``tol / 100`` for its square.
    C : float, default=1.0
        Cost of the loss.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
        ``max(0, |error| - epsilon)``, squared or not.
    fit_intercept : bool, default=True
        Whether to learn an intercept.
    intercept_scaling : float, default=1.0
        Ignored: the intercept is not penalised.
    dual : "auto" or bool, default="auto"
        Ignored: the fastest method is chosen.
    verbose : int, default=0
        Whether to show a progress bar.
    random_state : int, RandomState or Generator, default=None
        Ignored: the same data always gives the same fit.
    max_iter : int, default=1000
        Most iterations. Each ends with a test of optimality on all rows.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The weights.
    intercept_ : ndarray of shape (1,)
        The intercept.
    n_iter_ : int
        Iterations taken.
    loss_curve_ : list of float
        The objective after each.
    n_features_in_ : int
        Number of columns in X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string names.

    Examples
    --------
    >>> from fastml import LinearSVR
    >>> model = LinearSVR().fit([[0], [1], [2], [3], [4]], [1000, 1002, 1004, 1006, 1008])
    >>> model.coef_.round(2), model.intercept_.round(2)
    (array([2.]), array([1000.]))
    """

    _rules = _LinearSVM._rules | {
        "epsilon": NON_NEGATIVE,
        "loss": one_of("epsilon_insensitive", "squared_epsilon_insensitive"),
    }

    def __init__(
        self,
        *,
        epsilon: float = 0.0,
        tol: float = 1e-4,
        C: float = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        dual: str | bool = "auto",
        verbose: int = 0,
        random_state: Seed = None,
        max_iter: int = 1000,
    ) -> None:
        self.epsilon = epsilon
        self.tol = tol
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.verbose = verbose
        self.random_state = random_state
        self.max_iter = max_iter

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Find the optimum.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Multiplies C for each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._solve(self._regression_rows(X, y, sample_weight), 1, X, y)

    def _objective(self) -> Objective:
        return Objective(Loss(self.loss, self.epsilon), Penalty(l2=1.0), self.C)

    def _attributes(self, fit: LinearFit) -> dict[str, Any]:
        return super()._attributes(fit._replace(coef=fit.coef[0]))
