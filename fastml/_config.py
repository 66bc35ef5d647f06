"""What this installation runs on."""

import platform
from importlib.metadata import version

from fastml import __version__, _ext
from fastml._ext import threads


def show_config() -> None:
    """Print the kernel variant in use, the thread count, and the versions that matter.

    Examples
    --------
    >>> import fastml
    >>> fastml.show_config()
    kernels ...
    """
    facts = {
        "kernels": f"{_ext.variant} (available: {', '.join(_ext.available_variants)})",
        "threads": f"{threads.max_threads()} ({'with' if threads.has_openmp else 'no'} OpenMP)",
        "fastml": __version__,
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    facts |= {name: version(name) for name in ("numpy", "scipy", "scikit-learn", "numba")}
    for name, fact in facts.items():
        print(f"{name:<13}{fact}")
