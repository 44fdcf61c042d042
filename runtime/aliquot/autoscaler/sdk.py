"""Ask the autoscaler for nodes, see what it sees, and try its planner without a cluster."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from aliquot._api.options.bundles import Bundle, nodes_have_a_custom_gpu_memory
from aliquot._client.queries import ask
from aliquot._core import MAX_BUNDLES, WHOLE
from aliquot._gpu_memory import OPTION, bundle_units
from aliquot._labels import validate_selector
from aliquot._wire import queries
from aliquot.autoscaler import _state

__all__ = ["Demand", "demand", "plan", "request_resources"]


@dataclass(frozen=True)
class Demand:
    """Each list is sorted, and has one entry per task, actor or bundle."""

    waiting: list[dict[str, float]]  # Tasks, actors and the bundles of groups that have no room yet.
    requested: list[dict[str, float]]  # Every driver's standing request.


def request_resources(
    num_cpus: int | None = None,
    bundles: Sequence[Bundle] | None = None,
    bundle_label_selectors: Sequence[Mapping[str, str]] | None = None,
    *,
    additive: bool = False,
) -> None:
    """Keep the cluster large enough for `num_cpus` one-CPU tasks and the `bundles`, whatever runs on it.

    With `additive=True`, keep that much room free on top of what runs and waits. Nothing is reserved.
    The request stands until this driver makes another or ends; with no arguments, it is withdrawn.

        request_resources(bundles=[{"GPU": 0.6}] * 3)  # Three GPUs: no two of these share one.
    """
    if not isinstance(additive, bool):
        raise TypeError(f"additive must be True or False, not {additive!r}.")
    requests = _requests(bundles, bundle_label_selectors, cache(nodes_have_a_custom_gpu_memory))
    requests += _one_cpu_requests(num_cpus)
    if len(requests) > MAX_BUNDLES:
        raise ValueError(f"The request has {len(requests)} bundles, and the limit is {MAX_BUNDLES}.")
    ask(
        queries.RequestResources(
            bundles=tuple(request.amounts for request in requests),
            selectors=tuple(request.selector for request in requests),
            additive=additive,
        )
    )


def demand() -> Demand:
    """What waits and what is requested, as it is now."""
    now = _state.read_demand(ask(queries.Demand()))
    bundles = ((bundle, 1) for group in now.groups for bundle in group.bundles)
    return Demand(waiting=_listed([*now.waiting, *bundles]), requested=_listed([*now.floor, *now.on_top]))


def plan(
    bundles: Sequence[Bundle],
    node_types: Mapping[str, Mapping[str, Any]],
    bundle_label_selectors: Sequence[Mapping[str, str]] | None = None,
) -> dict[str, int]:
    """Return the cheapest count of each node type that holds the bundles. Needs no cluster.

    A node type has "resources", and may have "cost" (1.0), "min_workers", "max_workers", "labels"
    and "gpu_memory". Bundles that no type can hold within its limit are left out, with a warning.

    >>> plan([{"GPU": 0.6}] * 3, {"pair": {"resources": {"GPU": 2}, "cost": 2.0, "max_workers": 8}})
    {'pair': 2}
    """
    from aliquot.autoscaler._config import node_types_from
    from aliquot.autoscaler._planner import make_plan, offers_for

    kinds = node_types_from(node_types)
    is_custom = any(OPTION in kind.resources for kind in kinds)
    waiting = _state.tally(Counter(_requests(bundles, bundle_label_selectors, lambda: is_custom)))
    result = make_plan((), _state.Demand(waiting), offers_for(kinds, {}))
    if result.unmet:
        warnings.warn(
            f"The plan leaves out {result.unmet.total()} bundle(s), such as {next(iter(result.unmet))}. "
            f"Raise max_workers, or add a node type that holds them.",
            stacklevel=2,
        )
    return result.launch


def _requests(bundles: object, selectors: object, is_custom: Callable[[], bool]) -> list[_state.Request]:
    """`is_custom` says whether nodes have a resource of their own that is named "gpu_memory"."""
    bundles = [] if bundles is None else bundles
    if not isinstance(bundles, list | tuple):
        raise TypeError(f"bundles must be a list of dicts, such as [{{'GPU': 0.5}}], not {bundles!r}.")
    selectors = [None] * len(bundles) if selectors is None else selectors
    if not isinstance(selectors, list | tuple) or len(selectors) != len(bundles):
        raise ValueError(
            f"bundle_label_selectors must be a list with one selector for each of the {len(bundles)} "
            f"bundles, not {selectors!r}. Give {{}} for a bundle that may go anywhere."
        )
    converted: dict[object, _state.Request] = {}  # A long list is mostly repeats.
    requests = []
    for index, (bundle, selector) in enumerate(zip(bundles, selectors, strict=True)):
        is_plain = (
            selector is None and type(bundle) is dict and {int, float, str} >= set(map(type, bundle.values()))
        )
        key = tuple(bundle.items()) if is_plain else index
        if key not in converted:
            what = f"bundles[{index}]"
            if not isinstance(bundle, Mapping) or not all(isinstance(name, str) for name in bundle):
                raise TypeError(f"{what} must be a dict such as {{'CPU': 1, 'GPU': 0.5}}, not {bundle!r}.")
            amounts = bundle_units(bundle, what, OPTION in bundle and is_custom())
            converted[key] = _state.Request.of(amounts, validate_selector(selector))
        requests.append(converted[key])
    return [request for request in requests if request.amounts or request.selector]


def _one_cpu_requests(count: object) -> list[_state.Request]:
    if count is None:
        return []
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"num_cpus must be an int, not {count!r}. Ask for a fraction with bundles=[...].")
    if not 0 <= count <= MAX_BUNDLES:
        raise ValueError(f"num_cpus must be between 0 and {MAX_BUNDLES}, not {count}.")
    return [_state.Request.of({"CPU": WHOLE})] * count


def _listed(counted: Iterable[tuple[_state.Request, int]]) -> list[dict[str, float]]:
    return [request.resources() for request, count in sorted(counted) for _ in range(count)]
