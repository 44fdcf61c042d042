"""What the libraries ask about objects. This module is Ray's `core_worker`."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from types import GeneratorType, SimpleNamespace
from typing import Any, NamedTuple

from aliquot._client import current
from aliquot._core import ObjectRef
from aliquot._wire import queries
from aliquot._wire.payloads import inline_size

# The references that Ray Data watches, which are those to its blocks, with the bytes that each has inline.
_inline_sizes: dict[int, int] = {}


def add_object_out_of_scope_callback(ref: ObjectRef[Any], callback: Callable[[bytes], object]) -> bool:
    """Call back, with the object's id, once no process and no unfinished call holds the object."""
    client, id, name = ref._client, ref._id, ref.binary()
    awaiting, _inline_sizes[id] = client.awaiting, inline_size(ref._payload)

    def ask_controller() -> None:
        _inline_sizes.pop(id, None)
        freed = client.requests.ask(queries.ObjectFreed(id))
        if not freed._done:  # Or the runtime is gone, and nobody counts any more.
            awaiting.on_ready(freed, lambda _: callback(name))

    weakref.finalize(ref, partial(client.connection.defer, ask_controller)).atexit = False
    return True


def get_local_memory_store_bytes_used() -> int:
    """The bytes of Data's blocks that are small enough to lie in this process, and not in the store."""
    return sum(list(_inline_sizes.values()))


def get_disable_job_level_lineage_reconstruction() -> bool:
    """If so, Data computes lost blocks again by itself."""
    return current.client().lineage.limit == 0


def get_local_ongoing_lineage_reconstruction_tasks() -> list[tuple[SimpleNamespace, int]]:
    """The tasks that this process runs again for lost objects: their labels, and how many have those."""
    client = current.client()
    with client.lock:
        counts = Counter(each.run.template.spec.labels for each in client.lineage.reruns.values() if each.run)
    return [(SimpleNamespace(labels=dict(labels)), count) for labels, count in counts.items()]


class StreamingGeneratorStats(NamedTuple):
    object_creation_dur_s: float


def with_stats(items: Iterable[object]) -> Iterable[object]:
    """Each `yield` in one of Data's tasks must return how long the item took to store."""
    frame = items.gi_frame if isinstance(items, GeneratorType) else None
    is_datas = frame is not None and frame.f_globals.get("__name__", "").startswith("ray.data.")
    return _timed(items) if is_datas else items  # type: ignore[arg-type]


def _timed(items: Generator[object, StreamingGeneratorStats | None, None]) -> Iterable[object]:
    stats, began = None, 0.0

    def advance() -> object:  # No variable may keep an item while the next is made.
        nonlocal began
        item, began = items.send(stats), time.perf_counter()
        return item

    with closing(items):
        while True:
            try:
                yield advance()
            except StopIteration:
                return
            stats = StreamingGeneratorStats(time.perf_counter() - began)
