"""Which objects of the archive belong to each queue, and where a topic's retention starts it."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import compress, count
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from keelmq.broker.state.changes import ArchiveChanged, ArchivedObject
from keelmq.broker.state.rows import ROWS_PER_PART, check_width
from keelmq.broker.state.topics import QueueKey, Topics
from keelmq.protocol.retention import DEFAULT_RETENTION

FROM_LEVEL = 2
MAX_OBJECTS = 2_000_000

# Rows stay packed, so that a hundred thousand cost little memory and no time at a restart.
_ROW = struct.Struct(">QQQIIQQQ")
_SIZE_IN_ROW = struct.Struct(">24xI28x")
# An object, a block's entry and a block each have these.
Field = Literal["latest_ms", "steady_ms", "epoch"]
_FIELD_IN_ROW = {
    "latest_ms": struct.Struct(">32xQ16x"),
    "steady_ms": struct.Struct(">40xQ8x"),
    "epoch": struct.Struct(">48xQ"),
}
_OBJECTS_PER_PART = 10_000
_first = attrgetter("first")
_end = attrgetter("end")


class ArchivedQueue:
    """Owns one queue's start, and its objects in order. None of them ends before the start."""

    __slots__ = ("_rows", "size_bytes", "start")

    def __init__(self) -> None:
        self.start = 0
        self.size_bytes = 0
        self._rows = bytearray()

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def __getitem__(self, index: int) -> ArchivedObject:
        if not -len(self) <= index < len(self):
            raise IndexError(index)
        return ArchivedObject._make(_ROW.unpack_from(self._rows, index * _ROW.size))

    def __iter__(self) -> Iterator[ArchivedObject]:
        return map(self.__getitem__, range(len(self)))

    @property
    def end(self) -> int:
        """The offset from which the next object would have to go on."""
        return self[-1].end if self._rows else self.start

    def index_at(self, offset: int) -> int:
        """Count the objects that lie wholly before this offset."""
        return bisect_right(self, offset, key=_end)

    def index_reaching(self, field: Field, value: int) -> int | None:
        """Find the first object in which a record has at least this value."""
        values = _FIELD_IN_ROW[field].iter_unpack(self._rows)
        return next(compress(count(), map((value,).__le__, values)), None)

    def packed(self, first_index: int, stop_index: int) -> bytes:
        return bytes(self._rows[first_index * _ROW.size : stop_index * _ROW.size])

    def put(self, rows: bytes) -> None:
        """Insert neighbouring objects, in place of any that have some of their offsets."""
        if rows:
            first = ArchivedObject._make(_ROW.unpack_from(rows)).first
            end = ArchivedObject._make(_ROW.unpack_from(rows, -_ROW.size)).end
            self._replace(self.index_at(first), bisect_left(self, end, key=_first), rows)

    def start_at(self, start: int) -> None:
        self.start = start
        self._replace(0, self.index_at(start), b"")

    def _replace(self, first_index: int, stop_index: int, rows: bytes) -> None:
        place = slice(first_index * _ROW.size, stop_index * _ROW.size)
        self.size_bytes += _size_of(rows) - _size_of(self._rows[place])
        self._rows[place] = rows


def _size_of(rows: bytes | bytearray) -> int:
    return sum(size for (size,) in _SIZE_IN_ROW.iter_unpack(rows))


class Totals(NamedTuple):
    objects: int
    size_bytes: int


class Archive:
    """Owns the queues that do not start where the log does, and alone sets the topics' `starts`.

    Only an object that is listed here is a part of its queue. Any other may be deleted.
    """

    def __init__(self, topics: Topics) -> None:
        self.by_topic: dict[int, dict[int, ArchivedQueue]] = {}  # and then by queue
        self.revision = 0  # It rises with each change.
        self.settings = ArchiveSettings()
        self._topics = topics
        self._objects = 0
        self._size_bytes = 0

    def get(self, key: QueueKey) -> ArchivedQueue | None:
        topic_id, queue = key
        queues = self.by_topic.get(topic_id)
        return queues.get(queue) if queues else None

    def totals(self, topic_id: int | None = None) -> Totals:
        if topic_id is None:
            return Totals(self._objects, self._size_bytes)
        queues = self.by_topic.get(topic_id, {}).values()
        return Totals(sum(map(len, queues)), sum(queue.size_bytes for queue in queues))

    @property
    def has_objects(self) -> bool:
        return self._objects > 0

    def apply(self, change: ArchiveChanged) -> None:
        self.revision += 1
        self.settings.apply(change)
        for topic_id, queue, start, added in change.added:
            self._set((topic_id, queue), start, _ROW.pack(*added))
        for topic_id, queue, start in change.starts:
            self._set((topic_id, queue), start, b"")

    def log_starts_moved(self) -> None:
        """Call this after the topics have been given other `log_starts`."""
        for topic_id, queues in list(self.by_topic.items()):
            if (topic := self._topics.by_id.get(topic_id)) is None:
                self.forget_topic(topic_id)
                continue
            for queue, archived in list(queues.items()):
                if archived.size_bytes and queue < len(topic.starts):
                    topic.starts[queue] = archived.start
                else:
                    self._set((topic_id, queue), archived.start, b"")

    def forget_topic(self, topic_id: int) -> None:
        for archived in self.by_topic.pop(topic_id, {}).values():
            self._count(archived, -1)

    def _count(self, archived: ArchivedQueue, sign: int) -> None:
        self._objects += sign * len(archived)
        self._size_bytes += sign * archived.size_bytes

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        """A long queue takes several parts. Each goes on by offset, since objects come and go."""
        rows: list[Any] = []
        room = _OBJECTS_PER_PART
        for key in [(topic_id, queue) for topic_id, it in self.by_topic.items() for queue in it]:
            offset = 0
            while (archived := self.get(key)) is not None:
                index = archived.index_at(offset)
                stop = min(index + room, len(archived))
                rows.append((*key, archived.start, archived.packed(index, stop)))
                room -= stop - index
                is_whole = stop == len(archived)
                offset = archived[stop - 1].end if stop > index else offset
                if not room or len(rows) == ROWS_PER_PART:
                    yield rows
                    rows = []
                    room = _OBJECTS_PER_PART
                if is_whole:
                    break
        yield rows

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, 4, "archive")
        for topic_id, queue, start, packed in rows:
            self._set((topic_id, queue), start, packed)

    def _set(self, key: QueueKey, start: int, rows: bytes) -> None:
        topic_id, queue = key
        topic = self._topics.by_id.get(topic_id)
        if topic is None or queue >= len(topic.starts):
            return
        queues = self.by_topic.setdefault(topic_id, {})
        archived = queues.setdefault(queue, ArchivedQueue())
        self._count(archived, -1)
        archived.put(rows)
        archived.start_at(start)
        self._count(archived, 1)
        topic.starts[queue] = start
        if not len(archived) and start <= topic.log_starts[queue]:
            topic.starts[queue] = topic.log_starts[queue]
            del queues[queue]
            if not queues:
                del self.by_topic[topic_id]


class ArchiveSettings:
    """Owns what the log says of its archive as a whole. `ArchiveChanged` explains each field."""

    def __init__(self) -> None:
        self.probe_id = 0
        self.is_shared = False
        self.presences: list[int] = []
        self.topic_retention_ms = DEFAULT_RETENTION

    def apply(self, change: ArchiveChanged) -> None:
        if change.probe_id is not None:
            self.probe_id = change.probe_id
        if change.is_shared is not None:
            self.is_shared = change.is_shared
        if change.presences is not None:
            self.presences = change.presences
        if change.topic_retention_ms is not None:
            self.topic_retention_ms = change.topic_retention_ms

    def parts(self, elapsed_ms: int) -> Iterator[list[Any]]:
        if self.probe_id or self.topic_retention_ms:
            yield [(self.probe_id, self.is_shared, self.presences, self.topic_retention_ms)]

    def restore(self, rows: list[Any]) -> None:
        check_width(rows, 4, "archive_settings")
        ((self.probe_id, self.is_shared, self.presences, self.topic_retention_ms),) = rows
