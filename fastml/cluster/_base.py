"""What the k-means estimators share: their starts, and everything that follows from the centres."""

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._base import rowwise
from fastml._data.features import as_features
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.centers import all_distances
from fastml._ext.checks import require_finite
from fastml._iterative import IterativeEstimator
from fastml._memory import require_memory
from fastml._params import (
    ARRAY_LIKE,
    CALLABLE,
    NON_NEGATIVE,
    RANDOM_STATE,
    VERBOSE,
    Rule,
    integer,
    one_of,
)
from fastml._solvers.kmeans import nearest_labels, random_centers, seed_centers
from fastml._solvers.kmeans.labelling import block_inertia
from fastml._solvers.kmeans.sphere import cosine_distances, cosine_loss, directions
from fastml._typing import Array, Data

# A fit holds about this many float64 arrays of the centres' shape.
CENTER_COPIES = 6


def require_room(rows: Rows, n_clusters: int) -> None:
    if rows.n_rows < n_clusters:
        raise ValueError(f"n_samples={rows.n_rows} should be >= n_clusters={n_clusters}.")
    n_bytes = 8.0 * CENTER_COPIES * n_clusters * rows.n_features
    require_memory(n_bytes, "Holding the centres", "Use fewer clusters or features.")


class CenterClusterer(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, IterativeEstimator
):
    """Base of the estimators whose clusters are the rows nearest to ``cluster_centers_``."""

    _rules = {
        "n_clusters": integer(1),
        "init": one_of("k-means++", "random") | CALLABLE | ARRAY_LIKE | Rule(sp.issparse, "sparse"),
        "n_init": one_of("auto") | integer(1),
        "max_iter": integer(1),
        "tol": NON_NEGATIVE,
        "verbose": VERBOSE,
        "random_state": RANDOM_STATE,
    }
    _random_starts: ClassVar[int]  # n_init="auto", where a start is not k-means++

    n_clusters: int
    init: Any
    n_init: int | str
    cluster_centers_: Array
    labels_: Array

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Array:
        """Fit, and return each row's cluster.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to cluster.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        ndarray of shape (n_samples,)
            The index of each row's nearest centre.
        """
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Data, y: Data = None, sample_weight: Data = None) -> Array:
        """Fit, and return each row's distance to each centre.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to cluster.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            What `transform` gives for X.
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    @rowwise
    def predict(self, X: Data) -> Array:
        """Find each row's nearest centre.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to label.

        Returns
        -------
        ndarray of shape (n_samples,)
            The centre's index; the lowest, where several are equally near.
        """
        block = Block(self._features(X))
        if self._on_sphere:
            return directions(MemoryRows(block)).map(nearest_labels, self.cluster_centers_)
        return nearest_labels(block, self.cluster_centers_)

    @rowwise
    def transform(self, X: Data) -> Array:
        """Measure the distance from each row to each centre.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to measure from.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            Euclidean distances, or 1 - cosine under ``metric="cosine"``.
        """
        X = self._features(X)
        n_bytes = X.shape[0] * len(self.cluster_centers_) * X.dtype.itemsize
        require_memory(n_bytes, "The table of distances", "Transform fewer rows at a time.")
        return (cosine_distances if self._on_sphere else all_distances)(X, self.cluster_centers_)

    def score(self, X: Data, y: Data = None, sample_weight: Data = None) -> float:
        """Compute minus the inertia of X about the fitted centres.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to score.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            At most zero; higher is better.
        """
        self._check_fitted()
        rows = self._plain_rows(X, sample_weight, reset=False)
        if not self._on_sphere:
            return -rows.reduce(block_inertia, self.cluster_centers_)
        unit = directions(rows)
        return -cosine_loss(rows, unit, unit.reduce(block_inertia, self.cluster_centers_))

    @property
    def _on_sphere(self) -> bool:
        return False

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _start_seeds(self, seed: int) -> Iterator[int]:
        """One seed for each start that ``init`` and ``n_init`` call for."""
        is_given = not isinstance(self.init, str) and not callable(self.init)
        if isinstance(self.n_init, str):
            n_starts = 1 if is_given or self.init == "k-means++" else self._random_starts
        else:
            n_starts = 1 if is_given else self.n_init
            if n_starts != self.n_init:
                warnings.warn(
                    f"The starting centres are given, so n_init={self.n_init} runs only once.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return (seed ^ start << 32 for start in range(n_starts))

    def _start(self, rows: Rows, seed: int) -> Array:
        """Float64 starting centres."""
        init, shape = self.init, (self.n_clusters, rows.n_features)
        if isinstance(init, str):
            return (random_centers if init == "random" else seed_centers)(rows, shape[0], seed)
        if callable(init):
            X = rows.local("A callable init", "Pass the centres as an array").X
            init = init(X, shape[0], random_state=np.random.RandomState(divmod(seed, 2**32)))
        centers = as_features(init, name="init")
        require_finite(centers, "init")
        if centers.shape != shape:
            what = "clusters" if centers.shape[0] != shape[0] else "features of the data"
            raise ValueError(
                f"The shape of the initial centers {centers.shape} does not match the number "
                f"of {what}: {shape} is needed."
            )
        return np.array(centers.toarray() if sp.issparse(centers) else centers, float, order="C")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
