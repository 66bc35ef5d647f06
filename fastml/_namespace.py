"""Public names: where they pickle, and what to say of scikit-learn's that are not here."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def publish(package: str) -> Callable[[str], Any]:
    """Make a package the home of its exports, and return its ``__getattr__``.

    Pickles then name the public path, and stay valid when private files move.
    """
    module = sys.modules[package]
    for name in module.__all__:
        getattr(module, name).__module__ = package
    return lambda name: explain_missing(package, name, [package.partition(".")[2]])


def explain_missing(package: str, name: str, counterparts: list[str]) -> Any:
    """Raise ImportError where one of these scikit-learn modules has the name."""
    for counterpart in [] if name.startswith("_") else counterparts:
        path = f"sklearn.{counterpart}".rstrip(".")
        if not counterpart.startswith("_") and name in _exports(path):
            # A from-import would replace an AttributeError's message with its own.
            raise ImportError(f"fastml has no {name}. Use: from {path} import {name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def _exports(path: str) -> list[str]:
    return importlib.import_module(path).__all__ if importlib.util.find_spec(path) else []


class MissingModuleHint:
    """The last finder that Python asks, so it hears only of modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        package, _, module = name.partition(".")
        if package == "fastml" and module in _exports("sklearn"):
            raise ModuleNotFoundError(f"fastml has no {module}. Use sklearn.{module}.", name=name)
