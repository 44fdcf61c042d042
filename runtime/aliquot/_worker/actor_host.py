"""A worker that is one actor, from its constructor to its exit."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aliquot._api.calls.methods import Interface
from aliquot._client import current
from aliquot._client.client import Client
from aliquot._core import Board, Received, Target
from aliquot._store import errors
from aliquot._wire import messages
from aliquot._wire.calls import RUNTIME_GROUP, SERVICE_PREFIX
from aliquot._wire.payloads import failure
from aliquot._wording import printable
from aliquot._worker import actor_loop, title
from aliquot._worker.async_calls import EventLoopGroup
from aliquot._worker.threaded_calls import ThreadGroup
from aliquot._worker.worker import Worker

LONGEST_REPR = 200  # Of an actor, in its errors and before its output. A dataclass's can hold a whole model.
POLL_SECONDS = 0.01  # How often a preempted actor looks whether its calls have ended.

Accept = Callable[[list[Received]], None]  # Gives calls to one concurrency group.


class ActorHost(Worker):
    quiet_wait = 1.0  # An actor lends nothing; the controller only uses this to explain a stall.

    def __init__(self, client: Client, board: Board) -> None:
        super().__init__(client, board)
        self.instance: Any = None
        self._to_construct: messages.BecomeActor | None = None
        self._groups: dict[str, Accept] | None = None  # None while calls run on the main thread, or wait.
        self._main_loop: EventLoopGroup | None = None
        client.handlers[messages.BecomeActor] = self._on_become_actor

    def serve(self) -> None:
        self._wait_until(lambda: self._to_construct is not None)
        spec = self.actor
        assert spec is not None
        title.show(self.board, self.title_prefix, spec.class_name)
        try:
            if spec.is_async:
                self._serve_on_loops(spec.max_concurrency, spec.concurrency_groups)
            elif not self._construct():
                return
            elif spec.max_concurrency > 1:
                self._open(self._thread_groups({"": spec.max_concurrency, **spec.concurrency_groups}))
                self._wait_until(lambda: self.retiring)
            else:
                if spec.concurrency_groups:  # Only on the main thread can a method set a signal handler.
                    self._open({"": super().accept, **self._thread_groups(spec.concurrency_groups)})
                self._serve_in_order()
        except SystemExit:
            if not self.exiting:
                raise
        self._shut_down()

    def load(self, target: Target) -> Callable[..., Any]:
        name = target.spec.method
        if name == "__ray_call__":
            return lambda function, /, *args, **kwargs: function(self.instance, *args, **kwargs)
        if name == "__ray_ready__":
            return lambda: True
        if name == "__ray_terminate__":
            return partial(self.exit, "__ray_terminate__ was called")
        if name.startswith(SERVICE_PREFIX):
            from aliquot._worker.services import Services  # Few actors need them.

            return getattr(Services(self, self._start_runtime_thread), name.removeprefix(SERVICE_PREFIX))
        declared: Any = inspect.getattr_static(type(self.instance), name, None)
        if hasattr(declared, "__get__"):  # An attribute of the same name does not hide a method.
            return declared.__get__(self.instance, type(self.instance))
        return getattr(self.instance, name)

    def function_name(self, target: Target) -> str:
        cls = type(self.instance)
        return f"{cls.__module__}.{cls.__name__}.{target.spec.method}"

    def keep_tensors(self, value: object, backend: str) -> object:
        from aliquot._worker.tensor_transport import keep_tensors

        assert self.actor is not None
        return keep_tensors(self.client, self.actor, value, backend)

    def capture(self, error: BaseException, name: str) -> object:
        assert self.actor is not None
        host, id = self.client.identity.host, f"{self.actor.id:016x}"
        return errors.capture(error, name, ip=host, actor_id=id, actor_repr=self._own_repr())

    def accept(self, arrived: list[Received]) -> None:
        if self._groups is None:
            super().accept(arrived)
        elif len(self._groups) == 1:
            self._groups[""](arrived)
        else:
            for call in arrived:
                self._groups.get(call.target.spec.concurrency_group, self._groups[""])([call])

    def exit(self, reason: str) -> None:
        """End the actor for good, even if user code swallows the exception that follows."""
        with self.client.lock:
            if not self.exiting:
                self.exiting = True
                self.client.poller.flush()
                self._end(reason)
                self._on_retire(messages.Retire())

    def _on_retire(self, message: messages.Retire) -> None:
        super()._on_retire(message)
        if self._main_loop is not None:
            self._main_loop.stop()

    def _on_become_actor(self, message: messages.BecomeActor) -> None:
        self._to_construct, self.actor = message, message.spec
        self.keeps_order = Interface(*message.spec.interface).ordered
        self.grant, self.restarts = message.grant, message.restarts
        if message.spec.captures_children:
            current.context = current.Context(self.client, message.grant.group)
        self.news.wake()

    def _construct(self) -> bool:
        with self._constructing() as unpack:
            cls, args, kwargs = unpack()
            self.instance = cls(*args, **kwargs)
        return self.instance is not None

    async def _construct_on_loop(self) -> bool:
        with self._constructing() as unpack:
            cls, args, kwargs = unpack()
            if inspect.iscoroutinefunction(cls.__init__):
                instance = cls.__new__(cls, *args, **kwargs)
                await instance.__init__(*args, **kwargs)
            else:
                instance = cls(*args, **kwargs)
            self.instance = instance
        return self.instance is not None

    @contextlib.contextmanager
    def _constructing(self) -> Iterator[Callable[[], tuple[Any, list[Any], dict[str, Any]]]]:
        """Tell the controller how the block ends. It is given a way to load the class and its arguments."""
        assert self._to_construct is not None
        spec, inputs, load = self._to_construct.spec, self._to_construct.inputs, self.client.values.unpack
        self._to_construct = None

        def unpack() -> tuple[Any, list[Any], dict[str, Any]]:
            cls, (args, kwargs) = load(spec.cls), load(spec.arguments)
            return cls, self.fill_in(args, kwargs, inputs), kwargs

        name = f"{spec.class_name}.__init__"
        label = name if Interface(*spec.interface).recorded else ""
        slot = self.board.begin(spec.id, 0, label.encode(errors="replace"))
        try:
            yield unpack
        except (SystemExit, GeneratorExit):
            raise
        except BaseException as error:
            self.board.end(slot, True)
            if not self.exiting:
                described = errors.restore(self.capture(error, name))
                print(described, file=sys.stderr, flush=True)  # The program may never call this actor.
                self._end(f"its constructor raised an error.\n{described}", actor_init_failed=True)
        else:
            self.board.end(slot, False)
            self.client.send(messages.Constructed(self._own_repr()))

    def _own_repr(self) -> str:
        """Empty unless the class has a `__repr__` that works."""
        if self.instance is not None and type(self.instance).__repr__ is not object.__repr__:
            with contextlib.suppress(Exception):
                return printable(repr(self.instance)[:LONGEST_REPR])
        return ""

    def _serve_in_order(self) -> None:
        ready, news, wait = self.ready, self.news, self.client.poller.wait
        while not self.retiring:
            news.missing = 1
            if ready:
                call = self.main_call = ready.popleft()
                self.run(call)
                self.main_call = None
            elif not self.retiring:
                wait(news)

    def _thread_groups(self, sizes: dict[str, int]) -> dict[str, Accept]:
        return {name: ThreadGroup(self, name, size).accept for name, size in sizes.items()}

    def _start_runtime_thread(self) -> None:
        with self.client.lock:
            groups = self._groups or {"": super().accept}
            self._groups = self._thread_groups({RUNTIME_GROUP: 1}) | groups

    def _serve_on_loops(self, size: int, others: dict[str, int]) -> None:
        main = EventLoopGroup(self, size, *actor_loop.new_main_loop(self.client))

        async def begin() -> None:
            if not await self._construct_on_loop():
                main.stop()
                return
            main.context = contextvars.copy_context()
            groups = {
                name: EventLoopGroup(self, limit, actor_loop.new_loop()).run_on_thread(name).accept
                for name, limit in others.items()
            }
            self._open({"": main.accept, **groups})

        with self.client.lock:
            self._main_loop = main
            if self.retiring:
                return
        main.run(begin())

    def _open(self, groups: dict[str, Accept]) -> None:
        with self.client.lock:
            self._groups, early = groups, list(self.ready)
            self.ready.clear()
            self.accept(early)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self.news.missing = 1
        while not condition():
            self.client.poller.wait(self.news)
            self.news.missing = 1

    def _end(self, reason: str, **attributes: bool) -> None:
        assert self.actor is not None
        id, stop = f"{self.actor.id:016x}", "" if "\n" in reason else "."
        text = f"The actor {self.actor.class_name} ({id}) died: {reason}{stop}"
        self.client.send(messages.Ending(failure("ActorDiedError", text, actor_id=id, **attributes)))

    def _finish_running_calls(self) -> None:
        async def wait_on_loop() -> None:
            while self._is_in_a_call():
                await asyncio.sleep(POLL_SECONDS)

        if self._main_loop is not None:
            self._main_loop.finish_with(wait_on_loop())
        while self._is_in_a_call():
            time.sleep(POLL_SECONDS)

    def _is_in_a_call(self) -> bool:
        """Once it is not, nothing more is answered: a thread may have been just about to begin one."""
        with self.client.lock:
            if any(call.begun for caller in self.callers for call in list(caller.unanswered.values())):
                return not self.exiting
            for caller in self.callers:
                self.client.lock.keep(list(caller.unanswered.values()))
                caller.unanswered.clear()
        return False

    def _shut_down(self) -> None:
        if self.preemption_deadline is not None:
            self._finish_running_calls()
        try:
            hook = getattr(self.instance, "__ray_shutdown__", None)
            if self._main_loop is not None and inspect.iscoroutinefunction(hook):
                self._main_loop.finish_with(hook())
            elif hook is not None:
                hook()
        except Exception:
            traceback.print_exc()
        with self.client.lock:
            for stage in list(self.stages.values()):
                stage.close()
            for caller in self.callers:
                self.client.lock.keep(list(caller.targets.values()))
                # The old ones hold its methods. Calls that still arrive wait for the next process.
                caller.targets.update({number: Target(each.spec) for number, each in caller.targets.items()})
            self._groups = None
        hook = self.instance = self.main_call = None  # Its __del__ runs now.
        if not self.exiting:
            self.finish_own_calls()
