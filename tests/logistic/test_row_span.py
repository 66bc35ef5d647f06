"""Wide dense fits start in the span of their rows, and end at the optimum whatever that gave."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastml import LogisticRegression
from fastml._solvers.smooth import row_span


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("flaw", ["none", "repeats", "offset", "units", "unweighted outlier"])
def test_the_optimum_is_that_of_the_plain_route(rng, n_classes, fit_intercept, flaw):
    X, y, weight = rng.normal(size=(60, 2000)), np.arange(60) % n_classes, rng.uniform(1, 2, 60)
    if flaw == "repeats":
        X[:10] = X[10:20]
    elif flaw == "offset":
        X += 100
    elif flaw == "units":
        X[:, 0] *= 1e6
    elif flaw == "unweighted outlier":
        X[5], weight[5] = 1e100, 0
    model = LogisticRegression(fit_intercept=fit_intercept, warm_start=True)
    for C in 1, 10:
        plain = LogisticRegression(C=C, fit_intercept=fit_intercept, tol=1e-6)
        plain.fit(sp.csr_array(X), y, weight)
        model.set_params(C=C).fit(X, y, weight)
        objectives = [fitted.objective(X, y, sample_weight=weight) for fitted in (model, plain)]
        assert_allclose(*objectives, rtol=1e-6)


def test_the_start_needs_only_confirming(rng, monkeypatch):
    X, y = rng.normal(size=(60, 2000)), np.arange(60) % 2
    assert LogisticRegression().fit(X, y).n_iter_ == 1
    monkeypatch.setattr(row_span, "MOST_ROWS", 0)
    assert LogisticRegression().fit(X, y).n_iter_ > 1
