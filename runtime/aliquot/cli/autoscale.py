"""`aliquot autoscale`: add and remove nodes to fit the work."""

import logging
import signal
import threading
from importlib.util import find_spec
from pathlib import Path

import click

import aliquot
from aliquot._client.queries import ask
from aliquot.autoscaler._config import Config, load_config
from aliquot.autoscaler._document import ConfigError
from aliquot.autoscaler._loop import Autoscaler, log
from aliquot.autoscaler._providers import ProviderError

_TICK_SECONDS = 1.0
_SHORTEST_TICK_SECONDS = 0.1


@click.command()
@click.argument("config_file", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Only check the config.")
def autoscale(config_file: Path, check: bool) -> None:
    """Add and remove nodes to fit the work, until interrupted.

    Run it on the head's machine. CONFIG is a YAML file that names the head, the engine that gives
    machines (local, slurm, kubernetes or ray) and the types of node.
    """
    if find_spec("yaml") is None:
        raise click.ClickException("The autoscaler needs PyYAML. Install aliquot's autoscaler extra.")
    try:
        config = load_config(config_file)
        if check:
            click.echo(f"{config_file} is valid. Node types: {', '.join(t.name for t in config.node_types)}.")
        else:
            _run(config)
    except (ConfigError, ProviderError, ConnectionError) as error:
        raise click.ClickException(str(error)) from None


def _run(config: Config) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if find_spec("highspy") is None:
        log.warning("highspy is missing, so plans may cost more. It comes with aliquot's autoscaler extra.")
    aliquot.init(address=config.address)
    autoscaler = Autoscaler(config, config.provider(config.address, config.provider_options), ask)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    log.info("Scaling the cluster at %s.", config.address)
    tick = min(max(config.idle_timeout_s / 4, _SHORTEST_TICK_SECONDS), _TICK_SECONDS)
    try:
        while not stop.is_set():
            autoscaler.tick()
            stop.wait(tick)
    except aliquot.exceptions.RaySystemError as error:
        raise click.ClickException(f"The head at {config.address} is gone: {error}") from None
    finally:
        autoscaler.close()
