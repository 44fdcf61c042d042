"""What someone who watches a runtime for long needs, beyond its status."""

from itertools import islice
from typing import Any

from aliquot._control.state.records import Actor, ActorState, Asker, Client, Worker
from aliquot._control.state.state import State
from aliquot._wire import queries

MOST_HELD_UP = 200
MOST_GONE = 100

Row = dict[str, Any]


def vitals(state: State, asker: Asker, query: queries.Vitals) -> Row:
    """A head that was restarted has a new `started_at`, and the same `cluster`."""
    return head(state) | {"cluster": state.epoch and state.epoch.cluster, "now": state.time_of_day}


def head(state: State) -> Row:
    return {"started_at": state.history.began_at, "restarts": state.epoch.number - 1 if state.epoch else 0}


def lost_nodes(state: State) -> list[Row]:
    """Those that were lost, and then those that were drained, which have no `lost_at`. Newest first."""
    failures = state.history.deaths.rows
    gone = list(reversed(state.lost_nodes))
    gone.sort(key=lambda node: node.spec.id not in failures)
    return [
        {
            "node_id": node.spec.id,
            "name": failure["name"] if failure else node.spec.name or node.spec.hostname,
            "address": node.spec.host,
            "labels": node.spec.labels,
            "gpus": [{"id": id, "uuid": uuid, "model": model} for id, uuid, model, *_ in node.spec.devices],
            "death": node.death,
            "lost_at": failure and failure["time"],
        }
        for node in gone[:MOST_GONE]
        for failure in [failures.get(node.spec.id)]
    ]


def suspects(state: State, asker: Asker, query: queries.Suspects) -> Row:
    """Where to look for waits that are in no queue: the callers, and the actors that wait for a value."""
    callers = {
        client.id: (client.job.public_id, _role(client))
        for client in state.clients.values()
        if client.lanes or client.watched
    }
    actors = [
        (actor.spec.id, actor.spec.name or actor.name, actor.job.public_id)
        for actor in islice(filter(_waits_for_value, state.actors.values()), MOST_HELD_UP)
    ]
    return {"callers": callers, "actors": actors}


def gpu_history(state: State, asker: Asker, query: queries.GpuHistory) -> object:
    return state.history.gpus.of(query.node, query.after)


def _role(client: Client) -> str:
    if not isinstance(client, Worker):
        return "driver"
    return "blocked actor" if client.actor and client.blocked else "worker"


def _waits_for_value(actor: Actor) -> bool:
    return actor.worker.blocked if actor.worker else actor.state is ActorState.DEPENDENCIES_UNREADY
