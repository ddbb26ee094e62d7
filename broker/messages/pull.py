"""`pull` and `get_offsets`: reading queues."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from itertools import repeat
from typing import Any
from zlib import crc32

from keelmq.broker.core.config import BrokerConfig
from keelmq.broker.core.reads import ARCHIVE_GRACE_MS, Reads
from keelmq.broker.core.scheduler import BrokerScheduler, resolve
from keelmq.broker.core.stats import Stats
from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.messages.cursors import CursorSet, HeldCursor
from keelmq.broker.messages.sessions import FetchSessions
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.offsets import check_grant
from keelmq.broker.store.archive.cache import ArchiveDamaged, ArchiveMiss
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.disk import CacheMiss
from keelmq.broker.store.reader import IndexMismatch, QueueReader
from keelmq.protocol.commands.messages import (
    Cursor,
    GetOffsets,
    Pull,
    Pulled,
    PullFailure,
    QueueOffsets,
)
from keelmq.protocol.errors import Busy, CorruptData, KeelError, UnknownTopic
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import decode_header
from keelmq.protocol.rpc.connection import Call, Handlers
from keelmq.protocol.wire_model import Failure

_MAX_MISSES_PER_PASS = 16
_MAX_WARM_UPS = 40
# This keeps a reply within a frame's header. The next reply reports the rest.
_MAX_FAILURES = 256
# Timers round to the millisecond, so one may fire this much before its deadline.
_TIMER_SLACK_MS = 2
# Looking at a cursor, opening its queue and searching that queue cost as much as so many records.
_CURSOR_COST = 0.3
_QUEUE_COST = 2
_SEARCH_COST = 5


class PullHandlers:
    def __init__(
        self,
        config: BrokerConfig,
        replica: Replica,
        scheduler: BrokerScheduler,
        topics: TopicLookup,
        reads: Reads,
        stats: Stats,
    ) -> None:
        self._replica_read_lag_bytes = config.replica_read_lag_bytes
        self._replica = replica
        self._watermark = replica.store.watermark
        self._scheduler = scheduler
        self._topics = topics
        self._reads = reads
        self._stats = stats
        self._sessions = FetchSessions(self._watermark)

    def handlers(self) -> Handlers:
        return {Pull: self.pull, GetOffsets: self.get_offsets}

    def pull(self, call: Call, request: Pull) -> Pull.Reply | Coroutine[Any, Any, None]:
        """A session takes its changes at once, so that they stand even if the pull is cancelled."""
        if request.session is None:
            return self._serve_alone(call, request)
        session = self._sessions.resume(call.connection, request.session, request)
        if session is None:
            return Pull.Reply(epoch=0, queues=[], failures=[], session_ended=True)
        self._add_cursors(session, request)
        return self._serve(call, request, session)

    def _add_cursors(self, cursors: CursorSet, request: Pull) -> None:
        grants = repeat(0) if request.group is None else request.grants
        cursors.add(request.cursors, grants, self._replica.store.state.topics.by_id)

    async def _serve_alone(self, call: Call, request: Pull) -> None:
        cursors = CursorSet(self._watermark)
        self._add_cursors(cursors, request)
        try:
            await self._serve(call, request, cursors)
        finally:
            cursors.clear()

    async def _serve(self, call: Call, request: Pull, cursors: CursorSet) -> None:
        """Make passes over the cursors until one has something to report, or the wait is over.

        Nothing suspends between that pass and the reply, so a cancelled pull has dropped no cursor.
        """
        replica = self._replica
        began_ms = self._scheduler.monotonic_ms()
        deadline_ms = began_ms + request.wait_ms
        warm_ups = 0
        while True:
            if not call.connection.writable:
                await call.connection.drained()
            if not (request.redirected and replica.readable):
                replica.check_reading()
            max_bytes = min(request.max_bytes, call.connection.reply_room_bytes)
            found = _PullPass(replica, self._topics, self._reads, self._stats, request, max_bytes)
            found.run(cursors, may_wait=warm_ups >= _MAX_WARM_UPS)
            if found.queues or found.failures:
                # Otherwise a cold queue would wait for as long as another had messages.
                self._reads.warm_in_background(found.misses)
                break
            if found.misses:
                warm_ups += 1
                await self._reads.warm(found.misses)
            elif cursors.has_due:
                await asyncio.sleep(0)
            elif (left_ms := deadline_ms - self._scheduler.monotonic_ms()) > 0:
                await self._wait_until_due(cursors, left_ms)
                if self._scheduler.monotonic_ms() >= deadline_ms - _TIMER_SLACK_MS:
                    deadline_ms = 0
            elif not cursors.awaits_archive:
                break
            elif (left_ms := began_ms + ARCHIVE_GRACE_MS - self._scheduler.monotonic_ms()) > 0:
                await self._wait_until_due(cursors, left_ms)
            elif request.session is None:  # An empty reply would pass for the queue's end.
                raise Busy("the archive is slow to answer")
            else:
                break
        reply = Pull.Reply.trusted(
            epoch=found.epoch,
            queues=found.queues,
            failures=found.failures,
            try_replica=self._choose_replica(call, found, missed_cache=warm_ups > 0),
        )
        call.reply(reply, found.records)

    async def get_offsets(self, call: Call, request: GetOffsets) -> GetOffsets.Reply:
        time_ms = request.time_ms

        def look_up(queue: int, reader: QueueReader) -> QueueOffsets:
            at_time = reader.end if time_ms is None else reader.offset_at_time(time_ms)
            return QueueOffsets(queue, reader.start, reader.end, at_time)

        queues = await self._reads.search_each(request.topic_id, request.queues, look_up)
        return GetOffsets.Reply.model_construct(epoch=self._reads.committed_epoch(), queues=queues)

    async def _wait_until_due(self, cursors: CursorSet, timeout_ms: int) -> None:
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        wake = cursors.on_due = partial(resolve, woken, None)
        alarm = self._scheduler.call_later(timeout_ms, wake)
        try:
            await woken
        finally:
            alarm.cancel()

    def _choose_replica(self, call: Call, found: "_PullPass", *, missed_cache: bool) -> int | None:
        """Return the replica on which a reader that is far behind should go on, if any.

        On the leader, such a reader would take the disk and the page cache from the writers.
        """
        replica = self._replica
        if replica.config.mode == "none" or not found.records:
            return None
        # The queue that is furthest behind decides, or readers would swing to and fro.
        oldest = min(decode_header(record).position for record in found.first_records)
        if self._watermark.position - oldest < self._replica_read_lag_bytes:
            return None
        leader = replica.leader
        if leader is None:
            return None if replica.standing_in else replica.config.me
        in_sync = [follower.peer for follower in leader.in_sync.followers]
        if in_sync and (missed_cache or leader.is_busy):
            return in_sync[crc32(call.connection.address.encode()) % len(in_sync)]
        return None


class _PullPass:
    """Owns what one pass over a pull's cursors finds. It never suspends, so it sees one state."""

    def __init__(
        self,
        replica: Replica,
        topics: TopicLookup,
        reads: Reads,
        stats: Stats,
        request: Pull,
        max_bytes: int,
    ) -> None:
        self._replica = replica
        self._topics = topics
        self._reads = reads
        self._stats = stats
        self._request = request
        self._budget = Budget(max_bytes)
        # Only a leader that can write knows the grants.
        self._checks_grants = replica.leading and not replica.standing_in
        self.epoch = reads.committed_epoch()
        self.queues: list[Pulled] = []
        self.failures: list[PullFailure] = []
        self.records: list[Buffer] = []
        self.first_records: list[Buffer] = []  # one for each queue that has any
        self.misses: list[CacheMiss] = []

    def run(self, cursors: CursorSet, *, may_wait: bool) -> None:
        """Look at the due cursors, as far as the budget goes, and drop those that it reports."""
        replica = self._replica
        state = replica.store.state
        cursors.note_circumstances(
            (self.epoch, state.epochs.last, replica.leading, self._checks_grants)
        )
        cold: list[HeldCursor] = []
        while cursors.has_due and self._may_go_on():
            held = cursors.take_due()
            try:
                is_reported = self._read_queue(held, may_wait)
            except ArchiveMiss as miss:
                cursors.await_archive(held, miss)
                continue
            except CacheMiss as miss:
                self.misses.append(miss)
                cold.append(held)
                continue
            except KeelError as error:
                if self._may_mend(error):
                    error = Busy(str(error))
                self.failures.append(PullFailure(held.number, Failure.of(error)))
                is_reported = True
            if is_reported:
                cursors.remove(held.number)
            elif self._budget.size <= 0:  # Its next record did not fit.
                cursors.put_back(held)
            else:
                cursors.sleep(held)
        for held in reversed(cold):
            cursors.put_back(held)

    def _may_mend(self, error: KeelError) -> bool:
        if isinstance(error, ArchiveDamaged):  # A follower may list an object that has just gone.
            return not self._replica.leading
        return isinstance(error, CorruptData) and self._replica.scrubber.expects_repair

    def _may_go_on(self) -> bool:
        return (
            self._budget.size > 0
            and self._budget.records > 0
            and len(self.misses) < _MAX_MISSES_PER_PASS
            and len(self.failures) < _MAX_FAILURES
        )

    def _read_queue(self, held: HeldCursor, may_wait: bool) -> bool:
        """Return whether the cursor had something to report."""
        topic_id, queue, offset, epoch = cursor = held.cursor
        store = self._replica.store
        self._budget.records -= _CURSOR_COST
        topic = self._topics.with_queue(topic_id, queue)
        if not held.had_topic:  # Nobody has checked the reader's right to it.
            raise UnknownTopic(f"no topic had the id {topic_id} when the pull named it")
        outdated = 0 < epoch < self.epoch
        if epoch > self.epoch:
            if self._replica.leader is None:
                return False  # The reader has seen a later history, which may differ from this one.
            outdated = self._reads.is_abandoned(epoch)
        if self._checks_grants and (group := self._request.group) is not None:
            stored = store.state.offsets.of(group).get((topic_id, queue))
            check_grant(group, stored, held.grant)
        if offset >= topic.ends[queue] and not outdated:
            return False
        self._budget.records -= _SEARCH_COST if outdated else _QUEUE_COST
        reader = QueueReader(store, topic, queue, may_wait=may_wait)
        try:
            if outdated:
                offset = self._surviving_offset(reader, cursor)
            read = reader.read(offset, self._budget, self._request.tag_bits)
        except IndexMismatch as mismatch:
            if error := self._reads.repair_index(topic, queue, mismatch.offset):
                raise error from None
            return False
        # An outdated cursor is always reported, so that it takes the new epoch and is checked once.
        if not outdated and not read.records and read.next_offset == cursor.offset:
            return False
        self.queues.append(
            Pulled(held.number, read.offset, read.next_offset, reader.end, read.size)
        )
        self.records += read.records
        self.first_records += read.records[:1]
        self._stats.count_pulled(topic_id, max(0, read.next_offset - read.offset), read.size)
        return True

    def _surviving_offset(self, reader: QueueReader, cursor: Cursor) -> int:
        topic_id, queue, offset, epoch = cursor
        group = self._request.group
        stored = group and self._replica.store.state.stored_offset(group, (topic_id, queue))
        if stored and self._reads.is_abandoned(epoch):
            # This history says how far the group has got, which spares it the whole queue.
            return self._reads.surviving_offset(reader, min(offset, stored.offset), stored.epoch)
        return self._reads.surviving_offset(reader, offset, epoch)
