import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.model_selection import LearningCurveDisplay, ValidationCurveDisplay

import fastml as fm

X, y = make_blobs(80, centers=2, cluster_std=1.5, random_state=0)
NAMES = [r"$\broken$", "_hidden"]
FRAME = pd.DataFrame(X, columns=NAMES)


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # raises if a name was read as mathematics
    plt.close("all")


def test_loss_curves_and_margin_violations():
    model = fm.SGDClassifier(random_state=0).fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:])
    training, validation = fm.LossCurveDisplay.from_estimator(model).lines_
    assert_array_equal(training.get_ydata(), model.loss_curve_)
    assert_array_equal(validation.get_ydata(), model.validation_loss_curve_)
    model = fm.SubgradientSVC(random_state=0).fit(X, y)
    assert_array_equal(
        fm.MarginViolationsDisplay.from_estimator(model).line_.get_ydata(), model.errors_
    )


def test_kernel_and_linear_svms_ring_the_same_points():
    kernel, linear = (
        fm.SVMBoundaryDisplay.from_estimator(model.fit(FRAME, y), FRAME, y)
        for model in (fm.SVC(kernel="linear", tol=1e-6), fm.LinearSVC(loss="hinge", tol=1e-8))
    )
    assert_allclose(
        np.sort(kernel.support_vectors, axis=0), np.sort(linear.support_vectors, axis=0)
    )
    assert kernel.contours_.levels.tolist() == [-1, 0, 1]


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_an_ellipse_holds_95_percent_of_a_gaussian(rng, kind):
    mixing = {"diag": np.diag([1, 2, 3]), "spherical": np.eye(3)}.get(kind, rng.normal(size=(3, 3)))
    points = rng.normal(size=(3000, 3)) @ mixing
    model = fm.GaussianMixture(covariance_type=kind).fit(points)
    (ellipse,) = fm.ClusterDisplay.from_estimator(model, points, features=(2, 0)).ellipses_
    unit = ellipse.get_patch_transform().inverted().transform(points[:, [2, 0]])
    assert np.mean(np.hypot(*unit.T) < 1) == pytest.approx(0.95, abs=0.015)


def test_centres_by_column_name():
    model = fm.KMeans(2, random_state=0).fit(FRAME)
    display = fm.ClusterDisplay.from_estimator(model, FRAME, features=NAMES[::-1])
    assert_array_equal(display.centers, model.cluster_centers_[:, ::-1])
    with pytest.raises(ValueError, match="features must be"):
        fm.ClusterDisplay.from_estimator(model, FRAME, features=(0, 5))


def test_components():
    variance = fm.ExplainedVarianceDisplay.from_estimator(fm.PCA().fit(X))
    assert variance.line_.get_ydata()[-1] == pytest.approx(1)
    loadings = fm.FactorLoadingsDisplay.from_estimator(fm.FactorAnalysis(1).fit(FRAME * 100))
    assert np.abs(loadings.image_.get_array()).max() <= 1


def test_the_path_passes_through_the_model_and_names_every_feature():
    model = fm.LassoCV().fit(FRAME, y)
    display = fm.RegularizationPathDisplay.from_estimator(model, FRAME, y)
    assert_allclose(
        display.coefs[:, np.argmin(abs(display.alphas - model.alpha_))], model.coef_, atol=1e-4
    )
    assert "_hidden" in [text.get_text() for text in display.ax_.get_legend().get_texts()]


def test_a_diagnosis_plots_its_learning_curve():
    report = fm.diagnose(fm.GaussianNB(), X, y, cv=2, random_state=0)
    assert_allclose(report.plot().lines_[1].get_ydata(), report.validation_scores.mean(axis=1))


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(ValueError, match="fitted estimator"):
        fm.LossCurveDisplay.from_estimator(fm.Lasso())


@pytest.mark.parametrize("model", [fm.SVC(), fm.LogisticRegression(), fm.KNeighborsClassifier()])
def test_scikit_learns_own_displays(model):
    boundary = DecisionBoundaryDisplay.from_estimator(model.fit(X, y), X, grid_resolution=9)
    assert np.ptp(boundary.response) > 0
    curve = LearningCurveDisplay.from_estimator(model, X, y, cv=2, train_sizes=[0.5, 1.0])
    parameter = "C" if hasattr(model, "C") else "n_neighbors"
    sweep = ValidationCurveDisplay.from_estimator(
        model, X, y, param_name=parameter, param_range=[3, 5], cv=2
    )
    assert min(curve.test_scores.min(), sweep.test_scores.min()) > 0.6
