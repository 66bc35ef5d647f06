"""Float32 may guide a working set, but must never show in its answer."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastml import Lasso
from fastml._data.rows import Block, MemoryRows
from fastml._solvers.lasso.columns import Columns

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def relative_gap(model, X, y):
    """The lasso's duality gap at the shrunk residual, by the textbook's formula."""
    X, y = X - X.mean(axis=0), y - y.mean()
    residual = y - X @ model.coef_
    primal = np.mean(residual**2) / 2 + model.alpha * abs(model.coef_).sum()
    dual_point = residual * min(1, model.alpha * len(y) / abs(X.T @ residual).max())
    return 1 - (np.mean(dual_point * y) - np.mean(dual_point**2) / 2) / primal


@pytest.mark.parametrize("shape", [(150, 500), (1200, 450)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("spread", "noise", "alpha", "tol"),
    [
        pytest.param(1, 1, 0.05, 1e-4, id="easy"),
        pytest.param(1, 1, 0.05, 1e-8, id="tight"),
        pytest.param(1, 0, 1e-5, 1e-4, id="noiseless"),
        pytest.param(1e-3, 1e-3, 1e-6, 1e-2, id="parallel"),
    ],
)
def test_the_gap_is_that_of_the_unrounded_data(
    rng, monkeypatch, shape, order, spread, noise, alpha, tol
):
    monkeypatch.setattr("fastml._solvers.lasso.columns.FEWEST_SINGLE_ROWS", 0)
    X = np.asarray(spread * rng.normal(size=shape) + rng.normal(size=(shape[0], 1)), order=order)
    y = X[:, :20] @ rng.normal(size=20) + noise * rng.normal(size=len(X))
    model = Lasso(alpha, tol=tol).fit(X, y)
    assert relative_gap(model, X, y) <= 2 * tol / 100


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, sp.csr_array])
def test_a_warm_start_is_judged_where_it_stands(rng, layout):
    X = rng.normal(size=(700, 800)) + 1
    y = X[:, :20] @ rng.normal(size=20) + rng.normal(size=700)
    model = Lasso(0.1, warm_start=True, tol=1e-6).fit(layout(X), y)
    assert model.set_params(tol=1e-4).fit(layout(X), y).n_iter_ == 1
    assert_allclose(model.loss_curve_, [model.objective(X, y)])
    assert relative_gap(model.set_params(alpha=0.05).fit(layout(X), y), X, y) <= 2e-6


@pytest.mark.kernel
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("twist", ["none", "offset", "odd first rows", "huge"])
def test_measures_and_scans_match_their_formulas(rng, centred, order, twist):
    X, y, weight = rng.normal(size=(3000, 9)), rng.normal(size=3000) + 5, rng.random(3000)
    X[:, 3], weight[::7] = 2.5, 0
    X[:, 0] += 1e6 * (twist == "offset")
    X[:40, 1] += 1e3 * (twist == "odd first rows")
    X[:, 2] *= 1e30 if twist == "huge" else 1
    rows = MemoryRows(Block(np.asarray(X, order=order), y, weight))
    columns, share = Columns(rows, centred), weight / weight.sum()

    both = np.column_stack([X, y])
    mean = centred * (both[0] + share @ (both - both[0]))
    X, y = X - mean[:-1], y - mean[-1]
    assert_allclose(columns.mean, mean, rtol=1e-9)
    assert_allclose(columns.norms, share @ X**2, rtol=1e-9)
    coef = rng.normal(size=9) / abs(X).max(axis=0).clip(1)
    for scan, residual in (columns.at_zero, y), (columns.scan(coef), y - X @ coef):
        assert_allclose(scan.correlations, (share * residual) @ X, rtol=1e-6)
        assert_allclose(scan.rss, share @ residual**2, rtol=1e-9)
