"""Copies queues' records from the log into the archive."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

from zlib_ng.zlib_ng import crc32

from keelmq.broker.archiving.collector import Collector
from keelmq.broker.archiving.reach import Reach
from keelmq.broker.archiving.term import Term, call_archive
from keelmq.broker.state.archive import MAX_OBJECTS
from keelmq.broker.state.changes import AddedObject, ArchiveChanged, ArchivedObject
from keelmq.broker.state.machine import State
from keelmq.broker.store.archive.backend import Backend, ObjectMissing
from keelmq.broker.store.archive.names import ObjectName, object_name
from keelmq.broker.store.archive.objects import (
    MAX_BLOCKS,
    Encoded,
    Run,
    decode_object,
    encode_object,
)
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.reader import QueueReader
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import Busy, CorruptData, KeelError, Unavailable, UnknownTopic
from keelmq.protocol.units import MIB

OBJECT_BYTES = 16 * MIB
# An object under this size is written again with what follows, so a quiet queue has few.
SMALL_OBJECT_BYTES = 1 * MIB
_READ_BYTES = 1 * MIB
_NO_OFFSET = 1 << 64
_UPLOADS_AT_ONCE = 3
# With the blocks of a small object, and those that size alone makes, an index has room for these.
_MAX_GAPS = MAX_BLOCKS // 4


def unarchived_from(state: State, key: QueueKey) -> int:
    """Return the first offset that only the log has. A queue that is gone has none."""
    topic_id, queue = key
    topic = state.topics.by_id.get(topic_id)
    if topic is None or queue >= len(topic.starts):
        return _NO_OFFSET
    archived = state.archive.get(key)
    return max(topic.log_starts[queue], 0 if archived is None else archived.end)


class Uploader:
    """Owns the list of what retention waits for, and works it off a few queues at a time.

    An object is as large as the log allows, even beyond what is waited for. It becomes a part of
    its queue only after it has been read back whole, by a record that precedes the log's new start.
    """

    def __init__(self, term: Term, reach: Reach, collector: Collector) -> None:
        self.wanted: dict[QueueKey, int] = {}  # Each queue must be archived up to this offset.
        self.work_done = 0
        self._term = term
        self._store = term.store
        self._reach = reach
        self._collector = collector
        self._last_ids: dict[QueueKey, int] = {}  # of the objects that this leader has listed

    def want(self, wanted: dict[QueueKey, int]) -> None:
        self.wanted = wanted

    async def run(self) -> None:
        """Give each queue one object in turn."""
        policy = self._term.policy
        while keys := self._pending():
            if not policy.may_write:
                raise Unavailable("a topic outlives the log, which needs all its brokers upgraded")
            if not policy.has_archive:
                raise Unavailable(
                    "a topic outlives the log: set --archive, or shorten its retention"
                )
            await self._reach.check()
            if self._store.state.archive.totals().objects >= MAX_OBJECTS:
                raise Unavailable(f"an archive has at most {MAX_OBJECTS} objects")
            turns = iter(keys)
            async with asyncio.TaskGroup() as tasks:
                workers = [tasks.create_task(self._work(turns)) for _ in range(_UPLOADS_AT_ONCE)]
            for worker in workers:
                if error := worker.result():
                    raise error

    async def _work(self, turns: Iterator[QueueKey]) -> KeelError | None:
        """Damage to the log concerns one queue. Any other failure would meet the next as well."""
        damage = None
        for key in turns:
            await asyncio.sleep(0)
            try:
                await self._upload(key)
            except UnknownTopic:
                pass
            except CorruptData as error:
                damage = error
            except KeelError as error:
                return error
        return damage

    def _pending(self) -> list[QueueKey]:
        """After a trim that was given up, nothing else would withdraw what it wanted."""
        state = self._store.state
        outliving = set(self._term.policy.outliving(None))
        self.wanted = {
            key: end
            for key, end in self.wanted.items()
            if key[0] in outliving and unarchived_from(state, key) < end
        }
        self._last_ids = {key: it for key, it in self._last_ids.items() if key[0] in outliving}
        return list(self.wanted)

    async def _upload(self, key: QueueKey) -> None:
        state = self._store.state
        first = unarchived_from(state, key)
        if first >= self.wanted.get(key, 0):
            return
        runs, end = await self._read(key, first)
        small = self._small_object(key, first)
        if small is not None and (earlier := await self._read_object(key, small)) is not None:
            runs = earlier + runs
            first = small.first
        else:
            small = None
        offsets = range(first, end)
        object_id = self._term.new_id()
        name = object_name(state, key, ObjectName(key, offsets.start, object_id))
        encode = partial(encode_object, object_id, key, offsets, runs, self._store.timeline(0))
        with self._collector.uploading(name):
            write = partial(_write, self._store.archive.require_backend(), name, encode)
            archived = await call_archive(self._store, "write", write)
            start = state.topics.start_of(key)
            if start is not None and start < end:
                self._term.append(ArchiveChanged(added=[AddedObject(*key, start, archived)]))
                if small is not None:
                    is_own = self._last_ids.get(key) == small.id
                    self._collector.supersede(object_name(state, key, small), is_own=is_own)
                self._last_ids[key] = object_id
        self.work_done += 1

    async def _read(self, key: QueueKey, first: int) -> tuple[list[Run], int]:
        """Read one object's worth of committed records. Return them, and the next offset."""

        def read(offset: int, reader: QueueReader) -> Run:
            result = reader.read(offset, Budget(_READ_BYTES))
            return Run(result.offset, result.next_offset, b"".join(result.records))

        runs: list[Run] = []
        offset = first
        size_bytes = gaps = 0
        end = await self._term.reads.search(*key, attrgetter("end"))
        while offset < end and size_bytes < OBJECT_BYTES and gaps < _MAX_GAPS:
            try:
                run = await self._term.reads.search(*key, partial(read, offset))
            except CorruptData:
                if offset == first:
                    raise
                break  # What lies before the damage may be all that retention waits for.
            gaps += run.first != offset
            offset = run.end
            size_bytes += len(run.records)
            if run.records:
                runs.append(run)
            await asyncio.sleep(0)
        if offset == first:
            raise Busy("the records that must be archived are not committed yet")
        return runs, offset

    def _small_object(self, key: QueueKey, first: int) -> ArchivedObject | None:
        """It must not grow so old that its first messages would long outlast their retention."""
        topic_id, _queue = key
        objects = self._store.state.archive.get(key)
        if not objects or (last := objects[-1]).end != first or last.size >= SMALL_OBJECT_BYTES:
            return None
        age_ms = self._term.steady_ms() - last.steady_ms + 1000 * last.span_s
        return last if age_ms < self._term.policy.retained().get(topic_id, 0) / 2 else None

    async def _read_object(self, key: QueueKey, archived: ArchivedObject) -> list[Run] | None:
        """Return None if it is damaged, so that it stays listed, and readers are told."""
        backend = self._store.archive.require_backend()
        name = object_name(self._store.state, key, archived)

        def read() -> list[Run]:
            return decode_object(backend.get(name, 0, archived.size), key, archived)

        try:
            runs = await call_archive(self._store, "read", read)
        except CorruptData:
            return None
        return runs if len(runs) <= _MAX_GAPS else None


def _write(backend: Backend, name: str, encode: Callable[[], Encoded]) -> ArchivedObject:
    archived, parts, crc = encode()
    backend.put(name, parts)
    del parts
    try:
        copy = backend.get(name, 0, archived.size)
    except ObjectMissing:
        copy = b""
    if len(copy) != archived.size or crc32(copy) != crc:
        raise Unavailable(
            f"the archive {backend.location} did not give back what it had just taken"
        )
    return archived
