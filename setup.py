"""Builds the one Cython extension. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

optimisation = [] if "-O0" in os.environ.get("CXXFLAGS", "").split() else ["-O2"]
core = Extension(
    "aliquot._core",
    sources=["_core/module.pyx"],
    depends=sorted(str(path) for path in Path("_core").rglob("*.*")),
    include_dirs=["_core"],
    language="c++",
    extra_compile_args=["-std=c++17", "-g0", *optimisation],
)

setup(
    ext_modules=cythonize(
        [core],
        build_dir="build",
        cache=os.environ.get("CYTHON_CACHE_DIR"),
        compiler_directives={"language_level": 3},
    )
)
