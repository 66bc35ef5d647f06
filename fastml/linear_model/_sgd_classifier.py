"""Linear classifiers trained one sample at a time."""

from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.utils.metaestimators import available_if

from fastml._base import fitting, rowwise
from fastml._data.targets import with_class_weight
from fastml._jit import JitLoss
from fastml._linear import LinearClassifier
from fastml._params import CLASS_WEIGHT, N_JOBS, one_of
from fastml._typing import Array, Data, Seed
from fastml.linear_model._sgd import REGRESSION_LOSSES, USER_LOSS, BaseSGD

MARGIN_LOSSES = "hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron"
_SIDES = np.array([-1, 1], np.float32)
_TINY = 1e-20


def _has_probabilities(estimator: "SGDClassifier") -> bool:
    if estimator.loss not in ("log_loss", "modified_huber"):
        raise AttributeError(f"Probabilities are not available for loss={estimator.loss!r}.")
    return True


class SGDClassifier(LinearClassifier, BaseSGD):
    """A linear classifier trained by stochastic gradient descent.

    It minimises the mean loss plus ``alpha`` times the penalty. With more than two classes it
    does so for each class against the rest, and the objective is the sum.

    Parameters
    ----------
    loss : str or jit_loss function, default="hinge"
        "hinge", "log_loss", "modified_huber", "squared_hinge" or "perceptron"; a loss of
        `SGDRegressor`, on targets of -1 and 1; or your own, decorated with `jit_loss`.
    penalty : {"l2", "l1", "elasticnet", None}, default="l2"
        ``½‖w‖²``, ``‖w‖₁``, their mix, or nothing. The intercept is never penalised.
    alpha : float, default=1e-4
        Strength of the penalty. It also sets the "optimal" learning rate.
    l1_ratio : float or None, default=0.15
        The share of L1 in the elastic net.
    fit_intercept : bool, default=True
        Whether to learn an intercept.
    max_iter : int, default=1000
        Most epochs that ``fit`` runs.
    tol : float or None, default=1e-3
        An epoch makes progress if it beats the best so far by this. None runs all epochs.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new random order.
    verbose : int, default=0
        Whether to show a progress bar.
    epsilon : float, default=0.1
        Width of the Huber and epsilon-insensitive losses.
    n_jobs : int, default=None
        Ignored: classes always share all threads.
    random_state : int, RandomState or Generator, default=None
        Seeds the order of the rows, and the choice of those held out.
    learning_rate : str, default="optimal"
        The rate at step t. "constant": ``eta0``. "optimal": ``1 / (alpha * (t + t0))``, starting
        at ``alpha ** -0.25`` or lower. "invscaling": ``eta0 / t ** power_t``. "adaptive": ``eta0``,
        divided by 5 whenever progress stalls. "pa1" and "pa2": passive-aggressive steps on the
        hinge loss, with ``eta0`` as the aggressiveness.
    eta0 : "auto" or float, default="auto"
        The initial rate. "auto" is 0.01, with steps adapted to the data's units wherever those
        are far from standard, under any schedule. A number takes plain steps on X as it is.
    power_t : float, default=0.5
        Exponent of the "invscaling" rate.
    early_stopping : bool, default=False
        Whether to measure progress by accuracy on held-out rows, instead of by the objective.
    validation_fraction : float, default=0.1
        Share of the rows held out for early stopping, unless ``fit`` is given ``X_val``.
    n_iter_no_change : int, default=5
        Epochs in a row without progress that end the fit.
    class_weight : dict or "balanced", default=None
        Multiplies the weight of each class's rows. "balanced" gives all classes the same total.
    warm_start : bool, default=False
        Whether ``fit`` starts from the weights of the last fit.
    average : bool or int, default=False
        Whether the result is the mean of the weights after each step. An int is the first step
        that counts.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_iter_ : int
        Epochs that the last call ran.
    t_ : float
        One more than the number of steps taken so far.
    loss_curve_ : list of float
        For each of those epochs, the mean loss of the rows as it met them, plus the penalty at
        its end. This is a running estimate of `objective`.
    validation_loss_curve_ : list of float
        The mean loss on ``X_val`` after each epoch, if ``fit`` was given it.
    n_features_in_ : int
        Number of columns in X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string names.

    Examples
    --------
    >>> from fastml import SGDClassifier
    >>> X = [[21, 18_000], [25, 24_000], [47, 71_000], [52, 90_000]]
    >>> SGDClassifier(random_state=0).fit(X, ["no", "no", "yes", "yes"]).predict([[50, 80_000]])
    array(['yes'], dtype='<U3')
    """

    _rules = BaseSGD._rules | {
        "loss": one_of(*MARGIN_LOSSES, *REGRESSION_LOSSES) | USER_LOSS,
        "n_jobs": N_JOBS,
        "class_weight": CLASS_WEIGHT,
    }

    def __init__(
        self,
        loss: str | JitLoss = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        shuffle: bool = True,
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Seed = None,
        learning_rate: str = "optimal",
        eta0: float | str = "auto",
        power_t: float = 0.5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        class_weight: dict[Any, float] | str | None = None,
        warm_start: bool = False,
        average: bool | int = False,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.shuffle = shuffle
        self.verbose = verbose
        self.epsilon = epsilon
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.average = average

    @fitting
    def fit(
        self,
        X: Data,
        y: Data,
        coef_init: Data = None,
        intercept_init: Data = None,
        sample_weight: Data = None,
        *,
        X_val: Data = None,
        y_val: Data = None,
    ) -> Self:
        """Run epochs until they stop making progress.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their labels.
        coef_init, intercept_init : array-like shaped like ``coef_``, ``intercept_``, default=None
            Where to start.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight. With ``eta0="auto"``, only their ratios matter.
        X_val, y_val : array-like, default=None
            Held-out rows, for ``validation_loss_curve_`` and for early stopping.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._labelled_rows(X, y, sample_weight)
        self._require_two_classes()
        rows = with_class_weight(rows, self.class_weight, self.classes_)
        self._fit_epochs(rows, coef_init, intercept_init, X, y, self._validation_rows(X_val, y_val))
        return self

    @fitting
    def partial_fit(
        self, X: Data, y: Data, classes: Data = None, sample_weight: Data = None
    ) -> Self:
        """Run one epoch on these rows, from where the last call ended.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their labels.
        classes : array-like of shape (n_classes,), default=None
            Every label that will ever occur. The first call needs it.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight. With ``eta0="auto"``, only their ratios matter.

        Returns
        -------
        self
            The fitted estimator.
        """
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which never sees all "
                "labels. Pass a dict, such as sklearn.utils.compute_class_weight helps to make."
            )
        rows = self._streamed_labelled_rows(X, y, classes, sample_weight)
        self._require_two_classes()
        self._fit_batch(with_class_weight(rows, self.class_weight, self.classes_), X, y)
        return self

    @available_if(_has_probabilities)
    @rowwise
    def predict_proba(self, X: Data) -> Array:
        """Estimate each row's class probabilities. Only for "log_loss" and "modified_huber".

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Each class's probability against the rest, scaled to a sum of 1.
        """
        self._check_fitted()
        if self.loss == "log_loss" and len(self.classes_) == 2:
            return self._scores(X, "softmax")
        scores = self._scores(X)
        if self.loss == "log_loss":
            shares = expit(scores)
        else:
            shares = 1 + np.clip(scores if scores.shape[1] > 1 else scores * _SIDES, -1, 1)
        totals = np.einsum("nk->n", shares)
        lost = totals < _TINY
        if lost.any():  # far below zero, the logistic function is the exponential
            shares[lost] = softmax(scores[lost], axis=1) if self.loss == "log_loss" else 1
            totals[lost] = shares[lost].sum(axis=1)
        shares /= totals[:, None]
        return shares

    @available_if(_has_probabilities)
    @rowwise
    def predict_log_proba(self, X: Data) -> Array:
        """Estimate the logarithm of `predict_proba`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Log probabilities, in the order of ``classes_``.
        """
        self._check_fitted()
        if self.loss == "modified_huber":
            with np.errstate(divide="ignore"):
                return np.log(self.predict_proba(X))
        if len(self.classes_) == 2:
            return self._scores(X, "log_softmax")
        return log_softmax(log_expit(self._scores(X)), axis=1)
