"""Logistic and softmax regression."""

from math import inf
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from fastml._base import fitting
from fastml._data.features import FLOAT32
from fastml._data.rows import Rows
from fastml._data.sparse import dense_if_faster
from fastml._data.targets import class_factors, with_class_weight
from fastml._iterative import IterativeEstimator
from fastml._linear import SoftmaxClassifier, SparsifiableMixin
from fastml._params import (
    BOOLEAN,
    CLASS_WEIGHT,
    N_JOBS,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
    real,
)
from fastml._solvers.descent import gradient_descent
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.smooth import minimise
from fastml._solvers.smooth.inference import information, standard_errors
from fastml._typing import Array, Data, Seed
from fastml.linear_model._objective import ObjectiveMixin
from fastml.linear_model._summary import CoefficientTable, term_names

NEWTON_NAMES = "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"
NEWTON_ITERATIONS, DESCENT_ITERATIONS = 100, 10_000
MAX_SUMMARY_TERMS = 1000  # the fitted model keeps a matrix with this many rows and columns
LOG_LOSS, SOFTMAX = Loss("log_loss"), Loss("softmax")


class LogisticModel(SoftmaxClassifier, SparsifiableMixin, ObjectiveMixin, IterativeEstimator):
    """What `LogisticRegression` and `LogisticRegressionCV` share."""

    _rules = {
        "dual": BOOLEAN,
        "tol": NON_NEGATIVE,
        "fit_intercept": BOOLEAN,
        "intercept_scaling": POSITIVE,
        "class_weight": CLASS_WEIGHT,
        "random_state": RANDOM_STATE,
        "verbose": VERBOSE,
        "n_jobs": N_JOBS,
    }

    class_weight: Any
    loss_curve_: list[float]

    @property
    def _n_scores(self) -> int:
        return 1 if len(self.classes_) == 2 else len(self.classes_)

    def _objective_at(self, C: float, l1_ratio: float) -> Objective:
        loss = LOG_LOSS if len(self.classes_) == 2 else SOFTMAX
        if inf == C:
            return Objective(loss)
        return Objective(loss, Penalty(1.0 - l1_ratio, l1_ratio), C)

    def _with_class_weight(self, rows: Rows) -> Rows:
        self._require_two_classes()
        if self.class_weight is None:
            return rows
        rows = with_class_weight(rows, self.class_weight, self.classes_)
        if np.count_nonzero(rows.class_totals(len(self.classes_))) < 2:
            raise ValueError("class_weight must leave at least 2 classes with some weight.")
        return rows

    @staticmethod
    def _attributes(fit: LinearFit, dtype: Any = np.float64) -> dict[str, Array]:
        if dtype == FLOAT32:
            return {"coef_": fit.coef.astype(dtype), "intercept_": fit.intercept.astype(dtype)}
        return {"coef_": fit.coef, "intercept_": fit.intercept}


class LogisticRegression(LogisticModel):
    """Logistic regression for two classes, and softmax regression for more.

    It minimises ``C * sum(weight * log_loss) + (1 - l1_ratio) / 2 * sum(coef**2) +
    l1_ratio * sum(abs(coef))``; without a penalty, the weighted sum of the log losses. The
    intercept is never penalised, and the columns need no scaling for the optimum to be reached.

    Parameters
    ----------
    penalty : {"l1", "l2", "elasticnet", None}, default="deprecated"
        An older way to set the penalty. If given, "l1" and "l2" override `l1_ratio`, and None
        overrides `C`.
    C : float, default=1.0
        Weight of the loss against the penalty. ``numpy.inf`` means no penalty.
    l1_ratio : float, default=0.0
        The L1 share of the penalty, from 0 to 1.
    dual : bool, default=False
        Has no effect: the answer is the same.
    tol : float, default=1e-4
        The fit stops once the objective is within ``min(tol / 100, 100 * tol**2)`` of its
        minimum, relatively.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    intercept_scaling : float, default=1
        Has no effect, because the intercept is not penalised.
    class_weight : dict or "balanced", default=None
        A factor on the weights of each class's rows. "balanced" evens out the classes' totals.
    random_state : int, RandomState instance or None, default=None
        Has no effect: the fit is deterministic.
    solver : str, default="lbfgs"
        "gd" is plain batch gradient descent. All of "lbfgs", "liblinear", "newton-cg",
        "newton-cholesky", "sag" and "saga" run one Newton-type solver, with any penalty.
    max_iter : int, default=None
        The most iterations: by default 100, or 10,000 for "gd".
    verbose : int, default=0
        Whether to show a progress bar.
    warm_start : bool, default=False
        Whether to start from the last fit's weights.
    n_jobs : int, default=None
        Has no effect. Limit threads with ``threadpoolctl`` or ``OMP_NUM_THREADS``.
    learning_rate : float, default=None
        For "gd", the step along the gradient of the mean loss plus the penalty's share of it.
        None takes steps on standardised columns that are sure to converge.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights. With two classes there is one row, for ``classes_[1]``.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    loss_curve_ : list of float
        The objective after each iteration.
    validation_loss_curve_ : list of float
        For "gd", the mean log loss on `X_val` after each iteration, if that was passed.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the columns, if X had any.

    Examples
    --------
    >>> from fastml import LogisticRegression
    >>> model = LogisticRegression().fit([[1], [2], [4], [5]], [0, 0, 1, 1])
    >>> model.predict([[2.9], [3.1]]).tolist()
    [0, 1]
    >>> model.predict_proba([[3]]).round(3).tolist()
    [[0.5, 0.5]]
    """

    _rules = LogisticModel._rules | {
        "penalty": one_of("l1", "l2", "elasticnet", "deprecated") | NONE,
        "C": real(0, inf, "(]"),
        "l1_ratio": real(0, 1) | NONE,
        "solver": one_of(*NEWTON_NAMES, "gd"),
        "max_iter": NONE | integer(0),
        "warm_start": BOOLEAN,
        "learning_rate": NONE | POSITIVE,
    }

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Seed = None,
        solver: str = "lbfgs",
        max_iter: int | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        learning_rate: float | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.learning_rate = learning_rate

    @fitting
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        X_val: Data = None,
        y_val: Data = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts.
        X_val : {array-like, sparse matrix} of shape (n_held_out, n_features), default=None
            Held-out rows for ``validation_loss_curve_``. Only with ``solver="gd"``.
        y_val : array-like of shape (n_held_out,), default=None
            Their labels.

        Returns
        -------
        self
            The fitted estimator.
        """
        state = self.__dict__
        start = self._checked_weights() if self.warm_start and "coef_" in state else None
        rows, objective = self._pose(dense_if_faster(self._labelled_rows(X, y, sample_weight)))
        validation = self._validation_rows(X_val, y_val)
        if validation is not None and self.solver != "gd":
            raise ValueError("X_val and y_val are only used with solver='gd'.")
        if start is not None and start[0].shape != (self._n_scores, rows.n_features):
            raise ValueError(
                f"warm_start needs the same features and classes, but coef_ has shape "
                f"{start[0].shape} and the data need {(self._n_scores, rows.n_features)}."
            )

        def solve(progress: Progress) -> LinearFit:
            state["loss_curve_"] = progress.losses
            return self._solve(rows, objective, start and LinearFit(*start), validation, progress)

        fit = self._iterate(solve, self._attributes, X, y)
        state.update(self._attributes(fit, rows.dtype), n_iter_=np.array([fit.n_iter], np.int32))
        state.pop("validation_loss_curve_", None)
        if fit.validation_losses is not None:
            self.validation_loss_curve_ = fit.validation_losses
        self._information = self._measure_information(rows, objective, fit)
        return self

    def summary(self, confidence: float = 0.95) -> CoefficientTable:
        """Tabulate an unpenalised fit's coefficients with standard errors and Wald tests.

        Sample weights count as repeats. With over two classes, each feature's coefficients sum
        to zero, so a term compares its class with the average class.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the confidence intervals.

        Returns
        -------
        CoefficientTable
            A table that prints itself, and holds its columns as arrays.
        """
        self._check_fitted()
        if self._information is None:
            raise ValueError(
                "summary() needs a fit without a penalty (C=numpy.inf), since a penalty biases "
                f"the coefficients, and with at most {MAX_SUMMARY_TERMS} terms."
            )
        hessian, shift, statistics = self._information
        coef, intercept = self._checked_weights()
        first = 0 if self.fit_intercept else 1
        errors = np.roll(standard_errors(hessian, shift), 1, axis=1)[:, first:]
        binary = len(coef) == 1
        return CoefficientTable(
            "Logistic regression" if binary else "Softmax regression",
            term_names(self, None if binary else self.classes_),
            np.column_stack([intercept, coef])[:, first:].ravel(),
            errors.ravel(),
            confidence=confidence,
            statistics=dict(statistics),
        )

    def _objective(self) -> Objective:
        if self.penalty is None:
            return self._objective_at(inf, 0.0)
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
        l1_ratio = 1 if self.penalty == "l1" else 0 if self.penalty == "l2" else self.l1_ratio
        return self._objective_at(float(self.C), float(l1_ratio or 0))

    def _pose(self, rows: Rows) -> tuple[Rows, Objective]:
        """Apply ``class_weight``: in the loss where that will do, which saves 8 bytes a row."""
        self._require_two_classes()
        objective = self._objective()
        if self.class_weight is not None and any(objective.penalty) and self.solver != "gd":
            factors = class_factors(self.class_weight, self.classes_, rows)
            if factors.all():
                return rows, objective.with_class_weight(factors, rows.class_totals(len(factors)))
        return self._with_class_weight(rows), objective

    def _solve(
        self,
        rows: Rows,
        objective: Objective,
        start: Any,
        validation: Rows | None,
        progress: Progress,
    ) -> LinearFit:
        by_descent = self.solver == "gd"
        usual_limit = DESCENT_ITERATIONS if by_descent else NEWTON_ITERATIONS
        options: dict[str, Any] = {
            "fit_intercept": self.fit_intercept,
            "tol": self.tol,
            "max_iter": usual_limit if self.max_iter is None else self.max_iter,
            "progress": progress,
            "start": start,
        }
        if not by_descent:
            return minimise(rows, objective, self._n_scores, **options)
        options.update(learning_rate=self.learning_rate, validation=validation)
        return gradient_descent(rows, objective, self._n_scores, **options)

    def _measure_information(
        self, rows: Rows, objective: Objective, fit: LinearFit
    ) -> tuple[Array, Array, dict[str, float]] | None:
        """What `summary` will need of the training data."""
        if any(objective.penalty) or fit.coef.size + len(fit.coef) > MAX_SUMMARY_TERMS:
            return None
        loss, hessian, shift = information(rows, objective, fit, self.fit_intercept)
        totals = rows.class_totals(len(self.classes_))
        shares = totals / totals.sum() if self.fit_intercept else 1 / len(totals)
        null_loss = -float(xlogy(totals, shares).sum())
        statistics = {
            "Observations": rows.total_weight,
            "Log-likelihood": -loss,
            "Null log-likelihood": -null_loss,
            "Pseudo R²": 1 - loss / null_loss,
        }
        return hessian, shift, statistics
