"""Support vector classification with a kernel."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from fastml._base import fitting, rowwise
from fastml._data.rows import Block
from fastml._data.targets import class_factors
from fastml._params import BOOLEAN, CLASS_WEIGHT, RANDOM_STATE, one_of
from fastml._scoring import ClassifierMixin
from fastml._solvers.kernel_svm.decision import in_chunks
from fastml._solvers.kernel_svm.dual import Dual, Solution, classification_dual
from fastml._solvers.kernel_svm.kernels import quadratic_form
from fastml._typing import Array, Data, Seed
from fastml.svm._calibration import fit_sigmoids, log_probabilities
from fastml.svm._held_out import HeldOut
from fastml.svm._kernel_machine import KERNEL_RULES, KernelMachine
from fastml.svm._margins import MarginsMixin


def _has_probabilities(model: "SVC") -> bool:
    if not model._calibrates:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class SVC(ClassifierMixin, KernelMachine, MarginsMixin):
    """Support vector classification with a kernel.

    Minimises ``‖w‖² / 2 + C Σ max(0, 1 - y f(x))`` in the kernel's feature space, for each pair
    of classes. The pairs then vote.

    Parameters
    ----------
    C : float, default=1.0
        The price of rows inside the margin. ``np.inf`` allows none, and raises ValueError where
        the classes cannot be separated.
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"} or callable, default="rbf"
        In that order: ``exp(-gamma ‖a - b‖²)``, ``a·b``, ``(gamma a·b + coef0) ** degree``,
        ``tanh(gamma a·b + coef0)``, or X itself. A function decorated with `fastml.jit_kernel`
        takes two rows. Any other takes two sets of samples and returns their matrix.
    degree : int, default=3
        Of the polynomial kernel.
    gamma : {"scale", "auto"} or float, default="scale"
        "scale" is ``1 / (n_features * X.var())``, weighted; "auto" is ``1 / n_features``.
    coef0 : float, default=0.0
        The constant in the polynomial and sigmoid kernels.
    shrinking : bool, default=True
        Whether to set settled rows aside until the final check.
    probability : bool, default=False
        Whether to calibrate probabilities by cross-validation, which takes five more fits.
        `predict` then gives the most probable class.
    tol : float, default=1e-3
        The largest violation of the KKT conditions that may remain.
    cache_size : float, default=200
        The most memory for kernel values, in MB, on all threads together.
    class_weight : dict or "balanced", optional
        A factor on each class's `C`. "balanced" gives all classes the same total weight.
    verbose : bool or int, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The most updates of the multipliers for each pair of classes. With -1, only a fit that
        has stalled is stopped.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class, or for each pair.
    break_ties : bool, default=False
        Whether equal votes go to the class with the larger decision values, not to the first.
    random_state : int, RandomState or Generator, optional
        Shuffles the folds for `probability`. Nothing else is random.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    class_weight_ : ndarray of shape (n_classes,)
        Each class's factor on `C`.
    support_ : ndarray of shape (n_SV,)
        The support vectors' row numbers in X, class by class.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_SV, n_features)
        Those rows. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        Their number in each class.
    dual_coef_ : {ndarray, sparse matrix} of shape (n_classes - 1, n_SV)
        Each support vector's coefficients against the other classes, in order.
    coef_ : {ndarray, sparse matrix} of shape (n_pairs, n_features)
        The weights of the features, for the linear kernel only.
    intercept_ : ndarray of shape (n_pairs,)
        The constant in each pair's decision value.
    probA_, probB_ : ndarray of shape (n_pairs,)
        A pair's first class has the probability ``1 / (1 + exp(A s + B))``, where s is the
        decision value in its favour. Empty without `probability`.
    fit_status_ : int
        0 if the solver converged, else 1.
    n_iter_ : ndarray of shape (n_pairs,)
        Updates of the multipliers.
    loss_curve_ : ndarray
        The sum of the pairs' dual objectives as the fit went on.
    shape_fit_ : tuple of int
        The shape of X.
    n_features_in_ : int
        Columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import SVC
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> SVC().fit(X, ["same", "differ", "differ", "same"]).predict([[0.9, 0.1]]).tolist()
    ['differ']
    """

    _rules = KERNEL_RULES | {
        "probability": BOOLEAN | one_of("deprecated"),  # scikit-learn's default, meaning False
        "class_weight": CLASS_WEIGHT,
        "decision_function_shape": one_of("ovr", "ovo"),
        "break_ties": BOOLEAN,
        "random_state": RANDOM_STATE,
    }

    _squared_norm: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Find the support vectors and their coefficients.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows, or for a precomputed kernel their (n_samples, n_samples) matrix.
        y : array-like of shape (n_samples,)
            Labels.
        sample_weight : array-like of shape (n_samples,), optional
            A factor on each row's `C`.

        Returns
        -------
        self
            The fitted estimator.
        """
        samples, rows = self._read(self._labelled_rows, X, y, sample_weight)
        block = self._block(rows)
        self._require_two_classes()
        self.class_weight_ = class_factors(self.class_weight, self.classes_, rows)
        weight = block.weight
        if self.class_weight is not None:
            weight = self.class_weight_[block.y] * (1 if weight is None else weight)
        self.probA_, self.probB_ = np.empty(0), np.empty(0)
        dual = classification_dual(block.y, len(self.classes_), weight)
        self._fit_dual(samples, block, dual, X, y)
        if self._calibrates:
            self.probA_, self.probB_ = self._calibrate(samples, block, dual)
        return self

    def _calibrate(self, samples: Data, block: Block, dual: Dual) -> tuple[Array, Array]:
        plain = SVC(**{name: getattr(self, name) for name in self._rules})
        plain.probability, plain.verbose, plain.gamma = False, False, self._gamma
        plain.decision_function_shape = "ovo"
        if self.class_weight is not None:
            plain.class_weight = dict(enumerate(self.class_weight_))
        hold_out = partial(HeldOut, plain, self._decider(), samples, block.y, block.weight, dual)
        weight = np.ones(len(dual.rows)) if block.weight is None else block.weight[dual.rows]
        return fit_sigmoids(hold_out, dual.starts, weight)

    @rowwise
    def decision_function(self, X: Data) -> Array:
        """Score each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows, or for a precomputed kernel their values against the training rows.

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, one value, positive for ``classes_[1]``. Otherwise "ovr" gives
            each class's votes, plus a fraction that grows with its decision values; "ovo" gives
            each pair's value, positive for its first class.
        """
        self._check_fitted()
        if len(self.classes_) == 2:
            return self._decide(X, "pairs")[:, 0]
        return self._decide(X, "scores" if self.decision_function_shape == "ovr" else "pairs")

    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows, or for a precomputed kernel their values against the training rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class with most votes, or with `probability` the most probable one.
        """
        self._check_fitted()
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        if self._calibrates and len(self.probA_):
            winners = self.predict_proba(X).argmax(axis=1)
        elif self.break_ties and len(self.classes_) > 2:
            winners = self._decide(X, "scores").argmax(axis=1)
        else:
            winners = self._decide(X, "winner")
        return self.classes_.take(winners)

    @available_if(_has_probabilities)
    @rowwise
    def predict_proba(self, X: Data) -> Array:
        """Estimate each row's class probabilities. Needs ``probability=True``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows, or for a precomputed kernel their values against the training rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities, in the order of ``classes_``.
        """
        return np.exp(self.predict_log_proba(X))

    @available_if(_has_probabilities)
    @rowwise
    def predict_log_proba(self, X: Data) -> Array:
        """Estimate the logarithm of each row's class probabilities, without underflow.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows, or for a precomputed kernel their values against the training rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log probabilities, in the order of ``classes_``.
        """
        self._check_fitted()
        if not len(self.probA_):
            raise NotFittedError("This SVC was fitted with probability=False. Fit it again.")

        def calibrated(X: Data, output: str) -> Array:
            scores = self._cached("decide", self._decider)(X, output)
            return log_probabilities(scores, self.probA_, self.probB_, len(self.classes_))

        return in_chunks(calibrated, len(self.probA_))(self._queries(X), "pairs")

    @property
    def _calibrates(self) -> bool:
        return self.probability != "deprecated" and bool(self.probability)

    def _attributes(self, solution: Solution, X: Data) -> dict[str, Any]:
        if len(solution.counts) == 2:  # positive for the second class, as in any binary model
            solution = solution._replace(coef=-solution.coef, intercept=-solution.intercept)
        attributes = super()._attributes(solution, X) | {"n_iter_": solution.n_updates}
        if len(solution.counts) == 2 and self.kernel == "precomputed":  # X will be gone later
            attributes["_squared_norm"] = quadratic_form(X, solution.support, solution.coef[0])
        return attributes

    def _weight_norm(self) -> float:
        if self.kernel == "linear":
            return super()._weight_norm()
        squared = self._squared_norm if self.kernel == "precomputed" else self._measure_weights()
        if squared < 0:
            raise ValueError("This kernel is not positive definite, so it measures no distances.")
        return math.sqrt(squared)

    def _measure_weights(self) -> float:
        """‖w‖² = βᵀKβ, from the decision values of the support vectors."""
        machine, vectors = self._machine()._replace(intercept=np.zeros(1)), self._vectors()
        if not machine.coef.size:
            return 0.0
        values = self._kernel_function(self._centre).decider(vectors, machine)(vectors, "pairs")
        return float(machine.coef[0] @ values[:, 0])
