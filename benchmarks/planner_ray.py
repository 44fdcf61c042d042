"""Ray's plans for planner.py: node types and demands in, each plan and its seconds out, as JSON."""

import json
import sys
import time

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil


def plan(bundles, node_types):
    started = time.process_time()
    configs = {
        name: NodeTypeConfig(
            name, 0, len(bundles), resources={k: v for k, v in kind["resources"].items() if v}
        )
        for name, kind in node_types.items()
    }
    requests = ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(bundle) for bundle in bundles])
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True, node_type_configs=configs, resource_requests=requests
        )
    )
    assert not reply.infeasible_resource_requests
    return {launch.instance_type: launch.count for launch in reply.to_launch}, time.process_time() - started


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    print(json.dumps([plan(bundles, cases["node_types"]) for bundles in cases["demands"]]))
