import pytest

from keelmq.broker.replication.config import ReplicationConfig
from keelmq.protocol.errors import StorageError
from simulator import member_scenarios, members
from simulator.members import reach_voters
from simulator.scenarios import isolate, working
from simulator.world import World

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


def test_a_grown_founder_without_its_hard_state_does_not_go_on_alone():
    world = World(0, size=1, config=ReplicationConfig("none"), spares=2)
    world.grow_into_raft()
    reach_voters(world, [0, 1, 2])
    founder = world.machines[0]
    founder.kill()
    founder.disk.remove("identity.json")
    with pytest.raises(StorageError, match=r"members \[0, 1, 2\]: use --join"):
        founder.start()
    founder.joins = True
    world.finish()


def test_a_founder_that_joins_a_group_which_never_changed_says_so_and_can_be_added():
    world, leader, wiped, _other = working(0)
    wiped.wipe()
    wiped.joins = True
    wiped.start()
    world.clock.run(4000)
    assert "does not list the members yet" in wiped.replica.node.problem
    members.add(world, leader, wiped.id)
    world.run_until(lambda: not wiped.may_lack_data, "the recovery")
    leader.kill()
    world.progress()
    world.finish()


def test_a_leader_steps_down_once_a_nameserver_lists_later_members():
    world, leader, *_others = working(0)
    leader.replica.node.listed_settled = leader.replica.node.epoch + 1, 0
    world.clock.run(50)
    assert leader.replica.leader is None
