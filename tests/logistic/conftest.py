import pytest


@pytest.fixture(autouse=True)
def stay_sparse(monkeypatch):
    """These tests' matrices are small enough to be made dense, which would skip the sparse code."""
    monkeypatch.setattr("fastml._data.sparse.SMALL_COPY", 0)
