import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.preprocessing
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml import MinMaxScaler, StandardScaler
from fastml._ext.columnwise import rescale
from tests.support.layouts import DENSE_LAYOUTS
from tests.support.protocol import estimator_checks
from tests.support.shipping import shipping

NIST = Path(__file__).parents[1] / "data" / "nist"
each_scaler = pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])


def with_gaps(rng, n=60, d=5):
    X = rng.normal(3, 2, (n, d))
    X[2:][rng.random(X[2:].shape) < 0.2] = np.nan
    return X


@estimator_checks([StandardScaler(), StandardScaler(with_mean=False), MinMaxScaler()])
def test_protocol(estimator, check):
    check(estimator)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (77, 1), (35, 7), (9, 131), (80_001, 7)])
def test_rescale(rng, layout, dtype, shape):
    X, terms = with_gaps(rng, *shape).astype(dtype), rng.normal(size=(4, shape[1]))
    expected = np.clip((X - terms[0]) / terms[1] * terms[2] + terms[3], -2, 3).astype(dtype)
    assert_array_equal(rescale(DENSE_LAYOUTS[layout](X), *terms, (-2, 3)), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("StandardScaler", {}),
        ("StandardScaler", {"with_mean": False}),
        ("StandardScaler", {"with_std": False}),
        ("StandardScaler", {"with_mean": False, "with_std": False}),
        ("MinMaxScaler", {}),
        ("MinMaxScaler", {"feature_range": (-2, 5), "clip": True}),
    ],
)
def test_agrees_with_scikit_learn(rng, name, params):
    X, new = with_gaps(rng), 2 * with_gaps(rng)
    with shipping():
        ours = globals()[name](**params).fit(X)
    theirs = getattr(sklearn.preprocessing, name)(**params).fit(X)
    for attribute, expected in vars(theirs).items():
        if attribute.endswith("_"):
            assert getattr(ours, attribute) == pytest.approx(expected), attribute
    assert_allclose(ours.transform(new), theirs.transform(new), atol=1e-13)
    assert_allclose(ours.inverse_transform(new), theirs.inverse_transform(new), atol=1e-13)


# Below 14, the rounding of the sets' decimals to float64 is the limit.
NIST_DIGITS = dict.fromkeys(["Lew", "Lottery", "NumAcc1", "NumAcc2"], 14)
NIST_DIGITS |= {"Mavro": 13, "Michelso": 13, "NumAcc3": 9, "NumAcc4": 8}


@pytest.mark.parametrize(("name", "digits"), NIST_DIGITS.items())
def test_nist(name, digits):
    data = json.loads((NIST / f"{name}.json").read_text())
    X = np.array(data["y"], float)[:, None]
    stream = StandardScaler()
    for batch in np.array_split(X, 3):
        stream.partial_fit(batch)
    for model in (StandardScaler().fit(X), stream):
        assert_allclose(model.mean_, float(data["certified_mean"]), rtol=1e-15)
        deviation = model.scale_ * np.sqrt(len(X) / (len(X) - 1))
        assert_allclose(deviation, float(data["certified_sd"]), rtol=10.0**-digits)
    scaled = MinMaxScaler().fit_transform(X)
    assert (scaled.min(), scaled.max()) == (0, 1)


@each_scaler
@pytest.mark.parametrize(("unit", "offset"), [(1e-150, 0), (1e150, 0), (1, 2.0**40), (1e-18, 0)])
def test_units_and_offsets_change_nothing(rng, scaler, unit, offset):
    X = rng.integers(0, 9, (64, 3)).astype(float)
    assert_allclose(
        scaler().fit_transform(X * unit + offset), scaler().fit_transform(X), atol=1e-14
    )


@each_scaler
def test_constant_and_empty_columns(scaler):
    X = np.tile([0.1, 1e12 / 3, 0, np.nan, 0.3], (333, 1))
    X[::2, 4] = 0.1 + 0.2
    scaled = scaler().fit_transform(X)
    assert_array_equal(scaled[:, :3], 0)
    assert np.isnan(scaled[:, 3]).all()
    assert_allclose(scaled[:, 4], 0, atol=1e-15)


@each_scaler
@given(st.integers(2, 50), st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_weights_and_batches_are_repeats(scaler, n, d, batch, seed):
    rng = np.random.default_rng(seed)
    X, weight = with_gaps(rng, n, d) + 1e4, rng.integers(0, 4, n)
    weight[::batch] = 1
    stream = scaler()
    for i in range(0, n, batch):
        stream.partial_fit(X[i : i + batch], sample_weight=weight[i : i + batch])
    expected = scaler().fit(X.repeat(weight, axis=0)).transform(X)
    assert_allclose(stream.transform(X), expected, atol=1e-9)


@pytest.mark.parametrize("storage", [sp.csr_array, sp.csc_matrix])
def test_sparse(rng, storage):
    X = with_gaps(rng) * (rng.random((60, 5)) < 0.5)
    model = StandardScaler(with_mean=False).fit(storage(X))
    scaled = model.transform(storage(X))
    assert_allclose(scaled.toarray(), X / np.nanstd(X, axis=0))
    assert_allclose(model.inverse_transform(scaled).toarray(), X)
    with pytest.raises(ValueError, match="with_mean=False"):
        StandardScaler().fit(storage(X))


@each_scaler
def test_in_place_only_on_request(rng, scaler):
    X = rng.normal(size=(9, 3))
    original = X.copy()
    expected = scaler().fit_transform(X)
    assert_array_equal(X, original)
    assert scaler(copy=False).fit_transform(X) is X
    assert_array_equal(X, expected)


@each_scaler
@pytest.mark.parametrize("copy", [True, False])
def test_infinity_is_refused_and_changes_nothing(rng, scaler, copy):
    X = with_gaps(rng)
    model = scaler(copy=copy).fit(X)
    scale = model.scale_.copy()
    X[-1, -1] = -np.inf
    original = X.copy()
    for method in (model.fit, model.partial_fit, model.transform, model.inverse_transform):
        with pytest.raises(ValueError, match="infinity"):
            method(X)
    assert_array_equal(X, original)
    assert_array_equal(model.scale_, scale)


@each_scaler
def test_overflow_is_refused(scaler):
    with pytest.raises(ValueError, match="too large"):
        scaler().fit([[1.7e308], [-1.7e308]])


def test_underflow_is_not_taken_for_a_constant(rng):
    X = rng.normal(size=(50, 2)) * [1, 1e-170]
    with pytest.raises(ValueError, match="too small"):
        StandardScaler().fit(X)
    assert_array_equal(MinMaxScaler().fit_transform(X).max(axis=0), 1)


@each_scaler
def test_frames(rng, scaler):
    frame = pd.DataFrame(with_gaps(rng, 9, 2), columns=["a", "b"], index=range(5, 14))
    model = scaler().set_output(transform="pandas")
    scaled = model.fit_transform(frame)
    assert scaled.index.equals(frame.index) and scaled.columns.equals(frame.columns)
    assert_allclose(model.inverse_transform(scaled), frame)


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (0,), (0, np.inf), ("a", "b")])
def test_bad_feature_range(bounds):
    with pytest.raises(ValueError, match="feature_range"):
        MinMaxScaler(bounds).fit([[1.0]])


def test_edited_attributes_raise(rng):
    X = rng.normal(size=(9, 3))
    model = StandardScaler().fit(X)
    model.mean_ = model.mean_[:2]
    with pytest.raises(ValueError, match="2 columns"):
        model.transform(X)
