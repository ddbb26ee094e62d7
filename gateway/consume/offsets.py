"""`ListOffsets`: a partition's ends, and the offset of a time."""

from functools import partial
from time import monotonic
from typing import NamedTuple

from kafka.errors import UnsupportedVersionError
from kafka.protocol.consumer import ListOffsetsRequest, ListOffsetsResponse

from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import refusal_of
from keelmq.gateway.kafka.fetched import record_times
from keelmq.gateway.outcomes import outcome_of, outcomes_of
from keelmq.gateway.tenants import Tenant, check_partition
from keelmq.protocol.batch import read_columns, read_head
from keelmq.protocol.commands.messages import Cursor, GetOffsets, Pull
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import Busy
from keelmq.protocol.record import read_records
from keelmq.protocol.units import KIB

_LATEST = -1
_EARLIEST = -2
_SCAN_BYTES = 256 * KIB
# A search that has read for this long answers with where it has got to, which skips nothing.
_SCAN_S = 3.0
_FIRST_STEP_BACK = 16

_TopicResponse = ListOffsetsResponse.ListOffsetsTopicResponse


class _Found(NamedTuple):
    offset: int = -1
    time_ms: int = -1


class OffsetHandlers:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    def handlers(self) -> Handlers:
        return {ListOffsetsRequest: self._list_offsets}

    async def _list_offsets(self, request: Request) -> Response:
        scan_until = monotonic() + _SCAN_S
        topics = []
        for topic in request.topics:
            indexes = [asked.partition_index for asked in topic.partitions]
            layout = await outcome_of(self._tenant.layout(topic.name, indexes))
            outcomes: list[_Found | Exception]
            if isinstance(layout, Exception):
                outcomes = [layout] * len(indexes)
            else:
                find = partial(self._find, layout, request.version, scan_until)
                outcomes = await outcomes_of(find, topic.partitions)
            answers = list(map(_answer, indexes, outcomes))
            topics.append(_TopicResponse(name=topic.name, partitions=answers))
        return ListOffsetsResponse(topics=topics)

    async def _find(
        self, layout: TopicLayout, version: int, scan_until: float, asked: Request
    ) -> _Found:
        queue = asked.partition_index
        time_ms = asked.timestamp
        check_partition(layout, queue)
        if time_ms < _EARLIEST:
            raise UnsupportedVersionError()
        request = GetOffsets(
            topic_id=layout.topic_id, queues=[queue], time_ms=time_ms if time_ms >= 0 else None
        )
        (offsets,) = (await self._tenant.call(layout.broker_of(queue), request, layout)).queues
        if time_ms < 0:
            return _Found(offsets.end if time_ms == _LATEST else offsets.start)
        search = _TimeSearch(self._tenant, layout, queue, time_ms)
        begin = await search.step_back(offsets.at_time, offsets.start)
        found = await search.scan(begin, offsets.end, scan_until)
        # Version 0 asks where to begin, and cannot be told that nothing is so late.
        return _Found(offsets.end) if version == 0 and found.offset < 0 else found


class _TimeSearch:
    """Finds the first message whose own timestamp is at or after a time.

    The broker knows only when messages were stored. Most are made a little before that, so the
    search reads on from there. It first steps back over those from a clock that was ahead.
    """

    def __init__(self, tenant: Tenant, layout: TopicLayout, queue: int, time_ms: int) -> None:
        self._tenant = tenant
        self._layout = layout
        self._queue = queue
        self._time_ms = time_ms

    async def step_back(self, offset: int, start: int) -> int:
        step = _FIRST_STEP_BACK
        while offset > start:
            offset = max(offset - step, start)
            step *= 4
            found, _next_offset = await self._read(offset, max_bytes=1)
            if found is None:
                break
        return offset

    async def scan(self, offset: int, end: int, until: float) -> _Found:
        while offset < end:
            found, offset = await self._read(offset, _SCAN_BYTES)
            if found is not None:
                return found
            if monotonic() > until and offset < end:
                return _Found(offset, self._time_ms)
        return _Found()

    async def _read(self, offset: int, max_bytes: int) -> tuple[_Found | None, int]:
        """Return the first match from this offset on in one pull, and where that pull ended."""
        attempt = partial(self._pull, offset, max_bytes)
        next_offset, records = await self._tenant.retry(attempt, self._layout)
        for header, batch in read_records(records):
            times = record_times(read_columns(batch, read_head(batch)), header.time_ms)
            offsets = range(header.first_offset, header.first_offset + header.messages)
            for at, time_ms in zip(offsets, times, strict=False):
                if time_ms >= self._time_ms and at >= offset:
                    return _Found(at, time_ms), next_offset
        return None, next_offset

    async def _pull(self, offset: int, max_bytes: int) -> tuple[int, memoryview]:
        cursor = Cursor(self._layout.topic_id, self._queue, offset, 0)
        leader = self._tenant.leaders.get(self._layout.broker_of(self._queue))
        reply, records = await leader.call_with_payload(Pull(cursors=[cursor], max_bytes=max_bytes))
        if reply.failures:
            raise reply.failures[0].error.to_error()
        if not reply.queues:
            raise Busy(f"the broker cannot serve offset {offset} yet")
        return reply.queues[0].next_offset, records


def _answer(index: int, outcome: _Found | Exception) -> Response:
    found = _Found() if isinstance(outcome, Exception) else outcome
    return _TopicResponse.ListOffsetsPartitionResponse(
        partition_index=index,
        error_code=refusal_of(outcome).code if isinstance(outcome, Exception) else 0,
        old_style_offsets=[found.offset] if found.offset >= 0 else [],
        timestamp=found.time_ms,
        offset=found.offset,
    )
