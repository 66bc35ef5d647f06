"""Support vector regression with a kernel."""

from typing import Any, Self

from fastml._base import fitting, rowwise
from fastml._params import NON_NEGATIVE
from fastml._scoring import RegressorMixin
from fastml._solvers.kernel_svm.dual import Solution, regression_dual
from fastml._typing import Array, Data
from fastml.svm._kernel_machine import KERNEL_RULES, KernelMachine


class SVR(RegressorMixin, KernelMachine):
    """Support vector regression with a kernel.

    Minimises ``‖w‖² / 2 + C Σ max(0, |y - f(x)| - epsilon)`` in the kernel's feature space.

    Parameters
    ----------
    kernel : {"rbf", "linear", "poly", "sigmoid", "precomputed"} or callable, default="rbf"
        As for `SVC`.
    degree : int, default=3
        Of the polynomial kernel.
    gamma : {"scale", "auto"} or float, default="scale"
        "scale" is ``1 / (n_features * X.var())``, weighted; "auto" is ``1 / n_features``.
    coef0 : float, default=0.0
        The constant in the polynomial and sigmoid kernels.
    tol : float, default=1e-3
        The largest violation of the KKT conditions that may remain, in y's units. Where half
        of y's range is below 1, it is taken as a share of that.
    C : float, default=1.0
        The price of errors beyond `epsilon`. ``np.inf`` allows none, and raises ValueError
        where that cannot be met.
    epsilon : float, default=0.1
        Errors up to this size cost nothing.
    shrinking : bool, default=True
        Whether to set settled rows aside until the final check.
    cache_size : float, default=200
        The most memory for kernel values, in MB.
    verbose : bool or int, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        The most updates of the multipliers. With -1, only a fit that has stalled is stopped.

    Attributes
    ----------
    support_ : ndarray of shape (n_SV,)
        The support vectors' row numbers in X.
    support_vectors_ : {ndarray, sparse matrix} of shape (n_SV, n_features)
        Those rows. Empty for a precomputed kernel.
    n_support_ : ndarray of shape (1,)
        Their number.
    dual_coef_ : {ndarray, sparse matrix} of shape (1, n_SV)
        Their coefficients in the prediction.
    coef_ : {ndarray, sparse matrix} of shape (1, n_features)
        The weights of the features, for the linear kernel only.
    intercept_ : ndarray of shape (1,)
        The constant in the prediction.
    fit_status_ : int
        0 if the solver converged, else 1.
    n_iter_ : int
        Updates of the multipliers.
    loss_curve_ : ndarray
        The dual objective after each working set.
    shape_fit_ : tuple of int
        The shape of X.
    n_features_in_ : int
        Columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import SVR
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> model = SVR(C=100, epsilon=0.01).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(1)
    array([1.])
    """

    _rules = KERNEL_RULES | {"epsilon": NON_NEGATIVE}

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Find the support vectors and their coefficients.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows, or for a precomputed kernel their (n_samples, n_samples) matrix.
        y : array-like of shape (n_samples,)
            Targets.
        sample_weight : array-like of shape (n_samples,), optional
            A factor on each row's `C`.

        Returns
        -------
        self
            The fitted estimator.
        """
        samples, rows = self._read(self._regression_rows, X, y, sample_weight)
        block = self._block(rows)
        self._fit_dual(samples, block, regression_dual(block.y, block.weight, self.epsilon), X, y)
        return self

    @rowwise
    def predict(self, X: Data) -> Array:
        """Predict the target of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows, or for a precomputed kernel their values against the training rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        return self._decide(X, "pairs")[:, 0]

    def _attributes(self, solution: Solution, X: Data) -> dict[str, Any]:
        solution = solution._replace(counts=solution.counts[:1])
        return super()._attributes(solution, X) | {"n_iter_": int(solution.n_updates[0])}
