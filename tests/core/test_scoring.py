import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import accuracy_score, r2_score

from fastml import GaussianNB, Ridge

HOLDERS = {"array": np.asarray, "list": np.ndarray.tolist, "pandas": pd.Series, "polars": pl.Series}
X = np.random.default_rng(0).normal(size=(60, 2))
CODES = np.digitize(X[:, 0] + np.sin(np.arange(60)), [-0.5, 0.5])
WEIGHTS = [None, np.arange(60) % 4]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("y", [CODES, CODES > 0, 2.0 * CODES, np.array(["a", "b", "c"])[CODES]])
def test_accuracy_is_scikit_learns(holder, weight, y):
    model = GaussianNB().fit(X, HOLDERS[holder](y))
    expected = accuracy_score(y, model.predict(X), sample_weight=weight)
    assert model.score(X, HOLDERS[holder](y), weight) == pytest.approx(expected)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("y", [CODES, CODES + 1e9, CODES.astype(np.uint8), np.ones(60)])
def test_r2_is_scikit_learns(holder, weight, y):
    model = Ridge().fit(X, y)
    expected = r2_score(y, model.predict(X), sample_weight=weight)
    assert model.score(X, HOLDERS[holder](y), weight) == pytest.approx(expected)


def test_r2_averages_over_targets():
    Y = np.c_[CODES, CODES**2]
    model = Ridge().fit(X, Y)
    assert model.score(X, Y) == pytest.approx(r2_score(Y, model.predict(X)))


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (GaussianNB(), CODES + 0.5, "continuous"),
        (GaussianNB(), CODES.astype(str), "[Mm]ix"),
        (GaussianNB(), CODES[1:], "inconsistent"),
        (Ridge(), np.where(CODES, 1, np.nan), "NaN"),
        (Ridge(), CODES[1:], "inconsistent"),
    ],
)
def test_targets_that_cannot_be_compared_are_named(model, y, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(X, CODES).score(X, y)


@pytest.mark.parametrize("weighted", [False, True])
def test_many_float32_rows_are_scored_in_float64(rng, weighted):
    X = rng.normal(size=(70_001, 1)).astype(np.float32)
    y = (1000 + X[:, 0] + rng.normal(size=len(X))).astype(np.float32)
    weight, model = rng.random(len(X)) if weighted else None, Ridge().fit(X, y)
    expected = r2_score(y.astype(float), model.predict(X).astype(float), sample_weight=weight)
    assert model.score(X, y, weight) == pytest.approx(expected, rel=1e-12)
