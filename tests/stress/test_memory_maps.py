"""Large arrays are not copied, whatever their type: maps in fits, and all in predictions."""

import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from sklearn.base import is_classifier
from threadpoolctl import threadpool_limits

import fastml
from fastml._data.slices import in_floats
from tests.stress.every import NAMES, assert_same, dataset, make, outputs

# Their starts draw other rows when the data comes in parts.
RANDOM_STARTS = {"KMeans", "MiniBatchKMeans", "GaussianMixture"}
ONE_PASS = ["GaussianNB", "Lasso", "LinearDiscriminantAnalysis", "PCA", "Ridge", "StandardScaler"]


def mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


def in_slices_of(n_values):
    return mock.patch.multiple("fastml._data.slices", COPY_SHARE=0, SLICE_VALUES=n_values)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dtype", ["uint8", "float16", ">f8"])
@pytest.mark.parametrize("name", NAMES)
def test_slices_give_the_model_of_the_whole(name, dtype, tmp_path):
    X, y = dataset(name)
    X = np.floor(4 * X)
    stored = mapped(X.astype(dtype), tmp_path)
    with in_slices_of(50):
        model = make(name).fit(stored, y)
        got = outputs(model, stored)
    assert_same(got, outputs(model if name in RANDOM_STARTS else make(name).fit(X, y), X), 1e-2)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", NAMES)
def test_integers_in_memory_give_the_outputs_of_floats(name):
    X, y = dataset(name, d=8)
    X = np.floor(4 * X)
    model = make(name).fit(X, y)
    with in_slices_of(50):
        got = outputs(model, X.astype(np.int64))
    assert_same(got, outputs(model, X), 1e-12)


def peak_bytes(call, *args):
    with in_slices_of(2**16), threadpool_limits(2):
        tracemalloc.start()
        call(*args)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def test_predicting_for_bytes_makes_no_copy_in_floats(rng):
    X = rng.integers(256, size=(50_000, 60), dtype=np.uint8)
    assert peak_bytes(fastml.Ridge().fit(X[:100], X[:100, 0]).predict, X) < X.nbytes


def test_a_transformed_map_is_held_once(rng, tmp_path):
    X = mapped(rng.integers(256, size=(50_000, 60), dtype=np.uint8), tmp_path)
    assert peak_bytes(fastml.StandardScaler().fit(X[:100]).transform, X) < 1.2 * 8 * X.size


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", [*ONE_PASS, "KMeans"])
def test_a_fit_allocates_little(name, dtype, rng, tmp_path):
    labels = rng.integers(3, size=100_000)
    X = mapped(
        (rng.integers(9, size=(len(labels), 60)) + 9 * labels[:, None]).astype(dtype), tmp_path
    )
    model = make(name)
    y = labels if is_classifier(model) else labels + rng.normal(size=len(X))
    assert peak_bytes(model.fit, X, y) < 8 * X.size / 6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", NAMES)
def test_no_summary_keeps_its_rows_alive(name, tmp_path):
    """A view would, of a Dask chunk as of a slice."""
    X, y = dataset(name)
    slices, n_alive = [], []

    def watched(block):
        n_alive.append(sum(earlier() is not None for earlier in slices))
        block = in_floats(block)
        slices.append(weakref.ref(block.X))
        return block

    with in_slices_of(20), mock.patch("fastml._data.ingest.in_floats", watched):
        make(name).fit(mapped(np.uint8(4 * X), tmp_path), y)
    assert max(n_alive) <= 2


def test_a_fit_that_needs_all_rows_at_once_is_refused_if_they_do_not_fit(tmp_path):
    X = mapped(np.ones((1000, 10), np.uint8), tmp_path)
    with (
        in_slices_of(50),
        mock.patch("fastml._memory.total_memory", return_value=X.nbytes),
        pytest.raises(MemoryError, match="partial_fit, or save X as floats"),
    ):
        fastml.SGDRegressor().fit(X, np.arange(len(X)))
