"""The parts of Ray that aliquot lacks. Packages import some at load and seldom call them, so those import."""

from collections.abc import Callable
from typing import Any, NoReturn

from aliquot._ray import installed

_IMPORTABLE = ("ray.data", "ray.serve")


def explain(name: str) -> str:
    library = installed.library_of(name)
    if library is None:
        advice = "If the program needs it, start it with `python` instead of `aliquot run`."
        if installed.is_untested():
            advice = (
                f"Ray {installed.version()}, which is untested, may be what asks for it. {installed.INSTALL}"
            )
        return (
            f"{name} is absent: `ray` is aliquot here, which has Ray Core's API and not this name. {advice}"
        )
    lacking = installed.lacking(library)
    if library == "tune":
        install = f" That needs {lacking}. {installed.INSTALL}" if lacking else ""
        return (
            f"{name} is absent: `ray` is aliquot here, and `ray.tune` is aliquot's own Tune. For Ray's, "
            f"start the program with `aliquot run --tune ray`.{install}"
        )
    if lacking:
        return (
            f"{name} is absent: `ray` is aliquot here, and runs ray.{library} from an installed Ray, "
            f"but this environment lacks {lacking}. {installed.INSTALL}"
        )
    if failure := installed.failures.get(library):
        advice = "" if installed.INSTALL in failure else f" {installed.INSTALL}"
        return (
            f"{name} is absent: ray.{library} of the installed Ray {installed.version()} could not be "
            f"imported.{advice} The error was {failure}"
        )
    return f"{name} is absent: the installed Ray {installed.version()} does not have it."


def is_absent_library(module: str) -> bool:
    return any(module == library or module.startswith(f"{library}.") for library in _IMPORTABLE)


def placeholder(name: str) -> type:
    """A class, so that it serves in annotations, in `isinstance` and as a base. Calling it raises."""
    module, _, short = name.rpartition(".")
    return _Placeholder(short, (), {"__module__": module, "_absent_name": name})


def placeholders(module: str) -> Callable[[str], type]:
    """The `__getattr__` of an absent library."""
    made: dict[str, type] = {}

    def __getattr__(name: str) -> type:
        if name.startswith("_"):  # Tools probe every loaded module for `__file__`, `_pytestfixture`...
            raise AttributeError(explain(f"{module}.{name}"))
        return made.setdefault(name, placeholder(f"{module}.{name}"))

    return __getattr__


class _Placeholder(type):
    _absent_name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(explain(cls._absent_name))

    def __getattr__(cls, name: str) -> type:
        return placeholders(cls._absent_name)(name)

    def __getitem__(cls, parameters: object) -> type:
        return cls
