"""Saved models load whole: today's, and those kept from every released format.

``python -m tests.stress.test_saved_models`` saves the estimators that the current format's
folder lacks. A file there is never replaced.
"""

import io
import pickle
from pathlib import Path

import joblib
import pytest
import skops.io

from fastml._base import FORMAT_VERSION
from tests.stress.every import NAMES, assert_same, dataset, make, outputs

SAVED = Path(__file__).parents[1] / "data" / "models"


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("fastml") and "._" in module), f"{module}.{name} may move"
        return super().find_class(module, name)


def through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    return joblib.load(file)


def through_skops(model):
    saved = skops.io.dumps(model)
    return skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved))


def through_pickle(model):
    return PublicNamesOnly(io.BytesIO(pickle.dumps(model))).load()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reload", [through_pickle, through_joblib, through_skops])
def test_round_trip(name, reload):
    X, y = dataset(name)
    model = make(name).fit(X, y)
    expected = outputs(model, X)
    assert_same(outputs(reload(model), X), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("name", NAMES)
def test_kept_models_predict_as_they_did(name):
    assert (SAVED / f"format-{FORMAT_VERSION}" / f"{name}.pickle").exists()
    for path in SAVED.glob(f"format-*/{name}.pickle"):
        model, X, expected = pickle.loads(path.read_bytes())
        assert_same(outputs(model, X), expected, 1e-5)
        assert vars(make(name).fit(*dataset(name))).keys() <= vars(model).keys()


if __name__ == "__main__":
    folder = SAVED / f"format-{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        if not (path := folder / f"{name}.pickle").exists():
            X, y = dataset(name, 30, 3)
            model = make(name).fit(X, y)
            path.write_bytes(pickle.dumps((model, X[:8], outputs(model, X[:8])), 5))
