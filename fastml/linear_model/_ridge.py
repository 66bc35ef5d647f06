"""Ridge regression at a given penalty."""

from fastml._data.targets import as_floats
from fastml._params import ARRAY_LIKE, NON_NEGATIVE, RANDOM_STATE, one_of
from fastml._typing import Array, Data, Seed
from fastml.linear_model._least_squares import FixedPenaltyRegressor

SOLVERS = "auto", "gd", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"


class Ridge(FixedPenaltyRegressor):
    """Minimises the weighted sum of ``(y - X @ w - b)**2``, plus ``alpha * sum(w**2)``.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1.0
        Strength of the penalty, for all targets or for each.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    positive : bool, default=False
        Whether to keep the coefficients non-negative.
    solver : str, default="auto"
        "gd" is batch gradient descent. "auto", and each of scikit-learn's names, takes the
        fastest accurate route.
    tol : float, default=1e-4
        Scales the accuracy of the iterative routes.
    learning_rate : float, default=None
        The step of "gd", on half the objective over the total weight. None takes steps that are
        sure to converge.
    max_iter : int, default=None
        Most steps of an iterative route; 20,000 if None.
    verbose : int, default=0
        Whether to show a progress bar.
    copy_X, random_state
        Accepted as in scikit-learn. X is never written to, and no route is random.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept, or 0.0 if none is fitted.
    solver_ : str
        The route taken: "cholesky", "qr", "nnls", "sparse_cg", "lbfgs" or "gd".
    n_iter_ : ndarray of shape (n_targets,)
        Its number of steps; 1 for a direct route.
    loss_curve_ : list of float
        The objective after each step; empty for a direct route.
    validation_loss_curve_ : list of float
        Half the mean squared error on ``X_val`` after each step, if ``fit`` was given one.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import Ridge
    >>> Ridge(alpha=2).fit([[1], [2], [3], [4], [5]], [10, 20, 28, 42, 50]).coef_.round(2).tolist()
    [8.5]
    """

    _rules = FixedPenaltyRegressor._rules | {
        "alpha": NON_NEGATIVE | ARRAY_LIKE,
        "solver": one_of(*SOLVERS),
        "random_state": RANDOM_STATE,
    }
    _residual_per_tol = 1e-4

    def __init__(
        self,
        alpha: Data = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Seed = None,
        learning_rate: float | None = None,
        verbose: int = 0,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.learning_rate = learning_rate
        self.verbose = verbose

    def _alphas(self, n_targets: int) -> Array:
        alpha = as_floats(self.alpha, "alpha").ravel()
        if alpha.size not in (1, n_targets) or alpha.min() < 0:
            raise ValueError(
                f"alpha must be a non-negative number, or one for each of the {n_targets} "
                f"target(s). Got {self.alpha!r}."
            )
        return alpha.repeat(n_targets // alpha.size)
