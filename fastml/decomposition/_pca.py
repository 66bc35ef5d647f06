"""Principal component analysis."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from fastml._base import fitting, rowwise
from fastml._data.features import as_features
from fastml._data.rows import Rows
from fastml._ext.checks import require_finite
from fastml._ext.products import project
from fastml._params import (
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    RANDOM_STATE,
    integer,
    one_of,
    real,
    seed_from,
)
from fastml._solvers.low_rank import LowRankGaussian
from fastml._solvers.pca.rank import likeliest_rank
from fastml._solvers.pca.sides import SMALL
from fastml._solvers.pca.spectrum import (
    Spectrum,
    axes_explaining,
    factor_of,
    principal_axes,
    spectrum_of,
)
from fastml._solvers.qr import QRFactor, qr_factor
from fastml._typing import Array, Data, Seed
from fastml.decomposition._low_rank import LowRankModel


class PCA(LowRankModel):
    """Principal component analysis: the orthogonal directions in which the rows vary most.

    The answer is exact for dense or sparse data of any shape, whatever its offsets and units.
    Each component's largest entry is positive.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        How many components to keep: a count; the fewest that explain more than this fraction
        of the variance; the count chosen by Minka's Bayesian rule; or all of them.
    copy : bool, default=True
        No effect: X is never written to.
    whiten : bool, default=False
        Scale the output of `transform` to unit variance. A component without variance is left
        unscaled.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}, default="auto"
        No effect: the fastest exact route is taken.
    tol : float, default=0.0
        Where the route is iterative, the residual allowed in each component, relative to its
        variance. It is at least 1e-10, or 1e-6 for float32 data.
    iterated_power : int or "auto", default="auto"
        No effect.
    n_oversamples : int, default=10
        No effect.
    power_iteration_normalizer : {"auto", "QR", "LU", "none"}, default="auto"
        No effect.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the start of the iterative route, which matters only within `tol`. None is a
        fixed start.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features_in_)
        Orthonormal rows, by falling variance, in the data's float type.
    explained_variance_ : ndarray of shape (n_components_,)
        The variance along each component, with ``n_samples_ - 1`` as divisor.
    explained_variance_ratio_ : ndarray of shape (n_components_,)
        The same as a share of the total variance.
    singular_values_ : ndarray of shape (n_components_,)
        Those of the centred data.
    mean_ : ndarray of shape (n_features_in_,)
    noise_variance_ : float
        The mean variance of the components that were left out.
    n_components_ : int
    n_samples_ : int or float
        The number of rows, or the sum of their weights.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Only where X had string column names.

    Examples
    --------
    >>> from fastml import PCA
    >>> X = [[0, 0], [3, 4], [6, 8]]
    >>> model = PCA(n_components=1).fit(X)
    >>> model.components_.round(3)
    array([[0.6, 0.8]])
    >>> model.transform([[9, 12]]).round(3)
    array([[10.]])
    """

    _rules = {
        "n_components": NONE | integer(0) | real(0, 1, "()") | one_of("mle"),
        "copy": BOOLEAN,
        "whiten": BOOLEAN,
        "svd_solver": one_of("auto", "full", "covariance_eigh", "arpack", "randomized"),
        "tol": NON_NEGATIVE,
        "iterated_power": integer(0) | one_of("auto"),
        "n_oversamples": integer(1),
        "power_iteration_normalizer": one_of("auto", "QR", "LU", "none"),
        "random_state": RANDOM_STATE,
    }

    def __init__(
        self,
        n_components: float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the components.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts as k copies of the row.

        Returns
        -------
        self
        """
        rows = self._plain_rows(X, sample_weight)
        self._n_rows = rows.count_weighted()
        limit = min(self._n_rows, rows.n_features)
        self._check_count(limit)
        wanted, seed = self.n_components, seed_from(self.random_state or 0)
        if wanted == "mle" and self._n_rows < rows.n_features:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features.")
        if wanted is None or isinstance(wanted, str):
            spectrum = principal_axes(rows, limit)
        elif isinstance(wanted, Integral):
            spectrum = principal_axes(rows, max(int(wanted), 1), self.tol, seed)
        else:
            spectrum = axes_explaining(rows, wanted, limit, self.tol, seed)
        small = spectrum.complete and rows.n_features <= SMALL
        self._factor: tuple[Any, ...] | None = tuple(factor_of(spectrum)) if small else None
        self._keep(spectrum, rows)
        return self

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Add rows. The result is that of `fit` on all rows so far, to rounding.

        While the rows are fewer than `n_components`, so are the components.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        first = not self.__sklearn_is_fitted__()
        rows = self._plain_rows(X, sample_weight, reset=first)
        self._check_count(rows.n_features)
        if first:
            factor, self._n_rows = qr_factor(rows), rows.count_weighted()
        elif self._factor is None:
            raise ValueError(
                "partial_fit cannot continue this model: fit kept no summary of its rows. "
                "Start from an unfitted PCA, and pass every batch to partial_fit."
            )
        else:
            factor = QRFactor(*self._factor) + qr_factor(rows)
            self._n_rows += rows.count_weighted()
        self._factor = tuple(factor)
        self._keep(spectrum_of(factor), rows)
        return self

    @rowwise
    def transform(self, X: Data) -> Array:
        """The rows' coordinates along the components.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components_)
        """
        X = self._features(X, any_order=True)
        if not len(self.components_):
            require_finite(X)
            return np.empty((X.shape[0], 0), X.dtype)
        weights = self.components_ / self._spreads() if self.whiten else self.components_
        return project(X, weights, shift=self.mean_, single=X.dtype == np.float32)

    @rowwise
    def inverse_transform(self, X: Data) -> Array:
        """The points in the space of the features that have these coordinates.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_components_)

        Returns
        -------
        ndarray of shape (n_samples, n_features_in_)
        """
        self._check_fitted()
        if not len(self.components_) and np.shape(X)[1:] == (0,):
            return np.tile(self.mean_, (len(X), 1))
        X = as_features(X)
        if X.shape[1] != len(self.components_):
            raise ValueError(
                f"X has {X.shape[1]} columns, but this PCA has {len(self.components_)} components."
            )
        weights = self.components_ * self._spreads() if self.whiten else self.components_
        no_shift = np.zeros(X.shape[1])  # lets float32 coordinates be summed in float32
        return project(X, weights.T, self.mean_, no_shift, single=X.dtype == np.float32)

    def _check_count(self, limit: int) -> None:
        if isinstance(self.n_components, Integral) and self.n_components > limit:
            raise ValueError(
                f"n_components={self.n_components} must be between 0 and "
                f"min(n_samples, n_features)={limit}."
            )

    def _keep(self, spectrum: Spectrum, rows: Rows) -> None:
        weight, d = spectrum.weight, rows.n_features
        ratios = spectrum.values / (spectrum.squares.sum() or 1)
        k = min(self._choose_count(spectrum, ratios), self._n_rows, len(ratios))
        divisor = weight - 1 if weight >= 2 else weight  # smaller weights cannot be counts
        n_left_out = min(max(self._n_rows, int(weight)), d) - k

        self.n_samples_ = int(weight) if float(weight).is_integer() else weight
        self.n_components_, self.mean_ = k, spectrum.mean.copy()
        self.components_ = spectrum.axes[:k].astype(rows.dtype)
        self.singular_values_ = np.sqrt(spectrum.values[:k])
        self.explained_variance_ = spectrum.values[:k] / divisor
        self.explained_variance_ratio_ = ratios[:k]
        left_out = float(spectrum.values[k:].sum()) + spectrum.rest
        self.noise_variance_ = left_out / n_left_out / divisor if n_left_out else 0.0

    def _choose_count(self, spectrum: Spectrum, ratios: Array) -> int:
        wanted = self.n_components
        if wanted is None:
            return len(ratios)
        if isinstance(wanted, str):
            return likeliest_rank(spectrum.values, spectrum.weight)
        if isinstance(wanted, Integral):
            return int(wanted)
        return int(np.searchsorted(np.cumsum(ratios), wanted, side="right")) + 1

    def _spreads(self) -> Array:
        variances = self.explained_variance_
        return np.sqrt(np.where(variances > 0, variances, 1))[:, None]

    def _gaussian(self) -> LowRankGaussian:
        variances = np.maximum(self.explained_variance_, self.noise_variance_)
        units = np.ones(self.n_features_in_)
        return LowRankGaussian(self.mean_, units, self.components_, variances, self.noise_variance_)
