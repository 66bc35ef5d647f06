"""Products of features."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._base import Estimator, fitting, rowwise
from fastml._ext.checks import require_finite
from fastml._ext.monomials import expand_dense, expand_sparse
from fastml._memory import TooLargeError, require_memory
from fastml._params import ARRAY_LIKE, BOOLEAN, integer, one_of
from fastml._typing import Array, Data, Matrix

MAX_COLUMNS = 2**62
ADVICE = "Lower the degree, or use fewer features or rows."
NAME_BYTES = 80  # a short string and the pointer to it


class _Terms(NamedTuple):
    """An optional 1, then the products of `low` to `high` features."""

    low: int
    high: int
    distinct: bool
    bias: bool

    def count_up_to(self, degree: int, n_features: int) -> int:
        """The products of 1 to `degree` features. Past `MAX_COLUMNS`, only a lower bound."""
        # A binomial coefficient passes that limit within 64 factors, and may take long beyond.
        smaller = min(degree, n_features, 64)
        if self.distinct:
            return sum(math.comb(n_features, size) for size in range(1, smaller + 1))
        return math.comb(n_features + degree, smaller) - 1

    def count(self, n_features: int) -> int:
        hidden = self.count_up_to(min(self.low - 1, self.high), n_features)
        return self.bias + self.count_up_to(self.high, n_features) - hidden

    def combinations(self, n_features: int) -> Iterator[tuple[int, ...]]:
        choose = (
            itertools.combinations if self.distinct else itertools.combinations_with_replacement
        )
        degrees = [0] * self.bias + list(range(self.low, self.high + 1))
        return itertools.chain.from_iterable(choose(range(n_features), size) for size in degrees)


class PolynomialFeatures(TransformerMixin, Estimator):
    """Expand each row into all products of its features, up to some degree.

    Degree 2 turns ``[a, b]`` into ``[1, a, b, a*a, a*b, b*b]``. Sparse rows stay sparse. An
    output that cannot fit in memory is refused at once, with its size.

    Parameters
    ----------
    degree : int or (int, int), default=2
        The highest degree, or the lowest and the highest.
    interaction_only : bool, default=False
        Whether to leave out products in which a feature repeats.
    include_bias : bool, default=True
        Whether the first column is all ones.
    order : {"C", "F"}, default="C"
        The memory order of a dense output.

    Attributes
    ----------
    n_output_features_ : int
        The number of columns in the output.
    powers_ : ndarray of shape (n_output_features_, n_features_in_)
        The exponent of each feature in each of them.
    n_features_in_ : int
        The number of columns seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if they were all strings.

    Examples
    --------
    >>> from fastml import PolynomialFeatures
    >>> PolynomialFeatures().fit_transform([[2, 3]]).tolist()
    [[1.0, 2.0, 3.0, 4.0, 6.0, 9.0]]
    """

    _rules = {
        "degree": integer(0) | ARRAY_LIKE,
        "interaction_only": BOOLEAN,
        "include_bias": BOOLEAN,
        "order": one_of("C", "F"),
    }

    def __init__(
        self,
        degree: Any = 2,
        *,
        interaction_only: bool = False,
        include_bias: bool = True,
        order: str = "C",
    ) -> None:
        self.degree = degree
        self.interaction_only = interaction_only
        self.include_bias = include_bias
        self.order = order

    @fitting
    def fit(self, X: Data, y: Data = None) -> Self:
        """Count the output's columns.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows like those to be transformed.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        low, high = self._degrees()
        rows = self._plain_rows(X)
        rows.require_finite()
        d = rows.n_features
        high = min(high, d) if self.interaction_only else high
        terms = _Terms(max(low, 1), high, bool(self.interaction_only), bool(self.include_bias))
        if (total := terms.count_up_to(high, d)) > MAX_COLUMNS:
            raise TooLargeError(
                f"Degree {high} in {d} features makes at least 1e{math.log10(total) // 1:.0f} "
                f"columns, too many to index. {ADVICE}"
            )
        self._terms: tuple[Any, ...] = tuple(terms)
        self.n_output_features_ = terms.count(d)
        return self

    @rowwise
    def transform(self, X: Data) -> Any:
        """Expand each row.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to expand.

        Returns
        -------
        {ndarray, sparse matrix} of shape (n_samples, n_output_features_)
            The products. Sparse X gives CSC if it was CSC, and otherwise CSR.
        """
        values, terms = self._features(X), _Terms(*self._terms)
        shape = values.shape[0], terms.count(values.shape[1])
        sparse = not isinstance(values, np.ndarray)
        n_bytes = (
            _sparse_bytes(values, terms) if sparse else _dense_bytes(values, terms, self.order)
        )
        require_memory(n_bytes, f"An output of {shape[0]} rows and {shape[1]} columns", ADVICE)
        if terms.low > terms.high:
            require_finite(values)
            ones = np.ones(shape, values.dtype)
            return type(values)(ones) if sparse else ones
        if not sparse:
            return expand_dense(values, *terms, str(self.order))
        out = type(values)(expand_sparse(values, *terms), shape=shape)
        return out.tocsc() if getattr(X, "format", None) == "csc" else out

    @property
    def powers_(self) -> Array:
        """The exponent of each feature in each column of the output."""
        self._check_fitted()
        shape = self.n_output_features_, self.n_features_in_
        require_memory(8 * math.prod(shape), f"powers_ of shape {shape}", ADVICE)
        powers = np.zeros(shape, np.int64)
        for row, features in zip(powers, _Terms(*self._terms).combinations(shape[1])):
            for feature in features:
                row[feature] += 1
        return powers

    def get_feature_names_out(self, input_features: Data = None) -> Array:
        """Name the output's columns, as in "x0^2 x1".

        Parameters
        ----------
        input_features : array-like of str, default=None
            The features' names, which must match any that ``fit`` saw.

        Returns
        -------
        ndarray of str objects
            One name for each column.
        """
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        count = self.n_output_features_
        require_memory(NAME_BYTES * count, f"Naming {count} columns", ADVICE)
        combinations = _Terms(*self._terms).combinations(len(names))
        return np.array([_name(features, names) for features in combinations], dtype=object)

    def _degrees(self) -> tuple[int, int]:
        degrees = list(self.degree) if np.ndim(self.degree) else [0, self.degree]
        if (
            len(degrees) != 2
            or not all(map(integer(0).accepts, degrees))
            or degrees[0] > degrees[1]
        ):
            raise ValueError(
                "degree must be a non-negative int, or a pair (min_degree, max_degree) of them in "
                f"order. Got {self.degree!r}."
            )
        if degrees[1] == 0 and not self.include_bias:
            raise ValueError("Degree 0 with include_bias=False would give an empty output.")
        return int(degrees[0]), int(degrees[1])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _dense_bytes(X: Array, terms: _Terms, order: str) -> int:
    """The terms below the lowest degree count too: they are made on the way."""
    n, d = X.shape
    hidden = terms.count_up_to(min(terms.low - 1, terms.high), d)
    at_once = n if order == "F" else min(n, 1024)
    return X.itemsize * n * terms.count(d) + 8 * (at_once * hidden + terms.high * (d + 1))


def _sparse_bytes(X: Matrix, terms: _Terms) -> int:
    frequencies = np.bincount(np.diff(X.indptr))
    lengths = np.flatnonzero(frequencies).tolist()
    n_stored = sum(int(frequencies[length]) * terms.count(length) for length in lengths)
    work = 2 * terms.count_up_to(terms.high, lengths[-1]) + terms.high * (X.shape[1] + 1)
    return (X.dtype.itemsize + 8) * n_stored + 8 * work


def _name(features: tuple[int, ...], names: Array) -> str:
    powers = ((names[j], len(list(repeats))) for j, repeats in itertools.groupby(features))
    return " ".join(f"{name}^{power}" if power > 1 else f"{name}" for name, power in powers) or "1"
