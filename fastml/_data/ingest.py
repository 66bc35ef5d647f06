"""Training data, from what was passed to ``fit`` to `Rows`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastml._data.features import as_features, estimator_features
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._data.slices import SlicedRows, in_floats, needs_slicing
from fastml._data.targets import (
    as_column,
    as_targets,
    as_weights,
    encode_labels,
    recode,
    weighted_classes,
)
from fastml._typing import Array, Data, Matrix


def is_lazy(X: Data) -> bool:
    """Whether X is a Dask collection. None can exist before Dask is imported."""
    return "dask" in sys.modules and hasattr(X, "__dask_graph__")


def plain_rows(
    estimator: Any, X: Data, sample_weight: Data = None, *, reset: bool = True, sparse: bool = True
) -> Rows:
    """Rows without targets. `estimator` is None for a function, which keeps no column names."""
    return _ingest(estimator, X, None, sample_weight, None, reset, sparse)


def regression_rows(
    estimator: Any,
    X: Data,
    y: Data,
    sample_weight: Data = None,
    *,
    multi_output: bool = False,
    reset: bool = True,
    sparse: bool = True,
) -> Rows:
    """Rows with float64 targets."""
    read_y = partial(as_targets, multi_output=multi_output)
    return _ingest(estimator, X, y, sample_weight, read_y, reset, sparse)


def labelled_rows(
    estimator: Any,
    X: Data,
    y: Data,
    sample_weight: Data = None,
    *,
    classes: Array | None = None,
    reset: bool = True,
    sparse: bool = True,
) -> tuple[Rows, Array]:
    """Rows whose targets are codes into `classes`: by default, the labels that have weight."""
    rows = _ingest(estimator, X, y, sample_weight, as_column, reset, sparse)
    if classes is None:
        classes = rows.reduce(_classes_in, merge=np.union1d)
    return rows.derive(_with_codes, classes), classes


def _read_block(
    read_y: Callable[..., Array] | None, X: Matrix, y: Data, sample_weight: Data, start: int = 0
) -> Block:
    n_rows = X.shape[0]
    return Block(X, read_y(y, n_rows) if read_y else None, as_weights(sample_weight, n_rows), start)


def _ingest(
    estimator: Any,
    X: Data,
    y: Data,
    sample_weight: Data,
    read_y: Callable[..., Array] | None,
    reset: bool,
    sparse: bool,
) -> Rows:
    rows: Rows
    if is_lazy(X):
        from fastml._data.dask_input import dask_rows

        data = [X, y if read_y else None, sample_weight]
        rows = dask_rows(estimator, data, partial(_read_block, read_y), reset, sparse)
    elif needs_slicing(X):
        if estimator is not None:
            estimator_features(estimator, np.asarray(X[:1]), reset=reset, sparse=sparse)
        rows = SlicedRows(_read_block(read_y, X, y, sample_weight), in_floats)
    else:
        if estimator is None:
            X = as_features(X, sparse=sparse)
        else:
            X = estimator_features(estimator, X, reset=reset, sparse=sparse)
        rows = MemoryRows(_read_block(read_y, X, y, sample_weight))
    if not 0 < rows.total_weight < float("inf"):
        raise ValueError("Sample weights must contain a non-zero number, and have a finite sum.")
    return rows


def _encoded(block: Block) -> tuple[Array, Array]:
    if "labels" not in block.scratch:
        block.scratch["labels"] = encode_labels(block.y)
    return block.scratch["labels"]


def _classes_in(block: Block) -> Array:
    return weighted_classes(*_encoded(block), block.weight)


def _with_codes(block: Block, classes: Array) -> Block:
    found, codes = _encoded(block)
    if found is not classes:
        codes = recode(codes, found, classes, block.weight)
    return Block(block.X, codes, block.weight, block.start)
