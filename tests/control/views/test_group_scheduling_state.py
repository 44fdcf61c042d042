from aliquot.util.placement_group import placement_group, placement_group_table, remove_placement_group


def test_the_table_tells_a_group_that_waits_its_turn_from_one_that_can_never_fit(start):
    start(num_gpus=2)
    groups = [placement_group([{"GPU": 0.6}] * count) for count in (2, 1, 3, 1)]
    assert groups[0].wait()
    remove_placement_group(groups[-1])

    states = [placement_group_table(group)["stats"]["scheduling_state"] for group in groups]

    assert states == ["FINISHED", "NO_RESOURCES", "INFEASIBLE", "REMOVED"]
