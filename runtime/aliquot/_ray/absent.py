"""The parts of Ray that aliquot lacks. Packages import some at load and seldom call them, so those import."""

from collections.abc import Callable
from typing import Any, NoReturn

_IMPORTABLE = ("ray.data", "ray.serve")


def explain(name: str) -> str:
    return (
        f"{name} is absent: `ray` is aliquot here, which has Ray Core's API and not this name. "
        f"If the program needs it, start it with `python` instead of `aliquot run`."
    )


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
