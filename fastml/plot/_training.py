"""Curves over epochs, and over the strength of the penalty."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastml._typing import Data
from fastml.plot._canvas import Display, fitted_attribute, legend, whole_number_ticks

MAX_NAMED = 10  # as many as there are colours


@dataclass(eq=False)
class LossCurveDisplay(Display):
    """Training and validation loss by epoch.

    Parameters
    ----------
    loss : array-like of shape (n_epochs,)
        The training objective.
    validation_loss : array-like of shape (n_epochs,), default=None
        The held-out loss. It gets its own axis where its size is very different.

    Examples
    --------
    >>> from fastml import LogisticRegression, LossCurveDisplay
    >>> model = LogisticRegression(solver="gd", max_iter=999).fit([[1], [2], [4]], [0, 0, 1])
    >>> LossCurveDisplay.from_estimator(model).ax_.get_xlabel()
    'Epoch'
    """

    loss: Data
    validation_loss: Data = None

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            One with ``loss_curve_``, and perhaps ``validation_loss_curve_``.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        validation = getattr(estimator, "validation_loss_curve_", None)
        return cls(fitted_attribute(estimator, "loss_curve_"), validation).plot(ax)

    def _draw(self, ax: Any) -> None:
        self.lines_ = [_by_epoch(ax, self.loss, "Loss", "C0")]
        if self.validation_loss is None or not len(self.validation_loss):
            return
        ours, theirs = np.median(self.loss), np.median(self.validation_loss)
        other, label = ax, "Loss"
        if max(ours, theirs) > 5 * min(ours, theirs):
            other, label = ax.twinx(), "Validation loss"
            ax.set_ylabel("Training loss")
        self.lines_.append(_by_epoch(other, self.validation_loss, label, "C1"))
        best = other.axvline(np.argmin(self.validation_loss) + 1, color="grey", linestyle=":")
        legend(other, [*self.lines_, best], ["Training", "Validation", "Best validation loss"])


@dataclass(eq=False)
class MarginViolationsDisplay(Display):
    """How many samples violated the margin in each epoch.

    Parameters
    ----------
    errors : array-like of shape (n_epochs,)
        The counts.

    Examples
    --------
    >>> from fastml import MarginViolationsDisplay, SubgradientSVC
    >>> model = SubgradientSVC().fit([[1], [2], [4], [5]], [0, 0, 1, 1])
    >>> MarginViolationsDisplay.from_estimator(model).ax_.get_ylabel()
    'Margin violations'
    """

    errors: Data

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`SubgradientSVC`.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        return cls(fitted_attribute(estimator, "errors_")).plot(ax)

    def _draw(self, ax: Any) -> None:
        self.line_ = _by_epoch(ax, self.errors, "Margin violations", "C3")
        ax.set_ylim(bottom=0)


@dataclass(eq=False)
class RegularizationPathDisplay(Display):
    """Coefficients against the strength of the penalty. The ten largest are named.

    Parameters
    ----------
    alphas : array-like of shape (n_alphas,)
        The strengths.
    coefs : array-like of shape (n_features, n_alphas)
        The coefficients, as :func:`lasso_path` returns them.
    feature_names : list of str, default=None
        For the legend.
    chosen_alpha : float, default=None
        Marked by a vertical line.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastml import RegularizationPathDisplay, lasso_path
    >>> alphas, coefs, _ = lasso_path(*load_diabetes(return_X_y=True))
    >>> len(RegularizationPathDisplay(alphas, coefs).plot().lines_)
    10
    """

    alphas: Data
    coefs: Data
    feature_names: Data = None
    chosen_alpha: float | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, X: Data, y: Data, *, ax: Any = None) -> Self:
        """Draw the plot for a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`Lasso`, :class:`ElasticNet` or cross-validated form of one.
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to compute the path on, with the estimator's settings.
        y : array-like of shape (n_samples,)
            Their targets.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        display
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        if not hasattr(estimator, "_path_on"):
            raise TypeError(f"This plot needs a fastml lasso or elastic net. Got {estimator!r}.")
        alphas, coefs, chosen = estimator._path_on(X, y)
        return cls(alphas, coefs, getattr(estimator, "feature_names_in_", None), chosen).plot(ax)

    def _draw(self, ax: Any) -> None:
        coefs = np.asarray(self.coefs)
        names = (
            [f"x{j}" for j in range(len(coefs))]
            if self.feature_names is None
            else list(self.feature_names)
        )
        order = np.argsort(-np.abs(coefs).max(axis=1))
        order = order[coefs[order].any(axis=1)]
        named, rest = order[:MAX_NAMED], order[MAX_NAMED:]
        if len(rest):
            ax.plot(self.alphas, coefs[rest].T, color="lightgrey", linewidth=0.7)
        self.lines_ = [
            ax.plot(self.alphas, coefs[j], color=f"C{i}")[0] for i, j in enumerate(named)
        ]
        if self.chosen_alpha:
            ax.axvline(self.chosen_alpha, color="grey", linestyle=":")
        ax.set(xscale="log", xlabel="alpha", ylabel="Coefficient")
        legend(ax, self.lines_, [names[j] for j in named], loc="upper left", bbox_to_anchor=(1, 1))


def _by_epoch(ax: Any, values: Data, label: str, color: str) -> Any:
    marker = "o" if len(values) <= 30 else None
    (line,) = ax.plot(np.arange(1, len(values) + 1), values, color=color, marker=marker)
    whole_number_ticks(ax)
    ax.set_xlabel("Epoch")
    if not ax.get_ylabel():
        ax.set_ylabel(label)
    return line
