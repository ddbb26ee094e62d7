"""`receive`: leasing free messages to a member, or having it wait for some."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, islice

from keelmq.broker.core.reads import ARCHIVE_GRACE_MS, Reads
from keelmq.broker.core.scheduler import BrokerScheduler, resolve, sleep
from keelmq.broker.core.stats import Stats
from keelmq.broker.replication.replica import Replica
from keelmq.broker.share.group import ShareGroup
from keelmq.broker.share.leadership import Leadership
from keelmq.broker.share.leases import Member, SharedQueue
from keelmq.broker.share.reading import BatchReader, StoredBatch, batches_in
from keelmq.broker.state.parking import Parked
from keelmq.broker.store.archive.backend import ArchiveFailed
from keelmq.broker.store.archive.cache import ArchiveMiss
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.disk import CacheMiss
from keelmq.broker.store.pending_records import read_pending
from keelmq.broker.store.reader import IndexMismatch, QueueReader
from keelmq.protocol.batch import read_head, tag_bits
from keelmq.protocol.commands.share import Leased, Receive
from keelmq.protocol.errors import (
    AssignmentLost,
    CorruptData,
    KeelError,
    MessageTooLarge,
    UnknownTopic,
)
from keelmq.protocol.limits import MAX_LEASES
from keelmq.protocol.packing import Buffer
from keelmq.protocol.ranges import Ranges
from keelmq.protocol.rpc.connection import Call
from keelmq.protocol.units import KIB

log = logging.getLogger("keelmq.groups")

# Beyond this many leases in all, a member gets only a few.
_MAX_TOTAL_LEASES = 500_000
_FEW_LEASES = 10
# Retries have this share of a member's leases to themselves. Otherwise jobs that cannot be parked
# would take them all, and nothing could make room again.
_SHARE_FOR_RETRIES = 0.1
# For this long, members get nothing new while a suspect waits for one that holds nothing.
_DRAIN_MS = 3000
_DRAIN_EVERY_MS = 30_000
_HELD_BACK_POLL_MS = 20
_RETRY_DAMAGED_MS = 5000
_MAX_WARM_UPS = 40
_RECORDS_PER_PASS = 300
_TYPICAL_RECORD_BYTES = 1 * KIB
_DECODED_BYTES_PER_RECORD = 16 * KIB  # Decoding this much counts as reading a record.
_MAX_FILTERED_TAGS = 64


class ReceiveHandler:
    def __init__(
        self,
        replica: Replica,
        scheduler: BrokerScheduler,
        reads: Reads,
        batches: BatchReader,
        stats: Stats,
        leadership: Callable[[], Leadership],
    ) -> None:
        self._replica = replica
        self._scheduler = scheduler
        self._reads = reads
        self._batches = batches
        self._stats = stats
        self._leadership = leadership

    async def receive(self, call: Call, request: Receive) -> None:
        """Nothing suspends between a pass and its reply, so a cancel loses no message."""
        leadership = self._leadership()
        member = leadership.renew(call.connection)
        group = leadership.groups[member.group]
        deadline_ms = self._scheduler.monotonic_ms() + request.wait_ms
        warm_ups = 0
        try:
            while True:
                await call.connection.drained()
                self._replica.writer()  # No job should begin while none can be acknowledged.
                _check_is_member(member)
                if member.has_deleted_topic:
                    raise UnknownTopic("one of the member's topics has been deleted: join again")
                found = _ReceivePass(
                    self._replica, self._reads, self._batches, leadership, member, request
                )
                found.run(may_wait=warm_ups >= _MAX_WARM_UPS)
                left_ms = deadline_ms - self._scheduler.monotonic_ms()
                if found.batches or found.warnings:
                    break
                if isinstance(found.miss, ArchiveMiss):
                    if left_ms <= -ARCHIVE_GRACE_MS:
                        break
                    await self._reads.wait_for_archive(found.miss)
                elif found.miss is not None:
                    warm_ups += 1
                    await self._reads.warm([found.miss])
                elif found.is_cut_short:
                    await asyncio.sleep(0)
                elif left_ms <= 0:
                    break
                elif found.is_held_back:
                    await sleep(self._scheduler, min(left_ms, _HELD_BACK_POLL_MS))
                else:
                    await self._wait(group, member, left_ms)
        finally:
            group.wake_for_ready()
        self._reply(call, member, found)

    async def _wait(self, group: ShareGroup, member: Member, timeout_ms: float) -> None:
        with group.waiting(member) as woken:
            alarm = self._scheduler.call_later(timeout_ms, partial(resolve, woken, None))
            try:
                await woken
            finally:
                alarm.cancel()

    def _reply(self, call: Call, member: Member, found: "_ReceivePass") -> None:
        for topic_id, messages, size in found.amounts:
            self._stats.count_pulled(topic_id, messages, size)
        reply = Receive.Reply.trusted(
            epoch=self._reads.committed_epoch(), batches=found.batches, warnings=found.warnings
        )

        def send(error: KeelError | None) -> None:
            member.replies_waiting -= 1
            try:
                if error is not None:
                    raise error
                _check_is_member(member)
                call.reply(reply, found.payload)
            except KeelError as refusal:
                found.undo()
                call.fail(refusal)

        member.replies_waiting += 1
        # A later attempt, and a message that is passed over, follow from records of their own.
        if found.warnings or any(batch.attempt > 1 for batch in found.batches) or found.has_parked:
            self._replica.when_committed(send)
        else:
            send(None)


def _check_is_member(member: Member) -> None:
    if member.gone:
        raise AssignmentLost("the membership ended during the request: join again")


class _ReceivePass:
    """Owns what one pass leases to a member. It never suspends, so it sees one state.

    It takes a suspect if there is one. Otherwise it goes through the ready queues by rank, and in
    each takes the retries that are due, and then the free messages with the lowest offsets.
    """

    def __init__(
        self,
        replica: Replica,
        reads: Reads,
        batches: BatchReader,
        leadership: Leadership,
        member: Member,
        request: Receive,
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._reads = reads
        self._reading = batches
        self._leadership = leadership
        self._group = leadership.groups[member.group]
        self._member = member
        self._request = request
        most_held = MAX_LEASES if leadership.lease_count.total < _MAX_TOTAL_LEASES else _FEW_LEASES
        self._wanted = min(request.max_messages, most_held - member.lease_count)
        self._most_fresh = int(most_held * (1 - _SHARE_FOR_RETRIES))
        self._leased: list[tuple[SharedQueue, range]] = []
        self._room_bytes = member.connection.reply_room_bytes
        self._records_left: float = _RECORDS_PER_PASS
        self._may_wait = False
        self.batches: list[Leased] = []
        self.payload: list[Buffer] = []
        self.amounts: list[tuple[int, int, int]] = []  # each batch's topic id, messages and bytes
        self.warnings: list[str] = []
        self.has_parked = False
        self.miss: CacheMiss | None = None
        self.is_held_back = False  # If so, this member may get nothing now, whatever is ready.

    @property
    def is_cut_short(self) -> bool:
        return self._records_left <= 0

    @property
    def _is_full(self) -> bool:
        return self._wanted <= 0 or self._room_bytes <= 0 or self._records_left <= 0

    @property
    def _wanted_fresh(self) -> int:
        return min(self._wanted, self._most_fresh - self._member.lease_count)

    def undo(self) -> None:
        """The member will never hear of these leases."""
        for queue, offsets in () if self._member.gone else self._leased:
            if held := self._member.held_of(queue, offsets.start, offsets.stop):
                self._group.take_back(self._member, queue, held, self._leadership.now_ms)

    def run(self, *, may_wait: bool) -> None:
        self._may_wait = may_wait
        member = self._member
        now_ms = self._leadership.now_ms
        is_alone = member.suspect is not None and now_ms < member.alone_until_ms
        if self._wanted <= 0 or is_alone or self._leadership.awaits_claims(member.group):
            self.is_held_back = True
            return
        if not member.lease_count:
            member.renewed_ms = now_ms  # An idle member sends no heartbeats.
        try:
            if not (self._group.suspects and self._turn_to_suspect(now_ms)):
                self._take_from_ready_queues()
        except CacheMiss as miss:
            self.miss = miss
        except KeelError:
            if not self.batches:
                raise

    def _turn_to_suspect(self, now_ms: int) -> bool:
        """Return whether the member gets a suspect, or must finish its other messages for one."""
        member = self._member
        group = self._group
        if member.suspect is not None:
            return False
        for (queue, offset), from_ms in group.suspects.items():
            if from_ms <= now_ms and queue.key[0] in member.topics:
                is_draining = (now_ms - from_ms) % _DRAIN_EVERY_MS < _DRAIN_MS
                if not member.lease_count or not (is_draining or queue.must_run_alone(offset)):
                    self._take_suspect(queue, offset, now_ms)
                    return True
                if is_draining:
                    self.is_held_back = True
                    return True
        return False

    def _take_suspect(self, queue: SharedQueue, offset: int, now_ms: int) -> None:
        reader = self._reading.reader(queue.key, may_wait=self._may_wait)
        try:
            if parked := self._store.state.parked_at(self._group.name, queue.key, offset):
                self._take_parked(queue, parked)
            else:
                self._take_from_log(queue, reader, range(offset, offset + 1), 1)
        except (CorruptData, ArchiveFailed, IndexMismatch) as fault:
            self._report(queue, fault)
            self._group.set_aside(queue, offset, now_ms + _RETRY_DAMAGED_MS)
            return
        if self.batches:
            del self._group.suspects[queue, offset]
            self._member.take_suspect(queue, offset, now_ms)
        else:
            self._group.clear_suspect(queue, offset)

    def _take_from_ready_queues(self) -> None:
        ready = self._group.ready
        max_rank = self._request.max_rank
        for rank, topic_ids in self._member.ranks.items():
            if max_rank is not None and rank > max_rank:
                return
            for _ in range(len(topic_ids)):
                topic_id = topic_ids[0]
                topic_ids.rotate(-1)
                for queue in list(islice(ready.get(topic_id, ()), _RECORDS_PER_PASS)):
                    self._take_from(queue)
                    if self._is_full:
                        return

    def _take_from(self, queue: SharedQueue) -> None:
        """The queue sleeps if this takes all that it has."""
        group = self._group
        group.move_to_back(queue)
        self._records_left -= 1
        retry_at_ms = self._take_retries(queue)
        reader = self._reading.reader(queue.key, may_wait=self._may_wait)
        try:
            while (free := queue.taken.first_gap(0, reader.end)) and not self._is_full:
                if self._wanted_fresh <= 0:
                    self.is_held_back = True
                    break
                self._take_from_log(queue, reader, free, self._wanted_fresh)
        except (CorruptData, ArchiveFailed, IndexMismatch) as fault:
            self._report(queue, fault)
            group.sleep(queue, min(retry_at_ms or 0, self._store.due_in(_RETRY_DAMAGED_MS)))
            return
        if not free and retry_at_ms is not None:
            group.sleep(queue, retry_at_ms)

    def _take_retries(self, queue: SharedQueue) -> float | None:
        """Return when the next one is due, or None if this pass is too full for one that is."""
        retries = self._store.state.retries_of(self._group.name, queue.key)
        if retries is None:
            return math.inf
        now_ms = self._store.pending_clock_ms()
        retry_at_ms: float | None = math.inf
        due: list[Parked] = []
        for due_ms, line in retries.by_due_time:
            if (offset := retries.lines[line][0]) not in queue.out:
                if due_ms > now_ms or len(due) >= self._wanted:
                    retry_at_ms = due_ms if due_ms > now_ms else None
                    break
                due.append(retries.messages[offset])
        for parked in due:
            if self._is_full:
                return None
            try:
                self._take_parked(queue, parked)
            except CorruptData as fault:
                self._report(queue, fault)
                self._group.set_aside(
                    queue, parked.offset, self._leadership.now_ms + _RETRY_DAMAGED_MS
                )
        return retry_at_ms

    def _take_parked(self, queue: SharedQueue, parked: Parked) -> None:
        self._records_left -= 1
        offset = parked.offset
        found = read_pending(self._store, parked, may_wait=self._may_wait)
        if found is None:
            unpark = "unpark", parked.group, *queue.key, offset
            self._replica.writer().append_steps([unpark])
            self._warn(queue, f"a repair gave up the retry of offset {offset}")
        else:
            self.has_parked = True
            offsets = range(offset, offset + 1)
            self._lease(queue, offsets, [found.batch], parked.time_ms, parked.attempts)

    def _take_from_log(
        self, queue: SharedQueue, reader: QueueReader, free: range, wanted: int
    ) -> None:
        """Lease from the start of `free`, and finish what the group can never get there."""
        tags = self._member.tags
        bits = None
        size = min(wanted, len(free)) * _TYPICAL_RECORD_BYTES
        if tags is not None and len(tags) <= _MAX_FILTERED_TAGS:
            bits = [tag_bits([tag]) for tag in tags]
        budget = Budget(min(size, self._room_bytes), records=self._records_left)
        read = reader.read(free.start, budget, bits)
        self._records_left = budget.records
        passed = Ranges()
        chosen: list[tuple[StoredBatch, range]] = []
        reached = min(read.next_offset, free.stop)
        for stored in batches_in(read.records):
            offsets = range(
                max(stored.offsets.start, free.start), min(stored.offsets.stop, reached)
            )
            for run in self._matching(stored, offsets) if offsets else ():
                chosen.append((stored, run[:wanted]))
                wanted -= len(run)
                if wanted <= 0:
                    reached = chosen[-1][1].stop
                    break
            if wanted <= 0:
                break
            if tags is not None:
                expanded_bytes = read_head(stored.batch).expanded_bytes
                self._records_left -= expanded_bytes / _DECODED_BYTES_PER_RECORD
                if self.is_cut_short:
                    reached = min(reached, stored.offsets.stop)
                    break
        passed.add(free.start, reached)
        for _stored, run in chosen:
            passed.remove(run.start, run.stop)
        self._pass_over(queue, passed)
        if (lost_end := min(read.offset, free.stop)) > free.start:
            self._warn(
                queue,
                f"offsets {free.start} to {lost_end - 1} were deleted by retention or a repair "
                "before the group had finished them",
            )
        for stored, run in chosen:
            self._lease_run(queue, stored, run)

    def _matching(self, stored: StoredBatch, offsets: range) -> list[range]:
        """Return the runs of these offsets that have the group's tags, as far as a pass needs."""
        if (wanted := self._member.tags) is None:
            return [offsets]
        tags = self._reading.decoded(stored).columns.tags
        if not isinstance(tags, list):
            return [offsets] if tags in wanted else []
        runs = []
        at = offsets.start
        first = at - stored.header.first_offset
        for is_wanted, run in groupby(tags[first : first + len(offsets)], wanted.__contains__):
            end = at + len(list(run))
            if is_wanted:
                runs.append(range(at, end))
                if len(runs) >= self._wanted:
                    break
            at = end
        return runs

    def _pass_over(self, queue: SharedQueue, offsets: Ranges) -> None:
        steps = [("done", self._group.name, *queue.key, *run) for run in offsets]
        self._replica.writer().append_steps(steps)
        for first, end in offsets:
            queue.taken.add(first, end)

    def _lease_run(self, queue: SharedQueue, stored: StoredBatch, offsets: range) -> None:
        """A batch has one attempt number, so it is cut wherever the count of crashes changes."""
        crashes = queue.progress.crashes
        runs = [offsets]
        if crashes:
            grouped = (list(run) for _count, run in groupby(offsets, crashes.get))
            runs = [range(run[0], run[-1] + 1) for run in grouped]
        for run in runs:
            if self._room_bytes > 0:
                try:
                    parts = self._reading.cut(stored, run)
                except MessageTooLarge:  # The batch is at its limit, and ids would make it longer.
                    run = run[:1]
                    parts = self._reading.cut(stored, run)
                self._lease(queue, run, parts, stored.header.time_ms, 0)

    def _lease(
        self,
        queue: SharedQueue,
        offsets: range,
        parts: Sequence[Buffer],
        time_ms: int,
        failed_attempts: int,
    ) -> None:
        first = offsets.start
        attempt = 1 + failed_attempts + queue.progress.crashes.get(first, 0)
        is_ahead = self._request.ahead
        announce = is_ahead and (attempt > 1 or first < queue.announce_below)
        size = sum(map(len, parts))
        generation = queue.progress.generation
        self._group.lease(self._member, queue, offsets, begun=not is_ahead)
        self.batches.append(Leased(*queue.key, generation, first, attempt, time_ms, size, announce))
        self._leased.append((queue, offsets))
        self.payload += parts
        self.amounts.append((queue.key[0], len(offsets), size))
        self._wanted -= len(offsets)
        self._room_bytes -= size

    def _report(self, queue: SharedQueue, fault: KeelError | IndexMismatch) -> None:
        """A message that cannot be read is never passed over. It is tried again later."""
        error: KeelError | None
        if isinstance(fault, IndexMismatch):
            topic_id, number = queue.key
            topic = self._store.state.topics.by_id[topic_id]
            error = self._reads.repair_index(topic, number, fault.offset)
        else:
            error = fault
        if error is not None:
            self.warnings.append(str(error))

    def _warn(self, queue: SharedQueue, what: str) -> None:
        topic_id, number = queue.key
        warning = f"topic {self._store.state.topic_name(topic_id)!r} queue {number}: {what}"
        log.warning("group %s, %s", self._group.name, warning)
        self.warnings.append(warning)
