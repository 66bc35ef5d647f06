"""The table of coefficients and their uncertainty that ``summary()`` returns."""

import html
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from fastml._params import real
from fastml._typing import Array


@dataclass(frozen=True, repr=False, eq=False)
class CoefficientTable:
    """Estimates with standard errors, tests against zero and confidence intervals.

    It prints as a table in a terminal and in a notebook.

    Attributes
    ----------
    title : str
        The model that was fitted.
    names : list of str
        The name of each term.
    coef : ndarray of shape (n_terms,)
        The estimates.
    std_err : ndarray of shape (n_terms,)
        Their standard errors; NaN for a term that the data do not determine.
    df : float or None
        Degrees of freedom of Student's t, or None where the statistic is normal.
    confidence : float
        The coverage of `conf_int`.
    statistics : dict
        Figures about the whole fit, by name.

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> table = LinearRegression().fit([[1], [2], [3], [4], [5]], [10, 20, 28, 42, 50]).summary()
    >>> table.names, table.std_err.round(3).tolist()
    (['intercept', 'x0'], [1.669, 0.503])
    """

    title: str
    names: list[str]
    coef: Array
    std_err: Array
    df: float | None = None
    confidence: float = 0.95
    statistics: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        real(0, 1, "()").check("confidence", self.confidence, "summary")
        if not np.shape(self.coef) == np.shape(self.std_err) == (len(self.names),):
            raise ValueError("The model's coefficients do not have the shape that it was fit with.")

    @property
    def statistic(self) -> Array:
        """Each estimate over its standard error: t, or z where `df` is None."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.std_err

    @property
    def p_value(self) -> Array:
        """The two-sided p-value of each term's being zero."""
        tail = -np.abs(self.statistic)
        return 2 * (special.ndtr(tail) if self.df is None else special.stdtr(self.df, tail))

    @property
    def conf_int(self) -> Array:
        """The lower and upper confidence limits, of shape (n_terms, 2)."""
        tail = (1 - self.confidence) / 2
        quantile = special.ndtri(tail) if self.df is None else special.stdtrit(self.df, tail)
        return self.coef[:, None] + np.outer(self.std_err, [quantile, -quantile])

    def to_frame(self) -> Any:
        """Convert the table to a data frame, which needs pandas.

        Returns
        -------
        pandas.DataFrame
            One row for each term.
        """
        import pandas as pd

        return pd.DataFrame(self._columns(), index=self.names)

    def __repr__(self) -> str:
        cells = [[_printable(cell) for cell in row] for row in self._cells()]
        name_width, *widths = (max(map(len, column)) for column in zip(*cells))
        header, *body = (
            "  ".join([name.ljust(name_width), *map(str.rjust, numbers, widths)])
            for name, *numbers in cells
        )
        rule = "-" * len(header)
        footer = map(_printable, self._footer())
        return "\n".join([_printable(self.title), header, rule, *body, rule, *footer])

    def _repr_html_(self) -> str:
        header, *body = ([html.escape(cell) for cell in row] for row in self._cells())
        head = "".join(f"<th>{cell}</th>" for cell in header)
        rows = "".join(
            f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in numbers)}</tr>"
            for name, *numbers in body
        )
        footer = "<br>".join(map(html.escape, self._footer()))
        return (
            f"<table><caption>{html.escape(self.title)}</caption>"
            f"<thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table><p>{footer}</p>"
        )

    def _columns(self) -> dict[str, Array]:
        letter, tail = "z" if self.df is None else "t", 50 * (1 - self.confidence)
        lower, upper = self.conf_int.T
        return {
            "coef": self.coef,
            "std err": self.std_err,
            letter: self.statistic,
            "p": self.p_value,
            f"{tail:.10g}%": lower,
            f"{100 - tail:.10g}%": upper,
        }

    def _cells(self) -> list[list[str]]:
        columns = self._columns()
        rows = zip(self.names, *columns.values())
        return [["", *columns], *([name, *(f"{x:.5g}" for x in row)] for name, *row in rows)]

    def _footer(self) -> list[str]:
        return [f"{name}: {value:.8g}" for name, value in self.statistics.items()]


def term_names(estimator: Any, groups: Any = None) -> list[str]:
    """The intercept, if fitted, then the features; repeated under each of the `groups`."""
    features = getattr(estimator, "feature_names_in_", None)
    if features is None:
        features = [f"x{j}" for j in range(estimator.n_features_in_)]
    terms = ["intercept"] * bool(estimator.fit_intercept) + list(features)
    return terms if groups is None else [f"{group}: {term}" for group in groups for term in terms]


def _printable(text: str) -> str:
    """Control characters spelt out, so that a name cannot break the table or drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
