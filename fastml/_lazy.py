"""Finds a public name in the files of a package."""

import importlib
import re
from pathlib import Path
from typing import Any


def finder(package: str, folder: str) -> Any:
    def find(name: str) -> Any:
        if not name.startswith("_"):
            for path in sorted(Path(folder).glob("**/_[a-z]*.py")):
                if path.parent.name in ("_solvers", "_data") or "_solvers" in path.parts:
                    continue
                if re.search(rf"^(class|def) {name}\b", path.read_text(), re.M):
                    parts = path.relative_to(folder).with_suffix("").parts
                    return getattr(importlib.import_module(".".join((package, *parts))), name)
        raise AttributeError(name)

    return find
