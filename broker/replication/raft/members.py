"""Changing a Raft group's members, one voter at a time.

    add         a learner that is `joining`, and then a `voter` once it has caught up
    remove      a learner that is `leaving`, and then no member
    readdress   a learner that is `joining` at the new address, and then a `voter` again

An operator's request takes the first step, and any leader takes the second. A configuration is in
force once it is appended. Each differs from the last by one voter at most, so their majorities
overlap. That is why a voter cannot simply move: its old process may still run, and vote as well.
"""

from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.node import Node, log
from keelmq.broker.state.changes import ConfigurationChanged, Member
from keelmq.broker.state.configuration import Configuration
from keelmq.protocol.commands.replication import FOUNDING
from keelmq.protocol.errors import Busy, InvalidArgument, WouldLoseQuorum

MAX_MEMBERS = 16


class MemberChanges:
    """What one leader does about its group's members. All of its state is in the log."""

    def __init__(self, node: Node, leader: Leader) -> None:
        self._node = node
        self._leader = leader
        self._configuration = node.configuration

    @property
    def may_change(self) -> bool:
        """An established leader has committed a record of its own epoch. Until then, an earlier
        leader's change may yet come back, and its majority need not overlap with this one's.
        """
        node = self._node
        is_settled = node.hard_state.settled == self._configuration.stamp and node.persisted
        return is_settled and self._leader.refusal() is None

    def wanted_for_add(self, broker_id: int, address: str) -> list[Member] | None:
        """Return the members after the first step, or None if that has been taken."""
        known = self._configuration.members.get(broker_id)
        if known is not None and known.address == address and known.state != "leaving":
            # A founder that came back empty, with --join, learns the members only from the log.
            follower = self._leader.progress.get(broker_id)
            if self._configuration.stamp == FOUNDING and follower and not follower.intact:
                return list(self._configuration.members.values())
            return None
        others = self._configuration.members_but(broker_id)
        if holder := next((each for each in others if each.address == address), None):
            raise InvalidArgument(f"{address} is the address of broker {holder.id}")
        if len(others) >= MAX_MEMBERS:
            raise InvalidArgument(f"a broker group has at most {MAX_MEMBERS} brokers")
        return self._checked([*others, Member(broker_id, address, "joining")])

    def wanted_for_removal(self, broker_id: int) -> list[Member] | None:
        known = self._configuration.members.get(broker_id)
        if known is None or known.state == "leaving":
            return None
        others = self._configuration.members_but(broker_id)
        return self._checked([*others, known._replace(state="leaving")])

    def append(self, members: list[Member]) -> None:
        """A leader must hand over before it loses its own vote."""
        assert self._node.config.me in Configuration(members).voters
        if not self.may_change:
            raise Busy("the last change of the group's members is not committed yet")
        self._leader.append_configuration(ConfigurationChanged(members=members))
        log.info("the members are now %s", ", ".join(f"{it.id} ({it.state})" for it in members))

    def take_next_step(self) -> None:
        for learner in self._configuration.learners if self.may_change else ():
            others = self._configuration.members_but(learner.id)
            if learner.state == "leaving":
                return self.append(others)
            if self.obstacle_for(learner) is None:
                return self.append([*others, learner._replace(state="voter")])
        return None

    def obstacle_for(self, learner: Member) -> str | None:
        """Say why a learner cannot vote yet."""
        follower = self._leader.progress[learner.id]
        archive = self._node.store.state.archive
        if not follower.streaming or not follower.is_heard:
            return f"it does not take the log at {learner.address}"
        if not self._leader.keeps_up(follower):
            return "it is copying the log"
        if not follower.intact:
            return "it has yet to hear from enough of the other brokers"
        if archive.settings.is_shared and follower.probe_id != archive.settings.probe_id:
            return "it has yet to reach the group's archive"
        others = self._configuration.members_but(learner.id)
        return self._lack_of_quorum(Configuration([*others, learner._replace(state="voter")]))

    def _checked(self, members: list[Member]) -> list[Member]:
        wanted = Configuration(members)
        if wanted.voters != self._configuration.voters:
            if len(wanted.voters) < 2:
                raise WouldLoseQuorum("that would leave fewer than 2 voters: add a broker first")
            if lack := self._lack_of_quorum(wanted):
                raise WouldLoseQuorum(f"{lack}: start them, or remove them first")
        return members

    def _lack_of_quorum(self, wanted: Configuration) -> str | None:
        leader = self._leader
        unfit = [
            peer
            for peer, follower in leader.progress.items()
            if peer in wanted.voters and not (follower.intact and leader.keeps_up(follower))
        ]
        if len(wanted.voters) - len(unfit) >= wanted.majority:
            return None
        return (
            f"the voters {wanted.voters} would need {wanted.majority} of them to commit, but "
            f"{unfit} are down, recovering or far behind"
        )
