"""The fork server and keepers of one Launch, and the spawns that wait for them.

A spawn is bound to a process only once that process stands ready, so whatever dies before then costs
it nothing but time.
"""

from __future__ import annotations

import asyncio
import shlex
from collections import OrderedDict
from collections.abc import Callable

from aliquot._node.forking.launch import Booting, Launch, start_fork_server
from aliquot._node.machine import linux
from aliquot._node.processes.keeper_link import Exit, KeeperLink, Worker
from aliquot._node.processes.orphans import Orphans
from aliquot._node.processes.output import Outputs
from aliquot._node.processes.server_link import ServerLink

_MOST_FORKING = 8
_MOST_SPARES = 8  # While workers come and go. A quiet pool keeps one.
_QUIET_AFTER = 1.0
IDLE_SECONDS = 10.0  # A fork server with no worker ends after this, unless it is kept warm.
_IDLE_SECONDS_WITH_PRELOADS = 120.0  # They can take many seconds to import again.
_MOST_LOSSES = 3 * _MOST_FORKING  # In a row, of processes that died before they could be used.


class Pool:
    def __init__(
        self,
        entry: str,
        launch: Launch,
        outputs: Outputs,
        orphans: Orphans,
        report: Callable[[int, Exit], None],
        fall_back: Callable[[Launch, list[Worker]], None],
    ) -> None:
        self.kept_warm = False
        self.retiring = False
        self.lifetimes: set[asyncio.Future[None]] = set()  # Of its servers, dead ones with keepers too.
        self._entry = entry
        self._launch = launch
        self._outputs = outputs
        self._orphans = orphans
        self._report = report
        self._fall_back = fall_back
        self._loop = asyncio.get_running_loop()
        self._server: ServerLink | None = None
        self._waiting: OrderedDict[int, Worker] = OrderedDict()
        self._keepers: set[KeeperLink] = set()
        self._forking: set[KeeperLink] = set()
        self._spares: list[KeeperLink] = []
        self._running = 0
        self._wants_spare = False
        self._losses = 0
        self._trim_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def unused(self) -> bool:
        return not (self.lifetimes or self._waiting)

    def warm(self) -> None:
        self.retiring, self.kept_warm, self._wants_spare = False, True, True
        if not self._server:
            self._start_server()
        self._advance()

    def adopt(self, booting: Booting) -> None:
        self._server, self._wants_spare = self._link(booting), True
        self._advance()

    def submit(self, worker: Worker) -> None:
        self._waiting[worker.id] = worker
        self._advance()

    def withdraw(self, worker: Worker, exit: Exit) -> None:
        """End a spawn that has no process yet."""
        if self._waiting.pop(worker.id, None):
            worker.release_request()
            self._loop.call_soon(self._report_unstarted, worker.id, exit)

    def retire(self) -> None:
        self.retiring, self.kept_warm = True, False
        self._advance()

    def spare_ready(self, keeper: KeeperLink) -> None:
        self._forking.discard(keeper)
        self._spares.append(keeper)
        self._advance()
        if len(self._spares) > 1:
            self._trim_later()

    def spare_lost(self, keeper: KeeperLink, failure: str | None) -> None:
        self._forking.discard(keeper)
        if keeper in self._spares:
            self._spares.remove(keeper)
        self._wants_spare = False
        if failure is None:
            self._count_losses(1)
        elif len(self._waiting) > len(self._forking):
            self._fail_newest(failure)
        self._advance()

    def worker_ended(self, keeper: KeeperLink, worker: Worker, exit: Exit) -> None:
        self._running -= 1
        surplus = len(self._spares) + len(self._forking) - len(self._waiting)
        if keeper.usable and keeper.server.serving and surplus < (0 if self.retiring else _MOST_SPARES):
            self._forking.add(keeper)
            keeper.fork_again()
        else:
            keeper.dismiss()
        self._advance()
        self._report(worker.id, exit)

    def keeper_gone(self, keeper: KeeperLink) -> None:
        self._keepers.discard(keeper)

    def _advance(self) -> None:
        while self._waiting and self._spares:
            self._start_oldest()
        if self.retiring and not self._waiting and not self._running:
            self._shut_down()
            return
        self._time_idleness()
        if self._waiting and not self._server:
            self._start_server()
        while self._server and self._server.serving and len(self._forking) < self._forks_wanted():
            try:
                keeper = KeeperLink(self._server, self._outputs, self._orphans, self)
            except OSError as error:
                self._wants_spare = False
                if self._forking or not self._waiting:
                    return  # Those under way bring us back here.
                self._fail_newest(linux.explain(error))
            else:
                self._keepers.add(keeper)
                self._forking.add(keeper)

    def _time_idleness(self) -> None:
        is_idle = self._server is not None and not (self._waiting or self._running or self.kept_warm)
        if is_idle and self._idle_timer is None:
            seconds = _IDLE_SECONDS_WITH_PRELOADS if self._launch.preload else IDLE_SECONDS
            self._idle_timer = self._loop.call_later(seconds, self._shut_down)
        elif not is_idle and self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _forks_wanted(self) -> int:
        spare = self._wants_spare and not self._spares and not self.retiring
        return min(len(self._waiting) + spare, _MOST_FORKING)

    def _start_oldest(self) -> None:
        worker = next(iter(self._waiting.values()))
        keeper = self._spares[0]  # It has had the longest to get ready.
        try:
            started = keeper.start(worker)
        except OSError as error:
            self._fail(worker, linux.explain(error))
            return
        self._spares.pop(0)
        if started:
            del self._waiting[worker.id]
            self._running += 1
            self._losses = 0
            self._wants_spare = True
        else:
            keeper.dismiss()
            self._count_losses(1)

    def _start_server(self) -> None:
        try:
            self._server = self._link(start_fork_server(self._entry, self._launch))
        except (OSError, TypeError, ValueError) as error:
            self._fail_all(_explain_launch_error(self._launch, error))

    def _link(self, booting: Booting) -> ServerLink:
        server = ServerLink(self._launch, booting, self._outputs, self._orphans, self._server_changed)
        self.lifetimes.add(server.lifetime)
        server.lifetime.add_done_callback(self.lifetimes.discard)
        return server

    def _server_changed(self) -> None:
        if (server := self._server) and server.ended:
            self._server = None
            self._dismiss_idle()
            if server.failure and self._launch.fallback:
                waiting, self._waiting = self._waiting, OrderedDict()
                self._fall_back(self._launch, list(waiting.values()))
            elif server.failure:
                self._fail_all(server.failure)
            else:
                self._count_losses(_MOST_FORKING)
        self._advance()

    def _count_losses(self, count: int) -> None:
        self._losses += count
        if self._losses > _MOST_LOSSES:
            self._fail_all(
                "its process was killed again and again before it could begin. "
                "The node may be out of memory; see the kernel's log (dmesg)."
            )

    def _fail(self, worker: Worker, reason: str) -> None:
        self.withdraw(worker, Exit(0, None, None, "", reason))

    def _fail_newest(self, reason: str) -> None:
        self._fail(next(reversed(self._waiting.values())), reason)

    def _fail_all(self, reason: str) -> None:
        self._losses = 0
        for worker in list(self._waiting.values()):
            self._fail(worker, reason)

    def _report_unstarted(self, worker_id: int, exit: Exit) -> None:
        self._advance()
        self._report(worker_id, exit)

    def _trim_later(self) -> None:
        if self._trim_timer:
            self._trim_timer.cancel()
        self._trim_timer = self._loop.call_later(_QUIET_AFTER, self._trim)

    def _trim(self) -> None:
        self._trim_timer = None
        while len(self._spares) > 1:
            self._spares.pop().dismiss()

    def _dismiss_idle(self) -> None:
        for keeper in (*self._spares, *self._forking):
            keeper.dismiss()
        self._spares.clear()
        self._forking.clear()

    def _shut_down(self) -> None:
        self.retiring = self._wants_spare = False
        self._dismiss_idle()
        if self._trim_timer:
            self._trim_timer.cancel()
        if self._server:
            self._server.hang_up()
            self._server = None
        self._time_idleness()


def _explain_launch_error(launch: Launch, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is None:
        return linux.explain(error)
    cause = getattr(error, "strerror", error)
    return f"`{shlex.join(launch.python)}` cannot be run: {cause}. Check py_executable and env_vars."
