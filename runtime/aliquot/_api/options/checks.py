"""Check the options of tasks, actors and methods. Each is honoured or refused by name."""

from collections.abc import Callable, Mapping
from numbers import Real
from operator import index
from typing import Any, NoReturn

from aliquot._api.options.group import check_group
from aliquot._api.options.strategies import Strategy
from aliquot._core import GPU_MEMORY, WHOLE, to_gpu_units, to_units
from aliquot._gpu_memory import request_for, to_bytes
from aliquot._labels import validate_selector
from aliquot._spelling import hint

Check = Callable[[str, Any], Any]  # Takes an option's name and value; returns the value to keep, or None.

_ACCELERATOR_SHARE = WHOLE // 1000
_DEFAULT_GRACE_SECONDS = 10.0
_MOST_SECONDS = 1e9
_OWN_OPTION = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def check_task_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked copy of a remote function's options, without those that are unset."""
    return _check_placement(_check(options, "remote functions"))


def check_actor_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked copy of an actor class's options, without those that are unset."""
    return _check_placement(_check(options, "actors"))


def check_method_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked copy of an actor method's options, without those that are unset."""
    return _check(options, "actor methods")


def option_names(kind: str) -> list[str]:
    return list(_CHECKS[kind])


def amounts_of(options: Mapping[str, Any]) -> dict[str, int]:
    """The amounts that checked options name, in units. A zero is kept: it overrides a default."""
    amounts = {
        name: to_units(amount, f"resources[{name!r}]")
        for name, amount in options.get("resources", {}).items()
    }
    for name, option in _OWN_OPTION.items():
        if option in options:
            amounts[name] = (to_gpu_units if name == "GPU" else to_units)(options[option], option)
    if "gpu_memory" in options:
        amounts = {"GPU": 0} | amounts | request_for(options["gpu_memory"])
    if "accelerator_type" in options:
        amounts[f"accelerator_type:{options['accelerator_type']}"] = _ACCELERATOR_SHARE
    return amounts


def precedence_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options that say who goes first, and return them as fields of `Needs` or `GroupSpec`."""
    given = {
        name: check(name, options[name])
        for name, check in _PRECEDENCE.items()
        if options.get(name) is not None
    }
    if "grace_period" in given and "preemptible" not in given:
        raise ValueError("grace_period is the time that preempted work has left. Give preemptible=True too.")
    grace_period = given.pop("grace_period", _DEFAULT_GRACE_SECONDS)
    return {**given, "grace_period": grace_period} if given.get("preemptible") else given


def _check(options: Mapping[str, Any], kind: str) -> dict[str, Any]:
    checks = _CHECKS[kind]
    checked = {}
    for name, value in options.items():
        if name not in checks:
            _refuse_unknown(name, kind)
        if value is not None and (kept := checks[name](name, value)) is not None:
            checked[name] = kept
    return checked


def _refuse_unknown(name: str, kind: str) -> NoReturn:
    if others := [other for other, checks in _CHECKS.items() if name in checks]:
        fix = _COUNTERPARTS.get((kind, name), "Remove it here.")
        raise ValueError(f"{name!r} is an option of {' and '.join(others)}, not of {kind}. {fix}")
    raise ValueError(f"{name!r} is not an option of {kind}. {hint(name, _CHECKS[kind])}")


def _check_placement(options: dict[str, Any]) -> dict[str, Any]:
    if "placement_group" in options and "scheduling_strategy" in options:
        raise ValueError(
            "Both placement_group= and scheduling_strategy= say where this runs. "
            "Keep only scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index)."
        )
    if options.get("num_gpus") and options.get("gpu_memory"):
        raise ValueError(
            "Both num_gpus= and gpu_memory= ask for a share of a GPU. Keep num_gpus for a fraction or for "
            "whole devices, or gpu_memory for bytes of one device."
        )
    return options


def _instance(kind: type, described: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {value!r}.")
        return value

    return check


def _count(least: int, minus_one: str | None = None) -> Check:
    described = f"a whole number from {least} up" + (f", or -1 for {minus_one}" if minus_one else "")

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be {described}, not {value!r}.")
        if not (least <= value < 2**63 or (minus_one and value == -1)):
            raise ValueError(f"{name} must be {described}, not {value!r}.")
        return index(value)

    return check


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
        return value

    return check


def _unsupported(instead: str, *harmless: object) -> Check:
    """Refuse an option, unless its value asks for nothing."""

    def check(name: str, value: Any) -> None:
        if value not in harmless:
            raise ValueError(f"aliquot does not support {name}={value!r}. {instead}")

    return check


_flag = _instance(bool, "True or False")
_text = _instance(str, "a string")
_mapping = _instance(Mapping, "a dict")


def _nonempty_text(name: str, value: Any) -> str:
    if not _text(name, value):
        raise ValueError(f"{name} is an empty string. Give it a value, or leave it out.")
    return value


def _priority(name: str, value: Any) -> int:
    described = "a whole number from -1,000,000,000 to 1,000,000,000, where higher goes first"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {described}, not {value!r}.")
    if abs(index(value)) > 10**9:
        raise ValueError(f"{name} must be {described}, not {value!r}.")
    return index(value)


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 <= value <= _MOST_SECONDS:  # type: ignore[operator]
        raise ValueError(f"{name} must be from 0 to {_MOST_SECONDS:,.0f} seconds, not {value!r}.")
    return float(value)


def _timeout(name: str, value: Any) -> float:
    if not _seconds(name, value):
        raise ValueError(f"{name} must be above 0 seconds. For no limit, leave it out.")
    return float(value)


def _amount(name: str, value: Any) -> Any:
    (to_gpu_units if name == "num_gpus" else to_units)(value, name)
    return value


def _resources(name: str, value: Any) -> dict[str, Any]:
    for resource, amount in _mapping(name, value).items():
        _nonempty_text("A resource's name", resource)
        if resource in ("CPU", "GPU", GPU_MEMORY):
            raise ValueError(
                f"resources holds {resource!r}, which has its own option. "
                f"Use {_OWN_OPTION.get(resource, 'gpu_memory')}={amount!r}."
            )
        to_units(amount, f"resources[{resource!r}]")
    return dict(value)


def _num_returns(name: str, value: Any) -> int | str:
    if not isinstance(value, str):
        return _count(0)(name, value)
    if value not in ("streaming", "dynamic"):
        raise ValueError(f"num_returns must be a count, 'streaming' or 'dynamic', not {value!r}.")
    return value


def _retry_exceptions(name: str, value: Any) -> bool | tuple[type[BaseException], ...]:
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and all(
        isinstance(kind, type) and issubclass(kind, Exception) for kind in value
    ):
        return tuple(value)
    raise TypeError(f"{name} must be True, False or a list of exception classes, not {value!r}.")


def _placement_group(name: str, value: Any) -> Any:
    return None if isinstance(value, str) and value == "default" else check_group(value)


def _actor_strategy(name: str, value: Any) -> Any:
    if isinstance(value, Strategy):
        return value
    if isinstance(value, str):
        return _one_of("DEFAULT", "SPREAD")(name, value)
    raise TypeError(
        f"{name} must be 'DEFAULT', 'SPREAD' or a strategy from util.scheduling_strategies, not {value!r}."
    )


def _task_strategy(name: str, value: Any) -> Any:
    if getattr(value, "bundle_indices", None) is not None:
        raise ValueError("Only an actor can span bundles. Give a task bundle_index=, not bundle_indices=.")
    return _actor_strategy(name, value)


def _labels(name: str, value: Any) -> tuple[tuple[str, str], ...]:
    pairs = _mapping(name, value).items()
    return tuple(
        sorted((_text("A label's name", key), _text(f"{name}[{key!r}]", each)) for key, each in pairs)
    )


def _fallbacks(name: str, value: Any) -> list[dict[str, Any]]:
    example = "a list such as [{'label_selector': {'zone': 'b'}}]"
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be {example}, not {value!r}.")
    if not all(isinstance(each, Mapping) and each.keys() == {"label_selector"} for each in value):
        raise ValueError(f"{name} must be {example}, with no other keys, not {value!r}.")
    return [{"label_selector": validate_selector(each["label_selector"])} for each in value]


def _concurrency_groups(name: str, value: Any) -> dict[str, int]:
    return {
        _nonempty_text("A concurrency group's name", group): _count(1)(f"{name}[{group!r}]", size)
        for group, size in _instance(Mapping, "a dict such as {'io': 2}")(name, value).items()
    }


def _tensor_transport(name: str, value: Any) -> str:
    """Empty for the object store, which can then override a method's own transport."""
    transport = _text(name, value).lower()
    if transport not in ("gloo", "nccl", "object_store"):
        raise ValueError(f"aliquot does not support {name}={value!r}. Use 'nccl', 'gloo' or 'object_store'.")
    return transport.replace("object_store", "")


_EVERY_KIND: dict[str, Check] = {
    "name": _text,
    "enable_task_events": _flag,
    "_labels": lambda name, value: dict(_labels(name, value)),
}
_PRECEDENCE: dict[str, Check] = {"priority": _priority, "preemptible": _flag, "grace_period": _seconds}
_PLACED: dict[str, Check] = {
    **_PRECEDENCE,
    "num_cpus": _amount,
    "num_gpus": _amount,
    "gpu_memory": lambda name, value: to_bytes(value, name),
    "memory": _amount,
    "resources": _resources,
    "accelerator_type": _nonempty_text,
    "label_selector": lambda name, value: validate_selector(value),
    "runtime_env": _mapping,
    "placement_group": _placement_group,
    "placement_group_bundle_index": _count(0, "any bundle"),
    "placement_group_capture_child_tasks": _flag,
    "object_store_memory": _unsupported("The store is shared: size it with init(object_store_memory=).", 0),
    "fallback_strategy": _fallbacks,
}
_CALLED: dict[str, Check] = {
    "num_returns": _num_returns,
    "timeout": _timeout,
    "retry_exceptions": _retry_exceptions,
    "_generator_backpressure_num_objects": _count(1, "no limit"),
    "_num_objects_per_yield": _unsupported("Yield the objects one by one.", 1),
}
_CHECKS: dict[str, dict[str, Check]] = {
    "remote functions": {
        **_EVERY_KIND,
        **_PLACED,
        **_CALLED,
        "scheduling_strategy": _task_strategy,
        "max_calls": _count(0),
        "max_retries": _count(0, "no limit"),
    },
    "actors": {
        **_EVERY_KIND,
        **_PLACED,
        "name": _nonempty_text,
        "scheduling_strategy": _actor_strategy,
        "namespace": _nonempty_text,
        "get_if_exists": _flag,
        "lifetime": _one_of("detached", "non_detached"),
        "max_concurrency": _count(1),
        "concurrency_groups": _concurrency_groups,
        "allow_out_of_order_execution": _flag,
        "max_restarts": _count(0, "no limit"),
        "max_task_retries": _count(0, "no limit"),
        "max_pending_calls": _count(0, "no limit"),
        "show_group_gpus": _flag,
        "enable_tensor_transport": _flag,
        "_actor_generator_backpressure_num_objects": _unsupported(
            "Limit each method with _generator_backpressure_num_objects.", -1
        ),
    },
    "actor methods": {
        **_EVERY_KIND,
        **_CALLED,
        "concurrency_group": _text,
        "max_task_retries": _count(0, "no limit"),
        "tensor_transport": _tensor_transport,
    },
}
_COUNTERPARTS = {
    ("remote functions", "max_task_retries"): "Use max_retries.",
    ("remote functions", "max_restarts"): "Use max_retries.",
    ("actors", "max_retries"): "Use max_restarts and max_task_retries.",
    ("actors", "num_returns"): "Put @method(num_returns=...) on the method.",
    ("actors", "retry_exceptions"): "Put @method(retry_exceptions=...) on the method.",
    ("actors", "timeout"): "Put @method(timeout=...) on the method.",
    (
        "actor methods",
        "priority",
    ): "Calls to one actor run in order. For urgent ones, use a concurrency_group.",
    ("actor methods", "max_retries"): "Use max_task_retries.",
}
