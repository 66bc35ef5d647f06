"""Faults that show in one fit, or in the data itself."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from fastml._typing import Array, Data, Matrix
from fastml.diagnostics._curves import Experiment, numeric_or_none

SCALE_RATIO = 100
RARE_ROWS, RARE_SHARE = 10, 0.01
# By class name, so that scikit-learn's estimators count too.
SCALE_SENSITIVE = (
    "Neighbors", "SVC", "SVR", "SGD", "Lasso", "ElasticNet", "Ridge", "Logistic", "MLP", "PCA",
    "KMeans",
)  # fmt: skip

Finding = tuple[str, str]


def inspect(estimator: Any, experiment: Experiment) -> dict[str, str]:
    """Each finding's name and description. Raises what a fit raises, unless it diverged."""
    X, y = experiment.X, experiment.y
    findings = dict(_rare_classes(y)) if experiment.classifies and y.ndim == 1 else {}
    if (raw := numeric_or_none(X)) is not None:
        findings |= _redundant_columns(raw, _column_names(X, raw))

    steps = (
        [step for _, step in estimator.steps] if isinstance(estimator, Pipeline) else [estimator]
    )
    *transformers, final = [step for step in steps if hasattr(step, "fit")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for transformer in transformers:
            findings |= _mixed_scales(transformer, X)
            X = clone(transformer).fit_transform(X, y)
        findings |= _mixed_scales(final, X)
        try:
            fitted = clone(final).fit(X, y)
        except ValueError as error:
            if "diverge" not in str(error):
                raise
            return findings | {"learning rate too high": str(error)}
    for warning in caught:
        if issubclass(warning.category, ConvergenceWarning):
            findings["not converged"] = str(warning.message).splitlines()[0]
    return findings | dict(_unsteady_loss(fitted)) | dict(_overtraining(final, X, y))


def _unsteady_loss(fitted: Any) -> Iterator[Finding]:
    losses = np.asarray(getattr(fitted, "loss_curve_", []), float)
    if len(losses) > 2 and hasattr(fitted, "learning_rate"):
        rises = np.diff(losses) > 0.05 * np.abs(losses[:-1])
        if losses[-1] > 1.5 * losses.min() or rises.mean() > 0.25:
            detail = (
                f"The training loss jumped in {rises.sum()} of {len(rises)} epochs, and ended at "
                f"{losses[-1]:.4g} after a best of {losses.min():.4g}. Lower the learning rate."
            )
            yield "learning rate too high", detail


def _overtraining(final: Any, X: Data, y: Array) -> Iterator[Finding]:
    if not hasattr(final, "validation_loss_curve_") and has_fit_parameter(final, "X_val"):
        X_fit, X_val, y_fit, y_val = train_test_split(X, y, random_state=0)
        try:
            final = clone(final).fit(X_fit, y_fit, X_val=X_val, y_val=y_val)
        except ValueError:  # this solver keeps no such curve, or a class was left out
            return
    curve = getattr(final, "validation_loss_curve_", None)
    if curve is not None and len(curve) > 4:
        best, recent = int(np.argmin(curve)), np.min(curve[-3:])
        if recent > 1.05 * curve[best]:
            detail = (
                f"The validation loss was lowest, {curve[best]:.4g}, in epoch {best + 1} of "
                f"{len(curve)}, and ended at {curve[-1]:.4g}. Stop earlier, or regularise."
            )
            yield "trained past the best", detail


def _mixed_scales(step: Any, X: Data) -> Iterator[Finding]:
    model, values = type(step).__name__, numeric_or_none(X)
    if values is None or sp.issparse(values) or not any(part in model for part in SCALE_SENSITIVE):
        return
    spread = np.nanstd(values, axis=0, dtype=np.float64)
    spread[np.nanmin(values, axis=0) == np.nanmax(values, axis=0)] = np.nan
    if not np.isnan(spread).all() and np.nanmax(spread) > SCALE_RATIO * np.nanmin(spread):
        names = _column_names(X, values)
        widest, narrowest = np.nanargmax(spread), np.nanargmin(spread)
        detail = (
            f"Column {names[widest]} spreads {spread[widest] / spread[narrowest]:.3g} times as "
            f"widely as column {names[narrowest]}, and {model} depends on units. "
            "Put a StandardScaler before it."
        )
        yield "mixed scales", detail


def _redundant_columns(X: Matrix, names: list[str]) -> Iterator[Finding]:
    constant: list[str] = []
    copies: dict[int, list[str]] = defaultdict(list)
    for j, (is_constant, content) in enumerate(_column_contents(X)):
        (constant if is_constant else copies[content]).append(names[j])
    if constant:
        yield "constant columns", f"These never vary, and can be dropped: {_listed(constant)}."
    if groups := [" = ".join(group[:4]) for group in copies.values() if len(group) > 1]:
        yield "duplicate columns", f"These hold the same values: {_listed(groups)}."


def _column_contents(X: Matrix) -> Iterator[tuple[bool, int]]:
    """Whether each column is constant, and a hash of its values."""
    if not sp.issparse(X):
        for column in X.T:
            yield column.min() == column.max(), hash((column + 0.0).tobytes())  # -0.0 becomes 0.0
        return
    X = X.tocsc()
    X.eliminate_zeros()
    for start, stop in zip(X.indptr, X.indptr[1:]):
        rows, values = X.indices[start:stop], X.data[start:stop]
        constant = start == stop or (len(rows) == X.shape[0] and values.min() == values.max())
        yield constant, hash((rows.tobytes(), values.tobytes()))


def _rare_classes(y: Array) -> Iterator[Finding]:
    labels, counts = np.unique(y, return_counts=True)
    rare = (counts < RARE_ROWS) | (counts < RARE_SHARE * counts.max())
    if rare.any():
        named = [f"{label!r} ({n} rows)" for label, n in zip(labels[rare].tolist(), counts[rare])]
        yield (
            "rare classes",
            (
                f"Too rare to learn or score well: {_listed(named)}. Gather more of them, or try "
                "class_weight='balanced' with a score such as balanced accuracy."
            ),
        )


def _column_names(X: Data, values: Matrix) -> list[str]:
    return [repr(name) for name in getattr(X, "columns", range(values.shape[1]))]


def _listed(items: list[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
