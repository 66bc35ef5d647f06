"""y and the weights: float targets, class codes, and weights per row or class."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.exceptions import DataConversionWarning

from fastml._data.rows import Block, Rows, sum_by_class
from fastml._ext.checks import encode_integers, encode_objects, require_finite
from fastml._typing import Array, Data


def as_column(y: Data, n_rows: int, *, multi_output: bool = False) -> Array:
    """y as an array of shape (n_rows,), or (n_rows, n_outputs) where that is allowed."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if sp.issparse(y):
        raise TypeError("A sparse y is not supported. Use '.toarray()' to make it dense.")
    if np.ma.is_masked(y):
        raise ValueError("Input y contains masked values. Drop those rows first.")
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] == 1 and not multi_output:
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Please change the "
            "shape of y to (n_samples, ), for example using ravel().",
            DataConversionWarning,
            stacklevel=2,
        )
        y = y[:, 0]
    if y.ndim != 1 and not (multi_output and y.ndim == 2 and y.shape[1]):
        wanted = "1d or 2d" if multi_output else "1d"
        raise ValueError(f"y should be a {wanted} array, got an array of shape {y.shape} instead.")
    if len(y) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: [{n_rows}, {len(y)}]"
        )
    return y


def as_targets(y: Data, n_rows: int, *, multi_output: bool = False) -> Array:
    """Finite, C-ordered float64 targets."""
    return as_floats(as_column(y, n_rows, multi_output=multi_output), "y")


def as_weights(sample_weight: Data, n_rows: int) -> Array | None:
    """Finite, non-negative float64 weights."""
    if sample_weight is None:
        return None
    weight = np.asarray(sample_weight)
    if weight.ndim == 0:
        weight = np.full(n_rows, weight)
    if weight.shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {weight.shape}, expected {(n_rows,)}.")
    weight = as_floats(weight, "sample_weight")
    if weight.min() < 0:
        raise ValueError("Negative values in data passed to `sample_weight`.")
    return weight


def as_floats(values: Data, name: str) -> Array:
    """A finite, C-ordered float64 array of the same shape."""
    values = np.asarray(values)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    try:
        values = np.asarray(values, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, with none missing: {error}") from error
    if not values.flags.aligned:
        values = values.copy()
    require_finite(values.reshape(1, -1), name)
    return values


def encode_labels(y: Array) -> tuple[Array, Array]:
    """The sorted distinct labels of a 1-d array, and each row's int32 index into them."""
    if y.dtype.kind in "OUST":
        distinct, codes = encode_objects(y)
        _check_object_labels(distinct)
        classes = np.array(distinct, dtype=y.dtype)
        order = np.argsort(classes)
        return classes[order], np.argsort(order).astype(np.int32)[codes]
    if y.dtype.kind in "biuf" and (encoded := _encode_small_integers(y)):
        return encoded
    if y.dtype.kind in "fc" and (as_floats(y, "y") != np.rint(y)).any():
        raise ValueError(
            "Unknown label type: continuous. A classifier expects discrete classes, "
            "but y holds fractional numbers."
        )
    if y.dtype.kind in "mM" and np.isnat(y).any():
        raise ValueError("Input y contains NaT.")
    classes, codes = np.unique(y, return_inverse=True)
    return classes, codes.astype(np.int32)


def _encode_small_integers(y: Array) -> tuple[Array, Array] | None:
    """Without sorting, or a wider copy of y. None if the labels are of another kind."""
    if y.dtype == np.int64 and y.flags.c_contiguous and y.flags.aligned:
        labels, codes = y, np.empty(len(y), np.int32)
    else:
        with np.errstate(invalid="ignore"):
            labels = codes = y.astype(np.int32)
        if not np.can_cast(y.dtype, np.int32) and (labels != y).any():
            return None
    classes = encode_integers(labels, codes)
    return None if classes is None else (classes.astype(y.dtype), codes)


def recode(codes: Array, found: Array, classes: Array, weight: Array | None) -> Array:
    """Turn codes into `found` into codes into `classes`.

    A row of zero weight counts as removed, so its label may be unknown; it gets code 0.
    """
    position = {label: code for code, label in enumerate(classes.tolist())}
    table = np.array([position.get(label, -1) for label in found.tolist()], np.int32)
    recoded = table[codes]
    if table.min() < 0:
        unknown = recoded < 0 if weight is None else (recoded < 0) & (weight > 0)
        if unknown.any():
            raise ValueError(
                f"The target label(s) {found[np.unique(codes[unknown])]} in y do not exist in "
                f"the initial classes {classes}."
            )
        np.maximum(recoded, 0, out=recoded)
    return recoded


def weighted_classes(found: Array, codes: Array, weight: Array | None) -> Array:
    """The labels that have some weight."""
    return found if weight is None else found[sum_by_class(codes, weight, len(found)) > 0]


def class_factors(class_weight: Any, classes: Array, rows: Rows) -> Array:
    """Each class's weight under scikit-learn's ``class_weight`` parameter."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        totals = rows.class_totals(len(classes))
        return totals.sum() / (len(classes) * np.where(totals > 0, totals, np.inf))
    labels = classes.tolist()
    unnamed = [label for label in labels if label not in class_weight]
    if unnamed and len(labels) - len(unnamed) != len(class_weight):
        raise ValueError(f"The classes, {unnamed}, are not in class_weight")
    factors = as_floats([class_weight.get(label, 1.0) for label in labels], "class_weight")
    if factors.min() < 0 or not factors.any():
        raise ValueError("class_weight must be non-negative, and positive for some class.")
    return factors


def with_class_weight(rows: Rows, class_weight: Any, classes: Array) -> Rows:
    """The same rows, with ``class_weight`` folded into their weights."""
    if class_weight is None:
        return rows
    return rows.derive(_reweigh, class_factors(class_weight, classes, rows))


def _reweigh(block: Block, factors: Array) -> Block:
    weight = factors[block.y]
    if block.weight is not None:
        weight *= block.weight
    return Block(block.X, block.y, weight, block.start)


def _check_object_labels(labels: list[Any]) -> None:
    if all(isinstance(label, str) for label in labels):
        return
    if all(isinstance(label, bytes) for label in labels):
        return
    if any(label is None or str(label) in ("nan", "<NA>", "NaT") for label in labels):
        raise ValueError("Input y contains NaN or another missing label. Drop those rows first.")
    if any(isinstance(label, float) and not label.is_integer() for label in labels):
        raise ValueError("Unknown label type: continuous. y holds fractional numbers.")
    try:
        sorted(labels)
    except TypeError as error:
        kinds = sorted({type(label).__name__ for label in labels})
        raise ValueError(f"Unknown label type: y mixes {kinds}, which have no order.") from error
