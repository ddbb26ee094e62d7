"""One page of a search of the archive.

Objects of different queues overlap in time, and a small one may be replaced at any moment. So the
cursor names no object. The search goes back in *rounds*, each over a longer span of the log's
steady time than the last. A round takes the queues in order, and each from new to old. A record's
own steady time puts it in exactly one round, whichever object holds it.
"""

import asyncio
from bisect import bisect_left

from keelmq.broker.core.scheduler import YIELD_EVERY_S, resolve
from keelmq.broker.lookup.archive_scan import Bounds, ObjectResult, ObjectScan
from keelmq.broker.lookup.query import Query
from keelmq.broker.replication.replica import Replica
from keelmq.broker.state.archive import ArchivedQueue
from keelmq.broker.state.changes import ArchivedObject
from keelmq.broker.store.archive.cache import Source, damage_to
from keelmq.broker.store.archive.names import object_name
from keelmq.protocol.commands.lookup import ArchiveCursor, FindArchived, Hit
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.limits import MAX_PULL_BYTES
from keelmq.protocol.packing import Buffer
from keelmq.protocol.rpc.pacing import Pacer

_FIRST_ROUND_MS = 60_000
_ROUND_GROWTH = 4
_HIGHEST = (1 << 63) - 1


class ArchiveSearch:
    """Owns one reply and its records. It runs once.

    All searches share `scan_lock`, so that they take only one of the archive's threads.
    """

    def __init__(
        self, replica: Replica, scan_lock: asyncio.Lock, request: FindArchived, query: Query
    ) -> None:
        self._replica = replica
        self._store = replica.store
        self._scan_lock = scan_lock
        self._request = request
        self._query = query
        self._reply = FindArchived.Reply.model_construct(hits=[], cursor=None, damage=None)
        self._records: list[Buffer] = []
        self._wanted = request.limit
        self._room_bytes = MAX_PULL_BYTES

    async def run(self, page_ms: int) -> tuple[FindArchived.Reply, list[Buffer]]:
        pacer = Pacer(YIELD_EVERY_S)
        keys: list[QueueKey] = []
        newest_ms = 0
        for topic_id in sorted(self._store.state.archive.by_topic):
            await pacer.yield_if_due()
            if topic_id in self._query.topic_ids:
                queues = self._store.state.archive.by_topic.get(topic_id, {})
                for queue, objects in sorted(queues.items()):
                    keys.append((topic_id, queue))
                    if self._request.cursor is None:
                        newest_ms = max(newest_ms, _newest_ms(objects))
        cursor: ArchiveCursor | None = self._request.cursor or _round_before(
            newest_ms + 1, _FIRST_ROUND_MS
        )
        deadline_ms = self._store.scheduler.monotonic_ms() + page_ms
        while cursor is not None and self._wanted > 0 and self._room_bytes > 0:
            await pacer.yield_if_due()
            cursor = await self._step(cursor, keys)
            if self._store.scheduler.monotonic_ms() >= deadline_ms:
                break
        self._reply.cursor = cursor
        return self._reply, self._records

    async def _step(self, cursor: ArchiveCursor, keys: list[QueueKey]) -> ArchiveCursor | None:
        """Deal with at most one object, and return where to go on."""
        at = bisect_left(keys, (cursor.topic_id, cursor.queue))
        if at == len(keys):
            span_ms = max(_FIRST_ROUND_MS, _ROUND_GROWTH * (cursor.to_ms - cursor.from_ms))
            return _round_before(cursor.from_ms, span_ms) if cursor.from_ms else None
        topic_id, queue = key = keys[at]
        if key != (cursor.topic_id, cursor.queue):
            cursor = cursor._replace(topic_id=topic_id, queue=queue, offset=_HIGHEST)
        archived = self._next_object(key, cursor)
        if archived is None:
            return cursor._replace(queue=queue + 1, offset=_HIGHEST)
        if not self._may_hold_matches(archived, cursor):
            return cursor._replace(offset=archived.first)
        return cursor._replace(offset=await self._search_object(key, archived, cursor))

    def _next_object(self, key: QueueKey, cursor: ArchiveCursor) -> ArchivedObject | None:
        """Return the queue's newest object that this round has yet to pass."""
        objects = self._store.state.archive.get(key)
        if not objects:
            return None
        topic_id, queue = key
        stop = min(cursor.offset, self._store.state.topics.by_id[topic_id].log_starts[queue])
        last = min(objects.index_at(stop - 1), len(objects) - 1)
        if objects[last].first >= stop:
            last -= 1
        if last < 0 or stop <= objects.start:
            return None
        archived = objects[_first_reaching(objects, cursor.to_ms, last)]
        return None if 0 < archived.steady_ms < cursor.from_ms else archived

    def _may_hold_matches(self, archived: ArchivedObject, cursor: ArchiveCursor) -> bool:
        began_ms = archived.steady_ms - 1000 * (archived.span_s + 1)
        # A clock that was ahead must not hide the object, so the present clock counts too.
        skews = [run.skew_ms for run in self._store.state.clock.runs[-1:]]
        earliest_ms = began_ms + min([archived.latest_ms - archived.steady_ms, *skews])
        return (
            began_ms < cursor.to_ms
            and archived.latest_ms >= self._query.since_ms
            and earliest_ms <= self._query.until_ms
        )

    async def _search_object(
        self, key: QueueKey, archived: ArchivedObject, cursor: ArchiveCursor
    ) -> int:
        """Add matches to the reply, and return the offset from which the queue is now searched."""
        store = self._store
        topic_id, _queue = key
        backend = store.archive.require_backend()
        source = Source(object_name(store.state, key, archived), key, archived)
        offsets = range(store.state.topics.start_of(key) or 0, cursor.offset)
        bounds = Bounds(offsets, range(cursor.from_ms, cursor.to_ms), self._request.before)
        result = await self._run_scan(
            ObjectScan(backend, source, bounds, self._query, self._wanted)
        )
        objects = store.state.archive.get(key) or ArchivedQueue()
        at = objects.index_at(archived.first)
        name = store.state.topic_name(topic_id)
        if name is None or at == len(objects) or objects[at] != archived:
            return cursor.offset  # It has expired or been replaced meanwhile, so look again.
        if result.damage is not None:
            store.archive.errors["damage"] += 1
            self._reply.damage = str(damage_to(backend, source.name, result.damage))
        for header, indexes, record in result.matches:
            if header.first_offset >= objects.start:
                self._reply.hits.append(Hit(name, "queued", None, indexes, len(record)))
                self._records.append(record)
                self._wanted -= len(indexes)
                self._room_bytes -= len(record)
                if self._room_bytes <= 0:
                    return header.first_offset
        return result.stopped_at

    async def _run_scan(self, scan: ObjectScan) -> ObjectResult:
        outcome: asyncio.Future[ObjectResult | Exception]
        outcome = asyncio.get_running_loop().create_future()

        def done(result: ObjectResult | Exception) -> None:
            self._scan_lock.release()  # The thread is busy until now, even after a cancellation.
            resolve(outcome, result)

        await self._scan_lock.acquire()
        self._store.scheduler.off_loop("archive_read", scan.run, done)
        result = await outcome
        if isinstance(result, Exception):
            self._store.archive.errors["read"] += 1
            raise result
        self._replica.check_reading()
        return result


def _round_before(to_ms: int, span_ms: int) -> ArchiveCursor:
    return ArchiveCursor(max(0, to_ms - span_ms), to_ms, 0, 0, _HIGHEST)


def _newest_ms(objects: ArchivedQueue) -> int:
    """An object has no time if a repair has given up all its messages."""
    return next(filter(None, (objects[at].steady_ms for at in reversed(range(len(objects))))), 0)


def _first_reaching(objects: ArchivedQueue, steady_ms: int, last: int) -> int:
    """Find the first object with a record from this time on, or else give `last`."""

    def has_reached(at: int) -> bool:
        while at and not objects[at].steady_ms:
            at -= 1
        return objects[at].steady_ms >= steady_ms

    return bisect_left(range(last), True, key=has_reached)
