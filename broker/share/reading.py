"""Reading the batches of a queue, and cutting out the messages that one member gets."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keelmq.broker.core.topics import TopicLookup
from keelmq.broker.store.budget import Budget
from keelmq.broker.store.reader import QueueReader
from keelmq.broker.store.store import Store
from keelmq.protocol.batch import DecodedBatch, EncodedBatch, cut_batch, decode_batch
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.packing import Buffer
from keelmq.protocol.record import RecordHeader, decode_header
from keelmq.protocol.units import MIB

_CACHE_BYTES = 48 * MIB
_BYTES_PER_DECODED_MESSAGE = 100
# Decoded columns take about this many times the room of packed ones.
_METADATA_GROWTH = 8


class StoredBatch(NamedTuple):
    header: RecordHeader
    batch: memoryview

    @property
    def offsets(self) -> range:
        return range(self.header.first_offset, self.header.first_offset + self.header.messages)


def batches_in(records: list[Buffer]) -> Iterator[StoredBatch]:
    """Take apart what a `QueueReader` has read and verified."""
    for record in records:
        data = memoryview(record)
        at = 0
        while at < len(data):
            header = decode_header(data, at)
            yield StoredBatch(header, data[at + header.header_bytes : at + header.size])
            at += header.size


class BatchReader:
    """Owns a cache of decoded batches, so that a large one is not decoded for each of its jobs."""

    def __init__(self, store: Store, topics: TopicLookup) -> None:
        self._store = store
        self._topics = topics
        # A key is a record's position and checksum. The one that was used last comes last.
        self._decoded: OrderedDict[tuple[int, int], DecodedBatch] = OrderedDict()
        self._cached_bytes = 0

    def reader(self, key: QueueKey, *, may_wait: bool) -> QueueReader:
        topic_id, queue = key
        topic = self._topics.with_queue(topic_id, queue)
        return QueueReader(self._store, topic, queue, may_wait=may_wait)

    def decoded(self, stored: StoredBatch) -> DecodedBatch:
        if stored.header.messages == 1:
            return decode_batch(stored.batch)
        key = stored.header.position, stored.header.crc
        if key not in self._decoded:
            self._decoded[key] = decode_batch(stored.batch)
            self._cached_bytes += _size_of(self._decoded[key])
        self._decoded.move_to_end(key)
        while self._cached_bytes > _CACHE_BYTES and len(self._decoded) > 1:
            _key, oldest = self._decoded.popitem(last=False)
            self._cached_bytes -= _size_of(oldest)
        return self._decoded[key]

    def cut(self, stored: StoredBatch, offsets: range) -> Sequence[Buffer]:
        """Return a batch with only these messages, in parts."""
        if len(offsets) == stored.header.messages:
            return [stored.batch]
        return self._cut(stored, offsets).parts

    def message_at(self, reader: QueueReader, offset: int) -> tuple[EncodedBatch, int] | None:
        """Return a batch of that one message, and its timestamp. Return None if it is gone."""
        for stored in batches_in(reader.read(offset, Budget(size=1, records=1)).records):
            if offset in stored.offsets:
                return self._cut(stored, range(offset, offset + 1)), stored.header.time_ms
        return None

    def _cut(self, stored: StoredBatch, offsets: range) -> EncodedBatch:
        first = offsets.start - stored.header.first_offset
        return cut_batch(self.decoded(stored), range(first, first + len(offsets)))


def _size_of(decoded: DecodedBatch) -> int:
    head = decoded.head
    columns_bytes = head.metadata_bytes * _METADATA_GROWTH
    return head.section_bytes + columns_bytes + head.messages * _BYTES_PER_DECODED_MESSAGE
