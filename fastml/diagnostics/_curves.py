"""Cross-validated scores: of the model as data grows, and of what it is judged against."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import KFold, StratifiedKFold, check_cv, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline

from fastml._data.features import as_features
from fastml._typing import Array, Data

FRACTIONS = 0.1, 0.25, 0.5, 0.75, 1.0
MAX_KERNEL_ROWS = 5000  # a reference must stay cheap beside the model's own fits
MAX_TREE_COLUMNS = 200

Splits = list[tuple[Array, Array]]


@dataclass
class Experiment:
    """The data, folds and scorer that every model is measured on."""

    X: Data
    y: Array
    classifies: bool
    splits: Splits  # training indices in an order whose every prefix is a fair sample
    scorer: Any
    n_jobs: int | None

    def scores(self, estimator: Any, splits: Splits, *, train: bool = False) -> dict[str, Array]:
        """NaN where a fit or its scoring fails, as it may on very few rows."""
        try:
            return dict(
                cross_validate(
                    estimator,
                    self.X,
                    self.y,
                    cv=splits,
                    scoring=self.scorer,
                    n_jobs=self.n_jobs,
                    return_train_score=train,
                )
            )
        except ValueError:  # every fit failed
            return dict.fromkeys(["train_score", "test_score"], np.full(len(splits), np.nan))

    def learning_curve(self, estimator: Any) -> tuple[Array, Array, Array]:
        """Rows trained on, and the training and validation scores as (sizes, folds)."""
        splits = [
            (np.sort(train[: max(2, round(fraction * len(train)))]), test)
            for fraction in FRACTIONS
            for train, test in self.splits
        ]
        result, shape = self.scores(estimator, splits, train=True), (len(FRACTIONS), -1)
        sizes = np.reshape([len(train) for train, _ in splits], shape).mean(axis=1).round()
        train, validation = (result[f"{part}_score"].reshape(shape) for part in ("train", "test"))
        return sizes.astype(int), train, validation

    def baseline(self) -> Array:
        """Scores of always giving the commonest class, or the mean."""
        trivial = DummyClassifier() if self.classifies else DummyRegressor()
        return self.scores(trivial, self.splits)["test_score"]

    def perfect(self) -> float:
        """The score of making no mistake."""
        oracle = (_ClassOracle if self.classifies else _Oracle)(self.y)
        return float(self.scorer(oracle, self.X, self.y))

    def best_reference(self, estimator: Any, seed: int) -> tuple[str, Array]:
        """The name and scores of the best of a few general-purpose models."""
        name, best = "the baseline", self.baseline()
        for candidate, model, max_rows in _references(self, estimator, seed):
            splits = [(train[:max_rows], test) for train, test in self.splits]
            scores = self.scores(model, splits)["test_score"]
            if scores.mean() > best.mean():
                name, best = candidate, scores
        return name, best


def make_splits(cv: Any, X: Data, y: Array, groups: Data, classifies: bool, seed: int) -> Splits:
    rng, stratify = np.random.default_rng(seed), classifies and y.ndim == 1
    codes = np.unique(y, return_inverse=True)[1] if stratify else np.zeros(len(y), int)
    if cv is None or isinstance(cv, int | np.integer):
        n_folds = 5 if cv is None else cv
        kind = StratifiedKFold if stratify and np.bincount(codes).max() >= n_folds else KFold
        cv = kind(n_folds, shuffle=True, random_state=seed % 2**32)
    rows = np.arange(len(y))
    splits = check_cv(cv).split(X, y, groups)
    return [
        (_spread_classes(rng.permutation(rows[train]), codes), rows[test]) for train, test in splits
    ]


def _spread_classes(indices: Array, codes: Array) -> Array:
    """Reorder so that each class is spaced evenly, starting at the front."""
    position = np.empty(len(indices))
    for code in np.unique(codes[indices]):
        members = codes[indices] == code
        position[members] = np.linspace(0, 1, members.sum(), endpoint=False)
    return indices[np.argsort(position, kind="stable")]


def numeric_or_none(X: Data) -> Any:
    try:
        return as_features(X)
    except (TypeError, ValueError):
        return None


def _references(experiment: Experiment, estimator: Any, seed: int) -> list[tuple[str, Any, Any]]:
    """Name, model and the most rows to train it on. One that cannot take the data scores NaN."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.impute import SimpleImputer

    from fastml.linear_model import LogisticRegression, Ridge
    from fastml.preprocessing import StandardScaler
    from fastml.svm import SVC, SVR

    # The user's own steps may be what loses the signal, so they are kept only where the raw
    # columns are not numbers.
    X, steps = numeric_or_none(experiment.X), []
    if X is None and isinstance(estimator, Pipeline) and len(estimator) > 1:
        steps = [clone(estimator[:-1])]
        X = numeric_or_none(clone(steps[0]).fit_transform(experiment.X, experiment.y))
    if X is None:
        return []
    sparse = sp.issparse(X)
    if np.isnan(X.data if sparse else X).any():
        steps.append(SimpleImputer())
    if not sparse:  # sparse columns are counts, where a rare one must not be blown up
        steps.append(StandardScaler())

    def kernel_machine(C: float) -> Any:
        if not experiment.classifies:
            return TransformedTargetRegressor(SVR(C=C), transformer=StandardScaler())
        return SVC(C=C, probability=_needs_probabilities(experiment), random_state=seed % 2**32)

    models: list[tuple[str, Any, int | None]] = []
    for C in 1.0, 0.01:
        linear = LogisticRegression(C=C) if experiment.classifies else Ridge(alpha=1 / C)
        models.append(("a regularised linear model", linear, None))
    models += [
        ("an RBF support vector machine", kernel_machine(C), MAX_KERNEL_ROWS) for C in (1, 10)
    ]
    if not sparse and X.shape[1] <= MAX_TREE_COLUMNS:
        trees = (
            HistGradientBoostingClassifier
            if experiment.classifies
            else HistGradientBoostingRegressor
        )
        boosted = trees(
            max_iter=40, learning_rate=0.2, max_leaf_nodes=12, random_state=seed % 2**32
        )
        models.append(("gradient-boosted trees", boosted, None))
    return [(name, make_pipeline(*steps, model), rows) for name, model, rows in models]


def _needs_probabilities(experiment: Experiment) -> bool:
    oracle = _ClassOracle(experiment.y)
    experiment.scorer(oracle, experiment.X, experiment.y)
    return oracle.asked_for_probabilities


class _Oracle(BaseEstimator):
    def __init__(self, y: Array) -> None:
        self.y = y

    def predict(self, X: Data) -> Array:
        return self.y


class _ClassOracle(_Oracle):
    asked_for_probabilities = False

    @property
    def classes_(self) -> Array:
        return np.unique(self.y)

    def predict_proba(self, X: Data) -> Array:
        self.asked_for_probabilities = True
        return (self.y[:, None] == self.classes_).astype(float)

    def __sklearn_tags__(self) -> Any:
        return DummyClassifier().__sklearn_tags__()
