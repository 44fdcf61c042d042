"""Large values whose last copy was on a lost node: who is to make each again, and who waits for that.

The process that submitted the task remembers how. While it is at work, it is the lost blob's producer, and
the payload that it gives becomes the blob's own.
"""

from collections.abc import Iterable

from aliquot._control.state.records import Asker, Client, Node, Origin, SharedObject
from aliquot._control.state.state import LATER, State
from aliquot._control.work import objects
from aliquot._wire import messages, queries
from aliquot._wire.payloads import FAILURE, Payload, failure, failure_text

_NOT_REMADE = "It could not be computed again. "


def on_made(state: State, client: Client, message: messages.Made) -> None:
    record, maker = state.objects.get(message.blob), 0 if message.refusal else client.id
    if record is not None:
        record.origin = message.name, message.call, maker, message.refusal
        state.changed_object(message.blob)
        if record.loss:
            _ask_makers(state, [message.blob])
    elif maker:
        state.tell(client, messages.Unneeded(message.blob))


def on_remade(state: State, client: Client, message: messages.Remade) -> None:
    record = state.objects.get(message.blob)
    if record is None or not _is_missing(record):
        return
    payload = message.payload
    if type(payload) is tuple and payload[0] == FAILURE:
        cause = failure_text(payload).rpartition(_NOT_REMADE)[2]  # In a chain, only the first cause.
        text = f"{objects.describe_loss(record)} {_NOT_REMADE}{cause}"
        payload = failure("ObjectReconstructionFailedError", text)
    record.producer = record.producer or client  # A head that has restarted may not know that it asked.
    objects.resolve(state, message.blob, payload)


def forget_node(state: State, node: Node) -> None:
    blobs = sorted(node.blobs)
    objects.forget_node(state, node)
    lost = [blob for blob in blobs if not state.objects[blob].locations]
    for blob in lost:
        state.objects[blob].loss = f"with the node {node.spec.host} ({node.spec.id}): {node.death}"
        state.changed_object(blob)
    _ask_makers(state, lost)


def remake_missing(state: State) -> None:
    """For a new head, once every node has reported: the last one's requests may not have arrived."""
    _ask_makers(state, [blob for blob, record in state.objects.items() if _is_missing(record)])


def recover(state: State, asker: Asker, query: queries.Recover) -> object:
    record = state.objects.get(query.blob)
    if record is None:
        state.reply(asker, objects.value_of(state, query.blob))
    elif record.is_remade:
        return (record.payload,)
    elif not _is_missing(record):
        return ()
    else:
        _ask_makers(state, [query.blob])
        if query.blob in state.remaking:
            state.remaking[query.blob].append(asker)
        else:
            state.reply(asker, _lost_for_good(record))
    return LATER


def _is_missing(record: SharedObject) -> bool:
    """A copy that was on its way can turn up after the loss. Readers then wait for the maker all the same."""
    is_blob = record.size > 0
    return is_blob and not record.is_remade and (not record.locations or record.producer is not None)


def _ask_makers(state: State, blobs: Iterable[int]) -> None:
    asked: dict[Client, list[int]] = {}
    for blob in blobs:
        record = state.objects[blob]
        maker = state.clients.get(Origin(*record.origin).maker)
        if maker is not None and _is_missing(record) and blob not in state.remaking:
            record.producer, state.remaking[blob] = maker, []
            maker.promised.add(blob)
            asked.setdefault(maker, []).append(blob)
    for maker, its_blobs in asked.items():
        state.tell(maker, messages.Remake(tuple(its_blobs)))


def _lost_for_good(record: SharedObject) -> Payload:
    origin = Origin(*record.origin)
    if origin.maker:
        why = f"{_NOT_REMADE}The process that submitted it has ended."
    else:
        why = origin.refusal or "It cannot be computed again, so the program must make it anew."
    return failure("ObjectLostError", f"{objects.describe_loss(record)} {why}")
