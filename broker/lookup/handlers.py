"""`find_messages` and `find_archived`: finding messages in the log and in the archive."""

import asyncio
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from keelmq.broker.core.reads import Reads
from keelmq.broker.core.scheduler import YIELD_EVERY_S, resolve
from keelmq.broker.core.writes import Writes
from keelmq.broker.lookup.archive_search import ArchiveSearch
from keelmq.broker.lookup.progress import ProgressHandler
from keelmq.broker.lookup.query import Query
from keelmq.broker.lookup.scan import LogScan, Match, ScanResult
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.timers import Timer, timers_of_bundle
from keelmq.broker.state.transactions import Transaction
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.reader import QueueReader
from keelmq.daemon.auth.rights import Rights
from keelmq.daemon.server import rights_of
from keelmq.protocol.commands.lookup import (
    FindArchived,
    FindMessages,
    GetProgress,
    Hit,
    MessageState,
    Search,
)
from keelmq.protocol.errors import Busy, CorruptData, ProtocolError, UnknownTopic
from keelmq.protocol.limits import MAX_PULL_BYTES
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import (
    BatchFields,
    Kind,
    RecordHeader,
    decode_header,
    encode_header,
    read_records,
    steps_of,
)
from keelmq.protocol.rpc.connection import Call, Handlers
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.units import MIB

MAX_SEARCHES = 16
_STRETCH_BYTES = 16 * MIB
# A request searches for about this long. Its reply then says where the next should go on.
_PAGE_MS = 250


class LookupHandlers:
    """Owns the count of running searches. One scans at a time, to leave threads to consumers."""

    def __init__(self, replica: Replica, reads: Reads, writes: Writes) -> None:
        self._replica = replica
        self._store = replica.store
        self._reads = reads
        self._progress = ProgressHandler(replica, reads, writes)
        self._searches = 0
        self._scan_lock = asyncio.Lock()
        self._archive_lock = asyncio.Lock()  # A slow archive must not hold up scans of the log.

    def handlers(self) -> Handlers:
        return {
            FindMessages: self.find,
            FindArchived: self.find_archived,
            GetProgress: self._progress.progress,
        }

    async def find(self, call: Call, request: FindMessages) -> None:
        with self._searching(call, request) as query:
            await call.connection.drained()
            call.reply(*await self._search_page(request, query))

    async def find_archived(self, call: Call, request: FindArchived) -> None:
        with self._searching(call, request) as query:
            await call.connection.drained()
            search = ArchiveSearch(self._replica, self._archive_lock, request, query)
            call.reply(*await search.run(_PAGE_MS))

    @contextmanager
    def _searching(self, call: Call, request: Search) -> Iterator[Query]:
        self._replica.check_reading()
        topic_ids = self._topics_to_search(request, rights_of(call))
        query = Query(request, topic_ids, self._store.timeline(request.since_ms))
        if self._searches >= MAX_SEARCHES:
            raise Busy(f"the broker is running {MAX_SEARCHES} searches, which is its limit")
        self._searches += 1
        try:
            yield query
        finally:
            self._searches -= 1

    def _topics_to_search(self, request: Search, rights: Rights) -> set[int]:
        if request.topic_id is None:
            layouts = self._store.state.layouts()
            return {layout.topic_id for layout in layouts if rights.allows("consume", layout.name)}
        if request.topic_id not in self._store.state.topics.by_id:
            raise UnknownTopic(f"no topic has the id {request.topic_id}: it may have been deleted")
        return {request.topic_id}

    async def _search_page(
        self, request: FindMessages, query: Query
    ) -> tuple[FindMessages.Reply, list[Buffer]]:
        """Scan the log backwards, a stretch at a time, until the reply is full or is due."""
        store = self._store
        reply = FindMessages.Reply.model_construct(hits=[], before=None, damaged=0)
        records: list[Buffer] = []
        wanted = request.limit
        room_bytes = MAX_PULL_BYTES
        stop = store.watermark.position
        if request.before is not None:
            stop = min(stop, request.before)
        deadline_ms = store.scheduler.monotonic_ms() + _PAGE_MS
        while stop > store.log.start:
            segment = store.log.segment_at(stop - 1)
            start = max(segment.start, stop - _STRETCH_BYTES)
            result = await self._run_scan(LogScan(store.disk, segment, start, stop, query), wanted)
            if start < store.log.start:
                continue  # Retention has deleted the file meanwhile, so the archive takes over.
            reply.damaged += result.damaged
            pacer = Pacer(YIELD_EVERY_S)
            for match in result.matches:
                await pacer.yield_if_due()
                try:
                    confirmed = await self._confirm(match, wanted, request.with_cancelled)
                except CorruptData:
                    reply.damaged += 1
                    continue
                for hit, record in confirmed:
                    reply.hits.append(hit)
                    records.append(record)
                    room_bytes -= hit.size
                    wanted -= len(hit.indexes)
                if room_bytes <= 0 or wanted <= 0:
                    reply.before = match.header.position
                    return reply, records
            # The scan may have stopped early, on the strength of matches that were not confirmed.
            stop = result.stopped_at or (0 if result.is_last else start)
            if store.scheduler.monotonic_ms() >= deadline_ms and stop > store.log.start:
                reply.before = stop
                return reply, records
        if stop and any(topic_id in query.topic_ids for topic_id in store.state.archive.by_topic):
            reply.archived_before = stop
        return reply, records

    async def _run_scan(self, scan: LogScan, limit: int) -> ScanResult:
        outcome: asyncio.Future[ScanResult | Exception] = asyncio.get_running_loop().create_future()

        def done(result: ScanResult | Exception) -> None:
            self._scan_lock.release()  # The thread is busy until now, even after a cancellation.
            resolve(outcome, result)

        await self._scan_lock.acquire()
        self._store.scheduler.off_loop("read", partial(scan.run, limit), done)
        result = await outcome
        if isinstance(result, Exception):
            raise result
        self._replica.check_reading()
        return result

    async def _confirm(
        self, match: Match, most: int, with_cancelled: bool
    ) -> list[tuple[Hit, Buffer]]:
        """Only what a queue's index or the pending state points to is a message."""
        header = match.header
        name = self._store.state.topic_name(header.topic_id)
        if name is None:
            return []
        hit = Hit(name, "queued", None, match.indexes, header.size)
        if header.kind == Kind.MESSAGES:
            try:
                record = await self._reads.search(
                    header.topic_id, header.queue, partial(_record_of, header)
                )
            except UnknownTopic:
                return []
            return [] if record is None else [(hit, record)]
        if timers := self._bundled_timers(match, with_cancelled)[:most]:
            return self._bundled_hits(name, header, timers)
        pending = self._pending_in(header) or self._cancelled_in(header)
        if pending is None:
            return []
        await self._reads.warm_pending([pending])
        record = self._store.log.read(pending.position, pending.size)
        if [found for found, _payload in read_records(memoryview(record))] != [header]:
            return []
        if isinstance(pending, Timer):
            return [(each, record) for each in self._timer_hits(hit, pending, with_cancelled)]
        return [(hit._replace(state="held"), record)]

    def _timer_hits(self, hit: Hit, timer: Timer, with_cancelled: bool) -> list[Hit]:
        """Part a batch's matches into those that wait and those that were cancelled."""
        state = self._store.state
        hit = hit._replace(due_ms=max(0, state.wall_time_ms(timer.due_ms)))
        marked = state.pending.cancellations.indexes_in(timer)
        hits = []
        if state.timer(timer.due_ms, timer.id):  # Otherwise the others are in their queue.
            waiting = [index for index in hit.indexes if index not in marked]
            hits.append(hit._replace(state="delayed", indexes=waiting))
        if with_cancelled:
            cancelled = [index for index in hit.indexes if index in marked]
            hits.append(hit._replace(state="cancelled", indexes=cancelled))
        return [each for each in hits if each.indexes]

    def _bundled_timers(self, match: Match, with_cancelled: bool) -> list[Timer]:
        """List the timers of a bundle's matches that wait there or were cancelled, newest first."""
        header = match.header
        found: list[Timer] = []
        with suppress(ProtocolError, TypeError, ValueError, struct.error):
            for step in steps_of(header):
                match step:
                    case "delay_each", due_times, sizes:
                        timers = list(timers_of_bundle(header, due_times, sizes))
                        wanted = [timers[index] for index in reversed(match.indexes)]
                        state = self._store.state
                        found = [
                            it
                            for it in wanted
                            if state.timer(it.due_ms, it.id) == it
                            or (with_cancelled and self._is_cancelled(it))
                        ]
        return found

    def _bundled_hits(
        self, topic: str, header: RecordHeader, timers: list[Timer]
    ) -> list[tuple[Hit, Buffer]]:
        """Clients know no bundles, so each message is sent as a record of its own.

        The scan has just read the bundle, so it is in the page cache.
        """
        hits: list[tuple[Hit, Buffer]] = []
        for timer in timers:
            found = self._reads.read_pending(timer)
            if found and found.topic_id == header.topic_id:
                _header, packed = encode_header(
                    Kind.HELD,
                    len(found.batch),
                    found.crc,
                    position=header.position,
                    epoch=header.epoch,
                    previous_crc=header.previous_crc,
                    time_ms=header.time_ms,
                    batch=BatchFields(found.topic_id, found.queue),
                )
                record = packed + found.batch
                due_ms = max(0, self._store.state.wall_time_ms(timer.due_ms))
                state: MessageState = "cancelled" if self._is_cancelled(timer) else "delayed"
                hits.append((Hit(topic, state, due_ms, [0], len(record)), record))
        return hits

    def _pending_in(self, header: RecordHeader) -> Timer | Transaction | None:
        """A parked message is left out, because it is a copy of one that is found in its queue."""
        state = self._store.state
        pending: Timer | Transaction | None = None
        with suppress(ProtocolError, TypeError, struct.error):  # A body may imitate a header.
            for step in steps_of(header):
                match step:
                    case "delay", due_ms, timer_id:
                        pending = state.timer(due_ms, timer_id or header.position)
                    case "open", transaction_id, *_:
                        pending = state.open_transaction(transaction_id)
        return pending if pending and pending.position == header.position else None

    def _cancelled_in(self, header: RecordHeader) -> Timer | None:
        """Give the timer that this record first set, if it has gone and had a message cancelled."""
        with suppress(ProtocolError, TypeError, struct.error):
            for step in steps_of(header):
                match step:
                    case "delay", due_ms, 0:
                        timer = Timer(due_ms, header.position, header.position, header.size)
                        if self._is_cancelled(timer):
                            return timer
        return None

    def _is_cancelled(self, timer: Timer) -> bool:
        state = self._store.state
        has_gone = state.timer(timer.due_ms, timer.id) is None
        return has_gone and bool(state.pending.cancellations.indexes_in(timer))


def _record_of(header: RecordHeader, reader: QueueReader) -> Buffer | None:
    records = reader.read(header.first_offset, Budget(size=1, records=1)).records
    return records[0] if records and decode_header(records[0]) == header else None
