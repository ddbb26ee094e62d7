"""The `LeaderPolicy` of `--replication raft`."""

from contextlib import suppress

from keelmq.broker.replication.config import ROUND_TRIP_TICKS, ticks
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.policy import LeaderPolicy
from keelmq.broker.replication.raft.election import Election
from keelmq.broker.replication.raft.members import MemberChanges
from keelmq.broker.replication.raft.transfer import LeaderTransfer
from keelmq.broker.replication.roles import Roles
from keelmq.broker.store.disk import OutOfDescriptors
from keelmq.protocol.commands.replication import (
    FOUNDING,
    LeaderHeartbeat,
    PeerMessage,
    TimeoutNow,
    VoteReply,
    VoteRequest,
)
from keelmq.protocol.errors import DiskFull

# By then a leader has told a broker that it is adding of a committed configuration.
_LEARN_MEMBERS_TICKS = ticks(3000)


class RaftPolicy(LeaderPolicy):
    """The replicas elect a leader. It steps down without a majority, and transfers when asked."""

    leads_before_established = False
    stand_in_after_ticks = ticks(2500)  # An election is usually over by then.

    def __init__(self, node: Node, roles: Roles) -> None:
        super().__init__(node, roles)
        self.election = Election(node, self._on_elected)
        self.transfer = LeaderTransfer(node)
        self._ticks_without_members = 0

    @property
    def campaigning(self) -> bool:
        return self.election.campaigning

    def tick(self) -> None:
        leader = self._roles.leader
        if leader is None:
            self.election.tick()
            self._report_if_left_out()
        elif self._node.is_outdated:
            log.warning("stepping down: the group has since changed its members")
            self._roles.resign()
        elif leader.hears_majority:
            self.transfer.tick(leader)
            if self._node.configuration.learners:
                with suppress(DiskFull, OutOfDescriptors):
                    MemberChanges(self._node, leader).take_next_step()
        else:
            log.warning("stepping down: a majority has not been heard from")
            self._roles.resign()

    def follow(self, peer: int, epoch: int) -> None:
        self.election.reset_timer()
        # What an elected leader lacks was never acknowledged, so no copy of it is needed.
        self._roles.become_follower(peer, epoch, forced=False, keeps_copies=False)

    def on_heartbeat(self, heartbeat: LeaderHeartbeat) -> bool:
        is_fresh = heartbeat.echo is None or self._node.ticks - heartbeat.echo < ROUND_TRIP_TICKS
        if is_fresh:
            self.election.reset_timer()
        return is_fresh

    def on_vote_request(self, peer: int, request: VoteRequest) -> bool:
        return self.election.on_vote_request(peer, request, has_leader=self.leader_id is not None)

    def on_message(self, peer: int, message: PeerMessage) -> None:
        match message:
            case VoteReply():
                self.election.on_vote_reply(peer, message)
            case TimeoutNow() if self._node.is_from_leader(peer, message) and self._node.eligible:
                self._roles.drop()
                self.election.campaign(pinned=message.pinned)

    def on_ack(self) -> None:
        self.transfer.advance()

    def on_source_lost(self) -> None:
        # A closed socket is quicker proof than a timeout. If it misleads, the pre-vote fails.
        self.election.start_pre_vote()

    def begin_shutdown(self, leader: Leader) -> None:
        self.transfer.tick(leader)

    def ready_to_stop(self, leader: Leader) -> bool:
        return self.transfer.successor(leader) is None

    def _report_if_left_out(self) -> None:
        node = self._node
        knows_members = node.configuration.members or node.hard_state.settled != FOUNDING
        if self.leader_id is None or knows_members:
            self._ticks_without_members = 0
        else:
            self._ticks_without_members += 1
        if self._ticks_without_members > _LEARN_MEMBERS_TICKS:
            cause = "it has --join, but the log does not list the members yet"
        elif self.leader_id is None and not node.is_voter:
            cause = "no leader sends it the log. If it was removed, stop it"
        else:
            node.clear_problem("members")
            return
        node.report_problem(
            "members",
            f"this broker has no vote, and {cause}. To add it, run `keelmq cluster add "
            f"{node.store.options.broker_group} {node.config.me} HOST:PORT`",
        )

    def _on_elected(self, forming: bool, pinned: bool) -> None:
        self.transfer.on_elected(pinned=pinned)
        self._roles.become_leader(
            forming=forming, forced=False, on_close=self.transfer.on_stepped_down
        )
