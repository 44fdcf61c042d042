"""A plugin with which mypy checks calls to actors. Turn it on with `plugins = ["aliquot.mypy"]`."""

from collections.abc import Callable
from functools import partial

from mypy.errorcodes import ATTR_DEFINED
from mypy.nodes import MypyFile, TypeInfo
from mypy.plugin import AttributeContext, ClassDefContext, Plugin
from mypy.plugins.common import add_attribute_to_class
from mypy.subtypes import find_member
from mypy.types import AnyType, CallableType, Instance, Parameters, Type, TypeOfAny, get_proper_type
from mypy.typevars import fill_typevars_with_any

_DECORATOR = "aliquot._api.calls.decorator.remote"
_LOOKUP = "aliquot._api.calls.method_lookup.MethodLookup."
_CLASS = "aliquot._api.calls.actors.ActorClass"
_METHOD = "aliquot._typing.method.RemoteMethod"
_STREAM = "aliquot._client.shell.generator.ObjectRefGenerator"
_REFERENCE = "aliquot._core.ObjectRef"
_GENERATORS = {f"typing.{name}" for name in ("Iterator", "Generator", "AsyncIterator", "AsyncGenerator")}
_ANY = AnyType(TypeOfAny.special_form)


class ActorPlugin(Plugin):
    """mypy ignores what a class decorator returns, and Python's types cannot map over a class's methods."""

    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        return [(10, _METHOD.rpartition(".")[0], -1)] if file.fullname == "aliquot" else []

    def get_class_decorator_hook_2(self, fullname: str) -> Callable[[ClassDefContext], bool] | None:
        return self._declare_actor_class if fullname == _DECORATOR else None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        if fullname.startswith(_LOOKUP) and not fullname.startswith(
            (_LOOKUP + "__ray_", _LOOKUP + "_aliquot_")
        ):
            return partial(self._remote_method, fullname.removeprefix(_LOOKUP))
        return None

    def _declare_actor_class(self, context: ClassDefContext) -> bool:
        actor_class = self._instance(_CLASS, fill_typevars_with_any(context.cls.info))
        for name in ("remote", "options", "bind"):
            declared = context.cls.info.get(name)
            if declared is None and (method := find_member(name, actor_class, actor_class)) is not None:
                add_attribute_to_class(context.api, context.cls, name, method)
        return True

    def _remote_method(self, name: str, context: AttributeContext) -> Type:
        handle = get_proper_type(context.type)
        actor = get_proper_type(handle.args[0]) if isinstance(handle, Instance) and handle.args else None
        if not isinstance(actor, Instance):
            return context.default_attr_type
        method = get_proper_type(find_member(name, actor, actor))
        is_data = isinstance(method, Instance) and not method.type.has_readable_member("__call__")
        if is_data or (actor.type.get(name) is None and not actor.type.fallback_to_any):
            message = f'The actor "{actor.type.name}" has no method "{name}"'
            context.api.fail(message, context.context, code=ATTR_DEFINED)
            return _ANY
        if not isinstance(method, CallableType) or method.variables:
            return context.default_attr_type
        parameters = Parameters(method.arg_types, method.arg_kinds, method.arg_names)
        return self._instance(_METHOD, parameters, self._result(method.ret_type))

    def _result(self, returned: Type) -> Type:
        match get_proper_type(returned):
            case AnyType():
                return _ANY
            case Instance(type=cls, args=args) if cls.fullname == "typing.Coroutine":
                return self._instance(_REFERENCE, args[2])
            case Instance(type=cls, args=args) if cls.fullname in _GENERATORS:
                return self._instance(_STREAM, args[0])
        return self._instance(_REFERENCE, returned)

    def _instance(self, fullname: str, *args: Type) -> Instance:
        symbol = self.lookup_fully_qualified(fullname)
        assert symbol is not None and isinstance(symbol.node, TypeInfo)
        return Instance(symbol.node, args)


def plugin(version: str) -> type[Plugin]:
    """What mypy calls to load the plugin."""
    return ActorPlugin
