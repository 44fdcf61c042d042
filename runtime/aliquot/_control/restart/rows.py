"""The controller's records as the journal keeps them: plain data, by kind and key.

A row holds every field of its record that is declared as plain data, under the field's name. So a new field
survives a restart without a change here, and an old row that lacks it gives it its default.
"""

from dataclasses import fields
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from aliquot._control.state.records import Actor, Client, Group, Job, Node, Pool, Request, SharedObject
from aliquot._control.state.state import State

Row = dict[str, Any]
Rows = dict[str, dict[Any, Any]]  # By kind, then by key, oldest first.
Writes = dict[tuple[str, Any], Any]  # By kind and key. None deletes a row.

# These are counted again, or mean nothing to another process.
_TRANSIENT = {
    "number",
    "uses",
    "age",
    "since",
    "warned",
    "pins",
    "holders",
    "blocked",
    "idle_since",
    "relays",
}


def describe(state: State, record: Node | Job | Actor | Group) -> Writes:
    if isinstance(record, Node):
        return {("node", record.spec.id): None if record.death else fields_of(record)}
    if isinstance(record, Job):
        return {("job", record.id): None if record.ended else _job(record)}
    if isinstance(record, Actor):
        return {("actor", record.spec.id): _actor(state, record) if record.spec.id in state.actors else None}
    return {("group", record.spec.id): _group(state, record) if record.spec.id in state.groups else None}


def describe_object(record: SharedObject) -> Row:
    """Whoever is making a lost blob again is asked anew by the next head."""
    producer = None if record.size else record.producer
    return fields_of(record) | {"producer": producer and _address(producer)}


def fields_of(record: object) -> Row:
    kind: Any = type(record)
    return {name: flatten(getattr(record, name)) for name in _kept_fields(kind)}


def fields_from(kind: type, row: Row) -> Row:
    """What `fields_of` took from a record of this class."""
    return {name: rebuild(form, row[name]) for name, form in _kept_fields(kind).items() if name in row}


def flatten(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    return dict(zip(value._fields, map(flatten, value), strict=True)) if hasattr(value, "_fields") else value


def rebuild(form: Any, data: Any) -> Any:
    if hasattr(form, "_fields"):
        return form(**{name: rebuild(form.__annotations__[name], value) for name, value in data.items()})
    return form[data] if _is_enum(form) else data


def group_of(pool: Pool) -> int:
    return pool.group.spec.id if pool.group else 0


def _job(job: Job) -> Row:
    """A detached actor's job only borrows its driver, to print through it."""
    driver = job.driver
    return fields_of(job) | {
        "pool": group_of(job.pool),
        "driver": driver and _address(driver),
        "driver_fields": fields_of(driver) if driver and driver.job is job and not driver.gone else None,
    }


def _actor(state: State, actor: Actor) -> Row:
    worker = actor.worker
    return _request(actor) | {
        "pinned": actor.pins,
        "queued_needs": flatten(actor.queue.needs) if actor.queue else None,
        "worker": worker and fields_of(worker) | {"node": worker.node.spec.id},
        "places": tuple(map(state.ledger.grant_place, worker.grants)) if worker else (),
    }


def _group(state: State, group: Group) -> Row:
    layout = () if group.inside.number is None else state.ledger.layout(group.inside.number)
    nodes = state.nodes_by_number
    named = tuple((nodes[node].spec.id if node >= 0 else "", rest) for node, rest in layout)
    return _request(group) | {"layout": named}


def _request(request: Request) -> Row:
    job = request.job
    return fields_of(request) | {
        "job": (job.id, job.public_id, job.spec.namespace),
        "client": _address(request.client),
        "pool": group_of(request.pool),
    }


def _address(client: Client) -> tuple[int, str, int]:
    return client.id, client.node.spec.id, client.job.id


@cache
def _kept_fields(kind: type) -> dict[str, Any]:
    forms = get_type_hints(kind)
    declared = {field.name: forms[field.name] for field in fields(kind) if field.name not in _TRANSIENT}
    return {
        name: form
        for name, form in declared.items()
        if _is_plain(form) or _is_enum(form) or (hasattr(form, "_fields") and "specs" in form.__module__)
    }


def _is_plain(form: Any) -> bool:
    if get_origin(form) in (tuple, dict, UnionType):
        return all(map(_is_plain, get_args(form)))
    return form in (int, float, bool, str, bytes, NoneType, Any, ...)


def _is_enum(form: Any) -> bool:
    return get_origin(form) is None and isinstance(form, type) and issubclass(form, Enum)
