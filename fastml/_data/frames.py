"""pandas and polars data frames, without importing either."""

from typing import Any

import numpy as np

from fastml._typing import Array, Data


def is_frame(X: Data) -> bool:
    return type(X).__name__ == "DataFrame" and hasattr(X, "to_numpy")


def require_numbers(frame: Data, name: str) -> None:
    """Name the columns that hold dates or text, which have no one meaning as numbers."""
    if not len(frame.columns):
        raise ValueError(f"{name} has 0 features, while a minimum of 1 is required.")
    flawed = [
        f"{column!r} ({dtype})"
        for j, (column, dtype) in enumerate(zip(frame.columns, frame.dtypes))
        if not _holds_numbers(frame, j, dtype)
    ]
    if flawed:
        raise ValueError(
            f"{name} has columns that are not numbers: {', '.join(flawed[:5])}. "
            "Encode them, for example with OneHotEncoder, or drop them."
        )


def _holds_numbers(frame: Data, j: int, dtype: Any) -> bool:
    if not hasattr(frame, "iloc"):  # polars
        return bool(dtype.is_numeric()) or str(dtype) in ("Boolean", "Null")
    if dtype.kind not in "OSU":
        return dtype.kind not in "mM"
    try:
        frame.iloc[:, j].dropna().astype(float)
    except (TypeError, ValueError):
        return False
    return True


def plain_frame(X: Data, fitting: bool) -> tuple[Array | None, list[str] | None]:
    """Values and any names of a numeric pandas or polars frame; None for everything else."""
    if not is_frame(X):
        return None, None
    if isinstance(names := X.columns, list):  # polars, whose names are distinct strings
        # polars would turn dates into counts of some unit.
        if fitting and not all(kind.is_numeric() for kind in {type(t) for t in X.dtypes}):
            require_numbers(X, "X")
        values = X.to_numpy()
        return (values, names) if values.dtype.kind in "fiub" else (None, None)

    names = names.tolist()
    name_types, dtypes = set(map(type, names)), set(X.dtypes.tolist())
    named = name_types == {str} and len(set(names)) == len(names)
    if not (named or name_types == {int}) or not all(map(_is_dense_number, dtypes)):
        return None, None
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        values = X.to_numpy(np.float32 if np.result_type(*dtypes) == np.float32 else np.float64)
    else:
        values = X.to_numpy(np.float64, na_value=np.nan)
    return values, names if named else None


def _is_dense_number(dtype: Any) -> bool:
    return dtype.kind in "fiub" and not hasattr(dtype, "fill_value")
