"""The errors that aliquot raises, under Ray's names.

Each can be built as `Class(message)` and pickled. Built with no message, it reads as the first line of
its docstring.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from typing import Any

# These steer loops, generators and the interpreter: raised in the caller, they would end it.
_STEERING = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit)


def _message_attribute() -> functools.cached_property[str]:
    """The message, under a name that Ray gives it. A subclass can still assign to it."""
    return functools.cached_property(lambda error: str(error))


class RayError(Exception):
    """The base of every error that the runtime raises."""

    def __str__(self) -> str:
        return super().__str__() or (type(self).__doc__ or "").partition("\n")[0]


class RayTaskError(RayError):
    """A task or an actor's method raised an exception.

    What `get` raises is also an instance of that exception's class, so `except ValueError` catches a
    remote `ValueError`. `cause` is the exception itself and `traceback_str` its remote traceback.
    """

    def __init__(
        self,
        function_name: str = "",
        traceback_str: str = "",
        cause: BaseException | None = None,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
        actor_repr: str | None = None,
        actor_id: str | None = None,
    ) -> None:
        self.args = (function_name,)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.proctitle = proctitle
        self.pid = pid
        self.ip = ip
        self.actor_repr = actor_repr
        self._actor_id = actor_id

    def __str__(self) -> str:
        if not self.traceback_str:
            return super().__str__()
        facts = {"pid": self.pid, "ip": self.ip, "actor_id": self._actor_id, "repr": self.actor_repr}
        where = ", ".join(f"{key}={value}" for key, value in facts.items() if value)
        return f"{self.function_name}() failed{f' ({where})' if where else ''}\n{self.traceback_str.rstrip()}"

    def as_instanceof_cause(self) -> RayTaskError:
        """Return this error as an instance of its cause's class too, or unchanged where that is unsafe.

        A `KeyboardInterrupt` or an `asyncio.CancelledError` makes it a `TaskCancelledError` instead.
        """
        cause = self.cause
        if cause is None or isinstance(self, type(cause)) or isinstance(cause, _STEERING):
            return self
        if _is_interruption(cause):
            cancelled = _combine(self, TaskCancelledError())
            cancelled.cause = cause
            return cancelled
        try:
            return _combine(self, cause)
        except Exception:  # The class is final, or insists on being built its own way.
            return self


def _is_interruption(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")  # If it is not loaded, the error is not one of its own.
    return isinstance(error, (KeyboardInterrupt, *([asyncio.CancelledError] if asyncio else [])))


@functools.lru_cache(maxsize=256)
def _combined_class(cause_class: Any) -> type[RayTaskError]:
    namespace = {
        "__module__": __name__,
        "__str__": lambda self: str(self._task_error),
        "__reduce_ex__": lambda self, _: (RayTaskError.as_instanceof_cause, (self._task_error,)),
        "__getattr__": lambda self, name: getattr(vars(self).get("cause"), name),
    }
    return type(f"RayTaskError({cause_class.__name__})", (RayTaskError, cause_class), namespace)


def _combine(error: RayTaskError, cause: BaseException) -> RayTaskError:
    cause_class: Any = type(cause)
    cls = _combined_class(cause_class)
    try:
        combined = cls.__new__(cls, *cause.args)
    except TypeError:  # MemoryError's own allocator refuses a class with two bases.
        combined = Exception.__new__(cls)
    vars(combined).update(vars(error) | vars(cause), cause=cause, _task_error=error)
    for base in type(cause).__mro__:  # `args`, `errno` and their like are kept outside the dictionary.
        for name, field in vars(base).items():
            stored = isinstance(field, types.MemberDescriptorType | types.GetSetDescriptorType)
            if stored and not name.startswith("__"):
                with contextlib.suppress(AttributeError, TypeError):
                    field.__set__(combined, field.__get__(cause))
    return combined


class TaskCancelledError(RayError):
    """The call was cancelled."""

    error_message = _message_attribute()

    def __init__(self, *args: object, task_id: Any = None, error_message: str | None = None) -> None:
        super().__init__(*args or filter(None, [error_message]))
        self.task_id = task_id


class TaskTimeoutError(RayError, TimeoutError):
    """The task or the actor's call ran for longer than its `timeout` option allows."""


class WorkerCrashedError(RayError):
    """The worker died while it ran the task."""


class RayActorError(RayError):
    """The actor could not run the call.

    `actor_id` is the actor's id in hexadecimal, and `actor_init_failed` says whether its constructor raised.
    """

    actor_init_failed = preempted = False

    def __init__(
        self,
        message: object = "",
        actor_id: Any = None,
        actor_init_failed: bool = False,
        preempted: bool = False,
        *,
        error_msg: str = "",
        error_message: str = "",
    ) -> None:
        super().__init__(message or error_msg or error_message)
        self.actor_id, self.actor_init_failed, self.preempted = actor_id, actor_init_failed, preempted

    error_msg = _message_attribute()


class ActorDiedError(RayActorError):
    """The actor is dead and will not be restarted."""

    def __init__(self, *args: Any, cause: RayTaskError | None = None, **details: Any) -> None:
        super().__init__(*args or filter(None, [cause]), **details)
        if self.args and isinstance(self.args[0], RayTaskError):  # The error of its constructor.
            self.actor_id, self.actor_init_failed = self.args[0]._actor_id, True


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached now. It may come back, and the call may or may not have run."""


class ActorPlacementGroupRemoved(ActorDiedError):
    """The actor's placement group was removed."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed."""


class TaskUnschedulableError(RayError):
    """The task can never be placed as it asks."""

    error_message = _message_attribute()


class ActorUnschedulableError(RayError):
    """The actor can never be placed as it asks."""

    error_message = _message_attribute()


class ActorAlreadyExistsError(ValueError, RayError):
    """An actor of that name already lives in the namespace."""


class ActorHandleNotFoundError(ValueError, RayError):
    """The handle names an actor that this runtime does not know."""


class PendingCallsLimitExceeded(RayError):
    """The handle already has `max_pending_calls` calls waiting."""


class AsyncioActorExit(RayError):
    """An async actor called `exit_actor`."""


class RuntimeEnvSetupError(RayError):
    """The worker's `runtime_env` could not be set up."""

    error_message = _message_attribute()


class GetTimeoutError(RayError, TimeoutError):
    """The value was not ready in time. The call itself goes on."""


class ObjectRefStreamEndOfStreamError(RayError):
    """The stream has no more items."""


class ObjectStoreFullError(RayError):
    """The object store has no room, and nothing in it can be spilled."""


class OutOfDiskError(RayError):
    """The object store is full, and so is the disk that it spills to."""


class OutOfMemoryError(RayError):
    """The worker was killed because its node ran out of memory."""

    message = _message_attribute()


class ObjectLostError(RayError):
    """The object's value is gone."""


class ObjectFetchTimedOutError(ObjectLostError):
    """The node that holds the object did not deliver it in time."""


class ObjectFreedError(ObjectLostError):
    """The object was freed."""


class OwnerDiedError(ObjectLostError):
    """The process that was waiting for the object's value died before it arrived."""


class ObjectReconstructionFailedError(ObjectLostError):
    """The object was lost and could not be computed again."""


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """The object was freed while a reference to it remained."""


class NodeDiedError(WorkerCrashedError):
    """The node that ran the task was lost, and its worker with it."""

    message = _message_attribute()


class LocalRayletDiedError(RayError):
    """This machine's agent died."""


class RaySystemError(RayError):
    """The runtime itself failed."""


class RpcError(RayError):
    """A connection inside the runtime failed."""

    message = _message_attribute()

    def __init__(self, message: str = "", rpc_code: int | None = None) -> None:
        super().__init__(message)
        self.rpc_code = rpc_code


class AuthenticationError(RayError, ConnectionError):
    """The two ends of a connection do not share the cluster's token."""


class UserCodeException(RayError):
    """The failure was in user code."""


class UnserializableException(RayError):
    """A remote exception could not be rebuilt in this process."""


class CrossLanguageError(RayError):
    """Never raised: every worker runs Python."""


class RayChannelError(RaySystemError):
    """The compiled graph was torn down."""


class RayChannelTimeoutError(RayChannelError, GetTimeoutError):
    """An output of a compiled graph was not ready in time."""


class RayCgraphCapacityExceeded(RaySystemError):
    """The compiled graph already has `_max_inflight_executions` unfinished runs."""
