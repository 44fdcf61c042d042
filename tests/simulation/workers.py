"""A model of a worker's serving side. The calls that it makes go through the real calling side."""

from collections import deque
from dataclasses import dataclass

from aliquot._client.shell import generator
from aliquot._wire import calls, messages, queries
from aliquot._wire.calls import CallSpec
from aliquot._wire.payloads import PICKLED, RAISED, STORED, cancellation, failure, references_in
from aliquot._wire.specs import Identity
from tests.simulation.audits import reachable
from tests.simulation.callers import Caller, payload_of
from tests.simulation.invocations import Reader
from tests.simulation.violations import require

DEEPEST = 3


@dataclass(eq=False, slots=True)
class Received:
    connection: object
    id: int
    spec: CallSpec
    lease: int
    carried: list  # The ids inside its arguments.
    inputs: list  # The payloads of those that were references.
    begun: bool = False
    cancelled: bool = False
    consumed: int = 0


class Worker(Caller):
    """Takes one step for each `wake`. What takes time waits in `world.sleepers`.

    The running call is a generator, which yields the condition on which it can go on.
    """

    def __init__(self, world, agent, id, driver, is_actor):
        super().__init__(world, agent, id, driver)
        self.is_actor = is_actor
        self.start(Identity(id, id, 0, "", b"", agent.spec.id))
        self.booted = self.retiring = self.blocked = self.contended = self.waited = self.is_awake = False
        self.callers, self.ready = [], deque()
        self.lease, self.newest_lease, self.has_gpu = 0, 0, False
        self.board_lease, self.board_started, self.board_open = 0, 0, False
        self.journal = []  # Its latest replies, which its agent passes on if it dies.
        self.running = self.invocation = self.can_go_on = None
        self.latest_calls = {}
        self.birth, self.is_constructed = None, False

    def wake(self, _=None):
        if self.alive and not self.is_awake:
            self.is_awake = True
            self.steps.send(self.step)

    def step(self):
        self.is_awake = False
        if not self.booted:
            self._boot()
        elif self.running:
            self._go_on()
        elif self.retiring:
            if not self.unfinished:
                self.report_exactly()
                self.agent.reap(self.id)
        elif not self.is_actor:
            self._take_next_task()
        elif self.birth and not self.is_constructed:
            self._construct()
        elif self.is_constructed and self.ready and not self.blocked:
            self._begin(self.ready.popleft())

    def stop(self, abruptly):
        super().stop(abruptly)
        self.running = self.can_go_on = None
        for connection in self.callers:
            if abruptly:
                connection.cut()
            else:
                connection.reply(None)

    def close_board(self, lease):
        if lease != self.board_lease:
            return -1
        self.board_open = False
        return self.board_started

    def block(self):
        if self.unfinished and not self.blocked:
            if self.running and self.lease:
                self.send(messages.TakeBack(self.lease))
            self.blocked = True
            self.send(messages.Blocked(self.lease, True))

    def end_for_good(self, reason):
        self.send(messages.Ending(failure("ActorDiedError", reason)))
        self.agent.reap(self.id)

    def finish(self, invocation):
        super().finish(invocation)
        if not self.unfinished:
            if self.blocked:
                self.blocked = False
                self.send(messages.Blocked(self.lease, False))
            self.wake()

    def on_BeginLease(self, message):
        self.lease = self.newest_lease = message.lease
        self.has_gpu = bool(message.grant.gpus)
        self.contended = self.waited = False
        self.wake()

    def on_EndLease(self, message):
        if message.lease == self.lease:
            self.contended = True
            self.wake()

    def on_Retire(self, message):
        self.retiring = True
        self.wake()

    on_Preempt = on_Retire

    def on_BecomeActor(self, message):
        self.birth = message
        self.wake()

    def on_frame(self, connection, frame):
        match frame:
            case None:
                for call in list(connection.unanswered.values()):
                    if call.spec.num_returns == calls.STREAMING:
                        self._cancel(call)
            case (calls.LEASE, lease):
                connection.lease = lease
            case (calls.DEFINE, template, fields):
                connection.specs[template] = CallSpec(*fields)
            case (calls.CALL, id, template, _, packed, inputs):
                payloads = [packed, *(payload for _, payload in inputs or ())]
                carried = [id for payload in payloads for id in references_in(payload)]
                spec = connection.specs[template]
                call = Received(connection, id, spec, connection.lease, carried, payloads[1:])
                connection.unanswered[id] = call
                self.ready.append(call)
            case (calls.CANCEL, id, _) if id in connection.unanswered:
                self._cancel(connection.unanswered[id])
            case (calls.CONSUMED, id, count) if id in connection.unanswered:
                connection.unanswered[id].consumed = count
        self.wake()

    def _boot(self):
        self.booted = True
        self.world.stillborn.discard(self.id)
        self.send(messages.Started(self.id))
        if self.world.random() < self.world.program.mishap:
            self.end_for_good("its environment could not be set up")
        self.wake()

    def _construct(self):
        if self.world.random() < self.world.program.mishap:
            self.end_for_good("its constructor raised an error")
        else:
            self.is_constructed = True
            self.send(messages.Constructed())
            self.wake()

    def _take_next_task(self):
        call = next((call for call in self.ready if call.lease <= self.newest_lease), None)
        if self.lease and self.contended and self.board_started and self.world.random() < 0.7:
            self._end_lease(self.lease)
            self.wake()
        elif call is not None:
            self.ready.remove(call)
            if self.board_open and self.board_lease == call.lease:
                self.board_started, self.waited = self.board_started + 1, False
                self._begin(call)
            else:  # Its caller takes it back.
                if call.connection.unanswered.get(call.id) is call:
                    del call.connection.unanswered[call.id]
                self.wake()
        elif self.lease and self.board_open and not self.waited:
            self.waited = True
            self.world.sleepers[self] = None
        elif self.lease:
            self._end_lease(self.lease)

    def _end_lease(self, lease, spent=False):
        if lease == self.lease:
            self.lease = 0
        started = self.close_board(lease)
        if started >= 0 or spent:
            self.send(messages.LeaseDone(lease, started, spent))

    def _cancel(self, call):
        call.cancelled = True
        if not call.begun:
            self._answer(call, calls.FAILED, cancellation(call.spec.name), False)

    def _begin(self, call):
        call.begun = True
        self.running = self._run(call)
        self._advance()

    def _go_on(self):
        if not self.blocked and self not in self.world.sleepers and self.can_go_on():
            self._advance()

    def _advance(self):
        self.can_go_on = next(self.running, None)
        if self.can_go_on is None:
            self.running = self.invocation = None
        self.wake()

    def _run(self, call):
        world, caller = self.world, call.connection.caller
        invocation = self.invocation = caller.unfinished.get(call.id)
        require(invocation or call.cancelled or call.connection.caller_is_gone, "a call ran after its end")
        is_given_back = world.losses.gives_back(self, call)
        if invocation and not call.cancelled and not is_given_back:
            invocation.begin(self)
            self.depth = invocation.depth
            yield from self._take_arguments(call, invocation)
            if call.spec.timeout:
                world.precedence.began(invocation, self)
                call.connection.reply((calls.BEGAN, call.id, None))
            if invocation.depth < DEEPEST and world.random() < world.program.nesting:
                world.program.submit(self, most=2)
            if world.random() < world.program.long_tasks:
                world.sleepers[self] = None
            yield _at_once
            yield from self._stream(call, invocation.items)
        if call.cancelled or not invocation:
            self._answer(call, calls.FAILED, cancellation(call.spec.name), False)
        elif is_given_back:
            self._answer(call, calls.FAILED, None, calls.ARGUMENT_LOST)
        elif world.random() < 0.05:
            self._answer(call, calls.FAILED, (RAISED, (PICKLED, b"", ()), ()), not self.birth)
        else:
            yield from self._return(call, invocation)
        if call.spec.max_calls:
            self.retiring = True
            self._end_lease(call.lease, spent=True)

    def _take_arguments(self, call, invocation):
        refs = [self.client.references.adopt(id) for id in call.carried]
        if not refs:
            return
        yield from self._await(self.ask(queries.Barrier()))
        if call.connection.caller_is_gone:
            return
        for ref in refs:
            require(
                ref._id in self.world.controller.state.objects, "an argument was freed before its call ran"
            )
        if invocation.stream_argument:
            Reader(self, generator._follow(*refs), *invocation.stream_argument)
        elif self.world.random() < 0.5:
            self.keep(refs[0])

    def _stream(self, call, length):
        for position in range(length):
            if call.cancelled:
                return
            self._reply(call, (calls.ITEM, call.id, position, position))
            sent = position + 1
            if self.world.random() < 0.2:
                self.world.sleepers[self] = None
            yield lambda sent=sent: call.cancelled or sent - call.consumed < call.spec.stream_ahead

    def _return(self, call, invocation):
        """The references in a result are held in the caller's name before it hears of them."""
        caller, chance = call.connection.caller, self.world.random()
        payload, refs = call.id, []
        if call.spec.num_returns == calls.STREAMING:
            payload = None
        elif self.world.losses.is_large(call, chance):
            refs = [self.world.program.seal(self)]
            payload = STORED, (refs[0]._id, self.agent.spec.id, 1 << 20), (refs[0]._id,)
        elif chance < 0.3 and (refs := self._some_result(call)):
            self.client.references.share(refs[0])
            payload = payload_of(refs)
        if refs:
            self.send(messages.Hold(references_in(payload), caller.id))
            caller.promised.update(references_in(payload))
            yield from self._await(self.ask(queries.Barrier()))
        invocation.outcome = payload
        if call.spec.num_returns > 1:
            self._answer(call, calls.RESULTS, (payload, None), journalled=not refs)
        else:
            microseconds = self.world.program.pick((10, 10, 500, 100_000))
            self._answer(call, calls.RESULT, payload, microseconds, journalled=not refs)

    def _some_result(self, call):
        """Never one that leads back to the call's own result, since counting cannot free a cycle."""
        state = self.world.controller.state
        return [
            ref for ref in self.world.program.some_refs(self) if call.id not in reachable(state, [ref._id])
        ]

    def _await(self, ref):
        self.then(ref, self.wake)
        yield lambda: ref._done

    def _answer(self, call, kind, *fields, journalled=True):
        if call.connection.unanswered.get(call.id) is call:
            del call.connection.unanswered[call.id]
            self._reply(call, (kind, call.id, *fields), journalled and kind != calls.FAILED)

    def _reply(self, call, frame, journalled=True):
        call.connection.reply(frame)
        self.journal = [*self.journal[-1:], frame] if journalled else []


def _at_once():
    return True
