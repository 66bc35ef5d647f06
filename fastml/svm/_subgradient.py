"""The support vector machine as tutorials train it."""

from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._data.targets import with_class_weight
from fastml._iterative import IterativeEstimator
from fastml._linear import LinearClassifier
from fastml._params import CLASS_WEIGHT, POSITIVE, RANDOM_STATE, VERBOSE, integer, one_of, seed_from
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.sgd.epochs import Descent, State, Stopping, in_weight_units, weighted_picks
from fastml._solvers.sgd.scaling import Scaling, choose_scaling, survey_columns
from fastml._solvers.sgd.subgradient import ClassicObjective, classic, pegasos
from fastml._typing import Data, Seed
from fastml.linear_model._objective import ObjectiveMixin
from fastml.svm._margins import MarginsMixin

HINGE = Loss("hinge")
USUAL_EPOCHS, FEWEST_EPOCHS, ENOUGH_STEPS = 1000, 100, 3_000_000


class SubgradientSVC(MarginsMixin, ObjectiveMixin, LinearClassifier, IterativeEstimator):
    """A linear support vector classifier trained by a fixed number of subgradient epochs.

    It shows how the hinge loss is minimised, step by step. `LinearSVC` reaches the optimum
    sooner, and proves it. More than two classes are each set against the rest.

    Parameters
    ----------
    schedule : {"pegasos", "classic"}, default="pegasos"
        "pegasos" minimises ``½‖w‖² + C * Σ hinge`` with a free intercept. Rows are shuffled,
        rates fall as 1/t and adapt to the columns' units, and the later half of the steps is
        averaged.

        "classic" appends a constant -1 to each row, starts at w = 0, and visits rows in order.
        In epoch e, with λ = 1/e, it sets ``w += eta * (y * x - 2 * λ * w)`` where
        ``y * (x @ w) < 1``, and ``w -= 2 * eta * λ * w`` elsewhere. Its objective is the mean
        hinge loss plus ``‖w‖² / epochs``. It suits only small examples.
    eta : float, default=1.0
        The learning rate; under "pegasos", how far the first step moves a typical row's score.
    epochs : int or "auto", default="auto"
        How many times each row is visited. "auto" is 1000; under "pegasos", beyond 3000 rows, it
        falls in proportion to their number, down to 100.
    C : float, default=1.0
        Cost of the loss under "pegasos".
    class_weight : dict or "balanced", default=None
        Multiplies the weight of each class's rows. "balanced" gives all classes the same total.
    random_state : int, RandomState or Generator, default=None
        Seeds the order of the rows under "pegasos".
    verbose : int, default=0
        Whether to show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The weights.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    errors_ : ndarray of shape (n_iter_,)
        How many rows violated the margin in each epoch, summed over the classes' problems.
    loss_curve_ : list of float
        The objective in each epoch, from the losses of the rows as it met them.
    n_iter_ : int
        Epochs run: ``epochs``, unless a callback stopped the fit.
    n_features_in_ : int
        Number of columns in X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string names.

    Examples
    --------
    >>> from fastml import SubgradientSVC
    >>> X, y = [[-2, 4], [4, 1], [1, 6], [2, 4], [6, 2]], [-1, -1, 1, 1, 1]
    >>> model = SubgradientSVC(schedule="classic", eta=1.0, epochs=10_000).fit(X, y)
    >>> model.coef_.round(4), model.intercept_.round(4)
    (array([[1.7535, 3.475 ]]), array([-12.2453]))
    """

    _rules = {
        "schedule": one_of("pegasos", "classic"),
        "eta": POSITIVE,
        "epochs": integer(1) | one_of("auto"),
        "C": POSITIVE,
        "class_weight": CLASS_WEIGHT,
        "random_state": RANDOM_STATE,
        "verbose": VERBOSE,
    }

    def __init__(
        self,
        schedule: str = "pegasos",
        *,
        eta: float = 1.0,
        epochs: Any = "auto",
        C: float = 1.0,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.schedule = schedule
        self.eta = eta
        self.epochs = epochs
        self.C = C
        self.class_weight = class_weight
        self.random_state = random_state
        self.verbose = verbose

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Run the epochs.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to learn from.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the loss.

        Returns
        -------
        self
            The fitted estimator.
        """
        rows = self._labelled_rows(X, y, sample_weight)
        self._require_two_classes()
        rows = with_class_weight(rows, self.class_weight, self.classes_)
        block = rows.local("SubgradientSVC", "Use LinearSVC")
        picks, k = weighted_picks(block), len(self.classes_) if len(self.classes_) > 2 else 1
        block = in_weight_units(block, rows.total_weight / len(picks))
        n_epochs = self._count_epochs(len(picks))
        if self.schedule == "classic":
            rows.require_finite()
            scaling, rule, seed, total_cost = Scaling(), classic(self.eta), None, 1.0
        else:
            survey = survey_columns(block, None, peaks=False)
            scaling = choose_scaling(survey, centre=True, sparse=rows.is_sparse, floor=1.0)
            seed, total_cost = seed_from(self.random_state), self.C * rows.total_weight
            rule = pegasos(self.eta, 1 / total_cost, scaling, n_epochs * len(picks))
        start, stopping = State(None, np.zeros(k)), Stopping(n_epochs)
        descent = Descent(block, picks, scaling, HINGE, rule, stopping, start, seed)

        def solve(progress: Progress) -> LinearFit:
            fit = descent.run(progress, factor=total_cost).fit()
            self.errors_, self.n_iter_ = np.array(descent.errors), len(descent.errors)
            self.loss_curve_ = progress.losses
            return fit

        self.__dict__.update(_attributes(self._iterate(solve, _attributes, X, y)))
        return self

    def _count_epochs(self, n_rows: int) -> int:
        if self.epochs != "auto":
            return int(self.epochs)
        enough = max(ENOUGH_STEPS // n_rows, FEWEST_EPOCHS)
        return USUAL_EPOCHS if self.schedule == "classic" else min(enough, USUAL_EPOCHS)

    def _objective(self) -> Objective:
        if self.schedule == "classic":
            return ClassicObjective(HINGE, Penalty(l2=2 / self.n_iter_), mean=True)
        return Objective(HINGE, Penalty(l2=1.0), self.C)


def _attributes(fit: LinearFit) -> dict[str, Any]:
    return {"coef_": fit.coef, "intercept_": fit.intercept}
