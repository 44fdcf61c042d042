"""Remembers the tasks whose large results lie on other nodes, and runs them again if a node is lost.

A lost blob's id is never filled again. The new run gives a new payload, which the controller hands to
whoever asks for the old one. Everything here needs the lock.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from functools import partial

from aliquot._client.state.actor_lane import ActorLane
from aliquot._client.state.inputs import Inputs
from aliquot._client.state.lanes import CallLane
from aliquot._client.state.links import Links
from aliquot._client.state.ports import Ports
from aliquot._client.state.references import Contained, Ref, References, mark_seen
from aliquot._client.state.requests import Requests
from aliquot._client.state.routes import Routes
from aliquot._client.state.streams import Stream
from aliquot._client.state.task_lane import TaskLane
from aliquot._core import Call, Lock
from aliquot._wire import calls, messages, queries
from aliquot._wire.payloads import Payload, blob_in, failure, inline_size, references_in
from aliquot._wire.specs import TaskSpec
from aliquot.exceptions import PendingCallsLimitExceeded

LIMIT_VARIABLE = "ALIQUOT_LINEAGE_BYTES"
DEFAULT_LIMIT = 256 << 20
_RECIPE_BYTES = 1024  # About what one takes here, apart from its function and arguments.
_USED_UP = "It has used up its retries."

OnResult = Callable[[Ref], object]


def limit_in(environ: Mapping[str, str]) -> int:
    setting = environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT)
    if not setting.isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} is {setting!r}. Set a whole number of bytes, or 0 for none.")
    return int(setting)


class _Task:
    """What it takes to make a call again. It holds no reference, so it keeps no object or actor alive."""

    __slots__ = ("arguments", "inputs", "packed", "route", "template")

    def __init__(self, call: Call) -> None:
        self.route = _route_of(call.lane)
        self.template, self.arguments, self.packed = call.template, call.arguments, call.packed
        self.inputs = call.inputs or ()

    def payloads(self) -> list[Payload]:
        return [self.template.spec.function, self.packed, *(payload for _, payload in self.inputs)]

    def nested(self) -> set[int]:
        """The references inside its arguments, as in a list."""
        arguments = self.payloads()[1:]
        blobs = {blob for blob, _, _ in filter(None, map(blob_in, arguments))}
        return {id for payload in arguments for id in references_in(payload)} - blobs

    def size(self) -> int:
        return _RECIPE_BYTES + sum(map(inline_size, (*self.payloads(), *(self.arguments or ()))))


class _Recipe:
    """A task's place in the lineage. It lasts while one of its results, or a later recipe, may need it."""

    __slots__ = ("blobs", "call", "dependents", "retries", "run", "seen", "sources", "task", "wanted")

    def __init__(self, call: Call, task: _Task) -> None:
        self.call, self.retries = call.id, call.retries
        self.task: _Task | None = task  # None once it is forgotten.
        self.blobs: set[int] = set()  # Its results that still exist, lost or not.
        self.sources: dict[int, _Result] = {}  # For each large argument that another recipe made.
        self.dependents = 0
        self.run: Call | None = None
        self.seen = 0  # How many items that run has streamed.
        self.wanted: dict[int, list[OnResult]] = {}  # By position among its results.


_Result = tuple[_Recipe, int]


class _Items(Stream):
    """Passes on each item of a generator that runs again, and keeps none."""

    def __init__(
        self, lock: Lock, references: References, completed: Ref, on_item: Callable[[int, Ref], None]
    ) -> None:
        super().__init__(lock, references, completed)
        self._on_item = on_item

    def add(self, position: int, payload: Payload, contained: Contained) -> None:
        if not self.completed._done:
            self._on_item(position, _settled(self._references, payload, contained))


class Lineage:
    def __init__(
        self,
        ports: Ports,
        requests: Requests,
        references: References,
        links: Links,
        routes: Routes,
        inputs: Inputs,
        node: str,
    ) -> None:
        self._ports, self._requests, self._references = ports, requests, references
        self._links, self._routes, self._inputs, self._node = links, routes, inputs, node
        self.limit = DEFAULT_LIMIT
        self.size = 0
        self._recipes: OrderedDict[int, _Recipe] = OrderedDict()  # By call, oldest first.
        self._results: dict[int, _Result] = {}  # By blob.
        self.reruns: dict[int, _Recipe] = {}  # By the id of the call that is under way.
        # Arguments that could not be had again, oldest first, and how many recipes use each.
        self._kept: OrderedDict[int, tuple[Ref, int]] = OrderedDict()
        self._uses: Counter[int] = Counter()

    def note_result(self, call: Call, position: int, payload: Payload) -> None:
        """Call before the call ends. A blob on this process's own node cannot be lost without it."""
        found = blob_in(payload)
        if found is None or found[1] == self._node:
            return
        blob, name = found[0], call.template.spec.name
        recipe = self.reruns.get(call.id) or self._recipes.get(call.id)
        refusal = "" if recipe else _refusal(call)
        if recipe is None and not refusal:
            recipe = self._record(call, _Task(call))
        if recipe is not None and recipe.task is not None:
            recipe.blobs.add(blob)
            self._results[blob] = recipe, position
        self._ports.post(messages.Made(blob, name, recipe.call if recipe else call.id, refusal))
        self._keep_within_limit()

    def resubmit(self, call: Call) -> None:
        """A worker found one of the call's arguments lost, and has given it back. No retry is spent."""
        if call.cancelled:
            call.lane.requeue([call])
        else:
            recipe = self.reruns.get(call.id)
            self._submit(call, recipe.sources if recipe else {})

    def on_remake(self, message: messages.Remake) -> None:
        spent: set[_Recipe] = set()
        for blob in message.blobs:
            recipe, position = self._results.get(blob, (None, 0))
            if recipe is None:
                self._ports.send(messages.Remade(blob, _forgotten()))
            elif recipe.run is None and recipe not in spent and not recipe.retries:
                self._ports.send(messages.Remade(blob, _cannot(_USED_UP)))
            else:
                if recipe.run is None and recipe not in spent:
                    recipe.retries -= recipe.retries > 0
                    spent.add(recipe)
                self._want(recipe, position, partial(self._publish, blob))

    def on_unneeded(self, message: messages.Unneeded) -> None:
        if result := self._results.pop(message.blob, None):
            result[0].blobs.remove(message.blob)
            self._release([result[0]])

    # Running a task again.

    def _want(self, recipe: _Recipe, position: int, on_result: OnResult) -> None:
        if recipe.run is not None and position < recipe.seen:
            self._stop(recipe)
        recipe.wanted.setdefault(position, []).append(on_result)
        if recipe.run is None and recipe.task is None:
            self._fail_wanted(recipe, _settled(self._references, _forgotten()))
        elif recipe.run is None and recipe.task is not None:
            self._rerun(recipe, recipe.task)

    def _rerun(self, recipe: _Recipe, task: _Task) -> None:
        references, spec = self._references, task.template.spec
        streams = spec.num_returns == calls.STREAMING
        template = self._routes.template(spec._replace(stream_ahead=calls.EVERYTHING), task.template.retries)
        id = self._requests.ids.take(max(spec.num_returns, 1))
        call = recipe.run = Call(id, template, self._lane_for(task.route))
        call.arguments, call.packed, call.inputs = task.arguments, task.packed, task.inputs
        call.retries, recipe.seen, self.reruns[id] = recipe.retries, 0, recipe
        call.pins = [references.adopt(each) for payload in task.payloads() for each in references_in(payload)]
        refs = [references.new(id + position) for position in range(max(spec.num_returns, 1))]
        for position, ref in enumerate(refs):
            ref._call = call
            if not streams:
                ref._listen(partial(self._deliver, recipe, id, position))
        refs[-1]._listen(partial(self._on_end, recipe, id))
        on_item = partial(self._on_item, recipe, id)
        call.returns = _Items(self._ports.lock, references, refs[0], on_item) if streams else refs
        self._submit(call, recipe.sources)

    def _lane_for(self, route: TaskSpec | int) -> CallLane:
        if isinstance(route, int):
            return self._routes.actor_lane(route, ordered=False, max_pending_calls=-1)
        return self._routes.task_lane(route)

    def _submit(self, call: Call, sources: dict[int, _Result]) -> None:
        """The call waits, holding no resources, until each of its arguments exists."""
        inputs = [(place, self._usable(payload, sources)) for place, payload in call.inputs or ()]
        call.inputs, call.pins = inputs, (call.pins, inputs)
        try:
            self._inputs.submit(call)
        except (ValueError, PendingCallsLimitExceeded) as refusal:
            call.lane.fail(call, failure(type(refusal).__name__, str(refusal)))

    def _usable(self, payload: Payload, sources: dict[int, _Result]) -> Ref:
        """A reference to the value, or to what takes its place."""
        references, found = self._references, blob_in(payload)
        if found is None or (references.local_blobs and references.local_blobs.find(found[0])):
            return _settled(references, payload)
        blob, usable = found[0], references.new()

        def take(made: Ref) -> None:
            usable._contained = made._contained
            usable._resolve(made._payload)

        def on_answer(answer: Ref) -> None:
            was_freed = blob in sources and blob not in self._results
            if was_freed and self._requests.failure is None:
                self._want(*sources[blob], take)
            else:
                usable._resolve(replacement_in(answer, payload))

        # Each link of a chain goes by way of the controller, so a long one does not deepen the stack.
        references.when_done(self._requests.ask(queries.Recover(blob)), on_answer)
        return usable

    def _deliver(self, recipe: _Recipe, run: int, position: int, ref: Ref) -> None:
        mark_seen(ref)
        if run in self.reruns:
            for on_result in recipe.wanted.pop(position, ()):
                on_result(ref)

    def _on_item(self, recipe: _Recipe, run: int, position: int, item: Ref) -> None:
        if run in self.reruns:
            recipe.seen = position + 1
            self._deliver(recipe, run, position, item)
            if not recipe.wanted:  # A generator may have no end.
                self._stop(recipe)

    def _on_end(self, recipe: _Recipe, run: int, end: Ref) -> None:
        if run in self.reruns:
            self._end_run(recipe)
            too_few = _cannot("It yielded fewer items when it ran again.")
            self._fail_wanted(recipe, end if end._failed else _settled(self._references, too_few))

    def _fail_wanted(self, recipe: _Recipe, error: Ref) -> None:
        wanted, recipe.wanted = recipe.wanted, {}
        for waiting in wanted.values():
            for on_result in waiting:
                on_result(error)

    def _stop(self, recipe: _Recipe) -> None:
        if recipe.run is not None:
            call = self._end_run(recipe)
            call.lane.cancel(call, False, True)

    def _end_run(self, recipe: _Recipe) -> Call:
        call, recipe.run = recipe.run, None
        assert call is not None
        del self.reruns[call.id]
        recipe.retries, spec = call.retries, call.template.spec
        if references_in(spec.function):  # Or its worker would keep what the function has captured.
            self._links.unload(spec.function_id)
        return call

    def _publish(self, blob: int, made: Ref) -> None:
        self._references.register(made)  # What is inside it is about to leave this process.
        self._ports.send(messages.Remade(blob, made._payload))

    # Remembering and forgetting.

    def _record(self, call: Call, task: _Task) -> _Recipe:
        recipe = self._recipes[call.id] = _Recipe(call, task)
        self.size += task.size()
        for blob, _, size in filter(None, map(blob_in, task.payloads())):
            self._uses[blob] += 1
            if (source := self._results.get(blob)) and blob not in recipe.sources:
                recipe.sources[blob] = source
                source[0].dependents += 1
            elif not source:
                self._keep(blob, size)
        for id in task.nested():  # The task reads these by their ids, which a second run would not give.
            self._uses[id] += 1
            if size := _size_of_plain_value(self._references.find(id)):
                self._keep(id, size)
        return recipe

    def _keep(self, id: int, size: int) -> None:
        if id not in self._kept and size <= self.limit:
            self._kept[id] = self._references.adopt(id), size
            self.size += size

    def _keep_within_limit(self) -> None:
        """Arguments go first: the program may well hold them itself."""
        while self.size > self.limit:
            if self._kept:
                self._let_go(next(iter(self._kept)))
            else:
                self._release(self._forget(next(iter(self._recipes.values()))))

    def _release(self, candidates: list[_Recipe]) -> None:
        while candidates:  # Not recursive: a chain can be any length.
            recipe = candidates.pop()
            if not recipe.blobs and not recipe.dependents:
                self._stop(recipe)
                self._fail_wanted(recipe, _settled(self._references, _forgotten()))
                candidates += self._forget(recipe)

    def _forget(self, recipe: _Recipe) -> list[_Recipe]:
        """Return the recipes that it depended on."""
        task, recipe.task = recipe.task, None
        if task is None:
            return []
        del self._recipes[recipe.call]
        self.size -= task.size()
        for id in (*(blob for blob, _, _ in filter(None, map(blob_in, task.payloads()))), *task.nested()):
            self._uses[id] -= 1
            if not self._uses[id]:
                del self._uses[id]
                self._let_go(id)
        for blob in recipe.blobs:
            del self._results[blob]
        sources = [source for source, _ in recipe.sources.values()]
        recipe.blobs, recipe.sources = set(), {}
        for source in sources:
            source.dependents -= 1
        return sources

    def _let_go(self, id: int) -> None:
        if kept := self._kept.pop(id, None):
            self._ports.lock.keep(kept)
            self.size -= kept[1]


def replacement_in(answer: Ref, original: Payload) -> Payload:
    """The payload to read, going by the answer to a `Recover`."""
    return answer._payload if answer._failed else (*answer._payload[1], original)[0]


def _settled(references: References, payload: Payload, contained: Contained = None) -> Ref:
    ref = references.new()
    ref._contained = contained
    ref._resolve(payload)
    return ref


def _size_of_plain_value(ref: Ref | None) -> int:
    """0 unless it is known to refer to nothing else. Keeping an actor's handle would keep its GPU."""
    if ref is None or not ref._done or ref._failed or ref._payload is None:
        return 0
    blob = blob_in(ref._payload)
    if len(references_in(ref._payload)) > bool(blob):
        return 0
    return _RECIPE_BYTES + (blob[2] if blob else inline_size(ref._payload))


def _route_of(lane: CallLane) -> TaskSpec | int:
    """What a task asks for, or a method's actor."""
    if isinstance(lane, ActorLane):
        return lane.actor
    assert isinstance(lane, TaskLane)
    return lane.spec._replace(needs=lane.spec.needs._replace(near=""))


def _refusal(call: Call) -> str:
    if call.lane.ordered:  # A second run could be stuck behind a call that waits for its result.
        return "A method is not run again on an actor that takes its calls in order."
    if not call.template.retries:
        option = "max_retries" if isinstance(call.lane, TaskLane) else "max_task_retries"
        return f"It is not run again, because it has {option}=0."
    return "" if call.retries else _USED_UP


def _cannot(why: str) -> Payload:
    return failure("ObjectReconstructionFailedError", why)


def _forgotten() -> Payload:
    return _cannot(f"Its caller has forgotten a task that it takes, to stay within {LIMIT_VARIABLE}.")
