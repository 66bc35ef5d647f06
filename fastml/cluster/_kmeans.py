"""k-means by Lloyd's algorithm, and its usual start."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastml._base import fitting
from fastml._data.ingest import plain_rows
from fastml._data.rows import Rows
from fastml._ext.directions import unit_rows
from fastml._params import BOOLEAN, NONE, integer, one_of, seed_from
from fastml._solvers.kmeans import nearest_labels
from fastml._solvers.kmeans.lloyd import Clustering, best_lloyd
from fastml._solvers.kmeans.sampling import dense_rows
from fastml._solvers.kmeans.sphere import cosine_loss, directions
from fastml._solvers.kmeans.starts import seed_indices
from fastml._solvers.progress import warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.cluster._base import CenterClusterer, require_room


class KMeans(CenterClusterer):
    """k-means clustering, by Euclidean distance or by cosine.

    Every iteration labels the rows exactly as float64 distances would, whatever the input's
    type, offset or units.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centres.
    init : {"k-means++", "random"}, callable or array-like, default="k-means++"
        The starting centres: greedy k-means++ (k-means|| on a Dask collection), rows drawn by
        weight, the result of ``init(X, n_clusters, random_state=...)``, or an array of shape
        (n_clusters, n_features).
    n_init : "auto" or int, default="auto"
        The number of starts; the one with the lowest inertia wins. "auto" is 10 for "random" or
        a callable, and otherwise 1.
    max_iter : int, default=300
        The most iterations from one start.
    tol : float, default=1e-4
        Stop when the centres' squared moves sum to no more than this times the mean variance
        of the columns. With 0, stop when no row changes cluster.
    verbose : int or bool, default=0
        Whether to show a progress bar.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the starts.
    copy_x : bool, default=True
        Has no effect: X is never written to.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect: both name routes to the same answer, and the fastest is taken.
    metric : {"euclidean", "cosine"}, default="euclidean"
        With "cosine", only the rows' directions count, and the centres have length 1.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres, in X's float type.
    labels_ : ndarray of shape (n_samples,)
        Each training row's nearest centre. It is a lazy Dask array if X was a Dask collection.
    inertia_ : float
        The weighted sum of the squared distances to the nearest centre, or of 1 - cosine.
    n_iter_ : int
        Iterations run from the winning start.
    loss_curve_ : ndarray of shape (n_iter_,)
        The inertia as each of those iterations began.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if X had string column names.

    See Also
    --------
    MiniBatchKMeans : Learns from small batches, or from a stream.

    Examples
    --------
    >>> from fastml import KMeans
    >>> X = [[0, 0], [0, 2], [9, 0], [9, 4]]
    >>> model = KMeans(2, init=[[1, 1], [8, 1]]).fit(X)
    >>> model.cluster_centers_.tolist()
    [[0.0, 1.0], [9.0, 2.0]]
    >>> model.predict([[2, 2], [7, 7]]).tolist()
    [0, 1]
    >>> model.inertia_
    10.0
    """

    _rules = CenterClusterer._rules | {
        "copy_x": BOOLEAN,
        "algorithm": one_of("lloyd", "elkan"),
        "metric": one_of("euclidean", "cosine"),
    }
    _random_starts = 10

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Seed = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the centres.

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
        rows = given = self._plain_rows(X, sample_weight)
        require_room(rows, self.n_clusters)
        on_sphere = self._on_sphere
        if on_sphere:
            rows = directions(given)
            if not rows.total_weight:
                raise ValueError('metric="cosine" needs a weighted row that is not all zeros.')
        start = self._unit_start if on_sphere else self._start
        starts = (start(rows, seed) for seed in self._start_seeds(seed_from(self.random_state)))
        result = self._iterate(
            lambda progress: best_lloyd(rows, starts, self.max_iter, self.tol, on_sphere, progress),
            lambda centers: {"cluster_centers_": centers.astype(rows.dtype)},
            X,
        )
        self.labels_ = rows.map(nearest_labels, result.centers)
        self.cluster_centers_ = result.centers.astype(rows.dtype, copy=False)
        self.inertia_, self.loss_curve_ = result.inertia, np.array(result.losses)
        if on_sphere:
            self.inertia_ = cosine_loss(given, rows, result.inertia)
            self.loss_curve_ = self.loss_curve_ / 2 + cosine_loss(given, rows, 0)
        self.n_iter_ = result.n_iter
        self._warn_of(result)
        return self

    @property
    def _on_sphere(self) -> bool:
        return self.metric == "cosine"

    def _unit_start(self, rows: Rows, seed: int) -> Array:
        centers, is_zero = unit_rows(self._start(rows, seed))
        if is_zero.any():
            raise ValueError('With metric="cosine", no starting centre may be all zeros.')
        return centers

    def _warn_of(self, result: Clustering) -> None:
        if not (result.converged or result.cancelled):
            warn_unconverged("k-means", self.max_iter)
        if result.n_occupied < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({result.n_occupied}) found smaller than "
                f"n_clusters ({self.n_clusters}). X may have too few distinct rows.",
                ConvergenceWarning,
                stacklevel=4,
            )


def kmeans_plusplus(
    X: Data,
    n_clusters: int,
    *,
    sample_weight: Data = None,
    x_squared_norms: Data = None,
    random_state: Seed = None,
    n_local_trials: int | None = None,
) -> tuple[Array, Array]:
    """Choose well-spread rows as starting centres, by greedy k-means++.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Rows to choose from.
    n_clusters : int
        How many to choose.
    sample_weight : array-like of shape (n_samples,), default=None
        Each row's weight. A row of weight 0 is never chosen.
    x_squared_norms : array-like of shape (n_samples,), default=None
        Only its length is checked: distances come from direct differences.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the draws.
    n_local_trials : int, default=None
        Rows drawn for each centre, of which the one that lowers the inertia most is kept.
        By default 2 + log(n_clusters), and at least 7. With 1, this is plain k-means++.

    Returns
    -------
    centers : ndarray of shape (n_clusters, n_features)
        The chosen rows. They repeat only if X has too few distinct rows.
    indices : ndarray of shape (n_clusters,)
        Their positions in X.

    Examples
    --------
    >>> from fastml import kmeans_plusplus
    >>> centers, indices = kmeans_plusplus([[0], [0], [5], [5], [9]], 3, random_state=0)
    >>> sorted(centers.ravel().tolist())
    [0.0, 5.0, 9.0]
    """
    integer(1).check("n_clusters", n_clusters, "kmeans_plusplus")
    (NONE | integer(1)).check("n_local_trials", n_local_trials, "kmeans_plusplus")
    rows = plain_rows(None, X, sample_weight)
    block = rows.local("kmeans_plusplus", "Fit KMeans, which starts from k-means||")
    require_room(rows, n_clusters)
    if x_squared_norms is not None and len(x_squared_norms) != rows.n_rows:
        raise ValueError(
            f"x_squared_norms has {len(x_squared_norms)} entries, but n_samples={rows.n_rows}."
        )
    indices = seed_indices(block, n_clusters, seed_from(random_state), n_local_trials)
    return dense_rows(block.X, indices).astype(rows.dtype, copy=False), indices
