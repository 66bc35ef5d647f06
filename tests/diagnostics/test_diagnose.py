import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression as ScikitLogistic
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import fastml as fm
from benchmarks.verdicts import problem, scenarios
from fastml.diagnostics._verdict import judge

SCENARIOS = list(scenarios(np.random.default_rng(0)))[::2]


def diagnose(estimator, X, y, **options):
    return fm.diagnose(estimator, X, y, **{"cv": 3, "random_state": 0} | options)


@pytest.mark.parametrize(
    ("name", "cause", "estimator", "X", "y"), SCENARIOS, ids=[s[0] for s in SCENARIOS]
)
def test_known_causes(name, cause, estimator, X, y):
    assert diagnose(estimator, X, y).verdict == cause


@pytest.mark.parametrize("scoring", ["neg_log_loss", "roc_auc", "f1"])
def test_the_verdict_holds_under_other_scorers(rng, scoring):
    X, y = problem(rng, 300, 2, "ring", True, 0.1)
    report = diagnose(fm.LogisticRegression(), X, y, scoring=scoring)
    assert report.verdict == "underfitting"
    assert "More rows will not help." in report.advice


def test_labels_without_signal_are_not_called_underfitting(rng):
    report = diagnose(fm.LogisticRegression(), rng.normal(size=(600, 3)), rng.integers(2, size=600))
    assert report.verdict == "inconclusive"


def test_noisy_folds_allow_no_verdict():
    validation = np.array([0.1, 0.9, 0.3, 0.8, 0.2])
    assert judge(np.full(5, 0.6), validation, np.full(5, 0.55))[0] == "inconclusive"


def test_sorted_labels_reach_every_point_of_the_curve():
    report = diagnose(fm.LinearDiscriminantAnalysis(), *load_iris(return_X_y=True))
    assert report.verdict == "good fit"
    assert report.validation_scores.min() > 0.7


def test_foreign_estimators_text_columns_groups_and_sparse_rows(rng):
    X, y = problem(rng, 300, 3, "linear", True, 1.0)
    frame = pd.DataFrame(X).add_prefix("x").assign(town=rng.choice(list("abc"), 300))
    encode = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encode, DecisionTreeClassifier(random_state=0))
    groups = rng.integers(9, size=300)
    assert diagnose(model, frame, y, cv=GroupKFold(3), groups=groups).verdict == "overfitting"
    assert diagnose(fm.KNeighborsClassifier(1), sp.csr_array(X), y).verdict == "overfitting"


def test_faults_in_the_data_are_named_and_stay_text(rng):
    X, y = problem(rng, 200, 2, "linear", True, 0.3)
    frame = pd.DataFrame({"a": X[:, 0], "<b>": X[:, 1] * 1e4, "twin": X[:, 0], "flat": 0.7})
    y[:3] = 2
    report = diagnose(fm.KNeighborsClassifier(), frame, y)
    assert set(report.findings) == {
        "mixed scales",
        "constant columns",
        "duplicate columns",
        "rare classes",
    }
    assert "'a' = 'twin'" in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    scaled = make_pipeline(fm.StandardScaler(), fm.KNeighborsClassifier())
    assert "mixed scales" not in diagnose(scaled, frame, y).findings


@pytest.mark.parametrize(
    ("estimator", "finding"),
    [
        (ScikitLogistic(max_iter=1), "not converged"),
        (fm.LinearRegression(solver="gd", learning_rate=10), "learning rate too high"),
        (
            fm.SGDClassifier(
                learning_rate="constant", eta0=5, tol=None, max_iter=30, random_state=0
            ),
            "learning rate too high",
        ),
        (fm.LogisticRegression(C=1e4, solver="gd", max_iter=500), "trained past the best"),
    ],
)
def test_faults_in_training_are_named(rng, estimator, finding):
    X, y = problem(rng, 150, 40, "linear", True, 1.0)
    assert finding in diagnose(estimator, X, y).findings


def test_a_sound_fit_has_no_findings(rng):
    assert (
        diagnose(fm.LogisticRegression(), *problem(rng, 200, 3, "linear", True, 0.5)).findings == {}
    )


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="classifier or a regressor"):
        fm.diagnose(fm.PCA(), [[1]], [1])
    with pytest.raises(ValueError, match="NaN"):
        fm.diagnose(fm.Ridge(), [[1], [np.nan]] * 5, [1, 2] * 5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_optimiser_or_the_objective_is_blamed(rng):
    X, y = problem(rng, 200, 3, "linear", False, 0.3)
    exact, hurried = fm.Ridge().fit(X, y), fm.Ridge(solver="gd", learning_rate=0.01, max_iter=2)
    assert fm.diagnose_objective(hurried, exact, X, y, "r2").verdict == "optimiser"
    assert fm.diagnose_objective(fm.Ridge(1e3), exact, X, y, "r2").verdict == "objective"
    assert fm.diagnose_objective(exact, fm.Ridge(1e3), X, y, "r2").verdict == "neither"
    with pytest.raises(TypeError, match="rival must be a linear model"):
        fm.diagnose_objective(exact, fm.KNeighborsRegressor(), X, y, "r2")
