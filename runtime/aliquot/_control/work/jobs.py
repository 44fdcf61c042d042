"""What a job asks for as a whole: ids, a place to run in, capacity ahead of need, and its own end."""

from typing import Any

from aliquot._control.state.records import Asker
from aliquot._control.state.state import LATER, State
from aliquot._control.work import endings
from aliquot._core import FrameError, to_units
from aliquot._wire import queries


def id_block(state: State, asker: Asker, query: queries.IdBlock) -> int:
    return state.new_id_block()


def leave(state: State, asker: Asker, query: queries.Leave) -> object:
    asker.client.job.when_gone.append(asker)
    endings.end_job(state, asker.client.job)
    return LATER


def enter(state: State, asker: Asker, query: queries.Enter) -> bool:
    if query.group in state.groups:
        asker.client.job.pool = state.groups[query.group].inside
        state.changed(asker.client.job)
    return query.group in state.groups


def request_resources(state: State, asker: Asker, query: queries.RequestResources) -> None:
    if not asker.client.job.ended:
        request = {
            "bundles": [dict(bundle) for bundle in query.bundles],
            "selectors": [dict(selector) for selector in query.selectors],
            "additive": query.additive,
        }
        asker.client.job.capacity_request = request if query.bundles else None
        state.changed(asker.client.job)


def report_plan(state: State, asker: Asker, query: queries.ReportPlan) -> None:
    if query.plan:
        _check_plan(query.plan)
    state.plan, state.planner = query.plan, asker.client.job


def _check_plan(plan: dict[str, Any]) -> None:
    """The nodes that are starting are read later, when waiting work is reviewed."""
    try:
        for node in plan["starting"]:
            for name, count in node["resources"].items():
                to_units(count, name)
            if not all(isinstance(text, str) for text in (node["type"], *node["labels"].values())):
                raise TypeError("a type or a label is not a string")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FrameError(f"A plan's list of starting nodes has the wrong form: {error!r}") from None
