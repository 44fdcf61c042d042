"""A trial's place on the cluster: its placement group, and the actor that runs it there."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import aliquot
from aliquot._spelling import hint
from aliquot.tune._trial.runner import TrialRunner
from aliquot.tune._trial.session import Reply
from aliquot.tune._trial.trainable import COUNTERS
from aliquot.tune.execution.placement_groups import PlacementGroupFactory
from aliquot.tune.experiment import Trial
from aliquot.util.placement_group import placement_group, placement_group_table, remove_placement_group
from aliquot.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_REPORTS = "reports"  # Given with each call: `aliquot.method` would load the calling side into every trial.


@functools.cache
def _runner_class() -> Any:
    return aliquot.remote(concurrency_groups={_REPORTS: 1}, max_concurrency=1)(TrialRunner)


def _reserve(resources: PlacementGroupFactory) -> Any:
    return placement_group([bundle for bundle in resources.bundles if bundle], resources.strategy)


class TrialSlot:
    def __init__(self, trial: Trial, resources: PlacementGroupFactory) -> None:
        self.trial, self.resources = trial, resources
        self.group = _reserve(resources)
        self._runner: Any = None
        self.is_closing = False

    def devices(self) -> list[dict[str, Any]]:
        bundles = self.group.devices(timeout=1)
        return [{"address": bundle.address, "gpu_ids": bundle.gpu_ids} for bundle in bundles]

    def begin(self, trainable: Any) -> tuple[Any, Any]:
        """Start the trial. Return references to its first report and to its end."""
        trial, checkpoint = self.trial, self.trial.checkpoint
        if self._runner is None:
            self._runner = self._start_runner()
            self._reply = self._runner.reply.options(concurrency_group=_REPORTS)
        facts = {
            "id": trial.trial_id,
            "name": trial.trial_name,
            "folder": trial.path,
            "experiment": os.path.basename(os.path.dirname(trial.path)),
            "resources": (self.resources.bundles, self.resources.strategy),
            "checkpoint": checkpoint and checkpoint.path,
            "checkpoints_made": trial._checkpoints_made,
            "counters": {name: trial._continues_from.get(name) for name in COUNTERS},
        }
        first_report = self._runner.begin.options(concurrency_group=_REPORTS).remote(facts)
        return first_report, self._runner.run.remote(trainable, trial.config)

    def reply(self, reply: Reply) -> Any:
        """Answer the last report, and return a reference to the next."""
        return self._reply.remote(reply)

    def close(self) -> Any:
        self.is_closing = True
        return self._runner.close.remote()

    def _start_runner(self) -> Any:
        own = dict(self.resources.bundles[0])
        inside = PlacementGroupSchedulingStrategy(self.group, 0, placement_group_capture_child_tasks=True)
        amounts = {
            "num_cpus": own.pop("CPU", 0),
            "num_gpus": own.pop("GPU", 0),
            "memory": own.pop("memory", None),
        }
        return _runner_class().options(**amounts, resources=own, scheduling_strategy=inside).remote()

    def release(self) -> None:
        """End the runner and all that it started. The devices are granted again only once those are gone."""
        remove_placement_group(self.group)


def check_fit(resources: PlacementGroupFactory) -> None:
    """Raise ValueError if the cluster could not hold this trial even with nothing else running."""
    group = _reserve(resources)
    try:
        fits = placement_group_table(group)["stats"]["scheduling_state"] != "INFEASIBLE"
    finally:
        remove_placement_group(group)
    if not fits:
        raise ValueError(
            f"A trial asks for {resources.bundles}, so it could never start: {_obstacle(resources)} "
            "If larger nodes are on their way, set wait_for_nodes=True."
        )


def _obstacle(resources: PlacementGroupFactory) -> str:
    nodes = [node["Resources"] for node in aliquot.nodes() if node["Alive"]]
    for name, needed in resources.required_resources.items():
        held = [node.get(name, 0) for node in nodes]
        if not any(held) and name not in ("CPU", "GPU"):
            return f"no node has a resource named {name!r}. {hint(name, _names(nodes))}"
        if needed > sum(held):
            return f"it needs {needed:g} {name}, and the cluster has {sum(held):g}. Ask for less."
        if (largest := max(bundle.get(name, 0) for bundle in resources.bundles)) > max(held):
            return f"a bundle needs {largest:g} {name}, and no node has more than {max(held):g}. Split it."
    return f"the bundles cannot be laid out over the nodes and their GPUs with strategy {resources.strategy}."


def _names(nodes: Iterable[dict[str, float]]) -> set[str]:
    return {"cpu", "gpu", *(name for node in nodes for name in node if name not in ("CPU", "GPU"))}
