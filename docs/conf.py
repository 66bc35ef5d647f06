"""Sphinx settings. The API reference lists whatever each public module exports."""

import importlib
import re
from pathlib import Path

import fastml

project = "fastml"
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator,tuple",
    "exclude-members": ",".join(
        f"set_{method}_request"
        for method in ("fit", "partial_fit", "score", "transform", "inverse_transform", "predict")
    ),
}
numpydoc_show_class_members = False


def write_reference(app):
    folder = Path(app.srcdir) / "api"
    folder.mkdir(exist_ok=True)
    homes = {}
    for name in fastml.__all__:
        homes.setdefault(getattr(fastml, name).__module__, []).append(name)
    for home, names in homes.items():
        module, lines = importlib.import_module(home), [home, "=" * len(home), ""]
        for name in names:
            kind = "class" if isinstance(getattr(module, name), type) else "function"
            lines += [f".. auto{kind}:: {home}.{name}", ""]
        (folder / f"{home}.rst").write_text("\n".join(lines))


def escape_fitted_names(app, what, name, obj, options, lines):
    """In a shape such as (n_features_in_,), reStructuredText reads the name as a link."""
    lines[:] = [
        re.sub(r"(?<=\w)_(?=[,) ])", r"\\_", line)
        if " shape " in line and "`" not in line
        else line
        for line in lines
    ]


def keep_as_text(app, env, node, text):
    """Inherited docstrings link to labels in scikit-learn's own manual."""
    return text if node.get("reftype") in ("ref", "term") else None


def setup(app):
    app.connect("autodoc-process-docstring", escape_fitted_names, priority=100)
    app.connect("missing-reference", keep_as_text)
    app.connect("builder-inited", write_reference)
