"""Every name that Ray's libraries take from outside themselves and that is not aliquot's public API.

`scan_for_hooks.py` in the tests holds these tables against the installed source.
"""

from collections.abc import Mapping
from typing import Any

from aliquot._ray.sources import Computed, Source, absent, from_module

# Ray's modules and packages of plain helpers. They are loaded from the installed Ray, as the libraries are.
BORROWED = (
    "ray._common.constants",
    "ray._common.deprecation",
    "ray._common.filters",
    "ray._common.formatters",
    "ray._common.logging_constants",
    "ray._common.network_utils",
    "ray._common.observability",
    "ray._common.pydantic_compat",
    "ray._common.ray_constants",
    "ray._common.retry",
    "ray._common.runtime_env_package",
    "ray._common.runtime_env_uri",
    "ray._common.serialization",
    "ray._common.signature",
    "ray._common.tls_utils",
    "ray._common.utils",
    "ray._private.accelerators",
    "ray._private.arrow_serialization",
    "ray._private.authentication",
    "ray._private.auto_init_hook",
    "ray._private.dict",
    "ray._private.event",
    "ray._private.grpc_utils",
    "ray._private.inspect_util",
    "ray._private.label_utils",
    "ray._private.log",
    "ray._private.protobuf_compat",
    "ray._private.thirdparty",
    "ray.autoscaler._private.cli_logger",
    "ray.autoscaler._private.constants",
    "ray.core.generated",
    "ray.dag.base",
    "ray.dag.format_utils",
    "ray.dag.py_obj_scanner",
    "ray.dashboard.modules.metrics.dashboards",
    "ray.util.annotations",
    "ray.util.common",
    "ray.util.iter",
    "ray.util.iter_metrics",
    "ray.util.serialization_addons",
    "ray.util.tpu",
    "ray.util.tracing",
    "ray.widgets",
)

# Modules that programs use without an installed Ray. What the tables lack of them comes from Ray's file.
COMPLETED = ("ray._private.ray_constants", "ray.util.debug", "ray.util.serialization")


def _in(file: str, *names: str) -> dict[str, Source]:
    return from_module(f"aliquot._ray.hooks.{file}", *names)


HOOKS: Mapping[str, Mapping[str, Any]] = {
    "ray": {
        "__commit__": Computed("aliquot._ray.installed:commit"),
        "_config": Source("aliquot._ray.hooks.network:config"),
    },
    "ray._common.ray_option_utils": _in("small", "validate_actor_options"),
    "ray._common.usage.usage_lib": {
        **_in("usage", "record_extra_usage_tag", "record_library_usage", "usage_stats_enabled"),
        "TagKey": Source("ray.core.generated.usage_pb2:TagKey"),
    },
    "ray._private.client_mode_hook": {"client_mode_wrap": Source("aliquot._ray.classes:unchanged")},
    "ray._private.internal_api": {
        **_in("cluster", "get_memory_info_reply", "get_state_from_address"),
        **_in("objects", "get_local_ongoing_lineage_reconstruction_tasks"),
    },
    "ray._private.ray_logging": _in("small", "NUMBERS"),
    "ray._private.utils": {"INT32_MAX": 2**31 - 1, **_in("small", "is_in_test")},
    "ray._private.worker": {
        "_global_node": Computed("aliquot._ray.hooks.session:this_node"),
        "_mode": Source("aliquot._ray.worker:mode"),
        "_post_init_hooks": Source("aliquot._client.current:after_begin"),
        "SPILL_WORKER_MODE": 2,  # No process is ever in these two: the agent spills and restores.
        "RESTORE_WORKER_MODE": 3,
    },
    "ray._raylet": {
        **_in("cluster", "GcsClient"),
        **_in("network", "build_address", "parse_address", "is_ipv6", "is_localhost"),
        **_in("network", "get_all_interfaces_ip", "get_localhost_ip"),
        **_in("objects", "StreamingGeneratorStats"),
        **_in("series", "merge_instantaneous_total_cython", "time_weighted_average_cython"),
        **_in("small", "node_labels_match_selector"),
        **_in("token", "AuthenticationMode", "AuthenticationTokenLoader", "get_authentication_mode"),
        **_in("token", "is_k8s_token_auth_enabled", "validate_authentication_token"),
        "node_ip_address_from_perspective": Source("aliquot.util:get_node_ip_address"),
        "GRPC_STATUS_CODE_RESOURCE_EXHAUSTED": 8,
        "IMPLICIT_RESOURCE_PREFIX": "node:__internal_implicit_resource_",
        "RAY_NODE_ID_KEY": "ray.io/node-id",
        "RAY_NODE_TPU_POD_TYPE_KEY": "ray.io/tpu-pod-type",
        "RAY_NODE_TPU_SLICE_NAME_KEY": "ray.io/tpu-slice-name",
        "RAY_NODE_TPU_TOPOLOGY_KEY": "ray.io/tpu-topology",
        "RAY_NODE_TPU_WORKER_ID_KEY": "ray.io/tpu-worker-id",
        "RESOURCE_UNIT_SCALING": Source("aliquot._core:WHOLE"),
        **absent("ray._raylet", "MessagePackSerializer", "RayEvent"),  # For Java, and for Ray's dashboard.
    },
    "ray.cloudpickle": {"dumps_debug": Source("cloudpickle:dumps")},
    "ray.dashboard.modules.dashboard_sdk": _in("small", "parse_runtime_env_args"),
    "ray.dashboard.modules.serve.sdk": _in("small", "ServeSubmissionClient"),
    "ray.exceptions": _in("small", "OufOfBandObjectRefSerializationException"),
    "ray.util": {
        **from_module("ray.util.annotations", "PublicAPI"),
        **_in("small", "get_node_instance_id"),
    },
    "ray.util.client": {"ray": Source("aliquot._ray.hooks.small:ray_client")},
    "ray.util.client.common": absent("ray.util.client.common", "ClientObjectRef"),
    "ray.util.pdb": {
        **_in("small", "_is_ray_debugger_post_mortem_enabled"),
        "_post_mortem": Source("aliquot.util.pdb:post_mortem"),
    },
    "ray.util.placement_group": _in("small", "_valid_resource_shape", "validate_placement_group"),
    "ray.util.scheduling_strategies": {"LabelMatchExpressionsT": dict},
    "ray.util.state.common": {
        "RAY_MAX_LIMIT_FROM_API_SERVER": 10_000,
        "TaskState": Source("aliquot.util.state:Record"),
    },
}

# What the libraries mention and aliquot does not provide. docs/libraries.md says what that means to a user.
NOT_PROVIDED = (
    # Using one of these raises an error that names it.
    "ray.JobID.from_int",  # Java, like the next.
    "ray.cross_language",
    "ray.llm",
    "ray.util.dask",
    "ray.util.spark",
    # The libraries set these, to ask Ray's core for other messages, and nothing here reads them.
    "ray._private.worker.blocking_get_inside_async_warned",
    "ray._private.worker.global_worker._filter_logs_by_job",
    "ray.actor._actor_launch_hook",
    "ray.remote_function._task_launch_hook",
)

# The private members that the libraries use on the core's classes. They are added with the first library.
MEMBERS: Mapping[str, Mapping[str, Source]] = {
    "aliquot.actor:ActorHandle": _in("members", "_get_local_state"),
    "aliquot:ObjectRefGenerator": _in(
        "members", "_consume_next_ref_n", "_generator_ref", "_get_next_ref_n", "_stream_exhausted"
    ),
}
