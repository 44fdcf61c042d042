"""How a driver starts or finds an agent, joins it, and leaves."""

from __future__ import annotations

import os
import select
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from aliquot import _runtime_env, exceptions
from aliquot._client import early_agent, submitted
from aliquot._client.embedded import EmbeddedAgent
from aliquot._core import Channel, encode_message
from aliquot._version import __version__
from aliquot._wire import greeting, local, messages
from aliquot._wire.specs import JobSpec

if TYPE_CHECKING:
    from aliquot._client.client import Client

LEAVE_SECONDS = 10.0
_LONGEST_ENTRYPOINT = 2000
ADDRESS_VARIABLES = ("ALIQUOT_ADDRESS", "RAY_ADDRESS")
_OTHER_SCHEMES = {
    "ray://": "an address for Ray Client, which aliquot does not have",
    "http://": "where jobs are submitted",
    "https://": "where jobs are submitted",
}


class Settings(NamedTuple):
    address: str | None = None
    node: Mapping[str, Any] = {}  # For an agent of our own: what `NodeOptions` takes, "web" and "host".
    namespace: str | None = None
    runtime_env: Mapping[str, Any] | None = None
    preload: tuple[str, ...] = ()
    log_to_driver: bool | None = None
    metadata: Mapping[str, str] = {}
    parent: int = 0


class Session(NamedTuple):
    """A driver's client, and the agent that it started, if any."""

    client: Client
    agent: EmbeddedAgent | None

    def leave(self) -> None:
        self.client.leave(LEAVE_SECONDS)

    def close(self) -> None:
        self.client.close()
        if self.agent is not None:
            self.agent.wait()


def begin(settings: Settings) -> Session:
    if sys.platform != "linux":
        raise OSError(f"aliquot runs on Linux, and this is {sys.platform}. Use a Linux container or machine.")
    _fill_standard_streams()
    address = choose_address(settings.address, is_sized=bool(settings.node))
    environment = _runtime_env.JobEnvironment(_describe_job(settings, starts_runtime=address is None))
    job = environment.job
    agent: EmbeddedAgent | None
    if address is None:
        agent = early_agent.take(settings.node, job) or EmbeddedAgent(settings.node, job)
        sock = agent.socket
    else:
        early_agent.dismiss()
        _refuse_node_options(settings.node, address)
        agent, sock = _reach(address, job)
    try:
        client = _join(sock, job)
    except BaseException:
        sock.close()
        if agent is not None:
            agent.wait()
        raise
    session = Session(client, agent)
    try:
        environment.hand_over(client.identity)
    except BaseException:
        session.close()
        raise
    return session


def get_ahead(variables: Mapping[str, str], folders: Sequence[str]) -> None:
    """Start the agent of a new runtime, expecting this process to gain these variables and import folders."""
    with suppress(OSError, ValueError):  # `init` will meet the same trouble, and report it.
        if not any(map(os.environ.get, ADDRESS_VARIABLES)) and local.find_own() is None:
            _fill_standard_streams()
            job = _runtime_env.JobEnvironment(_describe_job(Settings(), starts_runtime=True)).job
            environ = dict(sorted({**job.environ, **variables}.items()))
            early_agent.start(job._replace(environ=environ, sys_path=(*job.sys_path, *folders)))


@contextmanager
def observe(address: str | None, timeout: float | None = None) -> Iterator[Client]:
    """A connection that only asks questions, apart from any that `init` made. It may raise TimeoutError."""
    job = JobSpec("", sys.executable, {}, (), "", (), encode_message({}), False, "", observer=True)
    found = choose_address(address or "auto")
    if found is None:
        raise ValueError("The address 'local' starts a new runtime. Give that of one that is running.")
    guest, sock = _reach(found, job._replace(sys_path=_absolute_sys_path()))
    try:
        with sock, closing(_join(sock, job, timeout)) as client:
            yield client
    finally:
        if guest is not None:
            guest.wait()


def _fill_standard_streams() -> None:
    """A daemon may have closed them. A socket would then take such a number, and be printed to."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)


def _reach(address: str, job: JobSpec) -> tuple[EmbeddedAgent | None, socket.socket]:
    """Connect to this machine's agent of the runtime at `address`, starting a guest one if it has none."""
    role = local.role_of(address)
    if address.startswith(local.SCHEME) and (
        role is None or (role.kind != "head" and address in local.find_all())
    ):
        return None, local.connect(address)
    head = role.head if role else address  # It is another machine's, or a head's, which may have a front.
    for found in local.find_started(head):
        with suppress(ConnectionError):
            return None, local.connect(found)
    guest = EmbeddedAgent({"head": head}, job)
    return guest, guest.socket


def choose_address(asked: str | None, is_sized: bool = False) -> str | None:
    """Where to join, or None to start a runtime. `is_sized` says that the program chose what to offer."""
    if asked in (None, "auto"):
        asked = next(filter(None, map(os.environ.get, ADDRESS_VARIABLES)), asked)
    if asked is None:
        return None if is_sized else _started_here()
    if not isinstance(asked, str):
        raise TypeError(f"address must be a string, such as 'auto' or '10.0.0.1:7379', not {asked!r}.")
    if scheme := next(filter(asked.startswith, _OTHER_SCHEMES), None):
        raise ValueError(
            f"{asked} is {_OTHER_SCHEMES[scheme]}. A program joins a cluster at its head's HOST:PORT, or "
            f"with 'auto' on one of its machines. If you gave no address, check RAY_ADDRESS."
        )
    return None if asked == "local" else local.find_one() if asked == "auto" else asked


def _started_here() -> str | None:
    """A second runtime beside a started node would hand out the same GPUs again."""
    found = local.find_own()
    if found and (role := local.role_of(found)):
        notice = (
            f"joining the cluster at {role.head}, which you started. For a new runtime, pass address='local'."
        )
        print(f"aliquot: {notice}", file=sys.stderr)
    return found


def _refuse_node_options(options: Mapping[str, Any], address: str) -> None:
    if options:
        raise ValueError(
            f"init() joins the runtime at {address}, whose nodes are already sized, so it cannot honour "
            f"{', '.join(options)}. Leave that out, or pass address='local' to start a new runtime."
        )


def _describe_job(settings: Settings, starts_runtime: bool) -> JobSpec:
    if os.environ.get(submitted.CONFIG_VARIABLE):
        runtime_env, metadata = submitted.inherit(settings.runtime_env, settings.metadata, starts_runtime)
        settings = settings._replace(runtime_env=runtime_env, metadata=metadata)
    shows_prints = os.environ.get("RAY_LOG_TO_DRIVER", "").lower() not in ("0", "false")
    return JobSpec(
        namespace=settings.namespace or str(uuid.uuid4()),
        python=sys.executable,
        environ=dict(sorted(os.environ.items())),  # Another order would mean another fork server.
        sys_path=_absolute_sys_path(),
        cwd=os.getcwd(),
        preload=settings.preload,
        runtime_env=encode_message(_runtime_env.merge({}, settings.runtime_env)),
        log_to_driver=shows_prints if settings.log_to_driver is None else settings.log_to_driver,
        hostname=socket.gethostname(),
        script_folder=_script_folder(),
        pid=os.getpid(),
        parent=settings.parent,
        entrypoint=" ".join(sys.orig_argv)[:_LONGEST_ENTRYPOINT].encode(errors="replace").decode(),
        metadata=tuple(settings.metadata.items()),
    )


def _script_folder() -> str:
    """What Python put first on the path: the script's folder, or for -m and notebooks the current one."""
    main = sys.modules.get("__main__")
    script = getattr(main, "__file__", None) if getattr(main, "__spec__", None) is None else None
    return os.path.dirname(os.path.realpath(script)) if script and os.path.isfile(script) else os.getcwd()


def _absolute_sys_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(path) for path in sys.path if isinstance(path, str))


def _join(sock: socket.socket, job: JobSpec, timeout: float | None = None) -> Client:
    from aliquot._client.client import Client  # Only now, so that it loads while a new agent boots.

    channel = Channel(os.dup(sock.fileno()))
    try:
        channel.send(messages.to_frame(messages.Join(job, __version__)))
        welcome, *later = _first_frames(channel, timeout)
        greeting.raise_if_refusal(welcome)
        client = Client(messages.from_frame(welcome).identity, channel.take_descriptor())
    except BaseException:
        channel.close()
        raise
    sock.close()
    client.start(channel, later)
    return client


def _first_frames(channel: Channel, timeout: float | None) -> list[Any]:
    poller = select.poll()
    while not (frames := channel.receive()):
        if channel.ended:
            raise exceptions.RaySystemError(
                f"aliquot's agent did not answer. Either it has ended, and any error is on its stderr, or it "
                f"is of aliquot 0.1.0, which cannot read this version, {__version__}."
            )
        poller.register(channel.fd, select.POLLIN | (0 if channel.flush() else select.POLLOUT))
        if not poller.poll(None if timeout is None else timeout * 1000):
            raise TimeoutError(f"The runtime did not answer within {timeout:g} seconds.")
    return frames
