"""Descriptions of nodes, jobs and work, as they travel inside messages. Amounts are in ledger units."""

from typing import Any

from aliquot._wire.payloads import Payload
from aliquot._wire.tuples import NamedTuple

Amounts = tuple[tuple[str, int], ...]  # Sorted by name, without zeros.
Selector = tuple[tuple[str, str], ...]


class DeviceSpec(NamedTuple):
    """One GPU. Off the wire it is a plain tuple, so read it as `DeviceSpec(*device)`."""

    id: str
    uuid: str | None
    model: str | None
    memory: int = 0  # Bytes, or 0 if unknown.
    island: int = -1  # GPUs of a node that have the same number, other than -1, are joined by NVLink.
    numa: int = -1
    alias: str | None = None  # What Ray calls the model, if that differs. Both are accelerator types.


class NodeSpec(NamedTuple):
    id: str
    host: str  # The address by which other nodes and ranks reach it.
    address: str  # Where its agent listens for other agents; empty when embedded.
    hostname: str
    amounts: dict[str, int]
    labels: dict[str, str]
    devices: tuple[DeviceSpec, ...]
    head: bool
    guest: bool = False  # It only serves a driver on a machine outside the cluster, and is not in the ledger.
    name: str = ""  # What the user called it, if anything.
    dashboard_url: str = ""  # Where a head serves the dashboard and takes jobs.
    metrics_port: int = 0


class Epoch(NamedTuple):
    """One head's time in charge of a cluster."""

    cluster: str
    number: int  # Each head that opens the journal raises it.
    token: str  # Random, which tells apart two heads that were started from copies of one journal.


class JobSpec(NamedTuple):
    """A driver, as its workers must imitate it."""

    namespace: str
    python: str
    environ: dict[str, str]
    sys_path: tuple[str, ...]
    cwd: str
    preload: tuple[str, ...]
    runtime_env: bytes  # Encoded, here and elsewhere, so that it can be part of a key.
    log_to_driver: bool
    hostname: str
    observer: bool = False  # It only asks questions: it gets no fork server, and keeps no node busy.
    script_folder: str = ""  # The modules there go to nodes that lack them.
    origin: str = ""  # The address of the driver's agent, which fills it in.
    pid: int = 0  # These three only describe the driver, in listings.
    entrypoint: str = ""
    metadata: tuple[tuple[str, str], ...] = ()  # A submitted job's has "job_submission_id".
    argv: tuple[str, ...] = ()
    python_version: str = ""  # As in "3.12".
    uv_run: tuple[str, ...] = ()  # The arguments of the `uv run` that started the driver, if one did,
    uv_project: str = ""  # and its project's folder.
    parent: int = 0  # The client that this driver is a child process of, if it is one.


class Needs(NamedTuple):
    """What a task or an actor asks for, and where. Requests with equal needs share a queue."""

    amounts: Amounts
    default_cpu: bool = False
    group: int = 0
    bundles: tuple[int, ...] = ()  # Empty for any bundle; several for an actor that spans them.
    selector: Selector = ()
    node: str = ""
    soft: bool = False
    spread: bool = False
    on_cpu_node: bool = False  # An actor that names no resource holds none, but its node has a CPU.
    show_group_gpus: bool = False
    fallbacks: tuple[Selector, ...] = ()  # Tried in order when no node with `selector` could hold it.
    preferred: Selector = ()  # A node that also has these labels is taken if it has room.
    near: str = ""  # The node with the task's large arguments, which is taken if it has room.
    spills: bool = False  # With `soft`: it goes elsewhere even if its node is only busy.
    priority: int = 0  # Higher goes first.
    preemptible: bool = False  # It gives its share to higher priority,
    grace_period: float = 0.0  # within this many seconds.


class TaskSpec(NamedTuple):
    needs: Needs
    runtime_env: bytes
    max_calls: int
    retriable: bool


class ActorSpec(NamedTuple):
    id: int
    class_name: str
    needs: Needs
    runtime_env: bytes
    cls: Payload
    arguments: Payload
    inputs: tuple[tuple[int | str, int], ...]  # Position or keyword, and the object that goes there.
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    is_async: bool
    max_concurrency: int
    concurrency_groups: dict[str, int]
    captures_children: bool
    interface: tuple[Any, ...]  # What a handle needs; `get_actor` builds one from it.
    labels: tuple[tuple[str, str], ...] = ()


class GroupSpec(NamedTuple):
    id: int
    bundles: tuple[Amounts, ...]  # One that was removed keeps its index, and is empty.
    strategy: str
    selectors: tuple[Selector, ...]  # One for each bundle, or none at all.
    name: str
    detached: bool
    priority: int = 0  # These three are as in `Needs`.
    preemptible: bool = False
    grace_period: float = 0.0
    additions: tuple[tuple[int, int], ...] = ()  # The id of each AddBundles, and the first index that it got.


class Grant(NamedTuple):
    """What a worker holds, as its user code may ask."""

    amounts: dict[str, int]
    gpus: tuple[tuple[int, int], ...]  # Position on the node, and share.
    group: int
    bundles: tuple[int, ...]


class Identity(NamedTuple):
    """What a process learns as it joins."""

    client: int
    id_block: int
    job: int
    namespace: str
    runtime_env: bytes
    node: str = ""  # The agent fills in the rest.
    host: str = ""
    address: str = ""  # What a child process passes to `init`.
    arena_size: int = 0
    device_ids: tuple[Any, ...] = ()  # As `get_gpu_ids` gives them.
    visible_gpus: tuple[int, ...] = ()  # The positions, on the node, of those that the process sees.
    gpu_budget: int = 0  # The bytes that it may use on each GPU that it holds, or 0 if unknown.
    gpu_caps: tuple[tuple[int, int, int], ...] = ()  # A position, the frameworks' bytes there, and its size.


class WorkerFacts(NamedTuple):
    """Where a worker's calls ran."""

    id: int
    pid: int
    node: str
    hostname: str
    job: int
    actor: int
    gpus: tuple[tuple[str, int], ...]  # Id and share. A worker keeps its devices for life.


class Printout(NamedTuple):
    """Lines that a worker wrote together. `number` counts up from 1."""

    number: int
    label: str
    pid: int
    node: str
    actor: int
    stream: int
    lines: tuple[str, ...]
    job: int = 0
