"""Records for what a new head has heard of, but has not yet heard from."""

from aliquot._control.state.records import Client, Job, Node, Origin, SharedObject, Worker
from aliquot._control.state.state import State
from aliquot._control.work import objects
from aliquot._wire.payloads import failure
from aliquot._wire.specs import JobSpec, NodeSpec

_NO_JOB = JobSpec("", "", {}, (), "", (), b"", False, "")


class Placeholders:
    def __init__(self, state: State) -> None:
        self._state = state
        self._nowhere = Node(NodeSpec("", "", "", "", {}, {}, (), False), -1, death="it was lost")
        self.nobody = self.departed(0, self.job(0))  # Promises the objects whose makers have yet to report.
        self._kept: set[int] = set()

    def job(self, id: int, public_id: int = 0, namespace: str = "") -> Job:
        """The job, or one that has ended."""
        if job := self._state.jobs.get(id):
            return job
        return Job(id, public_id, _NO_JOB._replace(namespace=namespace), self._state.cluster, ended=True)

    def departed(self, id: int, job: Job) -> Client:
        return Client(id, self._nowhere, job, 0.0, gone=True)

    def client(self, id: int, node: str, job: int) -> Client | None:
        """The client, unless it is gone. Living jobs' drivers are known, so a new one is a worker."""
        state = self._state
        if id in state.clients or node not in state.awaited_nodes or self.job(job).ended:
            return state.clients.get(id)
        return self.worker(id, state.nodes[node], state.jobs[job])

    def worker(self, id: int, node: Node, job: Job) -> Worker:
        state = self._state
        if id not in state.workers:
            worker = Worker(id, node, job, state.time_of_day)
            state.clients[id] = state.workers[id] = node.clients[id] = job.workers[id] = worker
            state.jobs[job.id] = job  # One that has ended is forgotten again with its last worker.
        return state.workers[id]

    def keep_object(self, id: int) -> SharedObject:
        """The object's record, which lasts until every node has said whether it holds it."""
        state = self._state
        if id not in state.objects:
            state.objects[id] = SharedObject({}, producer=self.nobody)
            self._kept.discard(id)
        if id not in self._kept:
            self._kept.add(id)
            state.objects[id].pins += 1
        return state.objects[id]

    def forget_object(self, id: int) -> None:
        """For a record that only stood in for what is about to be made."""
        self._kept.discard(id)
        self._state.objects.pop(id, None)
        self._state.changed_object(id)

    def is_kept(self, id: int) -> bool:
        return id in self._kept

    def release_objects(self) -> None:
        state, kept, self._kept = self._state, sorted(self._kept), set()
        for id in kept:
            record = state.objects[id]
            if record.producer is self.nobody and Origin(*record.origin).call:
                objects.resolve(state, id, None)
                record.size = 1  # It was a blob, whose true size went with its node.
            elif record.producer is self.nobody:
                text = f"The object {id:016x} was lost: its maker's node did not outlive the head's restart."
                objects.resolve(state, id, failure("ObjectLostError", text))
                record.is_remade = True  # If it was a blob, its readers get that error.
        objects.unpin(state, kept)
