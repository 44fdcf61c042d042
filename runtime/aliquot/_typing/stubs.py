"""The stub that tells pyright the names of a project's actor methods.

Python's types cannot say "each method of T, made remote", but they can say so for one name at a time. The
stub holds only names, so a changed signature is seen without writing it again.
"""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from aliquot._api.calls.methods import BUILT_IN

PLACE = Path("aliquot/_api/calls/method_lookup.pyi")

_HEADER = """\
# Written by `aliquot stubs`. Run that again after adding a method to an actor.
# pyright: basic, reportOverlappingOverload=false

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from aliquot import ObjectRef, ObjectRefGenerator
from aliquot._api.calls.handles import ActorHandle
from aliquot._typing.method import RemoteMethod

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
M = TypeVar("M")

class _Unknown: ...
"""
_RESULTS = {  # What a method returns, and what calling it remotely does. The first that matches is meant.
    "_Unknown": "Any",
    "Coroutine[Any, Any, R]": "ObjectRef[R]",
    "Iterator[R]": "ObjectRefGenerator[R]",
    "AsyncIterator[R]": "ObjectRefGenerator[R]",
    "R": "ObjectRef[R]",
}


def method_names(module: ast.Module) -> Iterator[str]:
    """Methods of classes under `@remote`, and those that are called remotely, wherever they are defined."""
    for node in ast.walk(module):
        match node:
            case ast.Attribute(value=ast.Attribute(attr=name), attr="remote" | "options" | "bind"):
                yield name
            case ast.ClassDef() if any("remote" in ast.unparse(each) for each in node.decorator_list):
                functions = ast.FunctionDef | ast.AsyncFunctionDef
                public = (each.name for each in node.body if isinstance(each, functions))
                yield from (name for name in public if not name.startswith("__"))


def stub_for(names: Iterable[str]) -> str:
    declared = sorted(set(names) - set(BUILT_IN))
    lookup = [
        "class MethodLookup(Generic[M]):",
        "    def __getattr__(self: ActorHandle[_Unknown], name: str) -> M: ...  # pyright: ignore",
        *(f"    {name}: M" for name in BUILT_IN),
        *(f"    {name}: _Method_{name}" for name in declared),
    ]
    return "\n".join([_HEADER, *map(_descriptor, declared), *lookup, ""])


def _descriptor(name: str) -> str:
    overloads = "".join(
        "    @overload\n"
        f"    def __get__(self, handle: ActorHandle[_Has_{name}[P, {returned}]], owner: Any, /)"
        f" -> RemoteMethod[P, {result}]: ...\n"
        for returned, result in _RESULTS.items()
    )
    return (
        f"class _Has_{name}(Protocol[P, R]):\n"
        f"    @property\n    def {name}(self) -> Callable[P, R]: ...\n\n"
        f"class _Method_{name}:\n{overloads}"
    )
