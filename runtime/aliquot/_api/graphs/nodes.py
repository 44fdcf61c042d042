"""The nodes of a graph. Each stands for a call that has not been made yet, or for an input."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from aliquot._api.graphs.compiled import CompiledDAG, CompiledDAGRef
from aliquot._api.graphs.planning import Planner
from aliquot._api.graphs.runs import Runner
from aliquot._api.tensors.groups import CommunicatorHandle
from aliquot._spelling import hint

_bound_so_far = itertools.count()
_TRANSPORTS = {"auto": "auto", "shm": "shm", "gloo": "gloo", "nccl": "nccl", "accelerator": "nccl"}
_DEVICES = {"default": "", "cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}
_WITHOUT_EFFECT = {
    "_buffer_size_bytes",
    "_default_communicator",
    "_max_buffered_results",
    "_overlap_gpu_communication",
    "_submit_timeout",
}


class DAGInputData:
    """What an `InputNode` stands for when `execute` was given anything but one positional argument."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def __getitem__(self, key: int | str) -> Any:
        return self._kwargs[key] if isinstance(key, str) else self._args[key]


class DAGNode:
    """A step of a graph. Pass it to `.bind()`, alone or inside a list, tuple, dict or dataclass."""

    _transport = _device = ""  # As `with_tensor_transport` set them.

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], after: Sequence[DAGNode] = ()) -> None:
        self._args, self._kwargs = tuple(args), dict(kwargs)
        self._upstream = [*after, *nodes_in((self._args, self._kwargs))]
        # An upstream node may have been bound in another process, whose count is further along.
        self._order: int = max([next(_bound_so_far), *(node._order + 1 for node in self._upstream)])

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make this node's call and every call that it depends on, each once, in the order of binding.

        The arguments are what the graph's `InputNode` stands for. Returns what this node's `.remote()`
        returns, without waiting.

        Raises:
            ValueError: The graph has more than one `InputNode`.
        """
        given = args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)
        return run(steps_of(self), given)

    def experimental_compile(
        self, *, enable_asyncio: bool = False, _max_inflight_executions: int | None = None, **tuning: Any
    ) -> CompiledDAG:
        """Set up a graph of calls to existing actors, so that values pass straight from actor to actor.

        It waits until the actors are alive, and have finished this process's earlier calls.

        Args:
            enable_asyncio: Whether it is run with `execute_async`, in place of `execute`.
            _max_inflight_executions: How many runs may be unfinished at once. By default, any number.
            **tuning: Ray's buffer sizes and time limits for its channels. They have no effect, because
                values of any size travel on the connections that calls use.

        Raises:
            ValueError: The graph has no `InputNode`, creates an actor, or has a node inside a container.
            NotImplementedError: The graph calls a remote function.
            ActorDiedError: One of the actors is dead.
        """
        for name in tuning.keys() - _WITHOUT_EFFECT:
            raise TypeError(
                f"{name!r} is not an option of experimental_compile. {hint(name, _WITHOUT_EFFECT)}"
            )
        most = _max_inflight_executions
        if most is not None and not (isinstance(most, int) and most > 0):
            raise ValueError(f"_max_inflight_executions must be a whole number from 1 up, not {most!r}.")
        steps = steps_of(self)
        _check_compilable(steps)
        keys = [node.key for node in steps if isinstance(node, InputAttributeNode)]
        takes_parts, positions = bool(keys), [key for key in keys if isinstance(key, int)]
        most_positional = max(positions, default=-1) + 1 if min(positions, default=0) >= 0 else math.inf
        start, is_list = _starter(steps), isinstance(self, MultiOutputNode)

        def run_once(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not takes_parts and (len(args) != 1 or kwargs):
                raise ValueError(
                    "This graph uses its input whole, so give execute() one positional argument."
                )
            if takes_parts and len(args) > most_positional:
                raise ValueError(
                    f"This graph uses {most_positional} positional argument(s), and execute() was given "
                    f"{len(args)}. In a compiled graph, given[0] and given.name are arguments of execute()."
                )
            refs = start(DAGInputData(*args, **kwargs) if takes_parts else args[0])
            return refs if is_list else refs[0]

        def kill_actors() -> None:
            for node in steps:
                if isinstance(node, ClassMethodNode):
                    node._method._kill_actor()

        return CompiledDAG(run_once, kill_actors, enable_asyncio, most)

    def with_tensor_transport(
        self,
        transport: Any = "auto",
        device: str = "default",
        _static_shape: bool = False,
        _direct_return: bool = False,
    ) -> DAGNode:
        """Say how the tensors in this node's value travel in a compiled graph. Returns the node.

        Args:
            transport: "nccl" (or "accelerator"), "gloo", or what `create_collective_group` returned, to
                send them through torch.distributed. "shm" for the object store. "auto" uses a collective
                group that has the actors concerned, or else the store.
            device: Where they arrive: "cpu", "cuda" (or "gpu"), or by "default" the kind that they were on.
            _static_shape: Ray's hint, which has no effect: shapes travel with the rest of the value.
            _direct_return: The same.

        Raises:
            ValueError: The transport or the device is unknown.
        """
        name = transport.backend if isinstance(transport, CommunicatorHandle) else transport
        if str(name).lower() not in _TRANSPORTS or str(device) not in _DEVICES:
            raise ValueError(
                f"aliquot does not support with_tensor_transport({transport!r}, device={device!r}). "
                f"The transports are {', '.join(_TRANSPORTS)}, and the devices {', '.join(_DEVICES)}."
            )
        self._transport, self._device = _TRANSPORTS[name.lower()], _DEVICES[device]
        return self

    def get_args(self) -> tuple[Any, ...]:
        """The positional arguments that were bound."""
        return self._args

    def get_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that were bound."""
        return dict(self._kwargs)

    def get_options(self) -> dict[str, Any]:
        """The options of this node's call."""
        return {}

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        raise NotImplementedError

    def _call(self, function: Callable[..., Any], results: dict[DAGNode, Any]) -> Any:
        return function(*_filled(self._args, results), **_filled(self._kwargs, results))


class InputNode(DAGNode):
    """Stands for the argument of `execute`: `with InputNode() as given:`.

    `given[0]`, `given["key"]` and `given.key` stand for one of several arguments, or for a part of a
    single one.
    """

    def __init__(self, *, input_type: Any = None) -> None:
        super().__init__((), {})

    def __enter__(self) -> InputNode:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __getitem__(self, key: int | str) -> InputAttributeNode:
        if not isinstance(key, int | str):
            raise TypeError(f"A part of a graph's input is named by an integer or a string, not {key!r}.")
        return InputAttributeNode(self, key, is_attribute=False)

    def __getattr__(self, key: str) -> InputAttributeNode:
        if key.startswith("_"):
            raise AttributeError(key)
        return InputAttributeNode(self, key, is_attribute=True)

    def __iter__(self) -> Iterator[Any]:  # Python would otherwise count through `__getitem__` for ever.
        raise TypeError("A graph's input cannot be unpacked. Name its parts, as in given[0] and given[1].")

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        return given


class InputAttributeNode(DAGNode):
    """A part of the input. `key` is its position or its name."""

    def __init__(self, whole: InputNode, key: int | str, is_attribute: bool) -> None:
        super().__init__((), {}, [whole])
        self.key, self._is_attribute = key, is_attribute

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        if not isinstance(given, DAGInputData):
            return getattr(given, str(self.key)) if self._is_attribute else given[self.key]
        try:
            return given[self.key]
        except LookupError:
            raise ValueError(
                f"The graph uses the argument {self.key!r}, but execute() was not given it."
            ) from None


class FunctionNode(DAGNode):
    """What a remote function's `.bind()` returns."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(args, kwargs)
        self._function = function

    def get_options(self) -> dict[str, Any]:
        return dict(self._function._options)

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        return self._call(self._function.remote, results)


class ClassNode(DAGNode):
    """What an actor class's `.bind()` returns. Each `execute` creates the actor anew.

    `node.method.bind(...)` adds a call to it, which runs after those that were bound before.
    """

    def __init__(self, actor_class: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(args, kwargs)
        if any(isinstance(node, InputNode | InputAttributeNode) for node in self._upstream):
            raise ValueError(
                "An actor's constructor cannot take a graph's input. Pass the input to a method."
            )
        self._actor_class = actor_class
        self._last_call: DAGNode = self

    def get_options(self) -> dict[str, Any]:
        return dict(self._actor_class._default_options)

    def __getattr__(self, name: str) -> _UnboundMethod:
        if name.startswith("__") or name == "_actor_class":
            raise AttributeError(name)
        getattr(self._actor_class.__ray_actor_class__, name)
        return _UnboundMethod(self, name, {})

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        return self._call(self._actor_class.remote, results)


class _UnboundMethod(NamedTuple):
    """A method of an actor that does not exist yet."""

    actor: ClassNode
    name: str
    given_options: dict[str, Any]

    def options(self, **options: Any) -> _UnboundMethod:
        return self._replace(given_options=self.given_options | options)

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassMethodNode:
        node = self.actor._last_call = ClassMethodNode(self, args, kwargs, [self.actor._last_call])
        return node


class ClassMethodNode(DAGNode):
    """What the `.bind()` of an actor's method returns."""

    def __init__(
        self, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any], after: Sequence[DAGNode] = ()
    ) -> None:
        super().__init__(args, kwargs, after)
        self._method = method

    def get_method_name(self) -> str:
        """The name of the method that this node calls."""
        return self._method.name if isinstance(self._method, _UnboundMethod) else self._method._name

    def get_options(self) -> dict[str, Any]:
        method = self._method
        return dict(method.given_options if isinstance(method, _UnboundMethod) else method._options)

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        method = self._method
        if isinstance(method, _UnboundMethod):
            method = getattr(results[method.actor], method.name).options(**method.given_options)
        return self._call(method.remote, results)


class ResultNode(DAGNode):
    """One of the results of a method that has several."""

    def __init__(self, call: DAGNode, index: int) -> None:
        super().__init__((), {}, [call])
        self._index = index

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        return results[self._upstream[0]][self._index]


class MultiOutputNode(DAGNode):
    """Ends a graph that has several outputs. `execute` returns a list, with a reference for each."""

    def __init__(self, args: Sequence[DAGNode]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes, not {args!r}.")
        super().__init__(args, {})

    def _run(self, results: dict[DAGNode, Any], given: Any) -> Any:
        return _filled(list(self._args), results)


def steps_of(output: DAGNode) -> list[DAGNode]:
    """The graph's nodes in the order of binding, in which each comes after all that it depends on."""
    found, pending = {output}, [output]
    while pending:
        new = set(pending.pop()._upstream) - found
        found |= new
        pending += new
    if sum(isinstance(node, InputNode) for node in found) > 1:
        raise ValueError(
            "A graph can have only one InputNode. For several inputs, use given[0] and given[1]."
        )
    return sorted(found, key=lambda node: node._order)


def _check_compilable(steps: Sequence[DAGNode]) -> None:
    for node in steps:
        if isinstance(node, FunctionNode):
            raise NotImplementedError(
                f"A compiled graph calls only actors, not {node._function!r}. Run it uncompiled."
            )
        if isinstance(node, ClassNode):
            raise ValueError("A compiled graph's actors must exist. Create them with .remote(), not .bind().")
        if isinstance(node, MultiOutputNode) and node is not steps[-1]:
            raise ValueError("A MultiOutputNode can only end a compiled graph. Bind its nodes as arguments.")
        arguments = (*node._args, *node._kwargs.values())
        if any(any(nodes_in(each)) for each in arguments if not isinstance(each, DAGNode)):
            raise ValueError(
                "In a compiled graph, a node cannot be inside a container. Bind it as an argument."
            )
    if not any(isinstance(node, InputNode) for node in steps) or not all(
        isinstance(node, ClassMethodNode | ResultNode) for node in _results_of(steps[-1])
    ):
        raise ValueError("A compiled graph leads from an InputNode to calls of actors' methods.")


def _results_of(last: DAGNode) -> Sequence[DAGNode]:
    return last._args if isinstance(last, MultiOutputNode) else [last]


def _starter(steps: Sequence[DAGNode]) -> Callable[[Any], list[Any]]:
    """A function that starts a run of a compiled graph, and returns references to its results."""
    planner = Planner()
    for node in steps:
        if isinstance(node, InputNode | InputAttributeNode):
            planner.add_input(node, partial(node._run, {}))
        elif isinstance(node, ClassMethodNode):
            planner.add_call(node, node._method, node._args, node._kwargs)
        elif isinstance(node, ResultNode):
            planner.add_result(node, node._upstream[0], node._index)
        planner.hint(node, node._transport, node._device)
    results = _results_of(steps[-1])
    if plan := planner.finish(results):
        return Runner(planner.client, plan).start
    together = [*steps, MultiOutputNode(list(results))]
    return partial(run, together)


def run(steps: Sequence[DAGNode], given: Any) -> Any:
    results: dict[DAGNode, Any] = {}
    for node in steps:
        result = node._run(results, given)
        results[node] = result._aliquot_result if type(result) is CompiledDAGRef else result
    return results[steps[-1]]


def nodes_in(value: Any) -> Iterator[DAGNode]:
    pending, seen = [value], set()
    while pending:
        if isinstance(value := pending.pop(), DAGNode):
            yield value
        elif id(value) not in seen and (parts := _parts(value)):
            seen.add(id(value))  # A container may hold itself.
            pending += (part for _, part in parts)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    fields = getattr(type(value), "__dataclass_fields__", ())
    return [(name, getattr(value, name, None)) for name in fields]


def _filled(value: Any, results: dict[DAGNode, Any]) -> Any:
    """`value`, with each node replaced by its result."""
    if isinstance(value, DAGNode):
        return results[value]
    if not any(nodes_in(value)):
        return value
    changes = {key: new for key, part in _parts(value) if (new := _filled(part, results)) is not part}
    if isinstance(value, tuple):
        make = getattr(value, "_make", type(value))
        return make(changes.get(index, item) for index, item in enumerate(value))
    filled = copy.copy(value)
    for key, new in changes.items():
        if isinstance(value, dict | list):
            filled[key] = new
        else:
            object.__setattr__(filled, key, new)  # The dataclass may be frozen.
    return filled
