"""Changing the import is the whole migration: scikit-learn's names are all here, in its shapes."""

import importlib
import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

import fastml
from tests.stress.every import METHODS, NAMES, SETTINGS, assert_same, dataset, make, outputs

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
namesakes = pytest.mark.parametrize("name", [name for name in NAMES if name != "SubgradientSVC"])


def namesake(name):
    home = getattr(fastml, name).__module__.replace("fastml", "sklearn")
    return getattr(importlib.import_module(home), name)


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


@namesakes
def test_parameters_and_methods(name):
    ours, theirs = getattr(fastml, name), namesake(name)
    current = {key for key, value in theirs().get_params().items() if value != "deprecated"}
    assert current <= ours().get_params().keys()
    assert positional(ours) == positional(theirs)
    for key, method in inspect.getmembers(theirs, inspect.isfunction):
        if not key.startswith(("_", "set_")):
            expected = positional(method)
            assert positional(getattr(ours, key))[: len(expected)] == expected, key


@namesakes
@pytest.mark.parametrize("n_classes", [2, 3])
def test_fitted_attributes_and_outputs_have_the_same_shapes(name, n_classes):
    X, y = dataset(name)
    y = y % n_classes if y.dtype.kind == "i" else y
    ours, theirs = make(name).fit(X, y), namesake(name)(**SETTINGS.get(name, {})).fit(X, y)
    for key, value in vars(theirs).items():
        if key.endswith("_") and not key.startswith("_"):
            own = getattr(ours, key)
            if isinstance(value, np.ndarray):
                assert np.shape(own) == value.shape, key
    for method in METHODS:
        if hasattr(theirs, method):
            assert getattr(ours, method)(X).shape == getattr(theirs, method)(X).shape, method


@pytest.mark.parametrize("name", NAMES)
def test_pipelines_searches_and_frames(name):
    X, y = dataset(name)
    frame, model = pd.DataFrame(X).add_prefix("x"), make(name)
    pipeline = Pipeline([("select", fastml.VarianceThreshold()), ("model", clone(model))])
    pipeline.set_output(transform="pandas")
    search = GridSearchCV(
        pipeline, {"select__threshold": [0.0]}, scoring=lambda *_: 0, cv=2, error_score="raise"
    )
    best = search.fit(frame, y).best_estimator_[-1]
    assert best.feature_names_in_.tolist() == list(frame)
    assert_same(outputs(best, frame), outputs(model.fit(X, y), X), 1e-2)
