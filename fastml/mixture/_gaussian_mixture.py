"""Fitting Gaussian mixtures."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastml._base import fitting
from fastml._data.rows import Rows
from fastml._data.targets import as_floats
from fastml._iterative import IterativeEstimator
from fastml._memory import require_memory
from fastml._params import (
    ARRAY_LIKE,
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
    real,
    seed_from,
)
from fastml._solvers.blas import serial_blas
from fastml._solvers.mixture.em import Run, batch_em, online_step
from fastml._solvers.mixture.model import SCATTERS, Family, Mixture, covariance_shape
from fastml._solvers.mixture.starts import given_mixture, start
from fastml._solvers.moments import Moments, moments
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.mixture._density import MixtureDensity

WORKING_COPIES = 6  # of the covariances, that a fit holds at once


class GaussianMixture(MixtureDensity, IterativeEstimator):
    """A weighted sum of Gaussians, fitted by expectation maximisation (EM).

    Parameters
    ----------
    n_components : int, default=1
        Number of Gaussians.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        Each component has its own matrix, shares one, has a variance for each column, or has a
        single variance.
    tol : float, default=1e-3
        EM stops once the mean log-likelihood changes by less than this.
    reg_covar : "auto" or float, default="auto"
        What is added to the covariances' diagonals. "auto" adds a millionth of each column's
        variance within components, so that the columns' units do not matter.
    max_iter : int, default=100
        Most iterations from each start.
    n_init : int, default=1
        Number of starts. The highest likelihood wins.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}, default="kmeans"
        Start from a k-means partition, from k-means++ seeds, from random responsibilities, or
        from random rows.
    weights_init : array-like of shape (n_components,), default=None
        Replaces the start's weights.
    means_init : array-like of shape (n_components, n_features), default=None
        Replaces the start's means.
    precisions_init : array-like, default=None
        Replaces the start's inverse covariances. Shaped like ``covariances_``.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the starts and `sample`.
    warm_start : bool, default=False
        Whether `fit` continues from the last fit.
    verbose : int or bool, default=0
        Whether to show a progress bar.
    verbose_interval : int, default=10
        Has no effect: the bar redraws itself.
    learning_decay : float in (0.5, 1], default=0.7
        `partial_fit` steps by a batch's share of all weight seen, to this power. At 1, all
        batches count alike; lower values forget those seen under poorer parameters.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        Probability of each component.
    means_ : ndarray of shape (n_components, n_features)
        Their means.
    covariances_ : ndarray
        Of shape (n_components, n_features, n_features) if full, (n_features, n_features) if
        tied, (n_components, n_features) if diagonal, and (n_components,) if spherical.
    precisions_ : ndarray
        The inverse covariances.
    precisions_cholesky_ : ndarray
        Upper triangular U with U @ U.T equal to each precision. Predictions use these.
    reg_covar_ : ndarray of shape (n_features,)
        What the covariances' diagonals include from `reg_covar`.
    converged_ : bool
        Whether the best start met `tol`.
    n_iter_ : int
        Its number of iterations, plus one for each later call of `partial_fit`.
    lower_bound_ : float
        The mean log-likelihood before the last M-step.
    lower_bounds_ : list of float
        That of every iteration.
    loss_curve_ : list of float
        The same, negated.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if X had any.

    Examples
    --------
    >>> from fastml import GaussianMixture
    >>> X = [[0.0], [1.0], [2.0], [20.0], [22.0]]
    >>> model = GaussianMixture(2, random_state=0).fit(X)
    >>> sorted(model.means_.ravel().round(6).tolist())
    [1.0, 21.0]
    """

    _rules = {
        "n_components": integer(1),
        "covariance_type": one_of(*SCATTERS),
        "tol": NON_NEGATIVE,
        "reg_covar": one_of("auto") | NON_NEGATIVE,
        "max_iter": integer(0),
        "n_init": integer(1),
        "init_params": one_of("kmeans", "k-means++", "random", "random_from_data"),
        "weights_init": NONE | ARRAY_LIKE,
        "means_init": NONE | ARRAY_LIKE,
        "precisions_init": NONE | ARRAY_LIKE,
        "random_state": RANDOM_STATE,
        "warm_start": BOOLEAN,
        "verbose": VERBOSE,
        "verbose_interval": integer(1),
        "learning_decay": real(0.5, 1, "(]"),
    }
    _accepts_sparse = False

    converged_: bool
    lower_bound_: float
    lower_bounds_: list[float]
    reg_covar_: Array

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float | str = "auto",
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Data = None,
        means_init: Data = None,
        precisions_init: Data = None,
        random_state: Seed = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        learning_decay: float = 0.7,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.learning_decay = learning_decay

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Run EM from each start, and keep the best mixture.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        self
            The fitted estimator.
        """
        run = self._fit(X, sample_weight, warm=self.warm_start and self.__sklearn_is_fitted__())
        if self.max_iter and not (run.converged or run.stopped):
            warn_unconverged("EM", self.max_iter, "Increase max_iter or tol, or try other starts.")
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Array:
        """Fit, then assign each row to a component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        ndarray of shape (n_samples,)
            Component indices.
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    @fitting
    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Take one step of online EM. A model that is not fitted yet is fitted to this batch.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            A batch of rows in random order. The first should hold some of every component.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of k counts a row k times.

        Returns
        -------
        self
            The fitted estimator.
        """
        if not self.__sklearn_is_fitted__():
            self._fit(X, sample_weight, warm=False)
            return self
        rows = self._plain_rows(X, sample_weight, reset=False)
        overall = self._overall_moments(rows)
        seen = Moments(**self._seen) + _by_column(overall)
        family, mixture = self._family(seen), self._fitted_mixture()
        step = (overall.weight / seen.weight) ** self.learning_decay

        def solve(progress: Progress) -> Run:
            bound, updated = online_step(rows, overall, family, mixture, step)
            run = Run(updated, [*self.lower_bounds_, bound], self.converged_)
            progress.report(-bound, lambda: run)
            return run

        with serial_blas:
            self._keep(self._iterate(solve, _attributes, X), seen)
        return self

    def _fit(self, X: Data, sample_weight: Data, *, warm: bool) -> Run:
        rows = self._plain_rows(X, sample_weight, reset=not warm)
        if max(2, self.n_components) > rows.n_rows:
            raise ValueError(
                f"Expected n_samples >= 2 and n_samples >= n_components, but got "
                f"n_components = {self.n_components}, n_samples = {rows.n_rows}."
            )
        n_values = math.prod(self._covariance_shape())
        require_memory(8 * WORKING_COPIES * n_values, "The mixture", 'Use covariance_type="diag".')
        overall = self._overall_moments(rows)
        family = self._family(overall)

        def solve(progress: Progress) -> Run:
            best = None
            for mixture in [self._fitted_mixture()] if warm else self._starts(rows, family):
                run = batch_em(
                    rows,
                    overall,
                    family,
                    mixture,
                    tol=self.tol,
                    max_iter=self.max_iter,
                    progress=progress,
                    previous_bound=self.lower_bound_ if warm else -math.inf,
                )
                best = run if best is None or run.bound > best.bound else best
                if run.stopped:
                    return best._replace(stopped=True)
            assert best is not None
            return best

        with serial_blas:
            run = self._iterate(solve, _attributes, X)
            self._keep(run, _by_column(overall))
        return run

    def _overall_moments(self, rows: Rows) -> Moments:
        return moments(rows, "full" if self.covariance_type == "tied" else "diagonal")

    def _family(self, seen: Moments) -> Family:
        seen.require_no_underflow()
        reg_covar = None if isinstance(self.reg_covar, str) else self.reg_covar
        return Family(self.covariance_type, reg_covar, seen.squares / seen.weight)

    def _starts(self, rows: Rows, family: Family) -> Iterator[Mixture]:
        k = self.n_components
        weights = self._given("weights_init", (k,))
        means = self._given("means_init", (k, rows.n_features))
        precisions = self._given("precisions_init", self._covariance_shape())
        if weights is not None and (weights.min() < 0 or abs(weights.sum() - 1) > 1e-6):
            raise ValueError("weights_init should be in the range [0, 1], and sum to 1.")
        if weights is not None and means is not None and precisions is not None:
            yield given_mixture(family.form, weights, means, precisions)
            return
        rng = np.random.default_rng(seed_from(self.random_state))
        for _ in range(self.n_init):
            mixture = start(rows, family, self.init_params, k, int(rng.integers(2**53)))
            mixture = mixture if weights is None else mixture._replace(weights=weights)
            mixture = mixture if means is None else mixture._replace(means=means)
            if precisions is not None:
                mixture = given_mixture(family.form, mixture.weights, mixture.means, precisions)
            yield mixture

    def _given(self, name: str, shape: tuple[int, ...]) -> Array | None:
        if getattr(self, name) is None:
            return None
        values = as_floats(getattr(self, name), name).copy()
        if values.shape != shape:
            raise ValueError(f"{name} should have the shape {shape}, but has {values.shape}.")
        return values

    def _covariance_shape(self) -> tuple[int, ...]:
        return covariance_shape(self.covariance_type, self.n_components, self.n_features_in_)

    def _fitted_mixture(self) -> Mixture:
        shapes = len(self.weights_), np.shape(self.covariances_)
        if shapes != (self.n_components, self._covariance_shape()):
            raise ValueError("n_components and covariance_type must match the fit to continue.")
        return Mixture(
            self.covariance_type,
            self.weights_,
            self.means_,
            self.covariances_,
            self._whiteners(),
            self.reg_covar_,
        )

    def _keep(self, run: Run, seen: Moments) -> None:
        self.__dict__.update(_attributes(run))
        self._seen = seen.to_arrays()


def _by_column(overall: Moments) -> Moments:
    return replace(overall, scatter=overall.squares.copy(), kind="diagonal")


def _attributes(run: Run) -> dict[str, Any]:
    mixture, whiteners = run.mixture, run.mixture.whiteners
    diagonal = SCATTERS[mixture.form] == "diagonal"
    with np.errstate(over="ignore"):
        precisions = whiteners**2 if diagonal else whiteners.mT @ whiteners
    return {
        "weights_": mixture.weights,
        "means_": mixture.means,
        "covariances_": mixture.covariances,
        "precisions_": precisions,
        "precisions_cholesky_": whiteners if diagonal else whiteners.mT,
        "reg_covar_": mixture.floor,
        "converged_": run.converged,
        "n_iter_": len(run.bounds),
        "lower_bound_": run.bound,
        "lower_bounds_": list(run.bounds),
        "loss_curve_": [-bound for bound in run.bounds],
    }
