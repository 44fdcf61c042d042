"""What programs leave with the controller: keys, metrics and spans of the timeline."""

from aliquot._control.state import history, keys
from aliquot._control.state.records import Asker, Worker
from aliquot._control.state.state import LATER, State
from aliquot._wire import queries
from aliquot._wire.payloads import failure


def put_key(state: State, asker: Asker, query: queries.PutKey) -> object:
    namespace, key, value = query.namespace, query.key, query.value
    existed = state.keys.get(namespace, key) is not None
    if existed and not query.overwrite:
        return True
    if not state.keys.has_room_for(namespace, key, value):
        text = (
            f"The key-value store holds {state.keys.size:,} of at most {keys.MOST_BYTES:,} bytes, and has no "
            f"room for {len(value):,} more. Delete keys, or keep large values with put()."
        )
        state.reply(asker, failure("ValueError", text))
        return LATER
    state.keys.put(namespace, key, value, asker.client.id if query.ephemeral else 0)
    return existed


def delete_keys(state: State, asker: Asker, query: queries.DeleteKeys) -> int:
    chosen = state.keys.starting_with(query.namespace, query.key) if query.by_prefix else [query.key]
    return sum(state.keys.delete(query.namespace, key) for key in chosen)


def record_metrics(state: State, asker: Asker, query: queries.RecordMetrics) -> None:
    """An actor's gauges end with its process. A task's process is an accident, so its end with the job."""
    client = asker.client
    owner = client if isinstance(client, Worker) and client.actor is not None else client.job
    for sample in map(queries.Sample._make, query.samples):
        if sample.kind != "gauge" or not client.job.ended:
            state.metrics.record(client.node.spec.id, sample, owner)


def record_spans(state: State, asker: Asker, query: queries.RecordSpans) -> None:
    facts = history.facts_of(state.ledger, asker.client)
    state.history.spans.extend((facts, span) for span in query.spans)
