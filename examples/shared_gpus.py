"""Trainers and samplers share four GPUs by bundle: rank i of each set runs on GPU i.

On a machine with fewer than four GPUs the missing ones are logical, so this runs anywhere.
"""

import os

import aliquot
from aliquot.util.placement_group import PlacementGroupSchedulingStrategy, placement_group

RANKS = 4


@aliquot.remote(num_gpus=0.5)
class Rank:
    def device(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


aliquot.init(num_gpus=RANKS)
group = placement_group([{"GPU": 1}] * RANKS)
bundles = [PlacementGroupSchedulingStrategy(group, bundle_index=rank) for rank in range(RANKS)]

roles = {
    role: [Rank.options(scheduling_strategy=bundle).remote() for bundle in bundles]
    for role in ("trainer", "sampler")
}
for role, ranks in roles.items():
    for rank, device in enumerate(aliquot.get([actor.device.remote() for actor in ranks])):
        print(f"{role} {rank} runs on GPU {device}")
