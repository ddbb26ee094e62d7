"""Reads one queue's stored messages for the admin calls, without a consumer."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple, Self

from keelmq.client._message import Message, Origin, messages_of
from keelmq.client._net.cluster import Cluster
from keelmq.client._validate import Start, checked_start, whole_number
from keelmq.protocol.batch import decode_batch
from keelmq.protocol.commands.messages import Cursor, GetOffsets, Pull, Pulled, QueueOffsets
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import Busy, CorruptData, InvalidArgument, KeelError
from keelmq.protocol.record import Kind, RecordHeader, read_records
from keelmq.protocol.text import safe_repr
from keelmq.protocol.units import KIB

_PULL_BYTES = 256 * KIB

DamageCallback = Callable[[CorruptData], object]


@dataclass(frozen=True)
class OffsetSpec:
    """Names a position in a queue: an `offset`, or else a `start` such as a consumer takes."""

    offset: int | None = None
    start: Start = "earliest"

    @classmethod
    def checked(cls, value: object, what: str) -> Self:
        if isinstance(value, int):
            return cls(offset=whole_number(value, "the offset"))
        if isinstance(value, datetime) or value in ("earliest", "latest"):
            return cls(start=checked_start(value, "the time"))
        raise InvalidArgument(
            f"{what} is {safe_repr(value)}: give 'earliest', 'latest', an offset or a datetime"
        )

    @property
    def time_ms(self) -> int | None:
        return self.start if isinstance(self.start, int) else None


class ProbeResult(NamedTuple):
    offset: int  # It is above the offset asked for if the messages between are gone.
    unreadable_until: int | None  # If the batch there is damaged, this offset follows it.


class StoredQueue:
    """One queue of one topic, read from its leader with retries."""

    def __init__(self, cluster: Cluster, layout: TopicLayout, number: int) -> None:
        self.layout = layout
        self.number = number
        self.broker_group = layout.broker_of(number)
        self._cluster = cluster
        self._what = f"read topic {layout.name!r} queue {number}"

    async def offsets(self, time_ms: int | None = None) -> QueueOffsets:
        request = GetOffsets(topic_id=self.layout.topic_id, queues=[self.number], time_ms=time_ms)
        reply = await self._cluster.call(
            self.broker_group, request, what=self._what, layout=self.layout
        )
        return reply.queues[0]

    async def read(
        self, offset: int, stop: int, on_damage: DamageCallback | None = None
    ) -> AsyncGenerator[Message, None]:
        """Yield what is kept from `offset` up to `stop`, which must not be past the queue's end.

        With `on_damage`, damage that the broker reports is skipped instead of raised.
        """
        while offset < stop:
            try:
                pulled, records = await self._pull(offset, _PULL_BYTES)
            except CorruptData as error:
                if on_damage is None:
                    raise
                on_damage(error)
                offset = _offset_after(error, offset)
                continue
            for header, batch in read_records(records):
                first = header.first_offset
                wanted = range(max(0, pulled.offset - first), min(header.messages, stop - first))
                if wanted:
                    for message in decode_messages(self.layout.name, header, batch, wanted):
                        yield message
            offset = pulled.next_offset

    async def probe(self, offset: int) -> ProbeResult:
        """Find out what a consumer would meet at one offset."""
        try:
            pulled, record = await self._pull(offset, max_bytes=1)  # This gets one whole record.
        except CorruptData as error:
            return ProbeResult(offset, _offset_after(error, offset))
        return ProbeResult(pulled.offset, None if self._is_readable(record) else pulled.next_offset)

    def _is_readable(self, records: memoryview) -> bool:
        """Make the checks that a consumer makes before it hands out a batch."""
        try:
            return all(
                header.kind == Kind.MESSAGES
                and (header.topic_id, header.queue) == (self.layout.topic_id, self.number)
                and header.messages == decode_batch(batch).head.messages
                for header, batch in read_records(records)
            )
        except KeelError:
            return False

    async def _pull(self, offset: int, max_bytes: int) -> tuple[Pulled, memoryview]:
        attempt = partial(self._pull_once, offset, max_bytes)
        return await self._cluster.retry(attempt, what=self._what, layout=self.layout)

    async def _pull_once(self, offset: int, max_bytes: int) -> tuple[Pulled, memoryview]:
        cursor = Cursor(self.layout.topic_id, self.number, offset, 0)
        request = Pull(cursors=[cursor], max_bytes=max_bytes)
        leader = self._cluster.leader(self.broker_group)
        connection = await leader.connect()
        reply, records = await leader.call_with_payload(request, connection=connection)
        if reply.failures:
            error = reply.failures[0].error.to_error()
            leader.report_error(connection, error)
            raise error
        if not reply.queues:
            raise Busy(f"broker {self.broker_group!r} cannot serve offset {offset} yet")
        return reply.queues[0], records


def decode_messages(
    topic: str, header: RecordHeader, batch: memoryview, indexes: Sequence[int]
) -> list[Message]:
    """Decode a record's batch, and return the messages at these indexes in it."""
    head, columns, bodies = decode_batch(batch)
    first = header.first_offset
    origin = Origin(topic, header.queue, first, header.time_ms, head.id_prefix, *columns)
    offsets = [first + index for index in indexes]
    return messages_of([bodies[index] for index in indexes], offsets, origin)


def _offset_after(damage: CorruptData, offset: int) -> int:
    """Return the first offset after the damage that a read at `offset` met."""
    next_offset: int = damage.details.get("next_offset", 0)
    return max(offset + 1, next_offset)
