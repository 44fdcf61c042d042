"""The priority of each request, and each pool's list of the holders that can be preempted."""

from aliquot._control.state.records import Actor, Group, Lane, Request, Worker
from aliquot._wire.specs import GroupSpec, Needs

Holder = Worker | Group


def terms_of(request: Request) -> Needs | GroupSpec:
    """Where its `priority`, `preemptible` and `grace_period` are."""
    if isinstance(request, Group):
        return request.spec
    assert isinstance(request, Lane | Actor)
    return request.spec.needs


def may_be_preempted(request: Request) -> bool:
    """By itself, or with a group that it is in."""
    outer = request.pool.group
    return terms_of(request).preemptible or (outer is not None and may_be_preempted(outer))


def add_holder(request: Request, holder: Holder) -> None:
    terms = terms_of(request)
    if terms.preemptible:
        request.pool.preemptible.setdefault(terms.priority, {})[holder] = max(0.0, terms.grace_period)


def remove_holder(request: Request, holder: Holder) -> None:
    """Call when it has given its share back. Until then it stays listed, even if it was preempted."""
    levels = request.pool.preemptible
    if levels and holder in levels.get(priority := terms_of(request).priority, ()):
        del levels[priority][holder]
        if not levels[priority]:
            del levels[priority]


def is_leaving(holder: Holder) -> bool:
    return (holder.vacating or holder.inside.removed) if isinstance(holder, Group) else holder.ending
