"""What principal components explain, and what factors load on."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastml._typing import Data
from fastml.plot._canvas import (
    Display,
    feature_names,
    fitted_attribute,
    legend,
    literal,
    whole_number_ticks,
)

MAX_NAMED_FEATURES = 30
MAX_PRINTED_VALUES = 100


@dataclass(eq=False)
class ExplainedVarianceDisplay(Display):
    """Each component's share of the variance, and their running total.

    Parameters
    ----------
    explained_variance_ratio : array-like of shape (n_components,)
        The shares.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastml import PCA, ExplainedVarianceDisplay
    >>> len(ExplainedVarianceDisplay.from_estimator(PCA().fit(load_iris().data)).bars_)
    4
    """

    explained_variance_ratio: Data

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            One with ``explained_variance_ratio_``, such as :class:`PCA`.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        return cls(fitted_attribute(estimator, "explained_variance_ratio_")).plot(ax)

    def _draw(self, ax: Any) -> None:
        shares = np.asarray(self.explained_variance_ratio)
        numbers = np.arange(1, len(shares) + 1)
        self.bars_ = ax.bar(numbers, shares)
        (self.line_,) = ax.plot(numbers, shares.cumsum(), color="C1", marker=".")
        whole_number_ticks(ax)
        ax.set(xlabel="Component", ylabel="Share of the variance", ylim=(0, 1.03))
        legend(ax, [self.bars_, self.line_], ["Each", "Total"], loc="center right")


@dataclass(eq=False)
class FactorLoadingsDisplay(Display):
    """A heat map of each feature's loading on each factor.

    Parameters
    ----------
    components : array-like of shape (n_factors, n_features)
        The loadings.
    feature_names : list of str, default=None
        For the rows of the map.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from fastml import FactorAnalysis, FactorLoadingsDisplay
    >>> model = FactorAnalysis(2, rotation="varimax").fit(load_wine().data)
    >>> FactorLoadingsDisplay.from_estimator(model).image_.get_array().shape
    (13, 2)
    """

    components: Data
    feature_names: Data = None

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            A :class:`FactorAnalysis`, whose loadings are shown as correlations so that
            units do not matter, or another estimator with ``components_``.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        loadings = fitted_attribute(estimator, "components_")
        if np.ndim(getattr(estimator, "noise_variance_", 0)):
            loadings = loadings / np.sqrt((loadings**2).sum(axis=0) + estimator.noise_variance_)
        return cls(loadings, feature_names(estimator)).plot(ax)

    def _draw(self, ax: Any) -> None:
        loadings = np.asarray(self.components).T
        n_features, n_factors = loadings.shape
        limit = np.abs(loadings).max() or 1
        extent = 0.5, n_factors + 0.5, n_features - 0.5, -0.5
        self.image_ = ax.imshow(
            loadings,
            "RdBu_r",
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            interpolation="nearest",
            extent=extent,
        )
        ax.figure.colorbar(self.image_, ax=ax, label="Loading")
        whole_number_ticks(ax)
        ax.set_xlabel("Factor")
        if self.feature_names is not None and n_features <= MAX_NAMED_FEATURES:
            ax.set_yticks(range(n_features), [literal(name) for name in self.feature_names])
            if loadings.size <= MAX_PRINTED_VALUES:
                for (feature, factor), value in np.ndenumerate(loadings):
                    color = "white" if abs(value) > 0.6 * limit else "black"
                    ax.text(
                        factor + 1, feature, f"{value:.2f}", ha="center", va="center", color=color
                    )
        else:
            ax.set_ylabel("Feature")
