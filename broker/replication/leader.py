"""The leader's role: it writes, streams to the followers, and moves the high watermark."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence

from keelmq.broker.replication.commit_rules import InSyncSet, commit_rule_for
from keelmq.broker.replication.config import CHECK_QUORUM_TICKS, ticks
from keelmq.broker.replication.node import Node, log
from keelmq.broker.replication.progress import FollowerProgress, TailCache
from keelmq.broker.state.changes import ConfigurationChanged, FeatureLevelRaised
from keelmq.broker.store.commitlog import MAX_UNFLUSHED_BYTES
from keelmq.broker.store.disk import OutOfDescriptors
from keelmq.broker.store.retention import Retention
from keelmq.broker.store.writer import Writer
from keelmq.protocol.commands.replication import Ack
from keelmq.protocol.errors import Busy, DiskFull, KeelError, NotEnoughReplicas
from keelmq.protocol.features import FEATURE_LEVEL
from keelmq.protocol.packing import Buffer
from keelmq.protocol.units import MIB

_RETENTION_EVERY_TICKS = ticks(500)
# A broker group that has just formed survives a failure only once all its replicas are intact,
# which is worth a wait.
_FORMING_TICKS = ticks(1000)
# A leader is busy if it has written this many bytes in this many ticks.
_BUSY_BYTES = 1 * MIB
_BUSY_TICKS = ticks(1000)
# A follower keeps up if it has all that the leader had so long ago.
_KEEPING_UP_TICKS = ticks(500)


class Leader:
    """Leads for one epoch, and owns its writer, its followers' progress and the in-sync set.

    `open` appends the epoch's opening record. The leader is `established` once that record is
    committed, and with it all before it. It takes writes from then on, unless it is paused. It
    never moves the high watermark to a position before the end of that record.
    """

    def __init__(
        self, node: Node, *, forming: bool, on_close: Callable[[], None] | None = None
    ) -> None:
        """`forming` says that it was elected by all replicas, and not by an intact majority."""
        self.epoch = node.epoch
        self.writer = Writer(node.store, self.epoch)
        self.retention = Retention(self.writer, may_write=lambda: self.refusal() is None)
        self.established = False
        self._node = node
        self._store = node.store
        self._on_close = on_close
        self._tail = TailCache()
        self.progress: dict[int, FollowerProgress] = {}
        self.in_sync = InSyncSet(node)
        self._configuration = node.configuration
        self._take_up_configuration()
        self._paused = False
        self._opening_end: int | None = None  # where the opening record ends
        self._forming_until_tick = node.ticks + _FORMING_TICKS if forming else 0
        self._send_scheduled = False
        self._step_scheduled = False
        self._closed = False
        self._recent_ends = deque([node.store.log.end], maxlen=_BUSY_TICKS)

    def open(self, *, forced: bool) -> None:
        """Raises `DiskFull` if not even the opening record fits."""
        node = self._node
        store = self._store
        node.persist(quorum=min(node.hard_state.quorum, self.quorum))
        self.writer.open_epoch(node.config.me, node.random.getrandbits(63) + 1, forced=forced)
        if node.is_regrouping:
            members = list(node.configuration.members.values())
            self.append_configuration(ConfigurationChanged(members=members))
        if forced and store.state.log_start < store.log.start:  # It was still copying a log.
            self.retention.start_at(store.log.start)
        store.check_start()
        self._opening_end = store.log.end
        store.flusher.flush()
        for follower in self.progress.values():
            follower.send_heartbeat()
        self.advance_commit()

    def close(self) -> None:
        self._closed = True
        self.writer.close()
        self.retention.relocator.close()
        for follower in self.progress.values():
            follower.close()
        if self._on_close is not None:
            self._on_close()

    def append_configuration(self, change: ConfigurationChanged) -> None:
        self.writer.append(change, vital=True)
        self._take_up_configuration()
        self._store.flusher.flush()

    def _take_up_configuration(self) -> None:
        """A member at a new address may be another process, of which nothing is known."""
        node = self._node
        old = self._configuration.members
        self._configuration = node.configuration
        members = self._configuration.members
        for peer, follower in list(self.progress.items()):
            if peer not in members or members[peer].address != old[peer].address:
                del self.progress[peer]
                follower.close()
                self.in_sync.forget(follower)
        for peer in node.peers:
            if peer not in self.progress:
                self.progress[peer] = FollowerProgress(node, peer, self._tail)
            self.progress[peer].votes = peer in self._configuration.voters
        self._voters = [follower for follower in self.progress.values() if follower.votes]
        self._rule = commit_rule_for(node, self._voters, self.in_sync)
        self.quorum = self._rule.quorum

    def keeps_up(self, follower: FollowerProgress) -> bool:
        ends = self._recent_ends
        is_recent = follower.durable >= ends[max(0, len(ends) - _KEEPING_UP_TICKS)]
        has_members = self._configuration.lies_before(follower.durable)
        return follower.streaming and follower.is_heard and is_recent and has_members

    def pause_writes(self) -> None:
        """Refuse writes, so that a follower can catch up entirely."""
        self._paused = True

    def resume_writes(self) -> None:
        self._paused = False

    @property
    def hears_majority(self) -> bool:
        since_tick = self._node.ticks - CHECK_QUORUM_TICKS
        heard = sum(follower.heard_at_tick > since_tick for follower in self._voters)
        return heard + 1 >= self._configuration.majority

    @property
    def is_busy(self) -> bool:
        return self._store.log.end - self._recent_ends[0] >= _BUSY_BYTES

    @property
    def below_min_in_sync(self) -> bool:
        return self._rule.below_min_in_sync

    def min_in_sync_error(self) -> KeelError | None:
        if not self._rule.below_min_in_sync:
            return None
        count = len(self.in_sync.followers) + 1
        name = self._store.options.broker_group
        return NotEnoughReplicas(
            f"broker group {name!r} has {count} in-sync replica(s), and --min-in-sync is "
            f"{self.quorum}: start its slaves, or lower that with `keelmq cluster promote {name} "
            f"{self._node.config.me} --min-in-sync {count}`"
        )

    @property
    def followers_with_space(self) -> int:
        return sum(follower.streaming and not follower.full for follower in self._voters)

    def admit_messages(self, size: int) -> None:
        """Raises `DiskFull` unless enough replicas have room to commit them, or `Busy`."""
        full = [each.peer for each in self._voters if each.streaming and each.full]
        if full and self.followers_with_space + 1 < self.quorum:
            raise DiskFull(
                f"the disks of ids {full} in broker group {self._store.options.broker_group!r} "
                "are full. Free some space there, or lower --retention-time or --retention-size"
            )
        self.retention.admit_messages(size)
        self._store.space.admit_messages(size)

    def refusal(self) -> KeelError | None:
        """Return the reason why nothing may be written right now, if there is one."""
        if error := self.min_in_sync_error():
            return error
        if self._paused or not self.established:
            return Busy("the broker group's leadership is changing hands")
        if self._store.log.end - self._store.stable_position > MAX_UNFLUSHED_BYTES:
            return Busy("the broker's disk or its replicas are not keeping up")
        return None

    def tick(self) -> None:
        for follower in self.progress.values():
            follower.tick()
        self.in_sync.tick()
        self._recent_ends.append(self._store.log.end)
        self.advance_commit()
        self._note_settled()
        if self.refusal() is None:
            self._raise_feature_level()
            self.retention.relocator.tick()
            if self._node.ticks % _RETENTION_EVERY_TICKS == 0 or self.retention.has_news:
                with contextlib.suppress(DiskFull, OutOfDescriptors):
                    self.retention.enforce()

    def on_written(self, position: int, size: int, buffers: Sequence[Buffer]) -> None:
        if self.progress:
            self._tail.add(position, size, buffers)
            if not self._send_scheduled:  # What this turn of the loop writes goes out together.
                self._send_scheduled = True
                self._store.scheduler.soon(self._send_appends)

    def on_ack(self, peer: int, ack: Ack) -> None:
        if peer not in self.progress:
            return
        if ack.sync_flush not in (None, self._store.options.sync_flush):
            self._report_other_flush(peer)
        self.progress[peer].on_ack(ack)
        self.in_sync.update(self.progress[peer])
        self.advance_commit()

    def disconnected(self, peer: int) -> None:
        if peer not in self.progress:
            return
        self.progress[peer].disconnected()
        self.in_sync.update(self.progress[peer])
        self.advance_commit()

    def advance_commit(self) -> None:
        position = self._rule.position()
        watermark = self._store.watermark
        if self._opening_end is None or self._configuration.stamp != self._node.configuration.stamp:
            return  # It is in the midst of appending a record that changes the rule.
        if not self._node.hard_state.intact and self._store.durable >= self._opening_end:
            self._node.persist(intact=True)  # It has the best log, and has it durably.
        if position < self._opening_end:
            return  # A record of an earlier epoch can be on enough replicas and still be replaced.
        if position > watermark.position:
            if self._rule.announces_commits:
                for follower in self.progress.values():
                    follower.announce_commit(position)
            self._commit_in_steps(position, at_least=self._opening_end)
        if not self.established and self._has_formed():
            self.established = True
            self._node.mark_in_touch()
            self._node.persist(quorum=self.quorum)
            if self.refusal() is None:
                self._raise_feature_level()

    def _note_settled(self) -> None:
        node = self._node
        is_new = self._configuration.stamp > node.hard_state.settled
        if is_new and self._configuration.lies_before(self._store.stable_position):
            node.persist(settled=self._configuration.stamp, quorum=self.quorum)
            self._store.has_replicas = self.quorum > 1

    def _commit_in_steps(self, position: int, *, at_least: int) -> None:
        """After a stall, one commit may release more replies than one turn of the loop can send."""
        watermark = self._store.watermark
        step = max(watermark.step_toward(position), at_least)
        watermark.advance(step)
        if step < position and not self._step_scheduled:
            self._step_scheduled = True
            self._store.scheduler.soon(self._take_next_step)

    def _take_next_step(self) -> None:
        self._step_scheduled = False
        if not self._closed:
            self.advance_commit()

    def _raise_feature_level(self) -> None:
        """Raise the log's level to the highest that every replica can read.

        A follower that is away may be going back to an older release, so it keeps the level down.
        """
        level = FEATURE_LEVEL
        since_tick = self._node.ticks - CHECK_QUORUM_TICKS
        for follower in self.progress.values():
            if not follower.streaming or follower.heard_at_tick <= since_tick:
                return
            level = min(level, follower.feature_level)
        if level > self._store.state.feature_level.level:
            with contextlib.suppress(DiskFull):
                self.writer.append(FeatureLevelRaised(level=level))
                if self.progress:
                    log.info("every replica can read feature level %d, so the log has it", level)

    def _report_other_flush(self, peer: int) -> None:
        """It is no reason to refuse the peer, or the setting could not be changed node by node."""
        me = self._node.config.me
        with_sync, with_async = (me, peer) if self._store.options.sync_flush else (peer, me)
        self._node.report_problem(
            "flush",
            f"broker {with_sync} has --flush sync, but broker {with_async} has async, so an "
            "acknowledged message may not be fsynced where it counts: give all of a group's "
            "brokers the same --flush",
            minor=True,
        )

    def _has_formed(self) -> bool:
        waited = self._node.ticks >= self._forming_until_tick
        return waited or all(follower.counts_toward_commit for follower in self._voters)

    def _send_appends(self) -> None:
        self._send_scheduled = False
        for follower in self.progress.values():
            follower.send_appends()
        needed = (follower.sent for follower in self.progress.values() if follower.streaming)
        self._tail.forget_before(min(needed, default=self._store.log.end))
