"""GPUs that differ in size or fail, and requests in bytes: how they arise, and what must then hold."""

import random

from aliquot._core import CLUSTER, GPU_MEMORY, WHOLE
from aliquot._gpu_memory import request_for
from aliquot._wire import messages
from aliquot._wire.specs import DeviceSpec
from tests.simulation.violations import require

GIB = 1 << 30


class Devices:
    """It draws its own random numbers, so the seeds that do not use it are left as they were."""

    def __init__(self, world, is_used):
        self.world, self.rng = world, random.Random(f"devices {world.seed}")
        self.is_used = is_used
        self.rate = self.rng.choice((0, 0.001, 0.004)) * self.is_used
        self._failed = set()  # By node and position.

    @property
    def state(self):
        return self.world.controller.state

    def described(self, count):
        if not self.is_used:
            return tuple((str(device), None, None) for device in range(count))
        choice = self.rng.choice
        return tuple(
            DeviceSpec(
                str(device), None, None, choice((24, 40, 80)) * GIB, choice((-1, 0, 1)), choice((0, 1))
            )
            for device in range(count)
        )

    def perhaps_in_bytes(self, amounts):
        if not self.is_used or "GPU" not in dict(amounts) or self.rng.random() < 0.5:
            return amounts
        return tuple(sorted((dict(amounts) | request_for(self.rng.choice((7, 20, 24, 50)) * GIB)).items()))

    def maybe_act(self):
        if self.rate and self.rng.random() < self.rate:
            agent = self.rng.choice(list(self.world.agents.values()))
            if agent.spec.devices:
                device = self.rng.randrange(len(agent.spec.devices))
                self._failed.add((agent.spec.id, device))
                agent.uplink(0, messages.DeviceFailed(device, "it fell off the bus"))

    def check_grant(self, node, grant, asked):
        """Return what was asked, with bytes as the share that they must be of the granted device."""
        failed = self.state.nodes[node.id].failed_devices if node.id in self.state.nodes else {}
        require(not failed.keys() & dict(grant.gpus).keys(), "work was granted a device that has failed")
        if units := asked.pop(GPU_MEMORY, 0):
            ((device, share),) = grant.gpus
            size = DeviceSpec(*node.devices[device]).memory
            require((share - 1) * size < units <= share * size, f"a share of {share} is not its bytes")
            asked["GPU"] = share
        return asked

    def settled(self):
        """A bundle may get other devices, or move, once one on its node has failed."""
        checker, ailing = self.world.checker, {node for node, _ in self._failed}
        if ailing:
            checker.seen_places = {key: at for key, at in checker.seen_places.items() if at[0] not in ailing}
            for actor, (worker, node, _) in checker.births.items():
                if node in ailing:
                    checker.births[actor] = worker, "", ()

    def at_rest(self):
        state, ledger = self.state, self.state.ledger
        known = {(id, device) for id, node in state.nodes.items() for device in node.failed_devices}
        require(known == {each for each in self._failed if each[0] in state.nodes}, "a failure is forgotten")
        for id, holding in self.world.checker.holdings.items():
            is_stranded = any((holding.node, device) in known for device, _ in holding.grant.gpus)
            require(not is_stranded, f"worker {id} runs on with a device that has failed")
        for group in state.groups.values():
            if group.pool is state.cluster and group.inside.number is not None:
                for index in group.indices:
                    self._check_mended(group, index, ledger.bundle_node(group.inside.number, index))

    def _check_mended(self, group, index, host):
        ledger, wanted = self.state.ledger, dict(group.spec.bundles[index]).get("GPU", 0)
        if host >= 0 and not self.state.nodes_by_number[host].drain_reason:
            lacking = wanted - ledger.total(group.inside.number, index).get("GPU", 0)
            spare = sum(free for _, _, free in ledger.devices(CLUSTER, host) if free == WHOLE)
            require(not 0 < lacking <= spare, f"bundle {index} lacks a GPU although its node has one free")


def share_on(node, device, amounts):
    """What a request for GPUs takes of this device."""
    if GPU_MEMORY not in amounts:
        return min(amounts["GPU"], WHOLE)
    return -(-amounts[GPU_MEMORY] // DeviceSpec(*node.devices[device]).memory)
