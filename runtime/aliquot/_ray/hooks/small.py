"""Hooks of a few lines each."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import yaml

from aliquot._api import groups
from aliquot._api.options.bundles import check_bundles, check_selectors
from aliquot._api.options.checks import check_actor_options
from aliquot._labels import matches
from aliquot.exceptions import RayError

NUMBERS = re.compile(r"(0x[0-9a-fA-F]+|\d+)")  # Train masks these, to tell when workers failed alike.

ray_client = SimpleNamespace(is_connected=lambda: False)  # `init` refuses a `ray://` address.


class OufOfBandObjectRefSerializationException(RayError):
    """Never raised: a reference may always be pickled. The spelling is Ray's."""


class ServeSubmissionClient:
    def __init__(self, address: str) -> None:
        raise click.ClickException(
            "This command needs Serve's REST routes, which aliquot's head does not have. To deploy, use "
            "`serve run --non-blocking`. A program can call serve.status() and serve.shutdown()."
        )


def _is_ray_debugger_post_mortem_enabled() -> bool:
    return os.environ.get("RAY_DEBUG_POST_MORTEM") == "1"


def is_in_test() -> bool:
    return "PYTEST_CURRENT_TEST" in os.environ


def get_node_instance_id() -> str:
    return os.environ.get("RAY_CLOUD_INSTANCE_ID", "")


def node_labels_match_selector(labels: Mapping[str, str], selector: Mapping[str, str]) -> bool:
    return matches(selector, labels)


def parse_runtime_env_args(
    runtime_env: str | None = None, runtime_env_json: str | None = None, working_dir: str | None = None
) -> dict[str, Any]:
    """The environment that the flags of `serve run` describe."""
    if runtime_env and runtime_env_json:
        raise ValueError("Give only one of --runtime-env and --runtime-env-json.")
    found = (
        yaml.safe_load(Path(runtime_env).read_bytes())
        if runtime_env
        else json.loads(runtime_env_json or "{}")
    )
    return {**(found or {}), **({"working_dir": working_dir} if working_dir else {})}


def validate_actor_options(options: Mapping[str, Any], in_options: bool) -> None:
    check_actor_options(options)


def validate_placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str = "PACK",
    lifetime: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
) -> None:
    check_selectors(bundle_label_selector, len(check_bundles(bundles)))
    if strategy not in groups._STRATEGIES:
        raise ValueError(f"{strategy!r} is not a placement strategy. Use one of {groups._STRATEGIES}.")


def _valid_resource_shape(resources: Mapping[str, float], bundles: Sequence[Mapping[str, float]]) -> bool:
    return any(all(bundle.get(name, 0) >= amount for name, amount in resources.items()) for bundle in bundles)
