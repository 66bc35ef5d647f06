"""k-means from small batches."""

import math
import warnings
from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.centers import inertia
from fastml._params import BOOLEAN, NON_NEGATIVE, NONE, integer, seed_from
from fastml._solvers.kmeans import nearest_labels
from fastml._solvers.kmeans.labelling import block_inertia
from fastml._solvers.kmeans.lloyd import move_threshold, require_no_underflow
from fastml._solvers.kmeans.minibatch import Schedule, Stream, descend, step
from fastml._solvers.kmeans.sampling import Sampler
from fastml._solvers.progress import warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.cluster._base import CenterClusterer, require_room


class MiniBatchKMeans(CenterClusterer):
    """k-means that moves the centres after each small batch of rows.

    It reads far fewer rows than `KMeans`, for a somewhat higher inertia, and can learn from a
    stream through `partial_fit`.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centres.
    init : {"k-means++", "random"}, callable or array-like, default="k-means++"
        The starting centres, as for `KMeans`, but chosen among `init_size` rows.
    max_iter : int, default=100
        Stop after reading this many times as many rows as X has.
    batch_size : int, default=1024
        Rows in a batch. They are drawn by weight, with replacement.
    verbose : int or bool, default=0
        Whether `fit` shows a progress bar.
    compute_labels : bool, default=True
        Whether to label all the rows at the end, and measure their inertia.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the starts, the batches and the reassignments.
    tol : float, default=0.0
        If positive, stop when the centres' squared moves in one step sum to no more than this
        times the mean variance of the columns.
    max_no_improvement : int or None, default=10
        Stop after this many steps without a new low in the smoothed inertia.
    init_size : int, default=None
        Rows from which a start is chosen. By default 3 batches, or 3 rows for each cluster if
        those batches hold fewer rows than there are clusters.
    n_init : "auto" or int, default="auto"
        The number of starts to compare on a sample; only the best is run. "auto" is 3 for
        "random" or a callable, and otherwise 1.
    reassignment_ratio : float, default=0.01
        A centre that has absorbed less than this share of the busiest one's weight is moved to
        a random row.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres, in X's float type.
    labels_ : ndarray of shape (n_samples,)
        The nearest centre of each row last passed, if `compute_labels` is set.
    inertia_ : float
        The weighted sum of those rows' squared distances to their centres. Without
        `compute_labels`, an estimate from the batches.
    n_iter_ : int
        The rows that `fit` read, in multiples of n_samples, rounded up.
    n_steps_ : int
        The number of batches absorbed.
    loss_curve_ : ndarray of shape (n_steps,)
        The smoothed estimate of the inertia at each step of `fit`.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string column names.

    Examples
    --------
    >>> from fastml import MiniBatchKMeans
    >>> model = MiniBatchKMeans(2, init=[[0.0], [10.0]])
    >>> for batch in [[1], [9]], [[3], [13]]:
    ...     model = model.partial_fit(batch)
    >>> model.cluster_centers_.tolist()
    [[2.0], [11.0]]
    """

    _rules = CenterClusterer._rules | {
        "batch_size": integer(1),
        "compute_labels": BOOLEAN,
        "max_no_improvement": NONE | integer(0),
        "init_size": NONE | integer(1),
        "reassignment_ratio": NON_NEGATIVE,
    }
    _random_starts = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Seed = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the centres from batches drawn at random.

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
        self
            The fitted estimator.
        """
        rows = self._plain_rows(X, sample_weight)
        if not self.compute_labels:  # or some rows would never be looked at
            rows.require_finite()
        sampler, centers = self._begin(rows)
        size = min(self.batch_size, rows.n_rows)
        schedule = Schedule(
            batch_size=size,
            max_steps=self.max_iter * rows.n_rows // size,
            threshold=move_threshold(rows, self.tol),
            patience=self.max_no_improvement,
            reassignment_ratio=self.reassignment_ratio,
        )
        stream, losses, stopped = self._iterate(
            lambda progress: descend(sampler, centers, schedule, progress),
            lambda centers: {"cluster_centers_": centers.astype(rows.dtype)},
            X,
        )
        self.loss_curve_ = np.array(losses) * rows.total_weight
        self.n_steps_, self.n_iter_ = len(losses), math.ceil(len(losses) * size / rows.n_rows)
        self._keep(stream, rows, rows.dtype, float(self.loss_curve_[-1]))
        if not stopped and (self.tol or self.max_no_improvement is not None):
            warn_unconverged("Mini-batch k-means", self.max_iter)
        return self

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Move the centres by one step, with all of X as the batch.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The next rows. The first batch needs at least `n_clusters` of them.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        self
            The updated estimator.
        """
        is_first = not self.__sklearn_is_fitted__()
        rows = self._plain_rows(X, sample_weight, reset=is_first)
        batch = rows.local("partial_fit", "Use fit")
        if is_first:
            stream, dtype = Stream(self._begin(rows)[1], np.zeros(self.n_clusters)), rows.dtype
            self.n_steps_ = 0
        else:
            stream = Stream(self.cluster_centers_, np.array(self._counts), self._n_unchecked)
            dtype = self.cluster_centers_.dtype
        rng = np.random.default_rng([self._seed, self.n_steps_])
        stream, loss = step(stream, batch, self.reassignment_ratio, rng)
        self.n_steps_ += 1
        self._keep(stream, rows, dtype, loss)
        return self

    def _begin(self, rows: Rows) -> tuple[Sampler, Array]:
        """Seed the run, and choose its start."""
        require_room(rows, self.n_clusters)
        self._seed = seed_from(self.random_state)
        sampler, size = Sampler(rows, np.random.default_rng(self._seed)), self._init_rows(rows)

        def sample() -> Rows:
            if size < rows.n_rows:
                return MemoryRows(Block(sampler.draw(size)))
            return rows if rows.in_memory else MemoryRows(rows.take(np.arange(rows.n_rows)))

        starts = [self._start(sample(), seed) for seed in self._start_seeds(self._seed)]
        if len(starts) == 1:
            return sampler, starts[0]
        held_out = sample()
        return sampler, min(starts, key=lambda centers: held_out.reduce(block_inertia, centers))

    def _init_rows(self, rows: Rows) -> int:
        size = self.init_size or 3 * min(self.batch_size, rows.n_rows)
        if size >= self.n_clusters:
            return size
        if self.init_size:
            warnings.warn(
                f"init_size={size} is below n_clusters={self.n_clusters}; using 3 * n_clusters.",
                RuntimeWarning,
                stacklevel=5,
            )
        return 3 * self.n_clusters

    def _keep(self, stream: Stream, rows: Rows, dtype: np.dtype[Any], estimate: float) -> None:
        centers = self.cluster_centers_ = stream.centers.astype(dtype, copy=False)
        self._counts, self._n_unchecked = stream.counts, stream.n_unchecked
        if not self.compute_labels:
            self.__dict__.pop("labels_", None)
            self.inertia_ = estimate
        elif rows.in_memory:
            block = rows.local("Labelling", "Use predict")
            self.labels_ = nearest_labels(block, centers)
            self.inertia_ = inertia(block.X, centers, self.labels_, block.weight)
        else:
            self.labels_ = rows.map(nearest_labels, centers)
            self.inertia_ = rows.reduce(block_inertia, centers)
        require_no_underflow(centers, self.inertia_)
