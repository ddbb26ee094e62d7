"""Raft's leader transfer.

A leader transfers its role when an operator asks, when it is stopping, when its disk is stalled or
full, or when the preferred leader has kept up for a while.
"""

from collections.abc import Callable
from dataclasses import dataclass

from keelmq.broker.replication.config import ticks
from keelmq.broker.replication.leader import Leader
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.progress import APPEND_BYTES, WINDOW_BYTES, FollowerProgress
from keelmq.broker.state.epochs import leader_of
from keelmq.protocol.commands.replication import TimeoutNow
from keelmq.protocol.errors import Busy, InvalidArgument, KeelError, NotLeader, Unavailable

TransferDone = Callable[[KeelError | None], object]

_TIMEOUT_TICKS = ticks(2000)
# The preferred leader must keep up for a while before it gets the role. That wait doubles with each
# transfer to it, so that one that keeps failing cannot make the role flap.
_MIN_PREFERRED_WAIT_TICKS = ticks(3000)
_MAX_PREFERRED_WAIT_TICKS = ticks(300_000)
_RESET_PREFERRED_WAIT_AFTER_TICKS = ticks(600_000)


@dataclass
class _Attempt:
    target: FollowerProgress
    deadline_tick: int
    done: TransferDone | None  # set if an operator asked
    pins: bool  # whether the operator chose that target
    timeout_now_sent: bool = False


class LeaderTransfer:
    """Owns the one transfer that may be under way, and decides when to start one.

    Writes pause until the target has the whole log and all of it is committed, so that no write is
    left with an unknown outcome. Only then is `TimeoutNow` sent. If the target does not take over
    in time, writes resume.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._attempt: _Attempt | None = None
        self._pinned = False  # whether an operator chose this leader, which outranks the preference
        self._retry_at_tick = 0
        self._preferred_ready_ticks = 0  # how long the preferred leader has been the best successor
        self._preferred_wait_ticks = _MIN_PREFERRED_WAIT_TICKS
        self._preferred_tried_at_tick = 0

    def on_elected(self, *, pinned: bool) -> None:
        self._pinned = pinned
        self._preferred_ready_ticks = 0

    def on_stepped_down(self) -> None:
        attempt = self._attempt
        self._attempt = None
        if attempt is not None and attempt.done is not None:
            succeeded = leader_of(self._node.epoch) == attempt.target.peer
            attempt.done(None if succeeded else NotLeader("the leader lost its role meanwhile"))

    def request(
        self, leader: Leader, target: int, done: TransferDone, *, pins: bool = True
    ) -> None:
        if target == self._node.config.me:
            self._pinned = True
            done(None)
        elif target not in leader.progress:
            members = list(self._node.configuration.members)
            raise InvalidArgument(f"the group has no id {target}, only {members}")
        elif self._attempt is not None:
            raise Busy("the leader is already handing over")
        elif not self._can_take_over(leader.progress[target]):
            raise Unavailable(f"broker {target} is down, recovering, far behind or no voter")
        else:
            self._begin(leader, leader.progress[target], "an operator asked", done, pins=pins)

    def tick(self, leader: Leader) -> None:
        node = self._node
        attempt = self._attempt
        if attempt is None:
            if leader.established and node.ticks >= self._retry_at_tick:
                self._begin_if_needed(leader)
        elif node.ticks < attempt.deadline_tick and attempt.target.streaming:
            attempt.timeout_now_sent = False  # It may have been lost.
            self.advance()
        else:
            peer = attempt.target.peer
            log.warning("broker %d did not take over in time", peer)
            self._attempt = None
            leader.resume_writes()
            if attempt.target.streaming:  # If it has gone, another can be tried at once.
                self._retry_at_tick = node.ticks + _TIMEOUT_TICKS
            if attempt.done is not None:
                attempt.done(Unavailable(f"broker {peer} did not take over in time"))

    def advance(self) -> None:
        """Send `TimeoutNow` if the target has caught up."""
        attempt = self._attempt
        if attempt is None or attempt.timeout_now_sent:
            return
        store = self._node.store
        if attempt.target.received == store.watermark.position == store.log.end:
            attempt.timeout_now_sent = True
            self._node.send(attempt.target.peer, TimeoutNow(pinned=attempt.pins))

    def successor(self, leader: Leader) -> FollowerProgress | None:
        """Return the follower that is best able to take over, if any is."""
        preferred = self._node.config.preferred
        return max(
            filter(self._can_take_over, leader.progress.values()),
            key=lambda follower: (not follower.full, follower.peer == preferred, follower.durable),
            default=None,
        )

    def _begin_if_needed(self, leader: Leader) -> None:
        node = self._node
        successor = self.successor(leader)
        is_preferred = successor and successor.peer == node.config.preferred and not successor.full
        self._preferred_ready_ticks = self._preferred_ready_ticks + 1 if is_preferred else 0
        if node.ticks - self._preferred_tried_at_tick > _RESET_PREFERRED_WAIT_AFTER_TICKS:
            self._preferred_wait_ticks = _MIN_PREFERRED_WAIT_TICKS
        if successor is None:
            return
        if node.shutting_down:
            self._begin(leader, successor, "this broker is stopping")
        elif node.disk_stalled and node.store.watermark.position > node.store.flusher.position:
            self._begin(leader, successor, "this broker's disk has stalled")
        elif node.store.space.is_full and leader.followers_with_space >= leader.quorum:
            self._begin(leader, successor, "this broker's disk is full")
        elif not self._pinned and self._preferred_ready_ticks >= self._preferred_wait_ticks:
            doubled = 2 * self._preferred_wait_ticks
            self._preferred_wait_ticks = min(doubled, _MAX_PREFERRED_WAIT_TICKS)
            self._preferred_ready_ticks = 0
            self._preferred_tried_at_tick = node.ticks
            self._begin(leader, successor, "it is the preferred leader")

    def _can_take_over(self, follower: FollowerProgress) -> bool:
        node = self._node
        return (
            follower.counts_toward_commit
            and follower.eligible
            and follower.is_heard
            and node.store.watermark.position - follower.received <= WINDOW_BYTES + APPEND_BYTES
        )

    def _begin(
        self,
        leader: Leader,
        target: FollowerProgress,
        why: str,
        done: TransferDone | None = None,
        *,
        pins: bool = False,
    ) -> None:
        log.info("handing over to broker %d: %s", target.peer, why)
        self._attempt = _Attempt(target, self._node.ticks + _TIMEOUT_TICKS, done, pins)
        leader.pause_writes()
        self.advance()
