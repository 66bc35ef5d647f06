"""X, from however the user holds it to what kernels read."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_array, validate_data

from fastml._data.frames import is_frame, plain_frame, require_numbers
from fastml._ext.checks import is_canonical
from fastml._typing import Data, Matrix

FLOAT64, FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
MAX_SPARSE_SIZE = 2**31 - 1  # kernels use 32-bit indices


def as_features(
    X: Data, *, sparse: bool = True, name: str = "X", any_order: bool = False
) -> Matrix:
    """A 2-d float32 or float64 array in any layout, or a canonical 32-bit CSR matrix.

    Nothing is copied that already has such a form. Finiteness is left to the first pass.
    With `any_order`, a sparse row may keep unsorted or repeated indices, as plain products allow.
    """
    if type(X) is np.ndarray and X.ndim == 2 and X.size:
        dtype = X.dtype
        if dtype in (FLOAT64, FLOAT32) and X.flags.aligned:
            return X
        if dtype.kind in "iub":
            return X.astype(np.float64)
    if sp.issparse(X):
        if not sparse:
            raise TypeError(
                f"Sparse data was passed for {name}, but dense data is required. "
                "Use '.toarray()' to convert to a dense numpy array."
            )
        return _as_csr(X, name, any_order)
    if np.ma.is_masked(X):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    if type(X).__name__ == "LazyFrame":
        raise TypeError(f"{name} is a LazyFrame, which holds no values. Call .collect() on it.")
    if is_frame(X):
        require_numbers(X, name)
    X = check_array(
        np.asarray(X) if isinstance(X, np.matrix) else X,
        accept_sparse="csr" if sparse else False,  # a frame of sparse columns
        dtype=[np.float64, np.float32],
        ensure_all_finite=False,
        input_name=name,
    )
    return _as_csr(X, name) if sp.issparse(X) else np.require(X, None, ["A", "E"])


def estimator_features(
    estimator: Any, X: Data, *, reset: bool, sparse: bool, any_order: bool = False
) -> Matrix:
    """`as_features`, which also records (`reset`) or checks the columns' count and names."""
    state = estimator.__dict__
    known_names = state.get("feature_names_in_")
    values, names = (X, None) if type(X) is np.ndarray or sp.issparse(X) else plain_frame(X, reset)
    if values is None:
        # Columns of the wrong name explain a failed conversion, so they are reported first.
        if not reset and is_frame(X):
            validate_data(estimator, X, reset=False, skip_check_array=True)
            return as_features(X, sparse=sparse)
        values = as_features(X, sparse=sparse)
        validate_data(
            estimator, X if hasattr(X, "columns") else values, reset=reset, skip_check_array=True
        )
        return values
    values = as_features(values, sparse=sparse, any_order=any_order)
    if reset:
        state["n_features_in_"] = values.shape[1]
        state.pop("feature_names_in_", None)
        if names is not None:
            state["feature_names_in_"] = np.array(names, dtype=object)
    elif values.shape[1] != state.get("n_features_in_") or names != (
        None if known_names is None else list(known_names)
    ):
        validate_data(estimator, X, reset=False, skip_check_array=True)  # raises or warns
    return values


def _as_csr(X: Any, name: str, any_order: bool = False) -> Matrix:
    if X.ndim != 2:
        raise ValueError(f"Expected 2D input for {name}, got shape {X.shape}. Reshape your data.")
    if 0 in X.shape:
        kind = "sample" if X.shape[0] == 0 else "feature"
        raise ValueError(
            f"Found array with 0 {kind}(s) (shape={X.shape}) while a minimum of 1 is required."
        )
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    if max(X.shape) > MAX_SPARSE_SIZE:
        raise ValueError(f"A sparse matrix may have {MAX_SPARSE_SIZE} rows or columns at most.")
    if X.format != "csr":
        X = _convert_to_csr(X)
    canonical = _check_structure(X, X.shape[0], X.shape[1], any_order)
    n_stored = int(X.indptr[-1])
    if n_stored > MAX_SPARSE_SIZE:
        raise ValueError(f"A sparse matrix may hold {MAX_SPARSE_SIZE} values at most.")

    dtype = FLOAT32 if X.dtype == FLOAT32 else FLOAT64
    data = np.require(X.data, dtype, ["C", "A"])
    indices, indptr = (np.require(part, np.int32, ["C", "A"]) for part in (X.indices, X.indptr))
    unchanged = data is X.data and indices is X.indices and indptr is X.indptr
    if canonical and unchanged and len(data) == n_stored:
        return X
    X = type(X)((data[:n_stored], indices[:n_stored], indptr), shape=X.shape, copy=not canonical)
    if not canonical:
        X.sum_duplicates()
    return X


def _convert_to_csr(X: Any) -> Any:
    """SciPy's conversions trust the structure, and write out of bounds where it is malformed."""
    if X.format == "csc":
        _check_structure(X, *X.shape[::-1])
    elif X.format == "coo":
        X = type(X)((X.data, X.coords), shape=X.shape)  # the constructor checks the range
    elif X.format == "bsr":
        X = X.copy()
        X.check_format()
    return X.tocsr()


def _check_structure(X: Any, n_lines: int, line_length: int, any_order: bool = False) -> bool:
    if X.data.ndim != 1 or X.data.shape != X.indices.shape or X.indptr.ndim != 1:
        raise ValueError("Malformed sparse matrix: data and indices differ in shape.")
    if X.indices.dtype.kind not in "iu" or X.indptr.dtype.kind not in "iu":
        raise ValueError("Malformed sparse matrix: indices and indptr must be integers.")
    index = np.int32 if X.indices.dtype == X.indptr.dtype == np.int32 else np.int64
    indptr, indices = (np.require(part, index, ["C", "A"]) for part in (X.indptr, X.indices))
    return is_canonical(indptr, indices, n_lines, line_length, any_order)
