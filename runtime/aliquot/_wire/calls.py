"""The frames between a caller and a worker. Each is a tuple that starts with its kind."""

from typing import NamedTuple

from aliquot._core import CALL, DEFINE, FORGET, ITEM, RESULT, RESULTS
from aliquot._wire.payloads import Payload

__all__ = ["CALL", "DEFINE", "FORGET", "ITEM", "RESULT", "RESULTS"]

# To the worker:
#   CALL     call, template, scalar arguments or None, payload of (args, kwargs), inputs
#   DEFINE   template, CallSpec
#   FORGET   id of a function to unload, or 0; every template goes too
LEASE = 4  # lease: the calls that follow belong to it
CANCEL = 5  # call, recursive
CONSUMED = 6  # call, number of its stream's items that were read

# To the caller:
#   RESULT   call, payload, microseconds
#   ITEM     call, position in its stream, payload (kind 8)
#   RESULTS  call, a payload for each return value (kind 9)
FAILED = 7  # call, payload, whether it may be retried or ARGUMENT_LOST
BEGAN = 10  # call: only for one with a timeout

# For compiled graphs. None has a reply.
VALUE = 11  # Either way: graph, (run, slot, payload)
CLOSE_GRAPH = 12  # To the worker: graph
GRAPH_BROKE = 13  # To the caller: graph, failure

SERVICE_PREFIX = "aliquot."  # Of the method in a call to the runtime's own code in an actor.
RUNTIME_GROUP = "aliquot.runtime"  # The concurrency group of those that cannot wait for the actor's calls.

ARGUMENT_LOST = 2  # The call never began. Its caller sends it again once its arguments exist.
STREAMING = -1  # As `num_returns`.
EVERYTHING = 1 << 62  # As a number of items, or of calls.


class CallSpec(NamedTuple):
    """What a worker needs to know, once, about calls of one function or method."""

    name: str
    method: str = ""
    function: Payload = None
    function_id: int = 0
    num_returns: int = 1
    retry_on: Payload = False  # True, or the payload of a tuple of exception classes.
    max_calls: int = 0
    stream_ahead: int = EVERYTHING
    concurrency_group: str = ""
    captures_children: bool = False
    recorded: bool = True
    collects_items: bool = False  # num_returns="dynamic"
    timeout: float = 0.0  # In seconds; 0 for none.
    labels: tuple[tuple[str, str], ...] = ()
    tensor_transport: str = ""  # "gloo" or "nccl"


class CallRecord(NamedTuple):
    """An entry of a worker's board. Times are seconds since the epoch, by its node's clock."""

    id: int
    caller: int  # 0 for an actor's constructor.
    name: str  # Empty with enable_task_events=False.
    start: float
    end: float | None
    failed: bool
