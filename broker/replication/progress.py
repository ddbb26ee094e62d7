"""What a leader knows of each follower, and the streaming of the log to it."""

from collections.abc import Sequence
from functools import partial

from keelmq.broker.replication.config import HEARTBEAT_TICKS, LEASE_TICKS, ticks
from keelmq.broker.replication.node import Node
from keelmq.broker.store.scan import read_sound_records
from keelmq.protocol.commands.replication import (
    Ack,
    Append,
    CommitNotice,
    LeaderHeartbeat,
    LogSummary,
)
from keelmq.protocol.errors import CorruptData
from keelmq.protocol.features import FIRST_FEATURE_LEVEL
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import MAX_RECORD_BYTES
from keelmq.protocol.units import MIB

WINDOW_BYTES = 16 * MIB
APPEND_BYTES = 1 * MIB
_TAIL_CACHE_BYTES = 32 * MIB
_RESEND_AFTER_TICKS = ticks(1000)


class TailCache:
    """The buffers of the latest writes, so that a follower that keeps up costs no read or copy.

    The cached writes are always consecutive in the log.
    """

    def __init__(self) -> None:
        self._writes: dict[int, tuple[int, Sequence[Buffer]]] = {}  # size and buffers, by position
        self._start = 0
        self._end = 0

    def add(self, position: int, size: int, buffers: Sequence[Buffer]) -> None:
        if position != self._end or size > MAX_RECORD_BYTES:
            self._writes.clear()
            self._start = position
        if size <= MAX_RECORD_BYTES:
            self._writes[position] = size, buffers
            self._end = position + size
            self.forget_before(self._end - _TAIL_CACHE_BYTES)

    def forget_before(self, position: int) -> None:
        while self._start < position and (write := self._writes.pop(self._start, None)):
            size, _buffers = write
            self._start += size

    def read(self, position: int) -> tuple[int, list[Buffer]]:
        """Return the size and buffers of one append's worth. The size is 0 on a miss."""
        total_size = 0
        total_buffers: list[Buffer] = []
        while write := self._writes.get(position + total_size):
            size, buffers = write
            if total_size and total_size + size > APPEND_BYTES:
                break
            total_size += size
            total_buffers += buffers
        return total_size, total_buffers


class FollowerProgress:
    """Owns the sender's view of one follower, and decides what to send to it. It has two states.

    probing    The follower's log is not known to match. It gets only heartbeats, each with a
               summary of the log, until it acknowledges a match.
    streaming  Records go out as they are written, without waiting for acknowledgements, up to a
               window. Those that have left the tail cache are read from the disk.

    It starts as probing. It returns there if the follower disconnects or reports a mismatch, or if
    retention deletes what it needs next.
    """

    def __init__(self, node: Node, peer: int, tail: TailCache) -> None:
        self.peer = peer
        self.votes = True  # A learner does not.
        # The three positions below are kept up to date only while this is true.
        self.streaming = False
        # Raft's next index. It is never below `received`, and goes back there for a resend. No
        # append starts `WINDOW_BYTES` or more beyond `received`.
        self.sent = 0
        # This is where the follower's log ended at its latest acknowledgement, or the start of the
        # sender's log if it was empty. The two logs are the same up to here.
        self.received = 0
        # Raft's match index: the follower has this much by the standard of its flush mode. It is
        # never above `received`, and falls if an acknowledgement is late or data was lost.
        self.durable = 0
        # These five repeat the latest acknowledgement. A disconnection clears `eligible`.
        self.intact = False
        self.eligible = False
        self.full = False
        self.feature_level = FIRST_FEATURE_LEVEL
        self.probe_id = 0
        # This only rises. It starts at the present, so that a new leader has time to be answered.
        self.heard_at_tick = node.ticks
        self._node = node
        self._log = node.store.log
        self._tail = tail
        self._resent_from = -1  # the latest gap that has been answered
        self._announced_commit = -1  # the highest that a `CommitNotice` has carried
        self._stuck_ticks = 0  # how long `received` has stayed below `sent` on an idle link
        self._echo: int | None = None  # the follower's own tick in its latest acknowledgement
        self._reading = False  # at most one read from the disk is under way
        self._closed = False  # once true, no more records are sent

    @property
    def counts_toward_commit(self) -> bool:
        """Whether `durable` can be relied on."""
        return self.streaming and self.intact and self.votes

    @property
    def is_heard(self) -> bool:
        return self._node.ticks - self.heard_at_tick < LEASE_TICKS // 2

    def close(self) -> None:
        self._closed = True

    def tick(self) -> None:
        # A link that is still busy with what was sent is slow, and has lost nothing.
        is_stuck = self.sent > self.received and self._node.network.has_room(self.peer)
        self._stuck_ticks = self._stuck_ticks + 1 if is_stuck else 0
        if self._stuck_ticks >= _RESEND_AFTER_TICKS:
            self._stuck_ticks = 0
            self.sent = self.received
        if self._node.ticks % HEARTBEAT_TICKS == 0:
            self.send_heartbeat()
        self.send_appends()

    def send_heartbeat(self) -> None:
        store = self._node.store
        summary = None
        if not self.streaming:
            summary = LogSummary(
                log_id=store.state.log_id,
                start=self._log.start,
                epochs=store.state.epochs.pairs,
                forced_epoch=store.state.forced_epoch,
            )
        heartbeat = LeaderHeartbeat(
            commit=store.watermark.position,
            quorum=self._node.hard_state.quorum,
            offer=summary,
            echo=self._echo,
            settled=self._node.hard_state.settled,
        )
        self._node.send(self.peer, heartbeat)

    def announce_commit(self, position: int) -> None:
        if self.streaming and position > self._announced_commit:
            self._announced_commit = position
            self._node.send(self.peer, CommitNotice(commit=position))

    def disconnected(self) -> None:
        self.streaming = False
        self.eligible = False

    def on_ack(self, ack: Ack) -> None:
        was_streaming = self.streaming
        self.heard_at_tick = self._node.ticks
        self._echo = ack.tick
        self.intact = ack.intact
        self.eligible = ack.eligible
        self.full = ack.full
        self.feature_level = ack.feature_level
        self.probe_id = ack.probe_id
        within_log = ack.end == 0 or self._log.start <= ack.end <= self._log.end
        self.streaming = ack.matched and within_log
        if not self.streaming:
            if was_streaming:
                self.send_heartbeat()
            return
        end = ack.end or self._log.start
        # Every append that was behind a lost one reports the same gap, and one resend answers all.
        if not was_streaming or (ack.gap and end != self._resent_from):
            self.sent = self._resent_from = end
        if end != self.received:
            self._stuck_ticks = 0
        self.sent = max(self.sent, end)
        self.received = end
        self.durable = min(ack.durable, ack.end)
        self.send_appends()

    def send_appends(self) -> None:
        while self._may_send() and not self._reading:
            if self.sent < self._log.start:  # Retention has deleted what it needs.
                self.streaming = False
                return
            size, buffers = self._tail.read(self.sent)
            if size:
                self._send_append(size, buffers)
            elif self.sent in self._node.store.damaged:
                return
            else:
                self._reading = True
                segment = self._log.segment_at(self.sent)
                read = partial(read_sound_records, self._log.disk, segment, self.sent, APPEND_BYTES)
                self._node.store.scheduler.off_loop("read", read, partial(self._on_read, self.sent))

    def _may_send(self) -> bool:
        return (
            self.streaming
            and not self._closed
            and self.sent < min(self._log.end, self.received + WINDOW_BYTES)
            and self._node.persisted
            and (self.votes or self._is_configuration_committed())
            and self._node.network.has_room(self.peer)
        )

    def _is_configuration_committed(self) -> bool:
        """A replica that had its own uncommitted demotion could neither win nor grant a vote."""
        return self._node.configuration.lies_before(self._node.store.watermark.position)

    def _on_read(self, position: int, records: Buffer | Exception) -> None:
        self._reading = False
        if position == self.sent >= self._log.start and self._may_send():
            if isinstance(records, CorruptData):
                self._node.store.note_damage(position, str(records))
            elif isinstance(records, Exception):
                raise records
            else:
                self._send_append(len(records), [records])
        self.send_appends()

    def _send_append(self, size: int, buffers: Sequence[Buffer]) -> None:
        append = Append(
            position=self.sent,
            commit=self._node.store.watermark.position,
            seed=self.sent == self._log.start,
        )
        self._node.send(self.peer, append, buffers)
        self.sent += size
