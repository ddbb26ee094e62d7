"""An operator who changes a Raft group's members, and the rules for those changes."""

from functools import partial

from keelmq.broker.replication.raft.members import MemberChanges
from keelmq.broker.state.changes import ConfigurationChanged
from keelmq.protocol.commands.replication import FOUNDING
from keelmq.protocol.errors import KeelError, StorageError
from simulator.checker import require

_CONFIGURATION_BYTES = 200


class MemberModel:
    """Owns the voters of each configuration that any machine has appended, read from its bytes."""

    def __init__(self, founders):
        self.voters = {FOUNDING: set(founders)}  # by stamp
        self.committed = [FOUNDING]

    def note_appended(self, header, payload):
        members = ConfigurationChanged.from_payload(payload).members
        voters = {member.id for member in members if member.state == "voter"}
        self.voters[header.epoch, header.position] = voters

    def note_committed(self, header):
        stamp = header.epoch, header.position
        changed = self.voters[stamp] ^ self.voters[self.committed[-1]]
        require(len(changed) <= 1, f"the voters {changed} changed at once")
        self.committed.append(stamp)

    @property
    def fewest_voters(self):
        """Go by all that may yet be in force."""
        since = self.committed[-2:][0]
        return min(len(voters) for stamp, voters in self.voters.items() if stamp >= since)


def add(world, machine, broker_id):
    address = world.machines[broker_id].address
    machine.call(partial(_ask, world, lambda changes: changes.wanted_for_add(broker_id, address)))


def remove(world, machine, broker_id):
    machine.call(partial(_ask, world, lambda changes: changes.wanted_for_removal(broker_id)))


def _ask(world, wanted_of, replica):
    """Do as the broker's handlers do. A refusal is dropped."""
    if replica.leader is None or replica.store.state.feature_level.level < 2:
        return
    changes = MemberChanges(replica.node, replica.leader)
    try:
        members = wanted_of(changes)
        if members is None:
            return
        if any(each.id == replica.config.me and each.state == "voter" for each in members):
            changes.append(members)
            for step in range(2):
                world.retention.note_write((step, world.clock.now_ms), _CONFIGURATION_BYTES)
        else:
            replica.hand_over(lambda error: None)
    except StorageError:
        raise
    except KeelError:
        pass


def reach_voters(world, wanted):
    """Repeat requests until exactly these machines are the members, and all of them vote."""

    def is_reached():
        if (leader := world.leader()) is None:
            return False
        configuration = leader.replica.node.configuration
        missing = set(wanted) - set(configuration.voters)
        extra = set(configuration.members) - set(wanted)
        for broker_id in sorted(missing):
            add(world, leader, broker_id)
        for broker_id in () if missing else sorted(extra):
            remove(world, leader, broker_id)
        is_committed = world.members.voters[world.members.committed[-1]] == set(wanted)
        return is_committed and not missing and not extra

    world.run_until(is_reached, f"the change to {wanted}", within_ms=60_000)
