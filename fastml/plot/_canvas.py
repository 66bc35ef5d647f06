"""What all displays share. Matplotlib is imported only to draw."""

from collections.abc import Sequence
from typing import Any, Self


def canvas(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need matplotlib, which fastml's 'plot' extra installs.") from error
    return plt.subplots(layout="constrained")[1]


def literal(text: object) -> str:
    """Users' names must not be read as mathematics."""
    return str(text).replace("$", r"\$")


def title(ax: Any, text: str) -> None:
    ax.set_title(literal(text))


def legend(ax: Any, handles: Sequence[Any], labels: Sequence[object], **style: Any) -> None:
    box = ax.legend(handles, ["."] * len(handles), **style)  # it drops labels that start with _
    for text, label in zip(box.get_texts(), labels):
        text.set_text(literal(label))


def whole_number_ticks(ax: Any) -> None:
    ax.xaxis.get_major_locator().set_params(integer=True)


def feature_names(estimator: Any) -> list[str]:
    default = (f"x{j}" for j in range(estimator.n_features_in_))
    return list(getattr(estimator, "feature_names_in_", default))


def fitted_attribute(estimator: Any, name: str) -> Any:
    if not hasattr(estimator, name):
        raise ValueError(f"This plot needs a fitted estimator with {name}; {estimator!r} has none.")
    return getattr(estimator, name)


class Display:
    """Holds what is to be drawn; ``plot`` draws it and keeps ``ax_`` and ``figure_``."""

    def plot(self, ax: Any = None) -> Self:
        """Draw the plot.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.

        Returns
        -------
        self
            With the axes in ``ax_`` and the figure in ``figure_``.
        """
        self.ax_ = canvas(ax)
        self.figure_ = self.ax_.figure
        self._draw(self.ax_)
        return self

    def _draw(self, ax: Any) -> None:
        raise NotImplementedError
