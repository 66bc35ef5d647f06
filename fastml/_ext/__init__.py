"""Compiled kernels. Each is built once per instruction set, into a folder of that name.

Putting one of those folders on the package's path makes ``fastml._ext.tiles`` and the rest
resolve to it, for Python imports and for the kernels' imports of each other alike.
"""

import os
from pathlib import Path

from fastml._ext.cpu import runnable_variants

_folder = Path(__file__).parent

available_variants = [name for name in runnable_variants() if (_folder / name).is_dir()]
if not available_variants:
    raise ImportError("This build of fastml has no kernels that this CPU can run; rebuild it.")

variant = os.environ.get("FASTML_VARIANT") or available_variants[0]
if variant not in available_variants:
    raise ImportError(
        f"FASTML_VARIANT={variant!r} is not built, or this CPU cannot run it. "
        f"Choose from {', '.join(available_variants)}."
    )
__path__.append(str(_folder / variant))
