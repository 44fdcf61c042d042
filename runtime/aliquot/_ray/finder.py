"""Find the modules under `ray`: the installed Ray's libraries, aliquot's own, and those of the tables."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

import aliquot
from aliquot._api.context import RuntimeContext
from aliquot._ray import absent, installed, names, reading_ahead
from aliquot._ray.hooks.table import BORROWED, COMPLETED

_PREPARED = {*(f"ray.{library}" for library in installed.LIBRARIES), "ray.train.torch"}
_BORROWED = tuple(f"{module}." for module in BORROWED)


def install(ray: dict[str, Any]) -> None:
    """Fill the package `ray`. It is not `aliquot` itself only because its version differs."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    exported = [name for name in aliquot.__all__ if not name.startswith("_")]
    for name in exported:
        if not isinstance(value := getattr(aliquot, name), ModuleType):
            ray[name] = value
    ray.update(__all__=exported, __getattr__=_attribute_hook("ray", _lazy_export))
    RuntimeContext.worker = property(lambda _: names.load("ray.worker", "global_worker"))  # type: ignore[attr-defined]
    if imports := reading_ahead.library_imports_of_the_program():
        from aliquot._ray import preloading

        preloading.get_ahead(imports)


def _lazy_export(name: str) -> Any:
    if name.startswith("_") or _twin(f"ray.{name}"):
        raise AttributeError(name)  # A submodule goes through the finder, which gives it Ray's names.
    return getattr(aliquot, name)


def _attribute_hook(module: str, own: Callable[[str], Any] | None = None) -> Callable[[str], Any]:
    """A module's `__getattr__`: the table's names, its `own` lazy ones, and submodules without an import."""

    def __getattr__(name: str) -> Any:
        if name in names.MODULES.get(module, ()):
            return names.load(module, name)
        if own and not names.has_module(f"{module}.{name}"):
            with suppress(AttributeError):
                return own(name)
        is_probe = name.startswith("_" if absent.is_absent_library(module) else "__")  # Such as `__file__`.
        if not is_probe and _spec(f"{module}.{name}"):
            return import_module(f"{module}.{name}")
        if not is_probe and module in COMPLETED and installed.folder():
            with suppress(AttributeError):
                return getattr(installed.privately(module), name)
        raise AttributeError(absent.explain(f"{module}.{name}"))

    return __getattr__


def _twin(name: str) -> str | None:
    """The name of the existing module that this one under `ray` stands for."""
    if name in names.MOVED:
        return names.MOVED[name]
    if name.startswith("ray._"):
        return None
    twin = "aliquot" + name.removeprefix("ray")
    try:
        return twin if twin in sys.modules or find_spec(twin) else None
    except ModuleNotFoundError as error:
        if not f"{twin}.".startswith(f"{error.name}."):  # Its package exists, and lacks an extra.
            raise
        return None


def _spec(name: str) -> ModuleSpec | None:
    loader: Any
    if _is_from_ray(name):
        return _rays_spec(name)
    if twin := _twin(name):
        loader = _TwinLoader(twin)
    elif absent.is_absent_library(name):
        loader = _EmptyLoader(_attribute_hook(name, absent.placeholders(name)))
    elif names.has_module(name):
        loader = _EmptyLoader(_attribute_hook(name))
    else:
        return None
    return ModuleSpec(name, loader, is_package=True)


def _is_from_ray(name: str) -> bool:
    library = installed.library_of(name)
    if library is None:
        return f"{name}.".startswith(_BORROWED) and installed.folder() is not None
    if package := sys.modules.get(f"ray.{library}"):
        return isinstance(package.__loader__, _LibraryLoader)
    if library == "tune":
        from aliquot._ray import tune_choice  # Like `libraries` below, most programs never load it.

        return tune_choice.is_rays()
    return library not in installed.failures and not installed.lacking(library)


def _rays_spec(name: str) -> ModuleSpec | None:
    spec = installed.spec_of(name)
    if spec is not None and spec.origin and name in _PREPARED:
        spec.loader = _LibraryLoader(name, spec.origin)
    return spec


class _LibraryLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from aliquot._ray import libraries

        try:
            libraries.prepare(self.name)
            super().exec_module(module)
        except Exception as error:
            is_unsupported = isinstance(error, ImportError) or installed.is_untested()
            if not (is_unsupported and absent.is_absent_library(self.name)):
                raise
            self._replace_with_placeholders(error)

    def _replace_with_placeholders(self, error: Exception) -> None:
        """Packages that only import the library must work with any Ray, as they do with none."""
        installed.failures[self.name.removeprefix("ray.")] = f"{type(error).__name__}: {error}"
        for name in list(sys.modules):
            if f"{name}.".startswith(f"{self.name}."):
                del sys.modules[name]
        spec = _spec(self.name)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(sys.modules.setdefault(self.name, module_from_spec(spec)))


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("ray."):
            return None
        spec = _spec(name)
        # An import statement should learn why it fails, but `importlib.util.find_spec` must get None.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(absent.explain(name))
        return spec


class _EmptyLoader:
    """Makes a module whose every name comes from a hook."""

    def __init__(self, hook: Callable[[str], Any]) -> None:
        self.hook = hook

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=self.hook, __all__=list(names.MODULES.get(module.__name__, ())))


class _TwinLoader:
    """Registers an existing module under a second name, so that pickles and `isinstance` agree."""

    def __init__(self, twin: str) -> None:
        self.twin = twin

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        name = blank.__name__
        module = sys.modules[name] = import_module(self.twin)
        if name == "ray.tune":
            from aliquot._ray import preloading, tune_choice

            tune_choice.hold_for_job(is_rays=False)
            preloading.leave_out_rays_tune()
        if name in names.MOVED and name not in names.MODULES:
            if (usual := self.twin.replace("aliquot", "ray", 1)) in names.MODULES:
                import_module(usual)
            return
        _extend(module, name)
        # Importing a submodule binds it in its package, which would replace a function of the same name,
        # such as `util.placement_group`. One that is already registered is not imported.
        for child, value in list(vars(module).items()):
            loaded = sys.modules.get(f"{self.twin}.{child}")
            if loaded and (not isinstance(value, ModuleType) or f"{name}.{child}" in names.MODULES):
                sys.modules[f"{name}.{child}"] = loaded
                _extend(loaded, f"{name}.{child}")
        sys.modules.update({moved: module for moved, twin in names.MOVED.items() if twin == self.twin})


def _extend(module: ModuleType, name: str) -> None:
    """Give one of our modules what the tables have under its name in Ray."""
    vars(module)["__getattr__"] = _attribute_hook(name, vars(module).get("__getattr__"))
    if name in names.PACKAGES:
        vars(module).setdefault("__path__", [])
