"""`Fetch`, for one connection."""

from collections.abc import Collection
from time import monotonic

from kafka.errors import FetchSessionIdNotFoundError, InvalidRequestError
from kafka.protocol.consumer import FetchRequest, FetchResponse

from keelmq.daemon.memory import MemoryBudget
from keelmq.gateway.consume.partition import Partition, Position
from keelmq.gateway.consume.reads import Answer, Read, Reads
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import FETCH_CODES, refusal_of
from keelmq.gateway.kafka.fetched import magic_for
from keelmq.gateway.metrics import Stats
from keelmq.gateway.outcomes import outcome_of
from keelmq.gateway.tenants import Tenant
from keelmq.protocol.commands.messages import Cursor, GetOffsets, Pull
from keelmq.protocol.commands.topics import QueueKey
from keelmq.protocol.errors import KeelError, PermissionDenied, Unavailable, UnknownTopic
from keelmq.protocol.limits import MAX_PULL_QUEUES, MAX_PULL_WAIT_MS

# However short its own wait, a fetch waits this long for an answer that a broker has ready.
_ANSWER_S = 0.5
# An error waits this long to be told, or one that recurs would starve the other partitions.
_ERROR_WAIT_S = 0.1
# Positions outlive a fetch that leaves them out, as clients do with partitions that they have
# buffered or paused.
_MAX_POSITIONS = 2 * MAX_PULL_QUEUES

_TopicResponse = FetchResponse.FetchableTopicResponse
_Partitions = dict[QueueKey, Partition]


class FetchHandler:
    """Owns what a connection's fetches leave to the next: its positions, reads and fairness.

    It has no fetch sessions, so clients name all their partitions each time.
    """

    def __init__(self, tenant: Tenant, budget: MemoryBudget, stats: Stats) -> None:
        self._tenant = tenant
        self._budget = budget
        self._stats = stats
        self._reads: Reads | None = None
        self._positions: dict[QueueKey, Position] = {}
        self._served_at: dict[QueueKey, float] = {}

    def handlers(self) -> Handlers:
        return {FetchRequest: self.fetch}

    def close(self) -> None:
        if self._reads is not None:
            self._reads.close()

    async def fetch(self, request: Request) -> Response:
        if request.session_id:
            return FetchResponse(error_code=FetchSessionIdNotFoundError.errno, responses=[])
        parts = await self._parts_of(request)
        partitions = {it.key: it for it in parts.values() if isinstance(it, Partition)}
        await self._fill(request, partitions, has_error=len(partitions) < len(parts))
        self._remember(partitions.values())
        topics: dict[str, list[Response]] = {}
        for (name, index), part in parts.items():
            topics.setdefault(name, []).append(_answer(index, part))
        responses = [_TopicResponse(topic=name, partitions=each) for name, each in topics.items()]
        return FetchResponse(responses=responses)

    async def _parts_of(self, request: Request) -> dict[tuple[str, int], Partition | Exception]:
        parts: dict[tuple[str, int], Partition | Exception] = {}
        for topic in request.topics:
            indexes = [asked.partition for asked in topic.partitions]
            layout = await outcome_of(self._tenant.layout(topic.topic, indexes))
            for index, asked in zip(indexes, topic.partitions, strict=True):
                part: Partition | Exception
                if isinstance(layout, Exception):
                    part = layout
                elif not 0 <= index < layout.queues:
                    part = UnknownTopic("the topic has no such partition")
                elif len(parts) >= MAX_PULL_QUEUES:
                    part = InvalidRequestError()
                else:
                    position = self._positions.get((layout.topic_id, index))
                    limit_bytes = max(asked.partition_max_bytes, 1)
                    part = Partition(layout, index, asked.fetch_offset, limit_bytes, position)
                parts[topic.topic, index] = part
        return parts

    async def _fill(self, request: Request, partitions: _Partitions, *, has_error: bool) -> None:
        """Gather records until there are enough, the wait is over, or there is an error to tell.

        The reads that the next fetch is likely to want are left running.
        """
        reads = self._reads = self._reads or Reads(self._tenant)
        all_of = partitions.values()
        limit_bytes = max(min(request.max_bytes, self._budget.reply_room_bytes), 1)
        pull_bytes = min(max((it.limit_bytes for it in all_of), default=1), limit_bytes)
        began_at = monotonic()
        is_full = False
        while True:
            reads.want(self._wanted(all_of, pull_bytes))
            size_bytes = sum(it.size_bytes for it in all_of)
            if size_bytes and (is_full or size_bytes >= limit_bytes):
                return
            wait_s = min(request.max_wait_ms, MAX_PULL_WAIT_MS) / 1000
            if size_bytes >= request.min_bytes:
                wait_s = 0
            elif has_error or any(it.error for it in all_of):
                wait_s = min(wait_s, _ERROR_WAIT_S)
            if not size_bytes and any(it.is_behind for it in all_of):
                wait_s = max(wait_s, _ANSWER_S)
            left_s = max(began_at + wait_s, reads.latest_lookup_at + _ANSWER_S) - monotonic()
            if answer := await reads.next_answer(left_s):
                room_bytes = limit_bytes - size_bytes
                is_full = await self._take(answer, partitions, request.version, room_bytes)
            elif left_s <= 0:
                return

    def _wanted(self, partitions: Collection[Partition], pull_bytes: int) -> list[Read]:
        """A new offset is first looked up, since a pull never says that one is too high."""
        cursors: dict[str, list[Cursor]] = {}
        unknown: dict[tuple[str, int], list[int]] = {}
        # A broker serves cursors in order, so no backlog starves a partition that has waited.
        for partition in sorted(partitions, key=lambda it: self._served_at.get(it.key, 0)):
            if partition.position is not None:
                cursors.setdefault(partition.broker_group, []).append(partition.cursor)
            elif partition.error is None:
                place = partition.broker_group, partition.layout.topic_id
                unknown.setdefault(place, []).append(partition.queue)
        lookups = [
            Read(broker_group, GetOffsets(topic_id=topic_id, queues=queues))
            for (broker_group, topic_id), queues in unknown.items()
        ]
        limits = {"max_bytes": pull_bytes, "wait_ms": MAX_PULL_WAIT_MS}
        return lookups + [
            Read(broker_group, Pull.trusted(cursors=listed, **limits))
            for broker_group, listed in cursors.items()
        ]

    async def _take(
        self, answer: Answer, partitions: _Partitions, version: int, room_bytes: int
    ) -> bool:
        """Return whether the answer had more than this response can take."""
        request, outcome = answer
        if isinstance(request, Pull):
            asked = [partitions[cursor.key] for cursor in request.cursors]
        else:
            asked = [partitions[request.topic_id, queue] for queue in request.queues]
        if isinstance(outcome, KeelError):
            denied = isinstance(outcome, PermissionDenied) and outcome.details.get("topics")
            await self._fail(
                [it for it in asked if not denied or it.layout.name in denied], outcome
            )
            return True
        reply, data = outcome
        if isinstance(request, GetOffsets):
            for partition, offsets in zip(asked, reply.queues, strict=True):
                partition.locate(offsets, reply.epoch)
            return False
        for failure in reply.failures:
            await self._fail([asked[failure.cursor]], failure.error.to_error())
        is_full = bool(reply.failures)
        for pulled in reply.queues:
            if room_bytes <= 0:
                return True
            partition = asked[pulled.cursor]
            before_bytes = partition.size_bytes
            records, data = data[: pulled.size], data[pulled.size :]
            taken = partition.take(pulled, reply.epoch, records, magic_for(version), room_bytes)
            room_bytes -= partition.size_bytes - before_bytes
            self._served_at[partition.key] = monotonic()
            self._stats.fetched += taken
            is_full |= partition.position is None or partition.cursor.offset != pulled.next_offset
        return is_full

    async def _fail(self, partitions: list[Partition], error: Exception) -> None:
        if isinstance(error, UnknownTopic):
            current = await outcome_of(self._tenant.current_layout(partitions[0].layout.name))
            is_gone = isinstance(current, UnknownTopic)
            error = error if is_gone else Unavailable("the topic has changed: fetch again")
        for partition in partitions:
            partition.fail(error)

    def _remember(self, partitions: Collection[Partition]) -> None:
        if max(len(self._positions), len(self._served_at)) > _MAX_POSITIONS:
            self._positions.clear()
            self._served_at.clear()
        for partition in partitions:
            if partition.position is None:
                self._positions.pop(partition.key, None)
            else:
                self._positions[partition.key] = partition.position


def _answer(index: int, part: Partition | Exception) -> Response:
    if isinstance(part, Partition) and (position := part.position):
        return _TopicResponse.PartitionData(
            partition_index=index,
            error_code=0,
            high_watermark=position.end,
            last_stable_offset=position.end,
            log_start_offset=position.start,
            aborted_transactions=[],
            records=part.records.build() if part.records else b"",
        )
    error = part if isinstance(part, Exception) else part.error
    error = error or Unavailable("its broker has yet to answer")
    return _TopicResponse.PartitionData(
        partition_index=index,
        error_code=refusal_of(error, FETCH_CODES).code,
        high_watermark=-1,
        aborted_transactions=[],
        records=b"",
    )
