import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.callback import ScoringMonitor
from sklearn.model_selection import GridSearchCV

from fastml import Lasso
from fastml._base import FORMAT_VERSION

rng = np.random.default_rng(0)
X = rng.normal(size=(150, 600))
y = X[:, :90].sum(axis=1)


class Recorder:
    def __init__(self, stop=False, error=None):
        self.events, self.stop, self.error = [], stop, error

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context):
        self.events.append(f"end {context.task_name}")
        if self.error:
            raise self.error
        return self.stop


def test_callbacks_hear_of_every_iteration():
    recorder = Recorder()
    model = Lasso(0.05).set_callbacks(recorder).fit(X, y)
    iterations = ["begin iteration", "end iteration"] * model.n_iter_
    assert model.n_iter_ > 1
    assert recorder.events == ["setup", "begin fit", *iterations, "end fit", "teardown"]


@pytest.mark.filterwarnings("error")
def test_a_callback_can_stop_the_fit():
    assert Lasso(0.05).set_callbacks(Recorder(stop=True)).fit(X, y).n_iter_ == 1


def test_callbacks_get_a_usable_model():
    monitor = ScoringMonitor(scoring="r2")
    model = Lasso(0.05).set_callbacks(monitor).fit(X, y)
    scores = [entry["r2"] for entry in monitor.get_logs().data]
    assert max(scores) == pytest.approx(model.score(X, y), abs=1e-3)


def test_callbacks_survive_a_search():
    recorder = Recorder()
    GridSearchCV(Lasso().set_callbacks(recorder), {"alpha": [1, 2]}, cv=2).fit(X, y)
    assert recorder.events.count("begin fit") == 5


def test_verbose_draws_a_bar(capsys):
    Lasso(0.05, verbose=1).fit(X, y)
    assert "Lasso" in capsys.readouterr().err


def test_an_interrupted_refit_leaves_the_model_as_it_was():
    model = Lasso(0.1).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(KeyboardInterrupt):
        model.set_callbacks(Recorder(error=KeyboardInterrupt)).fit(X[:, :5], -y)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize("value", [-1, "1", np.nan, np.inf, None, [1]])
def test_a_bad_parameter_is_named(value):
    with pytest.raises(ValueError, match="'alpha' parameter of Lasso"):
        Lasso(value).fit(X, y)


def test_a_pickle_from_a_newer_release_is_refused(monkeypatch):
    monkeypatch.setattr("fastml._base.FORMAT_VERSION", FORMAT_VERSION + 1)
    saved = pickle.dumps(Lasso())
    monkeypatch.undo()
    with pytest.raises(ValueError, match="newer fastml"):
        pickle.loads(saved)
