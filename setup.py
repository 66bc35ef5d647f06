"""Translate each kernel to C++ once, and compile it once per instruction set.

FASTML_BUILD_VARIANTS   which to build, comma-separated: names from VARIANT_FLAGS, "host" for this
                        CPU's best, or "shipped" (the default) for all that a wheel holds
FASTML_BUILD_OPENMP     0 builds without threads
FASTML_BUILD_SANITIZE   1 adds AddressSanitizer, UBSan and Cython's bounds checks
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("fastml/_ext")
GENERATED = Path("build/cython")
PORTABLE = {"_cyutility", "cpu", "threads"}  # no vector code, so built once

AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
VARIANT_FLAGS = {
    "baseline": ["-DVECTOR_BYTES=16"],
    "avx2": ["-DVECTOR_BYTES=32", *AVX2],
    "avx512": ["-DVECTOR_BYTES=64", *AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
    "wide": ["-DVECTOR_BYTES=64", "-O1"],  # AVX-512's width on any CPU, for tests
}
COMMON_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # error bounds and compensated sums rely on each stated rounding
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-Wno-psabi",
    "-Wno-uninitialized",  # gcc 12 finds fault with its own AVX-512 header
]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
    "binding": False,
}

LINK_FLAGS = []
if os.environ.get("FASTML_BUILD_SANITIZE") == "1":
    LINK_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    COMMON_FLAGS += [*LINK_FLAGS, "-O1", "-g1"]
    DIRECTIVES |= {"boundscheck": True, "initializedcheck": True}


class BuildKernels(build_ext):
    """MSVC has no vector types, so on Windows clang-cl stands in for it."""

    def build_extensions(self) -> None:
        if self.compiler.compiler_type == "msvc":
            self.compiler.initialize()
            self.compiler.cc = "clang-cl"
            for module in self.extensions:
                module.extra_compile_args = [f"/clang:{f}" for f in module.extra_compile_args]
        super().build_extensions()


def openmp_flags() -> tuple[list[str], list[str]]:
    """For the compiler and for the linker."""
    if os.environ.get("FASTML_BUILD_OPENMP") == "0":
        return [], []
    if sys.platform == "darwin":
        return ["-Xpreprocessor", "-fopenmp"], ["-lomp"]
    return ["-fopenmp"], ["libomp.lib" if sys.platform == "win32" else "-fopenmp"]


def host_variant() -> str:
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX"))
    query = [*compiler, "-march=native", "-dM", "-E", "-x", "c++", "-"]
    macros = subprocess.run(query, input="", capture_output=True, text=True, check=True).stdout
    return "avx512" if "__AVX512VL__" in macros else "avx2" if "__AVX2__" in macros else "baseline"


def chosen_variants() -> list[str]:
    on_x86 = sysconfig.get_platform().endswith(("x86_64", "amd64"))
    variants = set()
    for name in (os.environ.get("FASTML_BUILD_VARIANTS") or "shipped").split(","):
        if name == "shipped":
            variants |= {"baseline", "avx2", "avx512"} if on_x86 else {"baseline"}
        elif name == "host":
            variants.add(host_variant() if on_x86 else "baseline")
        else:
            variants.add(name)
    return sorted(variants)


def translate() -> dict[str, str]:
    """Return each module's generated C++ file."""
    shared = "fastml._ext._cyutility"
    GENERATED.mkdir(parents=True, exist_ok=True)
    modules = [Extension(shared, [str(GENERATED / "_cyutility.cpp")])]
    for source in sorted(KERNELS.glob("*.pyx")):
        modules.append(Extension(f"fastml._ext.{source.stem}", [str(source)], language="c++"))
    translated = cythonize(
        modules,
        build_dir=str(GENERATED),
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=shared,
    )
    return {module.name.rpartition(".")[2]: module.sources[0] for module in translated}


def extension(name: str, source: str, flags: list[str], link_flags: list[str]) -> Extension:
    return Extension(
        f"fastml._ext.{name}",
        [source],
        include_dirs=[str(KERNELS)],
        depends=[str(KERNELS / "simd.h")],
        extra_compile_args=COMMON_FLAGS + flags,
        extra_link_args=LINK_FLAGS + link_flags,
        language="c++",
    )


def extensions() -> list[Extension]:
    result, variants = [], chosen_variants()
    for name, source in translate().items():
        if name in PORTABLE:
            flags = openmp_flags() if name == "threads" else ([], [])
            result.append(extension(name, source, *flags))
            continue
        for variant in variants:
            # Object files are named after their source, so each variant needs its own copy.
            copy = GENERATED / variant / f"{name}.cpp"
            copy.parent.mkdir(exist_ok=True)
            shutil.copy2(source, copy)
            (KERNELS / variant).mkdir(exist_ok=True)
            result.append(extension(f"{variant}.{name}", str(copy), VARIANT_FLAGS[variant], []))
    return result


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildKernels},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
