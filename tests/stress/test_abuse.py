"""Every estimator under threads, edited attributes, and many fits."""

import contextlib
import copy
import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from joblib import cpu_count
from sklearn.model_selection import GridSearchCV

from fastml import Ridge
from fastml._ext.threads import max_threads
from tests.stress.every import NAMES, assert_same, dataset, make, outputs

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
every = pytest.mark.parametrize("name", NAMES)


@every
def test_eight_threads_share_one_model(name):
    X, y = dataset(name, 600)
    expected, model = outputs(make(name).fit(X, y), X), make(name).fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(outputs, [model] * 16, [X] * 16):
            assert_same(result, expected)


@every
def test_attributes_of_the_wrong_shape_raise_or_go_unused(name):
    X, y = dataset(name)
    fitted = make(name).fit(X, y)
    expected = outputs(fitted, X)
    for attribute, value in vars(fitted).items():
        if not isinstance(value, np.ndarray) or value.ndim == 0:
            continue
        for edit in value[:0], np.concatenate([value] * 5, axis=-1)[..., 1:], value[None, None]:
            model = copy.copy(fitted)
            setattr(model, attribute, edit)
            with contextlib.suppress(ValueError, TypeError, IndexError):
                assert outputs(model, X).keys() == expected.keys()
    assert_same(outputs(fitted, X), expected)


@every
def test_fits_leak_nothing(name, request):
    X, y = dataset(name, 30, 3)
    n_fits = request.config.getoption("--leak-fits")

    def held_after(count):
        for _ in range(count):
            outputs(make(name).fit(X.copy(), y.copy()), X.copy())
        gc.collect()
        sys._clear_type_cache()  # it keeps thousands of attribute names alive
        return tracemalloc.get_traced_memory()[0]

    held_after(2)
    tracemalloc.start()
    try:
        before = held_after(5)
        growth = held_after(n_fits) - before
    finally:
        tracemalloc.stop()
    assert growth < 16_000  # one leaked X in each fit passes this


def test_search_workers_share_the_cores():
    def threads_in_use(model, X, y):
        return max_threads()

    search = GridSearchCV(Ridge(), {"alpha": [1, 2]}, scoring=threads_in_use, cv=2, n_jobs=2)
    assert search.fit(*dataset("Ridge")).best_score_ <= max(cpu_count() // 2, 1)


@pytest.mark.rlimit
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_failed_allocation_raises_memory_error_and_keeps_the_model():
    program = """
import resource
import numpy as np
import fastml

X = np.random.default_rng(0).random((7000, 7000), np.float32)
y = np.arange(len(X)) % 2
names = "Ridge", "QuadraticDiscriminantAnalysis", "GaussianMixture", "KNeighborsClassifier"
models = [getattr(fastml, name)().fit(X[:, :30], y) for name in names]
before = [model.predict(X[:, :30]) for model in models]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 10**8, resource.RLIM_INFINITY))
for model, expected in zip(models, before):
    try:
        model.kneighbors(X[:, :30], 7000) if hasattr(model, "kneighbors") else model.fit(X, y)
    except MemoryError:
        print((model.predict(X[:, :30]) == expected).all())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4, done.stderr


@every
def test_parameters_from_a_numpy_grid_act_like_plain_ones(name):
    X, y = dataset(name)
    scalars = {
        key: np.array([value])[0]
        for key, value in make(name).get_params().items()
        if isinstance(value, str | int | float)
    }
    assert_same(outputs(make(name, **scalars).fit(X, y), X), outputs(make(name).fit(X, y), X))
