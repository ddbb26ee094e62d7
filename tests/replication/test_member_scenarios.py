import pytest

from simulator import member_scenarios, members
from simulator.members import reach_voters
from simulator.scenarios import isolate, working

pytestmark = pytest.mark.slow

SCENARIOS = [
    scenario
    for name, scenario in vars(member_scenarios).items()
    if getattr(scenario, "__module__", "") == member_scenarios.__name__ and name[0] != "_"
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_checker_finds_nothing_wrong_when(scenario):
    scenario()


def test_the_next_leader_finishes_a_change():
    world, leader, *_others, spare = working(0, spares=1)
    isolate(world, spare)
    members.add(world, leader, spare.id)
    world.progress()
    world.heal()
    leader.kill()
    world.run_until(lambda: spare in world.voters(), "the promotion")
    world.finish()


def test_truncation_undoes_a_change():
    world, leader, first, _second, _third = working(0, size=4)
    isolate(world, leader)
    members.remove(world, leader, first.id)
    world.clock.run(10)
    assert first.id not in leader.replica.node.configuration.voters
    world.progress()
    world.finish()
    assert leader.replica.node.configuration.voters == [0, 1, 2, 3]


def test_without_their_hard_states_the_replicas_regroup_by_their_settings():
    world, *_machines = working(0, spares=1)
    reach_voters(world, [0, 1, 2, 3])
    world.progress()
    world.machines[3].kill()
    for machine in world.others(world.machines[3]):
        machine.kill()
        machine.disk.remove("identity.json")
        machine.start()
    leader = world.progress()
    assert list(leader.replica.node.configuration.members) == [0, 1, 2]
    world.finish()


def test_one_replica_without_its_hard_state_does_not_regroup_the_others():
    world, *_machines = working(0, spares=2)
    reach_voters(world, [0, 1, 2, 3, 4])
    world.progress()
    reset = world.machines[0]
    reset.kill()
    reset.disk.remove("identity.json")
    world.network.part([0, 1, 2], [3, 4])
    reset.start()
    world.clock.run(8000)
    assert not reset.replica.leading
    world.finish()
    assert reset.replica.node.configuration.voters == [0, 1, 2, 3, 4]
