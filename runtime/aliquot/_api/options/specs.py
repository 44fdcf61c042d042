"""Turns checked options into what the controller and the workers are told."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot import _runtime_env
from aliquot._api.options.checks import amounts_of, precedence_of
from aliquot._api.options.group import PlacementGroup
from aliquot._api.options.room import check_room
from aliquot._api.options.strategies import (
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from aliquot._client.current import Context
from aliquot._core import WHOLE, encode_message
from aliquot._ids import PlacementGroupID
from aliquot._wire.calls import EVERYTHING, STREAMING, CallSpec
from aliquot._wire.specs import Needs

if TYPE_CHECKING:
    from aliquot._client.client import Client

_PLACEMENT_OPTIONS = (
    "scheduling_strategy",
    "placement_group",
    "placement_group_bundle_index",
    "placement_group_capture_child_tasks",
)


class Request(NamedTuple):
    needs: Needs
    runtime_env: bytes
    captures_children: bool


def overlay(base: Mapping[str, Any], given: Mapping[str, Any], checked: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `.options()` over earlier ones. Either way of saying where to run, or of asking for a GPU, wins."""
    merged = {name: value for name, value in base.items() if name not in given}  # None restores a default.
    leaves_group = "placement_group" in given and given["placement_group"] is None
    if leaves_group or "scheduling_strategy" in checked or "placement_group" in checked:
        for name in _PLACEMENT_OPTIONS:
            merged.pop(name, None)
    for chosen, other in (("num_gpus", "gpu_memory"), ("gpu_memory", "num_gpus")):
        if chosen in checked and (checked[chosen] or chosen == "num_gpus") and other not in checked:
            merged.pop(other, None)
    if leaves_group:
        merged["scheduling_strategy"] = "DEFAULT"
    return merged | dict(checked)


def request_for(name: str, options: Mapping[str, Any], context: Context, is_actor: bool) -> Request:
    amounts = amounts_of(options)
    holds_nothing = is_actor and not amounts.keys() - {"memory"}
    default_cpu = "CPU" not in amounts and not holds_nothing
    if default_cpu:
        amounts["CPU"] = WHOLE
    strategy = options.get("scheduling_strategy")
    group, bundles, captures = _group_of(options, context)
    needs = Needs(
        amounts=tuple(sorted((resource, units) for resource, units in amounts.items() if units)),
        default_cpu=default_cpu,
        group=0 if group is None else int(group.id),
        bundles=bundles,
        spread=strategy == "SPREAD",
        on_cpu_node=holds_nothing,
        show_group_gpus=options.get("show_group_gpus", False),
        **_choice_of_node(name, options),
        **precedence_of(options),
    )
    if group is not None:
        check_room(name, needs, group, context.client)
    elif needs.show_group_gpus:
        raise ValueError(f"{name} has show_group_gpus=True, but is in no placement group. Put it in one.")
    return Request(needs, _runtime_env_for(name, options, needs, context.client), captures)


def call_spec(name: str, options: Mapping[str, Any], is_generator: bool, client: Client) -> CallSpec:
    count = options.get("num_returns", "streaming" if is_generator else 1)
    if count == "dynamic" and not is_generator:
        raise ValueError(f"{name} has num_returns='dynamic', which is only for generators. Make it yield.")
    if options.get("tensor_transport") and count != 1:
        raise ValueError(
            f"{name} has a tensor_transport, which is for one result, not num_returns={count!r}."
        )
    retry_on, ahead = (
        options.get("retry_exceptions", False),
        options.get("_generator_backpressure_num_objects", -1),
    )
    return CallSpec(
        name=options.get("name") or name,
        num_returns={"streaming": STREAMING, "dynamic": 1}.get(count, count),
        collects_items=count == "dynamic",
        retry_on=client.values.pack(retry_on)[0],
        stream_ahead=EVERYTHING if ahead < 0 else ahead,
        concurrency_group=options.get("concurrency_group", ""),
        recorded=options.get("enable_task_events", True),
        timeout=options.get("timeout", 0.0),
        labels=tuple(options.get("_labels", {}).items()),
        tensor_transport=options.get("tensor_transport", ""),
    )


def _choice_of_node(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Needs` that narrow down the nodes."""
    strategy, fields = options.get("scheduling_strategy"), dict[str, Any]()
    selectors = [each.get("label_selector", {}) for each in (options, *options.get("fallback_strategy", ()))]
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        fields = {"node": strategy.node_id, "soft": strategy.soft, "spills": strategy._spill_on_unavailable}
    elif isinstance(strategy, NodeLabelSchedulingStrategy):
        if twice := [label for selector in selectors for label in selector if label in strategy.hard]:
            raise ValueError(
                f"{name} names the label {twice[0]!r} in a selector and in its strategy. Keep one."
            )
        hard = {label: condition.expression for label, condition in strategy.hard.items()}
        selectors = [selector | hard for selector in selectors]
        fields = {
            "preferred": tuple(sorted((label, each.expression) for label, each in strategy.soft.items()))
        }
    selector, *fallbacks = (tuple(sorted(each.items())) for each in selectors)
    return {**fields, "selector": selector, "fallbacks": tuple(fallbacks)}


def _group_of(
    options: Mapping[str, Any], context: Context
) -> tuple[PlacementGroup | None, tuple[int, ...], bool]:
    """The group, the bundles in it, and whether children follow."""
    strategy = options.get("scheduling_strategy")
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        _refuse_older_options(options, strategy)
        group, index = strategy.placement_group, strategy.placement_group_bundle_index
        span, captures = strategy.bundle_indices, strategy.placement_group_capture_child_tasks
    else:
        group, index = options.get("placement_group"), options.get("placement_group_bundle_index", -1)
        span, captures = None, options.get("placement_group_capture_child_tasks")
        if group is None and strategy is None and context.captured_group:
            group = PlacementGroup(PlacementGroupID(context.captured_group))
    bundles = span or (() if index < 0 else (index,))
    if group is None or group.is_empty:
        if bundles:
            raise ValueError(f"A bundle index ({bundles[0]}) was given without a placement group. Give both.")
        return None, (), False
    return group, bundles, bool(context.captured_group) if captures is None else captures


def _refuse_older_options(options: Mapping[str, Any], strategy: PlacementGroupSchedulingStrategy) -> None:
    defaults = {"placement_group_bundle_index": -1, "placement_group_capture_child_tasks": None}
    for name, default in defaults.items():
        if options.get(name, default) not in (default, getattr(strategy, name)):
            raise ValueError(
                f"{name}={options[name]!r} has no effect beside scheduling_strategy=. "
                f"Give it to PlacementGroupSchedulingStrategy instead."
            )


def _runtime_env_for(name: str, options: Mapping[str, Any], needs: Needs, client: Client) -> bytes:
    merged = _runtime_env.for_call(client.identity, client.runtime_env, options.get("runtime_env"))
    if "GPU" in dict(needs.amounts) and (
        forwarded := _forwarded_device_lists(name, merged.get("env_vars", {}))
    ):
        variables = {key: value for key, value in merged["env_vars"].items() if key not in forwarded}
        return encode_message({**merged, "env_vars": variables})
    return client.identity.runtime_env if merged == client.runtime_env else encode_message(merged)


def _forwarded_device_lists(name: str, variables: Mapping[str, str]) -> list[str]:
    """The lists that only repeat this process's own, and so yield to a grant. Any other is refused."""
    lists = [each for each in _runtime_env.DEVICE_VARIABLES if each in variables]
    if not lists or _runtime_env.chooses_own_devices({**os.environ, **variables}):
        return []
    forwarded = [each for each in lists if variables[each] == os.environ.get(each)]
    if chosen := [each for each in lists if each in _runtime_env.DEVICE_LISTS and each not in forwarded]:
        raise ValueError(
            f"{name} asks for a GPU and also sets {chosen[0]} in env_vars, so it could run on a device "
            f"that is someone else's. Remove one, or choose devices yourself by setting "
            f"RAY_EXPERIMENTAL_NOSET_{chosen[0]}=1."
        )
    return forwarded
