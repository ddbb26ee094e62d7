"""Rebuilding the ConsumeQueues from the log's record headers, while the broker serves."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice

from keelmq.broker.state.topics import QueueKey, Topic
from keelmq.broker.store.consumequeue import ENTRY, QueueName, spans
from keelmq.broker.store.scan import Damage, Record, walk
from keelmq.broker.store.store import Store
from keelmq.protocol.record import Kind

log = logging.getLogger("keelmq.store")

_SLICE_RECORDS = 200
_SLICE_MESSAGES = 200_000
_SLICE_QUEUES = 250
# For this long after a rebuild, the same failure is the log's fault and not the index's.
_TRUST_REBUILD_MS = 60_000


class Rebuild:
    """One pass over the log as it was when the pass began. `read_slice` may run on a thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        start = max(store.log.start, store.state.log_start)
        self._records: Iterator[Record | Damage] = walk(
            store.disk, store.log.segments(), start, payloads=False
        )
        topics = store.state.topics.by_id.items()
        self._next_offsets = {topic_id: topic.log_starts.copy() for topic_id, topic in topics}
        self._ends = {topic_id: topic.ends.copy() for topic_id, topic in topics}
        self._last_loss = store.state.log_start  # where missing messages most likely stood
        self.disk_filled = False

    def read_slice(self) -> list[Record | Damage]:
        """Return the next records, or none at the end of the log."""
        records = []
        messages = 0
        for found in self._records:
            records.append(found)
            messages += found.header.messages if found.header else 0
            if len(records) >= _SLICE_RECORDS or messages >= _SLICE_MESSAGES:
                break
        return records

    def write_slice(self, records: list[Record | Damage]) -> None:
        # Each queue's consecutive entries are written together, from the first one's offset.
        runs: dict[QueueKey, tuple[int, bytearray]] = {}
        for found in records:
            if isinstance(found, Damage):
                # Retention may have deleted the segment since the pass began.
                if found.position >= self._store.state.log_start:
                    self._store.note_damage(found.position, found.reason)
                self._last_loss = found.position
                continue
            header = found.header
            if header.kind == Kind.FILLER and not header.messages:
                self._last_loss = header.position
            expected = self._next_offsets.get(header.topic_id)
            if not header.messages or expected is None or header.queue >= len(expected):
                continue
            key = header.topic_id, header.queue
            if header.first_offset != expected[header.queue]:
                if key in runs:
                    self._write(key, *runs.pop(key))
                self._mark_lost(key, header.first_offset)
            entry = ENTRY.pack(header.position, header.size, header.tag_bits)
            _offset, entries = runs.setdefault(key, (header.first_offset, bytearray()))
            entries.extend(entry * header.messages)
            expected[header.queue] = header.first_offset + header.messages
        for key, run in runs.items():
            self._write(key, *run)

    def finish(self) -> None:
        for topic_id, ends in self._ends.items():
            if ends != self._next_offsets[topic_id]:
                for queue, end in enumerate(ends):
                    self._mark_lost((topic_id, queue), end)

    def _mark_lost(self, key: QueueKey, up_to: int) -> None:
        topic_id, queue = key
        if topic := self._store.state.topics.by_id.get(topic_id):
            entry = ENTRY.pack(self._last_loss, 0, up_to)
            first = max(self._next_offsets[topic_id][queue], topic.log_starts[queue])
            for start, stop in spans(first, up_to):
                self._write(key, start, entry * (stop - start))

    def _write(self, key: QueueKey, offset: int, entries: bytes | bytearray) -> None:
        topic_id, queue = key
        if topic := self._store.state.topics.by_id.get(topic_id):
            name = QueueName(topic.layout.name, queue)
            self.disk_filled |= not self._store.indexes.write(name, offset, entries)


class Reindexer:
    """Owns the one rebuild that may be under way, and decides when one is worth starting.

    It remembers the mismatches that caused recent rebuilds, so that one which a rebuild did not fix
    is reported as damage and does not start rebuild after rebuild.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rebuild: Rebuild | None = None
        self._unchecked: Iterator[tuple[Topic, int]] | None = None
        self._causes: set[tuple[QueueKey, int]] = set()
        self._finished_ms = 0
        self.disk_filled = False

    @property
    def running(self) -> bool:
        return self._rebuild is not None

    def check_files(self) -> None:
        """Rebuild if an index file is missing or short. Other damage shows when it is read."""
        self._rebuild = None
        topics = list(self._store.state.topics.by_id.values())
        self._unchecked = ((topic, queue) for topic in topics for queue in range(len(topic.ends)))
        self._check_slice(self._unchecked)

    def _check_slice(self, unchecked: Iterator[tuple[Topic, int]]) -> None:
        store = self._store
        if unchecked is not self._unchecked:
            return
        queues = list(islice(unchecked, _SLICE_QUEUES))
        for topic, queue in queues:
            name = QueueName(topic.layout.name, queue)
            start = topic.log_starts[queue]
            end = topic.ends[queue]
            exists = store.state.topics.by_id.get(topic.layout.topic_id) is topic
            if exists and start < end and not store.indexes.has_files_for(name, start, end):
                self.begin(f"the index of {name.topic}/{queue} is missing or short")
                return
        if len(queues) == _SLICE_QUEUES:
            store.scheduler.soon(partial(self._check_slice, unchecked))

    def report_mismatch(self, queue: QueueKey, offset: int, what: str) -> bool:
        """Note that an entry and the log disagree. Return True if a rebuild may help."""
        if self._rebuild is None:
            if self._store.scheduler.monotonic_ms() - self._finished_ms > _TRUST_REBUILD_MS:
                self._causes.clear()
            if (queue, offset) in self._causes:
                return False
            self._causes.add((queue, offset))
            self.begin(f"the index of {what} does not match the log at offset {offset}")
        return True

    def cancel(self) -> None:
        self._unchecked = None
        self._rebuild = None

    def begin(self, reason: str) -> None:
        log.warning("%s: rebuilding the indexes from the log", reason)
        self._unchecked = None
        self._store.indexes.close_files()  # Somebody may have deleted them.
        self._rebuild = Rebuild(self._store)
        self._read_slice(self._rebuild)

    def _read_slice(self, rebuild: Rebuild) -> None:
        self._store.scheduler.off_loop(
            "read", rebuild.read_slice, partial(self._on_slice_read, rebuild)
        )

    def _on_slice_read(self, rebuild: Rebuild, records: list[Record | Damage] | Exception) -> None:
        if rebuild is not self._rebuild:
            return
        if isinstance(records, FileNotFoundError):
            self.begin("retention overtook a rebuild")
        elif isinstance(records, Exception):
            raise records
        elif records:
            rebuild.write_slice(records)
            self._read_slice(rebuild)
        else:
            rebuild.finish()
            self._rebuild = None
            self._finished_ms = self._store.scheduler.monotonic_ms()
            self.disk_filled = rebuild.disk_filled
            log.info("the indexes are rebuilt")
            self._store.watermark.wake_all()
