"""Named groups of actors that exchange tensors directly, through torch.distributed's NCCL or Gloo.

A process can be in several groups, and none of them is torch's default group, so training code keeps
that for itself. Operations work in place, on torch tensors or writable NumPy arrays.
"""

from __future__ import annotations

import asyncio
import enum
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import aliquot
from aliquot._api import ranks as _ranks
from aliquot._client import current

__all__ = [
    "Backend",
    "ReduceOp",
    "allgather",
    "allreduce",
    "barrier",
    "broadcast",
    "create_collective_group",
    "destroy_collective_group",
    "get_collective_group_size",
    "get_rank",
    "gloo_available",
    "init_collective_group",
    "is_group_initialized",
    "nccl_available",
    "recv",
    "reduce",
    "reducescatter",
    "send",
]

_JOIN_TIMEOUT_S = 1800  # As torch's own: a rank may still be loading its model.
_CONNECT_TIMEOUT_S = 30  # Rank 0 is listening by then, unless it has just died.
_groups: dict[str, Any] = {}


class Backend:
    """The libraries that can carry a group's tensors."""

    NCCL = "nccl"
    GLOO = "gloo"


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' tensors."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3


def nccl_available() -> bool:
    """Whether the installed PyTorch has NCCL."""
    return _distributed().is_nccl_available()


def gloo_available() -> bool:
    """Whether the installed PyTorch has Gloo."""
    return _distributed().is_gloo_available()


def init_collective_group(
    world_size: int, rank: int, backend: str = "nccl", group_name: str = "default", gloo_timeout: int = 30_000
) -> None:
    """Join a group, and return when every rank has. `gloo_timeout` limits each operation, in milliseconds.

    Under NCCL, every rank raises ValueError if two of them would use the same GPU.
    """
    backend = _check_joining(backend, group_name)
    _check_rank(rank, world_size)
    rendezvous = _start_rendezvous(name=f"aliquot.collective:{group_name}", get_if_exists=True)
    _join(rendezvous, world_size, rank, backend, group_name, gloo_timeout)


def create_collective_group(
    actors: Sequence[Any],
    world_size: int,
    ranks: Sequence[int],
    backend: str = "nccl",
    group_name: str = "default",
    gloo_timeout: int = 30_000,
) -> None:
    """Make each actor join a group with its rank, and return when all have. Call it from outside them.

    If one is dead or cannot join, this raises its error, and the others are free to join another group.
    """
    if len(actors) != world_size or sorted(ranks) != list(range(world_size)):
        raise ValueError(
            f"A group of {world_size} needs that many actors and each rank from 0 to {world_size - 1} once, "
            f"not {len(actors)} actors with the ranks {list(ranks)}."
        )

    if len(set(actors)) < len(actors) or _own_actor() in actors:
        raise ValueError(
            "An actor would wait for itself. Give each actor once, and create the group from outside them."
        )
    # First, since the others would wait for one that is dead or cannot join.
    checks = [actor.__ray_call__.remote(lambda _: _check_joining(backend, group_name)) for actor in actors]
    checked, rendezvous = aliquot.get(checks)[0], _start_rendezvous()

    def join(actor: object, rank: int) -> None:
        _join(rendezvous, world_size, rank, checked, group_name, gloo_timeout)

    joining = [actor.__ray_call__.remote(join, rank) for actor, rank in zip(actors, ranks, strict=True)]
    try:
        while joining:  # In the order that they end: the others wait for one that failed.
            ended, joining = aliquot.wait(joining)
            aliquot.get(ended)
    finally:
        aliquot.kill(rendezvous)  # This frees any that still wait.


def destroy_collective_group(group_name: str = "default") -> None:
    """Leave a group."""
    _group(group_name)
    del _groups[group_name]


def is_group_initialized(group_name: str = "default") -> bool:
    """Whether this process is in the group."""
    return group_name in _groups


def get_rank(group_name: str = "default") -> int:
    """This process's rank, or -1 if it is not in the group."""
    return _groups[group_name].rank() if group_name in _groups else -1


def get_collective_group_size(group_name: str = "default") -> int:
    """The number of ranks, or -1 if this process is not in the group."""
    return _groups[group_name].size() if group_name in _groups else -1


def allreduce(tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace every rank's tensor with the reduction of them all."""
    options = _options("Allreduce", op=op)
    _group(group_name).allreduce([_written(tensor)], options).wait()


def reduce(tensor: Any, dst_rank: int = 0, group_name: str = "default", op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace `dst_rank`'s tensor with the reduction of them all."""
    group = _group(group_name, dst_rank)
    mine = _written(tensor) if group.rank() == dst_rank else _read(tensor).clone()  # Gloo scribbles on it.
    group.reduce([mine], _options("Reduce", op=op, root=dst_rank)).wait()


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    """Replace every rank's tensor with `src_rank`'s."""
    group = _group(group_name, src_rank)
    mine = _read(tensor) if group.rank() == src_rank else _written(tensor)
    group.broadcast([mine], _options("Broadcast", root=src_rank)).wait()


def allgather(tensor_list: Sequence[Any], tensor: Any, group_name: str = "default") -> None:
    """Fill `tensor_list[i]` with rank i's tensor."""
    group = _group(group_name)
    _check_one_per_rank(tensor_list, group)
    group.allgather([[_written(part) for part in tensor_list]], [_read(tensor)]).wait()


def reducescatter(
    tensor: Any, tensor_list: Sequence[Any], group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    """Fill rank i's tensor with the reduction of every rank's `tensor_list[i]`."""
    group = _group(group_name)
    _check_one_per_rank(tensor_list, group)
    parts = [_read(part) for part in tensor_list]
    group.reduce_scatter([_written(tensor)], [parts], _options("ReduceScatter", op=op)).wait()


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    """Send a tensor to a rank that calls `recv`."""
    _group_with_peer(group_name, dst_rank).send([_read(tensor)], dst_rank, 0).wait()


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    """Fill a tensor from a rank that calls `send`."""
    _group_with_peer(group_name, src_rank).recv([_written(tensor)], src_rank, 0).wait()


def barrier(group_name: str = "default") -> None:
    """Return when every rank has called this."""
    _group(group_name).barrier().wait()


def _distributed() -> Any:
    try:
        import torch.distributed
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("util.collective needs PyTorch: pip install torch", name="torch") from error
    return torch.distributed


def _check_backend(backend: str) -> str:
    name = str(backend).lower().removeprefix("torch_")
    if name not in (Backend.NCCL, Backend.GLOO):
        raise ValueError(f"backend must be 'nccl' or 'gloo', not {backend!r}.")
    if name == Backend.NCCL and not nccl_available():
        raise RuntimeError(
            "This PyTorch was built without NCCL. Pass backend='gloo', or install a CUDA build."
        )
    return name


def _check_joining(backend: str, group_name: str) -> str:
    _distributed()
    if group_name in _groups:
        raise RuntimeError(
            f"This process is already in the group {group_name!r}. Destroy it, or pick another name."
        )
    return _check_backend(backend)


def _check_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise ValueError(f"A group of {world_size} has no rank {rank}. Ranks go from 0 to {world_size - 1}.")


def _check_one_per_rank(tensors: Sequence[Any], group: Any) -> None:
    if len(tensors) != group.size():
        raise ValueError(
            f"tensor_list has {len(tensors)} tensors. Give one for each of the {group.size()} ranks."
        )


def _group(name: str, rank: int = 0) -> Any:
    if name not in _groups:
        raise RuntimeError(f"This process is not in the group {name!r}. Call init_collective_group first.")
    _check_rank(rank, _groups[name].size())
    return _groups[name]


def _group_with_peer(name: str, peer: int) -> Any:
    group = _group(name, peer)
    if peer == group.rank():
        raise RuntimeError(f"Rank {peer} is this process, which would wait for itself. Name another rank.")
    return group


def _options(operation: str, op: ReduceOp | None = None, root: int | None = None) -> Any:
    options = getattr(_distributed(), f"{operation}Options")()
    if op is not None:
        options.reduceOp = getattr(_distributed().ReduceOp, op.name)
    if root is not None:
        options.rootRank = root
    return options


def _read(tensor: Any) -> Any:
    import torch

    if not isinstance(tensor, torch.Tensor):
        tensor = torch.from_numpy(tensor if tensor.flags.writeable else tensor.copy())
    return tensor.contiguous()


def _written(tensor: Any) -> Any:
    import torch

    if not isinstance(tensor, torch.Tensor):
        if not tensor.flags.writeable:
            raise ValueError("The result goes into this array, which is read-only. Pass a copy of it.")
        tensor = torch.from_numpy(tensor)
    if not tensor.is_contiguous():
        raise ValueError("The result goes into this tensor, which is not contiguous. Pass a contiguous one.")
    return tensor


def _own_actor() -> Any | None:
    return aliquot.get_runtime_context().current_actor if current.worker and current.worker.actor else None


def _start_rendezvous(**options: Any) -> Any:
    return aliquot.remote(_Rendezvous).options(num_cpus=0, max_concurrency=1_000_000, **options).remote()


def _join(rendezvous: Any, world_size: int, rank: int, backend: str, name: str, gloo_timeout: int) -> None:
    device = _ranks.own_device() if backend == Backend.NCCL else None
    store = _shared_store(rendezvous, name, rank, world_size, device)
    if backend == Backend.NCCL:
        _groups[name] = _distributed().ProcessGroupNCCL(store, rank, world_size)
    else:
        timeout = timedelta(milliseconds=gloo_timeout)
        _groups[name] = _distributed().ProcessGroupGloo(store, rank, world_size, timeout)


def _shared_store(rendezvous: Any, name: str, rank: int, size: int, device: _ranks.Device | None) -> Any:
    """Rank 0 serves torch's store, and the others learn its address at the rendezvous."""
    tcp_store, timeout = _distributed().TCPStore, timedelta(seconds=_JOIN_TIMEOUT_S)
    store = address = None
    if rank == 0:
        host = aliquot.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = listener.getsockname()[:2]
        store = tcp_store(*address, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
    words = aliquot.get(rendezvous.join.remote(rank, size, (address, device), _own_actor()))
    addresses, devices = zip(*words, strict=True)
    _ranks.refuse_shared_devices(devices, f"the collective group {name!r}")
    if store is None:
        store = tcp_store(*addresses[0], timeout=timedelta(seconds=_CONNECT_TIMEOUT_S))
        store.set_timeout(timeout)
    return store


class _Rendezvous:
    """Waits for every rank, tells each what all have said, and is then ready for a new group of that name."""

    def __init__(self) -> None:
        self._arrived: dict[int, tuple[Any, asyncio.Future[Any]]] = {}
        self._world_size = 0

    async def join(self, rank: int, world_size: int, word: Any, actor: Any | None) -> Any:
        if self._arrived and world_size != self._world_size:
            raise self._fail(
                ValueError(f"Ranks disagree on world_size: {self._world_size} and {world_size}.")
            )
        if rank in self._arrived:
            raise self._fail(ValueError(f"Two processes joined as rank {rank}. Give each its own."))
        self._world_size = world_size
        answer = asyncio.get_running_loop().create_future()
        self._arrived[rank] = (word, answer)
        if len(self._arrived) == world_size:
            arrived, self._arrived = self._arrived, {}
            words = [arrived[each][0] for each in range(world_size)]
            for _, waiting in arrived.values():
                waiting.set_result(words)
        death = [] if actor is None else [asyncio.ensure_future(aliquot.util.actor_death(actor))]
        await asyncio.wait([answer, *death], timeout=_JOIN_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        for watch in death:
            if not watch.cancel() and not answer.done():
                self._fail(RuntimeError(f"Rank {rank} died before the others had joined. {watch.result()}"))
        if not answer.done():
            missing = sorted(set(range(world_size)) - set(self._arrived))
            self._fail(TimeoutError(f"The ranks {missing} did not join within {_JOIN_TIMEOUT_S} s."))
        return answer.result()

    def _fail(self, error: Exception) -> Exception:
        arrived, self._arrived = self._arrived, {}
        for _, waiting in arrived.values():
            waiting.set_exception(error)
        return error
