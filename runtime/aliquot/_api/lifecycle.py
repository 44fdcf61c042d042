"""Starting, joining and leaving a runtime."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aliquot._api.groups import get_placement_group, placement_group
from aliquot._api.options.group import PlacementGroup
from aliquot._api.startup_options import check_init_options, node_options, web_options
from aliquot._client import current, session
from aliquot._version import __version__
from aliquot._wire import local, queries

if TYPE_CHECKING:
    from aliquot.job_config import JobConfig


class Session(dict[str, Any]):
    """What `init` returns: a dict with the runtime's `address` and this `node_id`, among others.

    Leaving a `with` block on it calls `shutdown`.
    """

    @property
    def address_info(self) -> dict[str, Any]:
        """The same facts, as a plain dict."""
        return dict(self)

    @property
    def dashboard_url(self) -> str | None:
        """HOST:PORT of the dashboard, or None if the runtime serves none."""
        return self["webui_url"]

    @property
    def python_version(self) -> str:
        """This interpreter's version, such as "3.12.4"."""
        return ".".join(map(str, sys.version_info[:3]))

    @property
    def ray_version(self) -> str:
        """`ray.__version__` in a program that has imported `ray`, and otherwise aliquot's own version."""
        return getattr(sys.modules.get("ray"), "__version__", __version__)

    def disconnect(self) -> None:
        """The same as `shutdown()`."""
        shutdown()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        shutdown()


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    gpu_memory: int | str | Sequence[int | str] | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: int | None = None,
    object_spilling_directory: str | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    job_config: JobConfig | None = None,
    logging_config: object = None,
    preload: Iterable[str] = (),
    within: PlacementGroup | str | Sequence[Mapping[str, float | str]] | None = None,
    log_to_driver: bool | None = None,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    _metrics_export_port: int | None = None,
    _memory: int | None = None,
    _temp_dir: str | None = None,
    _node_ip_address: str | None = None,
    _node_name: str | None = None,
    **others: Any,
) -> Session:
    """Join a runtime, or start one that ends with this process.

    With no `address`, this joins the runtime that ALIQUOT_ADDRESS or RAY_ADDRESS names, or else a cluster
    that you started on this machine. If there is neither, it starts a new runtime. A call that says what
    to offer, as with `num_cpus`, never joins a cluster that it was not given.

    Args:
        address: A head's HOST:PORT, "auto" for the runtime on this machine, or "local" for a new one.
        num_cpus: The CPUs that a new runtime offers. By default, those of the machine.
        num_gpus: The GPUs that a new runtime offers. Any beyond the real ones are logical.
        gpu_memory: The size of each of those, such as "24GiB", or a list with one for each.
        resources: Custom resources of a new runtime, such as `{"licence": 2}`.
        labels: Labels of a new runtime's node, for label selectors.
        object_store_memory: The size of a new runtime's object store, in bytes.
        object_spilling_directory: Where a new runtime's objects go when its store is full.
        namespace: Where the names of actors and placement groups are looked up.
        runtime_env: The environment of every worker of this program. It adds to a submitted job's.
        job_config: A `JobConfig`, which can hold the namespace, the environment and metadata.
        logging_config: A `LoggingConfig` for this process and its workers.
        preload: Modules to import once, before workers are forked.
        within: Run inside a reservation, and see nothing else: a placement group, the name of one,
            or bundles to reserve for this program.
        log_to_driver: Whether workers' prints appear here. They do unless RAY_LOG_TO_DRIVER is 0.
        ignore_reinit_error: Whether a second `init` is let pass.
        include_dashboard: Have a new runtime serve the dashboard, and print its link.
        dashboard_host: The address on which it does. By default, 127.0.0.1.
        dashboard_port: The port on which it does. By default 8265, or a free one if that is taken.
        _metrics_export_port: A port on which a new runtime serves Prometheus metrics.
        _memory: The bytes that a new runtime's `memory=` requests share.
        _temp_dir: Stands in for `object_spilling_directory` if that is not given.
        _node_ip_address: The address that a new runtime's node reports as its own.
        _node_name: The name of a new runtime's node.
        **others: Ray's other keywords. Each one either cannot matter here, or is refused by name.

    Raises:
        ConnectionError: If the runtime cannot be found or reached, or runs another version of aliquot.
        RuntimeError: If this process has a runtime already.
        ValueError: For a setting that cannot be honoured.
    """
    check_init_options(others)
    web = web_options(include_dashboard, dashboard_host, dashboard_port, _metrics_export_port)
    with current.starting:
        if current.context is not None:
            if ignore_reinit_error:
                return _describe(has_ports=bool(web))
            raise RuntimeError(
                "init() was already called in this process, perhaps by a first .remote() or put(). "
                "Call shutdown() first, or pass ignore_reinit_error=True."
            )
        node = node_options(
            num_cpus, num_gpus, _memory, object_store_memory, resources, labels, object_spilling_directory
        ) | node_options(gpu_memory=gpu_memory)
        program = _program_settings(namespace, runtime_env, job_config, logging_config)
        found = session.choose_address(address, is_sized=bool(node))
        if found is None:
            node = node_options(object_spilling_directory=_temp_dir, node_name=_node_name) | node
            node |= {"web": web and {**web, "token": _own_token()}, "host": _node_ip_address}
        else:
            _warn_of_no_effect(
                _temp_dir=_temp_dir, _node_name=_node_name, _metrics_export_port=_metrics_export_port
            )
        current.begin(
            program._replace(
                address=found or "local", node=node, preload=_modules(preload), log_to_driver=log_to_driver
            )
        )
        started = _describe(has_ports=bool(web))
        if "dashboard" in web:
            _announce_dashboard(started.dashboard_url, node.get("web", {}).get("token"))
        if within is not None:
            _enter(within)
        return started


def shutdown(_exiting_interpreter: bool = False, *, wait_for_processes: bool = True) -> None:
    """End this program's tasks, actors and groups, and the runtime if `init` started it.

    It always waits for the processes to end, whatever the arguments, which are Ray's.
    """
    current.end()


def is_initialized() -> bool:
    """Whether this process is connected to a runtime. In a worker, it always is."""
    return current.context is not None


def _program_settings(
    namespace: str | None,
    runtime_env: Mapping[str, Any] | None,
    job_config: JobConfig | None,
    logging_config: object,
) -> session.Settings:
    metadata = {}
    if job_config is not None:
        from aliquot.job_config import JobConfig

        if not isinstance(job_config, JobConfig):
            raise TypeError(f"job_config must be a JobConfig, not {job_config!r}.")
        namespace = job_config.ray_namespace if namespace is None else namespace
        runtime_env = runtime_env or job_config.runtime_env
        logging_config = logging_config or job_config.py_logging_config
        metadata = job_config.metadata
    _check_namespace(namespace)
    if logging_config is not None or os.environ.get("RAY_LOGGING_CONFIG_ENCODING"):
        from aliquot._api.logging_config import apply

        runtime_env = apply(logging_config, runtime_env)
    return session.Settings(namespace=namespace, runtime_env=runtime_env, metadata=metadata)


def _warn_of_no_effect(**options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        warnings.warn(
            f"init() joins a running cluster, so {' and '.join(given)} can have no effect.", stacklevel=3
        )


def _describe(has_ports: bool) -> Session:
    client = current.client()
    identity = client.identity
    may_have_ports = has_ports or local.role_of(identity.address) is not None
    nodes = [node for node in client.ask(queries.Nodes()) if node["alive"]] if may_have_ports else []
    url = next((node["dashboard_url"] for node in nodes if node["head"]), "")
    return Session(
        address=identity.address,
        gcs_address=identity.address,
        node_id=identity.node,
        node_ip_address=identity.host,
        session_dir=os.environ.get("TMPDIR") or "/tmp",  # A runtime has no folder of its own.
        webui_url=url.removeprefix("http://") or None,
        metrics_export_port=next((n["metrics_port"] for n in nodes if n["id"] == identity.node), 0) or None,
    )


def _own_token() -> str:
    """For a new runtime's HTTP ports: the user's token, which job clients can find, if there can be one."""
    from aliquot._wire.security import Security

    try:
        return Security.from_environment(create=True).token
    except ConnectionError as error:  # A read-only home folder must not keep the program from running.
        warnings.warn(f"{error} Until then, only the dashboard's link opens this runtime.", stacklevel=3)
        return os.urandom(32).hex()


def _announce_dashboard(address: str | None, own_token: str | None) -> None:
    from aliquot._wire.security import Security

    if address is None:
        warnings.warn("This cluster's head serves no dashboard. Run `aliquot dashboard`.", stacklevel=3)
        return
    try:
        fragment = f"#{(Security(own_token) if own_token else Security.from_environment()).view_token}"
    except ConnectionError:  # We joined through an agent that has the token, which we lack.
        fragment = ""
    print(f"aliquot: the dashboard is at http://{address}/{fragment}", file=sys.stderr)


def _enter(within: PlacementGroup | str | Sequence[Mapping[str, float | str]]) -> None:
    try:
        if isinstance(within, str):
            within = get_placement_group(within)
        elif not isinstance(within, PlacementGroup):
            within = placement_group(within)
        if not current.client().ask(queries.Enter(int(within.id))):
            raise ValueError(f"within={within!r} was removed, or is of another runtime. Reserve a new group.")
    except BaseException:
        current.end()
        raise


def _modules(preload: Iterable[str]) -> tuple[str, ...]:
    names = (preload,) if isinstance(preload, str) else tuple(preload or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"preload must be names of modules, such as ['torch'], not {preload!r}.")
    return names


def _check_namespace(namespace: object) -> None:
    if namespace is not None and not (isinstance(namespace, str) and namespace):
        raise ValueError(f"namespace must be a string that is not empty, not {namespace!r}.")
