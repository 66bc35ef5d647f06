"""A rival scores better: is the optimiser or the objective to blame?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import check_scoring

from fastml._typing import Data
from fastml.diagnostics._report import Report

CERTIFIED = 1e-6  # a converged fit may be this far above the optimum, relatively

OUTCOMES = {
    "optimiser": (
        "The rival's weights have a lower value of the model's own objective, so the model's "
        "optimiser has not converged.",
        ["Raise max_iter or lower tol.", "Scale the columns, or change the solver or its rate."],
    ),
    "objective": (
        "The model's weights have the lower value of its own objective, yet score worse. "
        "It is minimising the wrong thing.",
        ["Change the penalty, the loss or the class weights. More iterations will not help."],
    ),
    "neither": ("The rival does not score better than the model.", []),
}


@dataclass(repr=False)
class ObjectiveDiagnosis(Report):
    """What :func:`diagnose_objective` found.

    Attributes
    ----------
    verdict : {"optimiser", "objective", "neither"}
        What is to blame; "neither" where the rival does not score better.
    reason : str
        Why, in a sentence.
    advice : list of str
        What to try.
    model_score, rival_score : float
        Under the user's scorer.
    model_objective, rival_objective : float
        The model's objective, at its own weights and at the rival's.

    Examples
    --------
    >>> from fastml import LinearRegression, Ridge, diagnose_objective
    >>> report = diagnose_objective(Ridge(9), LinearRegression(), [[0], [1], [2]], [0, 1, 2], "r2")
    >>> report.model_objective < report.rival_objective
    True
    """

    model_score: float
    rival_score: float
    model_objective: float
    rival_objective: float


def diagnose_objective(
    model: Any, rival: Any, X: Data, y: Data, scoring: Any = None
) -> ObjectiveDiagnosis:
    """Say why a rival linear model scores better.

    If the rival's weights also have a lower value of the model's own objective, the model's
    optimiser has not converged. If not, the objective is the wrong one for this score.

    Parameters
    ----------
    model : linear model
        A fastml estimator with an ``objective`` method. If unfitted, a clone is fitted on X and y.
    rival : linear model
        Any estimator with ``coef_`` and ``intercept_`` on the same features; likewise.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows that the model was trained on.
    y : array-like of shape (n_samples,)
        Their targets.
    scoring : str or callable, default=None
        The scikit-learn scorer that matters to you; by default the model's ``score``.

    Returns
    -------
    ObjectiveDiagnosis
        The verdict, with both scores and both objectives.

    Examples
    --------
    >>> from fastml import LinearRegression, Ridge, diagnose_objective
    >>> diagnose_objective(Ridge(9), LinearRegression(), [[0], [1], [2]], [0, 1, 2], "r2").verdict
    'objective'
    """
    if not callable(getattr(model, "objective", None)):
        raise TypeError(f"model must be a fastml linear model, with an objective. Got {model!r}.")
    model, rival = (m if hasattr(m, "coef_") else clone(m).fit(X, y) for m in (model, rival))
    if not hasattr(rival, "coef_"):
        raise TypeError(f"rival must be a linear model, with coef_ and intercept_. Got {rival!r}.")
    if not np.array_equal(getattr(model, "classes_", ()), getattr(rival, "classes_", ())):
        raise ValueError("The model and its rival must have the same classes.")

    scorer = check_scoring(model, scoring)
    own_score, rival_score = (float(scorer(m, X, y)) for m in (model, rival))
    own, rivals = model.objective(X, y), model.objective(X, y, rival.coef_, rival.intercept_)
    if rival_score <= own_score:
        verdict = "neither"
    else:
        verdict = "optimiser" if rivals < own - CERTIFIED * abs(own) else "objective"
    reason, advice = OUTCOMES[verdict]
    evidence = {
        "Score of the model": f"{own_score:.6g}",
        "Score of the rival": f"{rival_score:.6g}",
        "Objective at the model's weights": f"{own:.8g}",
        "Objective at the rival's weights": f"{rivals:.8g}",
    }
    subject = f"{type(model).__name__} against {type(rival).__name__}"
    return ObjectiveDiagnosis(
        subject, verdict, reason, evidence, list(advice), {}, own_score, rival_score, own, rivals
    )
