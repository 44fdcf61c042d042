"""The groups of actors that this process has joined together, so that tensors can pass between them."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from aliquot._api.objects import get
from aliquot._api.services import ActorAddress
from aliquot._client import current
from aliquot.exceptions import RayActorError

_made: dict[str, CommunicatorHandle] = {}


class CommunicatorHandle:
    """What `create_collective_group` returns. It keeps the group's actors alive until it is destroyed.

    Attributes:
        name: The group's name, under which its actors can also use `util.collective`.
        backend: "GLOO" or "NCCL".
    """

    def __init__(self, actors: Sequence[Any], name: str, backend: str) -> None:
        self._actors, self.name, self.backend = list(actors), name, backend
        self._addresses = [_address_of(actor) for actor in actors]

    @property
    def actors(self) -> list[Any]:
        """The actors' handles, in the order of their ranks."""
        return list(self._actors)

    def get_rank(self, actor: Any) -> int:
        """The actor's rank, or -1 if it is not in the group."""
        return self._actors.index(actor) if actor in self._actors else -1


def create_collective_group(
    actors: Sequence[Any], backend: str, name: str | None = None
) -> CommunicatorHandle:
    """Join actors into a group, in which the results of methods with `tensor_transport` pass directly.

    Args:
        actors: Their handles, in the order of their ranks.
        backend: "gloo" for tensors in main memory, or "nccl" for tensors on GPUs.
        name: By default, a random one.

    Returns:
        The group, once every actor has joined.

    Raises:
        ValueError: The backend is unknown, the name is taken, an actor is given twice or is the caller,
            or under NCCL two actors are on one GPU.
        ActorDiedError: One of the actors is dead.
    """
    group = CommunicatorHandle(actors, name or uuid.uuid4().hex, _check_backend(backend))
    if not actors or len(set(actors)) < len(actors):
        raise ValueError(f"A collective group takes one or more actors, each once, not {list(actors)}.")
    if any(each.name == group.name for each in _living()):
        raise ValueError(f"A collective group is already named {name!r}. Destroy it, or choose another name.")
    own = current.worker and current.worker.actor
    if own and any(each.id == own.id for each in group._addresses):
        raise ValueError("An actor cannot create a group that it is in, since it would wait for itself.")
    # The others would wait for one that is dead, or lacks the backend.
    get([each.call("ready", group.backend) for each in group._addresses])
    terms = group.name, group.backend.lower(), len(actors)
    try:
        get([each.call("join_group", *terms, rank) for rank, each in enumerate(group._addresses)])
    except Exception:
        for each in group._addresses:  # Not awaited: one may still be waiting for the one that failed.
            each.call("leave_group", group.name)
        raise
    _made[group.name] = group
    return group


def get_collective_groups(actors: Sequence[Any] = (), backend: str | None = None) -> list[CommunicatorHandle]:
    """The groups that this process created, that have all of these actors, and this backend if given."""
    return groups_with({_address_of(actor).id for actor in actors or ()}, backend and _check_backend(backend))


def destroy_collective_group(group_or_name: CommunicatorHandle | str) -> None:
    """Have a group's actors leave it. Raises ValueError if this process has no such group."""
    name = group_or_name.name if isinstance(group_or_name, CommunicatorHandle) else group_or_name
    if not any(each.name == name for each in _living()):
        raise ValueError(f"This process has created no collective group named {name!r}.")
    for leaving in [each.call("leave_group", name) for each in _made.pop(name)._addresses]:
        with contextlib.suppress(RayActorError):
            get(leaving)


def destroy_all_collective_groups() -> None:
    """Destroy every group that this process created."""
    for group in _living():
        destroy_collective_group(group)


def groups_with(actors: Collection[int], backend: str | None) -> list[CommunicatorHandle]:
    return [
        group
        for group in _living()
        if {each.id for each in group._addresses}.issuperset(actors) and backend in (None, group.backend)
    ]


def _living() -> list[CommunicatorHandle]:
    for name, group in list(_made.items()):
        if group._addresses[0].ref._client.failure is not None:  # Its runtime was shut down.
            del _made[name]
    return list(_made.values())


def _check_backend(backend: str) -> str:
    name = str(backend).upper().removeprefix("TORCH_")
    if name not in ("GLOO", "NCCL"):
        raise ValueError(f"backend must be 'gloo' or 'nccl', not {backend!r}.")
    return name


def _address_of(actor: Any) -> ActorAddress:
    if not hasattr(actor, "_aliquot_interface"):
        raise TypeError(f"A collective group is made of actors' handles, not {actor!r}.")
    return ActorAddress.of(actor._aliquot_ref, actor._aliquot_interface)
