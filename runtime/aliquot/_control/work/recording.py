"""What programs and agents leave with the controller: keys, metrics, spans and the load of GPUs."""

from collections import Counter

from aliquot._control.state import history, keys
from aliquot._control.state.gpu_history import UNKNOWN, Reading
from aliquot._control.state.metrics import Recorder
from aliquot._control.state.records import Asker, Node, Worker
from aliquot._control.state.state import LATER, State
from aliquot._core import CLUSTER, WHOLE
from aliquot._wire import messages, queries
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
    actor = client.actor if isinstance(client, Worker) else None
    id, name, owner = (actor.spec.id, actor.spec.name or actor.name, client) if actor else (0, "", client.job)
    recorder = Recorder(client.node.spec.id, client.job.public_id, id, name, owner, state.time_of_day)
    for sample in map(queries.Sample._make, query.samples):
        if sample.kind != "gauge" or not client.job.ended:
            state.metrics.record(sample, recorder)


def record_spans(state: State, asker: Asker, query: queries.RecordSpans) -> None:
    facts = history.facts_of(state.ledger, asker.client)
    state.history.spans.extend((facts, span) for span in query.spans)


def on_gpu_load(state: State, node: Node, message: messages.GpuLoad) -> None:
    """Put the agent's measurements on record, beside the shares that are granted now."""
    held: list[Counter[int]] = [Counter() for _ in node.spec.devices]  # By worker.
    for worker in node.clients.values():
        for grant in worker.grants if isinstance(worker, Worker) else ():
            for device, share in state.ledger.grant_devices(grant):
                held[device][worker.id] += share
    taken = {device: owned - free for device, owned, free in state.ledger.devices(CLUSTER, node.number)}
    readings = [
        _reading(held[device], taken.get(device, 0), load, device in node.failed_devices)
        for device, load in enumerate(message.gpus)
    ]
    state.history.gpus.add(node.spec.id, state.time_of_day, readings)


def _reading(held: Counter[int], taken: int, load: messages.DeviceLoad | None, failed: bool) -> Reading:
    shares = held.total(), max(taken - held.total(), 0)
    if load is None:
        return Reading(*shares, UNKNOWN, UNKNOWN, False, failed)
    used, total, percent, by_worker = load
    is_over = any(by_worker.get(worker, 0) * WHOLE > share * total for worker, share in held.items())
    memory = min(used * WHOLE // total, WHOLE) if total else UNKNOWN
    utilization = UNKNOWN if percent is None else min(percent, 100) * WHOLE // 100
    return Reading(*shares, memory, utilization, is_over, failed)
