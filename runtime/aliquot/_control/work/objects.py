"""Who holds each shared object, and when it is freed."""

from collections.abc import Iterable

from aliquot._control.state.records import Asker, Client, Node, Origin, SharedObject, Worker
from aliquot._control.state.state import LATER, State
from aliquot._core import FrameError
from aliquot._wire import messages, queries
from aliquot._wire.payloads import Payload, failure, inline_size, references_in

# Past this, agents put small values in their stores, which have a limit, until half of it is free again.
MOST_INLINE_BYTES = 32 << 20


def on_share(state: State, client: Client, message: messages.Share) -> None:
    create(state, message.object, client).producer = client
    client.promised.add(message.object)
    if message.done:
        resolve(state, message.object, message.payload)


def on_promise(state: State, client: Client, message: messages.Promise) -> None:
    for id in message.objects:
        record = state.objects.get(id)
        if record is not None and record.producer is not None:
            record.producer.promised.discard(id)
            record.producer = client
            state.changed_object(id)
            client.promised.add(id)


def on_resolve(state: State, client: Client, message: messages.Resolve) -> None:
    resolve(state, message.object, message.payload)


def on_hold(state: State, client: Client, message: messages.Hold) -> None:
    if holder := state.clients.get(message.holder):
        for id in message.objects:
            hold(state, id, holder)


def on_drop(state: State, client: Client, message: messages.Drop) -> None:
    for id, times in message.holds:
        record = state.objects.get(id)
        if record is None or client.id not in record.holders:
            continue
        record.holders[client.id] -= times
        if record.holders[client.id] <= 0:
            del record.holders[client.id]
            client.held.discard(id)
            _free_unused(state, [id])


def on_fetch(state: State, client: Client, message: messages.Fetch) -> None:
    for id in message.objects:
        record = state.objects.get(id)
        if record is not None and record.producer is not None:
            record.fetchers.append(client)
        else:
            state.tell(client, messages.Answer(id, value_of(state, id)))


def on_cancel(state: State, client: Client, message: messages.Cancel) -> None:
    record = state.objects.get(message.object)
    if record is not None and record.producer is not None:
        state.tell(record.producer, message)


def on_seal(state: State, client: Client, message: messages.Seal) -> None:
    record = create(state, message.blob, client)
    record.size = message.size
    if isinstance(client, Worker):
        record.origin = (client.label, 0, 0, "")
    on_blob_copied(state, client.node, messages.BlobCopied(message.blob))
    state.answer(Asker(client, message.reply), None)


def on_blob_copied(state: State, node: Node, message: messages.BlobCopied) -> None:
    record = state.objects.get(message.blob)
    if record is None:
        state.tell_agent(node, messages.FreeBlob(message.blob))
    elif message.blob not in node.blobs:
        node.blobs.add(message.blob)
        record.locations.append(node)


def on_locate(state: State, node: Node, message: messages.Locate) -> None:
    record = state.objects.get(message.blob)
    if record is None or not record.locations:
        state.tell_agent(node, messages.Located(message.blob, (), 0))
        return
    addresses = tuple(holder.spec.address for holder in record.locations)
    source = "" if node.spec.guest else _source_for(state, record, node)
    state.tell_agent(node, messages.Located(message.blob, addresses, record.size, source))


def describe_loss(record: SharedObject) -> str:
    origin = Origin(*record.origin)
    if origin.call:
        what = f"The result of the call to {origin.name} ({origin.call:016x})"
    else:
        what = f"An object that {origin.name or 'a driver'} stored"
    return f"{what} was lost {record.loss or 'with its node'}."


def await_freed(state: State, asker: Asker, query: queries.ObjectFreed) -> object:
    record = state.objects.get(query.object)
    if record is None:
        return None
    record.when_freed += (asker,)
    return LATER


def check_unused(state: State, id: int) -> None:
    if id in state.objects:
        raise FrameError(f"The id {id:016x} is already in use.")


def create(state: State, id: int, holder: Client) -> SharedObject:
    check_unused(state, id)
    record = state.objects[id] = SharedObject({})
    state.changed_object(id)
    hold(state, id, holder)
    return record


def hold(state: State, id: int, holder: Client) -> None:
    if record := state.objects.get(id):
        record.holders[holder.id] = record.holders.get(holder.id, 0) + 1
        holder.held.add(id)


def value_of(state: State, id: int) -> Payload:
    if record := state.objects.get(id):
        return record.payload
    return failure(
        "ObjectLostError",
        f"The object {id:016x} no longer exists: every process that held it has ended, "
        f"or it belongs to a runtime that was shut down.",
    )


def resolve(state: State, id: int, payload: Payload) -> None:
    record = state.objects.get(id)
    if record is None or record.producer is None:
        return
    record.producer.promised.discard(id)
    record.producer, record.payload = None, payload
    state.changed_object(id)
    _count_inline(state, inline_size(payload))
    pin(state, references_in(payload))
    for fetcher in record.fetchers:
        state.tell(fetcher, messages.Answer(id, payload))
    state.actors_with_new_inputs += record.dependents
    record.fetchers, record.dependents = [], []
    record.is_remade = record.size > 0
    for asker in state.remaking.pop(id, ()):
        state.answer(asker, (payload,))


def pin(state: State, ids: Iterable[int]) -> None:
    for id in ids:
        if record := state.objects.get(id):
            record.pins += 1


def unpin(state: State, ids: Iterable[int]) -> None:
    _free_unused(state, _unpinned(state, ids))


def forget_client(state: State, client: Client, fate: str) -> None:
    for id in sorted(client.promised):
        text = f"The object {id:016x} will never exist: the process that submitted its call {fate}."
        if state.objects[id].size:
            text = f"{describe_loss(state.objects[id])} The process that was computing it again {fate}."
        resolve(state, id, failure("OwnerDiedError", text))
    held, client.held = sorted(client.held), set()
    for id in held:
        del state.objects[id].holders[client.id]
    _free_unused(state, held)


def forget_node(state: State, node: Node) -> None:
    for blob in node.blobs:
        state.objects[blob].locations.remove(node)
    node.blobs.clear()


def _source_for(state: State, record: SharedObject, reader: Node) -> str:
    """The nodes that want a blob form a binary tree, in the order in which they ask. So none sends it more
    than twice. A parent may itself be receiving it still, and then passes it on as it comes."""
    tree = [id for id in record.relays if id in state.nodes] or [record.locations[0].spec.id]
    if reader.spec.id not in tree:
        tree.append(reader.spec.id)
    record.relays, place = tuple(tree), tree.index(reader.spec.id)
    return state.nodes[tree[(place - 1) // 2]].spec.address if place else ""


def _count_inline(state: State, change: int) -> None:
    state.inline_bytes += change
    limit = MOST_INLINE_BYTES // 2 if state.agents_keep_small_values else MOST_INLINE_BYTES
    if (keep := state.inline_bytes > limit) != state.agents_keep_small_values:
        state.agents_keep_small_values = keep
        for node in state.nodes.values():
            state.tell_agent(node, messages.KeepSmallValues(keep))


def _unpinned(state: State, ids: Iterable[int]) -> list[int]:
    known = [id for id in ids if id in state.objects]
    for id in known:
        state.objects[id].pins -= 1
    return known


def _free_unused(state: State, candidates: list[int]) -> None:
    while candidates:  # Not recursive: a chain of containers can be any length.
        id = candidates.pop()
        record = state.objects.get(id)
        if record is None or record.holders or record.pins:
            continue
        del state.objects[id]
        state.changed_object(id)
        for asker in record.when_freed:
            state.answer(asker, None)
        _count_inline(state, -inline_size(record.payload))
        if record.producer is not None:
            record.producer.promised.discard(id)
        for node in record.locations:
            node.blobs.discard(id)
            state.tell_agent(node, messages.FreeBlob(id))
        if record.size:
            _tell_of_freed_blob(state, id, record)
        if actor := state.actors.get(id):
            state.unreferenced_actors.append(actor)
        candidates += _unpinned(state, references_in(record.payload))


def _tell_of_freed_blob(state: State, blob: int, record: SharedObject) -> None:
    if maker := state.clients.get(Origin(*record.origin).maker):
        state.tell(maker, messages.Unneeded(blob))
    for asker in state.remaking.pop(blob, ()):
        state.reply(asker, value_of(state, blob))
