"""Actors: what `@remote` makes of a class, and the functions that act on one."""

from aliquot._api.calls.actors import (
    ActorClass,
    ActorClassInheritanceException,
    exit_actor,
    get_actor,
    method,
)
from aliquot._api.calls.handles import ActorHandle, ActorMethod, ActorProxy, kill
from aliquot._api.public import publish

__all__ = [
    "ActorClass",
    "ActorClassInheritanceException",
    "ActorHandle",
    "ActorMethod",
    "ActorProxy",
    "exit_actor",
    "get_actor",
    "kill",
    "method",
]

publish(__name__, ActorClass, ActorClassInheritanceException, ActorHandle, ActorMethod)
