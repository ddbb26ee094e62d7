"""Scripted faults around changes of members. Random seeds seldom get to these corners."""

from simulator import members
from simulator.checker import require
from simulator.members import reach_voters
from simulator.scenarios import SMALL, isolate, working


def _until(world, condition):
    """Stop right after the event that makes it true."""
    for _ in range(200_000):
        if condition():
            return
        world.clock.run(0.1)
    require(False, "a step of the scenario did not happen")


def _voters_of(machine):
    return machine.replica.node.configuration.voters


def _only_connect(world, *groups):
    world.network.heal()
    for group in groups:
        ids = [machine.id for machine in group]
        world.network.part(ids, set(world.machines) - set(ids))
    for machine in world.others(*[machine for group in groups for machine in group]):
        isolate(world, machine)


def _stop_sending(world):
    for client in *world.producers, world.pending_client:
        client.sending = False
    world.clock.run(300)


def _send_again(world):
    for client in *world.producers, world.pending_client:
        client.sending = True


def _add_as_learner(world, leader, machine):
    world.clock.run(300)
    members.add(world, leader, machine.id)
    world.clock.run(300)
    require(leader.replica.node.configuration.learners, "the addition did not happen")


def _finish(world):
    _send_again(world)
    world.clock.run(6000)
    world.heal()
    world.progress()
    world.finish()


def two_leaders_each_remove_another_voter():
    """The fault in the first form of Raft's single changes: the two majorities do not overlap."""
    world, first, *rest = working(0, size=4)
    _stop_sending(world)
    isolate(world, first)
    members.remove(world, first, rest[0].id)
    _until(world, lambda: len(_voters_of(first)) == 3)
    first.pause()
    rest[0].call(lambda replica: replica.policy.election.campaign())
    second, helper, bystander = rest
    _until(world, lambda: second.replica.leader is not None)
    _only_connect(world, [second, helper])
    for _ in range(20):
        members.remove(world, second, first.id)
        world.clock.run(10)
    _send_again(world)
    world.clock.run(1000)
    _only_connect(world, [first, bystander])
    first.resume()
    _finish(world)


def a_cut_off_leader_removes_the_other_side():
    world, leader, friend, *majority = working(0, size=5)
    _only_connect(world, [leader, friend], majority)
    for machine in majority[:2]:
        members.remove(world, leader, machine.id)
        world.clock.run(50)
    _finish(world)


def the_leader_dies_as_it_removes_a_voter():
    """Three of four are left, and must go on whoever has the record."""
    world, leader, leaving, *others = working(0, size=4)
    _stop_sending(world)
    world.network.part([leader.id], [machine.id for machine in others])
    members.remove(world, leader, leaving.id)
    world.clock.run(200)
    leader.kill()
    _send_again(world)
    world.progress()
    world.finish()


def a_removed_voter_returns_from_a_later_term():
    world, leader, removed, *others = working(0, size=4)
    isolate(world, removed)
    reach_voters(world, [leader.id, *(machine.id for machine in others)])
    removed.call(lambda replica: replica.policy.election.campaign())
    world.clock.run(100)
    epochs = len(world.checker.leaders)
    world.heal()
    world.clock.run(5000)
    require(len(world.checker.leaders) == epochs, "a removed replica deposed the leader")
    require(not removed.replica.standing_in, "a removed replica serves readers")
    world.finish()


def an_emptied_voter_meets_one_that_missed_every_change():
    """Retention has passed it, so its log no longer shows that the members have changed."""
    world, leader, *machines = working(0, options=SMALL, spares=2)
    stale, emptied = [machine for machine in machines if not machine.joins]
    spares = [machine for machine in machines if machine.joins]
    isolate(world, stale)
    reach_voters(world, list(world.machines))
    isolate(world, emptied)
    world.run_until(lambda: leader.store.log.start > emptied.store.log.end, "retention")
    _only_connect(world, [leader, emptied, *spares])
    _until(world, lambda: not emptied.store.log.starts)
    _only_connect(world, [leader, *spares], [stale, emptied])
    _finish(world)


def a_voter_loses_the_record_that_promoted_a_learner():
    """Both voters of the older configuration agree, and only the learner has the acknowledged."""
    world, leader, *machines = working(0, spares=1)
    stale, _removed, learner = machines
    reach_voters(world, [leader.id, stale.id])
    isolate(world, learner)
    _add_as_learner(world, leader, learner)
    _only_connect(world, [leader, stale, learner])
    _until(world, lambda: learner.id in _voters_of(leader))
    _only_connect(world, [leader, learner])
    world.progress()
    _only_connect(world, [leader, stale])
    leader.wipe()
    leader.joins = True
    leader.start()
    world.clock.run(6000)
    require(stale.replica.leader is None, "a stale replica leads")
    _finish(world)


def a_voter_and_a_learner_are_cut_off():
    world, leader, cut_off, other, learner = working(0, size=4)
    reach_voters(world, [leader.id, cut_off.id, other.id])
    isolate(world, learner)
    _add_as_learner(world, leader, learner)
    _only_connect(world, [leader, other], [cut_off, learner])
    world.clock.run(6000)
    require(len(world.checker.leaders) == 1, "a stale replica leads")
    _finish(world)


def a_voter_is_wiped_as_an_empty_learner_is_added():
    """The learner knows no members yet, and gets no records until the voter counts again."""
    world, leader, wiped, _removed, learner = working(0, spares=1)
    reach_voters(world, [leader.id, wiped.id])
    world.clock.run(300)
    wiped.wipe()
    members.add(world, leader, learner.id)
    world.clock.run(300)
    wiped.start()
    world.progress()
    world.finish()
