"""Why is this model bad: too simple, too flexible, or as good as the data allows?"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils import check_consistent_length

from fastml._data.ingest import is_lazy
from fastml._params import CV, N_JOBS, seed_from
from fastml._typing import Array, Data, Seed
from fastml.diagnostics._curves import Experiment, make_splits
from fastml.diagnostics._findings import inspect
from fastml.diagnostics._report import Report
from fastml.diagnostics._verdict import judge
from fastml.plot._canvas import canvas, legend, title

ADVICE = {
    "overfitting": [
        "Get more training rows.",
        "Regularise more: a smaller C, a larger alpha, more neighbours, a wider kernel.",
        "Use fewer features, through SelectKBest, Lasso or PCA.",
    ],
    "underfitting": [
        "Add features: new measurements, or PolynomialFeatures of the present ones.",
        "Use a richer model, such as a kernel SVM.",
        "Regularise less: a larger C, a smaller alpha, fewer neighbours.",
        "If the solver stopped early, give it more iterations.",
        "More rows will not help.",
    ],
    "good fit": ["To do better, look for features that carry new information, or cleaner labels."],
    "inconclusive": ["Get more rows, or repeat the folds with RepeatedKFold, to lower the noise."],
}


@dataclass(repr=False)
class Diagnosis(Report):
    """What :func:`diagnose` found. Print it, show it in a notebook, or plot it.

    Attributes
    ----------
    verdict : {"underfitting", "overfitting", "good fit", "inconclusive"}
        The judgement.
    reason : str
        Why, in a sentence.
    evidence : dict of str to str
        The scores that it rests on, formatted.
    advice : list of str
        What to try.
    findings : dict of str to str
        What else was seen: "not converged", "learning rate too high", "trained past the best",
        "mixed scales", "constant columns", "duplicate columns" or "rare classes", with details.
    train_sizes : ndarray of shape (n_sizes,)
        Rows trained on at each point of the learning curve.
    train_scores, validation_scores : ndarray of shape (n_sizes, n_folds)
        The learning curve; NaN where a fit failed.
    baseline_scores, reference_scores : ndarray of shape (n_folds,)
        Validation scores of the trivial baseline and of the best reference model.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from fastml import LogisticRegression, diagnose
    >>> X, y = make_circles(200, noise=0.05, random_state=0)
    >>> diagnose(LogisticRegression(), X, y, random_state=0).validation_scores.shape
    (5, 5)
    """

    train_sizes: Array
    train_scores: Array
    validation_scores: Array
    baseline_scores: Array
    reference_scores: Array

    def plot(self, ax: Any = None) -> Any:
        """Draw the learning curve between the baseline and the reference.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        sklearn.model_selection.LearningCurveDisplay
            With the figure in ``figure_`` and the axes in ``ax_``.
        """
        from sklearn.model_selection import LearningCurveDisplay

        ax = canvas(ax)
        display = LearningCurveDisplay(
            train_sizes=self.train_sizes,
            train_scores=self.train_scores,
            test_scores=self.validation_scores,
            score_name="Score",
        ).plot(ax=ax, line_kw={"marker": "o"})
        lines = [
            *display.lines_,
            ax.axhline(self.reference_scores.mean(), color="C2", linestyle="--"),
            ax.axhline(self.baseline_scores.mean(), color="grey", linestyle=":"),
        ]
        legend(ax, lines, ["Training", "Validation", "Best reference", "Baseline"])
        title(ax, f"{self.subject}: {self.verdict}")
        return display


def diagnose(
    estimator: Any,
    X: Data,
    y: Data,
    *,
    cv: Any = None,
    scoring: Any = None,
    n_jobs: int | None = None,
    random_state: Seed = None,
    groups: Data = None,
) -> Diagnosis:
    """Say whether a model underfits or overfits, and what to do about it.

    The model's learning curve is set against a trivial baseline and the best of a few flexible
    reference models, so that error which no model can remove is not held against it.

    Parameters
    ----------
    estimator : classifier, regressor or Pipeline
        Any that follows scikit-learn's protocol. It is cloned, and left as it is.
    X : array-like, data frame or sparse matrix
        Whatever the estimator takes.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Targets.
    cv : int, splitter or iterable, default=None
        The folds. A number, 5 by default, gives shuffled folds, stratified for a classifier.
    scoring : str or callable, default=None
        A scikit-learn scorer; by default accuracy or R².
    n_jobs : int, default=None
        Processes to spread the fits over.
    random_state : int, RandomState or Generator, default=None
        Seeds the shuffles and the reference models.
    groups : array-like of shape (n_samples,), default=None
        Passed to the splitter.

    Returns
    -------
    Diagnosis
        The verdict, its evidence, advice, and anything else that was seen.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from fastml import LogisticRegression, diagnose
    >>> X, y = make_circles(200, noise=0.05, random_state=0)
    >>> diagnose(LogisticRegression(), X, y, random_state=0).verdict
    'underfitting'
    """
    CV.check("cv", cv, "diagnose")
    N_JOBS.check("n_jobs", n_jobs, "diagnose")
    classifies = is_classifier(estimator)
    if not classifies and not is_regressor(estimator):
        raise TypeError(f"diagnose needs a classifier or a regressor. Got {estimator!r}.")
    if is_lazy(X):
        raise TypeError("diagnose needs all rows in memory. Pass a sample, after .compute().")
    y, seed = np.asarray(y), seed_from(random_state)
    check_consistent_length(X, y)
    scorer = get_scorer(scoring or ("accuracy" if classifies else "r2"))

    with warnings.catch_warnings(action="ignore"):  # those that matter become findings
        experiment = Experiment(X, y, classifies, [], scorer, n_jobs)
        findings = inspect(estimator, experiment)
        experiment.splits = make_splits(cv, X, y, groups, classifies, seed)
        sizes, train, validation = experiment.learning_curve(estimator)
        baseline, perfect = experiment.baseline(), experiment.perfect()
        reference_name, reference = experiment.best_reference(estimator, seed)

    scores = {
        "Training": train[-1],
        "Validation": validation[-1],
        f"Reference, {reference_name}": reference,
        "Trivial baseline": baseline,
    }
    room = perfect - baseline.mean()
    if not np.isfinite(list(scores.values())).all():
        verdict, reason = "inconclusive", "The model could not be fitted and scored on every fold."
    elif room <= 0:
        verdict, reason = "inconclusive", "The trivial baseline is already perfect."
    else:
        skills = [(s - baseline.mean()) / room for s in (train[-1], validation[-1], reference)]
        verdict, reason = judge(*skills)

    evidence = {name: f"{s.mean():.4g} ± {s.std():.2g}" for name, s in scores.items()}
    evidence["Validation, on half the rows"] = f"{validation[len(sizes) // 2].mean():.4g}"
    subject = type(estimator[-1] if isinstance(estimator, Pipeline) else estimator).__name__
    return Diagnosis(
        subject, verdict, reason, evidence, list(ADVICE[verdict]), findings,
        sizes, train, validation, baseline, reference,
    )  # fmt: skip
