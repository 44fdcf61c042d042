"""Builds the one Cython extension. Everything else is declared in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

core = Extension(
    "aliquot._core",
    sources=["_core/module.pyx"],
    depends=sorted(str(path) for path in Path("_core").rglob("*.*")),
    include_dirs=["_core"],
    language="c++",
    extra_compile_args=["-std=c++17", "-O2", "-g0"],
)

setup(ext_modules=cythonize([core], build_dir="build", compiler_directives={"language_level": 3}))
