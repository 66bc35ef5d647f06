"""What every estimator shares: checked parameters, all-or-nothing fits, caches and pickling."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from fastml._data.features import estimator_features
from fastml._data.ingest import is_lazy, labelled_rows, plain_rows, regression_rows
from fastml._data.rows import Rows
from fastml._data.slices import apply_in_slices, converts_in_slices
from fastml._data.targets import as_column, encode_labels
from fastml._params import Rule
from fastml._typing import Array, Data, Matrix

FORMAT_VERSION = 1

Method = TypeVar("Method", bound=Callable[..., Any])
Value = TypeVar("Value")


def fitting(method: Method) -> Method:
    """Check the parameters first, and put the estimator back as it was if the method fails.

    Only attributes are put back, so the method must replace fitted arrays, not write to them.
    """

    @functools.wraps(method)
    def all_or_nothing(self: "Estimator", *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__
        before, scalars = state.copy(), {}
        for name, rule in self._rules.items():
            value = state[name]
            if not rule.accepts(value):
                rule.check(name, value, type(self).__name__)
            if isinstance(value, np.generic):
                scalars[name] = value
        # A float32 parameter would pull all arithmetic that touches it down to float32.
        for name, value in scalars.items():
            state[name] = value.item()
        state["_cache"] = {}
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            state.clear()
            state.update(before)
            raise
        finally:
            state.update(scalars)

    return cast(Method, all_or_nothing)


def rowwise(method: Method) -> Method:
    """Mark a method that treats each row of X alone, so that large X can be taken in parts."""

    @functools.wraps(method)
    def eager_or_lazy(self: "Estimator", X: Data, *args: Any, **kwargs: Any) -> Any:
        if is_lazy(X):
            from fastml._data.dask_input import apply_lazily

            return apply_lazily(self, method.__name__, X, args, kwargs)
        if converts_in_slices(X):
            return apply_in_slices(lambda part: method(self, part, *args, **kwargs), X)
        return method(self, X, *args, **kwargs)

    return cast(Method, eager_or_lazy)


class Estimator(BaseEstimator):
    """Base of all fastml estimators. scikit-learn's mixins go to its left."""

    _rules: ClassVar[dict[str, Rule]] = {}  # one for each parameter
    _accepts_sparse: ClassVar[bool] = True

    n_features_in_: int
    feature_names_in_: Array

    def _check_fitted(self) -> None:
        if "n_features_in_" not in self.__dict__:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' with "
                "appropriate arguments before using this estimator."
            )

    def _features(self, X: Data, any_order: bool = False) -> Matrix:
        """X for a fitted model's method. It may still hold NaN or infinity."""
        self._check_fitted()
        sparse = self._accepts_sparse
        return estimator_features(self, X, reset=False, sparse=sparse, any_order=any_order)

    def _plain_rows(self, X: Data, sample_weight: Data = None, *, reset: bool = True) -> Rows:
        return plain_rows(self, X, sample_weight, reset=reset, sparse=self._accepts_sparse)

    def _regression_rows(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        multi_output: bool = False,
        reset: bool = True,
    ) -> Rows:
        sparse = self._accepts_sparse
        return regression_rows(
            self, X, y, sample_weight, multi_output=multi_output, reset=reset, sparse=sparse
        )

    def _labelled_rows(
        self, X: Data, y: Data, sample_weight: Data = None, *, reset: bool = True
    ) -> Rows:
        """Rows with class codes. `reset` sets ``classes_``; otherwise y must keep to it."""
        known = None if reset else self.classes_
        rows, classes = labelled_rows(
            self, X, y, sample_weight, classes=known, reset=reset, sparse=self._accepts_sparse
        )
        if reset:
            self.classes_: Array = classes
        return rows

    def _streamed_labelled_rows(self, X: Data, y: Data, classes: Data, sample_weight: Data) -> Rows:
        """`_labelled_rows` for ``partial_fit``, whose first call must name all classes."""
        first = not self.__sklearn_is_fitted__()
        if classes is not None:
            classes = encode_labels(as_column(classes, len(classes)))[0]
            if not first and classes.tolist() != self.classes_.tolist():
                raise ValueError(
                    f"`classes={classes!r}` is not the same as on last call to partial_fit, "
                    f"was: {self.classes_!r}"
                )
        elif first:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        else:
            classes = self.classes_
        rows, self.classes_ = labelled_rows(
            self, X, y, sample_weight, classes=classes, reset=first, sparse=self._accepts_sparse
        )
        return rows

    def _require_two_classes(self) -> None:
        if len(self.classes_) < 2:
            raise ValueError(
                f"{type(self).__name__} needs samples of at least 2 classes, but the data "
                f"contains only one class: {self.classes_.tolist()[0]!r}."
            )

    def _cached(self, name: str, build: Callable[[], Value]) -> Value:
        """Something derived from the attributes. Assigning any attribute drops it; so does pickle.

        Writing into a fitted array goes unnoticed, so cache only what is dear to rebuild.
        """
        cache = self.__dict__.setdefault("_cache", {})
        if name not in cache:
            cache[name] = build()
        return cast(Value, cache[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__dict__.get("_cache"):
            self.__dict__["_cache"] = {}
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in self.__dict__.items() if name != "_cache"}
        return state | {"_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {version} by a newer fastml; "
                f"this release reads formats up to {FORMAT_VERSION}. Upgrade fastml to load it."
            )
        self.__dict__.update(state, _cache={})

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._accepts_sparse
        return tags
