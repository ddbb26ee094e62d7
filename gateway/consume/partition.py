"""Where one client is in one queue, and that queue's part of a fetch's response."""

import logging
from dataclasses import dataclass

from kafka.errors import OffsetOutOfRangeError

from keelmq.gateway.kafka.fetched import FetchedRecords
from keelmq.protocol.batch import decode_batch
from keelmq.protocol.commands.messages import Cursor, Pulled, QueueOffsets
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import CorruptData, KeelError
from keelmq.protocol.record import Kind, read_records

log = logging.getLogger("keelmq.gateway")


@dataclass(eq=False)
class Position:
    """What the last response left of a partition. It holds if the next fetch goes on from there."""

    asked: int  # The client will ask for this offset.
    offset: int  # This is further on if the messages between are lost.
    epoch: int
    start: int
    end: int


class Partition:
    """Owns one partition's part of one response.

    It has no `position` until the broker has said that the client's offset is in range. It takes no
    more once it has an `error`, or is full.
    """

    def __init__(
        self, layout: TopicLayout, queue: int, asked: int, limit_bytes: int, known: Position | None
    ) -> None:
        self.layout = layout
        self.queue = queue
        self.key = layout.topic_id, queue
        self.broker_group = layout.broker_of(queue)
        self.limit_bytes = limit_bytes
        self.position = known if known and known.asked == asked else None
        self.records: FetchedRecords | None = None
        self.error: Exception | None = None
        self._asked = asked
        self._gap_end: int | None = None

    @property
    def cursor(self) -> Cursor:
        assert self.position is not None
        return Cursor(*self.key, self.position.offset, self.position.epoch)

    @property
    def size_bytes(self) -> int:
        return self.records.size_bytes if self.records else 0

    @property
    def is_behind(self) -> bool:
        return self.position is not None and self.position.offset < self.position.end

    def locate(self, offsets: QueueOffsets, epoch: int) -> None:
        if not offsets.start <= self._asked <= offsets.end:
            self.fail(OffsetOutOfRangeError())
            return
        if self._gap_end is not None:
            log.warning(
                "%s has lost offsets %d to %d, which a Kafka client now passes",
                self._describe(),
                self._asked,
                self._gap_end - 1,
            )
        offset = self._gap_end or self._asked
        self.position = Position(self._asked, offset, epoch, offsets.start, offsets.end)

    def fail(self, error: Exception) -> None:
        """The records so far go out, and the next fetch meets the error again."""
        if isinstance(error, CorruptData):
            log.error("a Kafka client cannot read %s: %s", self._describe(), error)
        if self.records is None:
            self.error = error
            self.position = None

    def take(
        self, pulled: Pulled, epoch: int, data: memoryview, magic: int, room_bytes: int
    ) -> int:
        """Add what a pull from `cursor` has brought, and return how many messages that were."""
        position = self.position
        assert position is not None
        first = position.offset
        if pulled.offset < position.offset:
            # Kafka's protocol cannot send a client back. It can only say that its place is gone.
            log.warning("%s has lost the offsets from %d on", self._describe(), pulled.offset)
            self.fail(OffsetOutOfRangeError())
        elif pulled.offset > position.offset:
            if self.records is None:  # Only the queue's start tells retention from damage.
                self._gap_end = pulled.offset
                self.position = None
        else:
            position.end = pulled.end_offset
            try:
                self._add(position, data, magic, room_bytes)
            except KeelError as error:
                self.fail(CorruptData(f"the batch at offset {position.offset}: {error}"))
            position.epoch = epoch
        return position.offset - first

    def _add(self, position: Position, data: memoryview, magic: int, room_bytes: int) -> None:
        for header, batch in read_records(data):
            stored = range(header.first_offset, header.first_offset + header.messages)
            is_ours = header.kind == Kind.MESSAGES and (header.topic_id, header.queue) == self.key
            decoded = decode_batch(batch)
            if not is_ours or position.offset not in stored or len(decoded.bodies) != len(stored):
                raise CorruptData("the broker sent another record than the one that comes next")
            if self.records is None:
                limit_bytes = min(self.limit_bytes, room_bytes)
                self.records = FetchedRecords(magic, position.offset, limit_bytes)
            self.records.add(decoded, header.first_offset, header.time_ms)
            position.asked = position.offset = self.records.next_offset
            if self.records.is_full:
                return

    def _describe(self) -> str:
        return f"topic {self.layout.name!r} queue {self.queue}"
