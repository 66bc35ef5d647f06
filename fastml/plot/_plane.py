"""Models of two features, drawn over their data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastml._data.features import as_features
from fastml._typing import Array, Data
from fastml.plot._canvas import Display, feature_names, fitted_attribute, legend, literal

GRID_POINTS = 200
ELLIPSE_RADIUS = 2.4477  # standard deviations that enclose 95% of a 2-d Gaussian


@dataclass(eq=False)
class SVMBoundaryDisplay(Display):
    """A two-class SVM's boundary, its margins and its support vectors.

    Parameters
    ----------
    X : ndarray of shape (n_samples, 2)
        The points.
    y : ndarray of shape (n_samples,)
        Their labels.
    grid : tuple of three 2-d arrays
        Both coordinates of a mesh, and the decision function on it.
    support_vectors : ndarray of shape (n_vectors, 2)
        The points to ring.
    feature_names : list of str, default=("x0", "x1")
        For the axes.

    Examples
    --------
    >>> from fastml import SVC, SVMBoundaryDisplay
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    >>> len(SVMBoundaryDisplay.from_estimator(SVC(C=100).fit(X, y), X, y).support_vectors)
    4
    """

    X: Array
    y: Array
    grid: tuple[Array, Array, Array]
    support_vectors: Array
    feature_names: Data = ("x0", "x1")

    @classmethod
    def from_estimator(cls, estimator: Any, X: Data, y: Data, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            A two-class SVM fitted on two features. Where it keeps no support vectors, the
            points on or within the margin are ringed.
        X : array-like of shape (n_samples, 2)
            Points to draw.
        y : array-like of shape (n_samples,)
            Their labels.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        classes, points, y = fitted_attribute(estimator, "classes_"), _points(X), np.asarray(y)
        if len(classes) != 2 or points.shape[1] != 2:
            raise ValueError("An SVM's margins can be drawn for two classes and two features only.")
        low, high = points.min(axis=0), points.max(axis=0)
        room = 0.1 * np.where(high > low, high - low, 1)
        across, up = np.meshgrid(*np.linspace(low - room, high + room, GRID_POINTS).T)
        mesh = np.column_stack([across.ravel(), up.ravel()])
        if hasattr(X, "columns"):
            mesh = type(X)(dict(zip(X.columns, mesh.T)))
        scores = estimator.decision_function(mesh).reshape(across.shape)
        if hasattr(estimator, "support_vectors_"):
            support = _points(estimator.support_vectors_)
        else:
            margins = np.where(y == classes[1], 1, -1) * estimator.decision_function(X)
            support = points[margins <= 1 + 1e-3]
        return cls(points, y, (across, up, scores), support, feature_names(estimator)).plot(ax)

    def _draw(self, ax: Any) -> None:
        labels = np.unique(self.y)
        ax.contourf(*self.grid, levels=[-np.inf, 0, np.inf], colors=["C0", "C1"], alpha=0.1)
        self.contours_ = ax.contour(
            *self.grid,
            levels=[-1, 0, 1],
            colors="black",
            linestyles=["--", "-", "--"],
            linewidths=1,
        )
        handles = [
            ax.scatter(*self.X[self.y == label].T, s=16, color=f"C{i}")
            for i, label in enumerate(labels)
        ]
        handles.append(
            ax.scatter(*self.support_vectors.T, s=80, facecolors="none", edgecolors="black")
        )
        legend(ax, handles, [*labels, "Support vectors"])
        _name_axes(ax, self.feature_names)


@dataclass(eq=False)
class ClusterDisplay(Display):
    """Points coloured by cluster, with the centres and, for a mixture, 95% ellipses.

    Parameters
    ----------
    X : ndarray of shape (n_samples, 2)
        The points.
    labels : ndarray of shape (n_samples,)
        Each one's cluster.
    centers : ndarray of shape (n_clusters, 2)
        The centres.
    covariances : ndarray of shape (n_clusters, 2, 2), default=None
        For the ellipses.
    feature_names : list of str, default=("x0", "x1")
        For the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastml import ClusterDisplay, GaussianMixture
    >>> X = load_iris().data
    >>> model = GaussianMixture(3, random_state=0).fit(X)
    >>> len(ClusterDisplay.from_estimator(model, X, features=(0, 2)).ellipses_)
    3
    """

    X: Array
    labels: Array
    centers: Array
    covariances: Array | None = None
    feature_names: Data = ("x0", "x1")

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Data, *, features: tuple[Any, Any] = (0, 1), ax: Any = None
    ) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`KMeans`, :class:`MiniBatchKMeans` or :class:`GaussianMixture`.
        X : array-like of shape (n_samples, n_features)
            Points to draw.
        features : pair of int or str, default=(0, 1)
            The two columns to draw, by position or name.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        is_mixture = hasattr(estimator, "covariance_type")
        centers = fitted_attribute(estimator, "means_" if is_mixture else "cluster_centers_")
        names = feature_names(estimator)
        pair = [names.index(f) if f in names else f for f in features]
        if len(pair) != 2 or not all(j in range(len(names)) for j in pair):
            raise ValueError(
                f"features must be two of the model's {len(names)} columns. Got {features!r}."
            )
        covariances = _marginal_covariances(estimator, pair) if is_mixture else None
        labels, chosen = estimator.predict(X), [names[j] for j in pair]
        return cls(
            _points(as_features(X)[:, pair]), labels, centers[:, pair], covariances, chosen
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        from matplotlib.patches import Ellipse

        self.scatter_ = ax.scatter(
            *self.X.T, c=self.labels % 10, cmap="tab10", vmin=0, vmax=10, s=12, alpha=0.7
        )
        self.ellipses_ = []
        for i, covariance in enumerate([] if self.covariances is None else self.covariances):
            variances, axes = np.linalg.eigh(covariance)
            width, height = 2 * ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0))
            angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
            outline = Ellipse(
                self.centers[i], width, height, angle=angle, fill=False, color=f"C{i}"
            )
            self.ellipses_.append(ax.add_patch(outline))
        ax.scatter(*self.centers.T, marker="X", s=110, color="black", edgecolors="white")
        _name_axes(ax, self.feature_names)


def _marginal_covariances(mixture: Any, pair: list[int]) -> Array:
    covariances, kind = mixture.covariances_, mixture.covariance_type
    if kind == "spherical":
        return covariances[:, None, None] * np.eye(2)
    if kind == "diag":
        return covariances[:, pair, None] * np.eye(2)
    return np.broadcast_to(covariances[..., pair, :][..., pair], (len(mixture.means_), 2, 2))


def _points(X: Data) -> Array:
    X = as_features(X)
    return X if isinstance(X, np.ndarray) else X.toarray()


def _name_axes(ax: Any, names: Data) -> None:
    ax.set(xlabel=literal(names[0]), ylabel=literal(names[1]))
