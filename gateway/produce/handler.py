"""`Produce` and `InitProducerId`, for one connection."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from time import monotonic

from kafka.errors import (
    InvalidRequiredAcksError,
    TransactionalIdAuthorizationFailedError,
)
from kafka.protocol.producer import InitProducerIdRequest, InitProducerIdResponse, ProduceResponse

from keelmq.client._aio import Tasks
from keelmq.gateway.kafka.apis import Handlers, Request, Response
from keelmq.gateway.kafka.errors import REFUSALS, refusal_of
from keelmq.gateway.kafka.produced import ProducedBatch, transcode
from keelmq.gateway.metrics import Stats
from keelmq.gateway.outcomes import outcome_of, outcomes_of
from keelmq.gateway.produce.allowance import Allowance
from keelmq.gateway.produce.numbering import ClientNumbering, Numbering, OwnNumbering
from keelmq.gateway.produce.stream import Outcome, Stream
from keelmq.gateway.tenants import Tenant, check_partition
from keelmq.protocol.commands.messages import CloseProducer
from keelmq.protocol.commands.topics import TopicLayout
from keelmq.protocol.errors import MessageTooLarge, Unavailable
from keelmq.protocol.limits import MAX_BATCH_BYTES, MAX_SEND_TIMEOUT_S
from keelmq.protocol.rpc.pacing import Pacer
from keelmq.protocol.units import MIB

_UNSENT_BYTES = 16 * MIB
# A batch counts as this much more, for the objects around it.
_BATCH_COST_BYTES = 2048
# This bounds the work that one frame of well-compressed batches can cause.
_EXPANDED_BYTES_PER_REQUEST = 64 * MIB
_MAX_STREAMS = 20_000
_SLICE_S = 0.005
# The answer should come before the client gives up and drops the connection.
_TIMEOUT_SHARE = 0.9
_LEAST_TIMEOUT_S = 1.0

_TopicResponse = ProduceResponse.TopicProduceResponse
_PartitionResponse = _TopicResponse.PartitionProduceResponse
_Pending = asyncio.Future[Outcome] | Exception


class ProduceHandlers:
    """Owns one connection's streams. Batches enter them in the order in which they came."""

    def __init__(self, tenant: Tenant, shared: Allowance, stats: Stats) -> None:
        self._tenant = tenant
        self._allowances = Allowance(_UNSENT_BYTES), shared
        self._stats = stats
        self._tasks = Tasks()
        self._pacer = Pacer(_SLICE_S)
        self._streams: dict[tuple[int, ...], Stream] = {}
        # These number the batches of a client that does not.
        self._own_id = secrets.randbits(63) + 1
        self._own_sequences = count(1)
        self._own_id_is_at: set[str] = set()  # These are broker groups.
        self._all_answered = True

    def handlers(self) -> Handlers:
        return {InitProducerIdRequest: self._init_producer_id}

    async def produce(self, request: Request) -> Callable[[], Awaitable[Response]]:
        """Start to send the batches, and return a function that waits for the response."""
        timeout_s = max(request.timeout_ms / 1000 * _TIMEOUT_SHARE, _LEAST_TIMEOUT_S)
        deadline = monotonic() + min(timeout_s, MAX_SEND_TIMEOUT_S)
        room_bytes = _EXPANDED_BYTES_PER_REQUEST
        topics: list[tuple[str, list[tuple[int, _Pending]]]] = []
        self._pacer.restart()
        for topic in request.topic_data:
            partitions: list[tuple[int, _Pending]] = []
            topics.append((topic.name, partitions))
            indexes = [partition.index for partition in topic.partition_data]
            layout = await outcome_of(self._tenant.layout(topic.name, indexes))
            for partition in topic.partition_data:
                await self._pacer.yield_if_due()
                try:
                    _check_request(request, room_bytes)
                    if isinstance(layout, Exception):
                        raise layout
                    check_partition(layout, partition.index)
                    for allowance in self._allowances:
                        await allowance.wait_for_room()
                    room_bytes -= MAX_BATCH_BYTES  # One that is refused may have cost that much.
                    batch = transcode(partition.records)
                    room_bytes += MAX_BATCH_BYTES - batch.encoded.expanded_bytes
                    pending: _Pending = self._add(layout, partition.index, batch, deadline)
                except REFUSALS as error:
                    pending = error.with_traceback(None)
                partitions.append((partition.index, pending))
        return partial(self._response, topics, request.acks)

    async def close(self, *, finish_sends: bool) -> None:
        """A client with acks=0 may close before its batches are stored."""
        try:
            if finish_sends:
                await self._tasks.ended()
                if self._all_answered:
                    await outcomes_of(self._forget_own_id, self._own_id_is_at)
        finally:
            self._tasks.cancel()

    def _add(
        self, layout: TopicLayout, queue: int, batch: ProducedBatch, deadline: float
    ) -> asyncio.Future[Outcome]:
        size_bytes = batch.encoded.size + _BATCH_COST_BYTES
        for allowance in self._allowances:
            allowance.take(size_bytes)
        outcome = self._stream_for(layout, queue, batch).add(batch, deadline)
        outcome.add_done_callback(partial(self._resolved, size_bytes, batch.messages))
        return outcome

    def _resolved(self, size_bytes: int, messages: int, outcome: asyncio.Future[Outcome]) -> None:
        for allowance in self._allowances:
            allowance.give_back(size_bytes)
        if not outcome.cancelled() and isinstance(outcome.result(), int):
            self._stats.produced += messages
        else:
            self._all_answered = False

    def _stream_for(self, layout: TopicLayout, queue: int, batch: ProducedBatch) -> Stream:
        numbered = batch.numbered
        key = (
            layout.topic_id,
            queue,
            *((numbered.producer_id, numbered.epoch) if numbered else ()),
        )
        if key not in self._streams:
            if len(self._streams) >= _MAX_STREAMS:
                self._streams = {key: it for key, it in self._streams.items() if not it.is_idle}
            numbering: Numbering
            if numbered:
                numbering = ClientNumbering(numbered, (layout.topic_id, queue))
            else:
                numbering = OwnNumbering(self._own_id, self._own_sequences)
                self._own_id_is_at.add(layout.broker_of(queue))
            self._streams[key] = Stream(self._tenant, self._tasks, layout, queue, numbering)
        return self._streams[key]

    async def _response(
        self, topics: list[tuple[str, list[tuple[int, _Pending]]]], acks: int
    ) -> Response:
        """Return None if the client wants no response."""
        responses = []
        for name, partitions in topics:
            answers = []
            for index, pending in partitions:
                outcome = pending if isinstance(pending, Exception) else await pending
                answers.append(self._answer(index, outcome, acks))
            responses.append(_TopicResponse(name=name, partition_responses=answers))
        return ProduceResponse(responses=responses) if acks else None

    def _answer(self, index: int, outcome: Outcome, acks: int) -> Response:
        if isinstance(outcome, int):
            return _PartitionResponse(
                index=index, error_code=0, base_offset=outcome, record_errors=[]
            )
        self._stats.refused_batches += 1
        code, message = refusal_of(outcome)
        if not acks:  # Closing the connection is the only way to tell such a client.
            raise Unavailable(f"a batch with acks=0 was refused: {message}")
        return _PartitionResponse(
            index=index, error_code=code, base_offset=-1, record_errors=[], error_message=message
        )

    async def _forget_own_id(self, broker_group: str) -> None:
        leader = self._tenant.send_leaders.get(broker_group)
        await leader.call(CloseProducer(producer_id=self._own_id))

    async def _init_producer_id(self, request: Request) -> Response:
        if request.transactional_id is not None:
            code = TransactionalIdAuthorizationFailedError.errno
            return InitProducerIdResponse(error_code=code, producer_id=-1, producer_epoch=-1)
        # Ids need no record, since two that are drawn from 63 bits do not meet.
        return InitProducerIdResponse(producer_id=secrets.randbits(63), producer_epoch=0)


def _check_request(request: Request, room_bytes: int) -> None:
    if request.acks not in (-1, 0, 1):
        raise InvalidRequiredAcksError("acks must be 0, 1 or all")
    if request.transactional_id is not None:
        raise TransactionalIdAuthorizationFailedError("KeelMQ has no Kafka transactions")
    if room_bytes <= 0:
        raise MessageTooLarge(
            f"a request may have {_EXPANDED_BYTES_PER_REQUEST} bytes before compression"
        )
