"""Gaussian classes that share a covariance."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from fastml._base import rowwise
from fastml._data.features import FLOAT32
from fastml._data.rows import Rows
from fastml._ext.products import project
from fastml._linear import SoftmaxClassifier
from fastml._params import NONE, integer, one_of
from fastml._solvers.blas import eigen_threads, serial_blas
from fastml._solvers.discriminants import (
    class_deviations,
    covariance_root,
    covariance_whitener,
    credit_separators,
    discriminants,
    root_whitener,
)
from fastml._solvers.moments import Moments, Scatter
from fastml._solvers.shrinkage import shrink
from fastml._typing import Array, Data
from fastml.discriminant_analysis._base import SINGLE_TOLERANCE, DiscriminantAnalysis


class LinearDiscriminantAnalysis(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, SoftmaxClassifier, DiscriminantAnalysis
):
    """Gaussian discriminant analysis with one covariance for all classes.

    The boundaries between classes are linear. `transform` projects rows on the directions that
    best separate them.

    Parameters
    ----------
    solver : {"svd", "lsqr", "eigen"}, default="svd"
        All take the same route and support everything. As in scikit-learn, "lsqr" and "eigen"
        set ``covariance_``, and average the classes' covariances by `priors`, not by size.
    shrinkage : "auto" or float in [0, 1], default=None
        A number blends the covariance with its mean variance times the identity. "auto" shrinks
        each class's correlations by the Ledoit-Wolf estimate, whatever the columns' units.
    priors : array-like of shape (n_classes,), default=None
        Class probabilities. By default, each class's share of the weight.
    n_components : int, default=None
        Columns that `transform` returns: at most, and by default, min(n_classes - 1, n_features).
    store_covariance : bool, default=False
        Whether to set ``covariance_``.
    tol : "auto" or float, default="auto"
        With the columns scaled to unit variance within classes, directions whose standard
        deviation is at most this are ignored. "auto" is 1e-6, or 1e-5 for float32.
    covariance_estimator : estimator, default=None
        Fitted to each class's rows; its ``covariance_`` replaces the sample covariance.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        Weights of the scores.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        Their intercepts.
    priors_ : ndarray of shape (n_classes,)
        Class probabilities.
    means_ : ndarray of shape (n_classes, n_features)
        Class means.
    xbar_ : ndarray of shape (n_features,)
        Their average, weighted by the priors.
    covariance_ : ndarray of shape (n_features, n_features)
        The shared covariance, where asked for.
    scalings_ : ndarray of shape (n_features, min(n_classes - 1, n_features))
        Discriminant directions, best first, each of unit variance within classes.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each direction's share of the variance between classes.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if X had any.

    Examples
    --------
    >>> from fastml import LinearDiscriminantAnalysis
    >>> model = LinearDiscriminantAnalysis().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
    >>> model.coef_, model.intercept_
    (array([[4.]]), array([-12.]))
    """

    _rules = DiscriminantAnalysis._rules | {
        "solver": one_of("svd", "lsqr", "eigen"),
        "n_components": NONE | integer(1),
    }

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: Data = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float | str = "auto",
        covariance_estimator: Any = None,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator

    @rowwise
    def transform(self, X: Data) -> Array:
        """Project rows on the discriminant directions.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to project.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Coordinates relative to ``xbar_``.
        """
        X = self._features(X)
        directions = self.scalings_.T[: self._n_features_out]
        return project(X, directions, None, self.xbar_, single=X.dtype == FLOAT32)

    def _is_single(self, coef: Array) -> bool:
        return self._rounding == SINGLE_TOLERANCE

    def _scatter(self) -> Scatter:
        by_priors = self.priors is not None and self.solver != "svd"
        by_class = isinstance(self.shrinkage, str) or self.covariance_estimator is not None
        return "full" if by_priors or by_class else "pooled"

    def _fit(self, rows: Rows) -> None:
        is_wide = rows.in_memory and rows.n_rows < rows.n_features
        if not is_wide or self.shrinkage or self._scatter() == "full":
            return super()._fit(rows)
        summary = self._summarise(rows, "diagonal")
        self._keep_classes(summary, rows)
        block = rows.local("A wide fit", "Use more rows")
        root = class_deviations(block, summary)
        variances = summary.scatter.sum(axis=0) / summary.weight.sum()
        with eigen_threads(len(root)):
            whitener = root_whitener(root, block, variances, self._tolerance())
            self._keep_discriminants(summary, whitener)
            if self._stores_covariance():
                self.covariance_ = root.T @ root
        # Exactly one of the two stands for the covariance.
        self._root: Array | None = root
        self._covariance: Array | None = None

    def _estimate(self, summary: Moments, rows: Rows) -> None:
        self._keep_classes(summary, rows)
        if summary.kind == "full":
            by_size = summary.weight / summary.weight.sum()
            shares = by_size if self.solver == "svd" else self._class_shares()
            covariance = np.einsum("k,kij->ij", shares, self._class_covariances(summary, rows))
        else:
            covariance = summary.scatter / summary.weight.sum()
            if self.shrinkage:
                shrink(covariance, float(self.shrinkage))
        if self._stores_covariance():
            self.covariance_ = covariance.copy()
        self._root, self._covariance = None, covariance.copy()
        credit_separators(covariance, summary)
        with eigen_threads(len(covariance)):
            self._keep_discriminants(summary, covariance_whitener(covariance, self._tolerance()))

    def _summary(self) -> Moments:
        summary = super()._summary()
        if self._root is None:
            return summary
        scatter = summary.weight.sum() * (self._root.T @ self._root)
        return replace(summary, scatter=scatter, kind="pooled")

    def _stores_covariance(self) -> bool:
        return self.store_covariance or self.solver != "svd"

    def _tolerance(self) -> float:
        return self._rounding if isinstance(self.tol, str) else self.tol

    def _keep_discriminants(self, summary: Moments, whitener: list[Array]) -> None:
        found = discriminants(summary, self._class_shares(), whitener)
        self._n_features_out = self.n_components or len(found.variances)
        if self._n_features_out > len(found.variances):
            raise ValueError("n_components cannot be larger than min(n_features, n_classes - 1).")
        self.xbar_, self.scalings_ = found.centre, found.directions
        ratios = found.variances / (found.variances.sum() or 1)
        self.explained_variance_ratio_ = ratios[: self._n_features_out]
        self.coef_, self.intercept_ = found.coef, found.intercept
        if len(self.classes_) == 2:
            self.coef_, self.intercept_ = np.diff(found.coef, axis=0), np.diff(found.intercept)

    def _draw(self, codes: Array, rng: np.random.Generator) -> Array:
        with serial_blas:
            root = self._cached("root", self._covariance_root)
            return self.means_[codes] + rng.standard_normal((len(codes), len(root))) @ root

    def _covariance_root(self) -> Any:
        return self._root if self._covariance is None else covariance_root(self._covariance)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
