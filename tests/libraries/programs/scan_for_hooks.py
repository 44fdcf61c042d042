"""Holds the tables of hooks against the installed Ray's source: none is missing, and none is unused."""

import ast
import importlib
import re
import sys
from pathlib import Path

import ray
import ray.air  # Any library will do. Borrowed modules need what the first one prepares.

from aliquot._ray import installed
from aliquot._ray.hooks.table import BORROWED, HOOKS, MEMBERS, NOT_PROVIDED

ROOT = Path(installed.folder())
LIBRARIES = tuple(f"ray.{library}." for library in installed.LIBRARIES)
FOR_RAYS_OWN_TESTS = re.compile(r"tests/|examples/|benchmarks/|test_utils?\.py|conftest\.py|utils/mock\.py")
OUTSIDE = re.compile(rf"\bray\.(?!({'|'.join(installed.LIBRARIES)})\b)\w|from ray import|import ray as")


def sources():
    for module in (*(library[:-1] for library in LIBRARIES), *BORROWED):
        path = ROOT.parent / module.replace(".", "/")
        for file in path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
            if not FOR_RAYS_OWN_TESTS.search(str(file.relative_to(ROOT))):
                yield file.read_text()


def names_in(source):
    """The dotted names under `ray` that the code imports, or reaches from what it imports."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                yield each.name
                package = each.name.partition(".")[0]
                bound[each.asname or package] = each.name if each.asname else package
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for each in node.names:
                bound[each.asname or each.name] = f"{node.module}.{each.name}"
                yield f"{node.module}.{each.name}".removesuffix(".*")
    for node in nodes:
        parts = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        if parts and isinstance(node, ast.Name) and node.id in bound:
            yield ".".join([bound[node.id], *parts])


def exists(name):
    parts, value = name.split("."), ray
    for length, part in enumerate(parts[1:], 1):
        parent = sys.modules.get(".".join(parts[:length]), value)  # A function can hide its own module.
        try:
            value = getattr(parent, part) if hasattr(parent, part) else import_module(parts[: length + 1])
        except ImportError:
            return False
    return True


def import_module(parts):
    return importlib.import_module(".".join(parts))


def is_under(name, prefixes):
    return f"{name}.".startswith(tuple(f"{prefix.rstrip('.')}." for prefix in prefixes))


texts = list(sources())
used = {name for text in texts if OUTSIDE.search(text) for name in names_in(text) if name.startswith("ray.")}
used = {name for name in used if not is_under(name, LIBRARIES)}

ray.init(num_cpus=1)
# A borrowed name is Ray's own affair, once its module imports.
missing = sorted(name for name in used if not is_under(name, (*NOT_PROVIDED, *BORROWED)) and not exists(name))
missing += [module for module in BORROWED if not exists(module)]
assert not missing, f"The libraries use these, which the tables lack: {missing}"

listed = [*BORROWED, *NOT_PROVIDED, *(f"{module}.{name}" for module in HOOKS for name in HOOKS[module])]
unused = [name for name in listed if not any(is_under(each, [name]) for each in used)]
unused += [
    name for held in MEMBERS.values() for name in held if not any(f".{name}" in text for text in texts)
]
assert not unused, f"The tables have these, which the libraries do not use: {unused}"
