"""Sends the tensors in an actor's result straight to the actors that read it, through torch.distributed.

The tensors stay in the actor, and the result is a ticket for them. Whoever unpickles the ticket asks the
actor, on a thread that it keeps for this, to start sending. A process in none of the actor's groups gets
them as the result of an ordinary call.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from aliquot._api.calls.methods import Interface
from aliquot._api.services import ActorAddress
from aliquot._api.tensors import parcels
from aliquot._api.tensors.kept import kept
from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import ObjectRef
from aliquot._wire import queries
from aliquot._wire.calls import RUNTIME_GROUP
from aliquot._wire.specs import ActorSpec
from aliquot.exceptions import ObjectLostError
from aliquot.util import collective

# A rank may be sending to many others. Gloo sees a peer's death at once, by its socket.
TRANSFER_MILLISECONDS = 1_800_000

_memberships: dict[str, Membership] = {}


class Membership:
    """This actor's end of one group.

    NCCL matches a pair's sends and receives by their order, on one stream. So each direction has a process
    group of its own, and each peer has one transfer at a time in each direction.
    """

    def __init__(self, name: str, backend: str, size: int, rank: int) -> None:
        self.backend, self.rank = backend, rank
        self._names = name, f"{name}/up", f"{name}/down"
        with contextlib.ExitStack() as undo:
            for each in self._names:
                collective.init_collective_group(size, rank, backend, each, TRANSFER_MILLISECONDS)
                undo.callback(collective.destroy_collective_group, each)
            undo.pop_all()
        self._up, self._down = map(collective._group, self._names[1:])
        self._gpu = sys.modules["torch"].cuda.current_device() if backend == "nccl" else None
        self._senders = [ThreadPoolExecutor(1, "aliquot-tensors") for _ in range(size)]
        self._receiving: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def start_sending(self, tensors: list[Any], peer: int) -> None:
        """Whatever can fail does so before the peer begins to wait."""
        staged = [
            _as_bytes(each.detach() if self.backend == "nccl" else each.detach().cpu()) for each in tensors
        ]
        self._senders[peer].submit(self._send, staged, peer)

    def receive(self, layouts: list[Layout], peer: int, ask: Callable[[], bool]) -> list[Any] | None:
        """None if the peer, when asked, will not send them."""
        import torch

        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        tensors = [torch.empty(each.shape, dtype=each.dtype, device=device) for each in layouts]
        with self._receiving[peer]:
            if not ask():
                return None
            group, buffers = self._up if peer < self.rank else self._down, list(map(_as_bytes, tensors))
            try:
                self._transfer(group.recv, buffers, peer)
            except RuntimeError as error:
                raise ObjectLostError(
                    f"The result's tensors stopped coming, so the actor that has them may have died: {error}"
                ) from None
        return tensors

    def leave(self) -> None:
        for sender in self._senders:
            sender.shutdown()
        for name in filter(collective.is_group_initialized, self._names):
            collective.destroy_collective_group(name)

    def _send(self, buffers: list[Any], peer: int) -> None:
        try:
            self._transfer((self._up if peer > self.rank else self._down).send, buffers, peer)
        except Exception:  # The receiver has died, and its own callers hear of that.
            traceback.print_exc()

    def _transfer(self, operation: Callable[..., Any], buffers: Any, peer: int) -> None:
        for work in [operation([each], peer, 0) for each in buffers if each.numel()]:
            work.wait()
        if self._gpu is not None:  # NCCL's `wait` only makes the stream wait.
            sys.modules["torch"].cuda.current_stream(self._gpu).synchronize()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    device: str  # "cpu" or "cuda": where the receiver wants it.


class Ticket(NamedTuple):
    source: ActorAddress
    token: ObjectRef[None]  # The source keeps the tensors for as long as this lives.
    ranks: dict[str, int]  # The source's, in each of its groups that has the right backend.
    skeleton: parcels.Skeleton
    layouts: list[Layout]


class _Redeemed:
    """Unpickles as the value that the ticket stands for."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return _redeem, (self._ticket,)


def join_group(name: str, backend: str, size: int, rank: int) -> None:
    _memberships[name] = Membership(name, backend, size, rank)


def leave_group(name: str) -> None:
    if membership := _memberships.pop(name, None):
        membership.leave()


def keep_tensors(
    client: Client, actor: ActorSpec, value: object, backend: str, device: str = "", copies: bool = False
) -> object:
    """What to send in place of a method's result. Without `copies`, its tensors are kept as they are."""
    ranks = {name: each.rank for name, each in _memberships.items() if each.backend == backend}
    if not ranks:
        raise ValueError(
            f"{actor.class_name} cannot use tensor_transport={backend!r}, because it is in no such group. "
            f"Call experimental.collective.create_collective_group(actors, {backend!r}) first, "
            f"and again after an actor has restarted."
        )
    skeleton, tensors = parcels.split(value, lambda tensor: backend == "gloo" or tensor.is_cuda)
    if not tensors:
        return parcels.on_device(value, device)
    token = client.values.put(None)
    id = token._id
    kept[id] = [each.detach().clone() for each in tensors] if copies else tensors
    with client.lock:
        client.references.register(token)
        client.ask_later(queries.ObjectFreed(id))._listen(lambda _: client.lock.keep(kept.pop(id)))
    source = ActorAddress.of(client.references.adopt(actor.id), Interface(*actor.interface))
    layouts = [Layout(tuple(each.shape), each.dtype, device or each.device.type) for each in tensors]
    return _Redeemed(Ticket(source, token, ranks, skeleton, layouts))


def send_tensors(token: int, group: str, rank: int, peer: int) -> bool:
    """False if this actor has not that rank any more. The group's name may be another group's by now."""
    own = _memberships.get(group)
    if own is None or own.rank != rank:
        return False
    own.start_sending(_kept_for(token), peer)
    return True


def return_tensors(token: int) -> list[Any]:
    return [each.detach().cpu() for each in _kept_for(token)]


def _kept_for(token: int) -> list[Any]:
    if token not in kept:
        raise ObjectLostError("The result's tensors were lost when the actor that made them restarted.")
    return kept[token]


def _redeem(ticket: Ticket) -> Any:
    import torch

    client, id = current.client(), ticket.token._id

    def ask(service: str, *args: object) -> Any:
        answer = ticket.source.call(service, id, *args, concurrency_group=RUNTIME_GROUP)
        client.waiting.until_done([answer])
        return client.values.load(answer)

    tensors = None
    if id in kept:
        tensors = [each.detach() for each in kept[id]]
    elif name := next((name for name in ticket.ranks if name in _memberships), None):
        own, source = _memberships[name], ticket.ranks[name]
        tensors = own.receive(ticket.layouts, source, lambda: ask("send_tensors", name, source, own.rank))
    if tensors is None:
        tensors = ask("return_tensors")
    stays = [each.device == "cuda" and not torch.cuda.is_available() for each in ticket.layouts]
    return ticket.skeleton.filled([
        tensor if stay or tensor.device.type == layout.device else tensor.to(layout.device)
        for tensor, layout, stay in zip(tensors, ticket.layouts, stays, strict=True)
    ])  # fmt: skip


def _as_bytes(tensor: Any) -> Any:
    """Neither library takes every dtype. For a contiguous tensor, this is a view."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)  # One element has any stride.
