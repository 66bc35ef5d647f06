"""Factor analysis."""

from functools import partial
from typing import Any, Self

import numpy as np

from fastml._base import fitting, rowwise
from fastml._data.features import FLOAT32
from fastml._data.rows import Rows
from fastml._data.targets import as_floats
from fastml._ext.products import project
from fastml._generative import sampler
from fastml._iterative import IterativeEstimator
from fastml._params import (
    ARRAY_LIKE,
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
)
from fastml._solvers.blas import serial_blas
from fastml._solvers.factors.likelihood import NOISE_FLOOR, Sample, summarise
from fastml._solvers.factors.methods import posterior_of_factors
from fastml._solvers.factors.rotation import ORTHOMAX_WEIGHTS, orient
from fastml._solvers.factors.search import METHODS, Run, fit_factors
from fastml._solvers.low_rank import LowRankGaussian
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._typing import Array, Data, Seed
from fastml.decomposition._low_rank import LowRankModel

DEVIATION_RANGE = 1e-154, 1e154  # whose noise variances float64 can hold


class FactorAnalysis(LowRankModel, IterativeEstimator):
    """Maximum-likelihood factor analysis.

    The model is x = μ + Λz + ε, for standard normal factors z and independent noise ε with a
    variance for each column. X is read once.

    Parameters
    ----------
    n_components : int, default=None
        Number of factors. At most, and by default, min(n_samples, n_features).
    tol : float, default=1e-2
        A fit stops when the log-likelihood, summed over rows, has well under this left to gain.
    copy : bool, default=True
        Has no effect: X is never written to.
    max_iter : int, default=1000
        Most iterations. Other starts are tried only if the first converges in fewer.
    noise_variance_init : array-like of shape (n_features,), default=None
        The one start. By default several are tried.
    svd_method : {"randomized", "lapack"}, default="randomized"
        Has no effect: eigenvectors are always found to full accuracy.
    iterated_power : int, default=3
        Has no effect.
    rotation : {"varimax", "quartimax"}, default=None
        Rotates the factors so that each loads on few columns, with those in standard units.
    random_state : int, RandomState, Generator or None, default=0
        Has no effect: the fit is deterministic.
    solver : {"auto", "lbfgs", "em"}, default="auto"
        "auto" is "lbfgs", a quasi-Newton method on the noise variances. "em" is classic
        expectation maximisation, which takes many more iterations.
    verbose : int or bool, default=0
        Whether to show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The loadings, Λᵀ.
    noise_variance_ : ndarray of shape (n_features,)
        At least 1e-12 of each column's variance, and 1e-12 for a constant column.
    mean_ : ndarray of shape (n_features,)
        The columns' means.
    posterior_covariance_ : ndarray of shape (n_components, n_components)
        The covariance of the factors given any one row.
    loglike_ : list of float
        The log-likelihood, summed over rows, at each iteration. It jumps where another start led
        to a higher maximum.
    loss_curve_ : list of float
        The same, negated and per row.
    n_iter_ : int
        The number of those iterations.
    n_features_in_ : int
        Number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names, if X had any.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import FactorAnalysis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(50_000, 1)) * [3, 2, 1, 0] + rng.normal(size=(50_000, 4))
    >>> abs(FactorAnalysis(1).fit(X).components_).round(1)
    array([[3., 2., 1., 0.]])
    """

    _rules = {
        "n_components": NONE | integer(0),
        "tol": NON_NEGATIVE,
        "copy": BOOLEAN,
        "max_iter": integer(1),
        "noise_variance_init": NONE | ARRAY_LIKE,
        "svd_method": one_of("randomized", "lapack"),
        "iterated_power": integer(0),
        "rotation": NONE | one_of(*ORTHOMAX_WEIGHTS),
        "random_state": RANDOM_STATE,
        "solver": one_of("auto", *METHODS),
        "verbose": VERBOSE,
    }
    _accepts_sparse = False

    mean_: Array
    noise_variance_: Array

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float = 1e-2,
        copy: bool = True,
        max_iter: int = 1000,
        noise_variance_init: Data = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: str | None = None,
        random_state: Seed = 0,
        solver: str = "auto",
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.copy = copy
        self.max_iter = max_iter
        self.noise_variance_init = noise_variance_init
        self.svd_method = svd_method
        self.iterated_power = iterated_power
        self.rotation = rotation
        self.random_state = random_state
        self.solver = solver
        self.verbose = verbose

    @fitting
    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the loadings and noise variances of highest likelihood.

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
        rows = self._plain_rows(X, sample_weight)
        sample = summarise(rows)
        deviations = sample.deviations[sample.deviations > 0]
        if (deviations.clip(*DEVIATION_RANGE) != deviations).any():
            raise ValueError("A column's variance is outside the range of float64. Rescale it.")
        k = self._count_factors(rows)

        def solve(progress: Progress) -> Run:
            return fit_factors(
                sample,
                k,
                method="lbfgs" if self.solver == "auto" else self.solver,
                noise=self._given_noise(sample),
                tol=self.tol,
                max_iter=self.max_iter,
                progress=progress,
            )

        attributes = partial(_attributes, sample, k, self.rotation)
        with serial_blas:
            run = self._iterate(solve, attributes, X)
            self.__dict__.update(attributes(run))
        if not (run.converged or run.stopped):
            warn_unconverged("Factor analysis", self.max_iter)
        return self

    @rowwise
    def transform(self, X: Data) -> Array:
        """Estimate each row's factors.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to explain.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The posterior means. ``posterior_covariance_`` is their uncertainty.
        """
        X = self._features(X)
        if not len(self.components_):
            return project(X, np.zeros((1, X.shape[1])), single=X.dtype == FLOAT32)[:, :0]
        weights = self._cached("weights", self._posterior_weights)
        # Small noise makes large weights that cancel, so the sums are in float64 for any X.
        return project(X, weights, None, self.mean_).astype(X.dtype, copy=False)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw rows from the model.

        Parameters
        ----------
        n_samples : int, default=1
            Number of rows.
        random_state : int, RandomState, Generator or None, default=None
            Pass an int to draw the same rows every time.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The rows.
        """
        rng = sampler(self, n_samples, random_state)
        X = rng.standard_normal((n_samples, self.n_features_in_))
        X *= np.sqrt(self.noise_variance_)
        with serial_blas:
            X += rng.standard_normal((n_samples, len(self.components_))) @ self.components_
        X += self.mean_
        return X

    def _count_factors(self, rows: Rows) -> int:
        limit = min(rows.n_features, max(rows.n_rows, round(rows.total_weight)))
        return limit if self.n_components is None else min(self.n_components, limit)

    def _given_noise(self, sample: Sample) -> Array | None:
        if self.noise_variance_init is None:
            return None
        noise = as_floats(self.noise_variance_init, "noise_variance_init")
        if noise.shape != sample.mean.shape or noise.min() < 0:
            raise ValueError(f"noise_variance_init must be {len(sample.mean)} variances.")
        live = sample.deviations > 0
        return np.minimum(np.sqrt(noise[live]) / sample.deviations[live], 1) ** 2

    def _posterior_weights(self) -> Array:
        with serial_blas:
            return posterior_of_factors(self.components_, self.noise_variance_)[0]

    def _gaussian(self) -> LowRankGaussian:
        parts = self.mean_, self.components_, self.noise_variance_
        return self._cached("gaussian", lambda: LowRankGaussian.from_loadings(*parts))


def _attributes(sample: Sample, k: int, rotation: str | None, run: Run) -> dict[str, Any]:
    """Back in the columns' own units, with constant columns and unused factors put back."""
    _, loadings, noise = run.estimate
    live = sample.deviations > 0
    components, variances = np.zeros((k, len(live))), np.full(len(live), NOISE_FLOOR)
    loadings = orient(loadings, noise, rotation)
    components[: len(loadings), live] = loadings * sample.deviations[live]
    variances[live] = noise * sample.deviations[live] ** 2
    return {
        "mean_": sample.mean,
        "components_": components,
        "noise_variance_": variances,
        "posterior_covariance_": posterior_of_factors(components, variances)[1],
        "loglike_": [-sample.weight * loss for loss in run.losses],
        "loss_curve_": list(run.losses),
        "n_iter_": len(run.losses),
    }
