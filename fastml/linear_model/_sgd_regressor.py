"""Linear regression trained one sample at a time."""

from typing import Self

from fastml._base import fitting, rowwise
from fastml._jit import JitLoss
from fastml._linear import LinearRegressor
from fastml._params import one_of
from fastml._typing import Array, Data, Seed
from fastml.linear_model._sgd import REGRESSION_LOSSES, USER_LOSS, BaseSGD


class SGDRegressor(LinearRegressor, BaseSGD):
    """Linear regression trained by stochastic gradient descent.

    It minimises the mean loss plus ``alpha`` times the penalty.

    Parameters
    ----------
    loss : str or jit_loss function, default="squared_error"
        "squared_error" (half of it), "huber", "epsilon_insensitive" or
        "squared_epsilon_insensitive"; or your own, decorated with `jit_loss`.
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
    random_state : int, RandomState or Generator, default=None
        Seeds the order of the rows, and the choice of those held out.
    learning_rate : str, default="invscaling"
        The rate at step t. "constant": ``eta0``. "optimal": ``1 / (alpha * (t + t0))``, starting
        at ``alpha ** -0.25`` or lower. "invscaling": ``eta0 / t ** power_t``. "adaptive": ``eta0``,
        divided by 5 whenever progress stalls. "pa1" and "pa2": passive-aggressive steps on the
        epsilon-insensitive loss, with ``eta0`` as the aggressiveness.
    eta0 : "auto" or float, default="auto"
        The initial rate. "auto" is 0.01, with steps adapted to the data's units wherever those
        are far from standard, under any schedule. A number takes plain steps on X as it is.
    power_t : float, default=0.25
        Exponent of the "invscaling" rate.
    early_stopping : bool, default=False
        Whether to measure progress by R² on held-out rows, instead of by the objective.
    validation_fraction : float, default=0.1
        Share of the rows held out for early stopping, unless ``fit`` is given ``X_val``.
    n_iter_no_change : int, default=5
        Epochs in a row without progress that end the fit.
    warm_start : bool, default=False
        Whether ``fit`` starts from the weights of the last fit.
    average : bool or int, default=False
        Whether the result is the mean of the weights after each step. An int is the first step
        that counts.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The weights.
    intercept_ : ndarray of shape (1,)
        The intercept.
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
    >>> import numpy as np
    >>> from fastml import SGDRegressor
    >>> X = np.random.default_rng(0).uniform(0, 200, (300, 2))
    >>> SGDRegressor(random_state=0).fit(X, X @ [1.0, -0.5]).coef_.round(2)
    array([ 1. , -0.5])
    """

    _rules = BaseSGD._rules | {"loss": one_of(*REGRESSION_LOSSES) | USER_LOSS}

    def __init__(
        self,
        loss: str | JitLoss = "squared_error",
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
        random_state: Seed = None,
        learning_rate: str = "invscaling",
        eta0: float | str = "auto",
        power_t: float = 0.25,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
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
        self.random_state = random_state
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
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
            Their targets.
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
        rows = self._regression_rows(X, y, sample_weight)
        self._fit_epochs(rows, coef_init, intercept_init, X, y, self._validation_rows(X_val, y_val))
        return self

    @fitting
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Run one epoch on these rows, from where the last call ended.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight. With ``eta0="auto"``, only their ratios matter.

        Returns
        -------
        self
            The fitted estimator.
        """
        first = not self.__sklearn_is_fitted__()
        self._fit_batch(self._regression_rows(X, y, sample_weight, reset=first), X, y)
        return self

    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions, also once `sparsify` has made ``coef_`` a matrix.
        """
        return self._scores(X)[:, 0]
