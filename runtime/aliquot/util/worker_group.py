"""One actor per bundle, ready for torch.distributed, that is called as one and fails as one."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import aliquot
from aliquot._api.ranks import refusal_variables
from aliquot.exceptions import GetTimeoutError, RayError, RayTaskError
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy

if TYPE_CHECKING:
    from aliquot.util.placement_group import BundleDevices, PlacementGroup

__all__ = ["WorkerGroup", "WorkerGroupError"]

# A rank's death makes its peers' collectives raise, often before the death is known. This is how long
# the other ranks get to show such a first cause. It decides only whom the error names.
_FIRST_CAUSE_S = 1.0
_OWN_OPTIONS = {
    "scheduling_strategy": "The group places each rank in its bundle",
    "placement_group_bundle_index": "The group places each rank in its bundle",
    "max_restarts": "A rank that came back alone could not rejoin its peers",
    "get_if_exists": "A group is always new",
}


class WorkerGroupError(RayError):
    """A rank raised or died, so the whole group was ended. `__cause__` is that rank's error."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerGroup:
    """Starts an actor in each bundle of a placement group, and returns when all are constructed.

    Each starts with RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, NODE_RANK, MASTER_ADDR and MASTER_PORT.
    Ranks go node by node, ascending by device, so groups that share bundles have each rank on one GPU.

    Args:
        cls: A class, with or without `@remote`.
        placement_group: Where the ranks run.
        args: The constructor's arguments, with `kwargs`.
        bundles: The indices of the bundles to use, if not all.
        timeout: How many seconds to allow for placing and constructing the ranks.
        options: Options of each actor, such as `num_gpus=0.5` or `gpu_memory="20GiB"`. A `name` gets
            ":<rank>" added.
    """

    def __init__(
        self,
        cls: Any,
        placement_group: PlacementGroup,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        bundles: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        for name, why in _OWN_OPTIONS.items():
            if options.get(name):
                raise ValueError(f"{why}, so a WorkerGroup takes no {name}. Leave it out.")
        actor_class = (aliquot.remote(cls) if isinstance(cls, type) else cls).options(**options)
        deadline = _deadline(timeout)
        aliquot.get(placement_group.ready(), timeout=timeout)
        self.devices: list[BundleDevices] = _in_rank_order(placement_group.devices(), bundles)
        self.workers: list[Any] = []
        self._monitor: Any = None
        self._ended: WorkerGroupError | None = None
        try:
            self._start(actor_class, placement_group, options, args, kwargs or {})
            self.gather(self.submit("__ray_ready__"), _left(deadline))
        except BaseException:
            self.shutdown()
            raise

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every rank with the same arguments. Return the results by rank."""
        return self.gather(self.submit(method, *args, **kwargs))

    def call_each(self, method: str, values: Sequence[Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """As `call`, with `values[i]` as rank i's first argument."""
        return self.gather(self.submit_each(method, values, *args, **kwargs))

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> list[aliquot.ObjectRef[Any]]:
        """Start `call` without waiting. Give the references to `gather`."""
        return self._submit(method, [args] * len(self), kwargs)

    def submit_each(
        self, method: str, values: Sequence[Any], /, *args: Any, **kwargs: Any
    ) -> list[aliquot.ObjectRef[Any]]:
        """Start `call_each` without waiting."""
        if len(values) != len(self):
            raise ValueError(f"There are {len(values)} values for {len(self)} ranks. Give one for each rank.")
        return self._submit(method, [(value, *args) for value in values], kwargs)

    def gather(self, refs: Sequence[aliquot.ObjectRef[Any]], timeout: float | None = None) -> list[Any]:
        """Return the results of `submit`. If any rank fails, end the group and raise `WorkerGroupError`.

        Running out of time raises `GetTimeoutError` and leaves the group running.
        """
        deadline, pending, results = _deadline(timeout), list(refs), {}
        while pending:
            ready, pending = aliquot.wait(pending, timeout=_left(deadline))
            if not ready:
                late = [rank for rank, ref in enumerate(refs) if ref not in results]
                raise GetTimeoutError(f"The ranks {late} did not return in time.")
            try:
                results[ready[0]] = aliquot.get(ready[0])
            except RayError as error:
                rank, cause = self._first_cause(refs, refs.index(ready[0]), error)
                self._end(WorkerGroupError(f"Rank {rank} failed, so its group was ended: {cause}", rank))
                raise self._why_ended() from cause
        return [results[ref] for ref in refs]

    def shutdown(self) -> None:
        """End every rank, which frees their shares. The placement group stays."""
        self._end(WorkerGroupError("This worker group was shut down."))

    def __len__(self) -> int:
        return len(self.devices)

    def __enter__(self) -> WorkerGroup:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def _start(
        self,
        actor_class: Any,
        group: PlacementGroup,
        options: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        first = self.devices[0]
        beside_rank_0 = PlacementGroupSchedulingStrategy(group, first.bundle)
        self._monitor = (
            aliquot.remote(_GroupMonitor).options(num_cpus=0, scheduling_strategy=beside_rank_0).remote()
        )
        self.master_addr: str = first.address
        self.master_port: int = aliquot.get(self._monitor.reserve_port.remote(first.address))
        capture = options.get("placement_group_capture_child_tasks")
        env = actor_class._aliquot_options.get("runtime_env", {})
        for rank, variables in enumerate(_rank_variables(self.devices, self.master_addr, self.master_port)):
            own = {
                "scheduling_strategy": PlacementGroupSchedulingStrategy(
                    group, self.devices[rank].bundle, capture
                ),
                "runtime_env": {**env, "env_vars": {**(env.get("env_vars") or {}), **variables}},
                "name": options.get("name") and f"{options['name']}:{rank}",
                "max_restarts": 0,
            }
            self.workers.append(actor_class.options(**own).remote(*args, **kwargs))
        aliquot.get(self._monitor.watch.remote(self.workers))

    def _submit(
        self, method: str, args_by_rank: Sequence[Sequence[Any]], kwargs: Mapping[str, Any]
    ) -> list[aliquot.ObjectRef[Any]]:
        if self._ended is not None:
            raise self._why_ended()
        refs = []
        try:
            for worker, args in zip(self.workers, args_by_rank, strict=True):
                refs.append(getattr(worker, method).remote(*args, **kwargs))
        except BaseException:
            if refs:  # Those ranks would wait for the rest in their next collective.
                self._end(
                    WorkerGroupError(f"Rank {len(refs)} could not be sent its call of {method}.", len(refs))
                )
            raise
        return refs

    def _first_cause(
        self, refs: Sequence[aliquot.ObjectRef[Any]], rank: int, error: RayError
    ) -> tuple[int, RayError]:
        if isinstance(error, RayTaskError):
            aliquot.wait(list(refs), num_returns=len(refs), timeout=_FIRST_CAUSE_S)
        with contextlib.suppress(RayError):  # The monitor is gone if its node or the placement group is.
            if (dead := aliquot.get(self._monitor.first_dead.remote())) is not None:
                try:
                    aliquot.get(self.workers[dead].__ray_ready__.remote())
                except RayError as death:
                    return dead, death
        return rank, error

    def _end(self, why: WorkerGroupError) -> None:
        if self._ended is None:
            self._ended = why
            for actor in [self._monitor, *self.workers]:
                if actor is not None and aliquot.is_initialized():
                    aliquot.kill(actor)

    def _why_ended(self) -> WorkerGroupError:
        assert self._ended is not None
        return WorkerGroupError(str(self._ended), self._ended.rank)


class _GroupMonitor:
    """Holds the port on rank 0's node, and ends every rank when one dies, whatever the driver is doing."""

    def __init__(self) -> None:
        self._deaths: list[aliquot.ObjectRef[str]] = []
        self._first_dead: int | None = None

    def reserve_port(self, address: str) -> int:
        """Bound but not listening: the kernel gives the port to nobody else, yet rank 0 can listen on it."""
        self._socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("", 0))
        return self._socket.getsockname()[1]

    def watch(self, workers: list[Any]) -> None:
        self._deaths = [aliquot.util.actor_death(worker) for worker in workers]
        threading.Thread(target=self._end_together, args=(workers,), daemon=True).start()

    def first_dead(self) -> int | None:
        dead, _ = aliquot.wait(self._deaths, timeout=0)
        if self._first_dead is None and dead:
            return self._deaths.index(dead[0])
        return self._first_dead

    def _end_together(self, workers: list[Any]) -> None:
        dead, _ = aliquot.wait(self._deaths)
        self._first_dead = self._deaths.index(dead[0])
        for worker in workers:
            aliquot.kill(worker)


def _in_rank_order(placed: Sequence[BundleDevices], bundles: Sequence[int] | None) -> list[BundleDevices]:
    if bundles is not None:
        present = [place.bundle for place in placed]
        if not bundles or len(set(bundles)) < len(bundles) or not set(bundles) <= set(present):
            span = f"0 to {present[-1]}" if len(present) == present[-1] + 1 else str(present)
            raise ValueError(f"bundles is {list(bundles)}. Name one or more of {span}, each once.")
        placed = [place for place in placed if place.bundle in bundles]
    node_order = {node: order for order, node in enumerate(dict.fromkeys(place.node_id for place in placed))}

    def position(place: BundleDevices) -> tuple[int, list[int], int]:
        # Devices named by UUID have no numbers, and keep their bundles' order.
        numbers = [int(gpu) for gpu in place.gpu_ids if str(gpu).isdigit()]
        return node_order[place.node_id], numbers, place.bundle

    return sorted(placed, key=position)


def _rank_variables(placed: Sequence[BundleDevices], address: str, port: int) -> list[dict[str, str]]:
    ranks: list[dict[str, str]] = []
    refusal = refusal_variables(
        [(p.node_id, str(p.gpu_ids[0])) if len(p.gpu_ids) == 1 else None for p in placed]
    )
    for node_rank, on_node in enumerate(Counter(place.node_id for place in placed).values()):
        for local_rank in range(on_node):
            variables = {
                "RANK": len(ranks),
                "WORLD_SIZE": len(placed),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": on_node,
                "NODE_RANK": node_rank,
                "MASTER_ADDR": address,
                "MASTER_PORT": port,
            }
            ranks.append({name: str(value) for name, value in variables.items()} | refusal)
    return ranks


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
