"""The role that a replica has now, and the changes from one role to another."""

from collections.abc import Callable

from keelmq.broker.replication.config import CHECK_QUORUM_TICKS, LEASE_TICKS
from keelmq.broker.replication.follower import Follower
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.progress import FollowerProgress, TailCache
from keelmq.broker.replication.repair.truncation import Truncator
from keelmq.broker.state.epochs import show_epoch
from keelmq.protocol.commands.replication import Resign
from keelmq.protocol.errors import DiskFull, NotLeader


class Roles:
    """Owns the object of the current role. A `LeaderPolicy` decides when the role changes.

    A replica is the `leader`, or a `follower`, or it streams its log to a `collector`, which is a
    peer that is being promoted. Between these, as during an election, it has no role. When a leader
    loses its role, every reply that waits for a commit fails with an unknown outcome.
    """

    def __init__(self, node: Node, truncator: Truncator) -> None:
        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self.collector: FollowerProgress | None = None
        self._node = node
        self._truncator = truncator

    def become_leader(
        self, *, forming: bool, forced: bool, on_close: Callable[[], None] | None = None
    ) -> None:
        """Lead in the current epoch. If the disk is too full for that, it is left with no role."""
        self.drop()
        self.leader = Leader(self._node, forming=forming, on_close=on_close)
        try:
            self.leader.open(forced=forced)
        except DiskFull as error:
            self._node.report_problem("disk", f"cannot lead: {error}")
            self.drop()
            return
        if self._node.config.mode != "none":
            log.info("leading in epoch %s", show_epoch(self._node.epoch))

    def become_follower(self, source: int, epoch: int, *, forced: bool, keeps_copies: bool) -> None:
        self._node.persist(epoch=epoch)  # In Raft, it may have voted for a loser of this term.
        self.drop()
        self.follower = Follower(
            self._node, source, self._truncator, forced=forced, keeps_copies=keeps_copies
        )
        log.info("following broker %d in epoch %s", source, show_epoch(epoch))

    def stream_to_collector(self, peer: int) -> None:
        if self.collector is None and self.follower is None:
            self.collector = FollowerProgress(self._node, peer, TailCache())
            self.collector.send_heartbeat()

    def tick_collector(self) -> None:
        if self.collector is not None:
            self.collector.tick()
            if self._node.ticks - self.collector.heard_at_tick > CHECK_QUORUM_TICKS:
                self._drop_collector()

    def live_source(self) -> int | None:
        """Return the id of the replica that it follows, if that was heard from recently."""
        follower = self.follower
        if follower is None or follower.heard_at_tick is None:
            return None
        return follower.source if self._node.ticks - follower.heard_at_tick < LEASE_TICKS else None

    def resign(self) -> None:
        """Drop the role, and tell the peers if it was the leader's."""
        if self.leader is not None:
            for peer in self._node.peers:
                self._node.send(peer, Resign())
        self.drop()

    def drop(self) -> None:
        leader = self.leader
        self.leader = None
        self.follower = None
        self._drop_collector()
        if leader is not None:
            leader.close()
            error = not_leader_error(self._node, leader_id=None, outcome_unknown=True)
            self._node.store.watermark.fail_waiters(error)

    def _drop_collector(self) -> None:
        if self.collector is not None:
            self.collector.close()
            self.collector = None


def not_leader_error(node: Node, leader_id: int | None, *, outcome_unknown: bool) -> NotLeader:
    state = "is stopping" if node.shutting_down else "does not lead its group"
    return NotLeader(
        f"broker {node.store.options.broker_group!r} id {node.config.me} {state}",
        outcome_unknown=outcome_unknown,
        details={"leader_id": leader_id},
    )
