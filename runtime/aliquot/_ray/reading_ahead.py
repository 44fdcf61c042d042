"""What the running code will go on to import from Ray, read from its bytecode."""

import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from aliquot._ray.installed import LIBRARIES, library_of

_LOADERS = ("importlib", "_frozen_importlib", "runpy", "aliquot._ray")


def library_imports_of_the_program() -> list[str]:
    """Those at the top level of the script, and of the files that it is importing just now.

    There are none inside a function, as in a test or a process that `multiprocessing` has spawned.
    """
    files = [frame for frame in _frames() if not str(frame.f_globals.get("__name__")).startswith(_LOADERS)]
    if any(frame.f_code.co_name != "<module>" for frame in files):
        return []
    codes = [frame.f_code for frame in files if _may_name_a_library(frame.f_code)]
    return [name for code in codes for name in _imports_in(code) if name.startswith("ray.")]


def all_imports() -> Iterator[str]:
    """Those of all the code on this thread's stack, and of the functions that it defines."""
    codes = [frame.f_code for frame in _frames()]
    while codes:
        code = codes.pop()
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        if _may_name_a_library(code):
            yield from _imports_in(code)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        yield frame


def _may_name_a_library(code: CodeType) -> bool:
    """Disassembling takes milliseconds. The names after `from ray import` are a tuple among the constants."""
    listed = (name for constant in code.co_consts if type(constant) is tuple for name in constant)
    return any(name.startswith("ray.") and library_of(name) for name in code.co_names) or (
        "ray" in code.co_names and any(name in LIBRARIES for name in listed)
    )


def _imports_in(code: CodeType) -> Iterator[str]:
    """`from a import b` gives "a" and "a.b"."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
