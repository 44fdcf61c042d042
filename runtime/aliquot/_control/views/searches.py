"""Finds actors, groups, failures, metrics and output. Only the rows that are asked for are built and sent."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from aliquot._control.state import priorities
from aliquot._control.state.metrics import Series
from aliquot._control.state.records import Actor, ActorState, Asker, Group, GroupState
from aliquot._control.state.state import State
from aliquot._control.views import holdings, inspection
from aliquot._wire import queries
from aliquot._wire.specs import Printout

Row = dict[str, Any]
NodeNames = dict[str, str]

_STATE_WORDS = {ActorState.DEPENDENCIES_UNREADY: "waiting"}  # Where the page's word is not in the name.


class _Kind(NamedTuple):
    """The things within a search's bounds, in the order to show them; the text of one; and its row."""

    within: Callable[[State, queries.Search], Iterable[Any]]
    text: Callable[[State, Any, NodeNames], str]
    row: Callable[[State, Any, NodeNames], Row]


def search(state: State, asker: Asker, query: queries.Search) -> Row:
    kind, names, words = _KINDS[query.kind], holdings.node_names(state), query.text.lower().split()
    found = within = list(kind.within(state, query))
    if words:
        texts = (kind.text(state, each, names).lower() for each in within)
        found = [each for each, text in zip(within, texts, strict=True) if all(w in text for w in words)]
    rows = [kind.row(state, each, names) for each in found[query.skip : query.skip + query.most]]
    return {"rows": rows, "matching": len(found), "total": len(within)}


def find_output(state: State, asker: Asker, query: queries.FindOutput) -> Row:
    """`cursor` is the `after` with which to go on, and `is_cut` says that earlier lines are left out."""
    kept, room = state.history.output, query.most
    found: list[Printout] = []
    for printout in takewhile(lambda printout: printout.number > query.after, reversed(kept)):
        if (
            (not query.jobs or printout.job in query.jobs)
            and query.node in ("", printout.node)
            and query.actor in (0, printout.actor)
        ):
            found.append(printout._replace(lines=printout.lines[-room:]))
            if (room := room - len(printout.lines)) <= 0:
                break
    is_cut = room <= 0 or bool(kept and kept[0].number > query.after + 1)
    return {"printouts": found[::-1], "cursor": state.history.printouts, "is_cut": is_cut}


def _actors(state: State, query: queries.Search) -> list[Actor]:
    """Those that have yet to run come first, and the dead last."""
    living = [actor for actor in state.actors.values() if actor.state is not ActorState.DEAD]
    living.sort(key=lambda actor: actor.state is ActorState.ALIVE)
    actors = [*living, *reversed(state.dead_actors)]
    if query.id:
        actors = [actor for actor in actors if actor.spec.id == query.id]
    if query.jobs:
        actors = [actor for actor in actors if actor.job.public_id in query.jobs]
    if query.group:
        actors = [actor for actor in actors if (group := actor.pool.group) and group.spec.id == query.group]
    if query.node:
        actors = [actor for actor in actors if _last_place(state, actor)[0] == query.node]
    return actors


def _last_place(state: State, actor: Actor) -> tuple[str | None, int | None]:
    """The node and the pid of its process, or else of the one that failed."""
    if actor.worker is not None:
        return actor.worker.node.spec.id, actor.worker.pid or None
    death = state.history.deaths.rows.get(actor.spec.id)
    return (death["node_id"], death["pid"]) if death else (None, None)


def _actor_text(state: State, actor: Actor, names: NodeNames) -> str:
    (node, pid), spec, group = _last_place(state, actor), actor.spec, actor.pool.group
    where = f"{names.get(node or '', '')} {pid or ''} {group.name if group else ''}"
    shown_as = "failed" if _died_of_failure(state, actor) else _STATE_WORDS.get(actor.state, "")
    return f"{spec.name} {spec.class_name} {spec.id:016x} {actor.state.name} {shown_as} {where}"


def _died_of_failure(state: State, actor: Actor) -> bool:
    """One that was restarted after its last failure has died of something else."""
    death = state.history.deaths.rows.get(actor.spec.id) if actor.state is ActorState.DEAD else None
    return death is not None and death["restarts"] == actor.restarts + actor.preemptions


def _actor_row(state: State, actor: Actor, names: NodeNames) -> Row:
    (node, pid), group = _last_place(state, actor), actor.pool.group
    death = state.history.deaths.rows.get(actor.spec.id)
    return inspection.actor_row(state, actor) | {
        **_precedence(actor),
        "node_id": node,
        "node_name": names.get(node or "") or (death and death["node_name"]),
        "pid": pid,
        "group_name": group and group.name,
        "max_restarts": actor.spec.max_restarts,
        "started_at": actor.worker and actor.worker.started_at,
        "has_failed": _died_of_failure(state, actor),
    }


def _groups(state: State, query: queries.Search) -> list[Group]:
    living = sorted(state.groups.values(), key=lambda group: group.state is GroupState.CREATED)
    return [
        group
        for group in (*living, *reversed(state.removed_groups.values()))
        if query.id in (0, group.spec.id) and (not query.jobs or group.job.public_id in query.jobs)
    ]


def _group_text(state: State, group: Group, names: NodeNames) -> str:
    nodes = {names[node.spec.id] for node in holdings.members(state, group.inside).values()}
    return f"{group.name} {group.spec.id:016x} {group.state.name} {group.spec.strategy} {' '.join(nodes)}"


def _group_row(state: State, group: Group, names: NodeNames) -> Row:
    row = inspection.group_row(state, group)
    bundles = [each | {"node_name": names.get(each["node_id"])} for each in row["bundles"]]
    return row | _precedence(group) | {"bundles": bundles}


def _precedence(holder: Actor | Group) -> Row:
    terms = priorities.terms_of(holder)
    return {"priority": terms.priority, "preemptible": terms.preemptible, "preemptions": holder.preemptions}


def _failures(state: State, query: queries.Search) -> Iterator[Row]:
    """What died with its node is listed under that node, unless it is asked for by its own id."""
    if query.id:
        yield from filter(None, [state.history.deaths.rows.get(query.id)])
        return
    jobs = {f"{job:08x}" for job in query.jobs}
    for row in reversed(state.history.deaths.rows.values()):
        is_of_job = not jobs or any(each["job_id"] in jobs for each in (row, *row.get("took", ())))
        if is_of_job and query.node in ("", row["node_id"]) and not row["with_node"]:
            yield row


def _failure_text(state: State, row: Row, names: NodeNames) -> str:
    own = (row.get(key) for key in ("kind", "name", "id", "pid", "node_name", "cause"))
    took, lines = (each["name"] for each in row.get("took", ())), (text for _, text in row.get("lines") or ())
    return " ".join(map(str, filter(None, (*own, *took, *lines))))


def _metrics(state: State, query: queries.Search) -> list[Series]:
    found = [
        series
        for series in state.metrics.series()
        if (not query.jobs or series.job in query.jobs) and query.id in (0, series.actor)
    ]
    return sorted(found, key=_metric_order)


def _metric_order(series: Series) -> tuple[object, ...]:
    """Ray Data and Ray Serve record hundreds of series, which would bury the program's own."""
    name = series.sample.name
    return name.startswith(("data_", "serve_")), name, series.sample.labels, series.node


def _metric_text(state: State, series: Series, names: NodeNames) -> str:
    tags = " ".join(f"{key}={value}" for key, value in series.sample.labels)
    return f"{series.sample.name} {series.sample.description} {tags} {series.source}"


def _metric_row(state: State, series: Series, names: NodeNames) -> Row:
    return series.sample._asdict() | {
        "node_id": series.node,
        "node_name": names.get(series.node),
        "job_id": f"{series.job:08x}" if series.job else None,
        "actor_id": f"{series.actor:016x}" if series.actor else None,
        "actor_name": series.source,
        "trend": series.trend.tolist(),
    }


_KINDS = {
    "actors": _Kind(_actors, _actor_text, _actor_row),
    "groups": _Kind(_groups, _group_text, _group_row),
    "failures": _Kind(_failures, _failure_text, lambda state, row, names: row),
    "metrics": _Kind(_metrics, _metric_text, _metric_row),
}
