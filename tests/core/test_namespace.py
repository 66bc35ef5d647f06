import importlib
import pickle

import pytest

import fastml

PACKAGES = [name for name in fastml._EXPORTS if not name.startswith("_")]


@pytest.mark.parametrize("package", PACKAGES)
def test_names_import_from_the_top_and_pickle_under_their_public_path(package):
    module = importlib.import_module(f"fastml.{package}")
    assert sorted(module.__all__) == sorted(fastml._EXPORTS[package].split())
    for name in module.__all__:
        assert getattr(fastml, name) is getattr(module, name)
        assert f"fastml.{package}\n{name}\n".encode() in pickle.dumps(getattr(module, name), 0)


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        ("from fastml.linear_model import Lars", "from sklearn.linear_model import Lars"),
        ("from fastml import DBSCAN", "from sklearn.cluster import DBSCAN"),
        ("from fastml import Pipeline", "from sklearn.pipeline import Pipeline"),
        ("from fastml.model_selection import KFold", "sklearn.model_selection"),
    ],
)
def test_a_missing_scikit_learn_name_says_where_it_is(statement, hint):
    with pytest.raises(ImportError, match=hint):
        exec(statement)


def test_other_missing_names_are_plain_attribute_errors():
    assert not hasattr(fastml, "Nonsense")
    assert not hasattr(fastml.svm, "Nonsense")
