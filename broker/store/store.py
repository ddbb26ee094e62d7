"""The store: a log, the state that is folded from it, and the indexes into it."""

import contextlib
import logging
from collections.abc import Callable

from keelmq.broker.state.clock_runs import JUMP_TOLERANCE_MS, Run
from keelmq.broker.state.machine import State
from keelmq.broker.store import consumequeue
from keelmq.broker.store.archive.backend import Backend
from keelmq.broker.store.archive.cache import ArchiveCache
from keelmq.broker.store.checkpoint import Checkpoint
from keelmq.broker.store.clock import LeaderClock, Timeline
from keelmq.broker.store.commitlog import TRASH, CommitLog
from keelmq.broker.store.consumequeue import ENTRY, ConsumeQueues
from keelmq.broker.store.disk import Disk, OutOfDescriptors, Scheduler, is_disk_full
from keelmq.broker.store.flusher import Flusher
from keelmq.broker.store.keeper import Keeper
from keelmq.broker.store.options import StoreOptions
from keelmq.broker.store.space import Space
from keelmq.broker.store.watermark import HighWatermark
from keelmq.protocol.errors import CorruptData, KeelError, StorageError
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import STARTS_SEGMENT, Kind, RecordHeader

log = logging.getLogger("keelmq.store")

_MAX_REMEMBERED_DAMAGE = 1000


class Store:
    """Keeps the log, the state and the indexes consistent, and owns the set of known damage.

    Every record goes through `apply`, whether it is written here, received from a leader or
    replayed. That happens when it is appended, so the state includes uncommitted records.

    The state is empty until `recovery.recover` has run. After a truncation the store is `replaying`
    for a while. After a `failure` it refuses every write, for good.
    """

    def __init__(
        self,
        disk: Disk,
        scheduler: Scheduler,
        options: StoreOptions,
        archive: Backend | None = None,
    ) -> None:
        self.disk = disk
        self.scheduler = scheduler
        self.options = options
        self.log = CommitLog(disk)
        self.checkpoint = Checkpoint(disk)
        self.indexes = ConsumeQueues(disk)
        self.archive = ArchiveCache(scheduler, archive)
        self.space = Space(disk, options.min_free_bytes)
        self.flusher = Flusher(self.log, scheduler, self._on_flushed)
        self.watermark = HighWatermark()
        self.state = State(options.broker_group)
        self.damaged: set[int] = set()  # positions
        self.has_replicas = False  # whether a peer can repair damage
        self.replaying = False  # The state is then behind the log, so no reply may use it.
        self.failure: KeelError | None = None
        self.on_failure: Callable[[KeelError], None] = lambda error: None
        self.on_durable: Callable[[], None] = lambda: None
        self.on_written: Callable[[int, int, list[Buffer]], None] = lambda at, size, buffers: None
        self.on_topics_changed: Callable[[], None] = lambda: None
        self.keeper = Keeper()
        self._leader_clock: LeaderClock | None = None
        self._has_trash = True  # An earlier process may have left some.

    @property
    def durable(self) -> int:
        """How far this node has the log, by the standard of its flush mode."""
        return self.flusher.position if self.options.sync_flush else self.log.end

    @property
    def stable_position(self) -> int:
        """How far the log is both committed and flushed here, so that nothing can undo it."""
        return min(self.watermark.position, self.flusher.position)

    def pending_clock_ms(self) -> int:
        """The time by which timers, checks and retries come due."""
        return self.scheduler.now_ms() + self.state.pending.ahead_ms

    def due_in(self, delay_ms: int) -> int:
        return self.pending_clock_ms() + delay_ms + 1  # The clock rounds down.

    def start_clock(self) -> LeaderClock:
        """Let the log's steady time run, for as long as this broker leads."""
        self._leader_clock = LeaderClock(self.scheduler, self.state.clock)
        return self._leader_clock

    def stop_clock(self) -> None:
        self._leader_clock = None

    def timeline(self, asked_ms: int) -> Timeline:
        """Return what a search for the records from this time on must go by."""
        runs = self.state.clock.runs
        if self._leader_clock is not None:
            skew_ms = self._leader_clock.unlogged_skew_ms(self.state.clock)
            if skew_ms is not None:
                runs = [*runs, Run(self.log.end, skew_ms, jumped=True)]
        return Timeline(runs, asker_is_ahead=asked_ms > self.scheduler.now_ms() + JUMP_TOLERANCE_MS)

    def apply(self, header: RecordHeader, payload: Buffer) -> None:
        self.state.apply(header, payload)
        topics = self.state.topics
        if header.messages:
            first = header.first_offset
            count = header.messages
            name = topics.by_id[header.topic_id].layout.name, header.queue
            entry = ENTRY.pack(header.position, header.size, header.tag_bits)
            self.indexes.append(name, first, entry * count)
            end = header.position + header.size
            self.watermark.hide((header.topic_id, header.queue), first, first + count, end)
            return
        while topics.removed:
            layout = topics.removed.pop().layout
            self.indexes.forget_topic(layout.name, layout.queues)
            self.discard_indexes(layout.name)
            self.watermark.wake_all()
        if header.kind in (Kind.TOPIC, Kind.ACCESS):
            self.on_topics_changed()

    def write(
        self,
        headers: list[RecordHeader],
        payloads: list[Buffer],
        buffers: list[Buffer],
        *,
        is_own: bool = False,
    ) -> None:
        """Append and apply records, of which only the first may start a segment.

        A full disk raises its `OSError`, and that or `OutOfDescriptors` changes nothing. Any other
        error fails the store. Its own records that it cannot apply are taken back, or no replay
        would get past them.
        """
        if self.failure is not None:
            raise self.failure
        first = headers[0]
        last = headers[-1]
        written = False
        try:
            size = last.position + last.size - first.position
            starts_segment = bool(first.flags & STARTS_SEGMENT)
            self.log.append(buffers, first.position, size, new_segment=starts_segment)
            if not self.options.sync_flush:
                # No thread sees such a write before it is acknowledged.
                self.log.check_in_place(self.log.starts[-1:])
            written = True
            for header, payload in zip(headers, payloads, strict=True):
                self.apply(header, payload)
            self.on_written(first.position, size, buffers)
        except Exception as error:
            if not written and (is_disk_full(error) or isinstance(error, OutOfDescriptors)):
                raise
            if written and is_own and not isinstance(error, OSError):
                with contextlib.suppress(OSError):
                    self.log.truncate(first.position)
            raise self.fail(error) from error

    def fail(self, cause: Exception) -> KeelError:
        """Refuse all further writes, and acknowledge none of those that wait."""
        if self.failure is None:
            if not isinstance(cause, KeelError | OSError):
                log.error("the store failed unexpectedly", exc_info=cause)
            reason = cause if isinstance(cause, KeelError) else f"{self.disk.show('')}: {cause!r}"
            self.failure = StorageError(f"the broker has stopped: {reason}", outcome_unknown=True)
            self.failure.retriable = True
            self.watermark.fail_waiters(self.failure)
            self.on_failure(self.failure)
        return self.failure

    def appended(self) -> None:
        """Start to make the new records durable. Call this after one or more `write`s."""
        waiting_bytes = self.log.end - self.flusher.position
        if self.options.sync_flush or waiting_bytes >= self.options.flush_bytes:
            self.flusher.flush()
        if not self.options.sync_flush:
            self.on_durable()

    def truncate(self, position: int, *, set_aside_as: str | None) -> None:
        """Durably end the log here. The state is wrong until it has been replayed."""
        self.checkpoint.lower_to(position if position > self.log.start else 0)
        try:
            self.log.truncate(position, set_aside_as=set_aside_as)
        finally:
            self.flusher.truncated()
        self.damaged = {each for each in self.damaged if each < self.log.end}
        self._has_trash = True
        if not self.log.starts:
            self.indexes.close_files()
            self._discard(consumequeue.FOLDER, "all")

    def begin_replay(self) -> None:
        self.replaying = True

    def end_replay(self) -> None:
        self.replaying = False

    def reset_state(self) -> None:
        """Forget all that a replay is about to rebuild."""
        self.state = State(self.options.broker_group)
        self.indexes.forget_buffers()
        committed = max(self.watermark.position, self.checkpoint.committed)
        self.watermark.restart_from(min(self.log.end, committed))

    def take_has_trash(self) -> bool:
        """Return whether anything has been put in the trash since the last call."""
        has_trash = self._has_trash
        self._has_trash = False
        return has_trash

    def discard_indexes(self, topic: str) -> None:
        self._discard(f"{consumequeue.FOLDER}/{topic}", topic)

    def _discard(self, folder: str, label: str) -> None:
        """Free the folder's name at once, and leave the slow unlinking to a thread."""
        if self.disk.size_of(folder) is None:
            return
        try:
            self.disk.rename(folder, f"{TRASH}/{self.scheduler.now_ms()}-{self.log.end}-{label}")
            self._has_trash = True
        except OSError:
            self.disk.remove(folder)

    def note_damage(self, position: int, reason: str) -> CorruptData:
        """Remember and log the damage once, and return the error to raise."""
        folder = self.disk.show("")
        fix = f"Nothing has been cut; stop the broker and run `keelmq store repair {folder}`"
        if self.has_replicas:
            fix = "It will be repaired as soon as a replica with a sound copy can be reached"
        error = CorruptData(
            f"the log is damaged in {self.log.describe_position(position)}: {reason}. {fix}",
            details={
                "file": self.disk.show(self.log.segment_at(position).path),
                "position": position,
            },
        )
        if position not in self.damaged and len(self.damaged) < _MAX_REMEMBERED_DAMAGE:
            self.damaged.add(position)
            log.error("%s", error)
        return error

    def forget_damage(self, start: int, end: int) -> None:
        self.damaged -= {position for position in self.damaged if start <= position < end}

    def check_start(self) -> None:
        """Note damage if the files begin later than the log says that it starts."""
        if self.state.complete and self.state.log_start < self.log.start:
            self.note_damage(self.state.log_start, "its file is missing")

    def close(self) -> None:
        self.log.close()
        self.indexes.close_files()
        self.checkpoint.close()

    def _on_flushed(self) -> None:
        # This is noted before anything is acknowledged, so that damage to an acknowledged record is
        # never taken for a torn tail after the process dies.
        self.checkpoint.note_flushed(self.flusher.position)
        self.checkpoint.note_committed(self.stable_position)
        try:
            self.checkpoint.write()
        except OSError as error:
            if not is_disk_full(error):
                raise
        self.on_durable()
